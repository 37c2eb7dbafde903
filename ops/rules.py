"""The pieces from which result rules are made.

Shapes are worked out here, so that an error can quote them. Dtypes come from running NumPy on one-element samples, so
that its promotion rules are not written down a second time.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.exceptions import AxisError

from farhand.ops.base import DType, Meta, Op, Result, Scalar, Shape, define, meta

Input = Meta | Scalar
Axes = int | tuple[int, ...]

_MAX_NDIM = 64


def as_meta(x: Input) -> Meta:
    """Treats a scalar as the 0-d array that NumPy would make of it."""
    if isinstance(x, Meta):
        return x
    dtype = np.asarray(x).dtype
    if dtype.hasobject:
        raise OverflowError(f"the Python integer {x} does not fit any integer dtype")
    return meta((), dtype)


def on_arrays(
    name: str, kernel: Callable[..., Any] | None, rule: Callable[..., Result | list[Result]], **traits: Any
) -> Op:
    """Defines an op that has no special treatment of scalars, so its rule sees only Metas."""
    return define(name, kernel, lambda *inputs, **attrs: rule(*map(as_meta, inputs), **attrs), **traits)


def shape_of(x: Input) -> Shape:
    return x.shape if isinstance(x, Meta) else ()


def new_shape(shape: Shape) -> Shape:
    """Checks a shape that the user asked for."""
    if len(shape) > _MAX_NDIM:
        raise ValueError(f"a shape has at most {_MAX_NDIM} dimensions, but this one has {len(shape)}")
    if shape and min(shape) < 0:
        raise ValueError(f"the shape {shape} has a negative dimension")
    if math.prod(shape) > sys.maxsize:
        raise ValueError(f"the shape {shape} has more elements than an array can hold")
    return shape


def broadcast(name: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` stretch to."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, -len(shape)):
            if result[axis] == 1:
                result[axis] = length
            elif length not in (1, result[axis]):
                raise ValueError(f"{name}: shapes {' and '.join(map(str, shapes))} cannot be broadcast together")
    return tuple(result)


def stretches(shape: Shape, target: Shape) -> bool:
    """Whether `shape` broadcasts to exactly `target`."""
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(have in (1, want) for have, want in pairs)


def one_axis(axis: Axes, ndim: int) -> int:
    """Counts an axis from the front."""
    if not isinstance(axis, int):
        raise TypeError(f"the axis must be one integer, not {axis!r}")
    if not -ndim <= axis < ndim:
        raise AxisError(axis, ndim)
    return axis % ndim


def many_axes(axis: Axes | None, ndim: int) -> tuple[int, ...]:
    """Counts distinct axes from the front. None means all of them."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([one_axis(one, ndim) for one in (axis if isinstance(axis, tuple) else (axis,))])
    if len(set(axes)) < len(axes):
        raise ValueError(f"the axes {axis} name the same axis twice")
    return axes


@functools.cache
def one(dtype: DType) -> np.ndarray[Any, Any]:
    """A one-element sample of a dtype."""
    return np.ones(1, dtype)


def _sample(x: Input) -> Any:
    if isinstance(x, Meta | np.generic):
        return one(x.dtype)
    # Python scalars stay as they are, since they promote weakly. Only an int's value can be out of range.
    return x if isinstance(x, int) else type(x)(1)


def probe(name: str, function: Callable[..., Any], *inputs: Input) -> DType:
    """The dtype that the NumPy `function` gives for such inputs."""
    try:
        with np.errstate(all="ignore"):
            result = function(*map(_sample, inputs))
    except TypeError:
        if all(isinstance(x, int) for x in inputs):
            for x in inputs:
                as_meta(x)  # An integer that fits no dtype is the likelier cause.
        kinds = " and ".join(str(x.dtype) if isinstance(x, Meta) else type(x).__name__ for x in inputs)
        raise TypeError(f"{name} is not defined for {kinds}; convert with astype first") from None
    dtype: DType = result.dtype if isinstance(result, np.ndarray) else as_meta(result).dtype
    return dtype


def check_fits(value: Input, dtype: DType) -> None:
    """Raises if NumPy would refuse to store this Python scalar in `dtype`."""
    if type(value) is complex and dtype.kind in "iuf":
        raise TypeError(f"the complex number {value} cannot be stored as {dtype}")
    if type(value) is int:
        with np.errstate(all="ignore"):
            try:
                dtype.type(value)
            except OverflowError:
                raise OverflowError(f"Python integer {value} out of bounds for {dtype}") from None


def unbroadcast(xp: Any, g: Any, like: Any) -> Any:
    """Sums a gradient over the axes along which the operand `like` was stretched, which leaves it in that shape."""
    shape, given = getattr(like, "shape", ()), g.shape
    if given == shape:
        return g
    extra = len(given) - len(shape)
    stretched = [axis for axis, length in enumerate(shape, extra) if length != given[axis]]
    total = xp.sum(g, axis=(*range(extra), *stretched), keepdims=not extra)
    return total if total.shape == shape else xp.reshape(total, shape)


def from_partials(*partials: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of an op that broadcasts, from one `partial(xp, g, result, *operands)` for each operand.

    Each gives its operand's gradient in the result's shape, and is called only if that is needed.
    """

    def gradient(xp: Any, g: Any, result: Any, *operands: Any) -> list[Callable[[], Any]]:
        def one(partial: Callable[..., Any], operand: Any) -> Any:
            return unbroadcast(xp, partial(xp, g, result, *operands), operand)

        return [functools.partial(one, *pair) for pair in zip(partials, operands, strict=True)]

    return gradient
