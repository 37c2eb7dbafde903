"""The op table's rows for the chapter `arranging`."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

import op_rows
import op_rows_linalg
from op_calls import DTYPES, array, call, calls, fixed

TYPED = [array(2, 3, dtype=dtype) for dtype in DTYPES]
SHAPED = [array(), array(3), array(2, 3), array(0, 3), array(2, 1, 3)]
CUBE = array(2, 3, 4)
GROUPS = [[], *([x, x] for x in SHAPED), [array(3), array(2, 3)], [array(2), array(2, 3)], [array(3), 1, [2.5]], TYPED]
CASTS = calls([TYPED[1:3], TYPED[-3:]], dtype=[None, "float32", "int8"], casting=["same_kind", "unsafe", "no"])
UNEVEN = fixed([0, 1, 3, 7], "uint8")
PLACES = [
    0,
    -1,
    30,
    [2, 0, 2],
    [],
    np.s_[1:3],
    np.s_[::-2],
    fixed(1),
    fixed([-1, 0]),
    fixed([True, False, True, True]),
    1.5,
]
LINES = [array(1), array(4), array(5), array(9, seed=1)]
SLIDES = [
    *calls(LINES, LINES, ["full", "same", "valid"]),
    *calls([x[0] for x in TYPED], [array(2, dtype="bool"), array(4, dtype="complex64"), [1, 2]], ["same"]),
    *calls([fixed([1.0, 2, 3, 4, 5, 6])], [fixed([np.inf, 1, 2]), fixed([1, 2, 3, np.nan])], ["full", "same"]),
    *calls([array(0), array(2, 3), array(3)], [array(3)], ["full", "half"]),
]
SPACED = [
    *calls([1, fixed(0.5), fixed([1.0, 2.0])], [3, fixed([[2], [3]])], [0, 1, 4, -1], [True, False]),
    *calls([fixed([1.0, 2.0], "float32")], [2], [3], dtype=[None, "float32"], axis=[0, -1]),
]
POLYNOMIALS = [fixed([2.0]), fixed([1, -3, 2]), fixed([0, 0, 1.0, 0, 4, 0]), fixed([1j, 2]), fixed([0, 0]), [1, 2]]
SAMPLES = fixed(np.linspace(-1, 2, 9))
SQUARES = op_rows_linalg.SQUARES
REGULAR = fixed(array(6, 6) + 12 * np.eye(6))
PLANES = [*calls([array(3), *TYPED[1::3]]), *calls([CUBE], [None, (4, 3)], [(-2, -1), (2, 0), (2, 2)], [None, "ortho"])]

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
    **dict.fromkeys(
        ["split", "array_split"], calls([CUBE], [1, 2, 3, -1, [1, 9], (3, 1, -1), [], fixed([1])], [0, -1, 3])
    ),
    **dict.fromkeys(["hsplit", "vsplit", "dsplit"], calls([*SHAPED, CUBE], [2, [1]])),
    "delete": [
        *calls([CUBE], PLACES, [None, 2, -2]),
        *calls(
            [fixed(np.arange(50))], [np.s_[::2], np.s_[40:3:-1], np.s_[9:3], list(range(3, 40, 2)), [True, False] * 25]
        ),
    ],
    "insert": [
        *calls([CUBE], PLACES[:-1], [7], [None, 2]),
        *calls(
            [array(2, 3)], [1, [1], fixed(1), fixed([1]), [3, 0], fixed([2, 2])], [[8, 9], [[8], [9]], array(2, 2)], [1]
        ),
        *calls(TYPED[:-1], [1], [2.5]),
    ],
    "resize": calls(SHAPED, [(), 2, (4, 2), (0, 2), (11, 10), -1]),
    "compress": calls(
        [[True, False], fixed([0, 2, 1]), fixed([1, 0, 0, 0]), fixed([0, 0, 0, 1]), [], [[1]]], SHAPED[1:3], [None, -1]
    ),
    "extract": calls([array(2, 3, dtype="bool"), array(3, dtype="int8")], [array(2, 3), array(3, 2, seed=1)]),
    **dict.fromkeys(["diag", "diagflat"], calls(SHAPED, [0, 1, -2]) + calls([x[0] for x in TYPED])),
    "diagonal": [*calls(SHAPED, [0, 1]), *calls([CUBE], [0, -1, 5], [0, -1], [1, 0])],
    "identity": calls([0, 3, -1], [None, "int8"]),
    "tri": [*calls([0, 3], [None, 2, 5], [0, 1, -2]), call(2, dtype="bool")],
    **dict.fromkeys(["tril_indices", "triu_indices"], calls([0, 4], [0, 1, -2, 7], [None, 2, 6])),
    **dict.fromkeys(["tril_indices_from", "triu_indices_from"], calls(SHAPED, [0, 1])),
    "diag_indices": calls([0, 3], [1, 2, 3]),
    "diag_indices_from": calls([*SHAPED, array(3, 3), array(2, 2, 2)]),
    "mask_indices": calls([3], [np.triu, np.tril], [0, 1]),
    "indices": calls([(), (3,), (2, 3), (2, 0, 1)], ["int64", "float32"], [False, True]),
    "fromfunction": calls([lambda i, j: i * 10 + j], [(2, 3), (0, 1)], dtype=["float64", "int32"]),
    "ix_": calls([fixed([2, 0]), [], [True, False, True], array(2, 3)], [fixed([True, True]), [1]]),
    "outer": [*calls(SHAPED[:4], SHAPED[:3]), *calls(TYPED[:-1], [2, [0.5]])],
    "apply_along_axis": calls([np.max, np.sort, np.diag], [0, -1, 3], [array(3), CUBE, array(0, 3)]),
    "vectorize": [
        *calls([max], [array(), array(2, 3), array(0, 3)], [array(3), array(2), 1.5], otypes=[None, "f"]),
        *calls([np.convolve], [CUBE, array(4), array()], [array(3, 2)], signature=["(n),(m)->(k)", "(n),(n)->(k)"]),
        *calls([np.sort], [CUBE, array(0, 3)], signature=["(n)->(n)", "(m,n)->(n,m)", "n->n"], otypes=[None, "f"]),
        *calls([np.trace], [CUBE], signature=["(m,n)->()"]),
    ],
    "apply_over_axes": calls([np.max, np.argmax], [CUBE], [0, (0, -1), ()]),
    "roll": [*op_rows.TABLE["roll"], call(array(2, 2, 2, 2, 3), 1, axis=(0, 1, 2, 3, 4))],
}
DOMAINS = [*TYPED, *SHAPED, fixed([0.5, 0.25]), fixed([-1, 1]), fixed([-128, 3], "int8")]
INEXACT = {
    **{f"emath.{name}": calls(DOMAINS) for name in ("sqrt", "log", "log2", "log10", "arccos", "arcsin", "arctanh")},
    "emath.logn": calls([2, -3.0, array(3)], DOMAINS[3::3]),
    "emath.power": calls([*DOMAINS[3::3], fixed([1, 2, 4])], [2, -2, 0.5, fixed([1, -1, 2])]),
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
        call(fixed([1, 0, 4], "uint8"), period=5),
        *calls([CUBE], [None, 1.0, 5.0], [0, 1], period=[2.0, 3]),
        *calls([fixed([0, 2, 4, 1, 3, 0, -2, 5]), fixed([0.0, 2, np.nan, 1])], period=[4, 5, 4.0]),
    ],
    "trace": [*calls(SHAPED, [0, 1]), *calls(TYPED), *calls([CUBE], [1], [-1], [0], [None, "float32"])],
    **dict.fromkeys(["convolve", "correlate"], SLIDES),
    **dict.fromkeys(["bartlett", "blackman", "hamming", "hanning"], calls([-1, 0, 1, 2, 9])),
    "kaiser": calls([0, 1, 2, 9], [0, 8.6]),
    "logspace": [*SPACED, *calls([0], [2], [3], base=[2, fixed([2.0, 3.0])], axis=[0, -1])],
    "geomspace": [*SPACED, *calls([-1, 1j, 0, fixed(0)], [-100], [4])],
    "vander": [
        *calls([array(0), array(3), array(2, 3)], [None, 0, 1, 5], [False, True]),
        *calls([x[0] for x in TYPED]),
    ],
    "polyval": [
        *calls([array(3), [1, 2], [], array(2, 3)], [2, *SHAPED[1:]]),
        *calls([x[0] for x in TYPED[1:]], TYPED[::3]),
    ],
    **dict.fromkeys(["polyadd", "polysub", "polymul"], calls(POLYNOMIALS, POLYNOMIALS)),
    "polydiv": calls(POLYNOMIALS, [*POLYNOMIALS[:2], POLYNOMIALS[3], [1, -1]]),
    "polyder": calls(POLYNOMIALS[:-1], [0, 1, 2, -1]),
    "polyint": calls(POLYNOMIALS[:4], [0, 1, 3, -1], [None, 2, fixed([1.0, 2.0])]),
    "poly": calls([*POLYNOMIALS, fixed([1j, -1j]), fixed([[1, 2], [-3, 1]]), fixed([[1, 2, 3]])]),
    "roots": calls([*POLYNOMIALS, fixed([3, 0]), fixed([[1, 2]])]),
    "polyfit": [
        *calls(
            [SAMPLES],
            [fixed(array(9)), fixed(array(9, 2))],
            [0, 2],
            w=[None, SAMPLES + 2],
            cov=[False, True, "unscaled"],
        ),
        *calls([SAMPLES, SAMPLES[:2], fixed([])], [fixed([1, 2])], [1, -1], cov=[False, True]),
    ],
    **dict.fromkeys(
        ["dot", "inner", "vdot", "kron"],
        calls([*SHAPED, CUBE.mT], [*SHAPED, array(3, 2)]) + calls([x[0] for x in TYPED], [TYPED[-1][1], 2]),
    ),
    "cross": [
        *calls(SHAPED, SHAPED[1:3]),
        *calls([array(3, 2)], [array(3, 2, seed=1)], [0], [0], [0, -1, 2]),
        *calls(TYPED, [TYPED[1]], axis=[1]),
    ],
    "linalg.norm": [
        *calls(SHAPED[1:], [None, 1, -np.inf, "fro", "nuc", 3], keepdims=[False, True]),
        *calls([CUBE], [None, 1, 2], [0, (2, 0), (-1,), (0, 0), (0, 1, 2)], [False, True]),
    ],
    "linalg.cond": [
        *calls([*SQUARES, array(2, 3), array(3), array(0, 0)], [None, 1]),
        *calls([fixed(SQUARES[-2]), fixed([np.eye(2), np.zeros((2, 2))])], [None, -2, "fro", np.inf, -1]),
    ],
    "linalg.multi_dot": calls(
        [
            [array(3)],
            [array(2, 3), array(3)],
            [array(2), array(2, 3), array(3)],
            [array(3), array(3), array(3)],
            [array(4, 2) / 4, array(2, 3), array(3, 4) / 4, array(4)],
            [array(2), array(2, 3), array(3, 1), array(1, 4)],
        ]
    ),
    "linalg.tensorinv": calls([REGULAR.reshape(2, 3, 6), REGULAR.reshape(6, 3, 2)], [1, 2, 0]),
    "linalg.tensorsolve": [
        *calls([REGULAR.reshape(2, 3, 3, 2)], [fixed(array(2, 3))], [None, (3, 2), (0, 1)]),
        call(REGULAR.reshape(2, 3, 6), fixed([1, 2])),
    ],
    **{f"fft.{name}2": PLANES for name in ("fft", "ifft", "rfft", "irfft")},
}
TABLE = EXACT | INEXACT
REFERENCES = {
    # NumPy does not count these axes from the end.
    "linalg.tensorsolve": lambda a, b, axes=None: np.linalg.tensorsolve(
        a, b, axes and normalize_axis_tuple(axes, a.ndim)
    ),
    "fft.irfft2": lambda a, s=None, axes=(-2, -1), norm=None: op_rows_linalg.REFERENCES["fft.irfftn"](
        a, s=s, axes=axes, norm=norm
    ),
}
STRICTER = {
    "compress": "out of bounds",
    "indices": "negative dimension",
    "insert": "cannot assign",
    "gradient": "edge_order must be",
    "pad": "must not be negative",
}
ROUNDED = set(INEXACT)
LATE = ("index 3 is out of bounds for axis", "cannot include zero", "non-empty take from an empty")
