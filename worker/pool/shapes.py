"""Ops that rearrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.ops import indexing, windows
from farhand.ops.base import Shape
from farhand.ops.indexing import ARRAY, Key
from farhand.ops.layouts import Cuts, Span, picked_cuts
from farhand.ops.rules import many_axes
from farhand.worker.pool import layout
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, laid_end_to_end, resized
from farhand.worker.pool.team import Team

ALL = (None, None, None)


def transposed(x: Any, order: Sequence[int]) -> Any:
    if type(x) is not Part:
        return x.transpose(order)
    return x.viewed(
        lambda array: array.transpose(order), tuple([x.shape[axis] for axis in order]), list(order).index(x.axis)
    )


def sliced(team: Team, x: Any, key: Key, *, whole: bool = False) -> Any:
    """`x[key]` for a basic key. Picking one row of the split axis gives a result that is `whole`, or split anew."""
    shape = indexing.indexed_shape(x.shape, key)
    key = indexing.spelled_out(key, x.ndim)
    if type(x) is not Part:
        return x[(*indexing.filled(key, ()), ...)]
    if 0 in shape:
        return np.empty(shape, x.dtype)
    place = [at for at, part in enumerate(key) if part is not None][x.axis]
    part: Any = key[place]
    rows = range(x.shape[x.axis])[slice(*part) if isinstance(part, tuple) else slice(part, part + 1 or None)]
    rest = (*key[:place], ALL, *key[place + 1 :])
    axis = sum(not isinstance(part, int) for part in key[:place])
    x = _ascending_rows(x, rows if rows.step > 0 else rows[::-1])
    local = indexing.filled(rest, ())
    x = x.viewed(lambda array: array[local], indexing.indexed_shape(x.shape, rest), axis)
    if isinstance(part, tuple):
        return x if rows.step > 0 else _reversed(team, x)
    if whole or not shape:
        return layout.gather(team, x).reshape(shape)
    other = team.options.axis_of(shape)
    return layout.align(team, x, other + (other >= axis)).mapped(lambda array: array.squeeze(axis), shape, other)


def _ascending_rows(x: Part, rows: range) -> Part:
    if len(rows) == x.shape[x.axis]:
        return x
    pieces = []
    for start, array in x.pieces:
        first, end = picked_cuts((start, start + array.shape[x.axis]), rows)
        if own := rows[first:end]:
            key = (*[slice(None)] * x.axis, slice(own.start - start, own[-1] + 1 - start, own.step))
            pieces.append((first, array[key]))
    return Part(resized(x.shape, x.axis, len(rows)), x.dtype, x.axis, picked_cuts(x.cuts, rows), pieces)


def _reversed(team: Team, x: Part) -> Part:
    length = x.shape[x.axis]
    cuts = team.default_cuts(length)
    pieces = layout.window(team, x, [(length - stop, length - start) for start, stop in team.spans(cuts)])
    arrays = [np.flip(array, x.axis) for _, array in reversed(pieces)]
    return Part(x.shape, x.dtype, x.axis, cuts, laid_end_to_end(team.span(cuts)[0], arrays, x.axis))


def flipped(team: Team, x: Any, axes: Sequence[int]) -> Any:
    return sliced(team, x, tuple([(None, None, -1 if axis in axes else 1) for axis in range(x.ndim)]))


def with_integers(key: Key, integers: Sequence[Any]) -> Key:
    given = iter(integers)
    return tuple([int(next(given)) if part == ARRAY else part for part in key])


@algorithm("view")
def _view(job: Job) -> Any:
    x, *integers = job.operands
    x = x if type(x) is Part else np.asarray(x)
    if "key" in job.attrs:
        return sliced(job.team, x, with_integers(job.attrs["key"], integers), whole=job.plan.results[0] is None)
    if job.op.name == "flip":
        return flipped(job.team, x, many_axes(job.attrs["axis"], x.ndim))
    return transposed(x, windows.permutation(windows.Step(job.op.name, job.attrs), x.ndim))


def reshaped(team: Team, x: Any, shape: Shape, axis: int | None = None) -> Any:
    """`x` in another shape. If it is split, so is the result, along `axis` or the default one."""
    if type(x) is not Part:
        return np.reshape(x, shape)
    if not x.size or not shape:
        return layout.gather(team, x).reshape(shape)
    if axis is None:
        same = (
            at
            for at, n in enumerate(shape)
            if (math.prod(shape[:at]), n) == (math.prod(x.shape[: x.axis]), x.shape[x.axis])
        )
        axis = next(same, team.options.axis_of(shape))
    old, new = math.prod(x.shape[x.axis + 1 :]), math.prod(shape[axis + 1 :])
    if math.prod(x.shape[: x.axis]) == math.prod(shape[:axis]):
        return _regrouped(team, x, shape, axis, old, new)
    if math.prod(shape[:axis]) == 1:
        flat = _flattened(team, x, tuple([at * new for at in team.default_cuts(shape[axis])]))
        return _regrouped(team, flat, shape, axis, 1, new)
    return _unflattened(team, _flattened(team, x, team.default_cuts(x.size)), shape, axis)


def _regrouped(team: Team, x: Part, shape: Shape, axis: int, old: int, new: int) -> Part:
    """For shapes that agree before their split axes, whose rows have `old` and `new` elements."""
    before = shape[:axis]
    if old % new == 0:
        cuts = tuple([at * old // new for at in x.cuts])
        pieces = [(start * old // new, team.keep(array.reshape(resized(shape, axis, -1)))) for start, array in x.pieces]
        return Part(shape, x.dtype, axis, cuts, pieces)
    stays = not any(at * old % new for at in x.cuts)
    cuts = tuple([at * old // new for at in x.cuts]) if stays else team.default_cuts(shape[axis])
    runs = [(start * old, array.reshape(*before, -1)) for start, array in x.pieces]
    lines = Part((*before, shape[axis] * new), x.dtype, axis, tuple([at * old for at in x.cuts]), runs)
    lines = layout.align(team, lines, axis, tuple([at * new for at in cuts]))
    pieces = [
        (start, team.keep(lines.rows(start * new, stop * new).reshape(resized(shape, axis, stop - start))))
        for start, stop in team.runs(cuts, x.nbytes)
    ]
    return Part(shape, x.dtype, axis, cuts, pieces)


def _before(place: int, width: int, columns: Span) -> int:
    """How many elements of these columns, of a matrix of that width, come before a flat place."""
    row, column = divmod(place, width)
    return row * (columns[1] - columns[0]) + min(max(column, columns[0]), columns[1]) - columns[0]


def _stretches(flat: Any, span: Span, width: int, columns: Span) -> list[Any]:
    """Views of the elements in those columns, given the flat places `span` of the matrix as an array."""
    head = min(-span[0] % width, len(flat))
    body = (len(flat) - head) // width * width
    offset = span[0] % width
    return [
        flat[:head][max(columns[0] - offset, 0) : max(columns[1] - offset, 0)],
        flat[head : head + body].reshape(-1, width)[:, columns[0] : columns[1]],
        flat[head + body :][columns[0] : columns[1]],
    ]


def _columns(team: Team, shape: Shape, axis: int, cuts: Cuts) -> tuple[int, list[Span]]:
    """The array as a matrix whose columns are cut: its width, and each task's columns."""
    inner = math.prod(shape[axis + 1 :])
    return shape[axis] * inner, [(start * inner, stop * inner) for start, stop in team.spans(cuts)]


def _flattened(team: Team, x: Part, cuts: Cuts) -> Part:
    if math.prod(x.shape[: x.axis]) == 1:
        return layout.align(team, _regrouped(team, x, (x.size,), 0, x.size // x.shape[x.axis], 1), 0, cuts)
    width, columns = _columns(team, x.shape, x.axis, x.cuts)
    own, pieces = layout.share(team, x).reshape(-1), []
    for spans in team.rounds(cuts, x.nbytes):
        letters = [
            [own[_before(a, width, columns[team.rank]) : _before(b, width, columns[team.rank])]] for a, b in spans
        ]
        received, span = team.all_to_all(letters), spans[team.rank]
        pieces.append((span[0], flat := team.empty((span[1] - span[0],), x.dtype)))
        for theirs, [elements] in zip(columns, received, strict=True):
            for view in _stretches(flat, span, width, theirs):
                view[...], elements = elements[: view.size].reshape(view.shape), elements[view.size :]
    return Part((x.size,), x.dtype, 0, cuts, pieces)


def _unflattened(team: Team, flat: Part, shape: Shape, axis: int) -> Part:
    cuts = team.default_cuts(shape[axis])
    (width, columns), (start, stop) = _columns(team, shape, axis, cuts), team.span(cuts)
    rows = team.empty(resized(shape, axis, stop - start), flat.dtype)
    for spans in team.rounds(flat.cuts, flat.nbytes):
        span = spans[team.rank]
        own = flat.rows(*span)
        letters = [[np.concatenate(_stretches(own, span, width, theirs), axis=None)] for theirs in columns]
        for (first, _), [elements] in zip(spans, team.all_to_all(letters), strict=True):
            at = _before(first, width, columns[team.rank])
            rows.reshape(-1)[at : at + len(elements)] = elements
    return Part(shape, flat.dtype, axis, cuts, [(start, rows)])


@algorithm("reshape")
def _reshape(job: Job) -> Any:
    return reshaped(job.team, job.operands[0], job.result.shape, job.plan.results[0])


def stretched(team: Team, x: Any, shape: Shape, axis: int, cuts: Cuts) -> Part:
    """`x` broadcast to `shape`, and cut there."""
    own = axis - len(shape) + len(getattr(x, "shape", ()))
    if type(x) is Part and own >= 0 and x.shape[own] == shape[axis]:
        part = layout.align(team, x, own, cuts)
        return part.mapped(lambda array: np.broadcast_to(array, resized(shape, axis, array.shape[own])), shape, axis)
    return layout.align(team, np.broadcast_to(layout.gather(team, x), shape), axis, cuts)


def cuts_for(team: Team, operands: Sequence[Any], shape: Shape, axis: int) -> Cuts:
    """The cuts of an operand that stretches to `shape` and is split on that axis, or else the default ones."""
    for x in operands:
        if type(x) is Part and x.axis - x.ndim == axis - len(shape) and x.shape[x.axis] == shape[axis]:
            return x.cuts
    return team.default_cuts(shape[axis])


@algorithm("broadcast")
def _broadcast(job: Job) -> Any:
    team, [x], shape, axis = job.team, job.operands, job.result.shape, job.plan.results[0]
    if axis is None:
        return np.broadcast_to(layout.gather(team, x), shape)
    return stretched(team, x, shape, axis, cuts_for(team, [x], shape, axis))


def joined(team: Team, arrays: Sequence[Any], axis: int, split: int, dtype: Any) -> Part:
    """The arrays end to end along `axis`, split along `split`."""
    ends = list(itertools.accumulate((x.shape[axis] for x in arrays), initial=0))
    shape = resized(arrays[0].shape, axis, ends[-1])
    cuts = team.default_cuts(ends[-1]) if axis == split else cuts_for(team, arrays, shape, split)
    runs = team.runs(cuts, math.prod(shape) * np.dtype(dtype).itemsize)
    result = Part(shape, dtype, split, cuts, [(a, team.empty(resized(shape, split, b - a), dtype)) for a, b in runs])
    for x, (first, end) in zip(arrays, itertools.pairwise(ends), strict=True):
        own = tuple([min(max(at, first), end) - first for at in cuts]) if axis == split else cuts
        for start, array in layout.align(team, x, split, own).pieces:
            start += first if axis == split else 0
            for at, target in result.within(start, start + array.shape[split]):
                source = cut(array, split, at - start, at - start + target.shape[split])
                (target if axis == split else cut(target, axis, first, end))[...] = source
    return result


@algorithm("join")
def _join(job: Job) -> Any:
    team, result, axis, split = job.team, job.result, job.attrs["axis"], job.plan.results[0]
    arrays = [x if type(x) is Part else np.asarray(x) for x in job.operands]
    if job.op.name == "stack":
        arrays = [reshaped(team, x, resized(result.shape, axis % result.ndim, 1)) for x in arrays]
    elif axis is None:
        arrays = [reshaped(team, x, (x.size,)) for x in arrays]
    return joined(team, arrays, (axis or 0) % result.ndim, split or 0, result.dtype)


@algorithm("repeat")
def _repeat(job: Job) -> Any:
    team, (x, counts), axis, split = job.team, job.operands, job.attrs["axis"], job.plan.results[0] or 0
    kernel, x = job.op.bind(np, job.attrs), layout.align(team, x, split)
    if split != axis:
        counts = layout.gather(team, counts)
        length = kernel(np.empty(resized(x.shape, split, 0), bool), counts).shape[axis]
        team.store.reserve(sum(array.nbytes for array in x.arrays) * length // max(x.shape[axis], 1))
        return x.mapped(lambda array: team.keep(kernel(array, counts)), resized(x.shape, axis, length), split)
    counts = stretched(team, counts, (x.shape[axis],), 0, x.cuts)
    if any(np.any(array < 0) for array in counts.arrays):
        raise ValueError("repeats may not contain negative values.")
    totals = [int(counts.rows(*block).sum()) for block in itertools.pairwise(team.own_cuts(x.cuts))]
    cuts = team.counted(totals)
    team.store.reserve(sum(totals) * math.prod(resized(x.shape, axis, 1)) * x.dtype.itemsize)
    arrays = [team.keep(kernel(x.rows(*run), counts.rows(*run))) for run in team.runs(x.cuts, x.nbytes)]
    return Part(
        resized(x.shape, axis, cuts[-1]), x.dtype, axis, cuts, laid_end_to_end(team.span(cuts)[0], arrays, axis)
    )


@algorithm("corners")
def _corners(job: Job) -> Any:
    [x], edge = job.operands, job.attrs["edge"]
    if type(x) is not Part:
        return job.op.compute(np, x, edge=edge)
    length = x.shape[x.axis]

    def shown(array: Any) -> Any:
        for axis, n in enumerate(x.shape):
            if axis != x.axis and n > 2 * edge:
                array = np.concatenate([cut(array, axis, 0, edge), cut(array, axis, n - edge, n)], axis)
        return array

    ends = [range(length)] if length <= 2 * edge else [range(edge), range(length - edge, length)]
    parts = [
        _ascending_rows(x, rows).mapped(shown, resized(job.result.shape, x.axis, len(rows)), x.axis) for rows in ends
    ]
    return np.concatenate([layout.gather(job.team, part) for part in parts], x.axis)
