"""The op table's rows for the chapter `pointwise`. `op_rows` has one for each ufunc that is one op."""

import functools

import numpy as np

from op_calls import array, call, calls, fixed
from op_rows import BINARY, MASK, SHAPED, SQUARES, TIES, TYPED, UNARY, WITH_DTYPE

_ALIASES = "absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_not conjugate invert left_shift mod"
_ALIASES += " power right_shift true_divide"
_FEW = [array(2, 3), TYPED[3] % 5]
_PRODUCTS = [*calls(SHAPED, SHAPED), *calls(SQUARES, TYPED[::2]), *calls(TYPED[::2], SQUARES), call(2, array(3))]


def divmod(x1, x2):
    """The quotient of an infinity is the standard's."""
    quotient, remainder = np.divmod(x1, x2)
    if quotient.dtype.kind == "f":
        x1, x2 = np.asarray(x1, quotient.dtype), np.asarray(x2, quotient.dtype)
        quotient = np.where(np.isfinite(x1) & np.isfinite(x2), quotient, x1 / x2)[()]
    return quotient, remainder


def written(xp, name, target, *args, **options):
    """What one of the functions that write in place leaves in a copy of its first argument."""
    target = xp.asarray(target, copy=True)
    assert functools.reduce(getattr, name.split("."), xp)(target, *args, **options) is None
    return target


def _at(ufunc, target, indices, values):
    """With the values stretched first, since NumPy reads past their end for a vector."""
    target = np.array(target)
    ufunc.at(target, indices, np.broadcast_to(values, target[indices].shape))
    return target


def _flat_put(arr, indices, values, axis):
    """With no axis, NumPy writes to a copy that it then drops."""
    arr = np.array(arr)
    flat = axis is None and indices.ndim == 1
    np.put_along_axis(arr.reshape(-1) if flat else arr, indices, values, 0 if flat else axis)
    return arr


def _unpackbits(a, **options):
    """NumPy does not clear the bits that it adds to an empty array."""
    bits = np.unpackbits(a, **options)
    return bits if a.size else np.zeros_like(bits)


_GAPS = fixed([[np.nan, np.inf, -np.inf], [-0.0, 1e-9, 2.5]])
_COMPLEX_GAPS = fixed([complex(np.nan, 1.26), complex(2.55, -np.inf), 1 + 1e-15j])
_ANY = [*UNARY, call(_GAPS), call(_COMPLEX_GAPS), call([1, 2])]
_PAIRS = [
    *calls(TYPED[::2], [*TYPED[1::2], 2, 1.5]),
    *calls(SHAPED[:4], SHAPED[:5]),
    *calls([_GAPS], [_GAPS, _GAPS + 1e-9]),
]
_NANS = calls([_GAPS, TYPED[2]], [_GAPS, TYPED[2], np.inf], equal_nan=[False, True])
_WHERE = fixed([[True, False, True], [False, False, False]])
_INTEGERS = [array(5, 3, dtype="int64") * 7, array(9, dtype="uint8") + 1]
_LINES = [array(9), array(5, 3), array(2, 5, 3)]
_STARTS = [[0, 2], fixed([0, 1, 1, 2]), fixed([2, 0, 1, 0], "uint8"), [], [3], [-1]]
_BYTES = [array(2, 3, dtype="uint8") * 50, array(0, 3, dtype="uint8"), array(dtype="uint8"), TYPED[1]]
_MODES = ["raise", "wrap", "clip", "other"]


def _reduce(arrays):
    return [
        *calls(arrays, axis=[0, -1, None], keepdims=[False, True]),
        *calls(TYPED[:-1]),
        *calls([arrays[0][:0], arrays[0][..., None][..., :0], arrays[0].ravel()[0, ...]], axis=[0, ()]),
        *calls([arrays[0][:0], arrays[0]], initial=[3]),
        *calls([array(2, 3, dtype=arrays[0].dtype)], axis=[0, 1], where=[_WHERE, _WHERE[0], MASK], initial=[2]),
        call(arrays[0], where=False),
    ]


def _methods(name, arrays):
    return {
        f"{name}.reduce": _reduce(arrays),
        f"{name}.accumulate": [*calls([*arrays, *SHAPED[:4:3]], axis=[0, -1, 3]), *calls(TYPED[:-1])],
        f"{name}.reduceat": [*calls(arrays, _STARTS, axis=[0, -1]), *calls(TYPED[:-1], [[1, 0]])],
    }


_AT = [
    *calls([array(3), array(3, 2)], [fixed([0, 2, 0, -1, 0]), fixed([[1, 1], [0, 1]]), 1, np.s_[1:]], [2, array(2)]),
    *calls([array(2, 3)], [(MASK, 0), _WHERE, np.s_[:, [1, 1]], (fixed([0, 0]), fixed([2, 2])), fixed([2])], [1.5]),
    *calls(TYPED[:-1], [fixed([0, 1] * 9)], [1, array(18, 3, dtype="int8")]),
    *calls([array(3)], [fixed([0, 2, 2] * 9)], [array(27)]),
]
_FOLDS = {
    **{key: row for name in ("add", "subtract", "fmax", "logaddexp") for key, row in _methods(name, _LINES).items()},
    **{key: row for name in ("gcd", "bitwise_xor", "remainder") for key, row in _methods(name, _INTEGERS).items()},
    **{f"{name}.reduce": _reduce(_LINES) for name in ("maximum", "multiply", "logical_xor", "divide")},
    **{f"{name}.at": _AT for name in ("add", "subtract", "maximum", "multiply")},
}
WRITING = {
    **{name: row for name, row in _FOLDS.items() if name.endswith(".at")},
    "negative.at": calls([array(3), TYPED[0], TYPED[1]], [fixed([0, 0, 1]), 1]),
    "copyto": [
        *calls([array(2, 3)], [*SHAPED[:5], array(1, 2, 3), [1, 2, 3]], where=[True, _WHERE, _WHERE[0], MASK]),
        *calls(TYPED[:-1:2], [*TYPED[1:-1:2], 1, 1.5, 300], casting=["same_kind", "safe", "unsafe"]),
    ],
    "put": [
        *calls(SHAPED[:5], [0, fixed([[0, -1], [2, 0]]), fixed([7, -9]), []], [1, array(3), []]),
        *calls([array(2, 3)], [fixed([7, -9, 1])], [array(5)], mode=_MODES),
        call(array(3), fixed([0.5]), 1),
        *calls(TYPED, [[1, 4]], [[1, 0]]),
    ],
    **{
        name: [
            *calls([array(2, 3)], [_WHERE, _WHERE.T, _WHERE * 2, MASK], [1, array(2), array(2, 3), array(9), []]),
            *calls(TYPED[::2], [_WHERE], [[1, 0], TYPED[1]]),
            *calls([array(), array(0, 3)], [fixed(True), np.zeros((0, 3), bool)], [array(2)]),
        ]
        for name in ("putmask", "place")
    },
    "put_along_axis": calls(
        [array(2, 3), array(3)],
        [fixed([[1, 1, 0]]), fixed([[0], [-1]]), fixed([2, 0, 2]), fixed([[0.0]]), fixed([9])],
        [7, array(3)],
        [0, -1, 2, None],
    ),
    "fill_diagonal": calls(
        [*SHAPED[1:], array(7, 2), array(3, 3, 3), TYPED[1]], [1, array(2), array(2, 3), []], wrap=[False, True]
    ),
}
TABLE = {
    **{name: calls(*[_FEW] * getattr(np, name).nin) for name in _ALIASES.split()},
    **_FOLDS,
    **WRITING,
    "divmod": BINARY,
    "frexp": UNARY,
    "modf": UNARY,
    "matvec": _PRODUCTS,
    "vecmat": _PRODUCTS,
    "subtract.outer": [*calls(SHAPED[:4], SHAPED[:4]), *calls(TYPED[::2], [TYPED[1], 2])],
    **dict.fromkeys(["fix", "i0", "sinc", "isposinf", "isneginf"], _ANY),
    **dict.fromkeys(["iscomplexobj", "isrealobj"], _ANY),
    **dict.fromkeys(["iscomplex", "isreal"], calls([*TYPED, *SHAPED[:4], _COMPLEX_GAPS])),
    "angle": [*_ANY, *calls(TYPED, deg=[True])],
    "around": calls([*TYPED[1:], TYPED[3] * 37, _GAPS, _COMPLEX_GAPS, array()], [0, 1, -1]),
    "nan_to_num": [*_ANY, *calls([_GAPS, _COMPLEX_GAPS], nan=[7, array(3)], posinf=[None, 9], neginf=[-9.5])],
    "real_if_close": [*calls([*TYPED, _COMPLEX_GAPS[2:]], tol=[100, 1e-20, 2])],
    **dict.fromkeys(["isclose", "allclose"], _PAIRS + _NANS + calls([array(3)], [array(3) + 0.1], [0], [array(3)])),
    "array_equal": [*_PAIRS, *_NANS],
    "array_equiv": [*_PAIRS, call(np.ones((2, 3)), np.ones(3))],
    **{
        name: [
            *calls([*SHAPED[:5], TIES], axis=[None, 0, (0, -1)], keepdims=[False, True]),
            *calls(TYPED, where=[_WHERE], initial=[1]),
            *calls(SHAPED[2:4], axis=[0, 1], initial=[0.5]),
            call(array(2, 3), where=_WHERE),
        ]
        for name in ("amax", "amin")
    },
    **dict.fromkeys(["cumsum", "cumprod"], WITH_DTYPE + calls(SHAPED[:5], axis=[None, 0, -1, 2])),
    "choose": [
        *calls([fixed([0, 1, 0]), fixed([[2], [-1]]), fixed(1)], [[array(3), 7], array(2, 3), [1, 2.5]], mode=_MODES),
        *calls([_WHERE, fixed([0.0])], [[TYPED[1], x] for x in TYPED]),
        call(fixed([0]), []),
    ],
    "select": [
        *calls([[_WHERE, ~_WHERE[0]], [_WHERE], [_WHERE * 1, True]], [[x, 2] for x in TYPED[1::2]], [0, 0.5, array(3)]),
        *calls([[fixed(True)], []], [[array()], []]),
    ],
    "piecewise": calls(
        [array(2, 3), TYPED[3]],
        [[_WHERE, ~_WHERE], [_WHERE], _WHERE],
        [[1, lambda x: x - x.max()], [abs, 2, -1], [abs]],
    ),
    "view": calls(
        [fixed(array(3, 4)), fixed(array(6, dtype="int16")), fixed(np.ones((0, 2))), fixed(1.5)],
        to=[np.int64, np.uint8, np.uint32],
    ),
    "packbits": [
        *calls([_WHERE, array(19, 3, dtype="int8"), *_BYTES[1:3]], axis=[None, 0, -1, 2], bitorder=["big", "little"]),
        call(array(3)),
        call(_WHERE, bitorder="middle"),
    ],
    "unpackbits": calls(_BYTES, axis=[None, 0, -1], count=[None, 3, 30, -3, -99], bitorder=["big", "little"]),
}
REFERENCES = {
    **{name: functools.partial(written, np, name) for name in WRITING},
    **{name: functools.partial(_at, getattr(np, name[:-3])) for name in _FOLDS if name.endswith(".at")},
    "divmod": divmod,
    "put_along_axis": _flat_put,
    "unpackbits": _unpackbits,
}
STRICTER = {"power": "negative integer powers"}
ROUNDED = {"matvec", "vecmat", "cumsum", "cumprod"}
ROUNDED |= {name for name in _FOLDS if name.startswith(("add", "logaddexp", "multiply")) or name == "subtract.at"}
LATE = ("out-of-bounds in", "invalid entry in choice array", "insert from an empty array")
