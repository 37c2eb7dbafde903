"""Calls on arrays that are long enough for blocks of several rows, and the ops that no table issues."""

import numpy as np
from pools import missing_cases, statistics_cases
from pools.recorded_ops import Case, recording

import farhand as fh
from farhand.ops import in_place
from farhand.ops.indexing import ARRAY

DTYPES = ["bool", "uint8", "int64", "float16", "float32", "float64", "float64", "complex128"]
REDUCTIONS = ["sum", "prod", "mean", "std", "var", "min", "max", "any", "all", "count_nonzero", "argmin", "argmax"]
SUBSCRIPTS = ["ij,jk->ik", "ij,ik->jk", "ii->i", "ii", "ij->j", "bij,bjk->bik", "i,j->ij", "ij,ij->", "ij,j,jk->ki"]


class Maker:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def one_of(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self, *ndims):
        ndim = self.one_of(*ndims or (1, 2, 3))
        lengths = [(1, 2, 37, 97, 120, 256), (1, 3, 8, 13, 70), (1, 2, 5, 9)][ndim - 1]
        return tuple(self.one_of(*lengths) for _ in range(ndim))

    def array(self, shape, dtype=None, *, ties=False):
        """In some order in memory."""
        dtype, rng = np.dtype(dtype or self.one_of(*DTYPES)), self.rng
        values = rng.uniform(0.5, 1.5, shape) if dtype.kind in "fc" else rng.integers(0, 4, shape)
        if ties and dtype.kind in "fc":
            values = rng.choice([-0.0, 0.0, 1, 2, -np.inf, *[np.nan] * self.one_of(0, 1)], shape)
        values = values + 1j * np.cos(9 * values) if dtype.kind == "c" and not ties else values
        return fh.asarray(np.asarray(values, dtype, order=self.one_of("C", "F")))

    def axis(self, x):
        return int(self.rng.integers(-x.ndim, x.ndim))

    def key(self, shape):
        picked, rng = self.one_of((9,), (1, 11), (4, 3), (0,)), self.rng
        choices = [
            [
                slice(None),
                slice(1, -1),
                slice(None, None, self.one_of(-1, -3, 2)),
                int(rng.integers(-n, n)),
                rng.integers(-n, n + (rng.random() < 0.1), picked),
                rng.integers(-n, n, picked[-1:]),
                rng.random(n) < 0.6,
            ]
            for n in shape
        ]
        key = [self.one_of(*each) for each in choices][: self.one_of(1, 2, 3, 3)]
        key.insert(rng.integers(len(key) + 1), self.one_of(None, ..., ...))
        return self.one_of(*[tuple(key)] * 5, rng.random(shape[: self.one_of(1, 2, 3)]) < 0.5)


def _combining(m):
    x, tied = m.array(m.shape()), m.array(m.shape(), ties=True)
    for name in REDUCTIONS:
        y = tied if "m" in name and name not in ("sum", "mean") else x
        if y.dtype != fh.float16 or y is tied or y.size < 30:  # NumPy's own would be far off.
            getattr(fh, name)(y, axis=m.one_of(None, m.axis(y)), keepdims=m.one_of(False, True))
    if x.dtype != fh.float16:
        for scan in (fh.cumulative_sum, fh.cumulative_prod):
            scan(x, axis=m.axis(x), include_initial=m.one_of(False, True))
        for transform in (fh.fft.fft, fh.fft.ifft, fh.fft.irfft, *[fh.fft.rfft] * (x.dtype.kind != "c")):
            transform(x, n=m.one_of(2, 31, 64, max(x.size, 2) % 300), axis=m.axis(x), norm=m.one_of("ortho", "forward"))


def _ordering(m):
    x, line = m.array(m.shape(), ties=m.one_of(False, True)), m.array(m.shape(1), ties=True)
    for order in (fh.sort, fh.argsort):
        order(x, axis=m.axis(x), descending=m.one_of(False, True))
    m.one_of(fh.unique_all, fh.unique_counts, fh.unique_inverse, fh.unique_values)(x)
    fh.nonzero(x), fh.isin(x, line, invert=m.one_of(False, True))
    fh.searchsorted(fh.sort(line), x, side=m.one_of("left", "right"))
    fh.searchsorted(line, x, sorter=fh.argsort(line))


def _rearranging(m):
    x = m.array(m.shape())
    fh.reshape(x, m.one_of((-1,), x.shape[::-1], (x.shape[-1], -1), (-1, 1, x.shape[0])))
    fh.concat([x, m.array(x.shape), x], axis=m.one_of(None, m.axis(x))), fh.stack([x, x], axis=m.axis(x))
    fh.roll(x, 5, axis=m.one_of(None, m.axis(x))), fh.tile(x, (2, 1)), fh.flip(x), fh.tril(x, k=m.one_of(-2, 0, 3))
    fh.repeat(x, m.array(x.shape[:1], "int64"), axis=0), fh.repeat(x, 2, axis=m.axis(x))
    fh.linspace(-1, 7.3, x.size, endpoint=m.one_of(False, True)), fh.arange(0.1, 9, 0.07, dtype=fh.float32)


def _elementwise(m):
    x = m.array(m.shape(), m.one_of("float16", "float32", "float64", "complex64", "complex128"))
    other = m.array(tuple(m.one_of(1, n, n) for n in x.shape), x.dtype)
    fh.exp(x), fh.log(x), fh.tanh(x), fh.sin(x), fh.abs(x), fh.square(x), x * other, x / other, x**other, x**2


def _multiplying(m):
    fh.convolve(*[m.array((m.one_of(1, 6, 300, 700),), "float64") for _ in range(2)], m.one_of("full", "same", "valid"))
    dtype, lengths = (
        m.one_of("int64", "float32", "float64", "complex128"),
        {"b": 3, "i": m.one_of(1, 70), "j": 13, "k": 9},
    )
    subscripts = m.one_of(*SUBSCRIPTS)
    operands = [m.array([lengths[label] for label in term], dtype) for term in subscripts.split("-")[0].split(",")]
    fh.einsum(subscripts, *operands, optimize=m.one_of(False, True))
    x = m.array((m.one_of(9, 70, 500), m.one_of(1, 2, 8)), dtype)
    x.mT @ x, x @ x[0], x[:, 0] @ x, x[:60] @ x[:50].mT, x[:, 0] @ x[:, 0]
    x.mT @ x[:, 0], x.mT @ x[:, :1]
    fh.linalg.qr(x), fh.linalg.svdvals(x), fh.linalg.svd(m.one_of(x, x.mT), full_matrices=False)


def _indexing(m):
    x = m.array(m.shape())
    key = m.key(x.shape)
    try:
        x[key]
        shape = np.empty(x.shape)[key].shape
    except IndexError:
        shape = ()
    values = m.array(tuple(m.one_of(1, n, n, n) for n in shape)[m.one_of(0, 0, 1) :], x.dtype)
    try:
        x[key] = values
        view = m.one_of(x[::-1], x.T, x[1:].reshape(-1))
        view[m.key(view.shape)] = 1
        x[1:] = x[:-1]
    except (IndexError, ValueError):
        pass


def _unlisted(m):
    x, counts, square = (m.array(shape, dtype).numpy() for shape, dtype in _UNLISTED_OPERANDS)
    path = m.one_of((), (("flip", (("axis", 0),)),), (("reshape", (("shape", (10, 8)),)), _BACK))
    for plain, op in in_place.IN_PLACE.items():
        left = counts if "bitwise" in op.name else x
        right = square if plain.name == "matmul" else left[::-1].copy()
        yield Case(op.name, [left, right], {"path": path, "itself": False})
    yield Case("add_in_place", [x], {"path": path, "itself": True})
    yield Case("stop_gradient", [x], {})
    yield Case("corners", [m.array(m.shape()).numpy()], {"edge": 3})
    yield Case("resplit", [x], {"axis": m.one_of(None, 0, 1)})
    yield Case("scatter", [x, counts], {"key": (ARRAY,), "shape": (4,)})
    yield Case("random.permutation", [1, 2], {"n": m.one_of(0, 1, 50)})
    yield Case(
        "random.integers", [1, 2, m.one_of(0, counts), 9], {"size": x.shape, "dtype": counts.dtype, "endpoint": False}
    )


_UNLISTED_OPERANDS = ((20, 4), "float64"), ((20, 4), "int64"), ((4, 4), "float64")
_BACK = "reshape", (("shape", (20, 4)),)


def record(rounds):
    m = Maker(0)
    with recording() as recorded:
        for _ in range(rounds):
            for issue in (_combining, _ordering, _rearranging, _elementwise, _multiplying, *[_indexing] * 6):
                issue(m)
        unlisted = [case for _ in range(rounds) for case in _unlisted(m)]
        unlisted += [case for _ in range(rounds) for case in missing_cases.cases(m)]
        unlisted += [case for _ in range(rounds) for case in statistics_cases.cases(m)]
    cases = {name: list(each.values()) for name, each in recorded.items()}
    for case in unlisted:
        cases.setdefault(case.name, []).append(case)
    return cases
