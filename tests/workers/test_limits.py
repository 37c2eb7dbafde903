"""Past each limit comes a quick, clear refusal for one client, and what is stored stays."""

import contextlib
import functools
import os
import queue
import re
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import farhand as fh
from farhand.client.arrays import tree
from farhand.client.arrays.apply import apply
from farhand.client.connection import session as client_session
from farhand.client.connection import state as client_state
from farhand.client.pool.pool import MAX_BLOCKS
from farhand.client.tracing.plan import MAX_PART_BYTES
from farhand.client.values import signatures
from farhand.cluster.security.access import Access
from farhand.cluster.specs import files
from farhand.cluster.transport.channels import SERVICE, Dialer
from farhand.ops.base import REGISTRY, define
from farhand.protos import wire
from farhand.protos.wire import KIB, MIB
from farhand.protos.worker_pb2 import Command, Open, Report
from farhand.worker.formats import hdf5
from farhand.worker.sessions import leases
from farhand.worker.storage import memory
from farhand.worker.transfers import arrivals

from support import MM, ROOT, TASK_0, TASK_1, M, free_ports, wait_until

Exhausted = fh.errors.ResourceExhaustedError
LIMIT = 4 * MIB
TIMEOUT = 10  # For waits that a wedged stream would never end.


@pytest.fixture(scope="module")
def plain_cluster():
    with fh.LocalCluster({"worker": 2}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def small_cluster():
    with fh.LocalCluster({"worker": 2}, memory_limit=LIMIT) as cluster:
        yield cluster


@contextlib.contextmanager
def keeping_data(cluster):
    """A context whose stored tensor must outlast whatever is refused in the block."""
    with fh.connect(cluster) as context:
        wait_until(lambda: not any(context.stats(task).live_tensors for task in (TASK_0, TASK_1)))
        kept = fh.asarray(M, device=TASK_0)
        yield context
        assert kept.numpy(timeout=TIMEOUT).tolist() == M.tolist()


@pytest.fixture
def plain(plain_cluster):
    with keeping_data(plain_cluster) as context:
        yield context


@pytest.fixture
def small(small_cluster):
    with keeping_data(small_cluster) as context:
        yield context


def ones(nbytes, device=TASK_0):
    return fh.ones(nbytes, dtype=fh.uint8, device=device)


def holds_ones(tensor, nbytes):
    return np.array_equal(tensor.numpy(), np.ones(nbytes, np.uint8))


def test_the_documented_limits_are_those_of_the_code():
    rows = re.findall(
        r"^\| ([^|]+?) \| ([\d,]+)( [KM]iB)?[^|]* \| (.+) \|$", (ROOT / "docs/limits.md").read_text(), re.M
    )
    units = {"": 1, " KiB": KIB, " MiB": MIB}
    assert {name: int(number.replace(",", "")) * units[unit] for name, number, unit, _ in rows} == {
        "Dimensions of a tensor": wire.MAX_RANK,
        "Operands and results of one op": signatures.MAX_OPERANDS,
        "One op's other arguments": signatures.MAX_ATTRIBUTE_BYTES,
        "Nesting of lists, tuples and dicts": tree.MAX_DEPTH,
        "Queued ops and frees": client_session.MAX_QUEUED,
        "Queued uploads and copies": client_session.MAX_QUEUED_BYTES,
        "Late small copies that other work passes": arrivals.MAX_LATE,
        "Batches sent but not yet run": wire.WINDOW_BATCHES,
        "One task's part of a traced function": MAX_PART_BYTES,
        "Blocks of a pool": MAX_BLOCKS,
        "Tasks of a pool": wire.MAX_MEMBERS,
        "Pools, and changes of their tasks": wire.MAX_TEAMS,
        "One gRPC message": wire.MAX_MESSAGE_BYTES,
        "Contexts on one worker": leases.MAX_SESSIONS,
        "Links on the way to an HDF5 array, or nested virtual datasets": hdf5._MAX_HOPS,
        "A cluster or token file": files._MAX_BYTES,
    }
    text = " ".join((ROOT / "docs/limits.md").read_text().split())
    assert f"at least {memory.MIN_ARRAY_BYTES} bytes" in text
    assert f"up to {wire.BATCH_ENTRIES:,} entries" in text
    assert f"chunks of {wire.CHUNK_BYTES // MIB} MiB" in text


# The machine's memory


def vast():
    """A terabyte that takes 16 bytes."""
    return fh.broadcast_to(fh.asarray([1.0, 2.0], device=TASK_0), (2**36, 2))


TERABYTES = {
    "zeros": lambda: fh.zeros(2**37, device=TASK_0),
    "arange": lambda: fh.arange(2**37, device=TASK_0),
    "broadcasting": lambda: fh.ones((2**19, 1), device=TASK_0) + fh.ones(2**18, device=TASK_0),
    "matmul": lambda: fh.ones((2**19, 1), device=TASK_0) @ fh.ones((1, 2**18), device=TASK_0),
    "astype": lambda: fh.astype(vast(), fh.int64),
    "copy": lambda: vast().to_device(TASK_1) + 1,
}


@pytest.mark.parametrize("make", TERABYTES.values(), ids=TERABYTES)
def test_a_terabyte_is_refused_before_it_is_allocated(plain, make):
    with pytest.raises(Exhausted, match=r"test_limits\.py.*needs 1,099,511,627,776 bytes") as refusal:
        fh.sum(make()).numpy(timeout=TIMEOUT)
    assert isinstance(refusal.value, MemoryError)


def test_a_terabyte_is_refused_on_the_client_too():
    with pytest.raises(Exhausted, match="1,099,511,627,776 bytes"):
        fh.zeros(2**37).numpy()


# memory_limit

TOO_MUCH = {
    "op": lambda: ones(LIMIT + 1),
    "op beside its input": lambda: ones(3 * MIB) + 1,
    "upload": lambda: fh.asarray(np.ones(3 * LIMIT, np.uint8), device=TASK_0),
    "shape that depends on data": lambda: ones(LIMIT * 3 // 8)[fh.ones(LIMIT * 3 // 8, dtype=fh.bool, device=TASK_0)],
    "reshape that must copy": lambda: fh.reshape(fh.broadcast_to(ones(2), (LIMIT, 2)), -1),
    "op on a copied broadcast": lambda: fh.broadcast_to(ones(1, TASK_1), (LIMIT + 1,)).to_device(TASK_0) + 0,
    "variable": lambda: fh.Variable(np.ones(LIMIT + 1, np.uint8), device=TASK_0),
}


@pytest.mark.parametrize("make", TOO_MUCH.values(), ids=TOO_MUCH)
def test_what_would_pass_the_memory_limit_is_refused_and_takes_no_room(small, make):
    with pytest.raises(Exhausted, match=r"test_limits\.py.*limit of 4,194,304.*--memory-limit") as refusal:
        make().numpy()
    assert refusal.value.task == TASK_0
    del refusal
    assert holds_ones(ones(LIMIT - KIB), LIMIT - KIB)


def test_freed_memory_is_usable_by_the_very_next_op(small):
    sums = [fh.sum(ones(3 * MIB)) for _ in range(20)]
    assert fh.fetch(sums) == [3 * MIB] * 20


@pytest.mark.parametrize("nbytes", [64 * KIB, 2 * MIB], ids=["inline", "chunked"])
@pytest.mark.parametrize("source", ["client", "worker"])
def test_a_refused_copy_keeps_its_source_and_works_once_there_is_room(small, source, nbytes):
    ballast = ones(LIMIT - 32 * KIB)
    original = ones(nbytes, TASK_1 if source == "worker" else None)
    with pytest.raises(Exhausted, match="memory limit"):
        original.to_device(TASK_0).numpy()
    assert holds_ones(ballast, LIMIT - 32 * KIB)
    del ballast
    assert holds_ones(original.to_device(TASK_0), nbytes)


def test_views_and_writes_need_no_second_buffer(small):
    x = fh.reshape(ones(3 * MIB), (3, MIB))
    views = [x.T, x[1:], fh.flip(x)]
    assert [int(fh.max(view)) for view in views] == [1, 1, 1]
    x[0, 0] = 7
    assert x[0, :2].numpy().tolist() == [7, 1]


def test_a_variable_update_that_needs_too_large_a_copy_leaves_the_variable_as_it_was(small):
    variable = fh.Variable(ones(3 * MIB))
    variable.assign_add(1)
    snapshot = variable.read()
    variable.assign_add(1)
    with pytest.raises(Exhausted, match="not updated"):
        small.sync()
    assert np.unique(snapshot.numpy()).tolist() == np.unique(variable.numpy()).tolist() == [2]
    del snapshot
    variable.assign_add(1)
    assert np.unique(variable.numpy()).tolist() == [3]


def test_a_shared_variable_takes_room_until_it_is_destroyed(small, small_cluster):
    with fh.connect(small_cluster):
        fh.Variable(ones(3 * MIB), shared_name="large")
    with pytest.raises(Exhausted):
        ones(2 * MIB).numpy()
    small.reset()
    assert holds_ones(ones(2 * MIB), 2 * MIB)


@pytest.mark.parametrize("nbytes", [0, 8, 4 * KIB])
def test_many_small_tensors_reach_the_memory_limit(small, nbytes):
    fitting = (LIMIT - memory.MIN_ARRAY_BYTES) // max(nbytes, memory.MIN_ARRAY_BYTES)
    tensors = [ones(nbytes) for _ in range(fitting + 1)]
    with pytest.raises(Exhausted, match="memory limit"):
        tensors[-1].numpy()
    assert holds_ones(tensors[0], nbytes) and holds_ones(tensors[-2], nbytes)
    tensors.clear()
    assert holds_ones(ones(LIMIT - KIB), LIMIT - KIB)


def test_clients_share_the_memory_limit_and_only_the_latecomer_is_refused(small, small_cluster):
    with fh.connect(small_cluster):
        theirs = ones(3 * MIB)
        assert int(fh.sum(theirs)) == 3 * MIB
        with small.as_current(), pytest.raises(Exhausted):
            ones(2 * MIB).numpy()
        assert int(fh.sum(theirs)) == 3 * MIB
    wait_until(lambda: small.stats(TASK_0).live_bytes == M.nbytes)
    assert holds_ones(ones(2 * MIB), 2 * MIB)


# Rank and nesting


def test_the_highest_rank_works_everywhere(plain):
    shape = (2, *[1] * (wire.MAX_RANK - 2), 3)
    array = np.arange(6.0).reshape(shape)
    x = fh.asarray(array, device=TASK_1).to_device(TASK_0)
    np.testing.assert_array_equal((x + x).numpy(), 2 * array, strict=True)
    assert float(fh.sum(x)) == 15
    variable = fh.Variable(x)
    variable.assign_add(x)
    np.testing.assert_array_equal(variable.numpy(), 2 * array, strict=True)


ONE_MORE_DIMENSION = {
    "zeros": lambda x: fh.zeros((*x.shape, 1), device=TASK_0),
    "reshape": lambda x: fh.reshape(x, (*x.shape, 1)),
    "expand_dims": lambda x: fh.expand_dims(x, 0),
    "stack": lambda x: fh.stack([x, x]),
    "index": lambda x: x[None],
    "broadcast_to": lambda x: fh.broadcast_to(x, (2, *x.shape)),
    "asarray": lambda x: fh.asarray([x.tolist()], device=TASK_0),
}


@pytest.mark.parametrize("grow", ONE_MORE_DIMENSION.values(), ids=ONE_MORE_DIMENSION)
def test_a_higher_rank_is_refused_on_the_users_line(plain, grow):
    x = fh.ones((1,) * wire.MAX_RANK, device=TASK_0)
    with pytest.raises(ValueError, match="64"):
        grow(x)


def nested(leaf, depth):
    wrappers = [lambda inner: [inner], lambda inner: (inner,), lambda inner: {0: inner}]
    return functools.reduce(lambda inner, level: wrappers[level % 3](inner), range(depth), leaf)


def test_nesting_is_refused_one_past_the_limit(plain):
    x = fh.asarray(7, device=TASK_0)
    assert fh.fetch(nested(x, tree.MAX_DEPTH)) == nested(7, tree.MAX_DEPTH)
    cycle = [x]
    cycle.append(cycle)
    for structure in (nested(x, tree.MAX_DEPTH + 1), cycle):
        with pytest.raises(fh.errors.InvalidArgumentError, match="more than 100 deep"):
            fh.fetch(structure)


# Message size


def test_a_tensor_larger_than_a_message_goes_up_across_and_down(plain):
    array = np.arange(wire.MAX_MESSAGE_BYTES // 4 + 1, dtype=np.int32)
    assert np.array_equal(fh.asarray(array, device=TASK_0).to_device(TASK_1).numpy(), array)


OVERSIZED = {
    "attribute just past the limit": lambda: fh.Variable(
        1, device=TASK_0, container="c" * signatures.MAX_ATTRIBUTE_BYTES
    ),
    "attribute": lambda: fh.Variable(1, device=TASK_0, container="c" * wire.MAX_MESSAGE_BYTES),
    "integer": lambda: fh.arange(3, device=TASK_0) < 1 << 8 * wire.MAX_MESSAGE_BYTES,
    "operands": lambda: fh.stack([ones(1)] * (signatures.MAX_OPERANDS + 1)),
}


@pytest.mark.parametrize("issue", OVERSIZED.values(), ids=OVERSIZED)
def test_an_oversized_op_is_refused_on_the_users_line(plain, issue):
    with pytest.raises(Exhausted, match="the limit is 1,048,576"):
        issue()


def test_an_oversized_reset_is_refused_on_the_users_line(plain):
    with pytest.raises(Exhausted, match="limit"):
        plain.reset("c" * (signatures.MAX_ATTRIBUTE_BYTES + 1))


def test_ops_at_the_limits_fit_in_a_message():
    widest = signatures.MAX_OPERANDS * signatures.OPERAND_BYTES + signatures.MAX_ATTRIBUTE_BYTES
    uncounted = wire.BATCH_ENTRIES * signatures._WIDE_BYTES
    assert wire.BATCH_BYTES + uncounted + widest < wire.MAX_MESSAGE_BYTES


def test_large_attributes_that_together_exceed_a_message_all_arrive(plain):
    size = signatures.MAX_ATTRIBUTE_BYTES - 100
    variables = [fh.Variable(n, device=TASK_0, container=str(n).ljust(size)) for n in range(70)]
    assert fh.fetch(variables, timeout=TIMEOUT) == list(range(70))


def test_wide_ops_do_not_pile_up_in_the_cache(plain):
    x = ones(1)
    fh.concat([x, x])
    before = len(signatures.cached)
    assert [fh.concat([x] * count).shape for count in range(2000, 2010)] == [(count,) for count in range(2000, 2010)]
    assert len(signatures.cached) == before


def test_many_long_errors_in_one_fetch_do_not_exceed_a_message(plain):
    variable = fh.Variable(1, device=TASK_0, shared_name="n" * (signatures.MAX_ATTRIBUTE_BYTES - 100))
    variable.destroy()
    failed = variable.read()
    with pytest.raises(fh.errors.FailedPreconditionError):
        fh.fetch([failed] * 200, timeout=TIMEOUT)


# Queues


class SlowWorker:
    """TASK_0, served by this process, with an op that counts its runs and waits for `gate`."""

    def __init__(self):
        self.gate, self.ran = threading.Event(), 0
        self.op = define("gated", self._kernel, lambda x: ((), x.dtype), stateful=True, bounded=False)

    def _kernel(self, owner, x):
        assert self.gate.wait(60)
        self.ran += 1
        return np.asarray(x.flat[0])

    def outrun(self, context, count, operand):
        """Issues ops until the client is held back, then opens the gate. Returns the most that were ever pending."""
        link = context._inside.link(TASK_0)

        def produce():
            producer.append(threading.get_ident())
            lead = 0
            for issued in range(1, count + 1):
                result = apply(self.op, operand(issued))
                lead = max(lead, issued - self.ran)
            assert result.numpy() == count
            return lead

        def held_back():
            frame = sys._current_frames().get(producer[0]) if producer else None
            names = [entry.name for entry in traceback.extract_stack(frame)] if frame else []
            drained = link.session.queue.empty() or len(link._sender._outgoing.kept) >= wire.WINDOW_BATCHES
            return "numpy" in names or ("wait_for_room" in names and "wait" in names and drained)

        producer = []
        with ThreadPoolExecutor(1) as pool:
            future = pool.submit(produce)
            try:
                wait_until(lambda: future.done() or held_back())
            finally:
                self.gate.set()
            lead = future.result()
        assert self.ran == count
        return lead


@pytest.fixture
def slow():
    cluster = fh.ClusterSpec({"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}).to_proto()
    first, second = (fh.protos.ServerDef(cluster=cluster, job_name="worker", task_index=index) for index in range(2))
    worker = SlowWorker()
    try:
        with fh.Server(first), fh.Server(second), fh.connect(cluster) as context:
            yield worker, context
            worker.gate.set()
    finally:
        worker.gate.set()
        del REGISTRY["gated"]


def test_a_fast_client_is_held_to_the_queues_depth(slow):
    worker, context = slow
    room = client_session.MAX_QUEUED + (wire.WINDOW_BATCHES + 1) * wire.BATCH_ENTRIES
    count = room // 2 + 5000
    x = fh.asarray(count, device=TASK_0)
    # Each op comes with the free of the one before.
    assert client_session.MAX_QUEUED // 2 <= worker.outrun(context, count, lambda n: x) <= room // 2 + 1


@pytest.mark.parametrize("nbytes", [64 * KIB, 512 * KIB], ids=["inline", "chunked"])
@pytest.mark.parametrize("source", [None, TASK_1], ids=["uploads", "copies"])
def test_a_fast_client_is_held_to_the_queues_bytes(slow, monkeypatch, source, nbytes):
    worker, context = slow
    monkeypatch.setattr(client_session, "MAX_QUEUED_BYTES", 2 * MIB)
    fitting = 2 * MIB // nbytes

    def operand(n):
        return fh.full(nbytes // 8, n, device=source).to_device(TASK_0)

    assert fitting <= worker.outrun(context, 4 * fitting, operand) <= fitting + 3


@pytest.mark.parametrize("traced", [False, True])
def test_a_run_of_wide_ops_is_cut_into_batches_by_size(slow, monkeypatch, traced):
    worker, context = slow
    monkeypatch.setattr(wire, "BATCH_BYTES", 16 * KIB)
    sizes, frame = [], wire.frame
    monkeypatch.setattr(wire, "frame", lambda body, *rest: sizes.append(len(body)) or frame(body, *rest))
    x, width = ones(1), 2000
    parts = [ones(1) for _ in range(width)]
    concat = fh.function(lambda: fh.concat(parts)) if traced else lambda: fh.concat(parts)
    concat().numpy()
    sizes.clear()
    # With the window full, all that follows waits in the queue and could leave as one batch.
    sender = context._inside.link(TASK_0)._sender

    def window_is_full():
        apply(worker.op, x)
        return len(sender._outgoing.kept) >= wire.WINDOW_BATCHES

    wait_until(window_is_full)
    results = [concat() for _ in range(50)]
    worker.gate.set()
    assert holds_ones(results[-1], width)
    assert max(sizes) <= wire.BATCH_BYTES + width * signatures.OPERAND_BYTES


# Contexts


def test_a_full_worker_refuses_one_more_context_until_another_leaves(monkeypatch):
    # A worker that takes longer over a farewell keeps that place until its lease ends.
    monkeypatch.setattr(client_state, "_FAREWELL", 60)
    with (
        fh.LocalCluster({"worker": 1}) as cluster,
        fh.connect(cluster),
        grpc.insecure_channel(cluster.address(TASK_0), [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        kept = fh.asarray(M, device=TASK_0)
        call = channel.stream_stream(f"/{SERVICE}/Session")
        # A session whose stream has ended keeps its place for its lease, and costs this process no threads.
        for _ in range(leases.MAX_SESSIONS - 2):
            opening = Open(protocol=wire.PROTOCOL_VERSION, task=TASK_0, session=os.urandom(16), attempt=1)
            opening.lease = opening.failure_timeout = 600
            commands = queue.SimpleQueue()
            commands.put(Command(open=opening).SerializeToString())
            stream = call(iter(commands.get, None), metadata=Access(cluster.token).metadata, timeout=TIMEOUT)
            try:
                assert Report.FromString(next(stream)).welcome.accepted
            finally:
                stream.cancel()
                commands.put(None)
        # The refused one's last redial may arrive after the other has left, and then has that place for its own lease.
        with fh.connect(cluster, lease=600), pytest.raises(Exhausted, match=r"already serves 1,?024 contexts"):
            fh.connect(cluster, timeout=600, lease=0.01)
        assert (kept @ kept).numpy().tolist() == MM
        dialer = Dialer(Access(cluster.token), 60)
        wait_until(lambda: dialer.status(cluster.address(TASK_0), 60).contexts < leases.MAX_SESSIONS)
        with fh.connect(cluster):
            assert holds_ones(ones(3), 3)
