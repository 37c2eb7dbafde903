"""NumPy's products of vectors, matrices and tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand import linalg
from farhand._namespace._arguments import as_dtype, as_tensors
from farhand._namespace.einsum import contraction_path, with_subscripts
from farhand._numpy.arranging.arrays import with_ndim
from farhand._numpy.pointwise.outputs import stored
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor


def dot(a: Operand, b: Operand, out: Any = None) -> Any:
    """Sums products over the last axis of `a` and the last but one, or only, axis of `b`. A 0-d operand scales."""
    left, right = as_tensors(a, b)
    return stored("dot", left.dot(right), out, "no")


def inner(a: Operand, b: Operand, /) -> Tensor:
    """Sums products over the last axis of both. A 0-d operand scales."""
    left, right = as_tensors(a, b)
    return left.dot(right.mT if left.ndim and right.ndim > 1 else right)


def vdot(a: Operand, b: Operand, /) -> Tensor:
    """The sum of the products of all elements, with those of `a` conjugated."""
    left, right = (xp.reshape(x, -1) for x in as_tensors(a, b))
    return (xp.conj(left) if left.dtype.kind == "c" else left) @ right


def outer(a: Operand, b: Operand, out: Any = None) -> Any:
    """The matrix of the products of each element of `a` with each of `b`."""
    return stored("outer", linalg.outer(*[xp.reshape(x, -1) for x in as_tensors(a, b)]), out, "same_kind")


def kron(a: Operand, b: Operand) -> Tensor:
    """The Kronecker product: for each element of `a`, a block that is `b` times it."""
    left, right = as_tensors(a, b)
    if not left.ndim or not right.ndim:
        return left * right
    left, right = with_ndim(left, right.ndim), with_ndim(right, left.ndim)
    blocks = left[(slice(None), None) * left.ndim] * right[(None, slice(None)) * right.ndim]
    return xp.reshape(blocks, [m * n for m, n in zip(left.shape, right.shape, strict=True)])


def cross(a: Operand, b: Operand, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None) -> Tensor:
    """The cross products of the vectors along `axisa` and `axisb`, along `axisc`. `axis` stands for all three.

    A vector of two elements has zero for its third. Two such give only the third of the product.
    """
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    pair = as_tensors(a, b)
    if not all(x.ndim for x in pair):
        raise ValueError(f"cross takes vectors, not shapes {pair[0].shape} and {pair[1].shape}")
    left, right = (xp.moveaxis(x, own, -1) for x, own in zip(pair, (axisa, axisb), strict=True))
    if not {left.shape[-1], right.shape[-1]} <= {2, 3}:
        raise ValueError(f"cross takes vectors of 2 or 3 elements, not of {left.shape[-1]} and {right.shape[-1]}")

    def term(i: int, j: int) -> Tensor | None:
        return left[..., i] * right[..., j] if i < left.shape[-1] and j < right.shape[-1] else None

    def component(i: int, j: int) -> Any:
        added: Any = term(i, j)
        taken = term(j, i)
        return added if taken is None else -taken if added is None else added - taken

    if left.shape[-1] == right.shape[-1] == 2:
        return xp.asarray(component(0, 1))
    return xp.stack([component(1, 2), component(2, 0), component(0, 1)], axis=axisc)


def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: DTypeLike | None = None,
    order: str = "K",
    casting: Any = "safe",
) -> Any:
    subscripts, arrays = with_subscripts(operands)
    if dtype is not None or out is not None:
        tensors = as_tensors(*arrays)
        wanted = as_dtype(dtype, np.result_type(*[x.dtype for x in (*tensors, out) if x is not None]))
        for x in tensors:
            if not np.can_cast(x.dtype, wanted, casting):
                raise TypeError(f"einsum cannot convert {x.dtype} to {wanted} with casting={casting!r}")
        arrays = [x.astype(wanted, copy=False) for x in tensors]
    return stored("einsum", xp.einsum(subscripts, *arrays, optimize=optimize), out, casting)


def einsum_path(*operands: Any, optimize: Any = "greedy") -> Any:
    return contraction_path(*with_subscripts(operands), optimize)
