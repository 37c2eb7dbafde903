"""Every array op against NumPy: value, shape, dtype and type of error."""

import functools
import inspect
import itertools
import pickle
import warnings

import numpy as np
import pytest

import farhand as fh
from farhand import ops
from farhand.ops.base import Op
from farhand.ops.elementwise import UFUNCS

from support import TASK_0, TASK_1, task_of

pytestmark = pytest.mark.usefixtures("shared_ctx")

DTYPES = ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32", "float64", "complex64"]


def array(*shape, dtype="float64"):
    values = np.random.default_rng(shape).uniform(-4, 4, shape)
    if np.dtype(dtype).kind == "c":
        return np.asarray(values + 1j * np.cos(values), dtype)
    return np.asarray(abs(values).round() if np.dtype(dtype).kind in "bu" else values).astype(dtype)


def call(*args, **options):
    return args, options


def calls(*choices, **options):
    """Every combination of the choices for each argument."""
    return [
        (args, dict(zip(options, values, strict=True)))
        for args in itertools.product(*choices)
        for values in itertools.product(*options.values())
    ]


TYPED = [array(2, 3, dtype=dtype) for dtype in DTYPES]
SQUARES = [(array(3, 3, dtype=dtype) + 9 * np.eye(3)).astype(dtype) for dtype in DTYPES[1:]]
SHAPED = [array(), array(3), array(2, 3), array(0, 3), array(2, 1, 3), array(3, 3), array(2, 3, 3)]
SCALARS = [True, 2, -1, 300, 2**63, 2**70, 1.5, 1j, np.float32(2), np.int8(3)]
AXES = [0, -1, 1, 3, (), (0, 2), (1, -2), 1.5]
SHAPES = [(), 3, (2, 3), [3, 0], (2, -1), (-1, -1), (4, 2, 3), 2.5, np.array([3, 2])]
KEYS = [
    *(0, -1, 2, np.int8(1), (), ..., None, (0, 1), (0, ...), (0, 0, 0, 0), (..., ...), (None, ..., 1, None), 1.5, "a"),
    *np.s_[:, 1:, ::-1, 5:, ::0, : 2**70, np.int64(1) :],
    *(np.s_[:, -1], np.s_[..., ::-2], np.s_[1, None, :2]),
]
ROWS, MASK = np.array([[0], [-1]]), np.array([True, False])
ARRAY_KEYS = [
    *(MASK, True, np.s_[..., ROWS], np.s_[:, ROWS[:0]], np.s_[:, None, ROWS], np.s_[MASK, ..., 0], array(2)),
    *(np.s_[:, [0], [0, 2]], np.s_[:, [0], ..., [1]], np.s_[:, 0, None, ROWS], np.s_[:, [0, 0], [0, 1, 2]]),
]

UNARY = [*calls(TYPED), call(array()), call(array(0, 2)), call(2), call(0.5)]
BINARY = [
    *calls(TYPED, TYPED[::2]),
    *calls(TYPED[::2], SCALARS),
    *calls(SCALARS[1::2], TYPED[1::3]),
    *calls(SHAPED[:5], SHAPED[2:5]),
    call(array(2, 3), [1, 2, 3]),
    call(2, 1.5),
]
SHAPED_REDUCTION = calls(SHAPED[:5], axis=[None, *AXES], keepdims=[False, True])
REDUCTION = [*calls(TYPED), *SHAPED_REDUCTION, call(2.0)]
WITH_DTYPE = calls(TYPED[:-1], axis=[0], dtype=[None, "float32", "int8"])
CUMULATIVE = [*WITH_DTYPE, *calls(SHAPED, axis=[None, 0, -1, 2], include_initial=[False, True])]
SPREAD = [*REDUCTION, call(array(2, 3), axis=1, correction=1)]
FILLED = calls(SHAPES, dtype=[None, "int8", bool, "nonsense"])
LIKE = [*calls(TYPED + SHAPED), call(array(2), dtype="int8"), call([1, 2])]
JOINED = [
    *calls([list(pair) for pair in itertools.product(SHAPED[:5], repeat=2)], axis=[0, -1, 2]),
    *calls([[TYPED[1], other] for other in TYPED]),
    call([]),
    call([1, 2.0]),
]
TRIANGLE = [*calls(TYPED), *calls(SHAPED, k=[-1, 0, 2])]

TABLE = {
    **{op.name: UNARY if ufunc.nin == 1 else BINARY for ufunc, op in UFUNCS.items()},
    **dict.fromkeys(["real", "imag", "round"], UNARY),
    "where": [*calls(TYPED[:2], TYPED, [1, 1.5, array(3)]), *calls(SHAPED[:4], SHAPED[:4], [0]), call(True, 1, 2)],
    "clip": [
        *calls(TYPED, min=[None, -1, 300, 0.5], max=[None, 2, 300]),
        *calls(SHAPED[:4], min=SHAPED[:4], max=[3]),
    ],
    "zeros": FILLED,
    "ones": FILLED,
    "full": [*calls(SHAPES, [7]), *calls([2], [*SCALARS[:5], 1.5, np.float32(2), array()], dtype=[None, "uint8"])],
    "zeros_like": LIKE,
    "ones_like": LIKE,
    "full_like": calls(TYPED, [1, 2.5, 300]),
    "eye": [*calls([0, 3, -1, 1.5], [None, 2], k=[0, 1, -5]), call(2, dtype="int8")],
    "arange": [
        *calls([0, 5, 2.5, -1, np.int8(3), np.inf]),
        *calls([0, 1, 0.3], [1, 10, -4], [1, 3, -2, 0.1, 0]),
        *calls([0, 300], [2, 302], dtype=["uint8", "float32"]),
        *calls([2, 3], dtype=[bool]),
    ],
    "linspace": [
        *calls([0, 1j, np.float32(1), array()], [5], [0, 1, 4, -1, 1.5], endpoint=[True, False]),
        call(0, 10, 4, dtype="int8"),
    ],
    "meshgrid": [call(), call(array(2)), *calls([array(2)], [array(3)], [array(4)], indexing=["xy", "ij", "yx"])],
    "tril": TRIANGLE,
    "triu": TRIANGLE,
    "asarray": [*calls([*TYPED[:-1], 1, [[1, 2]]], dtype=[None, "float32"], copy=[None, True]), call([[1], [2, 3]])],
    "astype": calls(TYPED[:-1], ["bool", "int64", "float16", "complex128"], copy=[True, False]),
    **dict.fromkeys(["sum", "prod"], REDUCTION + WITH_DTYPE),
    **dict.fromkeys(["mean", "min", "max", "all", "any", "count_nonzero", "argmin", "argmax"], REDUCTION),
    **dict.fromkeys(["std", "var"], SPREAD),
    **dict.fromkeys(["cumulative_sum", "cumulative_prod"], CUMULATIVE),
    "reshape": [*calls(SHAPED, [*SHAPES, -1, (0, -1)]), call(array(2, 3), (6,), copy=True), call(2.0, (1,))],
    "permute_dims": calls(SHAPED, [(), (0,), (1, 0), [-1, 0, 1], (0, 0), (0, 2)]),
    "matrix_transpose": calls(SHAPED),
    "moveaxis": calls(SHAPED[2:5], [0, -1, (0, 1), (1, 1), 3], [0, 1, (2, 0)]),
    "squeeze": calls([*SHAPED[1:], array(1, 3, 1)], AXES),
    "expand_dims": calls(SHAPED, AXES),
    "flip": [*calls(SHAPED, axis=[None, *AXES]), call(2.0)],
    "broadcast_to": calls([*SHAPED, 2.0], SHAPES),
    "broadcast_arrays": [call(), *calls(SHAPED[:5], SHAPED[:5])],
    "concat": [*JOINED, call([array(2, 3), array()], axis=None)],
    "stack": JOINED,
    "unstack": calls(SHAPED, axis=[0, -1, 2]),
    "index": calls(SHAPED, KEYS),
    "gather": calls(SHAPED[2:], ARRAY_KEYS),
    "element": calls(TYPED, [(1, -1), (2, 0)]),
    "assign": [
        *calls(SHAPED[:5], KEYS, [7]),
        *calls([array(2, 3)], [..., 0, (0, 1), np.s_[:, :1]], [*SHAPED[:4], array(1), array(1, 1, 3), [1, 2, 3]]),
        *calls(TYPED, [0], [True, -1, 300, 1.5, 1j, [1, 2, 300], array(3, dtype="int8")]),
    ],
    "matmul": [*calls([*SHAPED, array(4, 3, 2), 2], [*SHAPED, array(3, 0)]), *calls(TYPED, SQUARES)],
    "linalg.solve": [*calls(SHAPED, [*SHAPED, array(3, 2), array(4, 3, 1)]), *calls(SQUARES, SQUARES)],
    "linalg.inv": calls([*SHAPED, *SQUARES, array(0, 0)]),
    "linalg.qr": [*calls([*SHAPED, array(4, 2)], mode=["reduced", "complete", "half"]), *calls(SQUARES)],
}


def assigned(xp, x, key, value):
    x = xp.asarray(x, copy=True)
    x[key] = value
    return x


def function(xp, name):
    if name in ("index", "element", "gather"):
        return lambda x, key: x[key]
    if name == "assign":
        return functools.partial(assigned, xp)
    return functools.reduce(getattr, name.split("."), xp)


def upload(value):
    if isinstance(value, list):
        return [upload(item) for item in value]
    return fh.asarray(value, device=TASK_0) if isinstance(value, np.ndarray) else value


def numpy_outcome(name, args, options):
    with warnings.catch_warnings(action="ignore"):
        try:
            return function(np, name)(*args, **options)
        except Exception as error:
            return error


def error_kind(error):
    """The most specific public type of an error."""
    return next(kind for kind in type(error).__mro__ if not kind.__module__.startswith("numpy._core"))


def check(name, args, options):
    expected = numpy_outcome(name, args, options)
    with fh.device(TASK_0):
        args, options = upload(list(args)), {key: upload(value) for key, value in options.items()}
        run = functools.partial(function(fh, name), *args, **options)
        if isinstance(expected, Exception):
            # Only an error that depends on the values may wait until the result is read.
            late = "negative integer powers" in str(expected)
            with pytest.raises(error_kind(expected)):
                run().numpy() if late else run()
            return
        results = run()
    if not isinstance(expected, tuple | list):
        expected, results = [expected], [results]
    for result, wanted in zip(results, map(np.asarray, expected), strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_array_equal(result.numpy(), wanted, strict=True)


@pytest.mark.parametrize("name", TABLE)
def test_op_agrees_with_numpy(name):
    for args, options in TABLE[name]:
        try:
            check(name, args, options)
        except BaseException as error:
            error.add_note(f"in {name} of {args} with {options}")
            raise


def test_every_array_op_has_a_row():
    members = [member for chapter in ops.__all__ for member in vars(getattr(ops, chapter)).values()]
    names = {member.name for member in members if isinstance(member, Op)}
    assert len(names) > 100
    assert names - {"corners"} <= TABLE.keys()  # That one serves repr, whose tests cover it.


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda x: x @ fh.ones((2, 2)), ValueError, r"\(2, 3\) and \(2, 2\)"),
        (lambda x: x + fh.ones(4), ValueError, r"add: shapes \(2, 3\) and \(4,\)"),
        (lambda x: x[:, 3], IndexError, r"index 3 .* axis 1 .* \(2, 3\)"),
        (lambda x: x[0.5:], TypeError, "slice bounds .* 0.5"),
        (lambda x: fh.sum(x, axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda x: fh.reshape(x, (4, -1)), ValueError, r"\(2, 3\).*\(4, -1\)"),
        (lambda x: x & 1, TypeError, "bitwise_and .* float64 and int"),
        (lambda x: fh.astype(x, fh.uint8) + 256, OverflowError, "256 .* uint8"),
        (lambda x: fh.where(x > 0, fh.astype(x, fh.int8), 128), OverflowError, "128 .* int8"),
        (lambda x: fh.astype(x, fh.int8) ** -1, ValueError, "negative"),
        (lambda x: fh.astype(x, str), TypeError, "cannot have dtype"),
        (lambda x: fh.zeros(2, dtype=object), TypeError, "cannot have dtype object"),
        (lambda x: x[x[0] > 0], IndexError, r"mask of shape \(3,\)"),
        (lambda x: x[[0, 1], [0, 1, 2]], IndexError, "cannot be broadcast"),
    ],
)
def test_a_mistake_raises_at_once_and_quotes_the_values(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake(fh.ones((2, 3), device=TASK_0))


def test_an_integer_out_of_range_raises_after_its_neighbour_was_accepted():
    x = fh.zeros(1, dtype=fh.int8, device=TASK_0)
    for fits, too_far in ((127, 128), (-128, -129)):
        assert (x + fits).tolist() == [fits]
        with pytest.raises(OverflowError):
            x + too_far


def test_asarray_and_astype_copy_only_when_they_must():
    x = fh.ones(2, device=TASK_0)
    assert fh.asarray(x) is x
    assert fh.asarray(x, dtype=fh.float64, device="/job:worker", copy=False) is x
    assert fh.astype(x, fh.float64, copy=False) is x
    assert task_of(fh.asarray(x, device=TASK_1)) == TASK_1
    for copy in (fh.asarray(x, copy=True), fh.astype(x, fh.float64), fh.reshape(x, (2,), copy=True)):
        copy[0] = 5
        assert (task_of(copy), x.tolist()) == (TASK_0, [1, 1])
    for obj, options in ((x, {"dtype": fh.int8}), (x, {"device": TASK_1}), (np.ones(2), {})):
        with pytest.raises(ValueError, match="copy=False"):
            fh.asarray(obj, copy=False, **options)


def test_like_functions_keep_the_device():
    x = fh.empty(2, dtype=fh.int8, device=TASK_1)
    for made in (fh.empty_like(x), fh.zeros_like(x), fh.ones_like(x), fh.full_like(x, 3)):
        assert (task_of(made), made.shape, made.dtype) == (TASK_1, (2,), fh.int8)
    assert task_of(fh.zeros_like(x, device=TASK_0)) == TASK_0


def test_dtype_functions_take_tensors():
    x = fh.ones(2, dtype=fh.float32, device=TASK_0)
    assert fh.result_type(x, 1.0, fh.int8) == fh.float32
    assert fh.finfo(x).bits == fh.iinfo(fh.int32).bits
    assert fh.can_cast(x, fh.float64)
    assert fh.isdtype(x.dtype, "real floating")
    assert fh.broadcast_shapes((2, 1), x.shape) == (2, 2)


def test_table_made_functions_look_like_any_other():
    assert (fh.add.__name__, list(inspect.signature(fh.add).parameters)) == ("add", ["x1", "x2"])
    assert pickle.loads(pickle.dumps(fh.exp)) is fh.exp
