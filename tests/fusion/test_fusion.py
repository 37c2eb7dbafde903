"""Fusion changes no bit, no error's line and no count of ops, and stores only what is wanted."""

import numpy as np
import pytest
import threadpoolctl
from fusion import chains

import farhand as fh
from farhand.errors import InvalidArgumentError, ResourceExhaustedError

from support import TASK_0, here, wait_until

ROWS = 50_003
ARRAY = np.random.default_rng(0).normal(size=1 << 19)
LINE = r" at .*test_fusion.py:{}\b"


@pytest.fixture(scope="module")
def shared_cluster():
    with fh.LocalCluster({"worker": 3}, threads=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def threaded():
    with fh.LocalCluster({"worker": 1}, threads=3) as cluster:
        yield cluster


def fused(ctx):
    return ctx.read_metric("farhand_fused_ops_total", TASK_0)


def bits(results):
    return [(x.shape, x.dtype, x.tobytes()) for x in results]


def chain(seed, given, device, after_each=lambda: None):
    return fh.fetch(chains.run(fh, seed, {k: fh.asarray(x, device=device) for k, x in given.items()}, after_each))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_task_keeps_numpys_bits(ctx, dtype, effort):
    given = chains.inputs(ROWS, dtype)
    with threadpoolctl.threadpool_limits(1):
        for seed in range(12 * effort):
            assert bits(chain(seed, given, TASK_0)) == bits(chains.run(np, seed, given)), seed


def test_a_task_has_the_same_bits_on_several_threads(threaded, effort, tmp_path):
    given = chains.inputs(4 * ROWS, "float64")
    with fh.connect(threaded) as ctx:
        for seed in range(4 * effort):
            found = chain(seed, given, TASK_0)
            with ctx.profile(tmp_path / "profile.json"):  # Each op then runs by itself.
                assert bits(chain(seed, given, TASK_0)) == bits(found), seed


@pytest.mark.parametrize(("rows", "blocks"), [(ROWS, 4), (ROWS, 64), (150, 64)])
def test_a_pool_has_the_same_bits_fused_or_not_on_any_threads(ctx, threaded, rows, blocks, effort, tmp_path):
    given, options = chains.inputs(rows, "float64"), {"blocks": blocks, "split_bytes": 1200}
    for seed in range(10 * effort):
        found = chain(seed, given, pool := ctx.pool(**options))
        for got, wanted in zip(found, chains.run(np, seed, given), strict=True):
            np.testing.assert_allclose(
                got, wanted, rtol=1e-7, atol=1e-7 * np.abs(wanted).max(initial=1), err_msg=str(seed)
            )
        with ctx.profile(tmp_path / "profile.json"):
            assert bits(chain(seed, given, pool)) == bits(found), seed
        assert bits(chain(seed, given, pool, ctx.sync)) == bits(found), seed
        with fh.connect(threaded) as other:
            assert bits(chain(seed, given, other.pool(**options))) == bits(found), seed


def test_what_does_not_fuse_has_the_same_bits_on_several_threads_too(shared_cluster, threaded):
    def program(cluster):
        with fh.connect(cluster) as ctx:
            x = fh.random.default_rng(3, device=ctx.pool()).normal(size=(100_000, 24))
            batch = fh.reshape(x, (-1, 4, 4))
            return bits(fh.fetch([x.T @ x, fh.sort(x, axis=1), fh.linalg.inv(batch), *fh.linalg.qr(x), fh.tril(x)]))

    assert program(threaded) == program(shared_cluster)


def test_what_is_used_only_inside_a_chain_is_not_stored_and_still_counts(ctx, place):
    x = fh.asarray(ARRAY, device=place)

    def is_fused():  # A client that is held up in the middle of a chain gets it run in two parts.
        ran, before = ctx.stats(TASK_0).ops_run, fused(ctx)
        total = fh.sum(fh.sqrt(fh.abs(x * 2 + 1)) * 3)
        assert total.item() == pytest.approx(np.sum(np.sqrt(np.abs(ARRAY * 2 + 1)) * 3))
        assert ctx.stats(TASK_0).ops_run - ran == 6
        return fused(ctx) - before >= 4

    wait_until(is_fused)


def test_an_op_that_nobody_wants_runs_all_the_same(ctx, place):
    x = fh.asarray(ARRAY, device=place)
    ctx.sync()
    before = fused(ctx)

    def has_run():
        fh.exp(x)
        ctx.sync()
        return fused(ctx) > before

    wait_until(has_run)


def test_a_value_that_lingers_is_not_changed_by_a_later_write(ctx, place):
    for size in (1, len(ARRAY)):
        x = fh.asarray(ARRAY, device=place) * 1.0
        ctx.sync()
        doubled = x * 2
        assert fh.max(doubled + 1).item() == ARRAY.max() * 2 + 1
        x[:size] = 7
        np.testing.assert_array_equal(doubled.numpy(), ARRAY * 2)


def test_a_buffer_is_not_used_again_while_a_view_has_it(ctx, place):
    x, views = fh.asarray(ARRAY, device=place), []
    for factor in range(8):
        y = x * factor
        fh.sort(y[:4])
        views.append(fh.reshape(y, (-1, 2)))
        del y
    for factor, view in enumerate(views):
        np.testing.assert_array_equal(view.numpy().ravel(), ARRAY * factor)


def test_an_idle_task_runs_what_it_has_put_off(shared_cluster):
    with fh.connect(shared_cluster) as watcher, fh.connect(shared_cluster) as ctx:
        for place in (TASK_0, ctx.pool("/job:worker/task:0")):
            x = fh.asarray(ARRAY, device=place)
            before = ctx.stats(TASK_0).live_bytes
            mask = x > 0
            del x
            wait_until(lambda: watcher.stats(TASK_0).live_bytes == before - ARRAY.nbytes + mask.nbytes)  # noqa: B023
            mask = None


def test_a_failure_inside_a_chain_names_its_own_line_and_spares_the_rest(ctx, place):
    x = fh.arange(len(ARRAY), device=place)
    good = x + 1
    bad, line = good ** np.int64(-1) * 2, here()
    worse, fine = fh.sum(bad + good), fh.max(good * 3)
    del bad
    with pytest.raises(InvalidArgumentError, match="pow" + LINE.format(line)):
        worse.item()
    assert fine.item() == len(ARRAY) * 3


def test_an_injected_failure_lands_on_its_op_among_fused_ones(shared_cluster, ctx, place):
    x = fh.asarray(ARRAY, device=place)
    ctx.sync()
    shared_cluster.inject(TASK_0, fh.errors.InternalError("planted"), op="multiply", after_ops=1)
    first = fh.max(x * 2)
    second, line = fh.max(fh.abs(x) * 3 + 1), here()
    third = fh.max(x * 4)
    assert fh.fetch([first, third]) == [ARRAY.max() * 2, ARRAY.max() * 4]
    with pytest.raises(fh.errors.InternalError, match="multiply" + LINE.format(line)):
        second.item()


@pytest.mark.parametrize("on_pool", [False, True])
def test_a_memory_limit_refuses_the_op_that_it_would_without_fusion(on_pool):
    size = 40 << 20
    with fh.LocalCluster({"worker": 1}, memory_limit=int(3.6 * size)) as cluster, fh.connect(cluster) as ctx:
        x = fh.ones(size // 8, device=ctx.pool(tolerate=0) if on_pool else TASK_0)
        for _ in range(20):  # Each takes the room that the one before has left.
            x = x + 1
        y = x * 2
        z = y * 2
        extra, line = z * 2, here()
        with pytest.raises(ResourceExhaustedError, match="multiply" + LINE.format(line)):
            fh.max(extra).item()
        assert fh.max(z).item() == 84


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint64"])
def test_where_picks_the_very_bits(ctx, place, dtype):
    rng = np.random.default_rng(1)
    a, b = (np.frombuffer(rng.bytes(1 << 22), dtype) for _ in range(2))
    mask = rng.random(len(a)) < 0.5
    x, y, condition = (fh.asarray(each, device=place) for each in (a, b, mask))
    found = fh.fetch([fh.where(condition, x, y), fh.where(condition, 3, y), fh.where(~condition, x, True)])
    assert bits(found) == bits([np.where(mask, a, b), np.where(mask, 3, b), np.where(~mask, a, True)])


def test_a_call_that_a_pool_has_seen_before_gives_what_it_gave_then(ctx):
    for shape in ((5, 0), (0, 5), (5, 1), (70, 3)):
        array = np.arange(np.prod(shape), dtype=float).reshape(shape)
        x = fh.resplit(fh.asarray(array, device=ctx.pool()), 0)
        for _ in range(3):
            for f in (lambda x: x.T, lambda x: x.T * 2, lambda x: (x + 1).T, lambda x: x.T @ (x @ x.sum(0))):
                np.testing.assert_array_equal(f(x).numpy(), f(array), strict=True)
