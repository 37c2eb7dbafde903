"""Each quick way is really taken, and does what the general one does."""

import contextlib
import dataclasses
import operator
import queue
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import farhand as fh
from farhand.client.arrays import apply, tensor
from farhand.client.connection.session import Session
from farhand.client.pool.recovery.log import Step
from farhand.cluster.transport import duplex
from farhand.ops import elementwise, manipulation
from farhand.protos.instructions import RunOp
from farhand.worker.execution.executor import Executor

from support import TASK_0, free_ports, task_of


@pytest.fixture
def submitted(monkeypatch):
    """Each op that is queued, as its call and its `RunOp`."""
    ops, plain = [], Session.submit_op

    def submit_op(session, call, fields):
        ops.append((call, RunOp.of(tuple(fields))))
        plain(session, call, fields)

    monkeypatch.setattr(Session, "submit_op", submit_op)
    return ops


CALLS = {
    "two tensors": lambda x: (lambda: x + x, elementwise.add, (x, x), {}),
    "a float": lambda x: (lambda: x * 2.5, elementwise.multiply, (x, 2.5), {}),
    "a float first": lambda x: (lambda: 2.5 - x, elementwise.subtract, (2.5, x), {}),
    "an int": lambda x: (lambda: x + 3, elementwise.add, (x, 3), {}),
    "a negative int": lambda x: (lambda: x + -3, elementwise.add, (x, -3), {}),
    "one tensor": lambda x: (lambda: fh.tanh(x), elementwise.tanh, (x,), {}),
    "a view": lambda x: (lambda: x.T, manipulation.permute_dims, (x,), {"axes": None}),
}


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_a_known_call_takes_the_hot_path_and_submits_what_the_general_one_does(ctx, submitted, monkeypatch, case):
    quick, op, operands, attrs = case(fh.ones((2, 3), device=TASK_0))
    results = [apply.apply_on(None, op, *operands, **attrs)]
    with monkeypatch.context() as patch:
        patch.setattr(apply, "run_op", lambda *args, **options: pytest.fail("it took the general path"))
        results.append(quick())
    (general_call, general), (hot_call, hot) = submitted[-2:]
    assert hot_call is general_call
    assert (hot.last_use, hot.operands) == (general.last_use, general.operands)
    assert [hot.outputs, general.outputs] == [x.__value__.id for x in results[::-1]]
    np.testing.assert_array_equal(*fh.fetch(results), strict=True)


@contextlib.contextmanager
def only_the_hot_path(monkeypatch):
    with monkeypatch.context() as patch:
        for module in (apply, tensor):
            patch.setattr(module, "run_op", lambda *args, **options: pytest.fail("it took the general path"))
        yield


@contextlib.contextmanager
def only_the_general_path(monkeypatch, x):
    """The hot path leaves an op alone if the queue seems full."""
    with monkeypatch.context() as patch:
        patch.setattr(x.__value__.place, "direct", SimpleNamespace(queue=queue.SimpleQueue(), room=0))
        yield


KEYS = {
    "a row": lambda i: i,
    "from the end": lambda i: np.int64(-1 - i),
    "a column": lambda i: (slice(None), i),
    "an element": lambda i: (i, 1, -i),
    "among others": lambda i: (None, ..., i, slice(1, None)),
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_a_new_index_takes_the_hot_path_and_submits_what_the_general_one_does(ctx, submitted, monkeypatch, key):
    data = np.arange(5 * 5 * 5).reshape(5, 5, 5)
    x = fh.asarray(data, device=TASK_0)
    with only_the_general_path(monkeypatch, x):
        results = [x[key(0)], x[key(4)]]
    with only_the_hot_path(monkeypatch):
        results += [x[key(4)], x[key(3)]]
    (_, general), (_, hot) = submitted[-3:-1]
    assert len({call for call, _ in submitted[-4:]}) == 1
    assert (hot.last_use, hot.operands) == (general.last_use, general.operands)
    x *= -1  # Views follow their root, and elements are copies.
    for i, found in zip((0, 4, 4, 3), fh.fetch(results), strict=True):
        np.testing.assert_array_equal(found, data[key(i)] * (-1 if found.ndim else 1), strict=True)


@pytest.mark.parametrize("key", [3, -4, (0, 2), (..., -3), (0, 0, 0), 2**70], ids=str)
def test_an_index_out_of_bounds_raises_at_once_though_its_call_is_known(ctx, key):
    x = fh.zeros((3, 2), device=TASK_0)
    for known in (2, -3, (0, 1), (..., -2)):
        x[known] = x[known] + 1
    with pytest.raises(IndexError, match=r"out of bounds|too many"):
        x[key]
    with pytest.raises(IndexError, match=r"out of bounds|too many"):
        x[key] = 1.0


def test_writes_at_new_indices_define_no_new_calls(ctx, submitted):
    def program(x):
        for i in range(1, 40):
            x[i] = x[i - 1] * 0.5
            x[i] += 1.0
            x[i, i % 3] = -x[i, 0]
        return x

    found = program(fh.ones((40, 3), device=TASK_0)).numpy()
    np.testing.assert_array_equal(found, program(np.ones((40, 3))), strict=True)
    assert len({call for call, _ in submitted}) < 10


@pytest.mark.parametrize("change", [operator.iadd, operator.imul, operator.ipow])
@pytest.mark.parametrize("other", [np.full(3, 2.0), 2.5, 3, -3], ids=str)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_known_change_in_place_takes_the_hot_path_and_submits_what_the_general_one_does(
    ctx, submitted, monkeypatch, change, other, is_shared
):
    data = np.arange(1.0, 7).reshape(2, 3)
    y = fh.asarray(other, device=TASK_0) if np.ndim(other) else other
    tensors = [fh.asarray(data, device=TASK_0) for _ in range(2)]
    rows, copies = [x[1] for x in tensors], [x.to_device(TASK_0) for x in tensors if is_shared]
    before = [x.__value__.id for x in tensors]
    with only_the_general_path(monkeypatch, tensors[0]):
        assert change(tensors[0], y) is tensors[0]
    with only_the_hot_path(monkeypatch):
        assert change(tensors[1], y) is tensors[1]
    (general_call, general), (hot_call, hot) = submitted[-2:]
    assert hot_call is general_call and hot.last_use == general.last_use == (not is_shared)
    assert [general.operands[0], hot.operands[0]] == before and hot.operands[1:] == general.operands[1:]
    wanted = change(data.copy(), other).tolist()
    assert [x.tolist() for x in (*tensors, *rows)] == [wanted, wanted, wanted[1], wanted[1]]
    assert all(x.tolist() == data.tolist() for x in copies)


def test_a_write_marks_its_target_as_last_used_only_if_nothing_else_can_read_it(ctx, submitted):
    x = fh.asarray(np.zeros(4), device=TASK_0)
    x[0] = 1
    x[1:] = x[:-1]
    other = x.to_device(TASK_0)
    x[3] = 7
    assert [op.last_use for call, op in submitted if call.op.in_place] == [0b01, 0b11, 0b00]
    assert (x.tolist(), other.tolist()) == ([1, 1, 0, 7], [1, 1, 0, 0])


def test_small_ops_run_on_the_event_loop_and_large_ones_on_the_sessions_thread(monkeypatch):
    threads, plain = [], Executor.run

    def run(executor, batch):
        if any(code >= 0 for code in batch[::2]):
            threads.append(threading.current_thread().name)
        plain(executor, batch)

    monkeypatch.setattr(Executor, "run", run)
    jobs = {"worker": [f"127.0.0.1:{free_ports(1)[0]}"]}
    with contextlib.ExitStack() as stack:
        stack.enter_context(fh.Server({"cluster": jobs, "task": {"type": "worker", "index": 0}}))
        stack.enter_context(fh.connect(jobs))
        # A batch that comes while another is unfinished goes to the thread, so not every one need be inline.
        assert [(fh.ones(2, device=TASK_0) + n).tolist() for n in range(20)][-1] == [20, 20]
        assert "farhand-server" in threads
        threads.clear()
        large = fh.ones(1 << 20, device=TASK_0)
        assert large.numpy().all()
        assert threads == ["farhand-executor"]


def test_sessions_poll_grpc_themselves_and_use_a_local_stream(ctx):
    assert {type(link._call) for link in ctx._inside.links.values()} == {duplex._Polled}
    assert sum(thread.name == "farhand-watcher" for thread in threading.enumerate()) >= len(ctx._inside.links)


@pytest.mark.parametrize("case", CALLS.values(), ids=CALLS)
def test_a_known_call_on_a_pool_takes_the_hot_path_and_logs_what_the_general_one_does(ctx, monkeypatch, case):
    x = fh.ones((4, 3), device=ctx.pool(blocks=2, split_bytes=0))
    quick, op, operands, attrs = case(x)
    place, steps = x.__value__.place, []

    def put(entry, plain=place._put):
        if type(entry) is Step:
            [fact], (call, _, outputs, last_use, given) = entry.facts, entry.work
            assert entry.stamp and outputs == [fact.handle]
            made = dataclasses.astuple(dataclasses.replace(fact, handle=0, site=0))
            rest = dataclasses.replace(entry, work=None, facts=[], rewrites=list(entry.rewrites), site=0, stamp=0)
            steps.append((call, last_use, given, made, dataclasses.astuple(rest)))
        plain(entry)

    monkeypatch.setattr(place, "_put", put)
    results = [apply.apply_on(None, op, *operands, **attrs)]
    with monkeypatch.context() as patch:
        patch.setattr(apply, "run_op", lambda *args, **options: pytest.fail("it took the general path"))
        results.append(quick())
    assert len(steps) == 2 and steps[0] == steps[1]
    assert results[0].debug_info().blocks == results[1].debug_info().blocks
    np.testing.assert_array_equal(*fh.fetch(results), strict=True)


def test_a_known_call_on_a_pool_still_counts_its_gather_and_follows_the_scope(ctx):
    pool = ctx.pool(blocks=3, split_bytes=0)
    x = fh.eye(4, device=pool)
    for count in (1, 2, 3):
        assert fh.linalg.det(x).item() == 1 and sum(pool.stats().gathers.values()) == count
    for _ in range(2):
        assert (x + x).device == pool
        with fh.device(TASK_0):
            assert task_of(x + x) == TASK_0


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_cuts_each_new_whole_operand_in_step(ctx, axis):
    random, pool = np.random.default_rng(0), ctx.pool()
    data = random.normal(size=(700, 500))
    x = fh.resplit(fh.asarray(data, device=pool), axis)
    for _ in range(4):
        line = random.integers(-9, 9, (700, 1) if axis == 0 else 500).astype(float)
        whole = fh.asarray(line, device=pool)
        assert whole.debug_info().axis is None
        np.testing.assert_array_equal((x * whole).numpy(), data * line)
        vector, turned = fh.reshape(whole, -1), x if axis else x.T
        np.testing.assert_allclose((turned @ vector).numpy(), (data if axis else data.T) @ line.ravel(), atol=1e-9)
