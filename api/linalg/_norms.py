"""Norms and condition numbers."""

from __future__ import annotations

import math
from typing import Any, Literal

from numpy.linalg import LinAlgError

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_axes, as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.linalg._factors import inv, slogdet, svdvals
from farhand.linalg._parts import floating, squared
from farhand.ops import linalg as ops
from farhand.ops.base import meta
from farhand.ops.rules import many_axes


def _flat_at_zero(total: Tensor) -> Tensor:
    """The same values. It stops a root's infinite slope, so that a norm's gradient at zero is 0 and not NaN."""
    return xp.where(total == 0, 0, total)


def vector_norm(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """The `ord`-norm over the given axes, or over all. Order 0 counts the elements that are not zero."""
    if isinstance(ord, str):
        raise ValueError(f"vector_norm: ord must be a number, not {ord!r}")
    x, ord = floating(xp.asarray(x)), float(ord)
    axes = many_axes(as_axes(axis), x.ndim)
    if ord == 2:
        return xp.sqrt(_flat_at_zero(xp.sum(squared(x), axis=axes, keepdims=keepdims)))
    sizes = xp.abs(x)
    if ord == 0:
        return xp.sum(sizes != 0, axis=axes, dtype=sizes.dtype, keepdims=keepdims)
    if ord == 1 or (ord == math.inf and x.size == 0):  # The largest of no sizes is 0, as is their sum.
        return xp.sum(sizes, axis=axes, keepdims=keepdims)
    if math.isinf(ord):
        return (xp.max if ord > 0 else xp.min)(sizes, axis=axes, keepdims=keepdims)
    return _flat_at_zero(xp.sum(sizes**ord, axis=axes, keepdims=keepdims)) ** (1 / ord)


def matrix_norm(x: Operand, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro") -> Tensor:
    """The Frobenius or nuclear norm, or the one that the vector norm 1, 2 or `inf` induces.

    A negative order takes the smallest column sum, singular value or row sum in place of the largest.
    """
    x = floating(xp.asarray(x))
    axes = many_axes((-2, -1), x.ndim)
    if ord in ("fro", None):
        return vector_norm(x, axis=axes, keepdims=keepdims)
    if ord in ("nuc", 2, -2):
        parts = svdvals(x)
    elif ord in (1, -1, math.inf, -math.inf):
        parts = xp.sum(xp.abs(x), axis=-2 if ord in (1, -1) else -1)
    else:
        raise ValueError(f"matrix_norm: ord must be 'fro', 'nuc', or 1, 2 or inf with either sign, not {ord!r}")
    norm = vector_norm(parts, axis=-1, ord=1 if ord == "nuc" else math.inf if ord in (1, 2, math.inf) else -math.inf)
    return xp.reshape(norm, (*norm.shape, 1, 1)) if keepdims else norm


def norm(x: Operand, ord: float | str | None = None, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """`vector_norm` along one axis, or `matrix_norm` over two. With no `ord` or `axis`, the 2-norm of all elements."""
    [x] = as_tensors(x)
    order: Any = "fro" if ord == "f" else ord
    if axis is None and ord is None:
        return vector_norm(x, keepdims=keepdims)
    axes = many_axes(as_axes(axis), x.ndim)
    if len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else order)
    if len(axes) != 2:
        raise ValueError(f"norm takes one axis or two, not the {len(axes)} axes {axes} of shape {x.shape}")
    result = matrix_norm(xp.moveaxis(x, axes, (-2, -1)), ord=order)
    return xp.expand_dims(result, axes) if keepdims else result


def cond(x: Operand, p: float | Literal["fro", "nuc"] | None = None) -> Tensor:
    """A matrix's `p`-norm times that of its inverse, by default in the 2-norm. It is infinite for a singular matrix."""
    [x] = as_tensors(x)
    by_values = p in (None, 2, -2)
    ops.need_matrix("cond", meta(x.shape, x.dtype), square=not by_values)
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"cond is not defined for the empty matrices of shape {x.shape}")
    if by_values:
        values = svdvals(x)
        ratio = values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    else:
        is_singular = slogdet(x).sign == 0  # `inv` would fail the whole batch.
        regular = xp.where(is_singular[..., None, None], xp.eye(x.shape[-1], dtype=x.dtype, device=x.device), x)
        ratio = xp.where(is_singular, math.nan, matrix_norm(x, ord=p) * matrix_norm(inv(regular), ord=p))
    return as_scalar(xp.where(xp.isnan(ratio) & ~xp.any(xp.isnan(x), axis=(-2, -1)), math.inf, ratio))
