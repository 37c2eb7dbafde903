"""`pad`, which NumPy has and the standard lacks.

The axes are padded in turn, so a later border also lines the earlier ones. Only the borders are made on the way, and
the tensor itself is copied once, at the end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from numpy.typing import ArrayLike

from farhand._namespace._arguments import along, as_tensors
from farhand._namespace._assembly import Tile, assembled, ramp, replaced
from farhand._namespace.creation import arange, full
from farhand._namespace.elementwise import where
from farhand._namespace.indexing import take
from farhand._namespace.manipulation import broadcast_to, concat, flip, moveaxis, reshape
from farhand._namespace.searching import sort
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import Shape
from farhand.ops.rules import one_axis

_Mode: TypeAlias = Literal[
    "constant", "edge", "empty", "linear_ramp", "maximum", "mean", "median", "minimum", "reflect", "symmetric", "wrap"
]


class _Side(NamedTuple):
    """One end of one axis."""

    axis: int
    is_last: bool
    width: int

    def nearest(self, x: Tensor, count: int) -> Tensor:
        """At most so many slices of `x` from this end."""
        length = x.shape[self.axis]
        return x[along(self.axis, max(length - count, 0), None) if self.is_last else along(self.axis, None, count)]

    def facing(self, x: Tensor) -> Tensor:
        """Turns what is made for the first end into what suits this one, and back."""
        return flip(x, axis=self.axis) if self.is_last else x


def _median(x: Tensor, axis: int, *, keepdims: bool) -> Tensor:
    ordered, length = sort(x, axis=axis), x.shape[axis]
    middle = ordered[along(axis, (length - 1) // 2, length // 2 + 1)].mean(axis, keepdims=keepdims)
    if x.dtype.kind not in "fc" or not length:
        return middle
    last = ordered[along(axis, -1, None)]
    return where(last != last, last, middle)


_STATISTICS: dict[str, Callable[..., Tensor]] = {
    "maximum": Tensor.max,
    "mean": Tensor.mean,
    "median": _median,
    "minimum": Tensor.min,
}


def _statistic(x: Tensor, side: _Side, mode: str, count: int) -> Tensor:
    found = _STATISTICS[mode](side.nearest(x, count), side.axis, keepdims=True)
    return (found.round() if x.dtype.kind in "iu" else found).astype(x.dtype, copy=False)


def _copied(x: Tensor, side: _Side, mode: str) -> Tensor:
    """The border of a mode that repeats the elements of `x`."""
    (axis, is_last, width), length = side, x.shape[side.axis]
    if mode == "wrap" and width <= length:
        return side._replace(is_last=not is_last).nearest(x, width)
    skipped = mode == "reflect"
    if mode != "wrap" and width + skipped <= length:
        return flip(side._replace(is_last=not is_last).nearest(side.nearest(x, width + skipped), width), axis=axis)
    period = length if mode == "wrap" else 2 * (length - skipped)
    places = (arange(width, device=x.device) + (length if is_last else -width)) % period
    return take(x, where(places < length, places, period - places - (not skipped)), axis=axis)


def _mirrored_through_edge(near: Tensor, side: _Side, skipped: int) -> Tensor:
    """The border of an odd reflection. Where it is wider than the data, what has been made is reflected in turn."""
    line, axis = side.facing(near), side.axis
    while (missing := near.shape[axis] + side.width - line.shape[axis]) > 0:
        image = 2 * line[along(axis, None, 1)] - flip(line[along(axis, skipped, skipped + missing)], axis=axis)
        line = concat([image.astype(near.dtype, copy=False), line], axis=axis)
    return side.facing(line[along(axis, None, side.width)])


def _ramp_to_edge(edge: Tensor, side: _Side, end: Operand) -> Tensor:
    _, start = as_tensors(edge, end)
    double = np.result_type(edge.dtype, start.dtype, np.float64)
    points = ramp(start.astype(double), edge.squeeze(side.axis).astype(double), side.width, side.width)
    points = points // 1 if edge.dtype.kind in "iu" else points
    return side.facing(moveaxis(points.astype(edge.dtype, copy=False), 0, side.axis))


def _across(tiles: list[Tile], shape: Shape, axis: int, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """`pick` of the array that the tiles make, without making that. It must treat each line along `axis` alone."""
    picked = [Tile(corner, pick(x)) for corner, x in tiles]
    first = picked[0].content
    return first if len(tiles) == 1 else assembled(picked, replaced(shape, axis, first.shape[axis]))


def _border(tiles: list[Tile], shape: Shape, side: _Side, mode: str, setting: Any) -> Tensor:
    """What goes on one side of the array that the tiles make. `setting` is the value of the mode's own option."""
    x, wanted = tiles[0].content, replaced(shape, side.axis, side.width)
    across = functools.partial(_across, tiles, shape, side.axis)
    if mode in ("constant", "empty"):
        if isinstance(setting, float) and x.dtype.kind in "iu":
            setting = int(setting)  # It raises for NaN and infinity, which would be stored as some integer.
        return full(wanted, setting, dtype=x.dtype, device=x.device)
    if 0 in shape:
        return full(wanted, 0, dtype=x.dtype, device=x.device)
    if mode in _STATISTICS:
        return broadcast_to(across(lambda tile: _statistic(tile, side, mode, setting)), wanted)
    if mode == "linear_ramp":
        return _ramp_to_edge(across(lambda tile: side.nearest(tile, 1)), side, setting)
    if mode == "edge" or shape[side.axis] == 1:
        return broadcast_to(across(lambda tile: side.nearest(tile, 1)), wanted)
    if setting == "odd":
        return _mirrored_through_edge(across(lambda tile: side.nearest(tile, side.width + 1)), side, mode == "reflect")
    return across(lambda tile: _copied(tile, side, mode))


def _counts(name: str, given: Any, ndim: int) -> list[list[int]]:
    counts = np.asarray(given)
    if counts.dtype.kind not in "iu":
        raise TypeError(f"pad: {name} must be integers, not {given!r}")
    if np.any(counts < 0):
        raise ValueError(f"pad: {name} {given!r} must not be negative")
    pairs: list[list[int]] = np.broadcast_to(counts, (ndim, 2)).tolist()
    return pairs


def _settings(x: Tensor, mode: str, values: Any, stat_length: Any, ends: Any, reflect_type: str) -> Any:
    """For each axis, the value of the mode's own option at both ends."""
    for name, is_given, is_used in (
        ("stat_length", stat_length is not None, mode in _STATISTICS),
        ("end_values", not (type(ends) is int and ends == 0), mode == "linear_ramp"),
        ("reflect_type", reflect_type != "even", mode in ("reflect", "symmetric")),
    ):
        if is_given and not is_used:
            raise ValueError(f"pad: mode {mode!r} takes no {name}")
    if reflect_type not in ("even", "odd"):
        raise ValueError(f"pad: reflect_type must be 'even' or 'odd', not {reflect_type!r}")
    if mode in _STATISTICS:
        if stat_length is None:
            return [(length, length) for length in x.shape]
        counts = _counts("the lengths", np.round(stat_length).astype(int), x.ndim)
        if mode in ("maximum", "minimum") and x.size and not np.all(counts):
            raise ValueError(f"pad: a stat_length of 0 leaves no elements to take the {mode} of")
        return counts
    setting = {"constant": values, "empty": 0, "linear_ramp": ends}.get(mode, reflect_type)
    if isinstance(setting, Operators):
        return broadcast_to(setting, (x.ndim, 2))
    return np.broadcast_to(setting, (x.ndim, 2)).tolist()


def pad(
    x: Operand,
    /,
    pad_width: ArrayLike | Mapping[int, int | tuple[int, int]],
    mode: _Mode = "constant",
    *,
    constant_values: ArrayLike = 0,
    stat_length: ArrayLike | None = None,
    end_values: ArrayLike = 0,
    reflect_type: Literal["even", "odd"] = "even",
) -> Tensor:
    """`x` with a border, as `numpy.pad` gives it. With `mode="empty"` the border holds zeros.

    `pad_width`, `constant_values`, `stat_length` and `end_values` are each one number, one `(before, after)` pair, or
    such a pair for each axis. `pad_width` may also map axes to widths.
    """
    if mode not in get_args(_Mode):
        raise ValueError(f"pad: mode {mode!r} is not supported; use one of {', '.join(get_args(_Mode))}")
    [x] = as_tensors(x)
    if isinstance(pad_width, Mapping):
        by_axis = {one_axis(axis, x.ndim): np.broadcast_to(width, 2) for axis, width in pad_width.items()}
        pad_width = np.array([by_axis.get(axis, (0, 0)) for axis in range(x.ndim)] or 0)
    widths = _counts("the widths", pad_width, x.ndim)
    if not x.ndim:
        return reshape(x, (), copy=True)
    settings = _settings(x, mode, constant_values, stat_length, end_values, reflect_type)
    tiles, shape = [Tile((0,) * x.ndim, x)], x.shape
    for axis, (before, after) in enumerate(widths):
        length, borders = shape[axis], []
        if not length and (before or after) and mode not in ("constant", "empty"):
            raise ValueError(f"pad: mode {mode!r} has nothing to copy from axis {axis} of shape {x.shape}")
        for is_last, width, start in ((0, before, 0), (1, after, before + length)):
            if width:
                border = _border(tiles, shape, _Side(axis, bool(is_last), width), mode, settings[axis][is_last])
                borders.append(Tile(replaced((0,) * x.ndim, axis, start), border))
        tiles = [Tile(replaced(corner, axis, before), content) for corner, content in tiles] + borders
        shape = replaced(shape, axis, before + length + after)
    return assembled(tiles, shape, x)
