"""Traces, gradients and checkpoints leave a pool's results as they would have been."""

import numpy as np
import pytest

import farhand as fh

from support import PS, TASK_0, TASK_1

A = np.random.default_rng(0).random((300, 7))
LAYOUTS = pytest.mark.parametrize("axis", [0, 1, None])
ENGINES = pytest.mark.parametrize("engine", ["graph", "optimized"])


@pytest.fixture
def pool(ctx):
    return ctx.pool(blocks=5, split_bytes=0)


def bits(x):
    return x.numpy().tobytes()


@LAYOUTS
def test_a_restored_tensor_is_split_as_the_given_one(pool, tmp_path, axis):
    x = fh.resplit(fh.asarray(A, device=pool), axis)
    fh.checkpoint.save(tmp_path, [x])
    [restored] = fh.checkpoint.restore(tmp_path, [fh.resplit(fh.zeros(A.shape, device=pool), axis)])
    assert restored.debug_info().axis == axis
    assert bits(restored.sum(axis=0)) == bits(x.sum(axis=0))


def test_a_tensor_of_unknown_shape_may_stand_for_one_with_no_axis(pool, tmp_path):
    x = fh.asarray(A, device=pool)
    fh.checkpoint.save(tmp_path, [x.max()])
    assert fh.checkpoint.restore(tmp_path, [x[x > 0.5]])[0].item() == A.max()


@ENGINES
@LAYOUTS
def test_a_traced_copy_back_to_a_pool_is_split_afresh(ctx, pool, engine, axis):
    x = fh.resplit(fh.asarray(A, device=pool), axis)[100:]
    for stop in (PS, ctx.pool(blocks=3)):

        def there_and_back(x, stop=stop):
            return x.to_device(stop).to_device(pool)

        assert (
            fh.function(there_and_back, engine=engine)(x).debug_info().blocks == there_and_back(x).debug_info().blocks
        )


@pytest.mark.parametrize(
    "constant", [lambda: fh.asarray(A).T * 2, lambda: fh.broadcast_to(fh.asarray(A[:, 0]), (7, 300))]
)
def test_a_folded_constant_keeps_its_memory_order(pool, constant):
    def total(x):
        return (constant() + x.T).sum(axis=1)

    for device in (pool, TASK_0):
        x = fh.asarray(A, device=device)
        assert bits(fh.function(total)(x)) == bits(total(x))


@ENGINES
def test_a_traced_functions_code_is_not_split_and_gathered(ctx, engine):
    x = fh.asarray(A, device=(pool := ctx.pool(split_bytes=0, gather_bytes=0)))

    @fh.function(engine=engine)
    def shifted(x):
        return fh.map_blocks(lambda rows: rows + 1, x), fh.call(lambda: 2, device=pool)

    np.testing.assert_equal(fh.fetch(shifted(x)), (A + 1, 2))


@pytest.mark.parametrize("traced", [False, True])
def test_a_batch_with_more_rows_than_its_table_is_not_gathered(ctx, traced):
    pool = ctx.pool(split_bytes=1000, gather_bytes=0)
    table, rows = fh.Variable(np.zeros((10, 4)), device=pool), fh.arange(500, device=pool) % 10
    optimizer = fh.optim.SGD(table, 0.5)

    def step(rows):
        with fh.GradientTape() as tape:
            loss = table[rows].sum()
        optimizer.apply(tape.gradient(loss, table))

    (fh.function(step) if traced else step)(rows)
    np.testing.assert_array_equal(table.numpy(), np.full((10, 4), -25.0))


def test_training_has_the_same_bits_through_faults_and_a_restore(cluster, cluster_ctx, tmp_path):
    pool = cluster_ctx.pool(blocks=5, split_bytes=0)

    def model(pool):
        x, w = fh.asarray(A, device=pool), fh.Variable(A[:7], device=pool)
        state = {"w": w, "optimizer": fh.optim.Adam(w, 0.1), "rng": fh.random.default_rng(0, device=pool)}

        @fh.function
        def step():
            with fh.GradientTape() as tape:
                loss = fh.mean((x @ w - state["rng"].random(A.shape)) ** 2)
            state["optimizer"].apply(tape.gradient(loss, w))

        return state, step

    def weights(state, step, *events):
        for event in events:
            step()
            event()
        return bits(state["w"])

    expected = weights(*model(pool), *[lambda: None] * 4)
    state, step = model(pool)
    events = (
        lambda: cluster.kill(TASK_0),
        lambda: (fh.checkpoint.save(tmp_path, state), pool.settle()),
        lambda: cluster.add("worker"),
        lambda: cluster.preempt(TASK_1, notice=30),
    )
    assert weights(state, step, *events) == expected
    state, step = model(cluster_ctx.pool("/job:worker/task:2", blocks=5, split_bytes=0))
    assert weights(fh.checkpoint.restore(tmp_path, state), step, *[lambda: None] * 2) == expected
