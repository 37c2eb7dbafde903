"""Loads and saves while tasks are killed, frozen or added."""

import errno
import os
import resource
import signal

import numpy as np
import pytest
import zarr

import farhand as fh
from farhand import errors
from farhand.worker.storage import drafts

from faults import FAILURE_TIMEOUT
from support import CLIENT, TASK_0, TASK_1, TASK_2

X = np.random.default_rng(0).random((1500, 1000))
READERS = {"x.npy": np.load, "x.zarr": lambda path: zarr.open_array(path)[...]}
both_formats = pytest.mark.parametrize("name", READERS)


@pytest.fixture
def three(tmp_path):
    with fh.LocalCluster({"worker": 3}, data_dirs=[tmp_path]) as cluster:
        yield cluster


@pytest.fixture
def ctx(three):
    with fh.connect(three, failure_timeout=FAILURE_TIMEOUT) as context:
        yield context


def copies(ctx):
    return sum(ctx.read_metric("farhand_pool_second_copy_bytes", task) for task in ctx.pool().tasks)


def test_a_file_is_its_arrays_second_copy_until_someone_changes_it(three, ctx, tmp_path):
    pool = ctx.pool()
    np.save(tmp_path / "a.npy", X), np.save(tmp_path / "b.npy", X)
    zarr.create_array(tmp_path / "c.zarr", data=X, chunks=(700, 300))
    a, b, c = (fh.load(name, device=pool) for name in ("a.npy", "b.npy", "c.zarr"))
    doubled = b * 2
    fh.save("other.npy", a)
    three.add("worker")
    pool.settle()
    assert len(pool.tasks) == 4 and pool.stats().protected
    assert copies(ctx) <= X.nbytes  # Those of `doubled`.
    three.kill(TASK_0)
    for x in (a, b, c):
        np.testing.assert_array_equal(x.numpy(), X)
    shifted, before = b + 1, os.stat(tmp_path / "b.npy")
    np.save(tmp_path / "b.npy", -X)
    os.utime(tmp_path / "b.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
    zarr.open_array(tmp_path / "c.zarr")[-1, -1] = 0
    three.kill(TASK_1)
    for x, name in ((b, "b.npy"), (shifted, "b.npy"), (c, "c.zarr")):
        with pytest.raises(errors.DataLossError, match=f"{name}' has changed since"):
            x.numpy()
    np.testing.assert_array_equal((a + doubled).numpy(), X + X * 2)


def test_only_a_loss_needs_the_file_and_no_save_is_replayed(three, ctx, tmp_path):
    pool = ctx.pool()
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "small.npy", X[:2])
    x, small = fh.load("x.npy", device=pool), fh.load("small.npy", device=pool)
    largest = fh.max(x, axis=0)
    fh.save("out.npy", x)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    three.add("worker")
    three.remove(TASK_0)
    pool.settle()
    np.testing.assert_array_equal(x.numpy(), X)
    three.kill(TASK_1)
    with pytest.raises(errors.NotFoundError, match=r"x\.npy.*deleted"):
        x.numpy()
    np.testing.assert_array_equal((largest + small).numpy(), X.max(axis=0) + X[:2])
    assert not os.listdir(tmp_path)


@both_formats
def test_a_save_first_secures_what_depends_on_its_target(three, ctx, tmp_path, name):
    pool = ctx.pool()
    fh.save(name, fh.asarray(X, device=pool))
    (tmp_path / "link").symlink_to(name)
    kept, derived = fh.load("link", device=pool), fh.load(name, device=pool)[::-1] + 1
    fh.save(name, derived)
    three.kill(TASK_1)
    again = fh.load(name, device=pool)
    fh.save(tmp_path / name, fh.zeros(3, device=CLIENT))
    three.kill(TASK_0)
    for x, expected in ((kept, X), (derived, X[::-1] + 1), (again, X[::-1] + 1)):
        np.testing.assert_array_equal(x.numpy(), expected)


def in_mid_save(task, number, folder):
    """Has a task send itself the signal when it first syncs something of a draft, and leave a mark."""

    def arm():
        sync = os.fsync

        def stop(descriptor):
            os.fsync = sync
            (folder / "fired").touch()
            os.kill(os.getpid(), number)

        os.fsync = stop

    fh.call(arm, device=task)


@both_formats
def test_a_save_that_loses_tasks_completes(three, ctx, tmp_path, name):
    pool = ctx.pool()
    fh.save(name, fh.asarray(X, device=pool))
    x = fh.load(name, device=pool)
    for step, task in enumerate((TASK_2, TASK_0), 1):
        in_mid_save(task, signal.SIGKILL, tmp_path)
        fh.save(name, x + step)
        (tmp_path / "fired").unlink()
        np.testing.assert_array_equal(READERS[name](tmp_path / name), X + step)
        pool.settle()
        assert os.listdir(tmp_path) == [name] and task not in pool.tasks


def test_a_save_that_fails_on_one_task_leaves_the_old_array(ctx, tmp_path):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    x = fh.asarray(X, device=ctx.pool())
    for name in READERS:
        fh.save(name, x)
    fh.call(limit_files, device=TASK_2)
    for name, read in READERS.items():
        with pytest.raises(errors.ResourceExhaustedError, match=rf"task:2.*{name}.*Make room"):
            fh.save(name, -x)
        with pytest.raises(IndexError):
            fh.save(name, x[fh.asarray([len(X)], device=x.device)])
        np.testing.assert_array_equal(read(tmp_path / name), X)
    assert sorted(os.listdir(tmp_path)) == list(READERS)


def test_a_writer_that_wakes_late_spoils_nothing(three, ctx, tmp_path):
    pool = ctx.pool()
    x = fh.asarray(X, device=pool)
    in_mid_save(TASK_0, signal.SIGSTOP, tmp_path)
    fh.save("x.zarr", x)
    fh.save("x.zarr", -x)
    three.resume(TASK_0)
    pool.settle()
    assert TASK_0 in pool.tasks and sorted(os.listdir(tmp_path)) == ["fired", "x.zarr"]
    np.testing.assert_array_equal(READERS["x.zarr"](tmp_path / "x.zarr"), -X)


def test_a_killed_task_leaves_the_old_array_and_litter_that_the_next_save_clears(three, ctx, tmp_path):
    fh.save("x.zarr", x := fh.asarray(X, device=TASK_0))
    in_mid_save(TASK_0, signal.SIGKILL, tmp_path)
    with pytest.raises(errors.TaskLostError):
        fh.save("x.zarr", -x)
    np.testing.assert_array_equal(READERS["x.zarr"](tmp_path / "x.zarr"), X)
    assert len(os.listdir(tmp_path)) == 3
    fh.save("y.npy", fh.ones(3, device=TASK_1))
    assert sorted(os.listdir(tmp_path)) == ["fired", "x.zarr", "y.npy"]


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_failed_save_leaves_the_old_array_and_nothing_else(tmp_path, monkeypatch, can_exchange):
    def fill_the_disk(folder, path, data):
        if path.endswith("c/2/0"):
            raise OSError(errno.ENOSPC, "No space left on device")
        put(folder, path, data)

    if not can_exchange:
        monkeypatch.setattr(drafts, "_exchange", lambda *_: False)
    path, put = tmp_path / "x.zarr", drafts.put
    for x in (X[:3], X):
        fh.save(path, x)
    monkeypatch.setattr(drafts, "put", fill_the_disk)
    with pytest.raises(errors.ResourceExhaustedError, match=r"x\.zarr.*No space"):
        fh.save(path, -X)
    assert os.listdir(tmp_path) == ["x.zarr"]
    np.testing.assert_array_equal(READERS["x.zarr"](path), X)
