"""`Context.tensors`."""

import threading

import grpc
import numpy as np
import pytest

import farhand as fh
from farhand.protos import wire
from farhand.protos.monitor_pb2 import LayoutRequest

from faults import Background, connect
from support import TASK_0, TASK_1, cpu, here, wait_until


def test_a_record_says_what_a_tensor_is_and_where_it_was_made(ctx):
    small, first = fh.ones((2, 3), dtype=fh.int16, device=TASK_1), here()
    large, second = fh.Variable(np.zeros(100), device=TASK_0), here()
    found = [(x.shape, x.dtype, x.nbytes, str(x.device), x.op, x.axis, list(x.blocks)) for x in ctx.tensors()]
    assert found == [
        ((100,), np.float64, 800, cpu(TASK_0), "variable", None, []),
        ((2, 3), np.int16, 12, cpu(TASK_1), "full", None, []),
    ]
    assert [x.line for x in ctx.tensors()] == [f"{__file__}:{second}", f"{__file__}:{first}"]
    del small, large
    assert ctx.tensors() == []


def test_blocks_are_those_that_the_tasks_hold(ctx):
    pool = ctx.pool(split_bytes=1000, blocks=8)
    x = fh.asarray(np.arange(1000.0), device=pool)
    uneven, chosen, whole, variable = x[:300] + 1, x[x % 7 < 2], x.sum(), fh.Variable(np.ones((2, 400)), device=pool)
    ctx.sync()
    records = ctx.tensors()  # Before anything has told the client the shape of `chosen`.
    assert [record.shape for record in records] == [(1000,), (2, 400), (300,), (286,), ()]
    for record, tensor in zip(records, (x, variable, uneven, chosen, whole), strict=True):
        info = tensor.debug_info()
        assert (record.nbytes, record.device, record.axis, record.blocks) == (info.nbytes, pool, info.axis, info.blocks)


def test_views_come_last_and_each_value_is_listed_once(ctx, place):
    x = fh.ones(10, device=place)
    views = fh.broadcast_to(x, (1000, 10)), x[:3]
    x[0] = 2
    with fh.GradientTape() as tape:
        tape.watch(x)
        assert [(record.shape, record.is_view) for record in ctx.tensors()] == [((10,), False)]
    fresh = views[0].T
    assert [record.is_view for record in ctx.tensors()] == [False, True, True]
    del fresh


def test_other_contexts_and_the_clients_own_tensors_are_left_out(ctx, shared_cluster):
    mine, local = fh.ones(1, device=TASK_0), fh.ones(2)
    with fh.connect(shared_cluster) as other:
        theirs = fh.ones(3, device=TASK_0)
        assert [[x.shape for x in context.tensors()] for context in (ctx, other)] == [[mine.shape], [theirs.shape]]
    with pytest.raises(fh.errors.FailedPreconditionError, match="closed"):
        other.tensors()
    del local


def test_more_tensors_than_one_question_holds(ctx):
    x = fh.ones(4, device=ctx.pool(split_bytes=0, blocks=4, tolerate=0))
    kept = [x + 1 for _ in range(wire.MAX_LAYOUTS + 10)]
    ctx.sync()
    wait_until(lambda: sum(len(record.blocks) == 4 for record in ctx.tensors()) == len(kept) + 1)


def test_it_waits_behind_no_work_and_for_no_frozen_task(workers, gate):
    with connect(workers, failure_timeout=300) as ctx:
        x = fh.ones(64, device=ctx.pool(split_bytes=0))
        ctx.sync()
        held = gate.hold(fh.ones(3, device=TASK_0))
        unknown = held[held > 0]
        records = wait_until(lambda: (found := Background(ctx.tensors).result(10))[0].blocks and found)
        assert [(record.shape, record.nbytes) for record in records] == [((64,), 512), ((3,), 24), (None, None)]
        workers.pause(TASK_0)
        try:
            wait_until(lambda: len(Background(ctx.tensors).result(10)[0].blocks) == 64)  # The other task has told.
        finally:
            workers.resume(TASK_0)
            gate.open()
        assert unknown.shape == (3,) and x.sum().item() == 64


def test_lost_tensors_are_marked(cluster, cluster_ctx):
    pool = cluster_ctx.pool(split_bytes=0, tolerate=0)
    tensors = fh.asarray(np.ones(300), device=pool), fh.ones(200, device=TASK_1), fh.ones(100, device=TASK_0)
    cluster_ctx.sync()
    cluster.restart(TASK_1)
    pool.settle()
    assert [(x.shape, x.is_lost) for x in cluster_ctx.tensors()] == [((100,), False), ((300,), True), ((200,), True)]
    del tensors


def test_listing_while_another_thread_writes_in_place(ctx):
    x, stop = fh.zeros(4, device=TASK_0), threading.Event()

    def add():
        count = 0
        while not stop.is_set():
            x.__iadd__((x + 1) - x)
            count += 1
        return count

    adder = Background(add)
    try:
        assert {record.shape for _ in range(30) for record in ctx.tensors()} == {(4,)}
    finally:
        stop.set()
    assert [adder.result()] * 4 == x.numpy().tolist()


@pytest.mark.parametrize(
    "request_", [b"\xff", LayoutRequest(handles=range(wire.MAX_LAYOUTS + 1)).SerializeToString()], ids=len
)
def test_a_worker_refuses_a_bad_question(shared_cluster, request_):
    with grpc.insecure_channel(shared_cluster.address(TASK_0)) as channel, pytest.raises(grpc.RpcError) as caught:
        metadata = [("authorization", f"Bearer {shared_cluster.token}")]
        channel.unary_unary("/farhand.Monitor/Layouts")(request_, timeout=20, metadata=metadata)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
