"""A task that is killed or frozen ends every wait on it in time, and one that is merely busy ends none."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import farhand as fh
from farhand.errors import DeadlineExceededError, StaleHandleError, UnavailableError

from faults import (
    FAILURE_TIMEOUT,
    MIB,
    SLACK,
    Background,
    Gate,
    Producer,
    Valve,
    connect,
    ramp,
    within,
)
from gated_worker import keep_the_gil
from support import MM, TASK_0, TASK_1, M, wait_until

SURVIVOR, VICTIM = TASK_0, TASK_1
LARGE = ramp(64 * MIB)  # More than a proxy and its sockets can hold, or it would outlive its sender.


@pytest.fixture
def pair():
    """For a test that starts a process, which must not outlive it."""
    with fh.LocalCluster({"worker": 2}) as cluster:
        yield cluster


# A frozen task takes seconds to notice, so one fault strikes many situations at once, each in a context of its own.


class Scene:
    def __init__(self, stack, cluster, folder, struck, failure_timeout):
        self.struck = struck
        self.valves = {task: stack.enter_context(Valve(cluster.address(task))) for task in (SURVIVOR, VICTIM)}
        self.ctx = stack.enter_context(connect(cluster, self.valves, failure_timeout=failure_timeout))
        self.gate = stack.enter_context(Gate(folder))
        self.kept, self.x = fh.asarray(M, device=SURVIVOR), fh.asarray(M, device=VICTIM)
        self.ctx.sync()

    def large(self, task):
        tensor = fh.arange(LARGE.size, device=task)
        self.ctx.sync()
        return tensor

    def stall(self, task, start):
        """Runs `start` in the background, until a part of what it moves has passed this task's proxy."""
        self.valves[task].shut_after(4 * MIB)
        wait = Background(start)
        assert self.valves[task].shut.wait(20)
        return wait


class Caught(NamedTuple):
    wait: Background  # What the fault interrupts.
    intact: Callable[[], bool]  # Whether the victim has the right data, once it is back.


def holds(tensor, expected):
    return lambda: np.array_equal(tensor.numpy(timeout=20), expected)


def idle(scene):
    return Caught(Background(lambda: scene.struck.wait() and scene.x.numpy()), holds(scene.x, M))


def mid_op(scene):
    product = scene.gate.hold(scene.x) @ scene.x
    return Caught(Background(product.numpy).blocked(), holds(product, MM))


def syncing(scene):
    held = scene.gate.hold(scene.x)
    return Caught(Background(scene.ctx.sync).blocked(), holds(held, M))


def asking_for_stats(scene):
    held = scene.gate.hold(scene.x)
    return Caught(Background(scene.ctx.stats, VICTIM).blocked(), holds(held, M))


def awaiting_a_shape(scene):
    chosen = scene.gate.hold(scene.x)[scene.x > 2]
    return Caught(Background(lambda: chosen.shape).blocked(), holds(chosen, [3, 4]))


def fetching_from_both_tasks(scene):
    held = scene.gate.hold(scene.x)
    return Caught(Background(fh.fetch, [scene.kept, held]).blocked(), holds(held, M))


def computing_on_the_client(scene):
    held = scene.gate.hold(scene.x)
    return Caught(Background(lambda: (held.to_device("/job:client") + 1).numpy()).blocked(), holds(held, M))


def waiting_on_a_task_that_depends_on_it(scene):
    held = scene.gate.hold(scene.x)
    product = held.to_device(SURVIVOR) @ scene.kept
    return Caught(Background(product.numpy).blocked(), lambda: holds(held.to_device(SURVIVOR), M)())


def _held_back(producer):
    wait = Background(producer.run)
    producer.wait_until_held(wait)
    return Caught(wait, lambda: producer.count > 0 and bool(fh.all(producer.total == producer.count)))


def held_back_by_ops(scene):
    return _held_back(Producer(scene.gate.hold(fh.zeros((), device=VICTIM))))


def held_back_by_bytes(scene):
    return _held_back(Producer(scene.gate.hold(fh.zeros((), device=VICTIM)), np.ones(MIB)))


def mid_upload(scene):
    scene.valves[VICTIM].shut_after(4 * MIB)
    tensor = fh.asarray(LARGE, device=VICTIM)
    assert scene.valves[VICTIM].shut.wait(20)
    return Caught(Background(scene.ctx.sync), holds(tensor, LARGE))


def mid_fetch(scene):
    tensor = scene.large(VICTIM)
    return Caught(scene.stall(VICTIM, tensor.numpy), holds(tensor, LARGE))


def source_of_a_copy(scene):
    tensor = scene.large(VICTIM)
    wait = scene.stall(VICTIM, lambda: tensor.to_device(SURVIVOR).numpy())
    return Caught(wait, lambda: holds(tensor.to_device(SURVIVOR), LARGE)())


def destination_of_a_copy(scene):
    tensor = scene.large(SURVIVOR)
    scene.valves[SURVIVOR].shut_after(4 * MIB)
    copy = tensor.to_device(VICTIM)
    assert scene.valves[SURVIVOR].shut.wait(20)
    return Caught(Background(copy.numpy), holds(copy, LARGE))


# The transfers come last, since a valve that stayed shut for long would be a fault itself.
SITUATIONS = [
    idle,
    mid_op,
    syncing,
    asking_for_stats,
    awaiting_a_shape,
    fetching_from_both_tasks,
    computing_on_the_client,
    waiting_on_a_task_that_depends_on_it,
    held_back_by_ops,
    held_back_by_bytes,
    mid_upload,
    mid_fetch,
    source_of_a_copy,
    destination_of_a_copy,
]


class Outcome(NamedTuple):
    wait: Background
    struck_at: float
    survivor: Background  # A computation on the other task, while the victim was away.
    afterwards: Background


def strike(cluster, folder, fault, recovery, failure_timeout):
    def ended(call):
        call.join(20)
        return call

    struck = threading.Event()
    with contextlib.ExitStack() as stack:
        scenes = [Scene(stack, cluster, folder, struck, failure_timeout) for _ in SITUATIONS]
        caught = []
        for situation, scene in zip(SITUATIONS, scenes, strict=True):
            with scene.ctx.as_current():
                caught.append(situation(scene))
        fault(VICTIM)
        struck_at = time.monotonic()
        try:
            struck.set()
            for scene in scenes:
                for valve in scene.valves.values():
                    valve.heal()
            waits = [ended(each.wait) for each in caught]
            survivors = [ended(Background(lambda kept: (kept @ kept).tolist(), scene.kept)) for scene in scenes]
        finally:
            recovery(VICTIM)
        for scene in scenes:
            scene.gate.open()
            wait_until(lambda ctx=scene.ctx: ctx.is_alive(VICTIM))
        afterwards = [ended(Background(each.intact)) for each in caught]
    rows = zip(SITUATIONS, waits, survivors, afterwards, strict=True)
    return {situation: Outcome(wait, struck_at, *rest) for situation, wait, *rest in rows}


@pytest.fixture(scope="module")
def killed(workers, tmp_path_factory):
    # The failure timeout is out of reach, so only the refused redial can end these waits.
    return strike(workers, tmp_path_factory.mktemp("gates"), workers.kill, workers.restart, 60)


@pytest.fixture(scope="module")
def frozen(workers, tmp_path_factory):
    return strike(workers, tmp_path_factory.mktemp("gates"), workers.pause, workers.resume, 2 * FAILURE_TIMEOUT)


def assert_reported(outcome, seconds):
    with pytest.raises(UnavailableError, match=VICTIM):
        outcome.wait.result(0)
    assert 0 < outcome.wait.ended_at - outcome.struck_at < seconds + SLACK
    assert outcome.survivor.result(0) == MM


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_killed_task_is_reported_at_once_and_its_handles_are_stale_after_a_restart(killed, situation):
    assert_reported(killed[situation], 1)
    with pytest.raises(StaleHandleError, match="restarted"):
        killed[situation].afterwards.result(0)


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_frozen_task_is_reported_in_time_and_finishes_its_work_when_it_thaws(frozen, situation):
    assert_reported(frozen[situation], 2 * FAILURE_TIMEOUT)
    assert frozen[situation].afterwards.result(0)


def test_a_task_that_restarts_unannounced_takes_new_ops_and_its_old_handles_say_so(pair):
    with connect(pair) as ctx:
        kept, lost = fh.asarray(M, device=SURVIVOR), fh.asarray(M, device=VICTIM)
        variable, arrived = fh.Variable(M, device=VICTIM), (lost @ lost).to_device(SURVIVOR)
        ctx.sync()
        pair.restart(VICTIM)
        assert (kept.to_device(VICTIM) @ M).tolist() == MM
        assert arrived.tolist() == MM
        for use in (
            lost.numpy,
            lambda: lost + 1,
            lambda: lost.to_device(SURVIVOR),
            variable.numpy,
            lambda: variable.assign_add(1),
            variable.destroy,
        ):
            with pytest.raises(StaleHandleError, match="restarted") as raised:
                use()
            assert raised.value.task == VICTIM
        assert "(2, 2)" in repr(lost)
        ctx.sync()


def test_work_issued_before_a_freeze_is_noticed_runs_once_and_work_refused_after_it_never(workers):
    with connect(workers) as ctx:
        total = fh.Variable(0, device=VICTIM)
        ctx.sync()
        workers.pause(VICTIM)
        try:
            total.assign_add(1)
            with within(FAILURE_TIMEOUT), pytest.raises(UnavailableError):
                ctx.sync()
            with within(0), pytest.raises(UnavailableError):
                total.assign_add(100)
            with within(FAILURE_TIMEOUT):
                assert not ctx.is_alive(VICTIM)
        finally:
            workers.resume(VICTIM)
        wait_until(lambda: ctx.is_alive(VICTIM))
        assert total.item() == 1


def test_updates_that_a_lost_process_never_confirmed_are_of_unknown_outcome_and_are_not_replayed(pair, caplog):
    with connect(pair) as watcher, connect(pair) as reader, connect(pair) as closer, connect(pair) as clean:
        totals = {}
        for ctx in (watcher, reader, closer, clean):
            with ctx.as_current():
                totals[ctx] = fh.Variable(0, device=VICTIM, shared_name="total")
                totals[ctx].assign_add(1)
                ctx.sync()
        pair.pause(VICTIM)
        for ctx in (watcher, reader, closer):
            totals[ctx].assign_add(1)
        pair.kill(VICTIM)
        pair.restart(VICTIM)
        assert all(ctx.is_alive(VICTIM) for ctx in totals)

        with pytest.raises(StaleHandleError, match="outcome is unknown"):
            watcher.sync()
        watcher.sync()
        with pytest.raises(StaleHandleError, match="outcome is unknown"):
            totals[reader].numpy()
        closer.close()
        assert "outcome is unknown" in caplog.text
        clean.sync()
        with pytest.raises(StaleHandleError) as raised:
            totals[clean].numpy()
        assert "unknown" not in str(raised.value)
        assert fh.Variable(0, device=VICTIM, shared_name="total").item() == 0


def test_an_update_that_might_still_have_run_is_called_unknown_by_the_time_its_task_has_restarted(pair):
    with connect(pair) as ctx:
        total = fh.Variable(0, device=VICTIM)
        ctx.sync()
        pair.pause(VICTIM)
        total.assign_add(1)
        pair.kill(VICTIM)
        with pytest.raises(UnavailableError) as first:
            ctx.sync()
        pair.restart(VICTIM)
        assert ctx.is_alive(VICTIM)
        told = str(first.value)
        try:
            ctx.sync()
        except StaleHandleError as error:
            told += str(error)
        assert "outcome is unknown" in told


def test_an_op_that_holds_the_gil_is_not_a_fault(workers, gate):
    with connect(workers) as other, connect(workers, lease=1) as ctx:
        x = fh.asarray(M, device=VICTIM)
        slow = gate.hog(x, 3 * FAILURE_TIMEOUT)
        with other.as_current():
            upload = fh.asarray(LARGE, device=VICTIM)
        waits = [Background((slow @ x).tolist), Background((slow.to_device(SURVIVOR) @ M).tolist)]
        assert ctx.is_alive(VICTIM)
        assert [wait.result() for wait in waits] == [MM, MM]
        assert np.array_equal(upload.numpy(), LARGE)


def test_a_client_that_holds_the_gil_or_sits_idle_past_its_lease_loses_nothing(workers, gate):
    with connect(workers, lease=0.5):
        untouched = fh.asarray(M, device=SURVIVOR)
        held = gate.hold(fh.asarray(M, device=VICTIM))
        wait = Background((held @ held).tolist).blocked()
        keep_the_gil(3 * FAILURE_TIMEOUT)
        gate.open()
        assert wait.result() == MM
        assert (untouched @ untouched).tolist() == MM


def test_a_client_that_starts_first_says_whom_it_waits_for_and_connects_once_that_task_starts(pair, caplog):
    pair.kill(VICTIM)
    connecting = Background(connect, pair)
    start = time.monotonic()
    with within(1), pytest.raises(DeadlineExceededError, match=VICTIM) as raised:
        connect(pair, timeout=1)
    assert time.monotonic() - start >= 1
    assert pair.address(VICTIM) in str(raised.value)

    notice = wait_until(lambda: next((each for each in caplog.records if "waiting for" in each.getMessage()), None))
    assert notice.levelno >= logging.WARNING
    assert VICTIM in notice.getMessage() and SURVIVOR not in notice.getMessage()

    pair.restart(VICTIM)
    with within(1):
        ctx = connecting.result()
    with ctx:
        assert (fh.asarray(M, device=VICTIM) @ M).tolist() == MM
