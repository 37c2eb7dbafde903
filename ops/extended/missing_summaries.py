"""Reductions as summaries that combine, so that they can go tile by tile, block by block, or along a moving window.

A summary is some arrays of one shape: that of what it sums up, with length 1 along the reduced axes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape

Summary = Sequence[NDArray[Any]]
Box = tuple[slice, ...]

# Changing these changes how sums round.
TILE_BYTES = 1 << 19
_RUN = 2048  # So many adjacent elements keep NumPy's loops quick.


class Task(NamedTuple):
    """One reduction of one array."""

    name: str
    shape: Shape
    axes: tuple[int, ...]
    given: DType
    result: DType
    correction: float = 0.0

    @property
    def length(self) -> int:
        """How many elements go into each result."""
        return math.prod([self.shape[axis] for axis in self.axes])


class Reducer(NamedTuple):
    summarize: Callable[[NDArray[Any], tuple[int, ...], Sequence[int]], Summary]  # Of a tile, its axes and its corner.
    combine: Callable[[Summary, Summary], Summary]
    finish: Callable[..., Any] = lambda result: result


def wide(dtype: DType) -> DType:
    """What to add up in. Half precision would overflow long before the result does."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype


def squared(x: Any) -> Any:
    return x.real**2 + x.imag**2 if x.dtype.kind == "c" else x * x


def _presence(x: NDArray[Any], task: Task | None = None) -> NDArray[Any] | None:
    """Which elements are not NaN. None stands for all of them, and for a task that does not skip any."""
    if x.dtype.kind not in "fc" or (task is not None and not task.name.startswith("nan")):
        return None
    present: NDArray[Any] = np.equal(x, x)
    return None if present.all() else present


def _filled(x: NDArray[Any], present: NDArray[Any] | None, fill: float) -> NDArray[Any]:
    if present is None:
        return x
    if fill or x.dtype.kind == "c":
        return np.where(present, x, x.dtype.type(fill))
    # `where` branches for each element, which takes several times as long where the gaps are scattered.
    kept: NDArray[Any] = np.multiply(x.view(f"i{x.itemsize}"), present).view(x.dtype)
    return kept


def without_nans(x: NDArray[Any], fill: float) -> NDArray[Any]:
    return _filled(x, _presence(x), fill)


def _along(ufunc: np.ufunc, x: NDArray[Any], axes: tuple[int, ...], dtype: DType) -> NDArray[Any]:
    return ufunc.reduce(x, axes, dtype, keepdims=True) if axes else x.astype(dtype, copy=False)


def _counted(flags: NDArray[Any], axes: tuple[int, ...], task: Task) -> NDArray[Any]:
    """In the narrowest integers that hold the task's count, since casting each flag would take most of the time."""
    dtype, length = np.min_scalar_type(task.length), math.prod([flags.shape[axis] for axis in axes])
    if length == flags.size:
        return np.full((1,) * flags.ndim, np.count_nonzero(flags), dtype)
    return _along(np.add, flags.view(np.uint8), axes, np.min_scalar_type(length)).astype(dtype, copy=False)


def _totals(x: NDArray[Any], present: Any, axes: tuple[int, ...], task: Task, dtype: DType) -> Summary:
    """The sum and the count."""
    total = _along(np.add, _filled(x, present, 0), axes, dtype)
    if present is not None:
        return total, _counted(present, axes, task)
    return total, np.full_like(total, x.size // total.size, np.min_scalar_type(task.length))


def _each(ufunc: np.ufunc) -> Callable[[Summary, Summary], Summary]:
    return lambda left, right: list(map(ufunc, left, right))


def _plain(ufunc: np.ufunc, task: Task) -> Reducer:
    return Reducer(lambda x, axes, _: [_along(ufunc, x, axes, task.result)], _each(ufunc))


def _sum(task: Task) -> Reducer:
    def summarize(x: NDArray[Any], axes: tuple[int, ...], _: Any) -> Summary:
        if task.given.kind == "b" and task.result.kind in "iu":
            return [_counted(x.view(np.uint8) != 0, axes, task)]  # A file's true bytes need not be 1.
        return [_along(np.add, _filled(x, _presence(x, task), 0), axes, wide(task.result))]

    return Reducer(summarize, _each(np.add))


def _product(task: Task) -> Reducer:
    """As in NumPy, it stays zero once it is, even if the finite factors that follow would overflow by themselves."""

    def summarize(x: NDArray[Any], axes: tuple[int, ...], _: Any) -> Summary:
        x = _filled(x, _presence(x, task), 1)
        return _along(np.multiply, x, axes, wide(task.result)), np.all(np.isfinite(x), axes, keepdims=True)

    def combine(left: Summary, right: Summary) -> Summary:
        factor = np.where((left[0] == 0) & right[1], np.nan_to_num(right[0]), right[0])
        return left[0] * factor, left[1] & right[1]

    return Reducer(summarize, combine, lambda product, _: product)


def _mean(task: Task) -> Reducer:
    def summarize(x: NDArray[Any], axes: tuple[int, ...], _: Any) -> Summary:
        return _totals(x, _presence(x, task), axes, task, wide(task.result))

    return Reducer(summarize, _each(np.add), np.divide)


def _spread(task: Task) -> Reducer:
    """From counts, means and sums of squared deviations, since raw squares would cancel.

    A mean is kept as a rough one and the rest. Far from zero, its rounding would otherwise show in the gaps.
    """
    dtype = wide(np.result_type(task.given, task.result))
    real = np.finfo(dtype).dtype

    def summarize(x: NDArray[Any], axes: tuple[int, ...], _: Any) -> Summary:
        total, count = _totals(x, present := _presence(x, task), axes, task, dtype)
        divisor = np.maximum(count, 1, dtype=real)
        deviations = _filled(x - (rough := total / divisor), present, 0)
        rest = _along(np.add, deviations, axes, dtype) / divisor
        squares = _along(np.add, squared(deviations), axes, real)
        return count, rough, rest, np.maximum(squares - squared(rest) * divisor, 0)

    def combine(left: Summary, right: Summary) -> Summary:
        count, rough = left[0] + right[0], np.where(left[0] == 0, right[1], left[1])
        gap = (right[1] - rough) + (right[2] - left[2])
        shift = gap * np.divide(right[0], np.maximum(count, 1), dtype=real)
        between = (shift.conj() * np.multiply(gap, left[0], dtype=dtype)).real  # An empty side's gap may be huge.
        return count, rough, left[2] + shift, left[3] + right[3] + between

    def finish(count: Any, rough: Any, rest: Any, squares: Any) -> Any:
        freedom = count.astype(np.float64) - task.correction
        variance = squares / np.where(freedom > 0, freedom, np.nan if task.name.startswith("nan") else 0)
        return np.sqrt(variance) if task.name.endswith("std") else variance

    return Reducer(summarize, combine, finish)


def _place(find: Callable[..., Any], worst: float, task: Task) -> Reducer:
    """The extreme element, its index, and whether there has been anything but NaNs."""

    def summarize(x: NDArray[Any], axes: tuple[int, ...], corner: Sequence[int]) -> Summary:
        x = _filled(x, present := _presence(x, task), worst)
        if len(axes) == 1:
            places = find(x, axis=axes[0], keepdims=True)
            values, places = np.take_along_axis(x, places, axes[0]), places + corner[axes[0]]
        else:
            place = np.unravel_index(find(x, keepdims=True), x.shape)
            values, places = x[place], np.ravel_multi_index(tuple(map(np.add, place, corner)), task.shape)
        found: Any = np.ones(places.shape, bool) if present is None else present.any(axes, keepdims=True)
        return values, places, found

    def combine(left: Summary, right: Summary) -> Summary:
        # With the earlier place first, NumPy itself settles ties and NaNs.
        swapped = right[1] < left[1]
        values = np.stack([np.where(swapped, right[0], left[0]), np.where(swapped, left[0], right[0])])
        is_right = (find(values, axis=0) == 1) != swapped
        return np.where(is_right, right[0], left[0]), np.where(is_right, right[1], left[1]), left[2] | right[2]

    def finish(values: Any, places: Any, found: Any) -> Any:
        if not found.all():
            raise ValueError(
                f"All-NaN slice encountered: {task.name} has no index to give for it. Fill or drop such slices first"
            )
        return places

    return Reducer(summarize, combine, finish)


_REDUCERS: dict[str, Callable[[Task], Reducer]] = {
    "sum": _sum,
    "prod": _product,
    "mean": _mean,
    "var": _spread,
    "std": _spread,
    "argmin": functools.partial(_place, np.argmin, math.inf),
    "argmax": functools.partial(_place, np.argmax, -math.inf),
    "min": functools.partial(_plain, np.minimum),
    "max": functools.partial(_plain, np.maximum),
    "nanmin": functools.partial(_plain, np.fmin),
    "nanmax": functools.partial(_plain, np.fmax),
    "all": functools.partial(_plain, np.logical_and),
    "any": functools.partial(_plain, np.logical_or),
}


def reducer_of(task: Task) -> Reducer:
    return (_REDUCERS.get(task.name) or _REDUCERS[task.name.removeprefix("nan")])(task)


def with_quorum(task: Task, least: int) -> Reducer:
    """One that skips NaNs, and gives NaN for fewer than so many other elements."""
    inner = reducer_of(task._replace(name="nanmean") if task.name == "nansum" else task)
    if task.name in ("nanmin", "nanmax"):
        extreme = inner
        inner = Reducer(
            lambda x, axes, corner: [*extreme.summarize(x, axes, corner), _counted(np.equal(x, x), axes, task)],
            lambda left, right: [*extreme.combine(left[:1], right[:1]), left[1] + right[1]],
        )

    def finish(*summary: NDArray[Any]) -> Any:
        found = summary[0].copy() if task.name in ("nansum", "nanmin", "nanmax") else inner.finish(*summary)
        np.copyto(found, np.nan, where=summary[0 if task.name in ("nanvar", "nanstd") else 1] < least)
        return found

    return inner._replace(finish=finish)


def fastest_first(x: NDArray[Any]) -> list[int]:
    return sorted(range(x.ndim), key=lambda axis: (abs(x.strides[axis]) or math.inf, -axis))


def grow(tile: list[int], shape: Shape, axes: Sequence[int], size: int) -> None:
    """Lengthens the tile along each of these axes in turn, as far as so many elements allow."""
    for axis in axes:
        tile[axis] = max(tile[axis], min(shape[axis], size * tile[axis] // math.prod(tile)))


def boxes(shape: Shape, tile: Sequence[int], axes: Sequence[int], within: Box | None = None) -> Iterator[Box]:
    """The keys of the tiles that cut these axes, in C order. The others are left as they are `within`."""
    lines = [[part] for part in within or [slice(0, None)] * len(shape)]
    for axis in axes:
        lines[axis] = [slice(at, at + tile[axis]) for at in range(0, shape[axis], tile[axis])]
    return itertools.product(*lines)


def tile_for(x: NDArray[Any], axes: Sequence[int]) -> list[int]:
    """One that fits the cache, has long runs, and otherwise reaches as far along these axes as it can."""
    tile, order, size = [1] * x.ndim, fastest_first(x), TILE_BYTES // max(x.itemsize, 4)
    grow(tile, x.shape, order, _RUN)
    grow(tile, x.shape, [axis for axis in order if axis in axes], size)
    grow(tile, x.shape, order, size)
    return tile


def folded(
    x: NDArray[Any], axes: tuple[int, ...], reducer: Reducer, corner: Sequence[int], finish: Callable[..., Summary]
) -> Summary:
    """What `finish` makes of the summary of `x`, which must have elements. It sets aside no more than a few tiles."""
    tile, results = tile_for(x, axes), list[NDArray[Any]]()
    for box in boxes(x.shape, tile, [axis for axis in range(x.ndim) if axis not in axes]):
        pending: list[Summary] = []  # A binary counter, so that rounding errors grow with the logarithm.
        for number, key in enumerate(boxes(x.shape, tile, axes, box), 1):
            summary = reducer.summarize(x[key], axes, [at + part.start for at, part in zip(corner, key, strict=True)])
            for _ in range((number & -number).bit_length() - 1):
                summary = reducer.combine(pending.pop(), summary)
            pending.append(summary)
        found = finish(*functools.reduce(reducer.combine, pending))
        if not results:
            shape = tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])
            if found[0].shape == shape and axes:
                return found
            results = [np.empty_like(x, part.dtype, shape=shape) for part in found]
        for result, part in zip(results, found, strict=True):
            result[box] = part
    return results
