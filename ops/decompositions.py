"""Matrix factorizations. The last two axes are the matrix, and any before them are a batch.

Where eigenvalues or singular values repeat, their vectors have no derivative. A gradient through them is then
infinite or NaN, or just meaningless if rounding has parted the values.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.ops.base import Meta, Result
from farhand.ops.linalg import lapack_dtype, need_matrix, real_dtype, square_dtype
from farhand.ops.rules import on_arrays
from farhand.protos.errors import UnimplementedError


def _onto_lower(xp: Any, g: Any) -> Any:
    """The gradient for a symmetric matrix, as that for its lower triangle, which is all that LAPACK reads."""
    return xp.tril(g) + xp.tril(g.mT, k=-1)


def _cholesky_gradient(xp: Any, g: Any, result: Any, x: Any, *, upper: bool) -> Any:
    g, transposed = (g.mT, result) if upper else (g, result.mT)
    product = transposed @ g
    halved = (xp.tril(product) + xp.tril(product, k=-1)) / 2
    lower = _onto_lower(xp, xp.linalg.solve(transposed, xp.linalg.solve(transposed, halved).mT))
    return (lower.mT if upper else lower,)


def _qr_rule(x: Meta, *, mode: str) -> list[Result]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: the mode must be 'reduced', 'complete' or 'r', not {mode!r}")
    need_matrix("qr", x, square=False)
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    dtype = lapack_dtype("qr", x)
    return [((*batch, rows, inner), dtype), ((*batch, inner, columns), dtype)]


def _qr_gradient(xp: Any, g: Any, result: Any, x: Any, *, mode: str) -> Any:
    (q, r), (rows, columns) = result, x.shape[-2:]
    for_q, for_r = g
    if mode == "complete" and rows > columns:
        if for_q is not None:
            raise UnimplementedError(
                f"linalg.qr has no gradient through the complete Q of shape {q.shape}, whose last columns are "
                "arbitrary. Pass mode='reduced'"
            )
        # A slice of the complete Q would make the next derivative meet that refusal.
        (q, r), for_r, given = xp.linalg.qr(x), for_r[..., :columns, :], r[..., :columns, :]
        # On a pool, the two modes may choose other signs.
        for_r = xp.where(xp.sum(r * given, axis=-1, keepdims=True) < 0, -for_r, for_r)
    for_q = xp.zeros_like(q) if for_q is None else for_q
    for_r = xp.zeros_like(r) if for_r is None else for_r
    if rows >= columns:
        return (_tall_qr_gradient(xp, for_q, for_r, q, r),)
    # The leading square decides Q, and the rest of R is Q.mT times the rest of x.
    for_rest = for_r[..., rows:]
    square = _tall_qr_gradient(xp, for_q + x[..., rows:] @ for_rest.mT, for_r[..., :rows], q, r[..., :rows])
    return (xp.concat([square, q @ for_rest], axis=-1),)


def _tall_qr_gradient(xp: Any, for_q: Any, for_r: Any, q: Any, r: Any) -> Any:
    product = r @ for_r.mT - for_q.mT @ q
    mirrored = xp.tril(product) + xp.triu(product.mT, k=1)
    return xp.linalg.solve(r, (for_q + q @ mirrored).mT).mT


def _unused(xp: Any, for_values: Any, *for_vectors: Any) -> Any:
    """Which values, with their vectors, the target ignores. A tie among those must not spoil the gradient."""
    unused = True if for_values is None else for_values == 0
    for columns in for_vectors:
        unused = xp.all(columns == 0, axis=-2) & unused
    return unused


def _over_pairs(xp: Any, skew: Any, divisors: Any, unused: Any) -> Any:
    """`skew / divisors`, but 0 for the 0/0 on the diagonal and between two unused values."""
    idle = (divisors == 0) & unused[..., None] & unused[..., None, :]
    return skew / xp.where(idle | xp.eye(skew.shape[-1], dtype=xp.bool), 1, divisors)


def _skew(x: Any) -> Any:
    return (x - x.mT) / 2


def _eigh_rule(x: Meta, name: str = "eigh", *, UPLO: str = "L") -> list[Result]:
    dtype = square_dtype(name, x)
    return [(x.shape[:-1], real_dtype(dtype)), (x.shape, dtype)]


def _eigh_gradient(xp: Any, g: Any, result: Any, x: Any, *, UPLO: str = "L") -> Any:
    (for_values, for_vectors), (values, vectors) = g, result
    left = None if for_values is None else vectors * for_values[..., None, :]
    if for_vectors is not None:
        gaps = values[..., None, :] - values[..., None]
        turned = vectors @ _over_pairs(xp, _skew(vectors.mT @ for_vectors), gaps, _unused(xp, for_values, for_vectors))
        left = turned if left is None else left + turned
    lower = _onto_lower(xp, left @ vectors.mT)
    return (lower if UPLO == "L" else lower.mT,)


def _eig_rule(x: Meta, name: str = "eig") -> list[Result]:
    dtype = np.promote_types(square_dtype(name, x), np.complex64)
    return [(x.shape[:-1], dtype), (x.shape, dtype)]


def _as_complex(xp: Any, x: Any) -> Any:
    """NumPy's `eig` is real whenever the values allow it, but a dtype must not depend on the data."""
    return xp.astype(x, xp.result_type(x.dtype, xp.complex64), copy=False)


def _eig_gradient(xp: Any, g: Any, result: Any, x: Any) -> Any:
    raise UnimplementedError(
        "linalg.eig and linalg.eigvals give complex numbers, and gradients cover real ones only. "
        "For a symmetric matrix, use eigh or eigvalsh"
    )


def _svd_rule(x: Meta, name: str = "svd", *, full_matrices: bool = False) -> list[Result]:
    need_matrix(name, x, square=False)
    *batch, rows, columns = x.shape
    count = min(rows, columns)
    left, right = (rows, columns) if full_matrices else (count, count)
    dtype = lapack_dtype(name, x)
    return [((*batch, rows, left), dtype), ((*batch, count), real_dtype(dtype)), ((*batch, right, columns), dtype)]


def _svd_gradient(xp: Any, g: Any, result: Any, x: Any, *, full_matrices: bool = False) -> Any:
    (for_u, for_values, for_vh), (u, values, vh) = g, result
    rows, columns = x.shape[-2:]
    if full_matrices and rows != columns:
        if (for_u if rows > columns else for_vh) is not None:
            raise UnimplementedError(
                f"linalg.svd has no gradient through the full matrices of shape {x.shape}, whose last vectors are "
                "arbitrary. Pass full_matrices=False"
            )
        # A slice of the full factor would make the next derivative meet that refusal. The products match the signs.
        thin_u, _, thin_vh = xp.linalg.svd(x, full_matrices=False)
        u, vh = (thin_u @ (thin_vh @ vh.mT), vh) if rows > columns else (u, (u.mT @ thin_u) @ thin_vh)
    left = None if for_values is None else u * for_values[..., None, :]
    if for_u is None and for_vh is None:
        return (left @ vh,)
    for_u = xp.zeros_like(u) if for_u is None else for_u
    for_v = xp.zeros_like(vh.mT) if for_vh is None else for_vh.mT
    unused = _unused(xp, for_values, for_u, for_v)
    within_u, within_v = u.mT @ for_u, vh @ for_v
    row, column = values[..., None, :], values[..., None]
    turned = u @ (
        _over_pairs(xp, _skew(within_u + within_v), row - column, unused)
        + _over_pairs(xp, _skew(within_u - within_v), row + column, unused)
    )
    gradient = (turned if left is None else left + turned) @ vh
    if rows == columns:
        return (gradient,)
    # The longer vectors can also turn out of the space that they span.
    divisors = xp.where(unused & (values == 0), 1, values)[..., None, :]
    if rows > columns:
        return (gradient + ((for_u - u @ within_u) / divisors) @ vh,)
    return (gradient + (u / divisors) @ (for_v.mT - within_v.mT @ vh),)


cholesky = on_arrays(
    "linalg.cholesky",
    None,
    lambda x, *, upper: (x.shape, square_dtype("cholesky", x)),
    gradient=_cholesky_gradient,
    pattern="(m,m)->(m,m)",
)
qr = on_arrays("linalg.qr", None, _qr_rule, gradient=_qr_gradient, pattern="factor")

# These iterate until they converge, which can take long even for a small matrix.
eigh = on_arrays("linalg.eigh", None, _eigh_rule, gradient=_eigh_gradient, bounded=False, pattern="(m,m)->(m),(m,m)")
eigvalsh = on_arrays(
    "linalg.eigvalsh",
    None,
    lambda x, **uplo: _eigh_rule(x, "eigvalsh")[0],
    gradient=lambda xp, g, values, x, **uplo: _eigh_gradient(xp, (g, None), xp.linalg.eigh(x, **uplo), x, **uplo),
    bounded=False,
    pattern="(m,m)->(m)",
)
eig = on_arrays(
    "linalg.eig",
    lambda xp, x: [_as_complex(xp, part) for part in xp.linalg.eig(x)],
    _eig_rule,
    gradient=_eig_gradient,
    bounded=False,
    pattern="(m,m)->(m),(m,m)",
)
eigvals = on_arrays(
    "linalg.eigvals",
    lambda xp, x: _as_complex(xp, xp.linalg.eigvals(x)),
    lambda x: _eig_rule(x, "eigvals")[0],
    gradient=_eig_gradient,
    bounded=False,
    pattern="(m,m)->(m)",
)
svd = on_arrays("linalg.svd", None, _svd_rule, gradient=_svd_gradient, bounded=False, pattern="factor")
svdvals = on_arrays(
    "linalg.svdvals",
    None,
    lambda x: _svd_rule(x, "svdvals")[1],
    gradient=lambda xp, g, values, x: _svd_gradient(xp, (None, g, None), xp.linalg.svd(x, full_matrices=False), x),
    bounded=False,
    pattern="factor",
)
