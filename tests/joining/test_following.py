"""A program follows the workers that come to a folder and go."""

import json
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading

import numpy as np
import pytest
from joiners import FARHAND, Joiners, backdate, plant

import farhand as fh
from farhand.client.connection import following
from farhand.client.pool.place import PoolPlace
from farhand.cluster.joining.folder import ABANDONED, Folder

from faults import Background
from support import PS, TASK_0, TASK_1, TASK_2, refusing_address, run_python, wait_until

DATA = np.random.default_rng(0).normal(size=(300, 40))


@pytest.fixture
def joiners(tmp_path):
    with Joiners(tmp_path / "shared" / "cluster") as made:
        yield made


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two workers that no test ends."""
    with Joiners(tmp_path_factory.mktemp("pair") / "cluster") as made:
        made.workers = [made.start("--allow-code") for _ in range(2)]
        yield made


def tasks_of(ctx):
    return [str(device).partition("/device")[0] for device in ctx.devices() if device.job != "client"]


def warnings(caplog):
    return [x.message for x in caplog.records if x.levelno >= logging.WARNING and "waiting for" not in x.message]


def test_a_pool_is_made_before_any_worker_and_outlives_the_first(joiners, caplog):
    with fh.connect(joiners.path, min_tasks=0) as ctx:
        pool = ctx.pool(split_bytes=0, tolerate=0)
        assert (pool.tasks, joiners.path.exists(), ctx.is_alive(TASK_0)) == ([], False, False)
        with pytest.raises(fh.errors.UnavailableError, match="none matches /job:worker"):
            fh.ones(3, device=pool).numpy()
        first = joiners.start("--drain", 600)
        wait_until(lambda: pool.tasks == [TASK_0])
        x = fh.asarray(DATA, device=pool) * 2
        ctx.sync()
        first.terminate()
        wait_until(lambda: joiners.status() == (1, {TASK_0: "draining"}))
        joiners.await_heartbeat(TASK_0)
        assert (first.poll(), pool.tasks) == (None, [TASK_0]), "the last task keeps its blocks, and so its entry"
        joiners.start()
        assert first.wait(30) == 0, "it ends once its blocks have gone, long before its time is up"
        assert (list(joiners.entries()), pool.tasks, tasks_of(ctx)) == ([TASK_1], [TASK_1], [TASK_1])
        np.testing.assert_array_equal(x.numpy(), DATA * 2)
        assert (pool.stats().recoveries, pool.stats().ops_replayed, warnings(caplog)) == (0, 0, [])


def test_a_task_that_drains_goes_on_serving_the_tensors_that_were_put_on_it(joiners):
    first, _ = joiners.start("--drain", 600), joiners.start()
    with fh.connect(joiners.path) as ctx:
        pool, named = ctx.pool(), fh.ones(3, device=TASK_0)
        first.terminate()
        wait_until(lambda: pool.tasks == [TASK_1])
        joiners.await_heartbeat(TASK_0)
        assert (named + 1).tolist() == [2, 2, 2]
        with fh.connect(joiners.path) as later:
            assert tasks_of(later) == [TASK_1]
        first.terminate()
        assert (first.wait(30), list(joiners.entries())) == (0, [TASK_1])
        wait_until(lambda: tasks_of(ctx) == [TASK_1])


def test_a_folder_that_is_not_there_yet_is_awaited_with_min_tasks_only(joiners):
    with pytest.raises(fh.errors.NotFoundError):
        fh.connect(joiners.path)
    with pytest.raises(fh.errors.NotFoundError):
        fh.connect(joiners.path.with_suffix(".json"), min_tasks=1)
    with pytest.raises(fh.errors.UnavailableError, match=r"0 have answered, of the 1.*No such file.*worker --join"):
        fh.connect(joiners.path, min_tasks=1, timeout=0.2)
    joiners.launch("--job", "ps"), joiners.launch()
    with fh.connect(str(joiners.path), min_tasks=2, default_device=PS) as ctx:
        assert (tasks_of(ctx), fh.ones(2).to_device(TASK_0).tolist()) == ([PS, TASK_0], [1, 1])


def test_a_new_worker_at_a_dead_ones_name_or_port_is_not_taken_for_it(joiners):
    first, second = joiners.start(), joiners.start()
    with fh.connect(joiners.path) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0)))
        # The same name and port, the same name at another port, and another name at the same port.
        for options in (["--bind", second.address], [], ["--task", 2, "--bind"]):
            named, address = fh.ones(3, device=TASK_1), second.address
            pool.settle()
            second.end()
            second = joiners.start(*options, *[address] * (len(options) == 3))
            assert second.task == (TASK_2 if len(options) == 3 else TASK_1)
            wait_until(lambda: ctx.is_alive(second.task) and pool.tasks == [TASK_0, second.task])  # noqa: B023
            with pytest.raises(fh.errors.StaleHandleError):
                (named + 1).numpy()
            np.testing.assert_array_equal(x.numpy(), DATA)
        assert (tasks_of(ctx), pool.stats().recoveries, first.log) == ([TASK_0, TASK_2], 3, "")


def test_a_killed_worker_is_dropped_although_its_entry_stays(joiners, monkeypatch):
    monkeypatch.setattr(following, "STALE", 0.5)
    worker = joiners.start()
    with fh.connect(joiners.path) as ctx:
        worker.end()
        wait_until(lambda: tasks_of(ctx) == [])
        assert (ctx.is_alive(TASK_0), joiners.status()) == (False, (1, {TASK_0: "down"}))
    with pytest.raises(fh.errors.UnavailableError, match=r"task:0 .* has ended.*pass min_tasks"):
        fh.connect(joiners.path, timeout=600)


def test_dead_damaged_and_stray_entries_hold_nobody_up(pair, tmp_path):
    shutil.copytree(pair.path, path := tmp_path / "copy")
    with refusing_address() as closed:
        plant(path, "worker.2", closed)
        plant(path, "worker.4", pair.workers[0].address)
        plant(path, "worker.5", pair.workers[0].address, only_on="another host")
        for index, text in enumerate([b"", b"\xff\x00", b"[]", b'{"address": 5}', b"[" * 4000, b"null"], 6):
            plant(path, f"worker.{index}", closed).write_bytes(text)
        (pipe := plant(path, "worker.20", closed)).unlink()
        os.mkfifo(pipe)
        plant(path, "client.0", closed), plant(path, "worker.007", closed), (path / "worker.21").mkdir()
        for name in ("worker.22", ".nfs0001", "slurm-1.out", "worker.0/.DS_Store"):
            (path / name).write_text("stray")
        with fh.connect(path, timeout=600, failure_timeout=6000) as ctx:
            assert tasks_of(ctx) == [TASK_0, TASK_1]
        states = Joiners(path).status()[1]
        assert list(states.values()) == ["up", "up", "down", "down", "down"]


def test_an_old_entry_whose_port_says_nothing_is_not_waited_for(pair, tmp_path):
    shutil.copytree(pair.path, path := tmp_path / "copy")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        plant(path, "worker.2", f"127.0.0.1:{mute.getsockname()[1]}", age=60)
        with fh.connect(path, timeout=600, failure_timeout=6000) as ctx:  # Either would outlast the test.
            assert tasks_of(ctx) == [TASK_0, TASK_1]


def test_an_entry_is_believed_only_of_the_process_that_wrote_it(pair, tmp_path):
    shutil.copytree(pair.path, path := tmp_path / "copy")
    shutil.rmtree(path / "worker.1")
    plant(path, "worker.1", pair.workers[1].address)
    with fh.connect(path) as ctx:
        assert (tasks_of(ctx), Joiners(path).status()) == ([TASK_0], (1, {TASK_0: "up", TASK_1: "down"}))


def test_no_mishap_of_the_folder_costs_a_live_task(pair, caplog, monkeypatch):
    listings, real = [], Folder.names

    def turns():
        count = len(listings)
        wait_until(lambda: len(listings) > count + 2)

    def names(folder):
        listings.append(folder)
        if failing:
            with folder.explained("read"):
                raise OSError(116, "Stale file handle")
        return real(folder)

    failing = False
    with fh.connect(pair.path) as ctx:
        x, named = fh.asarray(DATA, device=ctx.pool(split_bytes=0, tolerate=0)), fh.ones(3, device=TASK_1)
        monkeypatch.setattr(Folder, "names", names)
        failing = True
        turns()
        failing = False
        pair.path.rename(away := pair.path.with_name("away"))
        turns()
        away.rename(pair.path)
        pair.path.chmod(0o777)
        turns()
        pair.path.chmod(0o700)
        secrets = (pair.path / "cluster.pem").read_bytes()
        (pair.path / "cluster.pem").unlink()
        pair.entries()[TASK_0].path.write_text("damaged")
        shutil.rmtree(pair.path / "worker.1")
        wait_until(lambda: [x.address for x in pair.entries().values()] == [x.address for x in pair.workers])
        assert (pair.path / "cluster.pem").read_bytes() == secrets
        turns()
        np.testing.assert_array_equal(x.numpy(), DATA)
        assert (named.tolist(), tasks_of(ctx)) == ([1, 1, 1], [TASK_0, TASK_1])
    assert len(said := warnings(caplog)) == 3 and all("keeps the tasks that it has" in text for text in said)


def test_a_frozen_worker_keeps_its_name_and_its_data(joiners):
    frozen = joiners.start()
    with fh.connect(joiners.path, failure_timeout=2) as ctx:
        named = fh.ones(3, device=TASK_0) + 1
        ctx.sync()
        frozen.send_signal(signal.SIGSTOP)
        backdate(joiners.entries()[TASK_0].path, ABANDONED / 2)
        assert "has the name" in joiners.refusal("--task", 0)
        assert joiners.start().task == TASK_1
        wait_until(lambda: not ctx.is_alive(TASK_0) and ctx.is_alive(TASK_1))
        frozen.send_signal(signal.SIGCONT)
        wait_until(lambda: ctx.is_alive(TASK_0))
        assert named.tolist() == [2, 2, 2]


def test_a_silent_task_gives_way_with_a_warning_to_the_newcomer_that_has_its_name(joiners, caplog):
    frozen = joiners.start()
    with fh.connect(joiners.path, failure_timeout=2) as ctx:
        named = fh.ones(3, device=TASK_0)
        ctx.sync()
        frozen.send_signal(signal.SIGSTOP)
        joiners.entries()[TASK_0].path.unlink()
        assert joiners.start().task == TASK_0
        wait_until(lambda: ctx.is_alive(TASK_0))
        with pytest.raises(fh.errors.StaleHandleError, match="replaced by the worker at"):
            (named + 1).numpy()
    assert [f"({frozen.address}) is silent" in text for text in warnings(caplog)] == [True]


def test_a_worker_that_lost_its_name_hands_over_and_joins_again(joiners):
    frozen, _ = joiners.start(), joiners.start()
    with fh.connect(joiners.path, failure_timeout=600) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0)))
        ctx.sync()
        frozen.send_signal(signal.SIGSTOP)
        backdate(joiners.entries()[TASK_0].path, 2 * ABANDONED)
        assert (newcomer := joiners.start()).task == TASK_0
        assert "its name is free again" in newcomer.log
        frozen.send_signal(signal.SIGCONT)
        assert frozen.ready().task == TASK_2
        assert "another worker has taken its name" in frozen.log
        wait_until(lambda: pool.tasks == [TASK_0, TASK_1, TASK_2])
        np.testing.assert_array_equal(x.numpy(), DATA)
        assert (pool.stats().recoveries, joiners.entries()[TASK_0].address) == (0, newcomer.address)


def test_an_update_ends_the_following_unless_it_fails_and_a_folder_resumes_it(pair, joiners):
    def followers():
        return sum(thread.name == "farhand-follower" for thread in threading.enumerate())

    with fh.connect(pair.path) as ctx, refusing_address() as closed:
        x = fh.asarray(DATA, device=ctx.pool(split_bytes=0, tolerate=0))
        ctx.update_cluster(), ctx.update_cluster(pair.path)
        with pytest.raises(fh.errors.UnavailableError):
            ctx.update_cluster({"worker": [closed]}, timeout=0.1)
        joiners.start()
        with pytest.raises(fh.errors.UnauthenticatedError, match="Open another context"):
            ctx.update_cluster(joiners.path)
        assert (tasks_of(ctx), followers()) == ([TASK_0, TASK_1], 1)
        ctx.update_cluster({"worker": [pair.workers[0].address]})
        assert (tasks_of(ctx), followers()) == ([TASK_0], 0)
        ctx.update_cluster(pair.path)
        assert (tasks_of(ctx), followers()) == ([TASK_0, TASK_1], 1)
        np.testing.assert_array_equal(x.numpy(), DATA)
    assert followers() == 0


def test_workers_of_another_protocol_are_named_as_such(pair, monkeypatch):
    with fh.connect({}, credentials=pair.path / "cluster.pem") as ctx:
        monkeypatch.setattr("farhand.protos.wire.PROTOCOL_VERSION", 99)
        for attempt in (fh.connect, ctx.update_cluster):
            with pytest.raises(fh.errors.FailedPreconditionError, match="Install the same"):
                attempt(pair.path)


def test_the_folders_secrets_are_needed_and_allow_code(pair):
    with fh.connect(pair.path):
        assert fh.call(np.negative, fh.ones(2), device=TASK_1).tolist() == [-1, -1]
    with pytest.raises(fh.errors.UnauthenticatedError, match="needs TLS credentials"):
        fh.connect({"worker": [pair.workers[0].address]})


def test_a_folder_that_is_made_anew_brings_new_secrets(joiners):
    first = joiners.start()
    with fh.connect(joiners.path) as ctx:
        first.terminate()
        wait_until(lambda: tasks_of(ctx) == [] and first.poll() == 0)
        shutil.rmtree(joiners.path)
        joiners.start()
        wait_until(lambda: ctx.is_alive(TASK_0))


def test_status_watches_workers_come(joiners):
    Folder(joiners.path).make()
    assert joiners.status() == (1, {})
    with subprocess.Popen([*FARHAND, "status", joiners.path, "--watch", "--json"], stdout=subprocess.PIPE) as watch:
        try:
            assert watch.stdout.readline() == b"[]\n"
            worker = joiners.start()
            (row,) = next(filter(None, map(json.loads, watch.stdout)))
            assert (row["task"], row["state"], row["address"]) == (TASK_0, "up", worker.address)
        finally:
            watch.kill()


def test_a_dead_task_is_dropped_although_a_worker_with_new_secrets_keeps_its_name_fresh(joiners):
    first = joiners.start()
    with fh.connect(joiners.path) as ctx:
        first.send_signal(signal.SIGSTOP)
        shutil.rmtree(joiners.path)
        assert joiners.start().task == TASK_0
        first.end()
        wait_until(lambda: ctx.is_alive(TASK_0), timeout=20)


def test_a_context_still_takes_the_folders_secrets_after_an_update_that_failed(joiners):
    with fh.connect(joiners.path, min_tasks=0) as ctx, refusing_address() as closed:
        with pytest.raises(fh.errors.UnavailableError):
            ctx.update_cluster({"worker": [closed]}, timeout=0.1)
        joiners.start()
        wait_until(lambda: ctx.is_alive(TASK_0), timeout=20)


def test_following_goes_on_after_a_pool_has_refused_to_let_a_task_go(joiners, monkeypatch, caplog):
    first, _ = (joiners.start("--drain", 600, "--memory-limit", "5MiB") for _ in range(2))
    data = np.arange(2.0**20)
    with fh.connect(joiners.path) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool(tolerate=0)))
        ctx.sync()
        with monkeypatch.context() as patch:
            patch.setattr(PoolPlace, "needs", lambda *_: False)  # As if it had turned to the task after saying so.
            first.terminate()
            wait_until(lambda: any("task:0 stays" in text for text in warnings(caplog)))
        joiners.start()
        assert (first.wait(30), pool.tasks) == (0, [TASK_1, TASK_2])
        np.testing.assert_array_equal(x.numpy(), data)


def test_the_command_that_a_message_gives_can_be_pasted(ctx, tmp_path):
    (path := tmp_path / "my run; $x").mkdir(0o700)
    command = f"farhand worker --join {shlex.quote(str(path))}"
    for attempt in (fh.connect, ctx.update_cluster):
        with pytest.raises(fh.errors.UnavailableError, match=re.escape(command)):
            attempt(path)
    assert command in run_python("-m", "farhand", "status", path).stdout


def test_updates_from_several_threads_leave_one_follower(pair):
    with fh.connect({}, credentials=pair.path / "cluster.pem") as ctx:
        for update in [Background(ctx.update_cluster, pair.path) for _ in range(4)]:
            update.result()
        assert sum(thread.name == "farhand-follower" for thread in threading.enumerate()) == 1


def test_a_folder_that_is_made_anew_may_bring_new_secrets_to_the_same_port(joiners, monkeypatch):
    first = joiners.start()
    with fh.connect(joiners.path) as ctx:
        with monkeypatch.context() as patch:
            patch.setattr(following.Follower, "_turn", lambda _: None)  # It misses the moment between the two.
            first.end()
            shutil.rmtree(joiners.path)
            joiners.start("--bind", first.address)
        wait_until(lambda: ctx.is_alive(TASK_0), timeout=20)
