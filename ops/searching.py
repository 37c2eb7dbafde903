"""Ops that order elements or look for them. Only `sort` and `unique` give anything but indices, counts and masks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Result, define
from farhand.ops.rules import Input, as_meta, on_arrays, one_axis, shape_of
from farhand.ops.strides import slowest_first

INDEX: DType = np.dtype(np.int64)
_SHORT_LINE, _FEW = 8, 2048  # Below these lengths and sizes, NumPy's stable sorts are as quick as any.
_RADIX_LINE = 256  # From this length on, its radix sort is the quickest for narrow integers.
_SLAB, _FEWEST_LINES, _STRIP = 1 << 21, 8, 256  # Columns are turned so many elements, lines and rows at a time.


def sort_in_place(array: NDArray[Any], pieces: Sequence[NDArray[Any]]) -> None:
    """A stable sort along the last axis, of an array that is a copy of `pieces` joined along their first.

    The unstable sort is several times faster, and among real numbers only zeros and NaNs can show the difference.
    """
    kind, length = array.dtype.kind, array.shape[-1]
    if kind in "biu":
        return array.sort(stable=array.itemsize <= 2 and length >= _RADIX_LINE)
    if kind == "c" or array.itemsize == 2 or length < _SHORT_LINE or array.size < _FEW:
        return array.sort(stable=True)
    array.sort(stable=False)
    # Each line has as many of them as before, so a mask takes them line by line in both arrays.
    if (zeros := array == 0).any():
        array[zeros] = np.concatenate([piece[piece == 0] for piece in pieces])
    if np.isnan(array[..., -1]).any():
        array[np.isnan(array)] = np.concatenate([piece[np.isnan(piece)] for piece in pieces])


def stable_order(x: NDArray[Any]) -> NDArray[Any]:
    """A stable argsort along the last axis, from NumPy's quickest sort, of words that hold a key and then an index."""
    length = x.shape[-1]
    if x.dtype.kind == "c" or x.itemsize <= 2 or length < 2 * _SHORT_LINE or x.size < _FEW:
        return np.argsort(x, stable=True)
    words, index_bits = _keys(x), (length - 1).bit_length()
    dropped = max(0, int(words.max()).bit_length() + index_bits - 64)
    words >>= dropped
    words <<= index_bits
    words |= np.arange(length, dtype=np.uint64)
    words.sort(stable=False)
    is_exact = not dropped or (words[..., :-1] ^ words[..., 1:]).min() >> index_bits
    words &= (1 << index_bits) - 1
    order = words.view(INDEX)
    if is_exact:
        return order
    # Only elements that differ in the dropped bits alone can be out of order, and a merge sort is quick with so few.
    return np.take_along_axis(order, np.argsort(np.take_along_axis(x, order, -1), stable=True), -1)


def _keys(x: NDArray[Any]) -> NDArray[np.uint64]:
    """Integers from 0 up, in C order, that compare as the elements do in a sort."""
    if x.dtype.kind == "f":
        floats = np.add(x, 0, order="C")  # It leaves one kind of zero.
        floats[np.isnan(floats)] = np.abs(np.nan)
        x = floats.view(f"i{x.itemsize}")
        x ^= (x >> 8 * x.itemsize - 1) & np.iinfo(x.dtype).max  # A negative float's bits grow as it falls.
    keys: NDArray[np.uint64] = np.subtract(x, x.min(), dtype=np.uint64, casting="unsafe", order="C")
    return keys


def _ascending(xp: Any, x: Any, axis: int, stable: bool) -> Any:
    if xp is not np or not (stable or x.dtype.kind in "biu"):
        # Equal integers cannot be told apart.
        return xp.sort(x, axis=axis, stable=stable and not xp.isdtype(x.dtype, "integral"))
    order = slowest_first(x.strides)
    inner = math.prod(x.shape[each] for each in order[order.index(axis % x.ndim) + 1 :])
    length = x.shape[axis]
    if inner >= _FEWEST_LINES and x.size >= _FEW * 16 and _STRIP // 8 <= length <= _SLAB // _FEWEST_LINES:
        in_order = x.transpose(order)
        found = _sorted_columns(in_order.reshape(-1, length, inner))
        return found.reshape(in_order.shape).transpose(np.argsort(order))
    result = x.copy("K")
    sort_in_place(result.swapaxes(axis, -1), [x.swapaxes(axis, -1)])
    return result


def _sorted_columns(stack: NDArray[Any]) -> NDArray[Any]:
    """Sorts each matrix's columns. NumPy gathers one at a time, and so misses the cache at every element."""
    _, length, count = stack.shape
    width = min(count, max(_FEWEST_LINES, min(_SLAB // length, 64), _SLAB // 64 // length))
    depth = min(len(stack), max(1, _SLAB // 64 // (width * length)))
    result = np.empty(stack.shape, stack.dtype)
    scratch = np.empty((depth, width, length + 8), stack.dtype)[..., :length]  # The gap spreads lines over the cache.
    strips = [slice(start, start + _STRIP) for start in range(0, length, _STRIP)]
    for at, first in itertools.product(range(0, len(stack), depth), range(0, count, width)):
        source, target = (x[at : at + depth, :, first : first + width].swapaxes(1, 2) for x in (stack, result))
        lines = scratch[: len(source), : source.shape[1]]
        for strip in strips:
            lines[..., strip] = source[..., strip]
        sort_in_place(lines, [source])
        for strip in strips:
            target[..., strip] = lines[..., strip]
    return result


def _sort(xp: Any, x: Any, *, axis: int, descending: bool, stable: bool) -> Any:
    if not descending:
        return _ascending(xp, x, axis, stable)
    # NumPy sorts upward only. Flipping first as well keeps equal elements in their order.
    return xp.flip(_ascending(xp, xp.flip(x, axis=axis), axis, stable), axis=axis)


def _sort_rule(x: Meta, *, axis: int, **_: bool) -> Result:
    one_axis(axis, x.ndim)
    return x.shape, x.dtype


def _sort_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: int, descending: bool, stable: bool) -> tuple[Any]:
    ranks = xp.argsort(xp.argsort(x, axis=axis, descending=descending), axis=axis)
    return (xp.take_along_axis(g, ranks, axis=axis),)


def _order(xp: Any, x: Any, axis: int, stable: bool) -> Any:
    if xp is not np or not stable or x.size < _FEW:
        return xp.argsort(x, axis=axis, stable=stable)
    return np.ascontiguousarray(stable_order(x.swapaxes(axis, -1)).swapaxes(axis, -1))


def _argsort(xp: Any, x: Any, *, axis: int, descending: bool, stable: bool) -> Any:
    x = xp.asarray(x)
    if not descending or not x.ndim:
        return _order(xp, x, axis, stable)
    return x.shape[axis] - 1 - xp.flip(_order(xp, xp.flip(x, axis=axis), axis, stable), axis=axis)


def _argsort_rule(x: Meta, *, axis: int, **_: bool) -> Result:
    shape = x.shape or (1,)
    one_axis(axis, len(shape))
    return shape, INDEX


def _nonzero_rule(x: Meta) -> list[Result]:
    if x.ndim == 0:
        raise ValueError("nonzero needs at least one dimension; reshape a 0-d array to (1,)")
    return [(None, INDEX)] * x.ndim


def _searchsorted(xp: Any, x1: Any, x2: Any, sorter: Any = None, *, side: str) -> Any:
    return xp.searchsorted(x1, x2, side=side, sorter=sorter)


def _searchsorted_rule(x1: Meta, x2: Meta, sorter: Meta | None = None, *, side: str) -> Result:
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    if x1.ndim != 1:
        raise ValueError(f"searchsorted searches a vector, not an array of shape {x1.shape}")
    if sorter is not None:
        if sorter.ndim != 1 or sorter.dtype.kind not in "iu":
            raise TypeError(f"searchsorted: the sorter must be a vector of integers, not {sorter}")
        if sorter.shape != x1.shape:
            raise ValueError(f"searchsorted: a sorter of shape {sorter.shape} cannot order shape {x1.shape}")
    return x2.shape, INDEX


def _isin_rule(x1: Input, x2: Input, *, invert: bool) -> Result:
    as_meta(x1), as_meta(x2)
    return shape_of(x1), np.dtype(bool)


def _unique(xp: Any, x: Any, *, parts: str) -> Any:
    """`parts` completes the name of one of the standard's four functions."""
    if parts == "values":
        values = xp.unique_values(x)  # NumPy leaves these alone unsorted, for some dtypes.
        is_sorted = xp is np and values.dtype.kind == "f" and (values[:-1] < values[1:]).all()
        return [values if is_sorted else xp.sort(values, stable=False)]
    if parts == "inverse" and xp is np and x.dtype.kind in "fc" and np.isnan(x).any():
        # Each NaN is a value of its own. This numbers them in order, where the quicker sort's order goes by processor.
        values, _, inverse, _ = np.unique_all(x)
        return [values, inverse]
    return getattr(xp, f"unique_{parts}")(x)


def _unique_rule(x: Meta, *, parts: str) -> list[Result]:
    each: Result = (None, INDEX)
    inverse: Result = (x.shape, INDEX)
    others = {"values": [], "counts": [each], "inverse": [inverse], "all": [each, inverse, each]}
    return [(None, x.dtype), *others[parts]]


def _unique_gradient(xp: Any, g: Any, y: Any, x: Any, *, parts: str) -> tuple[Any]:
    """Equal elements share their value's gradient evenly."""
    _, _, inverse, counts = y if parts == "all" else xp.unique_all(x)
    g = g if parts == "values" else g[0]
    return (xp.take(g / xp.astype(counts, g.dtype), inverse),)


sort = on_arrays("sort", _sort, _sort_rule, gradient=_sort_gradient, pattern="sort")
argsort = on_arrays("argsort", _argsort, _argsort_rule, gradient=NOT_DIFFERENTIABLE, pattern="sort")
nonzero = on_arrays("nonzero", None, _nonzero_rule, gradient=NOT_DIFFERENTIABLE, pattern="nonzero")
searchsorted = on_arrays(
    "searchsorted", _searchsorted, _searchsorted_rule, gradient=NOT_DIFFERENTIABLE, pattern="look up"
)
isin = define("isin", None, _isin_rule, gradient=NOT_DIFFERENTIABLE, gives_scalars=False, pattern="look up")
unique = on_arrays("unique", _unique, _unique_rule, gradient=_unique_gradient, gives_scalars=False, pattern="unique")
