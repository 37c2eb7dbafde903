"""The linear algebra in the main namespace. The rest is in `farhand.linalg`."""

from __future__ import annotations

from farhand.client.dispatch import apply
from farhand.client.operators import Operand
from farhand.client.tensor import Tensor
from farhand.ops import linalg, manipulation


def matmul(x1: Operand, x2: Operand, /) -> Tensor:
    """The matrix product, `x1 @ x2`."""
    return apply(linalg.matmul, x1, x2)


def matrix_transpose(x: Operand, /) -> Tensor:
    """A view of `x` with the last two axes swapped."""
    return apply(manipulation.matrix_transpose, x)
