"""Calls of the ops that skip NaNs and of those on windows, and lists of wide rows, for the replay on threads."""

import numpy as np
from pools.recorded_ops import Case

from farhand.ops.indexing import ARRAY

_ATTRIBUTES = {"sum": {"dtype": None}, "prod": {"dtype": None}, "var": {"correction": 1}, "std": {"correction": 0}}
_MOVING = ["sum", "mean", "var", "std", "min", "max"]


def _with_gaps(m, shape, *dtypes):
    x = m.array(shape, m.one_of(*dtypes)).numpy()
    x[m.rng.random(shape) < m.one_of(0, 0.2, 0.9)] = np.nan
    return x


def cases(m):
    """`m` is a `larger_cases.Maker`."""
    x = _with_gaps(m, m.shape(), "float32", "float64", "complex128")
    axis = m.axis(x)
    for name in [*_MOVING, "prod", "argmin", "argmax"]:
        options = {"axis": m.one_of(None, axis), "keepdims": m.one_of(False, True), **_ATTRIBUTES.get(name, {})}
        yield Case(f"nan{name}", [x], options)
    for name in ("nancumsum", "nancumprod"):
        yield Case(name, [x], {"axis": axis, "dtype": None, "include_initial": False})
    x = _with_gaps(m, m.shape(), "float16", "float32", "float64")
    axes = tuple(m.rng.permutation(x.ndim)[: m.one_of(1, 2)].tolist())
    windows = {"window": tuple(int(m.rng.integers(1, min(x.shape[axis], 40) + 1)) for axis in axes), "axes": axes}
    yield Case("sliding_window_view", [x], windows)
    for name in _MOVING:
        yield Case("moving", [x], {"name": m.one_of("", "nan") + name, **windows, **_ATTRIBUTES.get(name, {})})
    x, length = x.astype(m.one_of("float32", "float64")), m.one_of(1, 4, 31)
    around = {
        "window": (length,),
        "axes": axes[:1],
        "before": m.one_of(length // 2, length - 1),
        "least": m.one_of(1, 3),
    }
    for name in _MOVING:
        yield Case("rolling", [x], {"name": f"nan{name}", "correction": 0.0, **around})
    table = m.array((m.one_of(3, 40), 70), "float64").numpy()
    for rows in (np.flatnonzero(m.rng.random(len(table)) < 0.8), m.rng.integers(-len(table), len(table), 90)):
        yield Case("take", [table, rows], {"key": (ARRAY,)})
        yield Case("take", [table.T, rows], {"key": ((None, None, None), ARRAY)})
