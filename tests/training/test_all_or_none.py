"""A step's updates apply all or none, and no update vanishes unreported."""

import contextlib
import re
import threading
import warnings

import numpy as np
import pytest

import farhand as fh
from farhand.client.dispatch import copies as transfers
from farhand.client.dispatch.transaction import BETWEEN_COMMITS, Transaction
from farhand.errors import CancelledError, ResourceExhaustedError

from faults import MIB, Gate, connect
from support import CLIENT, ROOT, TASK_0, TASK_1, wait_until

TASKS = [TASK_0, TASK_1]
BIG = (5, MIB // 8)  # It fits once under the limit.


@pytest.fixture
def ctx(workers):
    with connect(workers, failure_timeout=30) as context:
        yield context


@pytest.fixture(scope="module")
def small_workers():
    with fh.LocalCluster({"worker": 2}, memory_limit=8 * MIB) as cluster:
        yield cluster


@pytest.fixture
def tight(small_workers):
    with fh.connect(small_workers) as context:
        wait_until(lambda: not any(context.stats(task).live_bytes for task in TASKS))
        yield context


@pytest.fixture
def at_commit(monkeypatch):
    """Has a function run between the two phases of each of the coordinator's steps."""

    def arrange(action):
        commit = Transaction.commit
        monkeypatch.setattr(Transaction, "commit", lambda self: (action(), commit(self)))

    return arrange


def mirrored(*values):
    strategy = fh.distribute.MirroredStrategy(TASKS)
    with strategy.scope():
        return strategy, *map(fh.Variable, values)


def copies(strategy, variable):
    return [x.tolist() for x in strategy.run(variable.read)]


def forget_failures(ctx):
    for _ in range(8):
        with contextlib.suppress(fh.errors.Error):
            return ctx.sync()
    ctx.sync()


def power_of_items(v):
    v[1] **= fh.asarray(-1)


MISTAKES = {
    "power": lambda v: v.__ipow__(fh.asarray([1, -1])),
    "power of items": power_of_items,
    "row": lambda v: v.scatter_add(fh.asarray([0, 2]), 1),
    "operand": lambda v: v.assign(fh.arange(2)[fh.asarray([0, 9])]),
}


@pytest.mark.parametrize("name", MISTAKES)
@pytest.mark.parametrize("how", ["coordinator", "mirrored", "traced"])
def test_an_update_that_fails_takes_the_steps_others_with_it(ctx, how, name):
    strategy, count, v = mirrored(0, [5, 7])

    def step():
        count.assign_add(1)
        MISTAKES[name](v)

    with pytest.raises(fh.errors.Error):
        if how == "coordinator":
            fh.distribute.Coordinator(ctx).schedule(step).result()
        else:
            (fh.function(strategy.run) if how == "traced" else strategy.run)(step)
            ctx.sync()
    ctx.sync()
    assert (copies(strategy, count), copies(strategy, v)) == ([0, 0], [[5, 7]] * 2)


def test_an_update_whose_dtypes_numpy_refuses_takes_the_others_with_it(ctx):
    count, flags = fh.Variable(0, device=TASK_0), fh.Variable([True], device=TASK_1)
    with pytest.raises(TypeError):
        fh.distribute.Coordinator(ctx).schedule(lambda: (count.assign_add(1), flags.assign_sub([True]))).result()
    assert count.item() == 0


def test_a_step_without_room_for_one_update_applies_none(tight):
    count, table = fh.Variable(0, device=TASK_1), fh.Variable(np.zeros(BIG), device=TASK_0)
    held, coordinator = table[0], fh.distribute.Coordinator(tight)

    def step():
        count.assign_add(1)
        table.assign_add(1.0)

    with pytest.raises(ResourceExhaustedError):
        coordinator.schedule(step).result()
    del held
    coordinator.schedule(step).result()
    assert (count.item(), table[0, 0].item()) == (1, 1)


def test_an_update_that_loses_its_room_between_the_phases_waits_in_the_variable(tight, at_commit):
    table, held = fh.Variable(np.zeros(BIG), device=TASK_0), []
    at_commit(lambda: held.append(table.read()))
    fh.distribute.Coordinator(tight).schedule(table.assign_add, 1.0).result()
    with pytest.raises(ResourceExhaustedError):
        table[0, 0].item()
    assert held.pop()[0, 0].item() == 0
    assert table[0, 0].item() == 1


def test_one_replica_without_room_keeps_the_update_from_all(tight):
    strategy, table = mirrored(np.zeros(BIG))
    held = strategy.run(table.read)[1]
    table.assign_add(1.0)
    with pytest.raises(ResourceExhaustedError, match="not updated"):
        tight.sync()
    del held
    table.assign_add(2.0)
    assert fh.fetch(strategy.run(lambda: table[0, 0])) == [2, 2]


def test_votes_reach_a_task_that_has_no_room_for_an_empty_tensor(tight):
    strategy, v = mirrored(np.zeros(2))
    v.assign_add(1.0)
    with fh.device(TASK_1):
        filling = [fh.ones(8 * MIB - 8192, dtype=fh.uint8), *(fh.ones(0) for _ in range(16))]
    with pytest.raises(ResourceExhaustedError):
        filling[-1].numpy()
    v.assign_add(1.0)
    tight.sync()
    filling.clear()
    assert copies(strategy, v) == [[2, 2]] * 2


def test_a_cancel_does_not_stop_a_step_that_has_begun_to_apply(ctx, gate, at_commit):
    first, second = (fh.Variable(0, device=task) for task in TASKS)
    at_commit(fh.device(TASK_1)(lambda: gate.hold(fh.ones(1))))
    future = fh.distribute.Coordinator(ctx).schedule(lambda: (first.assign_add(1), second.assign_add(1)))
    wait_until(first.item)
    with BETWEEN_COMMITS:
        ctx.cancel()
    assert ctx.is_alive(TASK_1)
    gate.open()
    future.result()
    assert second.item() == 1


@pytest.mark.parametrize("traced", [False, True])
def test_a_cancel_leaves_mirrored_copies_equal_while_one_replica_is_busy(ctx, gate, traced):
    strategy, v = mirrored(0)
    update = fh.function(v.assign_add) if traced else v.assign_add
    gate.hold(fh.ones(1, device=TASK_1))
    update(1)
    assert ctx.is_alive(TASK_0)
    ctx.cancel()
    assert ctx.is_alive(TASK_1)
    gate.open()
    with pytest.raises(CancelledError):
        ctx.sync()
    forget_failures(ctx)
    assert copies(strategy, v) == [0, 0]


def test_a_replica_that_has_voted_commits_in_spite_of_a_cancel(ctx, tmp_path, monkeypatch):
    strategy, v = mirrored(0)
    bring = transfers.on
    with Gate(tmp_path) as gate:
        busy = []

        def stall_the_second_task(value, place, site):
            if value.op == "vote" and place.task == TASK_1 != value.place.task:
                busy.append(gate.hold(fh.ones(1, device=TASK_1)))
            return bring(value, place, site)

        monkeypatch.setattr(transfers, "on", stall_the_second_task)
        v.assign_add(1)
        assert busy and v.item() == 1
        ctx.cancel()
        assert ctx.is_alive(TASK_1)
    assert copies(strategy, v) == [1, 1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("traced", [False, True])
def test_overlapping_steps_lose_no_operator_on_items(ctx, traced):
    table, together = fh.Variable(np.ones((3, 2)), device=TASK_0), threading.Barrier(4, timeout=30)

    def update(rows):
        table[rows] += 2
        table[1, 0] *= 2
        table[rows, 1] -= 1

    change = fh.function(update) if traced else update
    fh.distribute.Coordinator(ctx).map(lambda rows: (change(rows), together.wait()), [np.array([0, 2, 2])] * 4)
    assert table.tolist() == [[9, 5], [16, 1], [9, 5]]


def test_items_that_were_read_earlier_are_written_back_as_they_are(ctx):
    v, rows = fh.Variable([1, 2], device=TASK_0), np.array([0])
    items = v[rows]
    v.assign(50)
    items += 1
    v[rows] = items
    assert v.tolist() == [2, 50]


@pytest.mark.parametrize("how", ["coordinator", "traced step", "mirrored", "traced run"])
def test_reading_after_an_update_gives_the_old_value_and_warns(ctx, how):
    strategy, m, w = mirrored(1.0, 0.0)

    def stale():
        m.assign(m + 1)
        w.assign_add(m)

    def cured():
        new = m + 1
        m.assign(new)
        w.assign_add(new)

    def run(step):
        if how in ("mirrored", "traced run"):
            return (strategy.run if how == "mirrored" else fh.function(strategy.run))(step)
        return fh.distribute.Coordinator(ctx).schedule(step if how == "coordinator" else fh.function(step)).result()

    with pytest.warns(UserWarning, match=r"test_all_or_none.py:\d+ and then reads it .* new value as a tensor"):
        run(stale)
    with warnings.catch_warnings(action="error"):
        run(cured)
    assert fh.fetch([m, w]) == [3, 1 + 3]


def test_a_dropped_variable_is_freed_and_its_failed_update_still_reported(tight):
    v = fh.Variable(np.zeros(BIG), device=TASK_0)
    v[fh.asarray([99], device=TASK_0)] = 1.0
    del v
    assert fh.ones(BIG, device=TASK_0)[0, 0].item() == 1
    with pytest.raises(IndexError, match="not updated"):
        tight.sync()


@pytest.mark.parametrize("device", [TASK_0, CLIENT])
@pytest.mark.parametrize("by_reading", [False, True])
def test_an_update_of_a_variable_that_was_never_made_is_reported_once(ctx, device, by_reading):
    v = fh.Variable(fh.linalg.inv(fh.zeros((1, 1), device=device)))
    v += 1
    with pytest.raises(np.linalg.LinAlgError, match="not updated"):
        v.numpy() if by_reading else ctx.sync()
    ctx.sync()


def test_an_uploaded_variable_needs_no_room_for_a_second_copy(tight):
    v = fh.Variable(np.ones(BIG), device=TASK_0)
    v *= 3
    assert fh.min(v).item() == 3


def test_the_documented_loop_outlives_a_loss_during_its_restore(tmp_path, monkeypatch):
    ps, steps, restore = "/job:ps/task:0", iter(range(10**6)), fh.checkpoint.Manager.restore
    loop = re.search(r"```python\n(state = .*?)```", (ROOT / "docs/training.md").read_text(), re.S)[1]
    mishaps = ["restart", "kill"]

    def step(state, data):
        if next(steps) == 5:
            cluster.kill(ps)
            cluster.restart(ps)
        state["steps"].assign_add(1)

    def eventful_restore(self, state, **options):
        if mishaps and not options:
            getattr(cluster, mishaps.pop())(ps)
        return restore(self, state, **options)

    monkeypatch.setattr(fh.checkpoint.Manager, "restore", eventful_restore)
    monkeypatch.chdir(tmp_path)
    with fh.LocalCluster({"ps": 1, "worker": 1}) as cluster, fh.connect(cluster) as context:
        names = {
            "ctx": context,
            "step": step,
            "images": 0,
            "labels": 0,
            "weights": fh.Variable(0, device=ps),
        }
        exec("import time, farhand as fh\n" + loop.replace("1000", "20").replace("200", "10"), names)
        assert (mishaps, names["state"]["steps"].item()) == ([], 20)
