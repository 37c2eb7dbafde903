"""The pool's algorithms for this chapter, on threads, with inputs that are long enough to reach each of their paths."""

import random

import numpy as np
import pytest
from pools import statistics_cases
from pools.larger_cases import Maker
from pools.recorded_ops import Case, replay
from pools.thread_team import Crew, Split, perform

from farhand.ops.base import REGISTRY
from farhand.ops.extended import statistics_tables
from farhand.ops.layouts import Options
from farhand.worker.pool.extended import statistics_quantiles

_source = np.random.default_rng(0)
LINES = {
    "normal": _source.normal(size=9000),
    "ascending": np.arange(9000, dtype=np.int16),
    "ties": _source.integers(-2, 3, 9000) * 0.5,
    "equal": np.ones(9000, np.float32),
    "gaps": np.where(_source.random(9000) < 0.4, np.nan, _source.normal(size=9000)),
    "nearly void": np.where(np.arange(9000) % 4000 == 7, 1.5, np.nan),
}
Q = np.array([0, 1e-4, 0.25, 0.5, 0.501, 0.9999, 1])


@pytest.fixture
def crew():
    with Crew() as crew:
        yield crew


@pytest.mark.parametrize("name", LINES)
def test_quantiles_of_long_lines_are_numpys_in_any_layout(crew, name, effort, monkeypatch):
    monkeypatch.setattr(statistics_quantiles, "_FEW", 1000)
    source = random.Random(name)
    for shape, axes in [((9000,), (0,)), ((4500, 2), (0,)), ((30, 3, 100), (0, 2))] * effort:
        x = LINES[name].reshape(shape)
        weights = np.full(shape, 0.1)
        for operands in ([x, 0.3], [x, Q], [x, np.linspace(0, 1, 301)], [x, Q, weights]):
            options = {"method": "inverted_cdf", "weights": weights} if len(operands) > 2 else {"method": "linear"}
            attrs = {"axes": axes, "method": options["method"], "skip_nan": source.random() < 0.8}
            reference = np.nanquantile if attrs["skip_nan"] else np.quantile
            if name != "nearly void":  # Of which NumPy warns.
                found = REGISTRY["quantile"].compute(np, *operands, **attrs)
                np.testing.assert_array_equal(found, reference(*operands[:2], axes, **options))
            assert not replay(crew, Case("quantile", operands, attrs), source).gathers


def test_a_median_moves_few_of_its_elements(crew):
    x = _source.integers(0, 2, 400_000) * _source.normal(size=400_000)
    attrs = {"axes": (0,), "method": "median", "skip_nan": False}
    _, [found] = perform(crew, 3, Options(16, 0, 0), "quantile", [Split(x, 0), 0.5], attrs)
    assert found.array == np.median(x)
    assert crew.sent < x.nbytes / 20


def test_a_table_that_is_cut_gives_the_answers_of_a_whole_one(crew, effort, monkeypatch):
    monkeypatch.setattr(statistics_tables, "SHORT_TABLE", 0)
    source, maker = random.Random(0), Maker(0)
    cases = [case for _ in range(20 * effort) for case in statistics_cases.cases(maker)]
    plans = [replay(crew, case, source) for case in cases if REGISTRY[case.name].pattern == "table"]
    assert sum(plan.algorithm == "table" for plan in plans) > len(plans) / 2


@pytest.mark.parametrize("name", ["partition", "argpartition"])
def test_a_partition_of_long_lines_has_each_rank_in_its_place(crew, name):
    x = _source.normal(size=(100_000, 2))
    _, [found] = perform(crew, 3, Options(16, 0, 0), name, [Split(x, 0), Split(np.array([77]))], {"axis": 0})
    values = found.array if name == "partition" else np.take_along_axis(x, found.array, 0)
    np.testing.assert_array_equal(np.sort(values, 0), np.sort(x, 0))
    np.testing.assert_array_equal([values[:78].max(0), values[77], values[77:].min(0)], [np.sort(x, 0)[77]] * 3)
    with pytest.raises(ValueError, match="out of bounds"):
        perform(crew, 3, Options(16, 0, 0), name, [Split(x, 0), Split(np.array([len(x)]))], {"axis": 0})


def test_a_median_is_exact_when_the_sample_misleads(crew, monkeypatch):
    monkeypatch.setattr(statistics_quantiles, "_DEVIATIONS", 0)
    x, attrs = _source.normal(size=200_001), {"axes": (0,), "method": "median", "skip_nan": False}
    assert perform(crew, 2, Options(4, 0, 0), "quantile", [Split(x, 0), 0.5], attrs)[1][0].array == np.median(x)
