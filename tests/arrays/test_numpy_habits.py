"""What a NumPy user tries first: methods, NumPy's own functions, lists of tensors, and DLPack."""

import operator

import array_api_strict
import einops.array_api as einops
import numpy as np
import pytest

import farhand as fh

from support import CLIENT, TASK_0, TASK_1, task_of

pytestmark = pytest.mark.usefixtures("shared_ctx")

X = np.array([[4.25, -1.5, 3.0], [0.0, 7.75, 3.0], [2.5, 1.0, -6.125]])
X.flags.writeable = False


def remote(value):
    return fh.asarray(value, device=TASK_0)


def assert_like(result, expected):
    if isinstance(expected, tuple):
        for part, wanted in zip(result, expected, strict=True):
            assert_like(part, wanted)
    elif isinstance(expected, np.ndarray | np.generic):
        assert task_of(result) == TASK_0
        np.testing.assert_allclose(result.numpy(), expected, atol=1e-12, strict=True)
    else:
        assert (type(result), result) == (type(expected), expected)


METHODS = """
x.sum(); x.sum(0); x.sum(axis=0, keepdims=True); x.sum(1, 'float32'); x.prod(1); x.mean(); x.mean(0, 'float32')
x.std(ddof=1); x.var(0); x.min(); x.max(1); x.all(); x.any(0); x.argmin(); x.argmax(1); x.cumsum(); x.cumprod(1)
x.astype(int); x.copy(); x.reshape(9); x.reshape(1, -1); x.reshape([9, 1]); x.ravel(); x.flatten(); x[None].squeeze()
x.transpose(); x[None].transpose(2, 0, 1); x.transpose((1, 0)); x[None].swapaxes(0, -1); x.swapaxes(1, -1)
x.real; x.imag; (x * 1j).imag; (x + 1j).real; (x * 1j).conj(); x.nbytes; x.itemsize; x.clip(0, 3); x.clip(max=1)
x.round(); x.round(1); (x * 10).round(-1); x.astype(int).round(2); round(x[0, 0]); x.repeat(2); x.repeat([1, 0, 2], 1)
x.take([0, 8]); x.take([2, 0], 1); x.diagonal(1); x.trace(); x.dot(x); x.dot(2); x[0].dot(X); x.dot(X[None])
x.argsort(); x[::2].argsort(None); x.nonzero(); x[0].cumsum(0); abs(x[0]).cumsum().searchsorted(5)
"""
FUNCTIONS = """
np.sum(x); np.mean(x, axis=0, out=None); np.std(x, ddof=1); np.amax(x, 1); np.any(x); np.cumsum(x); np.copy(x)
np.concatenate([x, X]); np.concatenate((X, x), 1); np.stack([x, x], 2); np.vstack([x, X[0]]); np.hstack([X[0], x[0]])
np.column_stack([x[0], X]); np.append(x, 1); np.reshape(x, -1); np.transpose(x); np.moveaxis(x, 0, 1); np.flip(x, 0)
np.expand_dims(x, axis=1); np.atleast_2d(x[0]); np.broadcast_to(x, (2, 3, 3)); np.tile(x, 2); np.roll(x, 1, 0)
np.where(x > 0, x, 0); np.where(x > 0); np.flatnonzero(x); np.count_nonzero(x, 0); np.clip(x, 0, None); np.round(x, 1)
np.sort(x); np.sort(x, None); np.argsort(x, kind='stable'); np.unique(x); np.unique(x, return_counts=True)
np.isin(x, [3, 0]); np.diff(x, axis=0); np.triu(x, 1); np.pad(x, 1); np.zeros_like(x, int); np.full_like(x, 2)
np.dot(X, x); np.outer(X, x); np.tensordot(x, x, 1); np.einsum('ij,jk', x, X); np.vecdot(x, X); np.trace(x)
np.take(x, X.argmax(0)); np.linalg.norm(x); np.linalg.inv(x); np.linalg.solve(x, X[0]); np.linalg.slogdet(x)
np.fft.rfft(x, 4); np.fft.fftshift(x); np.isclose(x, X + 1e-9); np.isclose(x, np.inf); np.allclose(X, x)
np.array_equal(x, X); np.array_equal(x, X[0]); np.shape(x); np.ndim(x); np.size(x); np.size(x, 0); np.iscomplexobj(x)
np.linalg.norm(x, axis=1); np.linalg.norm(x, 1, keepdims=True); np.linalg.matrix_rank(x); np.isin(x, [3], False, True)
np.unique(np.where(x > 2.6, np.nan, x), True, True, True); np.linspace(x[0, 0], 9, 4, False)
np.average(x); np.average(x, 0, [1, 2, 3]); np.average(X, weights=x); np.unique(x * np.nan, equal_nan=False)
np.diff(x, 0, prepend=0); np.result_type(x, 1j); np.may_share_memory(x, X.copy())
"""


def cases(text):
    return [case.strip() for line in text.splitlines() for case in line.split(";") if case]


@pytest.mark.parametrize("expression", cases(METHODS) + cases(FUNCTIONS))
def test_an_expression_gives_numpys_answer_on_the_worker(expression):
    assert_like(eval(expression, globals(), {"x": remote(X)}), eval(expression, globals(), {"x": X}))


@pytest.mark.parametrize("expression", cases(METHODS))
def test_variables_have_the_methods_too(expression):
    variable = fh.Variable(X, device=TASK_0)
    assert_like(eval(expression, globals(), {"x": variable}), eval(expression, globals(), {"x": X}))


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (np.array2string, "numpy.array2string does not run"),
    ],
)
def test_the_rest_of_numpy_is_refused_by_name(mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake(remote(X))


def test_asarray_and_numpys_assertions_fetch():
    x = remote(X)
    assert type(np.asarray(x)) is type(np.array([x, x])) is np.ndarray
    for name in ("allclose", "array_equal", "array_almost_equal", "equal", "almost_equal"):
        check = getattr(np.testing, f"assert_{name}")
        for tensor, array in ((x, X), (x[0, 0], np.array(4.25))):
            check(tensor, array)
            check(array, tensor)
            with pytest.raises(AssertionError):
                check(tensor, array + 1)


def test_methods_give_views_and_copies_where_numpys_do():
    x = remote(X)
    x.copy()[0] = x.flatten()[0] = 100
    x.ravel()[1] = 10
    x.transpose()[0, 1] = 20
    x.real[2, 2] = 30
    x[1].sort()
    x[2, :2].fill(5)
    assert x.tolist() == [[4.25, 10, 3], [3, 7.75, 20], [5, 5, 30]]


@pytest.mark.parametrize("part", [lambda z: z.real, lambda z: z.imag, lambda z: z.diagonal()])
def test_a_write_that_could_not_reach_the_parent_is_refused(part):
    with pytest.raises(ValueError, match="read-only"):
        part(remote(X * 1j))[0] = 1


@pytest.mark.parametrize("update", [operator.iadd, operator.imul, operator.imatmul])
def test_an_array_updated_in_place_stays_an_array(update):
    array = X.astype("float32")
    assert update(array, remote(X)) is array
    np.testing.assert_array_equal(array, update(X.astype("float32"), X), strict=True)


def test_out_may_be_a_tensor_and_keeps_its_shape_and_kind():
    x = remote(X)
    assert np.negative(X, out=x) is x
    assert_like(x, -X)
    with pytest.raises(TypeError, match="cannot hold"):
        operator.iadd(np.zeros(3, int), x[0])
    with pytest.raises(ValueError, match="shape"):
        operator.iadd(np.zeros(3), x)


def test_lists_that_hold_tensors_stay_on_the_worker(monkeypatch):
    x, y = remote(X), remote(X)
    with monkeypatch.context() as patch:
        patch.setattr(fh.Tensor, "numpy", None)
        nested = fh.asarray([x[0], (1, x[1, 1], 2), X[2]])
        narrow = fh.asarray([x[0, 0], 1.5], dtype=fh.int8)
        moved = fh.asarray([x, x], device=TASK_1)
        long = fh.asarray([x[0, 0]] * 2500)
        product = X[0] * fh.asarray(1) * [x[0, 0], 0, 0]
        picked = x[[x[0].argmax(), 2]]
        y[0] = [x[2, 2], 0, 1]
        variable = fh.Variable([x[0, 0], 2])
    assert_like(nested, np.array([X[0], [1, 7.75, 2], X[2]]))
    assert_like(narrow, np.array([4, 1], "int8"))
    assert task_of(moved) == TASK_1
    assert_like(long, np.full(2500, 4.25))
    assert_like(product, X[0] * [4.25, 0, 0])
    assert_like(picked, X[[0, 2]])
    assert_like(y[0], np.array([-6.125, 0, 1]))
    assert_like(variable, np.array([4.25, 2]))


def test_ragged_and_endless_lists_are_refused():
    endless = []
    endless.append(endless)
    for data in ([remote(X), 1], endless):
        with pytest.raises(ValueError):
            fh.asarray(data)


def test_dlpack_exports_a_copy():
    x = remote(X)
    for array in (np.from_dlpack(x), np.from_dlpack(x, device="cpu", copy=True), array_api_strict.from_dlpack(x)):
        np.testing.assert_array_equal(np.from_dlpack(array), X, strict=True)
    np.testing.assert_array_equal(np.from_dlpack(fh.Variable(X, device=TASK_0)), X)
    for options in ({"copy": False}, {"dl_device": (2, 0)}):
        with pytest.raises(BufferError):
            x.__dlpack__(**options)


def test_dlpack_imports_a_copy():
    source = X.copy()
    tensors = [fh.from_dlpack(x, device=TASK_0) for x in (source, array_api_strict.asarray(source))]
    source[...] = 0
    for tensor in tensors:
        assert_like(tensor, X)
    assert task_of(fh.from_dlpack(X)) == CLIENT
    with pytest.raises(BufferError):
        fh.from_dlpack(X, copy=False)
    with pytest.raises(AttributeError, match="asarray"):
        fh.from_dlpack([1])


def test_dlpack_keeps_a_tensor_off_the_client():
    x = remote(X)
    assert fh.from_dlpack(x, copy=False) is x
    assert task_of(fh.from_dlpack(x, device=TASK_1)) == TASK_1
    fh.from_dlpack(x, copy=True)[0] = 0
    assert_like(x, X)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: einops.rearrange(x, "b (h p) w -> p b (w h)", p=2),
        lambda x: einops.rearrange([x, x], "n b h w -> b h (n w)"),
        lambda x: einops.repeat(x, "b h w -> b (h 2) w c", c=3),
        lambda x: einops.pack([x, x[:, 0]], "b * w")[0],
        lambda x: tuple(einops.unpack(x, [(1,), (3,)], "b * w")),
        *[lambda x, how=how: einops.reduce(x, "b h w -> w b", how) for how in ("sum", "mean", "max", "prod", "any")],
    ],
)
def test_einops(function):
    images = np.arange(24.0).reshape(2, 4, 3)
    assert_like(function(remote(images)), function(images))
