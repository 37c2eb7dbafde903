"""Kernels that take a quicker way than the plain NumPy call give its bits, on arrays that are large enough for that."""

import numpy as np
import pytest

import farhand as fh

DTYPES = ["bool", "int8", "uint16", "int32", "uint32", "int64", "uint64", "float16", "float32", "float64", "complex64"]


def contents(dtype, size):
    """Any bits at all, many ties, and elements that differ only in their last bits beside some far ones."""
    random = np.random.default_rng(size)
    if dtype.kind == "b":
        yield random.random(size) < 0.5
        return
    noise = random.integers(256, size=size * dtype.itemsize, dtype=np.uint8).view(dtype)
    yield noise
    yield random.integers(-3, 4, size).astype(dtype)
    bits = np.dtype(f"u{dtype.itemsize}")
    close = (np.full(size, 3, dtype).view(bits) + random.integers(99, size=size, dtype=bits)).view(dtype)
    yield np.where(random.random(size) < 0.1, noise, close)
    if dtype.kind == "f":
        nans = (np.array([np.nan, -np.nan] * 2, dtype).view(bits) + np.arange(4, dtype=bits)).view(dtype)
        yield random.choice(np.concatenate([nans, np.array([0.0, -0.0, np.inf, -np.inf, 1, -1], dtype)]), size)


@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)), ids=str)
@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [
        ((5000,), 0, "C"),
        ((20, 300), -1, "C"),
        ((20, 300), 0, "C"),
        ((300, 20), 0, "F"),
        ((3, 40, 30), 1, "F"),
        ((600, 70), 0, "C"),
        ((9, 40, 110), 1, "F"),
    ],
)
def test_stable_sorts_keep_equal_elements_in_order(dtype, shape, axis, order):
    for flat in contents(dtype, np.prod(shape)):
        data = flat.reshape(shape, order=order)
        x, up = fh.asarray(data), np.argsort(data, axis, stable=True)
        down = shape[axis] - 1 - np.flip(np.argsort(np.flip(data, axis), axis, stable=True), axis)
        for descending, wanted in ((False, up), (True, down)):
            np.testing.assert_array_equal(fh.argsort(x, axis=axis, descending=descending).numpy(), wanted, strict=True)
            found = fh.sort(x, axis=axis, descending=descending).numpy()
            assert found.tobytes() == np.take_along_axis(data, wanted, axis).tobytes()
        assert fh.sort(x, axis=axis).numpy().strides == np.sort(data, axis).strides
        assert fh.argsort(x, axis=axis).numpy().strides == up.strides


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["int64", "float32", "float64"])), ids=str)
def test_they_do_on_a_pool(ctx, dtype):
    for data in contents(dtype, 20_000):
        x = fh.asarray(data, device=ctx.pool(split_bytes=0))
        x = fh.concat([x[:777], x[777:]])
        np.testing.assert_array_equal(fh.argsort(x).numpy(), np.argsort(data, stable=True))
        assert fh.sort(x).numpy().tobytes() == np.sort(data, stable=True).tobytes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", list(map(np.dtype, DTYPES)), ids=str)
@pytest.mark.parametrize("power", [2, 2.0, 0.5, -1.0, 3], ids=repr)
def test_powers_with_shortcuts(dtype, power):
    for data in contents(dtype, 3000):
        x, wanted = fh.asarray(data), np.pow(data, power)
        results = [x**power]
        if wanted.dtype == dtype:
            x **= power
            results.append(x)
        assert all((found.dtype, found.tobytes()) == (wanted.dtype, wanted.tobytes()) for found in fh.fetch(results))


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("rows", [np.array([3, -1, 0, 3], np.int8), np.array([[1, 2, 0], [0, 1, -4]]).T], ids=str)
def test_rows_by_index(order, rows):
    data = np.arange(24.0).reshape(4, 3, 2).copy(order)
    found, wanted = fh.asarray(data)[rows].numpy(), data[rows]
    assert (found.tolist(), found.strides) == (wanted.tolist(), wanted.strides)
    with pytest.raises(IndexError, match="out of bounds"):
        fh.asarray(data)[rows + 4].numpy()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", list(map(np.dtype, ["float16", "float32", "float64"])), ids=str)
def test_sigmoid_and_unique_values(dtype):
    for data in contents(dtype, 3000):
        small = np.exp(-abs(data))
        np.testing.assert_array_equal(fh.nn.sigmoid(data).numpy(), np.where(data < 0, small, 1) / (1 + small))
        np.testing.assert_array_equal(fh.unique_values(data).numpy(), np.unique(data, equal_nan=False))


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex128"])
def test_unique_inverse_numbers_nans_in_order(dtype):
    data = np.random.default_rng(0).choice(np.array([1, 2, np.nan], dtype), 3000)
    values, inverse = fh.fetch(fh.unique_inverse(data))
    np.testing.assert_array_equal(values[inverse], data)
    assert inverse[np.isnan(data)].tolist() == list(range(2, len(values)))
