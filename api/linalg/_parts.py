"""What the rest of `farhand.linalg` shares."""

from __future__ import annotations

from farhand import _namespace as xp
from farhand._namespace import matrix_transpose
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import linalg as ops
from farhand.ops.base import meta


def matrices(name: str, x: Operand) -> Tensor:
    x = xp.asarray(x)
    if x.ndim < 2:
        raise ValueError(f"{name} needs a matrix or a stack of them, but the shape is {x.shape}")
    return x


def floating(x: Tensor) -> Tensor:
    return x if x.dtype.kind in "fc" else xp.astype(x, xp.float64)


def adjoint(x: Tensor) -> Tensor:
    return matrix_transpose(xp.conj(x) if x.dtype.kind == "c" else x)


def squared(x: Tensor) -> Tensor:
    return xp.real(xp.conj(x) * x) if x.dtype.kind == "c" else xp.square(x)


def from_lower(x: Operand) -> Tensor:
    """The Hermitian matrix that has the lower triangle of `x`."""
    x = xp.asarray(x)
    ops.need_matrix("hermitian=True", meta(x.shape, x.dtype), square=True)
    x = floating(x)
    below = xp.tril(x, k=-1)
    return xp.where(xp.eye(x.shape[-1], dtype=xp.bool, device=x.device), xp.real(x), below + adjoint(below))
