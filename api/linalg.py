"""Linear algebra. The last two axes are the matrix, and any before them are a batch.

A bad shape raises at once. A singular matrix raises `numpy.linalg.LinAlgError` where the result is read.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from farhand._namespace.linear_algebra import matmul, matrix_transpose
from farhand.client.dispatch import apply, apply_many
from farhand.client.operators import Operand
from farhand.client.tensor import Tensor
from farhand.ops import linalg as ops

__all__ = ["inv", "matmul", "matrix_transpose", "qr", "solve"]


class QRResult(NamedTuple):
    """`Q` has orthonormal columns and `R` is upper triangular."""

    Q: Tensor
    R: Tensor


def inv(x: Operand, /) -> Tensor:
    """The inverse of a square matrix."""
    return apply(ops.inv, x)


def qr(x: Operand, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """Factors `x` as `Q @ R`. With `mode="complete"`, `Q` is square."""
    q, r = apply_many(ops.qr, x, mode=mode)
    return QRResult(q, r)


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The `x` for which `x1 @ x == x2`. `x2` is a vector if it is 1-d, and otherwise a stack of matrices."""
    return apply(ops.solve, x1, x2)
