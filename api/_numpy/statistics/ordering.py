"""Sorting and searching, as NumPy spells them. Every sort is stable, whichever kind is asked for."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._namespace import searching
from farhand._namespace.creation import zeros
from farhand._namespace.indexing import take_along_axis
from farhand._numpy.statistics.arguments import as_known, on_host, tensors
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import Op
from farhand.ops.extended import statistics_partitions as ops
from farhand.ops.rules import one_axis
from farhand.ops.searching import INDEX

_NOTHING = np.zeros(0)  # NumPy judges the options, by sorting this with them.


def sort(a: Operand, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    np.sort(_NOTHING, kind=kind, order=order, stable=stable)
    return searching.sort(a, axis=axis)


def argsort(a: Operand, axis: int | None = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Tensor:
    np.argsort(_NOTHING, kind=kind, order=order, stable=stable)
    return searching.argsort(a, axis=axis)


def searchsorted(a: Operand, v: Operand, side: Any = "left", sorter: Operand | None = None) -> Tensor:
    return searching.searchsorted(a, v, side=side, sorter=sorter)


def _partitioned(op: Op, a: Operand, kth: Any, axis: int | None, kind: Any, order: Any) -> Tensor:
    np.partition(np.zeros(1), 0, kind=kind, order=order)
    ranks = as_known(kth)
    x, _ = tensors(a, None if on_host(ranks) else ranks)
    if axis is None or (op is ops.argpartition and not x.ndim):
        x, axis = x.reshape(-1), -1 if axis is None else axis
    axis = one_axis(operator.index(axis), x.ndim)
    if ranks.dtype.kind not in "iu":
        kind = ValueError if ranks.dtype.kind == "b" else TypeError
        raise kind(f"{op.name}: kth must be integers, not {ranks.dtype}")
    if ranks.ndim > 1:
        raise ValueError(f"{op.name}: kth must be an integer or a vector, not of shape {ranks.shape}")
    if on_host(ranks) and x.size:
        ops.check_ranks(ranks, x.shape[axis])
    return apply(op, x, ranks.astype(INDEX).reshape(-1), axis=axis)


def partition(a: Operand, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Tensor:
    """A copy in which each `kth` element is where a sort would put it, with none larger before it or smaller after.

    The order of the others is open, and on a pool it may differ from that on one task.
    """
    return _partitioned(ops.partition, a, kth, axis, kind, order)


def argpartition(a: Operand, kth: Any, axis: int | None = -1, kind: str = "introselect", order: Any = None) -> Tensor:
    """The indices that put the elements in an order such as `partition` gives."""
    return _partitioned(ops.argpartition, a, kth, axis, kind, order)


def lexsort(keys: Operand | Sequence[Operand], axis: int = -1) -> Tensor:
    """The indices that sort by the last key, then by the one before it among equals, and so on."""
    arrays = tensors(*keys) if isinstance(keys, Sequence) else list(tensors(keys)[0])
    if not arrays:
        raise TypeError("lexsort needs at least one key")
    if len({key.shape for key in arrays}) > 1:
        raise ValueError(f"lexsort needs keys of one shape, not {[key.shape for key in arrays]}")
    if not arrays[0].ndim:
        one_axis(operator.index(axis), 1)
        return zeros((), dtype=INDEX, device=arrays[0].device)[()]
    order = searching.argsort(arrays[0], axis=axis)
    for key in arrays[1:]:
        order = take_along_axis(order, searching.argsort(take_along_axis(key, order, axis=axis), axis=axis), axis=axis)
    return order


def sort_complex(a: Operand) -> Tensor:
    """A complex copy, sorted along the last axis by the real parts and then the imaginary ones."""
    ordered = searching.sort(a)
    return ordered.astype(np.sort_complex(np.zeros(1, ordered.dtype)).dtype, copy=False)
