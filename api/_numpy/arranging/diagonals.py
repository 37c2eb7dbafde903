"""Diagonals and triangles, and the indices of their elements."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import DeviceLike, as_tensors
from farhand._numpy.arranging.arrays import placed
from farhand._numpy.pointwise.outputs import stored
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import Shape


def diagonal(a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A read-only copy of the diagonal that is `offset` above the main one, as a new last axis."""
    [x] = as_tensors(a)
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs at least two axes, but the shape is {x.shape}")
    return x.diagonal(offset, axis1, axis2)


def trace(
    a: Operand, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None, out: Any = None
) -> Any:
    """The sum of what `diagonal` gives."""
    return stored("trace", diagonal(a, offset, axis1, axis2).sum(-1, dtype), out)


def diagflat(v: Operand, k: int = 0) -> Tensor:
    """A square matrix with all the elements of `v` on diagonal `k`, and zeros elsewhere."""
    flat, k = xp.reshape(as_tensors(v)[0], -1), operator.index(k)
    result = xp.zeros((flat.size + abs(k),) * 2, dtype=flat.dtype, device=flat.device)
    places = xp.arange(flat.size, device=flat.device)
    result[places + max(-k, 0), places + max(k, 0)] = flat
    return result


def diag(v: Operand, k: int = 0) -> Tensor:
    """Of a matrix, its diagonal `k`. Of a vector, the square matrix that has it there."""
    [x] = as_tensors(v)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag takes a vector or a matrix, not shape {x.shape}")
    return diagflat(x, k) if x.ndim == 1 else diagonal(x, k)


def identity(n: int, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """The square matrix with ones on its diagonal and zeros elsewhere."""
    return xp.eye(n, dtype=dtype, device=device)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DTypeLike = float, *, device: DeviceLike | None = None
) -> Tensor:
    """A matrix of `N` rows and `M` columns, with ones on and below diagonal `k` and zeros above."""
    with placed(device):
        rows, columns = xp.arange(N), xp.arange(-k, (N if M is None else M) - k)
        return (rows[:, None] >= columns).astype(dtype, copy=False)


def _triangle(n: int, m: int | None, edge: int, is_lower: bool, device: DeviceLike | None) -> tuple[Tensor, Tensor]:
    """The indices to the left of diagonal `edge`, or from it on. Counting on the client makes their shape known."""
    width = max(operator.index(n if m is None else m), 0)
    edges = np.clip(np.arange(operator.index(n)) + operator.index(edge), 0, width)
    counts = edges if is_lower else width - edges
    with placed(device):
        rows = xp.repeat(xp.arange(len(counts)), counts)
        shifts = xp.repeat(np.cumsum(counts) - (edges if is_lower else width), counts)
        return rows, xp.arange(rows.size) - shifts


def tril_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike | None = None
) -> tuple[Tensor, Tensor]:
    """The rows and the columns of the elements on and below diagonal `k` of an `n` by `m` matrix."""
    return _triangle(n, m, k + 1, True, device)


def triu_indices(
    n: int, k: int = 0, m: int | None = None, *, device: DeviceLike | None = None
) -> tuple[Tensor, Tensor]:
    """The rows and the columns of the elements on and above diagonal `k` of an `n` by `m` matrix."""
    return _triangle(n, m, k, False, device)


def _shape_and_device(name: str, arr: Any, is_fit: Callable[[Shape], bool], wanted: str) -> tuple[Shape, Any]:
    if not is_fit(shape := np.shape(arr)):
        raise ValueError(f"{name} needs {wanted}, not shape {shape}")
    return shape, arr.device if isinstance(arr, Operators) else None


def tril_indices_from(arr: Operand, k: int = 0) -> tuple[Tensor, Tensor]:
    """`tril_indices` for the shape of a matrix, on its device."""
    (n, m), device = _shape_and_device("tril_indices_from", arr, lambda shape: len(shape) == 2, "a matrix")
    return tril_indices(n, k, m, device=device)


def triu_indices_from(arr: Operand, k: int = 0) -> tuple[Tensor, Tensor]:
    """`triu_indices` for the shape of a matrix, on its device."""
    (n, m), device = _shape_and_device("triu_indices_from", arr, lambda shape: len(shape) == 2, "a matrix")
    return triu_indices(n, k, m, device=device)


def diag_indices(n: int, ndim: int = 2, *, device: DeviceLike | None = None) -> tuple[Tensor, ...]:
    """The key that picks the main diagonal of a tensor with `ndim` axes of length `n`."""
    return (xp.arange(n, device=device),) * ndim


def diag_indices_from(arr: Operand) -> tuple[Tensor, ...]:
    """`diag_indices` for the shape of a tensor, on its device."""
    wanted = "two or more axes of one length"
    shape, device = _shape_and_device("diag_indices_from", arr, lambda own: len(own) > len(set(own)) == 1, wanted)
    return diag_indices(shape[0], len(shape), device=device)


def mask_indices(
    n: int, mask_func: Callable[[Tensor, Any], Operand], k: Any = 0, *, device: DeviceLike | None = None
) -> tuple[Tensor, ...]:
    """Where `mask_func(ones, k)` is not zero, for an `n` by `n` tensor of ones and a function such as `np.triu`."""
    with placed(device):
        return xp.nonzero(mask_func(xp.ones((n, n), dtype=np.int64), k))
