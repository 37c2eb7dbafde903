"""Variables and checkpoints on a pool."""

import numpy as np
import pytest

import farhand as fh
from farhand.client.dispatch import scope, transaction

from support import PS

A = np.arange(35.0).reshape(7, 5)
LAYOUTS = pytest.mark.parametrize("axis", [0, 1, None])


@pytest.fixture
def pool(ctx):
    return ctx.pool(blocks=4, split_bytes=0)


def variable(pool, axis, array=A):
    return fh.Variable(fh.resplit(fh.asarray(array, device=pool), axis))


UPDATES = """
v.assign(x * 2)
v.assign(3)
v.assign_add(x[0])
v.assign_sub(x[:, :1])
v.assign_add(v)
v.assign(v[::-1])
v *= x
v **= 2
v[2] = 7
v[5:1:-1, ::2] = x[:4, :3]
v[3:3] = 1
v[[6, 0, 6]] = x[:3]
v[x > 20] = -1
v[[1, 1, 4]] += x[:3]
v[2, 3] *= 5
v.scatter_add([1, 6, 1], x[:3])
v.scatter_add(-2, 1.5)
v.scatter_add([], 1)
""".strip().splitlines()


@LAYOUTS
def test_every_update_does_what_it_does_on_one_task(pool, axis):
    ours = {"v": variable(pool, axis), "x": fh.asarray(A, device=pool)}
    theirs = {"v": fh.Variable(A, device=PS), "x": fh.asarray(A, device=PS)}
    for line in UPDATES:
        before = ours["v"].read(), theirs["v"].numpy()
        exec(line, ours), exec(line, theirs)
        np.testing.assert_array_equal(ours["v"].numpy(), theirs["v"].numpy(), err_msg=line)
        np.testing.assert_array_equal(before[0].numpy(), before[1], err_msg=line)
    assert ours["v"].debug_info().axis == axis


@LAYOUTS
def test_a_gradient_of_a_few_rows_is_applied(pool, axis):
    table, expected = variable(pool, axis), A.copy()
    with fh.GradientTape() as tape:
        loss = table[[0, 5, 5]].sum() + 2 * table[[6]].sum()
    table.assign_sub(tape.gradient(loss, table))
    expected[[0, 5, 6]] -= [[1], [2], [2]]
    np.testing.assert_array_equal(table.numpy(), expected)


@LAYOUTS
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("v.scatter_add([0, 1, 2, 70], 1)", "70"),
        ("v[[0, 1, 2, 70]] = 1", "70"),
        ("v **= last_negative", "negative"),
        ("v.assign_add(2 ** last_negative)", "negative"),
    ],
)
def test_an_update_that_fails_on_one_task_applies_on_none_and_is_reported_once(ctx, pool, axis, line, words):
    array = A.astype(int)
    names = {"v": variable(pool, axis, array), "last_negative": fh.asarray(np.where(array < 34, 2, -1), device=pool)}
    exec(line, names)
    with pytest.raises((IndexError, ValueError), match=f"(?s)a variable was not updated.*{words}"):
        names["v"].numpy()
    ctx.sync()
    np.testing.assert_array_equal(fh.resplit(names["v"], 0).numpy(), array)


@LAYOUTS
def test_a_cancel_never_splits_an_update(ctx, pool, axis):
    v = variable(pool, axis, np.zeros((7, 5)))
    ctx.sync()
    for _ in range(10):
        for _ in range(30):
            v.assign_add(1.0)
        ctx.cancel()
    while True:
        try:
            found = fh.resplit(v, 0).numpy()
            break
        except fh.errors.CancelledError:
            pass
    assert len(np.unique(found)) == 1


def test_a_destroyed_variable_says_so(pool):
    v = variable(pool, 0)
    v.destroy()
    with pytest.raises(fh.errors.FailedPreconditionError, match="has been destroyed"):
        v.numpy()


def test_a_step_updates_a_pools_variable_with_the_others_or_none(pool):
    split, plain = variable(pool, 0), fh.Variable(A, device=PS)
    for rows, outcome in (([1, 70], A), ([1, 1], A + 2 * (np.arange(7) == 1)[:, None])):
        step = transaction.Transaction()
        with scope.overriding(holder=step.hold):
            plain.scatter_add([1, 1], 1.0)
            split.scatter_add(rows, 1.0)
        try:
            step.prepare()
        except IndexError:
            assert 70 in rows
        else:
            step.commit()
        np.testing.assert_array_equal(fh.fetch([split, plain]), [outcome] * 2)


def test_a_checkpoint_is_restored_on_a_pool_of_another_size(ctx, tmp_path):
    large = np.random.default_rng(0).random((2500, 1000))

    def state(pool, scale):
        arrays = {"large": large * scale, "small": A * scale}
        return {name: (fh.Variable(x, device=pool), fh.asarray(x, device=pool)) for name, x in arrays.items()}

    fh.checkpoint.save(tmp_path / "state", state(ctx.pool(gather_bytes=0), 1))
    pool = ctx.pool("", blocks=7, gather_bytes=0)
    restored = fh.checkpoint.restore(tmp_path / "state", state(pool, 0))
    for name, array in (("large", large), ("small", A)):
        for x in restored[name]:
            assert (x.device, x.debug_info().axis) == (pool, 0 if name == "large" else None)
            np.testing.assert_array_equal(x.numpy(), array)


def test_split_values_for_a_whole_variable_are_a_gather(ctx):
    pool = ctx.pool(split_bytes=1000, gather_bytes=5000)
    counts = fh.Variable(np.zeros(10), device=pool)
    counts.scatter_add(fh.arange(200, device=pool) % 10, 1.0)
    with pytest.raises(fh.errors.ResourceExhaustedError, match="scatter_add would bring 8,000 bytes"):
        counts.scatter_add(fh.arange(1000, device=pool) % 10, 1.0)
    assert (counts.tolist(), pool.stats().gathers) == ([20] * 10, {"scatter_add": 1})


def test_a_step_that_one_task_of_the_pool_refuses_applies_nowhere(pool):
    split, plain = variable(pool, 0, A.astype(int)), fh.Variable(A, device=PS)
    powers, updates = fh.asarray(np.where(A < 34, 2, -1), device=pool), []
    with scope.overriding(holder=lambda *update: not updates.append(transaction.Update(*update))):
        split **= powers
        plain += 1
    transaction.apply_together(updates)
    with pytest.raises(ValueError, match="a variable was not updated"):
        plain.numpy()
    np.testing.assert_array_equal(fh.fetch([plain, split]), [A, A])


def test_an_empty_split_variable_takes_updates(ctx):
    v = fh.Variable(np.zeros((0, 3)), device=ctx.pool(split_bytes=0))
    v += 1.0
    v.assign(np.ones(3))
    assert v.numpy().shape == (0, 3)
