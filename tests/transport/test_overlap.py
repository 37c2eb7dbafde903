"""A large transfer moves beside a task's ops, and holds up only what needs it."""

import gc
import threading
import weakref
from unittest import mock

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection import session as client_session
from farhand.protos import encoding, wire
from farhand.worker.transfers import arrivals

from faults import MIB, Background, Valve, connect, gated_cluster, ramp
from support import TASK_0, TASK_1, TASK_2, free_ports, wait_until

TIMEOUT = 20
SIZE = (wire.WINDOW_CHUNKS + 2) * wire.CHUNK_BYTES


def small_work_goes_on(task):
    """More round trips than the window has batches, each with uploads and frees."""
    for step in range(2 * wire.WINDOW_BATCHES):
        assert (fh.asarray([step], device=task) + np.ones(1)).numpy(timeout=TIMEOUT) == step + 1


class Stalled:
    """Two workers in this process, at which no chunk gets into its array until `flow` is set."""

    def __init__(self, monkeypatch):
        self.reached, self.flow = threading.Event(), threading.Event()
        plain = encoding.Assembly.room

        def room(*arguments):
            self.reached.set()
            assert self.flow.wait(60)
            return plain(*arguments)

        monkeypatch.setattr(encoding.Assembly, "room", room)

    def start(self, kind, nbytes=SIZE):
        source = ramp(nbytes) if kind == "upload" else fh.arange(nbytes // 8, device=TASK_1)
        result = fh.asarray(source, device=TASK_0)
        assert self.reached.wait(TIMEOUT)
        return result


@pytest.fixture(params=[None, 2 * SIZE + 16 * MIB], ids=["no limit", "memory limit"])
def stalled(request, monkeypatch):
    monkeypatch.setenv("FARHAND_SHARED_MEMORY", "0")
    cluster = fh.ClusterSpec({"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}).to_proto()
    first, second = (fh.protos.ServerDef(cluster=cluster, job_name="worker", task_index=index) for index in range(2))
    stall = Stalled(monkeypatch)
    with fh.Server(first, memory_limit=request.param), fh.Server(second), fh.connect(cluster) as stall.context:
        try:
            yield stall
        finally:
            stall.flow.set()


KINDS = pytest.mark.parametrize("kind", ["upload", "copy"])


@KINDS
def test_small_work_passes_a_large_transfer(stalled, monkeypatch, kind):
    monkeypatch.setattr(client_session, "MAX_QUEUED_BYTES", MIB)
    large = stalled.start(kind)
    small_work_goes_on(TASK_0)
    assert fh.ones(2, device=TASK_1).to_device(TASK_0).numpy(timeout=TIMEOUT).tolist() == [1, 1]
    stalled.flow.set()
    assert np.array_equal(large.numpy(), ramp(SIZE))


USES = {
    "op": lambda x: fh.sum(x).numpy(),
    "wide op": lambda x: fh.sum(fh.concat([x[:0], x[:0], x])).numpy(),
    "fetch": lambda x: x.numpy().sum(),
    "copy": lambda x: fh.sum(x.to_device(TASK_1)).numpy(),
    "traced function": lambda x: fh.function(lambda x: fh.sum(x))(x).numpy(),
    "variable": lambda x: fh.Variable(x, device=TASK_0).numpy().sum(),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_what_needs_a_transfer_waits_for_it(stalled, use):
    user = Background(use, stalled.start("upload", 4 * MIB)).blocked()
    stalled.flow.set()
    assert user.result() == ramp(4 * MIB).sum()


@KINDS
def test_sync_waits_for_a_transfer_that_later_work_has_passed(stalled, kind):
    large = stalled.start(kind)
    small_work_goes_on(TASK_0)
    with pytest.raises(fh.errors.DeadlineExceededError):
        stalled.context.sync(timeout=0.2)
    stalled.flow.set()
    stalled.context.sync()
    assert stalled.context.stats(TASK_0).live_bytes == large.debug_info().nbytes


@KINDS
def test_a_tensor_that_is_dropped_on_its_way_leaves_nothing(stalled, kind):
    stalled.start(kind)
    stalled.flow.set()
    wait_until(lambda: not any(stalled.context.stats(task).live_tensors for task in (TASK_0, TASK_1)))
    assert stalled.context.stats(TASK_0).bytes_received == SIZE


@KINDS
def test_a_context_closes_in_the_middle_of_a_transfer(stalled, kind):
    large = stalled.start(kind)
    stalled.context.close()
    with pytest.raises(fh.errors.FailedPreconditionError):
        large.numpy()


@pytest.mark.parametrize("stalled", [SIZE + 16 * MIB], indirect=True)
@KINDS
def test_the_memory_limit_is_met_in_program_order(stalled, kind):
    large = stalled.start(kind)
    with pytest.raises(fh.errors.ResourceExhaustedError):
        fh.ones(SIZE // 8, device=TASK_0).numpy(timeout=TIMEOUT)
    del large
    total = fh.sum(fh.ones(SIZE // 8, device=TASK_0))
    again = fh.asarray(ramp(SIZE), device=TASK_0)
    stalled.flow.set()
    assert fh.fetch([total, again[-1]], timeout=TIMEOUT) == [SIZE // 8, SIZE // 8 - 1]


def test_small_work_passes_a_copy_whose_source_is_still_computing(workers, gate):
    with connect(workers):
        late = gate.hold(fh.arange(MIB, device=TASK_1)).to_device(TASK_0)
        small_work_goes_on(TASK_0)
        gate.open()
        assert late[-1].numpy() == MIB - 1


@pytest.mark.parametrize("count", [1, 50, arrivals.MAX_LATE])
def test_small_work_passes_small_copies_whose_source_is_still_computing(workers, gate, count):
    with connect(workers) as context:
        held = gate.hold(fh.asarray(0, device=TASK_1))
        late = [(held + n).to_device(TASK_0) for n in range(count)]
        small_work_goes_on(TASK_0)
        beyond = (held - 1).to_device(TASK_0)
        gate.open()
        assert fh.fetch([beyond, *late], timeout=TIMEOUT) == list(range(-1, count))
        del held, late, beyond
        wait_until(lambda: not any(context.stats(task).live_tensors for task in (TASK_0, TASK_1)))


def test_a_late_copy_does_not_queue_behind_a_large_one_that_needs_it(workers, gate):
    with connect(workers):
        back = gate.hold(fh.asarray(1, device=TASK_1)).to_device(TASK_0).to_device(TASK_1)
        large = (fh.zeros(MIB, device=TASK_1) + back).to_device(TASK_0)
        with pytest.raises(fh.errors.DeadlineExceededError):
            large.numpy(timeout=0.3)
        gate.open()
        assert fh.sum(large).numpy(timeout=TIMEOUT) == MIB


@pytest.mark.parametrize("size", [1, MIB], ids=["small", "large"])
def test_a_deadline_names_the_task_at_the_end_of_a_chain_of_copies(gate, size):
    with gated_cluster(3) as cluster, connect(cluster):
        copy = gate.hold(fh.ones(size, device=TASK_2)).to_device(TASK_1).to_device(TASK_0)

        def blamed():
            with pytest.raises(fh.errors.DeadlineExceededError) as caught:
                copy.numpy(timeout=0.1)
            return caught.value.task

        wait_until(lambda: blamed() == TASK_2)
        gate.open()
        assert copy[0].item() == 1


@pytest.mark.parametrize("size", [1, MIB], ids=["small", "large"])
def test_cancel_ends_the_copies_that_later_work_has_passed(workers, gate, size):
    with connect(workers) as context:
        held = gate.hold(fh.arange(size, device=TASK_1))
        late = [part.to_device(TASK_0) for part in (held, held + 1)]
        small_work_goes_on(TASK_0)
        context.cancel()
        for copy in late:
            with pytest.raises(fh.errors.CancelledError):
                copy.numpy(timeout=TIMEOUT)
        gate.open()
        assert held.to_device(TASK_0)[-1].numpy() == size - 1


@KINDS
def test_a_transfer_moves_while_an_earlier_op_runs(workers, gate, kind):
    dialled = TASK_0 if kind == "upload" else TASK_1
    with Valve(workers.address(dialled)) as valve, connect(workers, via={dialled: valve}):
        source = ramp(SIZE) if kind == "upload" else fh.arange(SIZE // 8, device=TASK_1)
        gate.hold(fh.ones(1, device=TASK_0))
        large = fh.asarray(source, device=TASK_0)
        wait_until(lambda: valve.passed >= SIZE)
        gate.open()
        assert np.array_equal(large.numpy(), ramp(SIZE))


@pytest.mark.parametrize("stalled", [None], indirect=True)
@KINDS
def test_a_transfer_that_came_early_is_cancelled_like_other_work_that_has_not_started(stalled, gate, monkeypatch, kind):
    heard, plain = threading.Event(), arrivals.Arrivals.cancel
    monkeypatch.setattr(arrivals.Arrivals, "cancel", lambda self: (plain(self), self._announced and heard.set()))
    gate.hold(fh.ones(1, device=TASK_0))
    stalled.flow.set()
    with mock.patch.object(arrivals.Arrivals, "_move", autospec=True, side_effect=arrivals.Arrivals._move) as move:
        large = fh.asarray(ramp(SIZE) if kind == "upload" else fh.arange(SIZE // 8, device=TASK_1), device=TASK_0)
        wait_until(lambda: move.called and move.call_args.args[1].ended.is_set())
    stalled.context.cancel()
    assert heard.wait(TIMEOUT)
    gate.open()
    with pytest.raises(fh.errors.CancelledError):
        large.numpy()
    assert np.array_equal(fh.asarray(ramp(SIZE), device=TASK_0).numpy(), ramp(SIZE))


def test_transfers_that_are_too_large_to_start_early_keep_their_order(stalled, monkeypatch):
    """The second copy needs the first, so it must not get ahead of it in their sender's lane."""
    monkeypatch.setattr(arrivals, "MAX_AHEAD_BYTES", MIB)
    stalled.flow.set()
    for _ in range(20):
        first = fh.ones(MIB // 4, device=TASK_1).to_device(TASK_0)
        second = (first[: MIB // 16].to_device(TASK_1) + 1).to_device(TASK_0)
        assert fh.sum(second).numpy(timeout=TIMEOUT) == MIB // 8


def test_a_copy_that_fails_unread_is_made_again():
    with (
        gated_cluster(2) as cluster,
        Valve(cluster.address(TASK_1)) as valve,
        connect(cluster, via={TASK_1: valve}) as context,
    ):
        source = fh.arange(SIZE // 8, device=TASK_1)
        context.sync()
        valve.shut_after(MIB)
        source.to_device(TASK_0)
        wait_until(lambda: context._inside.link(TASK_0).session.failed_copies)
        valve.heal()
        wait_until(lambda: context.is_alive(TASK_1))
        assert source.to_device(TASK_0)[-1].numpy() == SIZE // 8 - 1


def test_an_outage_of_the_source_that_ends_before_the_copys_turn_fails_nothing(workers, gate):
    with Valve(workers.address(TASK_1)) as valve, connect(workers, via={TASK_1: valve}) as context:
        source = fh.arange(SIZE // 8, device=TASK_1)
        context.sync()
        gate.hold(fh.ones(1, device=TASK_0))
        valve.shut_after(MIB)
        before = source.to_device(TASK_0)
        wait_until(lambda: context._inside.link(TASK_1).down)
        valve.heal()
        wait_until(lambda: context.is_alive(TASK_1))
        after = (source + 1).to_device(TASK_0)
        wait_until(lambda: not context._inside.link(TASK_0).session.queue.qsize())
        assert context.is_alive(TASK_0)  # This round trip gives the new view time to arrive.
        gate.open()
        assert fh.fetch([before[-1], after[-1]], timeout=TIMEOUT) == [SIZE // 8 - 1, SIZE // 8]


def test_a_slow_copy_does_not_hold_the_room_of_later_transfers_that_have_ended(stalled, gate, monkeypatch):
    monkeypatch.setattr(client_session, "MAX_QUEUED_BYTES", 4 * MIB)
    stalled.flow.set()
    slow = gate.hold(fh.ones(MIB // 8, device=TASK_1)).to_device(TASK_0)
    uploads = Background(lambda: [fh.asarray(ramp(2 * MIB), device=TASK_0)[-1].item() for _ in range(8)])
    assert uploads.result(TIMEOUT) == [MIB // 4 - 1] * 8
    gate.open()
    assert slow[-1].item() == 1


def test_a_source_is_freed_while_a_long_op_runs_on_its_copy(workers, gate):
    with connect(workers) as context, connect(workers) as observer, context.as_current():
        wait_until(lambda: not observer.stats(TASK_1).live_bytes)
        copy = gate.hold(fh.arange(MIB, device=TASK_1).to_device(TASK_0))
        wait_until(lambda: not observer.stats(TASK_1).live_bytes)
        gate.open()
        assert copy[-1].item() == MIB - 1


@pytest.mark.parametrize("stalled", [10 * MIB], indirect=True)
def test_a_copy_that_does_not_fit_takes_no_room_that_is_freed_later(stalled, gate):
    stalled.flow.set()
    held = fh.ones(6 * MIB // 8, device=TASK_0)
    copy = gate.hold(fh.ones(5 * MIB // 8, device=TASK_1)).to_device(TASK_0)
    del held
    made = fh.ones(7 * MIB // 8, device=TASK_0)
    gate.open()
    assert made[-1].item() == 1
    with pytest.raises(fh.errors.ResourceExhaustedError):
        copy.numpy()


def test_a_cancelled_pull_lets_go_of_its_array_without_the_collector(stalled, monkeypatch):
    arrays, plain = [], encoding.Assembly.__init__

    def noting(assembly, *arguments):
        plain(assembly, *arguments)
        arrays.extend(map(weakref.ref, assembly.items))

    monkeypatch.setattr(encoding.Assembly, "__init__", noting)
    gc.disable()
    try:
        large = stalled.start("copy")
        stalled.context.cancel()
        with pytest.raises(fh.errors.CancelledError):
            large.numpy(timeout=TIMEOUT)
        stalled.flow.set()
        wait_until(lambda: arrays[0]() is None)
    finally:
        gc.enable()
