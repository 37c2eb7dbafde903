"""Copies of a tensor with slices put in, left out or picked."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, along, as_tensors
from farhand._namespace._assembly import replaced
from farhand._numpy.arranging.arrays import with_ndim
from farhand._numpy.pointwise.outputs import stored
from farhand._numpy.statistics.arguments import on_host
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import manipulation
from farhand.ops.rules import one_axis

_FEW = 16  # So many gaps are quicker to leave out by joining what lies between them.


def _flat_or_along(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    return (xp.reshape(x, -1), 0) if axis is None else (x, one_axis(operator.index(axis), x.ndim))


def _at(axis: int, part: Any) -> tuple[Any, ...]:
    return *[slice(None)] * axis, part


def _as_indices(name: str, x: Tensor, obj: Any, length: int, last: int) -> Any:
    """A mask, or integers from 0 to `last`. Those of a tensor are checked where they are used."""
    indices = np.asarray(obj) if on_host(obj) else as_tensors(x, obj)[1]
    if indices.dtype.kind == "b":
        return indices
    if indices.dtype.kind not in "iu" and (indices.size or hasattr(obj, "dtype")):
        raise IndexError(f"{name} needs integer indices or a mask, not {indices.dtype}")
    indices = indices.astype(np.int64)
    if isinstance(indices, np.ndarray) and (wrong := indices[(indices < -length) | (indices > last)]).size:
        raise IndexError(f"{name}: index {wrong[0]} is out of bounds for an axis of length {length}")
    return np.where(indices < 0, np.where(indices < -length, last - indices, indices + length), indices)


def delete(arr: Operand, obj: Operand | slice, axis: int | None = None) -> Tensor:
    """A copy without the slices that indices, a slice or a mask pick along an axis, or of the flattened tensor.

    If `obj` is a tensor, the result's shape depends on the data.
    """
    remote: list[Any] = [] if on_host(obj) else [obj]
    x, axis = _flat_or_along(as_tensors(arr, *remote)[0], axis)
    length = x.shape[axis]
    gone: Any = range(length)[obj] if isinstance(obj, slice) else _as_indices("delete", x, obj, length, length - 1)
    if isinstance(gone, range) and abs(gone.step) == 1:
        ends = sorted([gone[0], gone[-1]]) if gone else [0, -1]
        return xp.concat([x[along(axis, None, ends[0])], x[along(axis, ends[1] + 1, None)]], axis=axis)
    is_mask = not isinstance(gone, range) and gone.dtype.kind == "b"
    if is_mask and gone.shape != (length,):
        raise ValueError(f"delete: a mask of shape {gone.shape} does not fit axis {axis} of shape {x.shape}")
    if isinstance(gone, np.ndarray):
        gone = np.flatnonzero(gone) if is_mask else np.unique(gone)
    if not isinstance(gone, Tensor) and len(gone) <= _FEW:
        between = itertools.pairwise([-1, *sorted(map(int, gone)), length])
        return xp.concat([x[along(axis, after + 1, before)] for after, before in between], axis=axis)
    kept = xp.ones(length, dtype=np.bool, device=x.device)
    kept[obj if isinstance(obj, slice) else gone] = False
    if isinstance(gone, Tensor):
        return x[_at(axis, kept)]
    return apply(manipulation.repeat, x, kept, axis=axis, total=length - len(gone))  # Unlike a mask's, a known shape.


def insert(arr: Operand, obj: Operand | slice, values: Operand, axis: int | None = None) -> Tensor:
    """A copy with `values`, in its dtype, before the given indices along an axis or of the flattened tensor."""
    remote: list[Any] = [each for each in (obj, values) if not on_host(each)]
    x, axis = _flat_or_along(as_tensors(arr, *remote)[0], axis)
    length, new = x.shape[axis], xp.asarray(values, dtype=x.dtype, device=x.device if on_host(values) else None)
    places = _as_indices(
        "insert", x, np.arange(*obj.indices(length)) if isinstance(obj, slice) else obj, length, length
    )
    if places.ndim > 1 or (places.dtype.kind == "b" and not places.ndim):
        raise ValueError(f"insert takes one index, or a vector of indices or bools, not shape {places.shape}")
    places = np.nonzero(places)[0] if places.dtype.kind == "b" else places
    if places.size == 1:  # All the values go there, and after a plain integer their first axis counts them.
        new = with_ndim(new, x.ndim) if places.ndim else xp.moveaxis(with_ndim(new, x.ndim), 0, axis)
        places = np.broadcast_to(places, new.shape[axis])
    count = places.shape[0]
    if isinstance(places, np.ndarray) and count and new.ndim <= x.ndim and np.all(places == places[0]):
        middle, at = xp.broadcast_to(new, replaced(x.shape, axis, count)), int(places[0])
        return xp.concat([x[along(axis, None, at)], middle, x[along(axis, at, None)]], axis=axis)
    [_, places] = as_tensors(x, places)
    places = places + xp.argsort(xp.argsort(places))  # Each is pushed on by those before it.
    result = xp.zeros(replaced(x.shape, axis, length + count), dtype=x.dtype, device=x.device)
    is_old = xp.ones(length + count, dtype=np.bool, device=x.device)
    is_old[places] = False
    result[_at(axis, places)] = new
    result[_at(axis, is_old)] = x
    return result


def resize(a: Operand, new_shape: Ints) -> Tensor:
    """A tensor of another shape, filled row by row with the elements of `a`, which repeat if there are too few."""
    flat, shape = xp.reshape(as_tensors(a)[0], -1), xp.broadcast_shapes(new_shape)
    if not flat.size:
        return xp.zeros(shape, dtype=flat.dtype, device=flat.device)
    copies, rest = divmod(math.prod(shape), flat.size)
    whole = [flat] * copies if copies <= _FEW else [xp.tile(flat, copies)]
    return xp.reshape(xp.concat([*whole, flat[:rest]]), shape)


def compress(condition: Operand, a: Operand, axis: int | None = None, out: Any = None) -> Any:
    """The slices along an axis, or the elements, where the vector `condition` is true. It may be too short."""
    x, mask = as_tensors(a, condition)
    if mask.ndim != 1:
        raise ValueError(f"compress: the condition must be a vector, but has shape {mask.shape}")
    x, axis = _flat_or_along(with_ndim(x, 1), axis)
    if len(mask) > x.shape[axis]:
        return stored("compress", xp.take(x, xp.nonzero(mask)[0], axis=axis), out)
    return stored("compress", x[along(axis, None, len(mask))][_at(axis, mask.astype(np.bool, copy=False))], out)


def extract(condition: Operand, arr: Operand) -> Tensor:
    """The elements where `condition` is true, with both flattened. How many there are depends on the data."""
    x, mask = as_tensors(arr, condition)
    picked: Tensor = compress(xp.reshape(mask, -1), x)
    return picked


def take_along_axis(arr: Operand, indices: Operand, axis: int | None = -1) -> Tensor:
    return xp.take_along_axis(arr, indices, axis=axis)
