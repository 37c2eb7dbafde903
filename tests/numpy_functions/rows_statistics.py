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


def median(a, axis=None, keepdims=False):
    """Where it joins axes and the result is empty, NumPy trips over a reshape of its own."""
    if isinstance(axis, tuple) and not (mean := np.mean(a, axis, keepdims=keepdims)).size:
        return mean
    return np.median(a, axis, keepdims=keepdims)


def nanmedian(a, axis=None, keepdims=False):
    """For short lines, NumPy adds the middle element to itself, which may overflow."""
    result = np.nanmedian(a, axis, keepdims=keepdims)
    if not np.ndim(result) or not a.size:
        return result
    axes = np.lib.array_utils.normalize_axis_tuple(range(a.ndim) if axis is None else axis, a.ndim)
    lines = np.moveaxis(a, axes, range(-len(axes), 0)).reshape(result.size, -1)
    return np.array(list(map(np.nanmedian, lines)), result.dtype).reshape(result.shape)


def average(a, axis=None, weights=None, returned=False, **options):
    """Without weights, NumPy divides by the size of the result, which may be 0."""
    if weights is None and not (mean := np.mean(a, axis, **options)).size:
        return (mean, mean) if returned else mean
    return np.average(a, axis, weights, returned, **options)


def partitions():
    return [
        *calls([M, TIES, GAPS], [1, [0, -1], fixed([2, 3])], axis=[None, 0, -1]),
        *calls([V, array(0), array()], [0, 7, -8, 1.0, True, [[1]], fixed(9)]),
        call(V, 1, kind="quickest"),
        call(V, 1, axis=1),
    ]


def histograms():
    data = fixed(np.random.default_rng(0).gamma(2, size=100).round(1))
    others = [data.astype("float32"), (data * 9).astype("int8"), fixed([3.0]), fixed([2, 2, 2]), fixed(np.zeros(0))]
    return [
        *calls([M, TIES, array(7, dtype="float32"), array(5, dtype="bool"), array(), array(0)], [1, 5, EDGES]),
        *calls([data, others[0]], [7, 30, 5000], [None, (0, 3), (0.3, 3.3), (2, 2), fixed([0.1, 0.7])]),
        *calls([data, *others], ESTIMATORS, [None, (1, 4.5)]),
        *calls([fixed(GAPS)], [3, "auto", [-INF, 0, 4, INF], [0, 4, 4], [1]], [None, (0, 4)]),
        *calls(
            [fixed(M)], [4, EDGES], weights=[WEIGHTS, WEIGHTS.astype("int16"), WEIGHTS.astype("float32"), 1j * WEIGHTS]
        ),
        *calls([fixed(V)], [0, 2.5, "best", [[1, 2]], [2, 1], EDGES[::-1]]),
        *calls([fixed(V)], [3, "fd"], [(1, 0), (0, INF), (0, 1, 2)]),
        call(fixed(M), "fd", weights=WEIGHTS),
        call(fixed(M), weights=WEIGHTS[0]),
    ]


def sets(**options):
    pairs = [
        (TIES, array(7, dtype="int8")),
        (GAPS, GAPS[::2]),
        (TIES, [0.0, 1.5, 2]),
        (array(0), V),
        (V, [1]),
        (V, array(0)),
    ]
    distinct = [call(fixed([5, 1, 4, 2]), fixed([[2, 9], [5, 0]]), assume_unique=True, **options)]
    return [call(*pair, **options) for pair in pairs] + distinct


ESTIMATORS = ["auto", "doane", "fd", "rice", "scott", "sqrt", "stone", "sturges"]
EDGES, POINTS = fixed([-3, -1, 0, 0, 2.5]), fixed([-3, -1, 0.5, 2])
COUNTED, OFTEN = fixed([3, 0, 1, 3, 3, 7]), fixed([1, 2, 0, 3, 1, 1])
ROWS = np.array([[1, 0, 2], [0, 5, 1], [1, 0, 2], [1, 0, -1], [0, 5, 1]])
GAPPED_ROWS = np.array([[NAN, 1], [0.0, 2], [NAN, 1], [-0.0, 2], [NAN, 0], [0, NAN]])
FRAMED = np.pad(array(2, 3), ((1, 2), (2, 0)))
EVERYTHING = {"return_index": [True], "return_inverse": [True], "return_counts": [True]}
QUANTILES = {"quantile": 1, "nanquantile": 1, "percentile": 100, "nanpercentile": 100}
TABLE = {
    "median": medians(),
    "nanmedian": medians(),
    **{name: quantiles(scale) for name, scale in QUANTILES.items()},
    "partition": partitions(),
    "argpartition": partitions(),
    "lexsort": [
        *calls([TIES, (TIES, M), [GAPS, GAPS[::-1]], CUBE.round(), V, array(2, 0)], axis=[-1, 0]),
        *calls([(), (V, M), ([1, 0, 1], array(3))]),
        call((V, V), 1),
    ],
    "sort_complex": calls([GAPS, array(), array(0), *(array(5, dtype=dtype) for dtype in DTYPES)]),
    "ptp": [
        *calls([M, GAPS, TIES], axis=[None, -1, (0, 1)], keepdims=[False, True]),
        *calls([array(0), array(), array(3, dtype="bool")]),
        call(V, 1),
    ],
    "average": [
        *calls([M, TIES], [None, 0, (1, 0)], [None, WEIGHTS + 1], [False, True], keepdims=[False, True]),
        *calls([M, array(5, 6, dtype="float32")], [-1], [OFTEN, OFTEN.astype("float32"), 0 * OFTEN, [1, 2]], [True]),
        call(CUBE, (2, 0), fixed(abs(array(5, 3))), True),
        call(M, weights=OFTEN),
        call(array(), weights=2),
        call(M, 2),
    ],
    "cov": [
        *calls(
            [M, TIES, array(3, 6, dtype="complex64"), V, array(1, 4), array(0, 3), array(), CUBE], rowvar=[True, False]
        ),
        *calls([M, array(6)], [array(6, seed=1), array(2, 6), V], bias=[False, True]),
        call(M, array(5), False),
        *calls([fixed(M)], ddof=[None, 0, 2], fweights=[None, OFTEN], aweights=[None, fixed(abs(array(6)))]),
        *calls([fixed(M)], fweights=[OFTEN / 2, -OFTEN, OFTEN[1:], [1, 1, 1, 1, 1, -1]]),
        *calls([M], ddof=[6, 0.5]),
        call(M, dtype="float32"),
    ],
    "corrcoef": [
        *calls([M, TIES, array(3, 6, dtype="complex128"), V, array(0, 3), CUBE], rowvar=[True, False]),
        call(V, array(7, seed=1), dtype="float32"),
    ],
    "histogram": [*histograms(), *calls([fixed(M)], [4, EDGES[:3]], density=[True], weights=[None, WEIGHTS])],
    "histogram_bin_edges": histograms()[::5],
    "histogramdd": [
        *calls([array(9, 2), [V, array(7, dtype="int8")]], [3, (2, EDGES[:3])], [None, [(0, 2), None]], [False, True]),
        *calls([V, array(0, 2), array(6, 3, dtype="float32"), fixed(GAPS), CUBE], [2]),
        call(fixed(GAPS[:, :2]), [[-INF, 0, 4], [0, 4, INF]]),
        *calls([fixed(M.T)], [2], weights=[OFTEN, OFTEN[1:]]),
        *calls([fixed(M[:, :2])], [0, (2, 2, 2), (2, [1, 0]), 2.5]),
        call(fixed(M[:, :2]), range=[(0, 1)]),
    ],
    "histogram2d": [
        *calls([V], [array(7, seed=1)], [3, (2, 4), EDGES, [EDGES, 2]], [None, [(-1, 1), (0, 4)]]),
        call(fixed(M[0]), fixed(M[1]), 2, density=True, weights=OFTEN),
        call(V, array(6)),
    ],
    "bincount": [
        *calls([COUNTED, COUNTED.astype("uint8"), COUNTED > 1], [None, fixed(M[0]), OFTEN], minlength=[0, 12]),
        *calls([COUNTED * 50_000], [None, OFTEN]),
        *calls([COUNTED[:0], COUNTED - 1, COUNTED * 1.0, COUNTED[None], []], minlength=[0, 2]),
        call(COUNTED, OFTEN[1:]),
        call(COUNTED, minlength=-1),
    ],
    "digitize": [
        *calls([TIES, GAPS, array()], [EDGES, EDGES[::-1], [4, 0], [0, 2], [1, 1], fixed(np.zeros(0))], [False, True]),
        *calls([V], [fixed([0, 2, 1]), [0, 2, 1], [[0, 1]]]),
        call(array(3, dtype="complex64"), EDGES),
    ],
    "unique": [
        *calls([TIES, GAPS, array(0), array(), fixed(GAPS * (1 + 1j))], equal_nan=[True, False], **EVERYTHING),
        *calls([TIES, GAPS], [False, True], [False, True], [False, True]),
        *calls([ROWS, GAPPED_ROWS, CUBE.round(-1), ROWS > 0, array(0, 2), V, array(3, 40)], axis=[0, -1], **EVERYTHING),
        *calls([ROWS], axis=[0, 2]),
    ],
    "union1d": sets()[:-1],
    "intersect1d": [*sets(), *sets(return_indices=True)],
    "setdiff1d": sets(),
    "setxor1d": sets(),
    "ediff1d": [
        *calls([M, TIES, array(0), array()], [None, 1, array(2, 2, dtype="int8")], [None, [1, 2]]),
        *calls([TIES, array(3, dtype="bool")], [None, 0.5]),
    ],
    "trim_zeros": [
        *calls([FRAMED, FRAMED[1], 0 * M, array(0)], ["fb", "F", "b"], axis=[None, -1]),
        call(np.array([0, NAN, 0])),
        call(V, "x"),
        call(V, axis=1),
    ],
    "argwhere": calls([TIES, GAPS, CUBE > 0, array(0, 2), array(), np.zeros(())]),
    "flatnonzero": calls([TIES, GAPS, array(0, 2), array()]),
    "unravel_index": [
        *calls([COUNTED, COUNTED.reshape(2, 3).astype("uint8"), fixed(5), COUNTED[:0]], [(2, 4), 8, (2, 2, 3)], "CF"),
        *calls([COUNTED - 1, COUNTED * 9, COUNTED * 1.0], [(2, 4)]),
        call(COUNTED, (2, 4), "K"),
    ],
    "ravel_multi_index": [
        *calls(
            [(COUNTED, OFTEN), fixed([[1, 0], [2, 3]]), (COUNTED[:, None], OFTEN), (fixed(1), 2)], [(8, 4)], order="CF"
        ),
        *calls([(COUNTED - 2, OFTEN)], [(3, 2), (3,), (0, 2)], ["raise", "wrap", "clip", ("clip", "wrap"), "fold"]),
        call((COUNTED * 1.0, OFTEN), (8, 4)),
    ],
    "interp": [
        *calls([M, TIES, GAPS, array(), array(0), 0.25], [POINTS], [array(4), array(4, dtype="complex64")]),
        *calls(
            [GAPS, V], [POINTS, COUNTED[1:5] + np.arange(4)], [array(4, dtype="int8")], [None, -9], [None, fixed(9.5)]
        ),
        *calls([M, array(5, dtype="float32")], [POINTS[::-1]], [array(4)], period=[2.2, -7, 0]),
        *calls([V], [POINTS[:1], POINTS[:0], POINTS[None]], [fixed([2.0]), POINTS[:0]]),
        call(array(3, dtype="complex64"), POINTS, POINTS),
    ],
}
REFERENCES = {
    "median": median,
    "nanmedian": nanmedian,
    "average": average,
    **{name: functools.partial(in_one_dtype, getattr(np, name)) for name in QUANTILES},
}
STRICTER = {
    **dict.fromkeys(["histogram", "histogram_bin_edges", "histogramdd", "histogram2d"], "needs real numbers"),
    **dict.fromkeys(["unravel_index", "ravel_multi_index"], "negative dimension"),
}
ROUNDED = {"average", "cov", "corrcoef"}
LATE = (
    *("must be in the range", "Weights must be non-negative", "Weights included NaN", "Weights sum to zero"),
    *("kth(=", "is not finite", "monotonically", "max must be larger", "Too many bins", "no negative elements"),
    *("fweights must be integer", "weights cannot be negative", "is out of bounds for array with size"),
    "invalid entry in coordinates array",
)
