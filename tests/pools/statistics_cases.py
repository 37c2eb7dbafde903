"""Calls of the ops behind order statistics, histograms and interpolation, for the replay on threads."""

import numpy as np
from pools.recorded_ops import Case

from farhand.ops.extended.statistics_quantiles import METHODS


def cases(m):
    """`m` is a `larger_cases.Maker`."""
    x = m.array(m.shape(), m.one_of("uint8", "float32", "float64"), ties=m.one_of(False, True)).numpy()
    # Whole numbers add up to the same in any order.
    weights, indices = (m.rng.integers(1, m.one_of(3, 50), x.shape) for _ in range(2))
    q = m.one_of(0.3, np.array([0, 0.5, 0.77, 1]))
    options = {"axes": tuple(np.flatnonzero(m.rng.random(x.ndim) < 0.7).tolist()), "skip_nan": m.one_of(False, True)}
    for method in ("median", m.one_of(*METHODS)):
        yield Case("quantile", [x, 0.5 if method == "median" else q], options | {"method": method})
    yield Case("quantile", [x, q, weights], options | {"method": "inverted_cdf"})
    edges = np.sort(m.rng.integers(0, 20, m.one_of(1, 2, 5, 40))) / 8
    for name in ("histogram", "bin_index"):
        yield Case(name, [x, edges], {})
    yield Case("interp", [x, edges, np.cos(np.arange(len(edges)))], {})
    for given, dtype in (([], np.int64), ([weights], np.float64)):
        options = {"length": m.one_of(0, 60), "grows": True, "dtype": np.dtype(dtype)}
        yield Case("bincount", [indices * m.one_of(1, 1, 4000), *given], options)
    yield Case("bin_edges", [np.array(0.5), 2], {"count": m.one_of(3, 200), "data": x.dtype})
    yield Case("require", [np.array(m.one_of(False, True))], {"error": "ValueError", "message": "no"})
    for name in ("partition", "argpartition"):
        yield Case(name, [x, np.array(m.one_of([0], [1, -1]))], {"axis": m.axis(x) % x.ndim})
