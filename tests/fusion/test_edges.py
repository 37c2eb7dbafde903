"""Where fusion could show after all: in odd bits, in the count of a failed chain, and in the memory that it holds."""

import contextlib
import gc
import sys
import threading
import weakref

import numpy as np
import pytest

import farhand as fh
from farhand.errors import InvalidArgumentError, ResourceExhaustedError
from farhand.protos.wire import KIB, MIB
from farhand.worker.threads.workers import Workers

from support import TASK_0, here, wait_until

SIZE = 40 * MIB


@pytest.fixture(scope="module")
def shared_cluster():
    with fh.LocalCluster({"worker": 2}, threads=1) as cluster:
        yield cluster


def refused_at(line):
    return pytest.raises(ResourceExhaustedError, match=rf" at .*test_edges.py:{line}\b")


def assert_same_bits(ctx, place, tmp_path, function, *arrays):
    tensors = [fh.asarray(x, device=place) for x in arrays]
    found = function(fh, *tensors).numpy()
    with ctx.profile(tmp_path / "profile.json"), np.errstate(all="ignore"):
        wanted = function(np, *arrays) if place == TASK_0 else function(fh, *tensors).numpy()
    np.testing.assert_array_equal(found.view(np.uint8), wanted.view(np.uint8))


def test_clip_to_a_column_keeps_the_signs_of_its_zeros(ctx, place, tmp_path):
    zeros = np.random.default_rng(0).choice([0.0, -0.0], (201, 1500))
    assert_same_bits(ctx, place, tmp_path, lambda xp, x, low: xp.clip(x, low, 1), zeros, zeros[:, :1].copy())


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_a_cast_of_numbers_that_do_not_fit_has_the_same_bits(ctx, place, tmp_path, dtype):
    numbers = np.random.default_rng(0).choice([np.nan, np.inf, -3.5, 1e30, 5e9, -5e9], 600_011)
    assert_same_bits(ctx, place, tmp_path, lambda xp, x: x.astype(dtype), numbers)


def test_a_failed_op_and_those_after_it_do_not_count_as_run(ctx, place):
    x = fh.arange(MIB, device=place)
    ctx.sync()
    for _ in range(2):
        before = ctx.stats(TASK_0).ops_run
        with pytest.raises(InvalidArgumentError):
            fh.max(((x + 1) ** np.int64(-1) * 2) + 3).item()
        assert ctx.stats(TASK_0).ops_run - before == 1


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("on_pool", "term"),
    [
        pytest.param(False, lambda x: fh.reshape(fh.reshape(x.T, (-1,)), x.shape), id="reshaped"),
        pytest.param(True, lambda x: x.T, id="turned"),
        pytest.param(True, lambda x: x[::-1], id="reversed"),
        pytest.param(True, lambda x: x**x, id="not fused"),
    ],
)
def test_a_long_chain_does_not_pile_up_its_dropped_terms(on_pool, term):
    with fh.LocalCluster({"worker": 1 + on_pool}, threads=1) as cluster, fh.connect(cluster) as ctx:

        def peak():
            with open(f"/proc/{cluster.pid(TASK_0)}/status") as status:
                return next(int(line.split()[1]) * KIB for line in status if line.startswith("VmHWM"))

        total = x = fh.ones((1000, 1000), device=ctx.pool(tolerate=0) if on_pool else TASK_0)
        ctx.sync()
        before = peak()
        for _ in range(120):
            total = total + term(x)
        assert fh.max(total).item() == 121
        assert peak() - before < 150 * MIB


def test_a_reshape_that_copies_gets_the_room_of_dropped_results():
    with fh.LocalCluster({"worker": 1}, memory_limit=int(3.6 * SIZE)) as cluster, fh.connect(cluster) as ctx:
        x = fh.ones((SIZE // 8192, 1024), device=TASK_0)
        ctx.sync()
        y = (x + 1) * 2
        flat = fh.reshape(x.T, (-1,))
        assert fh.fetch([flat[-1], y[0, 0]]) == [1, 4]


def test_a_memory_limit_refuses_just_the_op_when_one_task_has_all_the_rows():
    with fh.LocalCluster({"worker": 4}, memory_limit=int(3.9 * SIZE)) as cluster, fh.connect(cluster) as ctx:
        x = fh.ones(4 * SIZE // 8, device=ctx.pool(tolerate=0))[: SIZE // 8]
        ctx.sync()
        lines = [(-x, here()) for _ in range(3)]
        with refused_at(lines[2][1]):
            fh.max(lines[2][0]).item()
        assert lines[1][0][0].item() == -1


def test_a_helper_thread_that_fails_lets_go_of_its_arrays_without_the_collector():
    workers, arrays, begun = Workers(2), [], threading.Event()

    def fail():
        arrays.append(weakref.ref(array := np.ones(1)))
        begun.set()
        raise MemoryError(len(array))

    gc.disable()
    try:
        with contextlib.suppress(MemoryError):
            workers.run([lambda: begun.wait(20), fail])
            pytest.fail("the error was lost")
        wait_until(lambda: arrays[0]() is None)
    finally:
        gc.enable()
        workers.close()


@pytest.mark.parametrize("shape", [(1031, 1031), (9, 130, 601)])
def test_operands_that_lie_across_each_other_give_numpys_bits(ctx, shape):
    random, pool = np.random.default_rng(0), ctx.pool()
    x, y = random.normal(size=shape), random.normal(size=shape[::-1]).astype("float32")

    def work(xp, x, y):
        return [x - y.T, y.T / x[::-1], xp.where(x < y.T, y.T, 0), y - x.T, y.T * x[0], y.T[::-1] + x]

    for found, wanted in zip(work(fh, *(fh.asarray(a, device=pool) for a in (x, y))), work(np, x, y), strict=True):
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)
