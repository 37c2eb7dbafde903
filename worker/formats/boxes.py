"""Rectangular parts of an array, and how to cut one into tiles that share no chunk. All of it is pure functions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from types import EllipsisType

from farhand.ops.base import Shape
from farhand.protos import wire

Box = tuple[tuple[int, int], ...]  # A start and a stop for each axis.
TILE_BYTES = 4 * wire.MIB  # What a thread reads or writes at a time, unless one chunk is larger.


def whole(shape: Shape) -> Box:
    return tuple((0, length) for length in shape)


def shape_of(box: Box) -> Shape:
    return tuple(stop - start for start, stop in box)


def size_of(box: Box) -> int:
    return math.prod(shape_of(box))


def slices(box: Box) -> tuple[slice, ...]:
    return tuple(itertools.starmap(slice, box))


def within(box: Box, outer: Box) -> tuple[slice | EllipsisType, ...]:
    """The key of `box` in an array that holds `outer`. It gives a view even if there are no axes."""
    return *(slice(start - first, stop - first) for (start, stop), (first, _) in zip(box, outer, strict=True)), ...


def common(first: Box, second: Box) -> Box | None:
    box = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(first, second, strict=True))
    return box if all(start < stop for start, stop in box) else None


def along(box: Box, axis: int, span: tuple[int, int]) -> Box:
    return *box[:axis], span, *box[axis + 1 :]


def grown(grain: Shape, shape: Shape, size: int) -> Shape:
    """A multiple of `grain` with up to `size` elements, which takes in the last axes of `shape` first."""
    tile = [max(1, min(step, length)) for step, length in zip(grain, shape, strict=True)]
    for axis in reversed(range(len(shape))):
        tile[axis] *= max(1, min(size // math.prod(tile), -(-shape[axis] // tile[axis])))
    return tuple(tile)


def cells(box: Box, grain: Sequence[int]) -> Iterator[Box]:
    """The box in parts of that shape, counted from its corner."""
    runs = [
        [(at, min(at + step, stop)) for at in range(start, stop, step)]
        for (start, stop), step in zip(box, grain, strict=True)
    ]
    return itertools.product(*runs)


def tiles(box: Box, grain: Shape, size: int) -> Iterator[Box]:
    """For a box whose corner is a chunk's."""
    return cells(box, grown(grain, shape_of(box), size))


def runs(box: Box, shape: Shape) -> tuple[int, list[int]]:
    """The length of the box's unbroken stretches in an array in C order, and where each begins."""
    split = max([axis for axis, span in enumerate(box) if span != (0, shape[axis])], default=0)
    steps = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    first = box[split][0] * steps[split] if box else 0
    outer = [range(start * step, stop * step, step) for (start, stop), step in zip(box[:split], steps, strict=False)]
    return size_of(box[split:]), [first + sum(offsets) for offsets in itertools.product(*outer)]


def text(box: Box) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box)}]"
