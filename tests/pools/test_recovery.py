"""A lost task costs a pool time and not data, and what is beyond repair is an error."""

import contextlib
import functools
import gc
import logging
import os
import re
import time

import numpy as np
import pytest

import farhand as fh
from farhand.client.pool.recovery.machine import Limits, Machine
from farhand.errors import CancelledError, FailedPreconditionError, StaleHandleError, UnavailableError

from faults import FAILURE_TIMEOUT, MIB, Background, gated_cluster
from support import TASK_0, TASK_1, TASK_2, TASK_3, wait_until

TASKS = [TASK_0, TASK_1, TASK_2]
A = np.random.default_rng(0).random((70, 5))
LARGE = np.random.default_rng(1).random((700, 500))


@pytest.fixture
def three(tmp_path):
    with gated_cluster(3, data_dirs=[tmp_path]) as cluster:
        yield cluster


@pytest.fixture
def ctx(three):
    with fh.connect(three, failure_timeout=FAILURE_TIMEOUT) as context:
        yield context


@pytest.fixture
def pool(ctx):
    return ctx.pool(split_bytes=0)


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def second_copies(ctx, tasks=TASKS):
    return sum(ctx.read_metric("farhand_pool_second_copy_bytes", task) for task in tasks)


@pytest.mark.parametrize("array", [A, LARGE], ids=["small", "large"])
def test_an_upload_outlives_a_kill_that_follows_at_once(three, ctx, pool, array, caplog):
    x = fh.asarray(array, device=pool)
    three.kill(TASK_0)
    x[1:] += x[:-1]
    assert x.numpy().tolist() == np.concatenate([array[:1], array[1:] + array[:-1]]).tolist()
    pool.settle()
    stats = pool.stats()
    assert (stats.recoveries, stats.protected, pool.tasks) == (1, True, [TASK_1, TASK_2])
    [line] = warnings_of(caplog)
    assert re.search(rf"lost {TASK_0} .* replayed {stats.ops_replayed} ops in [\d.]+ s", line)
    assert ctx.read_metric("farhand_pool_recoveries_total", TASK_1) == 1
    ctx.sync()


def test_a_task_that_restarts_or_is_added_gets_its_share(cluster, cluster_ctx):
    pool = cluster_ctx.pool()
    x = fh.asarray(LARGE, device=pool) * 2
    for change, tasks in (
        (lambda: cluster.kill(TASK_1), [TASK_0, TASK_2]),
        (lambda: cluster.restart(TASK_1), TASKS),
        (lambda: cluster.add("worker"), [*TASKS, TASK_3]),
        (lambda: cluster.remove(TASK_0), [TASK_1, TASK_2, TASK_3]),
    ):
        change()
        pool.settle()
        assert pool.tasks == tasks == sorted({task for task, _, _ in x.debug_info().blocks})
        assert all(cluster_ctx.stats(task).live_bytes == pytest.approx(x.nbytes / len(tasks), 0.1) for task in tasks)
        assert second_copies(cluster_ctx, tasks) == x.nbytes
        np.testing.assert_array_equal(x.numpy(), LARGE * 2)
    assert pool.stats().recoveries == 1


def test_a_frozen_task_is_left_behind_and_joins_again_with_nothing_of_its_past(three, ctx, pool):
    v = fh.Variable(LARGE, device=pool)
    three.pause(TASK_1)
    for _ in range(5):
        v.assign_add(v.max() * 0 + 1)
    np.testing.assert_array_equal(v.numpy(), LARGE + 1 + 1 + 1 + 1 + 1)
    assert pool.tasks == [TASK_0, TASK_2]
    ctx.sync()
    three.resume(TASK_1)
    pool.settle()
    assert pool.tasks == TASKS and second_copies(ctx) == LARGE.nbytes
    np.testing.assert_array_equal(v.numpy(), LARGE + 1 + 1 + 1 + 1 + 1)
    del v
    assert second_copies(ctx) == 0 and {ctx.stats(task).live_tensors for task in TASKS} == {0}


@pytest.mark.parametrize("others", [[TASK_1], [TASK_1, TASK_2]], ids=["one peer", "all peers"])
def test_tasks_that_cannot_reach_each_other_count_as_one_loss(three, pool, others):
    x = fh.asarray(LARGE, device=pool)
    expected = fh.resplit(x, 1).sum().item()
    for other in others:
        three.partition(TASK_0, other)
    assert fh.resplit(x, 1).sum().item() == expected
    assert len(pool.tasks) == 2 and not {TASK_0, others[-1]} <= set(pool.tasks)
    three.heal()
    pool.settle()
    assert pool.tasks == TASKS and fh.resplit(x, 1).sum().item() == expected


def test_with_too_many_silent_the_pool_waits_and_gives_up_nothing(three, ctx, pool):
    v = fh.Variable(LARGE, device=pool)
    pool.settle()
    for task in TASKS:
        three.partition(task, "/job:client")
    v.assign_add(v.max() * 0 + 1)
    for use in (v.numpy, lambda: v + 1, ctx.sync, pool.settle):
        with pytest.raises(UnavailableError, match="resumes when they return"):
            use()
    assert "<unavailable>" in repr(v) and not pool.stats().protected
    three.heal()
    assert all(map(ctx.is_alive, TASKS))
    np.testing.assert_array_equal(v.numpy(), LARGE + 1)


def test_with_too_many_dead_only_what_cannot_be_rebuilt_is_stale(three, ctx, pool, tmp_path):
    x, v = fh.asarray(LARGE, device=pool), fh.Variable(LARGE, device=pool)
    mean, drawn = x.mean(), fh.random.default_rng(0, device=pool).random(100)
    before = fh.fetch([mean, drawn])
    fh.checkpoint.save(tmp_path / "state", [v])
    pool.settle()
    three.pause(TASK_1)
    three.kill(TASK_0)
    three.kill(TASK_1)
    for use in (x.numpy, lambda: x + 1, v.numpy):
        with pytest.raises(StaleHandleError, match=r"tolerate=1 .* made by .* at .*test_recovery.py"):
            use()
    assert "<stale>" in repr(x)
    assert all(map(np.array_equal, before, fh.fetch([mean, drawn])))
    fh.checkpoint.restore(tmp_path / "state", [v])
    np.testing.assert_array_equal(v.numpy(), LARGE)
    ctx.sync()


def test_two_at_once_are_tolerated_if_asked_for(three, ctx):
    x = fh.asarray(LARGE, device=(pool := ctx.pool(tolerate=2))) + 1
    pool.settle()
    three.pause(TASK_0)
    three.kill(TASK_2)
    three.kill(TASK_0)
    np.testing.assert_array_equal(x.numpy(), LARGE + 1)
    assert pool.tasks == [TASK_1] and not pool.stats().protected


def test_an_op_that_failed_replays_as_that_failure(three, ctx, pool):
    x, v = fh.asarray(A, device=pool), fh.Variable(A, device=pool)
    three.inject(TASK_1, fh.errors.DataLossError("once only"), op="exp")
    three.inject(TASK_1, fh.errors.DataLossError("not this time"), op="assign_add", after_ops=1)
    bad = fh.exp(x)[:3] + 1
    for step in (1.0, 10.0, 100.0):
        v.assign_add(step)
    with pytest.raises(fh.errors.DataLossError, match="not this time"):
        v.numpy()
    three.kill(TASK_1)
    with pytest.raises(fh.errors.DataLossError, match=r"exp at .*test_recovery.py.* once only"):
        bad.numpy()
    np.testing.assert_array_equal(v.numpy(), A + 1 + 100)
    ctx.sync()


def test_a_failed_update_that_nobody_has_seen_is_still_raised(three, ctx, pool):
    v = fh.Variable(np.arange(6), device=pool)
    v **= fh.asarray([1, 1, 1, 1, 1, -1], device=pool)
    pool.settle()
    three.restart(TASK_2)
    pool.settle()
    with pytest.raises(ValueError, match="negative"):
        ctx.sync()
    assert v.tolist() == [0, 1, 2, 3, 4, 5]


def test_what_was_cancelled_stays_so_and_a_cancel_spares_a_replay(three, ctx, pool, gate, tmp_path):
    v = fh.Variable(A, device=pool)
    v.assign_add(1.0)
    ctx.sync()
    gate.hold(fh.ones(1, device=TASK_0))
    v.assign_add(10.0)
    ctx.cancel()
    ctx.is_alive(TASK_0)
    gate.open()
    with pytest.raises(CancelledError):
        v.numpy()
    frozen = three.inject(TASK_1, "pause", during="replay")
    three.kill(TASK_2)
    frozen.wait(30)
    ctx.cancel()
    three.resume(TASK_1)
    np.testing.assert_array_equal(v.numpy(), A + 1)


def test_destroyed_variables_stay_destroyed(three, ctx, pool):
    destroyed, reset, kept = (fh.Variable(A, device=pool, container=name) for name in ("", "old", ""))
    destroyed.destroy()
    ctx.reset("old")
    three.kill(TASK_0)
    for v, why in ((destroyed, "has been destroyed"), (reset, "reset of container 'old'")):
        with pytest.raises(FailedPreconditionError, match=why):
            v.numpy()
    np.testing.assert_array_equal(kept.numpy(), A)


def test_only_a_pure_function_runs_again_once_it_has_been_read(three, pool, tmp_path):
    def noisy(block):
        return block + np.random.default_rng().random()

    def noted(path, block):
        with open(path, "a") as file:
            file.write("x")
        return block * 2

    x = fh.asarray(A, device=pool)
    fh.save(tmp_path / "a.npy", x)
    results = [
        fh.map_blocks(noisy, x),
        fh.map_blocks(functools.partial(noted, tmp_path / "pure"), x, pure=True),
        fh.map_blocks(functools.partial(noted, tmp_path / "impure"), x),
        fh.call(lambda: os.getpid(), device=pool),
        fh.load(tmp_path / "a.npy", device=pool) + 1,
    ]
    before = fh.fetch(results)
    np.save(tmp_path / "a.npy", -A)
    three.kill(TASK_0)
    assert all(map(np.array_equal, before, fh.fetch(results)))
    assert len((tmp_path / "pure").read_text()) == 2 * len((tmp_path / "impure").read_text()) == 128
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), -A)


def test_a_remote_object_lasts_as_long_as_the_first_task(three, pool):
    seen = fh.call(list, device=pool, keep=True)

    def count():
        return fh.call(lambda items: items.append(0) or len(items), seen, device=pool).item()

    assert count() == 1
    three.restart(TASK_1)
    assert count() == 2
    three.kill(TASK_0)
    with pytest.raises(StaleHandleError, match=r"this object .*cannot leave its task.* Make it again\.$"):
        count()


@pytest.mark.parametrize("ending", ["returns", "raises", "keeps"])
def test_a_call_that_another_tasks_loss_cuts_short_changes_its_object_once(three, ctx, pool, tmp_path, ending):
    seen, begun, may_end = fh.call(list, device=pool, keep=True), tmp_path / "begun", tmp_path / "may end"

    def change(items):
        items.append(0)
        begun.touch()
        while not may_end.exists():
            time.sleep(0.01)
        if ending == "raises":
            raise KeyError(len(items))
        return np.full(MIB, len(items))

    result = fh.call(change, seen, device=pool, keep=ending == "keeps")
    wait_until(begun.exists)
    three.kill(TASK_2)
    may_end.touch()
    if ending == "raises":
        with pytest.raises(fh.errors.Error, match="KeyError: 1"):
            result.numpy()
    else:
        assert fh.call(np.max, result, device=pool).item() == 1
    assert fh.call(len, seen, device=pool).item() == 1 and pool.stats().recoveries == 1
    del result, seen
    gc.collect()
    pool.settle()
    assert ctx.tensors() == [] and ctx.stats(TASK_0).live_bytes == 0


def test_a_call_lets_go_of_its_result_once_that_is_kept(pool, tmp_path):
    class Noted:
        def __del__(self):
            (tmp_path / "gone").touch()

    fh.call(Noted, device=pool, keep=True)
    pool.settle()
    wait_until((tmp_path / "gone").exists)


def test_an_op_that_keeps_killing_its_task_fails_and_names_its_line(three, pool):
    x = fh.arange(100, device=pool)
    deadly = fh.map_blocks(lambda block: os._exit(1) if 99 in block else block, x)
    with pytest.raises(fh.errors.Error, match=r"map_blocks at .*test_recovery.py.* 2 tasks died"):
        (deadly + 1).numpy()
    assert x.sum().item() == 4950 and pool.tasks == [TASK_0]


def test_copies_to_and_from_a_pool_outlive_a_kill_on_the_way(three, ctx, pool):
    x = fh.asarray(LARGE, device=TASK_1).to_device(pool)
    three.restart(TASK_1)
    pool.settle()
    other = ctx.pool(blocks=5)
    for target in (TASK_0, other, "/job:client"):
        kill = three.inject(TASK_2, "kill", during="transfer")
        np.testing.assert_array_equal(x.to_device(target).numpy(), LARGE)
        assert kill.fired
        ctx.sync()
        three.restart(TASK_2)
        pool.settle()


def test_whole_views_keep_their_layout_on_a_task_that_joins(three, ctx):
    pool = ctx.pool()
    base = fh.asarray(np.random.default_rng(2).random((200, 301), np.float32), device=pool) * 1
    views = [base[:, :300], base[::-1], base.T[::2], base[:, 7], fh.broadcast_to(base[0], (50, 301)), base[3:4, ::3]]
    del base

    def sums():
        return [x.sum().to_device(task).item() for task in TASKS for x in views for x in (x, x @ x.T, fh.exp(x))]

    before = sums()
    three.restart(TASK_1)
    pool.settle()
    assert sums() == before


def test_the_log_and_the_second_copies_stay_flat_in_a_loop(three, ctx, monkeypatch):
    monkeypatch.setattr(Machine.__init__, "__defaults__", (Limits(steps=200),))
    pool = ctx.pool(split_bytes=0)
    x, v = fh.asarray(A, device=pool), fh.Variable(np.zeros(7), device=pool)
    for _ in range(20):
        for _ in range(50):
            x = x[::-1] + np.ones(5)
            v += 1
        ctx.sync()
        assert pool.stats().logged_ops <= 400 and second_copies(ctx) <= 4 * A.nbytes
    three.kill(TASK_0)
    assert v.tolist() == [1000] * 7 and np.allclose(x.numpy(), A + 1000)
    assert pool.stats().ops_replayed <= 400 and pool.stats().snapshots >= 10


def test_an_upload_is_let_go_once_only_small_results_depend_on_it(ctx):
    x = fh.asarray(LARGE, device=ctx.pool())
    mean = x.mean()
    assert second_copies(ctx) == LARGE.nbytes
    del x
    wait_until(lambda: second_copies(ctx) == 0)
    assert mean.item() == pytest.approx(LARGE.mean())


def test_second_copies_give_way_to_the_program(caplog):
    with fh.LocalCluster({"worker": 2}, memory_limit=20 * MIB) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool()
        x = fh.asarray(np.ones(2 * MIB), device=pool)
        pool.settle()
        assert pool.stats().protected
        x += 1
        y = x * 2
        assert (x.sum().item(), y.sum().item()) == (4 * MIB, 8 * MIB)
        pool.settle()
        assert not pool.stats().protected
        del y
        pool.settle()
        assert pool.stats().protected
        [line] = warnings_of(caplog)
        assert "short of memory" in line
        cluster.kill(TASK_0)
        assert x.sum().item() == 4 * MIB


def test_a_wait_outlives_a_kill_and_ends_with_the_context(three, ctx, pool):
    x = fh.asarray(A, device=pool)
    three.pause(TASK_2)
    waiting = Background(x.numpy).blocked()
    three.kill(TASK_2)
    np.testing.assert_array_equal(waiting.result(), A)
    with fh.connect(three.spec.to_dict() | {"worker": {0: three.address(TASK_0)}}, token=three.token) as other:
        y = fh.ones(3, device=other.pool())
        three.pause(TASK_0)
        waiting = Background(y.numpy).blocked()
    three.resume(TASK_0)
    with pytest.raises(FailedPreconditionError, match="closed"):
        waiting.result()


def test_the_pools_thread_misses_no_call_that_comes_while_it_works(ctx, pool):
    x = fh.ones(3, device=pool)
    for _ in range(60):
        for _ in range(300):
            x = x[:]
        assert Background(pool.stats).result().recoveries == 0


@pytest.mark.parametrize("tolerate", [0, 1])
def test_a_join_needs_little_room_and_leaves_views_as_views(tolerate):
    with fh.LocalCluster({"worker": 2}, memory_limit=17 * MIB) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(tolerate=tolerate)
        tensors = [fh.arange(MIB // 8, device=pool) + index for index in range(30)]
        views = [x[start:][::1] for x in tensors for start in (1, 2)]
        cluster.add("worker")
        pool.settle()
        assert pool.tasks == TASKS and pool.stats().recoveries == 0
        assert sum(ctx.stats(task).live_bytes for task in TASKS) == 30 * MIB
        assert [x[0].item() for x in views] == [index + start for index in range(30) for start in (1, 2)]


def test_a_silent_task_is_waited_for_if_the_others_cannot_hold_its_share():
    with (
        fh.LocalCluster({"worker": 2}, memory_limit=16 * MIB) as cluster,
        fh.connect(cluster, failure_timeout=FAILURE_TIMEOUT) as ctx,
    ):
        x = fh.ones(10 * MIB, dtype=fh.uint8, device=ctx.pool())
        y = x + 1
        ctx.sync()
        cluster.pause(TASK_1)
        with pytest.raises(UnavailableError):
            y.numpy()
        cluster.resume(TASK_1)
        assert (x.min().item(), y.min().item()) == (1, 2)


def test_protection_outlasts_a_hopeless_op_and_comes_back_by_itself(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(MIB // 2))
    with (
        fh.LocalCluster({"worker": 2}, memory_limit=20 * MIB, data_dirs=[tmp_path]) as cluster,
        fh.connect(cluster) as ctx,
    ):
        pool = ctx.pool()
        x, total = fh.asarray(np.ones(MIB), device=pool), 0
        with pytest.raises(MemoryError):
            (x[:, None] * x[:100]).sum().item()
        for _ in range(20):
            total = total + fh.load(tmp_path / "x.npy", device=pool).sum()
        assert total.item() == 10 * MIB and pool.stats().protected
        assert fh.ones(14 * MIB, dtype=fh.uint8, device=TASK_0)[0].item() == 1
        assert not pool.stats().protected
        wait_until(lambda: pool.stats().protected)


def test_a_frozen_task_stalls_neither_a_copy_into_the_pool_nor_for_a_remote_object(three, ctx, pool):
    source, kept = fh.asarray(A, device=TASK_1), fh.call(list, device=pool, keep=True)
    pool.settle()
    three.pause(TASK_0)
    np.testing.assert_array_equal(source.to_device(pool).numpy(), A)
    with pytest.raises(StaleHandleError):
        fh.call(len, kept, device=pool)


def test_a_replay_does_not_run_what_was_cancelled_just_before_the_kill(three, ctx, pool, gate):
    v = fh.Variable(A, device=pool)
    ctx.sync()
    gate.hold(fh.ones(1, device=TASK_0))
    for _ in range(5):
        v.assign_add(1.0)
    ctx.cancel()
    three.kill(TASK_2)
    wait_until(lambda: TASK_2 not in pool.tasks)
    gate.open()
    with pytest.raises(CancelledError):
        v.numpy()
    np.testing.assert_array_equal(v.numpy(), A)


@pytest.mark.parametrize("is_seen", [False, True])
def test_a_failed_update_of_a_dropped_variable_is_raised_once(three, ctx, pool, is_seen):
    v = fh.Variable(np.arange(6), device=pool)
    v **= fh.asarray([1, 1, 1, 1, 1, -1], device=pool)
    result = v + 1
    del v
    with pytest.raises(ValueError, match="negative") if is_seen else contextlib.nullcontext():
        result.numpy() if is_seen else pool.settle()
    three.restart(TASK_1)
    pool.settle()
    with contextlib.nullcontext() if is_seen else pytest.raises(ValueError, match="negative"):
        ctx.sync()
    ctx.sync()


def test_a_pool_says_at_once_whether_it_is_protected(three, pool):
    assert pool.stats().protected
    three.pause(TASK_1)  # So that no recovery can end.
    three.kill(TASK_0)
    assert not pool.stats().protected
    three.resume(TASK_1)
    pool.settle()
    assert pool.stats().protected


@pytest.mark.parametrize("split_bytes", [0, MIB])
def test_a_task_that_wakes_does_not_put_an_old_save_over_a_new_one(three, ctx, tmp_path, split_bytes):
    pool = ctx.pool(split_bytes=split_bytes)
    x = fh.asarray(A, device=pool)
    frozen = three.inject(TASK_0, "pause", op="save")
    fh.save(tmp_path / "x.npy", x)
    fh.save(tmp_path / "x.npy", -x)
    assert frozen.fired
    three.resume(TASK_0)
    pool.settle()
    assert pool.tasks == TASKS
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), -A)


def test_copies_between_tasks_that_cannot_reach_each_other_go_through_the_client(three, ctx, pool):
    x, named = fh.asarray(A, device=pool), fh.asarray(A, device=TASK_1)
    other = ctx.pool(blocks=2, split_bytes=0)
    ctx.sync()
    three.partition(TASK_1, TASK_2)
    for copy in (x.to_device(TASK_1), x.to_device(other), named.to_device(pool)):
        np.testing.assert_array_equal(copy.numpy(), A)
