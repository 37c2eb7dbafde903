"""The op table's rows for the chapter `missing`."""

import numpy as np

from op_calls import DTYPES, array, call, calls, fixed

NAN, INF = np.nan, np.inf
TYPED = [array(2, 3, dtype=dtype) for dtype in DTYPES]
SHAPED = [array(), array(3), array(0, 3), array(2, 1, 3)]
_GAPS = [[2, NAN, -1, 2, NAN], [NAN, NAN, NAN, NAN, NAN], [0.5, NAN, NAN, 3, 3], [NAN, NAN, 4, -2, 1]]
GAPS = [fixed(_GAPS, dtype) for dtype in ("float16", "float32", "float64")] + [fixed(np.array(_GAPS) * (1 - 2j))]
SPARSE = fixed([[NAN, 2, -1, 2], [3, NAN, -1, NAN], [3, 2, NAN, 0]])
ENDLESS = fixed([[INF, NAN, 1], [NAN, -INF, -INF], [1, INF, NAN]])
MASKS = [fixed([True, False, True, True]), fixed([[True], [False], [False]]), False, fixed([True] * 3), fixed([1])]

REDUCTION = [
    *calls(TYPED),
    *calls([*GAPS, SPARSE, ENDLESS], axis=[None, 0, -1]),
    *calls(SHAPED, axis=[None, 0, -1, 3, (), (0, 2), 1.5], keepdims=[False, True]),
    call(NAN),
    call([1, NAN]),
]
ON_ONE_AXIS = [each for each in REDUCTION if each[1].get("axis") != (0, 2)]
WHERE = calls([SPARSE, array(3, 4, dtype="int8")], axis=[None, 0], where=MASKS)
TOTAL = [
    *REDUCTION,
    *WHERE,
    *calls([SPARSE, TYPED[1]], axis=[0], dtype=["float32", "int8", "complex128"]),
    *calls([SPARSE, TYPED[1], array(0, 3)], axis=[None, 0], initial=[2, 1.5]),
]
EXTREME = [
    *REDUCTION,
    *calls([GAPS[2], TYPED[1], array(0, 3)], axis=[None, 0], initial=[1, 0.5]),
    *[(args, {**options, "initial": 1}) for args, options in WHERE],
    call(SPARSE, where=MASKS[0]),
]
MEAN = [*REDUCTION, *WHERE, *calls([SPARSE, TYPED[1]], [0], ["float32", "float64"]), call(SPARSE, dtype=int)]
SPREAD = [
    *MEAN,
    *calls([GAPS[2]], axis=[0, 1], ddof=[1, 2, 1.5]),
    *calls([SPARSE], axis=[1], correction=[1], ddof=[0, 1]),
    *calls([SPARSE, array(3, 4, dtype="int8")], axis=[1], mean=[fixed([[1.0], [0.5], [NAN]])], keepdims=[False, True]),
]
RUNNING = [
    *calls([*TYPED, *GAPS, ENDLESS], axis=[None, 0, -1]),
    *calls(SHAPED, axis=[None, 0, -1, 3]),
    *calls([SPARSE, TYPED[1]], [1], ["float32", "int8"]),
]

TABLE = {
    **dict.fromkeys(["nansum", "nanprod"], TOTAL),
    **dict.fromkeys(["nanmin", "nanmax"], EXTREME),
    **dict.fromkeys(["nanargmin", "nanargmax"], ON_ONE_AXIS),
    "nanmean": MEAN,
    **dict.fromkeys(["nanvar", "nanstd"], SPREAD),
    **dict.fromkeys(["nancumsum", "nancumprod"], RUNNING),
    "sliding_window_view": [
        *calls([*TYPED[::2], *SHAPED], [0, 1, 2, 4, -1], [None, 0, -1, 3]),
        *calls([array(9, 4)], [(3, 2), (9, 1), (2, 2)], [None, (0, 0), (-1, 0), 0]),
        *calls([array(11)], [2, 5, 11]),
        call(array(3), 1.5),
    ],
}
REFERENCES = {"sliding_window_view": np.lib.stride_tricks.sliding_window_view}
STRICTER = {}
ROUNDED = {"nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nancumsum", "nancumprod"}
LATE = ("All-NaN slice",)
