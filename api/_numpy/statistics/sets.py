"""Tensors as sets. How long a result is depends on the data."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farhand._namespace import sets
from farhand._namespace.creation import arange, full, zeros
from farhand._namespace.elementwise import where
from farhand._namespace.indexing import take
from farhand._namespace.manipulation import concat, moveaxis, stack
from farhand._namespace.searching import searchsorted, sort
from farhand._numpy.statistics.arguments import tensors
from farhand.client.arrays.apply import apply_many
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import searching as ops
from farhand.ops.rules import one_axis

_KEY_BITS = 63
_PARTS = {"values": [], "counts": ["counts"], "inverse": ["inverse"], "all": ["index", "inverse", "counts"]}


def _distinct(x: Tensor, wanted: list[str], equal_nan: bool) -> dict[str, Tensor]:
    """The values and at least the wanted parts, by the least work that gives them."""
    parts = next(name for name, given in _PARTS.items() if set(wanted) <= set(given))
    found = dict(zip(["values", *_PARTS[parts]], apply_many(ops.unique, x, parts=parts), strict=True))
    if not (equal_nan and x.dtype.kind in "fc" and x.size > 1):
        return found
    # Each NaN is there by itself, at the end. The first is to stand for all.
    is_nan = found["values"] != found["values"]
    is_kept = ~concat([[False], is_nan[:-1]])
    if "counts" in wanted:
        found["counts"] = where(is_nan, is_nan.sum(), found["counts"])
    if "inverse" in wanted:
        found["inverse"] = found["inverse"].clip(None, is_kept.sum() - 1)
    return {name: found[name] if name == "inverse" else found[name][is_kept] for name in ["values", *wanted]}


def _row_keys(rows: Tensor) -> Tensor:
    """A number for each row, so that they compare as the rows do.

    Elements are replaced by their ranks, and then as many neighbours as fit one number are, until one is left.
    """
    count = len(rows)
    if not rows.size:
        return zeros(count, dtype=ops.INDEX, device=rows.device)
    found = _distinct(rows, ["inverse"], True)
    keys, bound = found["inverse"], len(found["values"])
    while (width := keys.shape[1]) > 1:
        bits = max(1, (bound - 1).bit_length())
        group = min(width, max(2, _KEY_BITS // bits))
        if spare := -width % group:
            keys = concat([keys, zeros((count, spare), dtype=ops.INDEX, device=rows.device)], axis=1)
        groups = keys.reshape(count, -1, group)
        if group * bits > _KEY_BITS:
            keys = groups[..., 0] + 1j * groups[..., 1]
        else:
            keys = (groups << bits * np.arange(group)[::-1]).sum(axis=2)
        if keys.shape[1] > 1 or keys.dtype.kind == "c":
            values, keys = sets.unique_inverse(keys)
            bound = len(values)
    return keys[:, 0]


def _distinct_rows(rows: Tensor) -> dict[str, Tensor]:
    keys = _row_keys(rows)
    if rows.dtype.kind in "fc":  # A row with a NaN equals no other.
        marks = where((rows != rows).any(axis=1), arange(1, len(rows) + 1, device=rows.device), 0)
        if len(marks[marks > 0]):
            keys = _row_keys(stack([keys, marks], axis=1))
    return _distinct(keys, ["index"], False)


def unique(
    ar: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along `axis`, always in ascending order.

    It can also give where each first occurs, the indices that give `ar` back, and how often each occurs.
    """
    [x] = tensors(ar)
    asked = {"index": return_index, "inverse": return_inverse, "counts": return_counts}
    wanted = [name for name, is_asked in asked.items() if is_asked]
    axis = None if axis is None else one_axis(operator.index(axis), x.ndim)
    if axis is None or x.ndim == 1:
        found = _distinct(x, wanted, equal_nan)
    else:
        slices = moveaxis(x, axis, 0)
        found = _distinct_rows(slices.reshape(len(slices), math.prod(slices.shape[1:])))
        found["values"] = take(x, found["index"], axis=axis)
    return (found["values"], *[found[name] for name in wanted]) if wanted else found["values"]


def _in_one_dtype(ar1: Operand, ar2: Operand) -> list[Tensor]:
    first, second = tensors(ar1, ar2)
    return [x.astype(np.result_type(first.dtype, second.dtype), copy=False) for x in (first, second)]


def union1d(ar1: Operand, ar2: Operand) -> Tensor:
    """The distinct elements that are in either, in ascending order."""
    return _distinct(concat(tensors(ar1, ar2), axis=None), [], True)["values"]


def intersect1d(ar1: Operand, ar2: Operand, assume_unique: bool = False, return_indices: bool = False) -> Any:
    """The distinct elements that are in both, in ascending order, and perhaps where each first occurs in either."""
    first, second = (_distinct(x, ["index"] * bool(return_indices), False) for x in _in_one_dtype(ar1, ar2))
    is_shared = isin(first["values"], second["values"])
    shared = first["values"][is_shared]
    if not return_indices:
        return shared
    return shared, first["index"][is_shared], second["index"][searchsorted(second["values"], shared)]


def setdiff1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> Tensor:
    """The distinct elements of `ar1` that are not in `ar2`: ascending or, with `assume_unique`, in their own order."""
    first, second = tensors(ar1, ar2)
    values: Tensor = first.reshape(-1) if assume_unique else unique(first)
    return values[isin(values, second, invert=True)]


def setxor1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> Tensor:
    """The distinct elements that are in just one of the two, in ascending order."""
    first, second = _in_one_dtype(ar1, ar2)
    return sort(concat([setdiff1d(first, second, assume_unique), setdiff1d(second, first, assume_unique)]))


def isin(
    element: Operand, test_elements: Operand, assume_unique: bool = False, invert: bool = False, *, kind: Any = None
) -> Tensor:
    """`assume_unique` and `kind` only say how to get the answer, which is the worker's choice."""
    x, table = tensors(element, test_elements)
    np.isin(np.zeros(1, x.dtype), np.zeros(1, table.dtype), kind=kind)
    return sets.isin(x, table, invert=invert) if table.size else full(x.shape, bool(invert), device=x.device)
