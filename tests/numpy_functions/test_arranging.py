"""NumPy's functions that arrange and multiply, called on split tensors as `np.f`."""

import itertools

import numpy as np
import pytest
from pools.thread_team import Crew, Split, perform
from test_scipy import cases

import farhand as fh
from farhand.client.arrays import tree
from farhand.client.dispatch import reading
from farhand.ops.extended import arranging_signals as kernels
from farhand.ops.layouts import Options
from farhand.worker.pool.extended import arranging_signals as algorithms

_random = np.random.default_rng(0)
ARRAYS = {
    "m": _random.normal(size=(230, 6)),
    "v": _random.normal(size=230),
    "t": np.cumsum(_random.uniform(0.5, 1.5, 230)) / 100,
    "w": _random.normal(size=6),
    "i": _random.integers(-230, 230, 40),
    "c": _random.normal(size=(7, 3, 3)),
}
WITHOUT_WAITING = """
np.concatenate([m, m], 1, dtype='complex128'); np.concatenate(c, 1); np.stack([v, t], 1, dtype='float32')
np.block([[m, v[:, None]], [w, 1]]); np.dstack([m, m]); np.append(m, v); np.rollaxis(c, 2); np.rot90(m)
np.reshape(m, (6, -1), order='F'); np.ravel(m, 'F'); np.copy(m); np.atleast_3d(m); np.array_split(m, 4)
np.hsplit(m, [1])
np.pad(m, (3, 2), 'mean'); np.pad(m, 9, 'median', stat_length=5); np.pad(v, 300, 'reflect'); np.roll(m, (50, 2), (0, 1))
np.gradient(m); np.gradient(m, t, axis=0, edge_order=2); np.trapezoid(m, t, axis=0); np.unwrap(v * 3)
np.insert(m, 7, w, 0); np.insert(m, i, 0, 0); np.insert(v, i, v[:40]); np.delete(m, np.s_[::3], 0); np.delete(v, [4, 9])
np.resize(m, (500, 7)); np.diag(v, 2); np.diagonal(m); np.trace(c, 0, 1, 2); np.triu_indices_from(m, -100)
np.take(m, i * 9, 0, mode='wrap'); np.take(v, i, mode='clip'); np.take_along_axis(m, i, None); np.ix_(i, [1, 2])
np.meshgrid(v, w, sparse=True); np.meshgrid(v, [1, 2]); np.linspace(v, t, 4, retstep=True, axis=1)
np.linspace(t * 9, -4, 5, dtype=int); np.logspace(v, 1, 3); np.geomspace(t, 9, 4); np.vander(t, 4)
np.zeros_like(m, shape=(3, 2)); np.ones_like(m, int); np.full_like(m, w); np.unpackbits(np.packbits(m > 0, 0), 0, 230)
np.convolve(v, w); np.convolve(v, t, 'same'); np.correlate(w, v, 'same'); np.correlate(v, t)
np.convolve(v, [1, 1], 'valid')
np.polyval(w, m); np.polyval([1, 2], v); np.poly1d([1, 0, 2])(v); np.polyadd(v, w); np.polyder(v); np.polyint(v, 2, 1)
np.polyfit(t, m, 2); np.polyfit(t, v, 2, w=t, cov=True); np.poly(w)
np.polynomial.polynomial.polyval2d(v, t, c[0]); np.polynomial.polynomial.polygrid2d(v, w, c)
np.dot(v, m); np.inner(m, m); np.vdot(m * 1j, m); np.outer(v, w); np.kron(m, c[0]); np.kron(w, v)
np.cross(m[:, :3], w[3:])
np.einsum(m, [0, 1], v, [0], [1]); np.einsum(c, [..., 27, 1]); np.einsum('i,i', i, i, dtype=float)
np.einsum('ij,j,i', m, w, v, optimize=['einsum_path', (0, 2), (0, 1)]); np.einsum('ij,j', m, w, optimize=('greedy', 99))
np.linalg.norm(m, 2); np.linalg.norm(m, 1, 0); np.linalg.cond(m); np.linalg.cond(c, 1)
np.linalg.multi_dot([v, m, m.T, t])
abs(np.linalg.qr(m, 'r')); np.linalg.svd(m, False, False); np.linalg.svd(c, compute_uv=False, hermitian=True)
np.linalg.eigvalsh(c, 'U'); abs(np.linalg.eigh(c * (1 + 1j), 'U')[1]); np.linalg.pinv(m, 0.9)
np.linalg.pinv(c, hermitian=True)
np.linalg.matrix_rank(m, 15); np.linalg.matrix_rank(c, 1, True)
np.fft.fft2(m); np.fft.irfft2(m, (8, 5), (1, 0), 'ortho'); np.fft.rfft(m, 100, 0, 'forward')
np.fft.ifftn(c, (2,), (0,))
"""
DATA_DECIDE_THE_SHAPE = """
np.compress(v > 0, m, 0); np.extract(m > 0, m); np.delete(m, i, 0); np.delete(v, v > 0)
np.polymul(v, w); np.polydiv(w, w[3:]); np.polyfit(t, m, 2, None, True)[:4]
"""
LIKE = """
np.array([1, 2], like=x); np.asarray([1.5], 'float32', like=x); np.arange(2, 5, like=x); np.zeros(2, int, like=x)
np.ones((2, 1), like=x); np.full((2, 2), [1, 2], like=x); np.eye(2, 3, 1, like=x); np.identity(2, like=x)
np.tri(3, like=x); np.fromfunction(np.add, (2, 3), like=x); np.empty(0, like=x); np.arange(3, dtype=float, like=x)
"""
VIEWS_AND_COPIES = """
np.transpose(x); np.swapaxes(x, 0, 1); np.rollaxis(x, 1); np.ravel(x); np.atleast_3d(x); np.rot90(x, 3); np.fliplr(x)
np.split(x, 2)[1]; np.hsplit(x, [1])[0]; np.copy(x); np.delete(x, []); np.resize(x, (2, 3))
np.block(x); np.concatenate(x); np.hstack([x]); np.insert(x, [], 1); np.compress([1, 1], x, 0); np.roll(x, 0, 0)
"""


@pytest.fixture(scope="module")
def pools(shared_ctx):
    return [shared_ctx.pool(tasks, blocks=5, split_bytes=0, gather_bytes=0) for tasks in ("/job:worker", "/job:ps")]


def evaluated(expression, arrays):
    return tree.leaves(eval(expression, {"np": np, **arrays}))


@pytest.mark.parametrize("expression", cases(WITHOUT_WAITING) + cases(DATA_DECIDE_THE_SHAPE))
def test_it_gives_numpys_answer_without_gathering_and_the_same_bits_on_1_task_and_3(pools, expression, monkeypatch):
    fetched = []
    for pool in pools:
        tensors = {name: fh.asarray(x, device=pool) for name, x in ARRAYS.items()}
        with monkeypatch.context() as patch:
            if expression in cases(WITHOUT_WAITING):
                patch.setattr(reading, "_ask", lambda *_, **__: pytest.fail("it waits for the pool"))
            results = evaluated(expression, tensors)
        assert {x.device for x in results} == {pool}
        fetched.append(fh.fetch(results))
        assert pool.stats().gathers == {}
    for on_three, on_one, wanted in zip(*fetched, evaluated(expression, ARRAYS), strict=True):
        np.testing.assert_allclose(on_three, wanted, rtol=1e-9, atol=1e-10, strict=True)
        assert on_three.tobytes() == on_one.tobytes()


@pytest.mark.parametrize("expression", cases(LIKE))
def test_a_maker_follows_like(pools, expression):
    [made] = evaluated(expression, {"x": fh.ones(1, device=pools[1])})
    assert made.device == pools[1]
    np.testing.assert_array_equal(made.numpy(), evaluated(expression, {"x": np.ones(1)})[0], strict=True)


def test_the_device_of_a_maker_outranks_the_scope(pools):
    with fh.device(pools[0]):
        where = {"device": pools[1]}
        made = [fh.tri(3, **where), fh.hanning(4, **where), fh.geomspace(1, 2, **where), *fh.triu_indices(3, **where)]
    assert {x.device for x in made} == {pools[1]}


@pytest.mark.parametrize("expression", cases(VIEWS_AND_COPIES))
def test_a_write_reaches_the_argument_only_where_it_does_in_numpy(device, expression):
    array = np.arange(6.0).reshape(2, 3)
    for x in (tensor := fh.asarray(array, device=device), array):
        evaluated(expression, {"x": x})[0][0] = -1
    assert tensor.tolist() == array.tolist()


def test_variables_and_out_work_and_shapes_are_pythons(device):
    variable, out = fh.Variable([1.0, 2.0], device=device), fh.zeros(4, device=device)
    assert np.concatenate([variable, np.convolve(variable, 3)], out=out) is out
    assert out.tolist() == [1, 2, 3, 6]
    assert (np.shape(variable), fh.ndim([variable, variable]), np.size(out, 0), fh.size([[1, 2]])) == ((2,), 2, 4, 2)


def test_more_arrays_are_joined_than_one_op_takes(device):
    x = fh.ones(1, device=device)
    assert (np.stack([x] * 1500, 1).shape, np.concatenate([x] * 1500).sum().item()) == ((1, 1500), 1500)


def test_an_order_that_depends_on_memory_is_refused(device):
    with pytest.raises(ValueError, match="use 'C' or 'F'"):
        np.ravel(fh.ones((2, 3), device=device).T, "K")


@pytest.mark.parametrize("index", [4, -5])
def test_an_index_tensor_that_is_out_of_bounds_fails_where_the_result_is_read(device, index):
    x, places = fh.ones(3, device=device), fh.asarray([0, index], device=device)
    for result in (np.insert(x, places, 0), np.delete(x, places)):
        with pytest.raises(IndexError):
            result.numpy()


def test_the_first_result_of_a_users_function_decides_the_dtype_of_every_block(pools):
    def halved(x, by=2):
        return 0 if np.any(x % 2 == 1) else np.sum(x) / by

    x = np.arange(20).reshape(10, 2) * [2, 1]
    tensor = fh.asarray(x, device=pools[0])
    np.testing.assert_array_equal(
        np.apply_along_axis(halved, 0, tensor.T // 2, 4).numpy(),
        np.apply_along_axis(halved, 0, x.T // 2, 4),
        strict=True,
    )
    for options in ({}, {"otypes": "f"}, {"excluded": {"by"}}):
        found, wanted = fh.vectorize(halved, **options)(tensor, by=4), np.vectorize(halved, **options)(x, by=4)
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)
    assert fh.vectorize(abs)(tensor.astype("float32")).dtype == np.float32


def test_any_run_of_lags_is_right_with_the_kernel_in_slices(monkeypatch):
    monkeypatch.setattr(algorithms, "KERNEL_SLICE", 3)
    monkeypatch.setattr(kernels, "_EDGE_LAGS", 2)
    signal = np.arange(1.0, 12)
    with Crew() as crew:
        for kernel, first, count in itertools.product(
            [np.array([2.0, -1]), np.arange(14.0), np.array([1, 2, 3, 4, np.inf])], [-16, -4, 0, 3], [1, 7, 30]
        ):
            wanted = [
                sum(signal[lag + at] * weight for at, weight in enumerate(kernel) if 0 <= lag + at < len(signal))
                for lag in range(first, first + count)
            ]
            operands, attrs = [Split(signal, 0), Split(kernel, 0)], {"first": first, "count": count}
            _, [found] = perform(crew, 3, Options(4, 0, 0), "sliding_dot", operands, attrs)
            assert found.array.tolist() == kernels.sliding_dot.compute(np, signal, kernel, **attrs).tolist() == wanted
