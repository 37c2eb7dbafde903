"""The op table's rows for the chapter `arranging`."""

import numpy as np

import op_rows
from op_calls import DTYPES, array, call, calls, fixed

TYPED = [array(2, 3, dtype=dtype) for dtype in DTYPES]
SHAPED = [array(), array(3), array(2, 3), array(0, 3), array(2, 1, 3)]
CUBE = array(2, 3, 4)
GROUPS = [[], *([x, x] for x in SHAPED), [array(3), array(2, 3)], [array(2), array(2, 3)], [array(3), 1, [2.5]], TYPED]
CASTS = calls([TYPED[1:3], TYPED[-3:]], dtype=[None, "float32", "int8"], casting=["same_kind", "unsafe", "no"])
UNEVEN = fixed([0, 1, 3, 7], "uint8")

EXACT = {
    "array": [*calls(SHAPED, ndmin=[0, 2]), *calls([TYPED[1], [1, 2]], [None, "float32"])],
    **dict.fromkeys(["asanyarray", "ascontiguousarray", "asfortranarray"], calls(SHAPED, [None, "complex128"])),
    "copy": calls(SHAPED, ["K", "F", "X"]),
    "transpose": calls(SHAPED, [None, (1, 0), [2, 0, -2], (0, 0), 0]),
    "swapaxes": calls(SHAPED, [0, -1], [0, 1, -3]),
    "rollaxis": calls([CUBE], [0, 2, -2, 3], [0, 1, 3, -1, -3, 4]),
    "ravel": calls(SHAPED, ["C", "F"]),
    **{f"atleast_{n}d": [*calls(SHAPED), call(array(3), 2, [[1]])] for n in (1, 2, 3)},
    **dict.fromkeys(["fliplr", "flipud"], calls(SHAPED)),
    "rot90": [*calls([CUBE], [0, 1, 2, 3, -1, 6], [(0, 1), (2, 0), (1, -2), (0,)]), *calls(SHAPED[2:])],
    "concatenate": [*calls([*GROUPS, CUBE, [TYPED[-3], 1.5]], [0, -1, None, 2]), *CASTS],
    **dict.fromkeys(["hstack", "vstack"], calls(GROUPS) + CASTS),
    **dict.fromkeys(["dstack", "column_stack"], calls(GROUPS)),
    "append": [*calls(SHAPED, SHAPED[:3], [None, 0, -1]), *calls(TYPED, [1, [0.5]])],
    "block": [
        *calls([*GROUPS, *SHAPED[:2], [[array(2, 3), array(2, 1)], [array(2), 1, 2]], [[[array(3)]], [[array(3)]]]]),
        *calls([[[array(3)], array(3)], [[array(3)], []], (array(3), array(3)), [[x] for x in TYPED[1:3]]]),
    ],
    "pad": [
        *op_rows.TABLE["pad"],
        *calls([*SHAPED[1:], CUBE], [1, (0, 2)], ["maximum", "minimum"], stat_length=[None, 0, 2, (1, 9)]),
        *calls([CUBE], [(3, 4), 2], ["reflect", "symmetric", "wrap", "edge"]),
        *calls([array(3)], [1], ["edge"], stat_length=[1]),
    ],
    "roll": [*op_rows.TABLE["roll"], call(array(2, 2, 2, 2, 3), 1, axis=(0, 1, 2, 3, 4))],
}
INEXACT = {
    "gradient": [
        *calls([*SHAPED, CUBE], axis=[None, 0, (-1, 0), 3], edge_order=[1, 2, 3]),
        *calls(TYPED, [2, 0.5, fixed(0.25)]),
        *calls([fixed(CUBE)], [UNEVEN, [0, 1, 3, 7], [1, 3, 5, 7], fixed([0.0, 1.0])], axis=[2], edge_order=[1, 2]),
        *calls([fixed(CUBE)], [2.0], [UNEVEN], axis=[(0, 2), None]),
        *calls([fixed([1, np.nan, 4, 9])], [UNEVEN, fixed([0, 2, 4, 6])]),
    ],
    "trapezoid": [
        *calls(SHAPED[1:], dx=[1.0, 2], axis=[0, -1]),
        *calls(TYPED, [None, array(3, seed=1), array(2, 3, seed=1), [1, 2, 4], array(5)]),
        *calls([CUBE], [array(3)], axis=[1]),
    ],
    "unwrap": [
        *calls([*SHAPED, *TYPED[1:]]),
        *calls([CUBE], [None, 1.0, 5.0], [0, 1], period=[2.0, 3]),
        *calls([fixed([0, 2, 4, 1, 3, 0, -2, 5]), fixed([0.0, 2, np.nan, 1])], period=[4, 5, 4.0]),
    ],
}
TABLE = EXACT | INEXACT
REFERENCES = {}
STRICTER = {"gradient": "edge_order must be", "pad": "must not be negative"}
ROUNDED = set(INEXACT)
LATE = ()
