"""Slopes and areas of sampled functions, and phases without jumps."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, along, as_axes, as_tensors
from farhand._numpy.arranging.arrays import shape
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import many_axes, one_axis


def _lying_along(line: Tensor, axis: int, ndim: int) -> Tensor:
    return xp.reshape(line, (-1, *[1] * (ndim - 1 - axis)))


def _gaps(f: Tensor, axis: int, spacing: Any) -> Any:
    """One number if the samples are known to be evenly spaced, and otherwise the distance from each to the next."""
    if not (given := shape(spacing)):
        return as_tensors(spacing)[0] if isinstance(spacing, Operators) else spacing
    if given != (f.shape[axis],):
        raise ValueError(f"gradient: coordinates of shape {given} do not fit axis {axis} of shape {f.shape}")
    places = as_tensors(spacing)[0] if isinstance(spacing, Operators) else np.asarray(spacing)
    gaps = np.diff(places.astype(np.float64) if places.dtype.kind in "iu" else places)
    if isinstance(gaps, np.ndarray) and np.all(gaps == gaps[0]):
        return gaps[0]
    return _lying_along(as_tensors(f, gaps)[1], axis, f.ndim)


def _even_slopes(f: Tensor, axis: int, gap: Any, edge_order: int) -> list[Tensor]:
    def at(index: int) -> Tensor:
        return f[along(axis, index, index + 1 or None)]

    inner = (f[along(axis, 2, None)] - f[along(axis, None, -2)]) / (2.0 * gap)
    if edge_order == 1:
        return [(at(1) - at(0)) / gap, inner, (at(-1) - at(-2)) / gap]
    first = at(0) * (-1.5 / gap) + at(1) * (2.0 / gap) - at(2) * (0.5 / gap)
    return [first, inner, at(-3) * (0.5 / gap) - at(-2) * (2.0 / gap) + at(-1) * (1.5 / gap)]


def _uneven_slopes(f: Tensor, axis: int, gaps: Tensor, edge_order: int) -> list[Tensor]:
    """The slope of the parabola through each sample and its two neighbours."""

    def at(index: int) -> Tensor:
        return f[along(axis, index, index + 1 or None)]

    def end_of_parabola(end: Tensor, middle: Tensor, far: Tensor, near: Tensor, beyond: Tensor) -> Tensor:
        span = near + beyond
        return (
            middle * (span / (near * beyond)) - end * ((near + span) / (near * span)) - far * (near / (beyond * span))
        )

    left, right = gaps[:-1], gaps[1:]
    centres = f[along(axis, 1, -1)]
    # With even gaps a sample has no part in its own slope, even if it is not finite.
    centres = xp.where(xp.all(gaps == gaps[0]) & ~xp.isfinite(centres), 0, centres)
    inner = f[along(axis, None, -2)] * (-right / (left * (left + right))) + centres * ((right - left) / (left * right))
    inner = inner + f[along(axis, 2, None)] * (left / (right * (left + right)))
    if edge_order == 1:
        return [(at(1) - at(0)) / gaps[:1], inner, (at(-1) - at(-2)) / gaps[-1:]]
    first = end_of_parabola(at(0), at(1), at(2), gaps[:1], gaps[1:2])
    return [first, inner, -end_of_parabola(at(-1), at(-2), at(-3), gaps[-1:], gaps[-2:-1])]


def gradient(f: Operand, *varargs: Operand, axis: Ints | None = None, edge_order: int = 1) -> Any:
    """The slope of samples along each of the given axes, or of all: one tensor for one axis, and otherwise a tuple.

    `varargs` is one spacing for all the axes, or for each a spacing or the samples' coordinates. Inside, the
    differences are central. At the ends they are one-sided, of order `edge_order`. `fh.grad` differentiates functions.
    """
    x = as_tensors(f, *[spacing for spacing in varargs if isinstance(spacing, Operators)])[0]
    axes = many_axes(as_axes(axis), x.ndim)
    if len(varargs) < 2 and not any(map(shape, varargs)):
        varargs = (varargs or (1.0,)) * len(axes)
    if len(varargs) != len(axes):
        raise TypeError(f"gradient takes one spacing, or one for each of the axes {axes}, but got {len(varargs)}")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: edge_order must be 1 or 2, not {edge_order!r}")
    x = x.astype(np.float64) if x.dtype.kind in "iu" else x
    slopes = []
    for one, spacing in zip(axes, varargs, strict=True):
        if x.shape[one] <= edge_order:
            raise ValueError(f"gradient needs {edge_order + 1} samples along axis {one}, but the shape is {x.shape}")
        gaps = _gaps(x, one, spacing)
        parts = (_uneven_slopes if shape(gaps) else _even_slopes)(x, one, gaps, edge_order)
        slopes.append(xp.concat([part.astype(x.dtype, copy=False) for part in parts], axis=one))
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Operand, x: Operand | None = None, dx: Operand = 1.0, axis: int = -1) -> Tensor:
    """The area under the straight lines between samples, which are at the coordinates `x` or else `dx` apart."""
    heights, *places = as_tensors(y, *[] if x is None else [x])
    own, widths = one_axis(operator.index(axis), heights.ndim), dx
    if places and places[0].ndim == 1:
        widths = _lying_along(xp.diff(places[0]), own, heights.ndim)
    elif places:
        widths = xp.diff(places[0], axis=axis)
    sides = heights[along(own, 1, None)] + heights[along(own, None, -1)]
    return (sides * widths / 2.0).sum(axis)


def unwrap(p: Operand, discont: float | None = None, axis: int = -1, *, period: float = 2 * math.pi) -> Tensor:
    """`p` with whole periods added, so that no step along the axis exceeds both `discont` and half of `period`."""
    [x] = as_tensors(p)
    steps = xp.diff(x, axis=axis)
    axis = one_axis(operator.index(axis), x.ndim)
    dtype = np.result_type(steps.dtype, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    lowest = -half  # Unsigned integers refuse it, as they should, since their steps wrap.
    wrapped = (steps - lowest) % period + lowest
    if 2 * half == period:  # A step of just half a period keeps its sign.
        wrapped = xp.where((wrapped == lowest) & (steps > 0), half, wrapped)
    jumps = xp.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    rest = x[along(axis, 1, None)] + jumps.cumsum(axis)
    return xp.concat([part.astype(dtype, copy=False) for part in (x[along(axis, None, 1)], rest)], axis=axis)
