"""Ops that rearrange or join arrays without changing their elements."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from farhand.ops.base import Meta, Result, Shape
from farhand.ops.rules import Axes, many_axes, new_shape, on_arrays, one_axis, stretches


def _reshape_rule(x: Meta, *, shape: Shape) -> Result:
    known = math.prod([n for n in shape if n >= 0])
    unknowns = sum(n < 0 for n in shape)
    if unknowns > 1:
        raise ValueError(f"reshape: the shape {shape} leaves more than one dimension unknown")
    if (known == 0 or x.size % known) if unknowns else known != x.size:
        raise ValueError(f"cannot reshape an array of shape {x.shape} ({x.size} elements) to {shape}")
    return new_shape(tuple([n if n >= 0 else x.size // known for n in shape])), x.dtype


def _permute_dims(xp: Any, x: Any, *, axes: tuple[int, ...] | None) -> Any:
    """None reverses the axes."""
    return xp.permute_dims(x, tuple(reversed(range(x.ndim))) if axes is None else axes)


def _permute_dims_rule(x: Meta, *, axes: tuple[int, ...] | None) -> Result:
    if axes is None:
        return x.shape[::-1], x.dtype
    if len(axes) != x.ndim:
        raise ValueError(f"permute_dims: {axes} does not list each axis of shape {x.shape} once")
    return tuple([x.shape[axis] for axis in many_axes(axes, x.ndim)]), x.dtype


def _matrix_transpose_rule(x: Meta) -> Result:
    if x.ndim < 2:
        raise ValueError(f"a matrix transpose needs at least two dimensions, but the shape is {x.shape}")
    return (*x.shape[:-2], x.shape[-1], x.shape[-2]), x.dtype


def _moveaxis_rule(x: Meta, *, source: tuple[int, ...], destination: tuple[int, ...]) -> Result:
    sources, destinations = many_axes(source, x.ndim), many_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: source {source} and destination {destination} differ in length")
    shape = [n for axis, n in enumerate(x.shape) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources, strict=True)):
        shape.insert(to, x.shape[axis])
    return tuple(shape), x.dtype


def _squeeze_rule(x: Meta, *, axis: tuple[int, ...]) -> Result:
    axes = many_axes(axis, x.ndim)
    if any(x.shape[index] != 1 for index in axes):
        raise ValueError(f"squeeze: axes {axis} of shape {x.shape} must all have length 1")
    return tuple([n for index, n in enumerate(x.shape) if index not in axes]), x.dtype


def _expand_dims_rule(x: Meta, *, axis: tuple[int, ...]) -> Result:
    shape = list(x.shape)
    for index in sorted(many_axes(axis, x.ndim + len(axis))):
        shape.insert(index, 1)
    return new_shape(tuple(shape)), x.dtype


def _flip(xp: Any, x: Any, *, axis: Axes | None) -> Any:
    # NumPy turns a flipped 0-d array into a scalar, which a write could not go through.
    return xp.flip(x, axis=axis) if getattr(x, "ndim", 0) else x


def _flip_rule(x: Meta, *, axis: Axes | None) -> Result:
    many_axes(axis, x.ndim)
    return x.shape, x.dtype


def _broadcast_to_rule(x: Meta, *, shape: Shape) -> Result:
    if not stretches(x.shape, new_shape(shape)):
        raise ValueError(f"cannot broadcast shape {x.shape} to {shape}")
    return shape, x.dtype


def _common_dtype(name: str, arrays: tuple[Meta, ...]) -> np.dtype[Any]:
    if not arrays:
        raise ValueError(f"{name} needs at least one array")
    return np.result_type(*{x.dtype for x in arrays})


def _concat_rule(*arrays: Meta, axis: int | None) -> Result:
    dtype = _common_dtype("concat", arrays)
    if axis is None:
        return (sum(x.size for x in arrays),), dtype
    first = arrays[0].shape
    if not first:
        raise ValueError("concat cannot join arrays of shape (); use stack")
    axis = one_axis(axis, len(first))
    before, after = first[:axis], first[axis + 1 :]
    for x in arrays:
        if x.ndim != len(first) or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
            raise ValueError(f"concat: shapes {first} and {x.shape} may differ only along axis {axis}")
    return (*before, sum(x.shape[axis] for x in arrays), *after), dtype


def _stack_rule(*arrays: Meta, axis: int) -> Result:
    dtype = _common_dtype("stack", arrays)
    first = arrays[0].shape
    for x in arrays:
        if x.shape != first:
            raise ValueError(f"stack needs arrays of one shape, but got {first} and {x.shape}")
    axis = one_axis(axis, len(first) + 1)
    return (*first[:axis], len(arrays), *first[axis:]), dtype


def _repeat(xp: Any, x: Any, counts: Any, *, axis: int, total: int | None) -> Any:
    if getattr(counts, "dtype", None) == xp.uint64:  # NumPy refuses to narrow these by itself.
        counts = xp.astype(counts, xp.int64)
    return xp.repeat(x, counts, axis=axis)


def _repeat_rule(x: Meta, counts: Meta, *, axis: int, total: int | None) -> Result:
    """`total` is the new length of the axis, if the client knows it."""
    if counts.dtype.kind not in "biu":
        raise TypeError(f"repeat needs integer counts, not {counts.dtype}")
    if counts.shape not in ((), (1,), (x.shape[axis],)):
        raise ValueError(f"repeat: counts of shape {counts.shape} do not fit axis {axis} of shape {x.shape}")
    return None if total is None else new_shape((*x.shape[:axis], total, *x.shape[axis + 1 :])), x.dtype


reshape = on_arrays("reshape", lambda xp, x, *, shape: xp.reshape(x, shape), _reshape_rule, view=True)
permute_dims = on_arrays("permute_dims", _permute_dims, _permute_dims_rule, view=True)
matrix_transpose = on_arrays("matrix_transpose", None, _matrix_transpose_rule, view=True)
moveaxis = on_arrays("moveaxis", None, _moveaxis_rule, view=True)
squeeze = on_arrays("squeeze", None, _squeeze_rule, view=True)
expand_dims = on_arrays("expand_dims", None, _expand_dims_rule, view=True)
flip = on_arrays("flip", _flip, _flip_rule, view=True)
broadcast_to = on_arrays("broadcast_to", None, _broadcast_to_rule, view=True)
concat = on_arrays("concat", lambda xp, *arrays, axis: xp.concat(arrays, axis=axis), _concat_rule)
stack = on_arrays("stack", lambda xp, *arrays, axis: xp.stack(arrays, axis=axis), _stack_rule)
repeat = on_arrays("repeat", _repeat, _repeat_rule)
