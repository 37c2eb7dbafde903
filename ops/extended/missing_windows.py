"""Sliding windows: the view, and reductions of each window that never lay the windows out.

`window` has a length for each of `axes`, which count from the front and may repeat.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import reductions, sharding
from farhand.ops.base import NOT_DIFFERENTIABLE, REGISTRY, DType, Meta, Result, Shape, meta
from farhand.ops.extended import missing_summaries as summaries
from farhand.ops.extended.missing_summaries import Reducer, Summary
from farhand.ops.rules import new_shape, on_arrays

# In elements. Rows that are so wide, in runs that are so long, go one at a time. Changing them changes how sums round.
_WIDE, _RUN = 2048, 64
_STRETCH, _HELD = 1 << 14, 1 << 19  # For one call of NumPy's, and for all of a group's rows.


def positions(shape: Shape, window: Shape, axes: Shape) -> Shape:
    """How many windows fit along each axis."""
    found = list(shape)
    for length, axis in zip(window, axes, strict=True):
        if not 0 <= length <= found[axis]:
            raise ValueError(f"windows of shape {window} along axes {axes} do not fit an array of shape {shape}")
        found[axis] -= length - 1
    return tuple(found)


def _view_rule(x: Meta, *, window: Shape, axes: Shape) -> Result:
    return new_shape(positions(x.shape, window, axes) + window), x.dtype


def _view(xp: Any, x: Any, *, window: Shape, axes: Shape) -> Any:
    """Unlike NumPy's, the result has the array that owns the memory as its base, which is how a task counts it."""
    owner = x = np.asarray(x)
    shape = positions(x.shape, window, axes) + window
    if 0 in shape:
        return np.empty(shape, x.dtype)
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if not (owner := owner.transpose(summaries.fastest_first(owner)[::-1])).flags.c_contiguous:
        owner = x = x.copy()
    strides = x.strides + tuple([x.strides[axis] for axis in axes])
    view = np.ndarray(shape, x.dtype, owner, x.ctypes.data - owner.ctypes.data, strides)
    view.flags.writeable = False
    return view


def _overlapped(xp: Any, g: Any, axis: int) -> Any:
    """The sums of `g[i, j]` that have the same `i + j`, for `i` along `axis` and `j` along the last one.

    Rows that are read back one element shorter than they were written come out shifted by their number.
    """
    g = xp.moveaxis(g, axis, -1)
    g = g if g.shape[-2] <= g.shape[-1] else g.mT
    *outer, rows, _ = g.shape
    room = xp.zeros((*outer, rows, rows), dtype=g.dtype, device=g.device)
    lines = xp.reshape(xp.concat([g, room], axis=-1), (*outer, -1))[..., :-rows]
    return xp.moveaxis(xp.sum(xp.reshape(lines, (*outer, rows, -1)), axis=-2), -1, axis)


def _view_gradient(xp: Any, g: Any, y: Any, x: Any, *, window: Shape, axes: Shape) -> tuple[Any]:
    if not g.size:
        return (xp.zeros_like(x, dtype=g.dtype),)
    for axis in reversed(axes):
        g = _overlapped(xp, g, axis)
    return (g,)


def _slid(summary: Summary, axis: int, length: int, combine: Callable[[Summary, Summary], Summary]) -> Summary:
    """That of each run of so many neighbours, from runs of doubling widths. No bit depends on where a tile begins."""

    def part(start: int, stop: int | None) -> Summary:
        return [x[(*[slice(None)] * axis, slice(start, stop))] for x in summary]

    count, total, covered = summary[0].shape[axis] - length + 1, None, 0
    for width in [1 << bit for bit in range(length.bit_length())]:
        if width > 1:
            summary = combine(part(0, -width // 2), part(width // 2, None))
        if length & width:
            runs = part(covered, covered + count)
            total, covered = runs if total is None else combine(total, runs), covered + width
    assert total is not None
    return total


def _by_doubling(x: NDArray[Any], out: NDArray[Any], reducer: Reducer, window: Shape, axes: Shape) -> None:
    reaches = [have - fit for have, fit in zip(x.shape, out.shape, strict=True)]
    tile = [min(4 * reach + 1, n) for reach, n in zip(reaches, out.shape, strict=True)]
    summaries.grow(tile, out.shape, summaries.fastest_first(x), 2 * _STRETCH)
    for box in summaries.boxes(out.shape, tile, range(x.ndim)):
        key = tuple([slice(part.start, part.stop + reach) for part, reach in zip(box, reaches, strict=True)])
        summary = reducer.summarize(x[key], (), ())
        for length, axis in zip(window, axes, strict=True):
            summary = _slid(summary, axis, length, reducer.combine)
        out[box] = reducer.finish(*summary)


def _by_rows(rows: Sequence[NDArray[Any]], out: NDArray[Any], reducer: Reducer, length: int) -> None:
    """For windows along the first axis, with three combinations each, however long they are.

    The rows are taken in groups of a window's length. A window is then the end of one group and the start of the next.
    """
    summarize, combine, finish = reducer
    tile = [1] * (out.ndim - 1)
    summaries.grow(tile, out.shape[1:], range(len(tile))[::-1], min(_STRETCH, max(_WIDE, _HELD // length)))
    for box in summaries.boxes(out.shape[1:], tile, range(len(tile))):
        group: list[Summary] = []
        for first in range(0, len(out), length):
            group += [summarize(row[box], (), ()) for row in rows[first + len(group) : first + length]]
            ends = list(itertools.accumulate((group.pop() for _ in range(length)), lambda run, row: combine(row, run)))
            start = None
            out[first][box] = finish(*ends.pop())
            for at in range(first + 1, min(first + length, len(out))):
                group.append(row := summarize(rows[at + length - 1][box], (), ()))
                start = row if start is None else combine(start, row)
                out[at][box] = finish(*combine(ends.pop(), start))


def move(
    stretches: Sequence[NDArray[Any]],
    along: int,
    out: NDArray[Any],
    *,
    name: str,
    window: Shape,
    axes: Shape,
    correction: float = 0,
    least: int = 0,
    **_: Any,
) -> None:
    """The work of `moving`, for an operand that is given in stretches along one axis. No bit depends on those."""
    task = summaries.Task(name, window, tuple(range(len(window))), stretches[0].dtype, out.dtype, correction)
    reducer, axis = summaries.with_quorum(task, least) if least else summaries.reducer_of(task), axes[0]
    has_wide_rows = len(axes) == 1 and math.prod(out.shape[axis + 1 :]) >= _RUN and out.size >= _WIDE * out.shape[axis]
    if len(stretches) > 1 and not (has_wide_rows and along == axis):
        stretches = [np.concatenate(stretches, along)]
    with np.errstate(all="ignore"):
        if has_wide_rows:
            rows = [row for x in stretches for row in np.moveaxis(x, axis, 0)]
            _by_rows(rows, np.moveaxis(out, axis, 0), reducer, window[0])
        else:
            _by_doubling(stretches[0], out, reducer, window, axes)


def _moving_rule(x: Meta, *, name: str, window: Shape, axes: Shape, dtype: DType | None = None, **_: Any) -> Result:
    shape = positions(x.shape, window, axes)
    if not math.prod(shape + window):
        raise ValueError(f"a moving {name} needs elements, but the windows have shape {shape + window}")
    return shape, reductions.result_of(REGISTRY[name], x, axis=(), keepdims=True, dtype=dtype)[1]


def _moving(xp: Any, x: Any, **attrs: Any) -> Any:
    x = np.asarray(x)
    shape, dtype = positions(x.shape, attrs["window"], attrs["axes"]), _moving_rule(meta(x.shape, x.dtype), **attrs)[1]
    move([x], 0, result := np.empty(shape, dtype), **attrs)
    return result


def margin(like: NDArray[Any], axis: int, length: int) -> list[NDArray[Any]]:
    """A stretch of so many rows of NaNs, if that is any."""
    shape = (*like.shape[:axis], length, *like.shape[axis + 1 :])
    return [np.broadcast_to(like.dtype.type(np.nan), shape)] if length > 0 else []


def roll(x: NDArray[Any], out: NDArray[Any], *, before: int, **attrs: Any) -> None:
    """The work of `rolling`, for an operand that has whole lines."""
    [length], [axis] = attrs["window"], attrs["axes"]
    move([*margin(x, axis, before), x, *margin(x, axis, length - 1 - before)], axis, out, **attrs)


def _rolling_rule(x: Meta, *, window: Shape, axes: Shape, before: int, **_: Any) -> Result:
    if x.dtype.kind != "f" or not x.size or len(axes) != 1 or not 0 <= before < window[0]:
        raise ValueError(f"rolling needs floats and a window around each, not {x} with {before} of {window} before")
    return x.shape, x.dtype


def _rolling(xp: Any, x: Any, **attrs: Any) -> Any:
    x = np.asarray(x)
    roll(x, result := np.empty(x.shape, x.dtype), **attrs)
    return result


def _plan(call: sharding.Call) -> sharding.Plan:
    if call.is_whole:
        return sharding.Plan("whole", (None,) if call.op.view else call.fresh())
    return sharding.Plan("windows", (call.axes[0],), natural=(call.axes[0],))


sharding.PATTERNS["windows"] = sharding.Pattern(
    _plan, "Blocks stay where they are. Along the split axis, each task gets the rows that its last windows reach"
)

sliding_window_view = on_arrays(
    "sliding_window_view", _view, _view_rule, gradient=_view_gradient, view=True, pattern="windows"
)
moving = on_arrays("moving", _moving, _moving_rule, gradient=NOT_DIFFERENTIABLE, pattern="windows")
"""The reduction `name` of each window. No tape ever sees it, so it needs no gradient."""
rolling = on_arrays("rolling", _rolling, _rolling_rule, gradient=NOT_DIFFERENTIABLE, pattern="windows")
"""The same for a window that begins `before` each element, or NaN if it has fewer than `least` numbers."""
