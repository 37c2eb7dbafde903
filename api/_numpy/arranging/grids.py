"""Grids of indices and coordinates, and evenly spaced numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._guards import guarded
from farhand._namespace._arguments import DeviceLike, as_dtype, as_tensors
from farhand._namespace._assembly import ramp, replaced
from farhand._numpy.arranging import arrays
from farhand._numpy.arranging.arrays import placed, with_ndim
from farhand._numpy.statistics.arguments import as_known
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor


def _on_axis(line: Tensor, axis: int, ndim: int) -> Tensor:
    return xp.reshape(line, replaced((1,) * ndim, axis, line.size))


def indices(
    dimensions: Sequence[int], dtype: DTypeLike = int, sparse: bool = False, *, device: DeviceLike | None = None
) -> Any:
    """Each element's index along each axis of a grid, stacked. With `sparse`, a tuple that broadcasts to that."""
    shape = xp.broadcast_shapes(tuple(dimensions))
    with placed(device):
        lines = tuple([_on_axis(xp.arange(n, dtype=dtype), axis, len(shape)) for axis, n in enumerate(shape)])
        if sparse:
            return lines
        return xp.stack(xp.broadcast_arrays(*lines)) if lines else xp.zeros(0, dtype=dtype)


def fromfunction(
    function: Callable[..., Any],
    shape: Sequence[int],
    *,
    dtype: DTypeLike = float,
    device: DeviceLike | None = None,
    **kwargs: Any,
) -> Any:
    """`function(*indices(shape), **kwargs)`. It is called once, on the client, with a tensor for each axis."""
    with placed(device):
        grids = xp.meshgrid(*[xp.arange(n, dtype=dtype) for n in xp.broadcast_shapes(tuple(shape))], indexing="ij")
        return function(*grids, **kwargs)


def ix_(*args: Operand) -> tuple[Tensor, ...]:
    """The key that picks every combination of these vectors of indices or bools, one for each axis."""
    lines = as_tensors(*[np.zeros(0, int) if isinstance(x, list | tuple) and not x else x for x in args])
    if any(x.ndim != 1 for x in lines):
        raise ValueError(f"ix_ takes vectors, not shapes {[x.shape for x in lines]}")
    lines = [xp.nonzero(x)[0] if x.dtype.kind == "b" else x for x in lines]
    return tuple([_on_axis(x, axis, len(lines)) for axis, x in enumerate(lines)])


def meshgrid(*xi: Operand, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> tuple[Tensor, ...]:
    lines = as_tensors(*xi)
    if not sparse or indexing not in ("xy", "ij"):
        return xp.meshgrid(*lines, indexing=indexing)
    axes = [1, 0, *range(2, len(lines))] if indexing == "xy" and len(lines) > 1 else range(len(lines))
    grids = [_on_axis(x, axis, len(lines)) for x, axis in zip(lines, axes, strict=True)]
    return tuple([x.copy() if copy else x for x in grids])


def _inexact(*operands: Any) -> list[Tensor]:
    """In one floating dtype, for which Python's numbers count weakly."""
    tensors = as_tensors(*operands)
    kinds = [x if type(x) in (int, float, complex) else made.dtype for x, made in zip(operands, tensors, strict=True)]
    return [x.astype(np.result_type(*kinds, 1.0), copy=False) for x in tensors]


def _spaced(start: Tensor, stop: Tensor, num: int, endpoint: bool) -> Tensor:
    """Along a new first axis."""
    if start.ndim == stop.ndim == 0:
        return xp.linspace(start, stop, num, endpoint=endpoint)
    if operator.index(num) < 0:
        raise ValueError(f"the number of samples must not be negative, but is {num}")
    points = ramp(start, stop, num, num - bool(endpoint))
    if endpoint and num > 1:
        points[-1] = stop
    return points


def _finished(points: Tensor, axis: int, dtype: DTypeLike | None) -> Tensor:
    points = points if axis == 0 else xp.moveaxis(points, 0, axis)
    return points if dtype is None else points.astype(dtype, copy=False)


def linspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Any:
    with placed(device):
        first, last = _inexact(start, stop)
        points, steps = _spaced(first, last, num, endpoint), num - bool(endpoint)
        points = _finished(xp.floor(points) if as_dtype(dtype).kind in "iu" else points, axis, dtype)
        return (points, (last - first) / steps if steps > 0 else math.nan) if retstep else points


def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`base` to the powers of `num` evenly spaced numbers from `start` to `stop`, which lie along `axis`."""
    with placed(base.device if device is None and isinstance(base, Operators) else device):
        first, last = _inexact(start, stop)
        powers = _spaced(with_ndim(first, arrays.ndim(base)), last, num, endpoint)
        return _finished(xp.pow(base, powers), axis, dtype)


def geomspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    dtype: DTypeLike | None = None,
    axis: int = 0,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    """`num` numbers from `start` to `stop` along `axis`, each a constant multiple of the one before."""
    problem = "geomspace cannot start or stop at zero"
    start, stop = (guarded(end, as_known(end) != 0, problem) for end in (start, stop))
    with placed(device):
        first, last = as_tensors(start, stop)
        inner = np.result_type(first.dtype, last.dtype, as_dtype(dtype), 1.0)
        first, last = first.astype(inner, copy=False), last.astype(inner, copy=False)
        direction = xp.sign(first)
        first, last = first / direction, last / direction
        points = 10.0 ** _spaced(xp.log10(first), xp.log10(last), num, endpoint)
        if num > 0:
            points[0] = first
        if num > 1 and endpoint:
            points[-1] = last
        return _finished(points * direction, axis, dtype)
