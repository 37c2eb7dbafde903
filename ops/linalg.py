"""Linear algebra. The last two axes are the matrix, and any before them are a batch.

Only what needs BLAS or LAPACK is an op. `farhand.linalg` composes the rest.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from farhand.ops.base import DType, Meta, Result
from farhand.ops.rules import broadcast, on_arrays, unbroadcast


def need_matrix(name: str, x: Meta, *, square: bool) -> None:
    """Raises unless the last two axes make a matrix."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise LinAlgError(f"{name} needs a {kind} or a stack of them, but the shape is {x.shape}")


def lapack_dtype(name: str, *arrays: Meta) -> DType:
    """The dtype in which LAPACK works on these arrays."""
    if any(x.dtype == np.float16 for x in arrays):
        raise TypeError(f"{name} does not support float16; convert to float32 first")
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays])


def _matmul_rule(a: Meta, b: Meta) -> Result:
    shapes = f"matmul of shapes {a.shape} and {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{shapes}: each needs at least one dimension; use * to scale")
    inner, columns = (b.shape[0], ()) if b.ndim == 1 else (b.shape[-2], b.shape[-1:])
    if a.shape[-1] != inner:
        raise ValueError(f"{shapes}: the inner dimensions, {a.shape[-1]} and {inner}, differ")
    batch = broadcast(shapes, a.shape[:-2], b.shape[:-2])
    return batch + a.shape[-2:-1] + columns, np.promote_types(a.dtype, b.dtype)


def _matmul_gradient(xp: Any, g: Any, result: Any, a: Any, b: Any) -> Any:
    if a.ndim == b.ndim == 2:
        return lambda: g @ b.mT, lambda: a.mT @ g
    if a.ndim == b.ndim == 1:
        return lambda: g * b, lambda: g * a
    if b.ndim == 1:
        return lambda: g[..., None] * b, lambda: unbroadcast(xp, g @ a if a.ndim == 2 else _row_times(g, a), b)
    if a.ndim == 1:
        return (
            lambda: unbroadcast(xp, b @ g if b.ndim == 2 else _row_times(g, b.mT), a),
            lambda: a[:, None] * g[..., None, :],
        )
    if b.ndim == 2:  # One tall product, where a product for each of the batch would make as many copies of `b`.
        rows = math.prod(a.shape[:-1])
        return lambda: g @ b.mT, lambda: xp.reshape(a, (rows, b.shape[0])).mT @ xp.reshape(g, (rows, b.shape[1]))
    return lambda: unbroadcast(xp, g @ b.mT, a), lambda: unbroadcast(xp, a.mT @ g, b)


def _row_times(vectors: Any, matrices: Any) -> Any:
    return (vectors[..., None, :] @ matrices)[..., 0, :]


def _solve_rule(a: Meta, b: Meta) -> Result:
    need_matrix("solve", a, square=True)
    dtype = lapack_dtype("solve", a, b)
    shapes = f"solve of shapes {a.shape} and {b.shape}"
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"{shapes}: the right-hand side must have {a.shape[-1]} rows")
    return broadcast(shapes, a.shape[:-2], b.shape[:-2]) + b.shape[-2:], dtype


def _square(name: str, x: Meta) -> DType:
    need_matrix(name, x, square=True)
    return lapack_dtype(name, x)


def _real(dtype: DType) -> DType:
    return np.finfo(dtype).dtype


def _slogdet_rule(x: Meta) -> list[Result]:
    dtype = _square("slogdet", x)
    return [(x.shape[:-2], dtype), (x.shape[:-2], _real(dtype))]


def _eigh_rule(x: Meta, name: str = "eigh") -> list[Result]:
    dtype = _square(name, x)
    return [(x.shape[:-1], _real(dtype)), (x.shape, dtype)]


def _eig_rule(x: Meta, name: str = "eig") -> list[Result]:
    dtype = np.promote_types(_square(name, x), np.complex64)
    return [(x.shape[:-1], dtype), (x.shape, dtype)]


def _as_complex(xp: Any, x: Any) -> Any:
    """NumPy's `eig` is real whenever the values allow it, but a dtype must not depend on the data."""
    return xp.astype(x, xp.result_type(x.dtype, xp.complex64), copy=False)


def _svd_rule(x: Meta, name: str = "svd", *, full_matrices: bool = False) -> list[Result]:
    need_matrix(name, x, square=False)
    *batch, rows, columns = x.shape
    count = min(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    dtype = lapack_dtype(name, x)
    return [((*batch, rows, left), dtype), ((*batch, count), _real(dtype)), ((*batch, right, columns), dtype)]


def _qr_rule(x: Meta, *, mode: str) -> list[Result]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: the mode must be 'reduced' or 'complete', not {mode!r}")
    need_matrix("qr", x, square=False)
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    dtype = lapack_dtype("qr", x)
    return [((*batch, rows, inner), dtype), ((*batch, inner, columns), dtype)]


matmul = on_arrays("matmul", None, _matmul_rule, gradient=_matmul_gradient)
solve = on_arrays("linalg.solve", None, _solve_rule)
inv = on_arrays("linalg.inv", None, lambda x: (x.shape, _square("inv", x)))
cholesky = on_arrays("linalg.cholesky", None, lambda x, *, upper: (x.shape, _square("cholesky", x)))
det = on_arrays("linalg.det", None, lambda x: (x.shape[:-2], _square("det", x)))
slogdet = on_arrays("linalg.slogdet", None, _slogdet_rule)
qr = on_arrays("linalg.qr", None, _qr_rule)

# These iterate until they converge, which can take long even for a small matrix.
eigh = on_arrays("linalg.eigh", None, _eigh_rule, bounded=False)
eigvalsh = on_arrays("linalg.eigvalsh", None, lambda x: _eigh_rule(x, "eigvalsh")[0], bounded=False)
eig = on_arrays(
    "linalg.eig", lambda xp, x: [_as_complex(xp, part) for part in xp.linalg.eig(x)], _eig_rule, bounded=False
)
eigvals = on_arrays(
    "linalg.eigvals",
    lambda xp, x: _as_complex(xp, xp.linalg.eigvals(x)),
    lambda x: _eig_rule(x, "eigvals")[0],
    bounded=False,
)
svd = on_arrays("linalg.svd", None, _svd_rule, bounded=False)
svdvals = on_arrays("linalg.svdvals", None, lambda x: _svd_rule(x, "svdvals")[1], bounded=False)
