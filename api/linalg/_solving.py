"""Ranks, pseudo-inverses, least squares, and equations in tensors."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.linalg import LinAlgError

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_ints, as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.client.autodiff.custom import custom_gradient
from farhand.linalg._factors import SVDResult, inv, solve, svd
from farhand.linalg._parts import adjoint, from_lower, matrices, squared
from farhand.ops import linalg as ops
from farhand.ops.base import meta
from farhand.ops.rules import unbroadcast


def _significant(x: Tensor, values: Tensor, rtol: Operand | None) -> Tensor:
    """Which of the singular values of `x` count as more than zero."""
    if rtol is None:
        rtol = max(x.shape[-2:]) * float(np.finfo(values.dtype).eps)
    elif not isinstance(rtol, int | float):
        rtol = as_tensors(values, rtol)[1][..., None]
    return values > values[..., :1] * rtol


def _reciprocals(values: Tensor, kept: Tensor) -> Tensor:
    # Dividing by a zero and then discarding the answer would still make the gradient NaN.
    return xp.where(kept, 1 / xp.where(kept, values, 1), 0)


def matrix_rank(
    x: Operand, /, tol: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None
) -> Tensor:
    """How many singular values exceed `tol`, or `rtol` times the largest. By default `rtol` is `max(M, N) * eps`."""
    if tol is not None and rtol is not None:
        raise ValueError("matrix_rank takes tol or rtol, but not both")
    x = matrices("matrix_rank", x)
    values = svd(x, compute_uv=False, hermitian=hermitian)
    kept = _significant(x, values, rtol) if tol is None else values > as_tensors(values, tol)[1][..., None]
    return xp.count_nonzero(kept, axis=-1)


def pinv(
    x: Operand, /, rcond: Operand | None = None, hermitian: bool = False, *, rtol: Operand | None = None
) -> Tensor:
    """The pseudo-inverse. Singular values up to `rtol` times the largest count as zero, as in `matrix_rank`.

    `rcond` is NumPy's older name for `rtol`.
    """
    if rcond is not None and rtol is not None:
        raise ValueError("pinv takes rcond or rtol, but not both")
    x = from_lower(x) if hermitian else xp.asarray(x)
    factors = svd(x, full_matrices=False)
    return _pseudo_solve(x, factors, _significant(x, factors.S, rtol if rcond is None else rcond))


def _pseudo_solve(a: Tensor, factors: SVDResult, kept: Tensor, *targets: Tensor) -> Tensor:
    """The pseudo-inverse of `a`, times the matrix of targets if there is one.

    It has a gradient of its own, since it is smooth where singular values repeat and the factors are not.
    """
    if factors.U.dtype.kind == "c":  # A tape refuses complex ops, but would trust a custom gradient.
        return _pseudo_inverse(a, factors, kept, *targets)[0]
    result: Tensor = custom_gradient(_pseudo_inverse)(a, factors, kept, *targets)
    return result


def _pseudo_inverse(
    a: Tensor, factors: SVDResult, kept: Tensor, *targets: Tensor
) -> tuple[Tensor, Callable[[Tensor], list[Tensor | None]]]:
    def gradient(g: Tensor) -> list[Tensor | None]:
        inverse = _pseudo_solve(a, factors, kept)
        for_a = _pinv_gradient(g @ targets[0].mT if targets else g, inverse, a, factors, kept)
        return [for_a, None, None, *[inverse.mT @ g for _ in targets]]

    u, values, vh = factors
    right = adjoint(u) @ targets[0] if targets else adjoint(u)
    return adjoint(vh) @ (_reciprocals(values, kept)[..., None] * right), gradient


def _pinv_gradient(g: Tensor, inverse: Tensor, a: Tensor, factors: SVDResult, kept: Tensor) -> Tensor:
    if a.shape[-2] < a.shape[-1]:  # So that each square product below has the shorter side.
        return _pinv_gradient(g.mT, inverse.mT, a.mT, SVDResult(factors.Vh.mT, factors.S, factors.U.mT), kept).mT
    left, right = g.mT @ (inverse @ inverse.mT), inverse.mT @ (inverse @ g.mT)
    at_fixed_rank = left - a @ (inverse @ left) + right - right @ (inverse @ a) - inverse.mT @ (g @ inverse.mT)
    # That takes the dropped singular values to be zero. What follows is in proportion to them.
    u, values, vh = factors
    large, small = values[..., None], values[..., None, :]
    pairs = kept[..., None] & ~kept[..., None, :]
    weights = xp.where(pairs, small, 0) * _reciprocals(values, kept)[..., None] ** 2 / 2
    inner = vh @ g @ u
    even = (inner.mT + inner) * weights / xp.where(pairs, large - small, 1)
    odd = (inner.mT - inner) * weights / xp.where(pairs, large + small, 1)
    total: Tensor = unbroadcast(xp, at_fixed_rank + u @ (even + even.mT - odd + odd.mT) @ vh, a)
    return total


def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The shortest `x` that minimizes `|a @ x - b|`, the squared residuals, and the rank and singular values of `a`.

    As in NumPy, the residuals are empty unless `a` has full rank and more rows than columns.
    """
    a, b = as_tensors(a, b)
    if a.ndim != 2 or b.ndim not in (1, 2) or a.shape[0] != b.shape[0]:
        raise LinAlgError(f"lstsq needs shapes (M, N) and either (M,) or (M, K), not {a.shape} and {b.shape}")
    dtype = ops.lapack_dtype("lstsq", meta(a.shape, a.dtype), meta(b.shape, b.dtype))
    # NumPy solves in double precision whatever the dtype, and its default cutoff assumes so.
    double, real = np.promote_types(dtype, np.float64), np.finfo(dtype).dtype
    a, targets = (xp.astype(x, double, copy=False) for x in (a, b[:, None] if b.ndim == 1 else b))
    if isinstance(rcond, int | float) and not 0 < rcond < 1:
        rcond = float(np.finfo(double).epsneg)  # LAPACK's meaning for such a cutoff.
    factors = svd(a, full_matrices=False)
    values, kept = factors.S, _significant(a, factors.S, rcond)
    x = _pseudo_solve(a, factors, kept, targets)
    rank = xp.sum(kept, dtype=xp.int32)
    if a.shape[0] > a.shape[1]:
        squares = xp.sum(squared(a @ x - targets), axis=0, dtype=real)
        residuals = squares[xp.broadcast_to(rank == a.shape[1], squares.shape)]
    else:
        residuals = xp.zeros(0, dtype=real, device=x.device)
    return xp.astype(x[:, 0] if b.ndim == 1 else x, dtype), residuals, rank, xp.astype(values, real, copy=False)


def tensorinv(a: Operand, ind: int = 2) -> Tensor:
    """The inverse of `a` under `tensordot(inverse, a, axes=ind)`. Its first `ind` axes are the matrix's rows."""
    [x] = as_tensors(a)
    if ind < 1:
        raise ValueError(f"tensorinv: ind must be at least 1, not {ind}")
    rows, columns = x.shape[:ind], x.shape[ind:]
    return xp.reshape(inv(xp.reshape(x, (math.prod(rows), math.prod(columns)))), columns + rows)


def tensorsolve(a: Operand, b: Operand, axes: Ints | None = None) -> Tensor:
    """The `x` for which `tensordot(a, x, axes=x.ndim) == b`, after the given axes of `a` have moved to the end."""
    left, right = as_tensors(a, b)
    if axes is not None:
        left = xp.moveaxis(left, axes, range(-len(as_ints(axes)), 0))
    unknowns = left.shape[right.ndim :]
    if (count := math.prod(unknowns)) ** 2 != left.size:
        raise LinAlgError(
            f"tensorsolve of shapes {left.shape} and {right.shape}: equations and unknowns differ in number"
        )
    return xp.reshape(solve(xp.reshape(left, (count, count)), xp.reshape(right, -1)), unknowns)
