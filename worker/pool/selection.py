"""Reading with masks and integer arrays."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops import indexing
from farhand.ops.base import Shape
from farhand.ops.indexing import ARRAY, Key, Selection
from farhand.ops.layouts import Span
from farhand.worker.fusion.tiling import Tile
from farhand.worker.pool import layout, shapes
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, laid_end_to_end, resized
from farhand.worker.pool.team import Team

_FEW_BOUNDS = 16  # A pass over the rows for each is quicker than a search, whose branches cannot be predicted.


class Indices(NamedTuple):
    """A key with arrays, as a slicing, a transpose, and then arrays that index the leading axes."""

    slices: Key
    order: list[int]
    arrays: list[Any]  # Masks among them.
    axes: list[int]  # The original axis of each leading one, for errors.
    selection: Selection

    @staticmethod
    def of(team: Team, key: Key, ndim: int, operands: Sequence[Any]) -> Indices:
        operands = [x if type(x) is Part else np.asarray(x) for x in operands]
        given, leading, arrays, axes = iter(operands), [], [], []
        slices: list[Any] = []
        for part in indexing.spelled_out(key, ndim, operands):
            if part is None or isinstance(part, tuple):
                slices.append(part)
                continue
            array = next(given) if part == ARRAY else np.asarray(part)
            is_new_axis = array.dtype.kind == "b" and not array.ndim
            arrays.append(array.reshape(1) if is_new_axis else array)
            for _ in range(arrays[-1].ndim if array.dtype.kind == "b" else 1):
                axes.append(len(slices) - slices.count(None))
                leading.append(len(slices))
                slices.append(None if is_new_axis else shapes.ALL)
        order = [*leading, *(axis for axis in range(len(slices)) if axis not in leading)]
        return Indices(tuple(slices), order, arrays, axes, Selection.of(key, ndim, operands))

    @property
    def mask(self) -> Any:
        """The one array, if there is one and it is a mask."""
        return self.arrays[0] if len(self.arrays) == 1 and self.arrays[0].dtype.kind == "b" else None

    def integers(self, team: Team) -> tuple[list[Any], Shape]:
        """An array of integers for each leading axis, and the shape that they stretch to."""
        found = [y for x in self.arrays for y in (nonzero(team, x) if x.dtype.kind == "b" else [x])]
        try:
            return found, np.broadcast_shapes(*[x.shape for x in found])
        except ValueError:
            problem = f"indexing arrays could not be broadcast together with shapes {[x.shape for x in found]}"
            raise IndexError(f"shape mismatch: {problem}") from None

    def checked(self, arrays: Sequence[NDArray[Any]], shape: Shape) -> list[NDArray[Any]]:
        """Indices that count from the front."""
        result = []
        for array, axis, length in zip(arrays, self.axes, shape, strict=False):
            array = array.astype(np.int64, copy=False)
            low, high = (array.min(), array.max()) if array.size else (0, -1)
            if low < -length or high >= length:
                wrong = low if low < -length else high
                raise IndexError(f"index {wrong} is out of bounds for axis {axis} with size {length}")
            result.append(np.where(array < 0, array + length, array) if low < 0 else array)
        return result

    def places(self, count: int, ndim: int) -> list[int]:
        """The axis for each of the result's, in an array that has the indices' `count` axes first."""
        at = self.selection.at
        return [*range(count, count + at), *range(count), *range(count + at, ndim)]


def nonzero(team: Team, x: Any) -> list[Any]:
    if type(x) is not Part:
        return list(np.nonzero(x))
    x = layout.align(team, x, 0) if x.shape[0] >= min(team.options.blocks, x.shape[x.axis]) or not x.size else x
    rows = x if x.axis == 0 else shapes.reshaped(team, x, (x.size,))
    cuts = team.counted([np.count_nonzero(rows.rows(*block)) for block in itertools.pairwise(team.own_cuts(rows.cuts))])
    runs = []
    for start, array in rows.pieces:
        first, *others = np.nonzero(array)
        runs.append((first + start, *others) if rows is x else np.unravel_index(first + start, x.shape))
    start = team.span(cuts)[0]
    columns = [[team.keep(np.ascontiguousarray(run[axis])) for run in runs] for axis in range(x.ndim)]
    return [Part((cuts[-1],), np.dtype(np.int64), 0, cuts, laid_end_to_end(start, each, 0)) for each in columns]


@algorithm("nonzero")
def _nonzero(job: Job) -> Any:
    return nonzero(job.team, job.operands[0])


def _passed(bounds: Sequence[int], rows: NDArray[Any]) -> NDArray[Any]:
    """How many of the ascending bounds each row has reached, in integers that are narrow enough to sort by radix."""
    if len(bounds) > _FEW_BOUNDS:
        return np.searchsorted(bounds, rows, "right").astype(np.min_scalar_type(len(bounds)))
    counts = np.zeros(len(rows), np.uint8)
    for bound in bounds:
        counts += rows >= bound
    return counts


def owners(team: Team, x: Part, rows: NDArray[Any]) -> NDArray[Any]:
    return _passed([stop for _, stop in team.spans(x.cuts)][:-1], rows)


def by_piece(x: Part, points: Sequence[NDArray[Any]]) -> Iterator[tuple[NDArray[Any], Any, tuple[Any, ...]]]:
    """For each piece that holds some of these points: its array, which points those are, and its key for them."""
    rows = points[x.axis]
    if len(x.starts) == 1:
        groups: Sequence[Any] = [slice(None)]
    else:
        which = _passed(x.starts[1:], rows)
        groups = np.split(np.argsort(which, kind="stable"), np.cumsum(np.bincount(which, minlength=len(x.starts)))[:-1])
    for (start, array), group in zip(x.pieces, groups, strict=False):
        yield array, group, tuple([each[group] - start * (axis == x.axis) for axis, each in enumerate(points)])


def points_of(indices: Indices, parts: Sequence[Part], span: Span, shape: Shape) -> list[NDArray[Any]]:
    return indices.checked([part.rows(*span).reshape(-1) for part in parts], shape)


def _masked(team: Team, x: Part, mask: Any) -> Part:
    mask = layout.align(team, mask, 0, x.cuts)
    cuts = team.counted([np.count_nonzero(mask.rows(*block)) for block in itertools.pairwise(team.own_cuts(x.cuts))])
    arrays = [team.keep(array[mask.rows(start, start + len(array))]) for start, array in x.pieces]
    return Part((cuts[-1], *x.shape[mask.ndim :]), x.dtype, 0, cuts, laid_end_to_end(team.span(cuts)[0], arrays, 0))


def _picked(team: Team, x: Any, indices: Indices, axis: int) -> tuple[Any, int]:
    """The selection with the indices' axes first, and how many those are. `axis` is the one to split them on."""
    (arrays, shape), count = indices.integers(team), len(indices.axes)
    rest = x.shape[count:]
    if type(x) is Part and x.axis >= count:
        key = tuple(indices.checked(np.broadcast_arrays(*[layout.gather(team, a) for a in arrays]), x.shape))
        team.store.reserve(sum(math.prod(shape + array.shape[count:]) for array in x.arrays) * x.dtype.itemsize)
        return x.mapped(lambda array: team.keep(array[key]), shape + rest, len(shape) + x.axis - count), len(shape)
    if not shape:
        return shapes.sliced(team, x, tuple(map(int, indices.checked(arrays, x.shape)))), 0
    axis = axis if 0 <= axis < len(shape) else team.options.axis_of(shape)
    cuts = shapes.cuts_for(team, arrays, shape, axis)
    parts = [shapes.stretched(team, array, shape, axis, cuts) for array in arrays]

    def answer(*points: NDArray[Any]) -> NDArray[Any]:
        if type(x) is not Part:
            return np.asarray(x[points])
        found = np.empty((len(points[0]), *rest), x.dtype)
        for array, group, key in by_piece(x, points):
            found[group] = array[key]
        return found

    pieces = []
    for spans in team.rounds(cuts, math.prod(shape) * (8 * count + math.prod(rest) * x.dtype.itemsize)):
        start, stop = spans[team.rank]
        points = points_of(indices, parts, (start, stop), x.shape)
        team.store.reserve(len(points[0]) * math.prod(rest) * x.dtype.itemsize)
        found = team.ask(owners(team, x, points[x.axis]), points, answer) if type(x) is Part else answer(*points)
        pieces.append((start, team.keep(found).reshape(resized(shape, axis, stop - start) + rest)))
    return Part(shape + rest, x.dtype, axis, cuts, pieces), len(shape)


def _at(array: NDArray[Any], axis: int, rows: NDArray[Any]) -> NDArray[Any]:
    key: Any = (*[slice(None)] * axis, rows)
    return np.asarray(array[key])


def _taken(array: NDArray[Any], axis: int, rows: NDArray[Any], out: NDArray[Any]) -> NDArray[Any]:
    if array.flags.c_contiguous and out.flags.c_contiguous:  # Otherwise `take` would copy all of them first.
        return array.take(rows, axis, out, "clip")
    out[...] = _at(array, axis, rows)
    return out


def _held(x: Part, rows: NDArray[Any]) -> Iterator[tuple[NDArray[Any], int, NDArray[Any]]]:
    """For each piece that has some of these ascending rows: its array, where those begin, and its numbers for them."""
    for start, array in x.within(rows[0], rows[-1] + 1) if len(rows) else ():
        first, end = np.searchsorted(rows, (start, start + array.shape[x.axis]))
        if first < end:
            yield array, int(first), rows[first:end] - start


def _in_place(job: Job, x: Part, rows: NDArray[Any]) -> Part:
    """Ascending rows stay in their blocks, as with a mask."""
    axis = x.axis
    x.compute()

    def kernel(tile: Tile, *, out: NDArray[Any]) -> NDArray[Any]:
        for array, at, own in _held(x, rows[tile.start : tile.stop]):
            _taken(array, axis, own, cut(out, axis, at, at + len(own)))
        return out

    return stages.made(job, axis, tuple(np.searchsorted(rows, x.cuts).tolist()), kernel)


def _repeated(job: Job, x: Any, rows: NDArray[Any], axis: int) -> Part:
    """Each task gets one copy of each row that it needs."""
    team, cuts, table = job.team, job.team.default_cuts(len(rows)), x
    if type(x) is Part:
        wanted = [np.unique(rows[start:stop]) for start, stop in team.spans(cuts)]
        if x.axis == axis:
            letters = [[_at(array, axis, own) for array, _, own in _held(x, theirs)] for theirs in wanted]
        else:
            letters = [[_at(array, axis, theirs) for array in x.arrays] for theirs in wanted]
        strips = [strip for arrays in team.all_to_all(letters) for strip in arrays]
        table, rows = (
            team.empty(resized(x.shape, axis, len(wanted[team.rank])), x.dtype),
            wanted[team.rank].searchsorted(rows),
        )
        if strips:
            np.concatenate(strips, x.axis, table)
    return stages.made(job, axis, cuts, lambda tile, out: _taken(table, axis, rows[tile.start : tile.stop], out))


def _by_rows(job: Job, x: Any, indices: Indices) -> Part | None:
    """For one list of wide rows, which is small enough for every task to know. The result can be fused."""
    [index, *others], axis, team = indices.arrays, indices.order[0], job.team
    if others or index.ndim != 1 or index.dtype.kind == "b" or job.plan.results[0] != axis or not job.result.size:
        return None
    if job.result.nbytes < 8 * index.size * team.options.blocks:
        return None
    [rows] = indices.checked([layout.gather(team, index)], (x.shape[axis],))
    if type(x) is not Part or len(rows) >= 2 * x.shape[axis]:
        return _repeated(job, x, rows, axis)
    return _in_place(job, x, rows) if x.axis == axis and np.all(rows[1:] > rows[:-1]) else None


@algorithm("select")
def _select(job: Job) -> Any:
    team, (x, *operands) = job.team, job.operands
    x = x if type(x) is Part else np.asarray(x)
    indices = Indices.of(team, job.attrs["key"], x.ndim, operands)
    x = shapes.sliced(team, x, indices.slices)
    if (rows := _by_rows(job, x, indices)) is not None:
        return rows
    x, mask = shapes.transposed(x, indices.order), indices.mask
    if mask is not None and type(x) is Part and x.axis == 0 and mask.shape == x.shape[: mask.ndim]:
        found, count = _masked(team, x, mask), 1
    else:
        wanted = job.plan.results[0]
        found, count = _picked(team, x, indices, -1 if wanted is None else wanted - indices.selection.at)
    return shapes.transposed(found, indices.places(count, found.ndim))
