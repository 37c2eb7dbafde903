"""What a pool's tasks compute together, tried on threads."""

import functools
import random
import tracemalloc

import numpy as np
import pytest
import threadpoolctl
from pools import larger_cases, recorded_ops
from pools.recorded_ops import Case, replay
from pools.thread_team import Crew, Split, perform, put_together, same_bits

from farhand.ops import sharding
from farhand.ops.base import REGISTRY
from farhand.ops.indexing import ARRAY
from farhand.ops.layouts import Options
from farhand.worker.fusion import schedule, sweep, tiling
from farhand.worker.pool import blockwise, factors, jobs, products, team, writes
from farhand.worker.pool.fused import matmul, stages

OPTIONS = Options(blocks=16, split_bytes=1 << 12, gather_bytes=1 << 28)
OPS = [name for name, op in REGISTRY.items() if not (op.stateful or op.plugin)]
# With no batch axis, or with a single line, these have no rule.
MAY_GATHER = ("linalg.", "packbits", "nn.softmax", "nn.log_softmax", "nn.sparse_softmax_cross_entropy")
FLOAT = np.dtype(np.float64)
ALL = (None, None, None)


@pytest.fixture
def crew():
    with threadpoolctl.threadpool_limits(1), Crew() as crew:
        yield crew


@pytest.fixture(scope="module")
def small(effort):
    return recorded_ops.record(random.Random(0), calls_per_row=12 * effort**2, programs=40 * effort)


@pytest.fixture(scope="module")
def larger(effort):
    return larger_cases.record(10 * effort)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def replay_some(crew, cases, count):
    for name, each in cases.items():
        source, pattern = random.Random(name), REGISTRY[name].pattern
        share = {"elementwise": 0.25, "select": 4, "product": 3}.get(pattern, 6 if name == "assign" else 1)
        for _ in range(round(count * share)):
            plan = replay(crew, source.choice(each), source)
            assert plan is None or not plan.gathers or name.startswith(MAY_GATHER), f"{name} gathers"


def test_every_op_is_replayed_and_has_a_pattern(small, larger):
    assert {name for name in OPS if not name.startswith("special.")} - small.keys() - larger.keys() == set()
    assert all(sharding.pattern_of(REGISTRY[name]) for name in OPS)


def test_small_calls_give_numpys_answer_and_the_same_bits_in_any_layout(crew, small, effort):
    replay_some(crew, small, 8 * effort**2)


def test_larger_calls_do_too(crew, larger, effort):
    replay_some(crew, larger, 6 * effort**2)


def test_they_do_when_exchanges_take_many_rounds(crew, larger, effort, monkeypatch):
    for module, name in (
        (tiling, "RUN_BYTES"),
        (team, "ROUND_BYTES"),
        (schedule, "_PIECE_BYTES"),
        (team, "TILE_BYTES"),
        (stages, "GRANULE_BYTES"),
        (matmul, "_GRANULE_BYTES"),
    ):
        monkeypatch.setattr(module, name, 512)
    monkeypatch.setattr(blockwise, "RUN_BYTES", 512)
    monkeypatch.setattr(sweep, "schedule_of", schedule.Schedule)
    monkeypatch.setattr(products, "ROUND_BYTES", 512)
    replay_some(crew, larger, 3 * effort**2)


def test_the_replay_finds_a_planted_fault(crew, monkeypatch):
    monkeypatch.setitem(jobs.ALGORITHMS, "reduce", lambda job: np.asarray(6 + job.team.size * 1e-15))
    with pytest.raises(AssertionError, match="bits depend on the tasks"):
        replay_some(crew, {"sum": [Case("sum", [np.ones(6)], {"axis": None, "keepdims": False, "dtype": None})]}, 9)


@pytest.mark.parametrize(
    ("name", "shape", "attrs"),
    [
        ("linalg.qr", (90, 4), {"mode": "reduced"}),
        ("linalg.svd", (90, 4), {"full_matrices": False}),
        ("linalg.svdvals", (4, 90), {}),
        ("linalg.inv", (20, 3, 3), {}),
        ("linalg.eigh", (20, 3, 3), {}),
        ("linalg.svd", (20, 3, 3), {"full_matrices": True}),
    ],
)
def test_tall_matrices_and_batches_are_not_gathered(crew, name, shape, attrs):
    for axis in range(len(shape)):
        assert not perform(crew, 3, OPTIONS, name, [Split(normal(*shape), axis)], attrs)[0].gathers


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_a_gram_matrix_has_the_same_bits_whether_or_not_its_operands_share_memory(crew, dtype):
    x, options = normal(4000, 37).astype(dtype), OPTIONS._replace(blocks=4)
    found = [perform(crew, 2, options, "matmul", [Split(y.T, 1), Split(x, 0)], {})[1][0].array for y in (x, x.copy())]
    assert same_bits(*found)


@pytest.mark.parametrize("axes", [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_a_product_of_large_matrices_goes_in_slices(crew, axes, monkeypatch):
    monkeypatch.setattr(sharding, "_SMALL", 8)
    monkeypatch.setattr(products, "ROUND_BYTES", 2048)
    x = normal(40, 40)
    (plan, [two]), (_, [three]) = (
        perform(crew, size, OPTIONS, "matmul", [Split(x, axis) for axis in axes], {}) for size in (2, 3)
    )
    np.testing.assert_allclose(two.array, x @ x, atol=1e-12)
    assert same_bits(two.array, three.array) and plan.natural != (None,)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("width", "columns"), [(1, ()), (33, ()), (33, (1,)), (33, (5,))])
def test_stacks_of_blocks_give_the_same_bits_however_they_fall(crew, dtype, width, columns):
    x, y, w = (normal(*shape).astype(dtype) for shape in ((3003, width), (3003, *columns), (width, *columns)))
    for operands in ([Split(x, 0), Split(w)], [Split(x.T, 1), Split(y, 0)]):
        first, *others = (
            perform(crew, size, OPTIONS, "matmul", operands, {}, random.Random(size))[1][0].array
            for size in (1, 2, 3, 5)
        )
        np.testing.assert_allclose(first, operands[0].array @ operands[1].array, atol=1e-3)
        assert all(same_bits(first, other) for other in others)


def test_a_variance_far_from_zero_is_as_exact_as_numpys(crew):
    x = normal(1000) + 1e11
    _, [found] = perform(crew, 3, OPTIONS, "var", [Split(x, 0)], {"axis": 0, "keepdims": False, "correction": 0})
    np.testing.assert_allclose(found.array, np.var(x - 1e11), rtol=1e-12)


@pytest.mark.parametrize(("name", "attrs"), [("prod", "keepdims"), ("cumulative_prod", "include_initial")])
def test_a_product_stays_zero_though_later_blocks_would_overflow(crew, name, attrs):
    x = Split(np.arange(5000.0), 0)
    assert not perform(crew, 3, OPTIONS, name, [x], {"axis": 0, "dtype": None, attrs: False})[1][0].array.any()


@pytest.mark.parametrize(
    ("name", "parameters", "attrs"),
    [
        ("random.unit", [], {"size": (3, 30_000), "dtype": FLOAT}),
        ("random.standard_normal", [0.0, 1.0], {"size": (30_000, 3)}),
        ("random.integers", [0, np.arange(1, 4)], {"size": (30_000, 3), "dtype": np.dtype(int), "endpoint": False}),
        ("random.permutation", [], {"n": 70_000}),
    ],
)
def test_draws_ignore_the_options_and_the_tasks(crew, name, parameters, attrs):
    operands = [7, 1, *[Split(x) if isinstance(x, np.ndarray) else x for x in parameters]]
    first, *others = (
        perform(crew, size, Options(blocks, split_bytes, 1 << 28), name, operands, attrs)[1][0].array
        for size, blocks, split_bytes in ((1, 4, 1 << 30), (2, 1, 0), (3, 7, 0), (5, 64, 0))
    )
    assert first.std() > 0 and all(same_bits(first, other) for other in others)


def test_a_stencil_moves_only_edge_rows_and_writes_in_place(crew):
    grid, inner = normal(200, 50), (1, -1, None)
    keys = [((None, -2, None), inner), ((2, None, None), inner), (inner, (None, -2, None)), (inner, (2, None, None))]

    def step(team):
        box = [jobs.run(team, "multiply", Split(grid, 0).share(team), 1.0)]
        before, total = [array.ctypes.data for array in box[0].arrays], 0.0
        for key in keys:
            total = jobs.run(team, "add", total, jobs.run(team, "index", box[0], key=key))
        box.append(total)
        call = jobs.describe(team, REGISTRY["assign"], box, {"path": (), "key": (inner, inner)})
        [result] = jobs.perform(jobs.Job(team, call, sharding.plan(call), box))
        assert [array.ctypes.data for array in result.arrays] == before
        return result

    found = put_together(crew.run(3, OPTIONS, step), 0).array
    assert same_bits(found[1:-1, 1:-1], grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:])
    assert 0 < crew.sent <= 2 * 5 * grid[0].nbytes  # Five rows across each of two edges.


def test_a_gradient_step_moves_only_its_sums(crew):
    x, w = normal(5000, 8), normal(8)

    def step(team):
        rows = Split(x, 0).share(team)
        return jobs.run(team, "matmul", jobs.run(team, "matrix_transpose", rows), jobs.run(team, "matmul", rows, w))

    np.testing.assert_allclose(crew.run(2, OPTIONS, step)[0], x.T @ (x @ w))
    assert crew.sent == 2 * w.nbytes


def test_a_write_does_not_show_in_a_result_that_shares_its_memory(crew):
    def work(team):
        box = [jobs.run(team, "zeros", shape=(900, 4), dtype=FLOAT)]
        others = [jobs.run(team, "identity", box[0]), jobs.run(team, "index", box[0], key=((1, None, None),))]
        writes.make(writes.to_key(team, box, (ARRAY, ALL), [np.arange(900)], 1.0, writes.assign_at))
        return [jobs.run(team, "any", x, axis=None, keepdims=False) for x in (box[0], *others)]

    assert crew.run(3, OPTIONS, work) == [[True, False, False]] * 3


@pytest.mark.parametrize(
    ("name", "attrs", "results"),
    [
        ("std", {"axis": 0, "keepdims": False, "correction": 0}, 0),
        ("linalg.svdvals", {}, 0),
        ("linalg.svd", {"full_matrices": False}, 1),
    ],
)
def test_little_is_set_aside_even_with_one_block_a_task(crew, name, attrs, results):
    x = normal(400_000, 10)

    def work(team):
        jobs.run(team, name, Split(x, 0).share(team), **attrs)

    tracemalloc.start()
    try:
        crew.run(2, OPTIONS._replace(blocks=2), work)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (results + 0.25) * x.nbytes


def graded(condition, rows=4000, width=12):
    left, right = (np.linalg.qr(normal(n, width))[0] for n in (rows, width))
    return left * np.geomspace(1, 1 / condition, width) @ right


TALL = {
    "orthogonal": lambda: normal(4000, 12),
    "in unlike units": lambda: normal(4000, 12) * np.geomspace(1e-12, 1e12, 12),
    "far from zero": lambda: normal(4000, 12) + 1000,
    **{f"condition {condition:g}": functools.partial(graded, condition) for condition in np.logspace(1, 15, 8)},
    "with a growing inverse": lambda: np.linalg.qr(normal(4000, 30))[0] @ (2 * np.eye(30) - np.tri(30).T),
    "with equal columns": lambda: normal(4000, 3)[:, [0, 1, 2, 1]],
    "with a zero column": lambda: normal(4000, 3) * [1, 0, 1],
    "huge": lambda: normal(4000, 12) * 1e170,
    "tiny": lambda: normal(4000, 12) * 1e-160,
    "single": lambda: graded(100).astype(np.float32),
    "single and tiny": lambda: (normal(4000, 12) * 1e-36).astype(np.float32),
    "complex": lambda: graded(30) * np.exp(1j * normal(4000, 1)) * np.exp(1j * normal(12)),
}


@pytest.mark.parametrize("make", TALL.values(), ids=TALL)
def test_tall_factors_are_as_exact_as_householders_however_the_columns_lie(crew, make):
    x = make()
    (q, r), (other, _) = (
        [part.array for part in perform(crew, size, OPTIONS, "linalg.qr", [Split(x, 0)], {"mode": "reduced"})[1]]
        for size in (2, 3)
    )
    assert same_bits(q, other) and not np.tril(r, -1).any()
    limit, largest = 30 * np.finfo(x.dtype).eps, np.abs(x).max(axis=0)
    q = q.astype(np.result_type(q, float))
    assert np.abs(q.conj().T @ q - np.eye(len(r))).max() < limit
    assert np.all(np.abs(q @ r - x).max(axis=0) <= 2 * limit * largest)
    _, [values] = perform(crew, 2, OPTIONS, "linalg.svdvals", [Split(x, 0)], {})
    np.testing.assert_allclose(values.array, wanted := np.linalg.svdvals(x), rtol=0, atol=limit * wanted[0])


def test_tall_factors_take_the_quick_way_unless_the_columns_are_nearly_dependent():
    taken = [factors._by_cholesky(x) is not None for x in (normal(900, 40), normal(900, 40) + 3, graded(1e12))]
    assert taken == [True, True, False]


@pytest.mark.parametrize("invert", [False, True])
def test_nothing_is_in_an_empty_split_table(crew, invert):
    operands = [Split(normal(2, 3)), Split(np.empty((0, 3)), 0)]
    [found] = perform(crew, 3, OPTIONS._replace(split_bytes=0), "isin", operands, {"invert": invert})[1]
    assert found.array.tolist() == [[invert] * 3] * 2
