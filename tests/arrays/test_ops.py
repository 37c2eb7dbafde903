"""Every array op against NumPy: value, shape, dtype and type of error.

Each row of the table lists calls that are always made. Hypothesis then varies them.
"""

import functools
import inspect
import pickle
import re
import warnings

import numpy as np
import op_rows_nn
import pytest
from hypothesis import HealthCheck, given, settings

import farhand as fh
from farhand import ops
from farhand.client.arrays.tensor import is_scalar
from farhand.ops.base import Op

import op_rows
import op_rows_linalg
import rows_arranging
import rows_missing
import rows_pointwise
import rows_statistics
from op_calls import variations
from support import TASK_0, TASK_1, task_of

pytestmark = pytest.mark.usefixtures("shared_ctx")

CHAPTERS = (op_rows_linalg, rows_arranging, rows_missing, rows_pointwise, rows_statistics)
TABLE = op_rows.TABLE | op_rows_nn.TABLE | {name: row for rows in CHAPTERS for name, row in rows.TABLE.items()}
QUICK = settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
# These add up in another order than NumPy does, so they get moderate values and a tolerance.
ROUNDED = {"tensordot", "vecdot", *op_rows_nn.ROUNDED, *(name for rows in CHAPTERS for name in rows.ROUNDED)}
# Only an error that depends on the values may wait until the result is read.
LATE = ("negative integer powers", *(words for rows in CHAPTERS for words in rows.LATE))
# What a varied call may be refused for, though NumPy lets it pass.
STRICTER = {
    **{name: words for rows in CHAPTERS for name, words in rows.STRICTER.items()},
    "assign": r"\([1, ]+\) to a selection of shape \(\)",
    "linalg.pinv": "does not support float16",  # NumPy returns early if the matrix is empty.
    "pow": "negative integer powers",
    "take": "is out of bounds for axis",
    "tensordot": "must not be negative",
    "tile": "negative dimension",
    "where": "Python integer .* out of bounds",
}


def assigned(xp, x, key, value):
    x = xp.asarray(x, copy=True)
    with warnings.catch_warnings():
        # NumPy before 2.4 only warns of an array that is given for one element, and later versions refuse it.
        warnings.filterwarnings("error", "Conversion of an array with ndim > 0", DeprecationWarning)
        try:
            x[key] = value
        except DeprecationWarning as warning:
            raise ValueError(str(warning)) from None
    return x


def function(xp, name):
    if name in ("index", "element", "gather"):
        return lambda x, key: x[key]
    if name == "assign":
        return functools.partial(assigned, xp)
    if name == "view":
        return lambda x, *, to: x.view(to)
    if name == "vectorize":
        return lambda f, *args, **options: xp.vectorize(f, **options)(*args)
    if name in rows_pointwise.WRITING:
        return functools.partial(rows_pointwise.written, xp, name)
    return functools.reduce(getattr, name.split("."), xp)


def argsort(x, *, axis=-1, descending=False):
    if descending:
        x = -np.unique(x, return_inverse=True)[1]
    return np.argsort(x, axis=axis, stable=True)


def sort(x, *, axis=-1, descending=False):
    ascending = np.sort(x, axis=axis)
    return np.flip(ascending, axis) if descending else ascending


def floor_divide(x1, x2):
    result = np.floor_divide(x1, x2)
    if result.dtype.kind != "f":
        return result
    x1, x2 = np.asarray(x1, result.dtype), np.asarray(x2, result.dtype)
    return np.where(np.isfinite(x1) & np.isfinite(x2), result, x1 / x2)


def resplit(x, axis):
    if axis is not None:
        np.lib.array_utils.normalize_axis_index(axis, x.ndim)
    return x


# Where the standard asks for more than NumPy gives.
REFERENCES = {
    **{name: reference for rows in CHAPTERS for name, reference in rows.REFERENCES.items()},
    **op_rows_nn.REFERENCES,
    "argsort": argsort,
    "diff": lambda x, **options: np.diff(x, **{key: value for key, value in options.items() if value is not None}),
    "expm1": lambda x: np.where(np.isfinite(x), np.expm1(x), np.exp(x) - 1),
    "floor_divide": floor_divide,
    "resplit": resplit,
    "sort": sort,
    "unique_inverse": lambda x: np.unique_all(x)[::2],  # With NaNs numbered in order.
    "unique_values": lambda x: np.unique(x, equal_nan=False),
}


# Whether these give scalars is not compared. The first have references of our own, and the rest are copies or views
# here where NumPy has the other.
ARRAYS_OR_SCALARS = {"expm1", "floor_divide", *op_rows_nn.REFERENCES, "real", "imag", "flip"}


def on_arrays(convert, value):
    if isinstance(value, dict):
        return {key: on_arrays(convert, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(on_arrays(convert, item) for item in value)
    return convert(np.asarray(value)) if isinstance(value, np.ndarray) else value


def numpy_outcome(name, args, options):
    with warnings.catch_warnings(action="ignore"):
        try:
            return (REFERENCES.get(name) or function(np, name))(*args, **options)
        except Exception as error:
            return error


def error_kind(error):
    """The most specific public type of an error."""
    return next(kind for kind in type(error).__mro__ if not kind.__module__.startswith("numpy._core"))


def depends_on_values(name, error):
    picks = name in ("gather", "take", "take_along_axis", *rows_pointwise.WRITING) and type(error) is IndexError
    return picks or any(words in str(error) for words in LATE)


def assert_close(produced, wanted):
    tolerance = 100 * np.finfo(wanted.dtype).eps
    np.testing.assert_allclose(produced, wanted, rtol=tolerance, atol=tolerance)


def listed_arrays(name, expected, results):
    """Both as flat lists. A Python bool is checked here."""
    if type(expected) is bool:
        assert results is expected
        return [], []
    if name == "histogramdd":  # Its edges are a list within the pair.
        return ([counts, *edges] for counts, edges in (expected, results))
    return (expected, results) if isinstance(expected, tuple | list) else ([expected], [results])


def check(name, call, device=TASK_0, rounded=ROUNDED, aligned=lambda name, results, expected: expected):
    """`aligned` gives NumPy's results the signs of ours, where those are a matter of choice."""
    expected = numpy_outcome(name, *on_arrays(np.array, call))
    with fh.device(device):
        args, options = on_arrays(fh.asarray, call)
        run = functools.partial(function(fh, name), *args, **options)
        if isinstance(expected, Exception):
            with pytest.raises(error_kind(expected)):
                fh.fetch(run()) if depends_on_values(name, expected) else run()
            return
        results = run()
    expected, results = listed_arrays(name, expected, results)
    for result, numpys in zip(results, aligned(name, results, expected), strict=True):
        wanted = np.asarray(numpys)
        inferred = result.dtype, result.shape  # In this order, since a shape may have to be asked for.
        produced = result.numpy()
        assert is_scalar(result) == isinstance(numpys, np.generic) or name in ARRAYS_OR_SCALARS, type(numpys)
        assert inferred == (produced.dtype, produced.shape) == (wanted.dtype, wanted.shape)
        if name in rounded and wanted.dtype.kind in "fc":
            assert_close(produced, wanted)
        else:
            np.testing.assert_array_equal(produced, wanted)


def check_varied(name, call, kinds, **how):
    """A varied call may hold two mistakes, and either may be found first. `kinds` are the listed calls' errors."""
    try:
        check(name, call, **how)
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        refused = name in STRICTER and re.search(STRICTER[name], str(error))
        mistaken = isinstance(numpy_outcome(name, *on_arrays(np.array, call)), Exception)
        if not refused and not (mistaken and isinstance(error, kinds)):
            raise


def error_kinds(name):
    outcomes = [numpy_outcome(name, *on_arrays(np.array, call)) for call in TABLE[name]]
    return tuple({error_kind(outcome) for outcome in outcomes if isinstance(outcome, Exception)})


def check_row(name, calls, varied, rounded=ROUNDED, **how):
    """Makes these calls of a row, and then so many variations."""
    for call in calls:
        try:
            check(name, call, rounded=rounded, **how)
        except BaseException as error:
            error.add_note(f"in {name} of {call}")
            raise
    kinds = error_kinds(name)

    @settings(QUICK, max_examples=varied)
    @given(variations(TABLE[name], special_values=name not in rounded))
    def agrees_when_varied(call):
        check_varied(name, call, kinds, rounded=rounded, **how)

    agrees_when_varied()


@pytest.mark.parametrize("name", TABLE)
def test_op_agrees_with_numpy(name, effort):
    check_row(name, TABLE[name], 7 * effort)


def test_every_array_op_has_a_row():
    chapters = set(ops.__all__) - {"random", "special"}  # NumPy's namespace has neither, so they have their own tests.
    members = [member for chapter in chapters for member in vars(getattr(ops, chapter)).values()]
    names = {member.name for member in members if isinstance(member, Op)} - {"view_joined", "view_parted"}  # `view`'s.
    assert len(names) > 100
    # The first two serve repr and gradients, whose tests cover them. `unique` has a row for each of its functions,
    # and the random programs cover the last two.
    assert names - {"corners", "scatter", "unique", "pick", "copy"} <= TABLE.keys()


def test_every_public_function_that_numpy_has_too_has_a_row():
    names = {
        f"{chapter}.{name}".lstrip(".")
        for chapter, module in (("", fh), ("emath", fh.emath), ("fft", fh.fft), ("linalg", fh.linalg))
        for name in module.__all__
        if inspect.isfunction(getattr(module, name)) and hasattr(getattr(np, chapter, np), name)
    }
    assert len(names) > 350
    no_values = "broadcast_shapes can_cast empty empty_like finfo iinfo isdtype ndim result_type shape size"
    from_outside = "__array_namespace_info__ from_dlpack load save"
    twice = {f"linalg.{name}" for name in ("matmul", "matrix_transpose", "tensordot", "vecdot")}
    assert names - TABLE.keys() == {*no_values.split(), *from_outside.split(), *twice}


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
    assert (fh.add.__name__, list(inspect.signature(fh.add).parameters)) == ("add", ["x1", "x2", "options"])
    assert pickle.loads(pickle.dumps(fh.exp)) is fh.exp


def test_finfo_gives_python_numbers():
    info = fh.finfo(fh.complex64)
    assert (type(info.eps), info.eps, info.tiny, info.dtype) == (float, 2.0**-23, 2.0**-126, fh.float32)


INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("name", "operands", "expected"),
    [
        ("floor_divide", ([INF, INF, 1, -1, -7.0], [2, -2, -INF, INF, 2]), [INF, -INF, -0.0, -0.0, -4.0]),
        ("expm1", ([complex(INF, 0), complex(-0.0, 0), complex(NAN, 0)],), [complex(INF, 0), 0j, complex(NAN, 0)]),
        ("tanh", (complex(INF, 2),), 1 + 0j),
    ],
)
def test_special_values_follow_the_standard_where_numpy_does_not(name, operands, expected):
    result = getattr(fh, name)(*[fh.asarray(operand, device=TASK_0) for operand in operands])
    assert repr(result.tolist()) == repr(expected)  # Unlike ==, this tells the zeros apart.


@pytest.mark.parametrize(
    "compose",
    [
        lambda x: fh.diff(x, n=0),
        lambda x: fh.diff(x, prepend=0, append=np.ones((2, 1))),
        lambda x: fh.pad(x, 0),
        lambda x: fh.pad(x, 1, "wrap"),
        lambda x: fh.repeat(x, [1, 1], axis=0),
        lambda x: fh.roll(x, 0),
        lambda x: fh.take(x, [0, 1]),
        lambda x: fh.take_along_axis(x, np.zeros((2, 2), int)),
        lambda x: fh.tensordot(np.eye(2), x, axes=1),
        lambda x: fh.tile(x, (1, 1)),
        lambda x: fh.vecdot(x, [1, 2]),
    ],
)
def test_a_composed_function_gives_a_copy_on_the_device_of_its_input(shared_cluster, compose):
    with fh.connect(shared_cluster, default_device=TASK_0, placement="explicit"):
        x = fh.ones((2, 2), device=TASK_1)
        result = compose(x)
        result[...] = 7
        assert (task_of(result), x.tolist()) == (TASK_1, [[1, 1], [1, 1]])


def test_pad_refuses_other_modes_by_name():
    with pytest.raises(ValueError, match="'mirror' is not supported"):
        fh.pad(fh.ones(2), 1, "mirror")


def test_inspection_follows_the_context_and_the_scope(shared_ctx):
    info = fh.__array_namespace_info__()
    assert list(info.devices()) == shared_ctx.devices()
    assert info.default_device() == fh.zeros(1).device
    with fh.device(TASK_1):
        assert info.default_device() == fh.zeros(1).device != info.devices()[0]
    assert list(info.dtypes(kind=("bool", "real floating"))) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["indexing"] == fh.argsort(fh.zeros(1)).dtype
    assert (fh.__array_api_version__, info.capabilities()["max dimensions"]) == ("2025.12", 64)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2), ()])
def test_a_mean_equals_numpys_to_the_bit(dtype, axis):
    x = (np.random.default_rng(0).normal(size=(7, 11, 13)) * 50).astype(dtype)
    np.testing.assert_array_equal(fh.mean(x, axis=axis).numpy(), np.mean(x, axis=axis), strict=True)


def test_a_mean_of_more_elements_than_float32_can_count_equals_numpys():
    x = np.broadcast_to(np.float32(0.3), (1 << 24) + 1).copy()
    np.testing.assert_array_equal(fh.mean(x).numpy(), np.mean(x), strict=True)
