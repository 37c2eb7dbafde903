"""The op table's rows for the chapter `statistics`."""

import functools

import numpy as np

from farhand.ops.extended.statistics_quantiles import METHODS

from op_calls import DTYPES, array, call, calls, fixed

NAN, INF = np.nan, np.inf
V, M, CUBE = array(7), array(5, 6), array(3, 4, 5)
TIES = array(5, 6, dtype="int8")
GAPS = np.array([[1, NAN, 3, 2], [NAN, NAN, NAN, NAN], [-INF, 0, INF, 5], [4, 4, -0.0, 0], [INF, NAN, INF, 7]])
WEIGHTS = fixed(abs(array(5, 6, seed=1)).round())
EMPTY = [array(0), array(0, 3), array(3, 0)]


def medians():
    return [
        *calls([M, GAPS, CUBE, TIES], axis=[None, 0, -1, (1, 0), ()], keepdims=[False, True]),
        *calls([array(4, 3, dtype=dtype) for dtype in DTYPES], axis=[None, 1]),
        *calls([*EMPTY, array(), V], axis=[None, 0]),
        call(CUBE, (0, 2)),
        call(M, 2),
        call(M, (0, 0)),
    ]


def quantiles(scale):
    qs = fixed([0, 0.1, 0.25, 0.5, 0.7, 0.75, 1]) * scale
    weighted, row = {"method": ["inverted_cdf"]}, WEIGHTS[0]
    return [
        *calls([V, TIES, GAPS], [qs], axis=[None, -1], method=METHODS),
        *calls([array(6, dtype="float32")], [0.3 * scale, qs, qs.astype("float32"), scale], method=METHODS[3:7]),
        *calls([CUBE], [0.4 * scale, qs[:6].reshape(2, 3), [0.5, 0.2]], axis=[1, (2, 0), ()], keepdims=[False, True]),
        *calls([array(4, 3, dtype=dtype) for dtype in DTYPES], [0.6 * scale], axis=[0], method=["linear", "nearest"]),
        *calls([*EMPTY[:2], array()], [0.5, qs], axis=[None]),
        *calls([fixed(M), fixed(TIES)], [qs, 0.5], axis=[None, 0, 1], weights=[WEIGHTS], **weighted),
        *calls([fixed(GAPS)], [qs], axis=[None, 1], weights=[fixed(np.full(GAPS.shape, 0.1))], **weighted),
        *calls([fixed(M)], [qs], axis=[1], weights=[row, -row, 0 * row, WEIGHTS[:, 0]], **weighted),
        *calls([fixed(M)], [qs], axis=[None, (1, 0)], weights=[WEIGHTS.T], **weighted),
        *calls([V], [-0.1, scale + 0.5, NAN, qs * 2]),
        call(V, 0.5, method="best"),
        call(M, 0.5, weights=WEIGHTS),
        call(M, 0.5, axis=2),
    ]


def in_one_dtype(f, a, q, *args, **options):
    """NumPy's dtype, and so its rounding, depends on where the NaNs are. Ours is what it gives without any."""
    if np.ndim(q) == 2 and a.size:  # NumPy misplaces its second axis, if it skips NaNs along several.
        return np.stack([in_one_dtype(f, a, row, *args, **options) for row in q])
    if options.get("axis") in (1, -1) and np.shape(options.get("weights")) == a.shape[1:] != ():
        options["weights"] = np.broadcast_to(options["weights"], a.shape)  # If it skips NaNs, it forgets to.
    result = f(a, q, *args, **options)[()]  # With weights, it makes an array of a scalar.
    dtype = f(np.ones_like(a), q, *args, **options).dtype
    return result if result.dtype == dtype else f(np.asarray(a, dtype), q, *args, **options).astype(dtype)


def nanmedian(a, axis=None, keepdims=False):
    """For short lines, NumPy adds the middle element to itself, which may overflow."""
    result = np.nanmedian(a, axis, keepdims=keepdims)
    if not np.ndim(result) or not a.size:
        return result
    axes = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    lines = np.moveaxis(a, axes, range(-len(axes), 0)).reshape(result.size, -1)
    return np.array(list(map(np.nanmedian, lines)), result.dtype).reshape(result.shape)


QUANTILES = {"quantile": 1, "nanquantile": 1, "percentile": 100, "nanpercentile": 100}
TABLE = {
    "median": medians(),
    "nanmedian": medians(),
    **{name: quantiles(scale) for name, scale in QUANTILES.items()},
}
REFERENCES = {
    "nanmedian": nanmedian,
    **{name: functools.partial(in_one_dtype, getattr(np, name)) for name in QUANTILES},
}
STRICTER = {}
ROUNDED = set()
LATE = ("must be in the range", "Weights must be non-negative", "Weights included NaN")
