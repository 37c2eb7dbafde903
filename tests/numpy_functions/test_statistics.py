"""Order statistics, histograms and sets as NumPy's own functions, on tensors that are long and split."""

import re

import numpy as np
import pytest
from test_scipy import cases

import farhand as fh
from farhand._numpy import statistics
from farhand._numpy.statistics import sets
from farhand.client.arrays import tree

import rows_statistics
from support import TASK_0

_random = np.random.default_rng(0)
ARRAYS = {
    "v": _random.normal(size=3000),
    "w": _random.random(3000),
    "m": _random.normal(size=(3000, 3)),
    "g": np.where(_random.random((500, 6)) < 0.2, np.nan, _random.normal(size=(500, 6)).round()),
    "i": _random.integers(0, 40, 3000),
    "j": _random.integers(0, 3, (3000, 4)),
    "t": np.linspace(-2, 2, 140_000),
}
KNOWN_SHAPES = """
np.median(v); np.median(m, axis=0); np.nanmedian(g, axis=0); np.nanpercentile(g, [10, 90], axis=1); np.percentile(i, 5)
np.quantile(m, w[:5]); np.nanquantile(g, 0.3); np.quantile(v, [0.2, 0.9], weights=w, method='inverted_cdf')
np.partition(v, 7)[7]; v[np.argpartition(v, i[0])[i[0]]]; np.lexsort((v, i)); np.lexsort(j.T); np.sort_complex(i)
np.sort(m, 0, 'heapsort'); np.argsort(j, None, stable=True); np.searchsorted(t, v=m, side='right')
np.ptp(m, 0); np.average(m, 0, w, True); np.cov(m.T, v, aweights=w, fweights=i); np.corrcoef(m, rowvar=False)
np.histogram(m); np.histogram(v, 30, (v.min(), 1), True, w); np.histogram(v, t); np.histogram(i, np.sort(w[:9]) * 40)
np.histogram_bin_edges(i, 7); np.histogram2d(v, w, (4, 9), weights=i); np.histogramdd(m, 5, density=True)
np.digitize(m, t); np.digitize(v, t[::-1], True); np.isin(j, i[:2], kind='table'); np.ediff1d(m, 0, v)
np.unravel_index(i, (5, 8)); np.ravel_multi_index(j.T, (3, 3, 3, 3))
np.interp(m, t, t**2, 0, 9); np.interp(0.1, t, t); np.interp(v, [0, 1], [5, 2j]); np.interp(v, w, v, period=0.7)
"""
DATA_DEPENDENT_SHAPES = """
[np.histogram(v, name) for name in ('auto', 'doane', 'fd', 'rice', 'scott', 'sqrt', 'stone', 'sturges')]
np.bincount(i); np.bincount(i, w); np.bincount(i * 9000, w); np.argwhere(j); np.flatnonzero(j); np.trim_zeros(i // 39)
np.unique(g, True, True, True); np.unique(j, True, True, True, 0); np.unique(g, return_counts=True, axis=0)
np.union1d(i, g); np.intersect1d(i, j, return_indices=True); np.setdiff1d(i, j); np.setxor1d(i, g)
"""


@pytest.fixture(scope="module")
def shared_cluster():
    with fh.LocalCluster({"worker": 1, "three": 3}) as cluster:
        yield cluster


def evaluated(expression, arrays):
    return tree.leaves(eval(expression, {"np": np, **arrays}))


def named_in(expression, device):
    return {name: fh.asarray(x, device=device) for name, x in ARRAYS.items() if re.search(rf"\b{name}\b", expression)}


def test_every_function_has_a_row_and_is_called_here():
    assert set(statistics.__all__) == rows_statistics.TABLE.keys()
    called = set(re.findall(r"np\.(\w+)", KNOWN_SHAPES + DATA_DEPENDENT_SHAPES))
    assert called == {*statistics.__all__, *statistics.TRANSLATIONS}


@pytest.mark.parametrize("expression", cases(KNOWN_SHAPES) + cases(DATA_DEPENDENT_SHAPES))
def test_a_function_stays_on_the_pool_gathers_nothing_and_gives_the_same_bits(shared_ctx, expression):
    pools = [shared_ctx.pool(job, blocks=7, split_bytes=2000, gather_bytes=0) for job in ("/job:worker", "/job:three")]
    outcomes = []
    for pool in pools:
        results = evaluated(expression, named_in(expression, pool))
        assert {result.device for result in results} == {pool}
        outcomes.append(fh.fetch(results))
        assert pool.stats().gathers == {}
    for one, three, wanted in zip(*outcomes, evaluated(expression, ARRAYS), strict=True):
        np.testing.assert_allclose(one, wanted, rtol=1e-9, atol=1e-12, strict=True)
        assert one.tobytes() == three.tobytes()


@pytest.mark.parametrize("expression", [each for each in cases(KNOWN_SHAPES) if "argpartition" not in each])
def test_a_function_of_known_shape_can_be_traced_and_so_fetches_nothing(shared_ctx, expression):
    found = fh.function(lambda arrays: evaluated(expression, arrays))(named_in(expression, TASK_0))
    for result, wanted in zip(fh.fetch(found), evaluated(expression, ARRAYS), strict=True):
        np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("weighted", [False, True])
def test_elements_on_and_beside_the_edges_fall_in_numpys_bins(shared_ctx, dtype, weighted):
    edges = np.histogram_bin_edges(np.zeros(0, dtype), 997, (0.1, 7.3))
    x = np.concatenate([edges, np.nextafter(edges, 9), np.nextafter(edges, -9)])
    options = {"bins": 997, "range": (0.1, 7.3), "weights": np.arange(len(x)) if weighted else None}
    found = fh.fetch(np.histogram(fh.asarray(x, device=TASK_0), **options))
    for ours, numpys in zip(found, np.histogram(x, **options), strict=True):
        np.testing.assert_array_equal(ours, numpys, strict=True)


def test_rows_are_told_apart_when_two_ranks_do_not_fit_one_integer(shared_ctx, monkeypatch):
    monkeypatch.setattr(sets, "_KEY_BITS", 5)
    rows = np.concatenate([ARRAYS["j"], ARRAYS["j"][:, :1] * 5], axis=1)
    np.testing.assert_array_equal(np.unique(fh.asarray(rows, device=TASK_0), axis=0).numpy(), np.unique(rows, axis=0))


def test_variables_are_arguments_and_out_gets_the_result(shared_ctx):
    m = ARRAYS["m"]
    variable, out = fh.Variable(m, device=TASK_0), fh.zeros((2, 3), device=TASK_0)
    assert np.percentile(variable, fh.Variable([5.0, 50], device=TASK_0), 0, out, True) is out
    np.testing.assert_array_equal(out.numpy(), np.percentile(m, [5, 50], 0))
    np.testing.assert_array_equal(variable.numpy(), m)
    counts, _ = np.histogram(m, fh.Variable([0.0, 1, 3], device=TASK_0))
    np.testing.assert_array_equal(counts.numpy(), np.histogram(m, [0, 1, 3])[0])


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: np.histogram(x / 0)[0], ValueError, "pass range="),
        (lambda x: np.quantile(x, x), ValueError, "from 0 to 1"),
        (lambda x: np.average(x, weights=x - x), ZeroDivisionError, "sum to zero"),
        (lambda x: np.bincount(-x), ValueError, "one is -39"),
        (lambda x: np.unravel_index(x, (3, 3))[0], ValueError, r"out of bounds for the shape \(3, 3\)"),
        (lambda x: np.digitize(x, x), ValueError, "all ascend or all descend"),
    ],
)
def test_a_bad_value_fails_its_result_when_that_is_read(shared_ctx, mistake, kind, words):
    for device in (TASK_0, shared_ctx.pool("/job:three", split_bytes=0)):
        result = mistake(fh.asarray(ARRAYS["i"], device=device))
        with pytest.raises(kind, match=words):
            result.numpy()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: np.sort(x, kind="bogosort"),
        lambda x: np.argsort(x, kind="stable", stable=True),
        lambda x: np.sort(x, order="field"),
        lambda x: np.isin(x, [1.5], kind="table"),
        lambda x: np.percentile(x, [50, 101]),
        lambda x: np.histogram(x, [1, 0]),
    ],
)
def test_a_bad_option_raises_at_once(shared_ctx, mistake):
    for x in (ARRAYS["v"], fh.asarray(ARRAYS["v"], device=TASK_0)):
        with pytest.raises(ValueError):
            mistake(x)
