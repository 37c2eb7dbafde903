"""The op table on the PyTorch device. It runs on the client's own, where fallbacks and warnings can be seen."""

import contextlib
import functools
import logging

import numpy as np
import pytest
import test_ops as table
import torch
from hypothesis import assume, given, settings

import farhand as fh
from farhand.ops.elementwise import UFUNCS

from op_calls import array, variations

fh.load_plugin("farhand.plugins.torch")
torch.set_warn_always(True)

TORCH = "/job:client/device:TORCH:0"
SUMMED = {"sum", "prod", "mean", "std", "var", "cumulative_sum", "cumulative_prod", "matmul"}
# Each vector may be turned by a sign, or for complex numbers a phase.
VECTORS = {"linalg.eigh": [1], "linalg.svd": [0, 2]}


@pytest.fixture(autouse=True)
def _on_torch_and_silent(recwarn):
    with fh.device(TORCH):
        yield
    assert not [str(warning.message) for warning in recwarn if warning.category is UserWarning]


@pytest.fixture
def fallbacks(caplog):
    caplog.set_level(logging.DEBUG, "farhand.devices")
    return lambda: caplog.messages


def check(name, call):
    expected = table.numpy_outcome(name, *table.on_arrays(np.array, call))
    args, options = table.on_arrays(fh.asarray, call)
    run = functools.partial(table.function(fh, name), *args, **options)
    if isinstance(expected, Exception):
        with pytest.raises(table.error_kind(expected)):
            fh.fetch(run())
        return
    expected, results = table.listed_arrays(name, expected, run())
    for place, (result, wanted) in enumerate(zip(results, map(np.asarray, expected), strict=True)):
        produced = result.numpy()
        assert (result.dtype, result.shape) == (produced.dtype, produced.shape) == (wanted.dtype, wanted.shape)
        if place in VECTORS.get(name, ()):
            produced, wanted = abs(produced), abs(wanted)
        if wanted.dtype.kind in "fc":
            # NumPy scales the transform of float16 by a factor that it has rounded to float16.
            half = wanted.dtype == np.float16 or (
                name.startswith("fft.") and np.asarray(call[0][0]).dtype == np.float16
            )
            tolerance = 4 * 2.0**-10 if half else 200 * float(np.finfo(wanted.dtype).eps)
            np.testing.assert_allclose(produced, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(produced, wanted)


def is_singular(x):
    """Whether a library notices that depends on its rounding."""
    x = np.asarray(x, complex)
    return x.ndim > 1 and x.size > 0 and bool(np.any(np.linalg.matrix_rank(x) < min(x.shape[-2:])))


@pytest.mark.parametrize("name", table.TABLE)
def test_op_agrees_with_numpy(name, monkeypatch, effort):
    for call in table.TABLE[name]:
        try:
            check(name, call)
        except BaseException as error:
            error.add_note(f"in {name} of {call}")
            raise
    monkeypatch.setattr(table, "check", check)
    kinds = table.error_kinds(name)

    # Extreme values would show the order in which a sum is taken.
    @settings(table.QUICK, max_examples=7 * effort)
    @given(variations(table.TABLE[name], special_values=name not in table.ROUNDED | SUMMED))
    def agrees_when_varied(call):
        assume(name not in ("linalg.solve", "linalg.inv") or not is_singular(call[0][0]))
        table.check_varied(name, call, kinds)

    agrees_when_varied()


ELEMENTWISE = {op.name: ufunc.nin for ufunc, op in UFUNCS.items() if op.name in table.TABLE}


def extremes(dtype):
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        return np.array([info.min, info.max, 0, 1, 2, 7, 63, 64, -1, -3]).astype(dtype)
    info = np.finfo(dtype)
    values = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 3, np.inf, -np.inf, np.nan, info.max, info.tiny], info.dtype)
    if np.dtype(dtype).kind == "f":
        return values
    return np.stack(np.meshgrid(values[:-2], values[:-2]), -1).view(dtype).ravel()


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_extreme_values_agree_with_numpy(name):
    for dtype in ("uint8", "int8", "int32", "int64", "float16", "float32", "float64", "complex128"):
        x = extremes(dtype)
        # A call is refused whole, so one at a time keeps a refused value from hiding the others.
        for value in x[:: 1 + len(x) // 15]:
            lone = np.full(17, value)  # Long enough for the vector instructions, with one left over.
            check(name, ((lone,) if ELEMENTWISE[name] == 1 else (np.resize(x, 34), np.tile(lone, 2)), {}))


@pytest.mark.parametrize(
    "name",
    ["max", "min", "argmax", "argmin", "sort", "argsort", "sum", "mean", "var", "any", "all", "unique_counts"],
)
def test_nan_and_infinity_are_ordered_and_spread_as_in_numpy(name):
    for values in ([1, np.nan, 3, np.nan], [np.inf, 1, -np.inf], [np.inf, 1], [0.0, -0.0]):
        check(name, ((np.array(values),), {}))


@pytest.mark.parametrize("name", ["det", "inv", "qr", "slogdet", "solve"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nan_and_infinity_spread_through_a_matrix_as_in_numpy(name, value):
    for place in range(9):
        x = array(3, 3)
        x.flat[place] = value
        check(f"linalg.{name}", ((x, np.ones(3)) if name == "solve" else (x,), {}))


def test_infinity_spreads_through_complex_products_and_ranges_as_in_numpy():
    x = array(3, 3, dtype="complex64")
    x[0, 0] = np.inf
    check("matmul", ((x, array(3, 3, dtype="complex64")), {}))
    check("linspace", ((np.array(np.inf), 5, 4), {}))


@pytest.mark.parametrize(
    "key",
    [np.uint8([1, 0, 1]), (0, slice(None), np.array([2, 0, 1])), slice(None, None, -1), (..., np.int8([-1, -3]))],
    ids=str,
)
def test_keys_mean_what_they_do_in_numpy(key):
    x = array(3, 3, 3)
    check("gather", ((x, key), {}))
    check("assign", ((x, key, x[key] * 2), {}))


def test_a_write_changes_nothing_that_shares_memory():
    source = np.arange(3.0)
    x = fh.asarray(source)
    kept, stretched, v = fh.astype(x, fh.float64), fh.broadcast_to(x, (2, 3)) * 1, fh.Variable(x)
    before, hosted = v.read(), x.to_device("/job:client/device:CPU:0")
    hosted[0] = 7
    with contextlib.suppress(ValueError):
        x.numpy()[1] = 7
    source[2] = 7
    v.assign_add(1.0)
    assert x.tolist() == [0, 1, 2]
    x[1:] = x[:-1]
    assert (x.tolist(), v.tolist()) == ([0, 0, 1], [1, 2, 3])
    assert kept.tolist() == before.tolist() == stretched[1].tolist() == [0, 1, 2]


def test_a_plugin_op_gets_torch_tensors_and_cannot_change_its_input():
    x = fh.ones(2)
    assert fh.register_op("torch_vandal", lambda xp, x: x.neg_())(x).tolist() == [-1, -1]
    assert x.tolist() == [1, 1]


def updated(x):
    v = fh.Variable(x)
    v.assign_add(x)
    v.assign_sub(0.5)
    v.scatter_add([0, 0, -1], x[:3])
    v *= 2
    v[1] = 0
    return v[[0, 1]]


def written(x):
    x = x * 1
    x[0] = 1
    x[:, 1:3] += 2
    x[x > 2] = 0
    return x


LABELS = np.array([0, 3, 1, 1])
COMMON = {
    "arithmetic": lambda x: (x + 1) * x / 3 - x**2 + x % 2 + x // 2 - fh.astype(x, fh.int32),
    "functions": lambda x: fh.exp(x) + fh.tanh(x) + fh.log(abs(x)) + fh.sqrt(x * x) + fh.sin(x),
    "choices": lambda x: fh.where(x > 0, x, 0) + fh.clip(x, -1, 1) + fh.maximum(x, 0),
    "products": lambda x: x @ x.mT + x @ x[0] + fh.einsum("ij,jk", x, x),
    "reductions": lambda x: fh.sum(x) + fh.mean(x, axis=0) + fh.max(x, axis=1) + fh.std(x) + fh.var(x) + fh.argmin(x),
    "running": lambda x: fh.cumulative_sum(x, axis=0) + fh.sort(x),
    "indexing": lambda x: x[1] + x[:, 2] + x[LABELS] + x[LABELS, LABELS] + x[0, 0] + fh.sum(x[x > 0]),
    "shapes": lambda x: fh.concat([fh.reshape(x.T, (2, 8)), fh.stack([fh.flip(x)[0]] * 4).reshape(2, 8)])[None],
    "nn": lambda x: fh.nn.relu(x) + fh.nn.sigmoid(x) + fh.nn.softmax(x) + fh.nn.log_softmax(x),
    "loss": lambda x: fh.nn.sparse_softmax_cross_entropy(x, LABELS),
    "linalg": lambda x: fh.linalg.solve(x, x[0]) + fh.linalg.qr(x)[0] + fh.linalg.inv(x) + fh.linalg.svdvals(x),
    "gradient": fh.grad(
        lambda x: fh.mean(fh.nn.sparse_softmax_cross_entropy(fh.nn.relu(x[LABELS] @ x + x[0]), LABELS))
    ),
    "writes": written,
    "variables": updated,
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", COMMON)
def test_common_ops_do_not_fall_back(name, dtype, fallbacks):
    x = array(4, 4, dtype=dtype)
    produced = COMMON[name](fh.asarray(x)).numpy()
    assert fallbacks() == []
    with fh.device("/job:client/device:CPU:0"):
        np.testing.assert_allclose(produced, COMMON[name](fh.asarray(x)).numpy(), rtol=1e-4, atol=1e-4, strict=True)


def test_updates_and_lookups_keep_numpys_integer_rules():
    v = fh.Variable(np.array([-(2**63), 4]))
    v //= -1
    v.scatter_add(np.uint8([1, 1]), 1)
    assert v.tolist() == [-(2**63), -2]
    check("isin", ((np.uint64([2**60 + 1]), np.int64([2**60])), {}))
    check("where", ((np.array([True, False]), np.int64([2**40 + 1, 0]), np.array(0.1, np.float32)), {}))


def test_a_fallback_is_logged(fallbacks):
    assert (fh.arange(3) // 0).tolist() == [0, 0, 0]
    [message] = fallbacks()
    assert "floor_divide falls back to NumPy from TORCH:0" in message
