"""Products, powers and diagonals."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence

from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.linalg._factors import inv
from farhand.linalg._parts import matrices
from farhand.ops import linalg as ops
from farhand.ops.base import meta
from farhand.ops.rules import one_axis


def cross(x1: Operand, x2: Operand, /, *, axis: int = -1) -> Tensor:
    """The cross product of the three-element vectors along `axis`."""
    x1, x2 = as_tensors(x1, x2)
    if any(x.shape[one_axis(operator.index(axis), x.ndim)] != 3 for x in (x1, x2)):
        raise ValueError(f"cross of shapes {x1.shape} and {x2.shape}: both need length 3 along axis {axis}")
    a, b = xp.unstack(x1, axis=axis), xp.unstack(x2, axis=axis)
    return xp.stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis=axis)


def outer(x1: Operand, x2: Operand, /) -> Tensor:
    """The product of each element of one vector with each of another."""
    x1, x2 = as_tensors(x1, x2)
    if (x1.ndim, x2.ndim) != (1, 1):
        raise ValueError(f"outer takes two vectors, not shapes {x1.shape} and {x2.shape}")
    return x1[:, None] * x2


def diagonal(x: Operand, /, *, offset: int = 0) -> Tensor:
    """A copy of the diagonal that is `offset` above the main one."""
    x, offset = matrices("diagonal", x), operator.index(offset)
    corner = x[..., max(-offset, 0) :, max(offset, 0) :]
    along = xp.arange(min(corner.shape[-2:]), device=x.device)
    return corner[..., along, along]


def trace(x: Operand, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tensor:
    """The sum of the diagonal that is `offset` above the main one."""
    return xp.sum(diagonal(matrices("trace", x), offset=offset), axis=-1, dtype=dtype)


def matrix_power(x: Operand, n: int, /) -> Tensor:
    """The product of `n` copies of a square matrix, or of its inverse if `n` is negative."""
    x = xp.asarray(x)
    ops.need_matrix("matrix_power", meta(x.shape, x.dtype), square=True)
    n = operator.index(n)
    if n == 0:
        return xp.zeros_like(x) + xp.eye(x.shape[-1], dtype=x.dtype, device=x.device)
    result = base = inv(x) if n < 0 else xp.asarray(x, copy=True)
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def multi_dot(arrays: Sequence[Operand]) -> Tensor:
    """The product of two or more matrices, in the order that takes the least work. Each end may be a vector."""
    chain = as_tensors(*arrays)
    if len(chain) < 2:
        raise ValueError(f"multi_dot needs at least two arrays, not {len(chain)}")
    if len(chain) == 2:
        return chain[0].dot(chain[1])
    if any(x.ndim != 2 for x in chain[1:-1]) or not {chain[0].ndim, chain[-1].ndim} <= {1, 2}:
        raise LinAlgError(f"multi_dot takes matrices, or vectors at the ends, not shapes {[x.shape for x in chain]}")
    sides = [math.prod(chain[0].shape[:-1]), *[x.shape[0] for x in chain[1:]], math.prod(chain[-1].shape[1:])]
    # For each run of the chain, the least work and the place of its last product.
    best = {(at, at + 1): (0, at) for at in range(len(chain))}
    for count in range(2, len(chain) + 1):
        for start, stop in enumerate(range(count, len(chain) + 1)):
            best[start, stop] = min(
                (best[start, at][0] + best[at, stop][0] + sides[start] * sides[at] * sides[stop], at)
                for at in range(start + 1, stop)
            )

    def product(start: int, stop: int) -> Tensor:
        at = best[start, stop][1]
        return chain[start] if at == start else product(start, at) @ product(at, stop)

    return product(0, len(chain))
