"""Ufuncs' options and methods, and writes in place, as `np.f(tensor)` on a task and on a pool."""

import operator
import re

import numpy as np
import pytest

import farhand as fh
from farhand.client.arrays import tree

from support import TASK_0

_random = np.random.default_rng(0)
ARRAYS = {
    "m": _random.normal(size=(23, 5)),
    "n": _random.normal(size=(23, 5)),
    "v": _random.normal(size=23),
    "w": _random.normal(size=5),
    "i": _random.integers(0, 5, 23),
    "j": _random.integers(-3, 9, (23, 5)),
    "k": _random.random((23, 5)) < 0.7,
    "s": _random.normal(size=(23, 5)).astype(np.float32),
    "c": _random.normal(size=(6, 3, 3)),
}

# Each is compared with NumPy by its value, and by what it leaves in the arrays.
OPTIONS = """
np.add(m, w, out=n); np.add(m, 1, s); np.add(w, 1, out=m); np.add(m[1:], m[:-1], out=m[:-1]); np.negative(m.T, out=n.T)
np.divide(m, j, out=n, where=j != 0); np.sqrt(m, where=m > 0, out=m); np.add(m, n, out=s, where=[1, 0, 0, 1, 1])
np.add(1, 2, out=j, where=k); np.power(j, j, out=j, where=j >= 0); np.logical_not(k, out=k, where=k[::-1])
np.add(m, n, dtype='float32'); np.multiply(j, 2, dtype=float); np.add(m, n, dtype=int, casting='unsafe')
np.add(m, n, out=j, casting='unsafe'); np.less(m, n, dtype=bool); np.add(j, j, signature='dd->d'); np.exp(i, order='C')
np.add(j.astype('int8'), 300, dtype='int16'); np.ldexp(s, j, dtype=float); np.add(m[0, 0], 1, out=...)
np.divmod(m, 0.3, out=(n, s)); np.modf(m, out=(None, n)); np.frexp(m, m, j); np.modf(m, out=(m, n), where=k)
np.divmod(j, 4, out=(j, None)); np.matmul(c, c, out=c); np.matmul(j, w, dtype=complex); np.vecdot(m, n, axis=0)
np.vecdot(m, n, axis=0, keepdims=True); np.matmul(m, n, axes=[(1, 0), (0, 1), (1, 0)]); np.matvec(m, w, out=v)
np.matvec(c, c[0], axes=[(0, 1), 1, 0]); np.vecmat(v, m); xp.add(m, n, out=m, where=k); xp.exp(j, dtype='float32')
np.sum(m, where=k); np.sum(j, 0, float, w, initial=2); np.sum(s, 1, out=v); np.prod(m, 0, where=k[0], initial=3)
np.min(m, 1, where=k, initial=0); np.max(j, initial=20); np.max(m, 0, w); np.max(m[:0], 0, initial=m[0, 0])
np.any(j, 0, where=k); np.all(k, 1, k[:, 0], where=j > 0); np.argmax(m, 1, i); np.sum(np.where(k, m, np.nan), where=k)
np.mean(m, 0, where=k); np.mean(j, dtype=int); np.mean(s, 1, float, v); np.mean(j, (0, 1), keepdims=True, where=k[0])
np.var(m, 0, where=k, ddof=1); np.std(j, 0, out=w, where=k); np.std(m, 1, mean=m.mean(1, keepdims=True))
np.var(s, dtype=float); np.var(m + 1j * n, 0, where=k); np.var(m, correction=2); np.var(j, dtype=int)
m.sum(0, where=k, initial=1); m.mean(0, None, w, where=k); m.std(ddof=1, where=k); j.max(1, where=k, initial=0)
k.all(where=j > 0); m.cumsum(0, out=n); m.clip(0, 1, m); m.round(1, n); m.take(j, mode='wrap'); m.argmin(1, i)
xp.sum(m, where=k); xp.std(m, ddof=1, where=k); xp.max(m, axis=0, initial=1); xp.round(m, 2)
np.cumsum(j, 0, float, m); np.cumprod(v, out=v); np.clip(m, w, None, out=n, where=k); np.clip(j, min=0, dtype=float)
np.round(m, 2, out=m); np.take(m, j[:, 0] * 9, 0, mode='clip'); np.take(v, j, out=n); np.where(k); np.fix(m, n)
m.sum(0, None, None, True); j.prod(1, None, None, True, 2, k); m.mean(0, None, None, True); m.std(0, None, None, 1)
m.var(1, None, None, 1, True); m.min(0, None, True); m.max(0, None, False, 0, k); k.any(1)
xp.sum(m, 0, 'float32'); xp.var(m, 1)
xp.clip(m, 0, 1, m); xp.clip(m, a_min=0, a_max=w); xp.clip(m, max=0, out=n, where=k); xp.take(v, j * 9, mode='wrap')
xp.argmax(m, 1, out=i); xp.round(m, 1, out=n); np.cumulative_sum(k, axis=0, out=m); xp.cumulative_prod(v, out=v)
np.isposinf(m / 0, k); np.nan_to_num(np.divide(m, 0, out=m), copy=False, posinf=9, neginf=-9)
"""
METHODS = """
np.add.reduce(m, None, out=v[0, ...]); np.fmin.reduce(m, where=k, initial=0); np.hypot.reduce(m, (0, 1))
np.bitwise_and.reduce(j, where=k); np.subtract.reduce(v); np.subtract.reduce(m, initial=v[0], where=k)
np.lcm.reduce(i + 1); np.equal.reduce(k); np.floor_divide.reduce(m + 9, 1, keepdims=True); xp.copysign.reduce(m)
np.maximum.accumulate(m); np.subtract.accumulate(j, 1, out=m); np.logical_xor.accumulate(j); xp.minimum.accumulate(v)
np.add.reduceat(m, i * 5); np.add.reduceat(k, np.sort(i), 1); np.subtract.reduceat(v, i * 5); xp.fmax.reduceat(v, [3])
np.multiply.outer(v, w, out=m); np.divmod.outer(i, [2, 3]); xp.greater.outer(w, m)
np.add.at(w, i, v); np.add.at(w, j % 5, 1); np.add.at(m, i, w); np.add.at(m.T, (i, i), v); np.add.at(j, (i, i), v * 3)
np.minimum.at(w, j % 5, m); np.subtract.at(m[::-2], i, 1); np.divide.at(w, i, v + 9); np.bitwise_or.at(j[0], i, j[:, 1])
np.add.at(m, np.s_[1:], m[:-1]); np.add.at(v, i, v); np.sqrt.at(m, m > 0); xp.add.at(m.reshape(-1), j, m)
np.multiply.at(m, np.s_[:, i], 1.1); np.add.at(m, (0, 1), 2); np.logical_or.at(j, i, 0); np.add.at(k[0], i, k[:, 1])
"""
FUNCTIONS = """
np.angle(m + 1j * n); np.sinc(m); np.i0(m); np.isclose(m, s); np.iscomplex(m); np.real_if_close(m + 0j); np.cbrt(m)
np.select([m > 1, k], [j, w], 7); np.choose(j, [m, n, 0], mode='clip'); (j % 2).choose([m, w]); np.choose(i, m.T)
np.piecewise(m, [m < 0, m > 1], [lambda x, by: x * by, 5], 3); np.packbits(k, 0); np.unpackbits(np.packbits(k))
np.copyto(m, n, where=k); np.copyto(m[::-1], m); np.copyto(m.T[1], v, where=i > 1); np.copyto(j, m, 'unsafe')
np.put(m, j, v); np.put(m.T, j * 30, m, 'wrap'); m[1:].put([0, 0, 7], [1, 2]); np.put(v, i, v[::-1])
np.putmask(m, k, w); np.putmask(m.T, k, m); np.putmask(k, k[::-1], False); np.place(m, k, v); np.place(m.T, k, m)
np.put_along_axis(m, j, n, 0); np.put_along_axis(m, np.argsort(m), m, 1); np.put_along_axis(m.T, j.T[:, :2], 0, 1)
np.fill_diagonal(m, 0); np.fill_diagonal(m[::-1], w, True); np.fill_diagonal(m.T, m); np.fill_diagonal(c[:3], w)
m.flat[7]; m.T.flat[::-6]; m.flat[j]; m.flat[k.ravel()]; m.flat.copy(); setitem(m.flat[:5], ..., 0); m.flat != v[0]
setitem(m.flat, np.s_[::6], w); setitem(m.T.flat, -1, 2); setitem(j.flat, i, [1.5, 2]); setattr(m, 'flat', w)
setitem(m.flat, k.ravel(), v); setitem(m[::-1].flat, np.s_[99:2:-7], m); setitem(m.flat, np.s_[5:5], 1)
"""
ON_VARIABLES = """
np.add(m, 1, out=m); np.sqrt(m, out=m, where=m > 0); np.add.at(w, i, v); np.add.at(w, j % 5, m); np.maximum.at(m, i, w)
np.copyto(m, 0, where=k); np.put(m, j, v); np.putmask(m, k, w); np.place(m, k, w); np.put_along_axis(m, j, n, 0)
np.fill_diagonal(m, w); np.sum(m, 0, out=w, where=k); np.add.at(m, 0, 1); np.choose(i, m.T); np.divmod(m, n)
setitem(m.flat, np.s_[::6], w); m.flat[j]
"""


def cases(*texts):
    return [case.strip() for text in texts for line in text.splitlines() for case in line.split(";") if case.strip()]


def outcome(expression, xp, make):
    """The expression's results, and then the arrays that it names."""
    arrays = {name: make(x) for name, x in ARRAYS.items() if re.search(rf"(?<![\w'.]){name}(?![\w=])", expression)}
    with np.errstate(all="ignore"):
        results = eval(expression, {"np": np, "xp": xp, "setitem": operator.setitem, **arrays})
    return [x for x in tree.leaves(results) if x is not None] + list(arrays.values())


def check(expression, make, device):
    results = outcome(expression, fh, make)
    assert {x.device for x in results} == {device}
    for found, wanted in zip(fh.fetch(results), outcome(expression, np, np.copy), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-5 if found.dtype == np.float32 else 1e-11, strict=True)


@pytest.fixture(scope="module")
def pool(shared_ctx):
    return shared_ctx.pool(blocks=4, split_bytes=0, gather_bytes=0)


@pytest.mark.parametrize("expression", cases(OPTIONS, METHODS, FUNCTIONS))
def test_an_expression_does_what_numpys_does_and_neither_fetches_nor_gathers(expression, device, pool, monkeypatch):
    monkeypatch.setattr(fh.Tensor, "__array__", lambda *_, **__: pytest.fail("it fetched"))
    check(expression, lambda x: fh.asarray(x, device=device), device)
    for axis in (0, -1):
        check(expression, lambda x, axis=axis: fh.resplit(fh.asarray(x, device=pool), axis), pool)
    assert pool.stats().gathers == {}


@pytest.mark.parametrize("expression", cases(ON_VARIABLES))
def test_variables_serve_as_arguments_and_as_targets(expression, device, pool):
    for place in (device, pool):
        check(expression, lambda x, place=place: fh.Variable(x, device=place), place)


@pytest.mark.parametrize(
    "expression",
    cases("""
    np.add(m, n, out=j); np.add(m, n, out=w); np.add(m, n, dtype=int); np.add(m, n, where=j); np.add(m, n, axis=0)
    np.add(s, m, casting='no'); np.add(w, w, out=w, where=k); xp.modf(m, out=n); xp.add(m, n, out=[0])
    np.subtract.reduce(m, None); np.maximum.reduce(m[:0]); xp.negative.reduce(m); np.sum(m, 0, out=v)
    np.min(m, where=k); np.sum(w, where=k); xp.put([1], 0, 1)
    np.add.accumulate(m, None); np.add.reduceat(m, j); np.add.reduceat(m, v); np.gcd.reduce(m); xp.matvec.reduce(m)
    np.add.at(w, i, w); xp.add.at(w, i); xp.negative.at(w, i, 1); np.add.at(w, v, 1); xp.exp.outer(v, w)
    np.var(m, ddof=1, correction=1); np.take(m, i, mode='far'); np.round(k, 1); np.piecewise(m, [k], [1, 2, 3])
    m.flat[0, 0]; m.flat[115]; setitem(m.flat, 115, 0); setitem(m.flat, k[0], 0)
    """),
)
@pytest.mark.filterwarnings("ignore:'where' used without")
def test_a_mistake_raises_at_once_as_in_numpy(expression, device):
    with pytest.raises(Exception) as numpys:
        outcome(expression, np, np.copy)
    kind = next(kind for kind in (IndexError, TypeError, ValueError, RuntimeError) if isinstance(numpys.value, kind))
    with pytest.raises(kind):
        outcome(expression, fh, lambda x: fh.asarray(x, device=device))


def test_what_where_leaves_out_is_zero_without_an_out(device):
    assert fh.exp(fh.zeros(2, device=device), where=[True, False]).tolist() == [1, 0]


def test_a_numpy_array_as_the_target_gets_the_values(device):
    x, target = fh.arange(1.0, 4, device=device), np.zeros(3)
    assert np.add(x, 1, out=target, where=x > 1) is target
    np.add.at(target, fh.zeros(3, dtype=int, device=device), x)
    np.copyto(target, x, where=x == 2)
    np.put(target, [2], x)
    assert target.tolist() == [6, 2, 1]


def test_a_read_only_target_is_refused(device):
    x = fh.broadcast_to(fh.zeros(3, device=device), (3, 3))
    for write in (lambda: np.add.at(x, [0], 1), lambda: np.fill_diagonal(x, 1), lambda: np.exp(x, out=x)):
        with pytest.raises(ValueError, match="read-only"):
            write()


def test_answers_are_right_where_numpys_are_not(device, pool):
    for place in (device, pool):
        x, indices = fh.asarray([2.0, 3, 2, 0.5] + [1] * 40, device=place), [[0, 1], [2, 3]]
        assert (np.power.reduce(x).item(), np.power.reduceat(x, [0, 3]).tolist()) == (8, [64, 0.5])
        y, variable = fh.zeros(4, device=place), fh.Variable(np.zeros(4), device=place)
        np.add.at(y, indices, np.array([1.0, 2]))
        variable.scatter_add(indices, np.array([1.0, 2]))
        assert y.tolist() == variable.tolist() == [1, 2, 1, 2]


def test_a_method_with_no_gradient_says_so(device):
    with pytest.raises(fh.errors.UnimplementedError, match=r"maximum\.reduceat has no gradient"):
        fh.grad(lambda x: np.maximum.reduceat(x, [0]).sum())(fh.ones(3, device=device))


def test_large_results_have_the_same_bits_on_one_task_and_on_three(shared_ctx):
    def program(pool):
        random = fh.random.default_rng(0, pool)
        x, bins = random.normal(size=100_003), random.integers(50, size=100_003)
        small, large, zeros = fh.zeros(50, device=pool), fh.zeros(90_000, device=pool), fh.copysign(0.0, x)
        np.add.at(small, bins, x)
        np.add.at(large, bins * 1777, x)
        np.add.at(middling := fh.zeros(5000, device=pool), bins * 100, x)
        starts = fh.sort(bins[:99] * 2000)
        folds = [f(x) for ufunc in (np.logaddexp, np.subtract) for f in (ufunc.reduce, ufunc.accumulate)]
        others = np.add.reduceat(x, starts), np.fmax(zeros, -zeros), np.fmin(zeros, 0), np.sinc(x), np.i0(x), np.cbrt(x)
        found = fh.fetch([small, large, middling, *folds, *others])
        assert pool.stats().gathers == {}
        np.testing.assert_allclose(found[0], np.bincount(*fh.fetch([bins, x])))
        np.testing.assert_allclose(found[2][::100], found[0])
        return [each.tobytes() for each in found]

    options = {"split_bytes": 10_000, "gather_bytes": 0}
    assert program(shared_ctx.pool(**options)) == program(shared_ctx.pool(TASK_0, **options))


VIEWS = """
m.view('i8'); m.T.view('u8'); m.view('u1'); v.view('i2'); s[:, 1:].view('i8'); m[:, :4].view(complex)
k.view('u1'); (v + 1j).view(float); m[0, 0].view('i8'); m[:0].view('i4'); m[:, :0].view(complex); m.view()
(j + 3).astype('u1')[:, :4].view('u4').view('u2'); c[::-2].view(dtype='u4')[1:, :, ::2]
v[:1].view('u1'); v[1:].view(complex)
"""


@pytest.mark.parametrize("expression", cases(VIEWS))
def test_a_view_as_another_dtype_has_the_same_bytes(pool, expression):
    for device in (fh.Device(TASK_0), pool):
        found = outcome(expression, fh, lambda x, device=device: fh.asarray(x, device=device))[0]
        np.testing.assert_array_equal(found.numpy(), outcome(expression, np, np.copy)[0], strict=True)


@pytest.mark.parametrize("dtype", ["i8", "u2", "c16"])
def test_such_a_view_follows_its_parent_and_takes_no_writes(pool, dtype):
    for device in (TASK_0, pool):
        x = fh.asarray(wanted := ARRAYS["m"][:, :4].copy(), device=device)
        seen = x[1:].view(dtype)[::2]
        x.view()[3] = wanted[3] = 7
        np.testing.assert_array_equal(seen.numpy(), wanted[1:].view(dtype)[::2], strict=True)
        with pytest.raises(ValueError, match=r"read-only.*another dtype"):
            seen[0] = 0


def test_a_view_that_cannot_be_is_refused(pool):
    x = fh.ones((2, 3), device=pool)
    for given, dtype, message in [(x, complex, "24 bytes"), (x[0, 0], "u1", "no axes"), (x, ">f8", "byte order")]:
        with pytest.raises(ValueError, match=message):
            given.view(dtype)
    with pytest.raises(TypeError):
        x.view("S8")
