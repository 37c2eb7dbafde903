"""The methods of ufuncs, across blocks."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import elementwise
from farhand.ops.base import DType, Shape
from farhand.ops.extended.missing_summaries import Summary
from farhand.ops.extended.pointwise_methods import ASSOCIATIVE, IDEMPOTENT, bounds, change_at, folded, named, segments
from farhand.ops.indexing import ARRAY
from farhand.protos import wire
from farhand.worker.pool import jobs, layout, reductions, shapes, writes
from farhand.worker.pool.blockwise import reader
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, resized
from farhand.worker.pool.team import Team

_TALLIED = IDEMPOTENT | {
    np.add,
    np.subtract,
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
    np.logical_and,
    np.logical_or,
}
# Changing these changes how sums round.
_SMALL_TARGET = 4 * wire.MIB  # A task may hold a few copies of it, however small its share of the values.
_ROUTED = 16  # Sending a value to its place takes longer than combining so many elements of two such copies.


@algorithm("ufunc.reduce")
def _reduce(job: Job) -> Any:
    team, [x], ufunc = job.team, job.operands, named(job.attrs["ufunc"])
    if not x.size:
        return job.op.compute(np, np.empty(x.shape, x.dtype), **job.attrs)
    read, axes, keepdims = reader(x, job.call.operands[0]), job.attrs["axis"], job.attrs["keepdims"]
    if ufunc in ASSOCIATIVE:

        def leaf(start: int, stop: int) -> Summary:
            return (folded(ufunc, read(start, stop), axes, keepdims),)

        return reductions.combined(job, x.cuts, leaf, reductions.pairwise(ufunc), np.asarray)
    last: list[NDArray[Any]] = []

    def advance(carry: Summary) -> Summary:
        for block in team.own_blocks(x.cuts):
            carry = [folded(ufunc, np.ascontiguousarray(np.concatenate([*carry, read(*block)], x.axis)), axes, True)]
        last.extend(carry if team.options.blocks - 1 in team.blocks else ())
        return carry

    reductions.passed_on(team, advance)
    cuts = (*[0] * team.options.blocks, 1)
    row = Part(resized(x.shape, x.axis, 1), x.dtype, x.axis, cuts, [(0, team.keep(each)) for each in last])
    return row if keepdims else shapes.sliced(team, row, (*[shapes.ALL] * x.axis, 0), whole=job.plan.results[0] is None)


@algorithm("ufunc.accumulate")
def _accumulate(job: Job) -> Any:
    ufunc = named(job.attrs["ufunc"])
    return reductions.scanned(job, ufunc, in_order=ufunc not in ASSOCIATIVE)


def _segments_here(team: Team, indices: Any, x: Part) -> list[NDArray[Any]]:
    """The numbers, starts and stops of the segments that have some of this task's rows, by number."""
    indices, length = layout.align(team, indices, 0), x.shape[x.axis]
    first, end = team.span(indices.cuts)
    pieces = layout.window(team, indices, [(a, b + 1 if a < b else b) for a, b in team.spans(indices.cuts)])
    own = np.concatenate([np.empty(0, np.int64), *(array for _, array in pieces)])
    starts, stops = (each[: end - first] for each in bounds(own, length))
    chosen = [np.flatnonzero((starts < b) & (stops > a) & (a < b)) for a, b in team.spans(x.cuts)]
    received = team.all_to_all([[each + first, starts[each], stops[each]] for each in chosen])
    return [np.concatenate(column) for column in zip(*received, strict=True)]


def _across_blocks(job: Job, x: Part, indices: Any) -> Part:
    team, ufunc, result, axis = job.team, named(job.attrs["ufunc"]), job.result, x.axis
    numbers, starts, stops = _segments_here(team, indices, x)
    read, blocks = reader(x, job.call.operands[0]), team.own_blocks(x.cuts)
    # The segments are usually in order, and these then narrow the search to a block's own.
    furthest, earliest = np.maximum.accumulate(stops), np.minimum.accumulate(starts[::-1])[::-1].copy()

    def partials(a: int, b: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Which segments have rows of the block, and what those rows come to, with the segments' axis first."""
        low, high = furthest.searchsorted(a, "right"), earliest.searchsorted(b)
        which = low + np.flatnonzero((starts[low:high] < b) & (stops[low:high] > a))
        first, end = np.maximum(starts[which] - a, 0), np.minimum(stops[which], b) - a
        if ufunc not in ASSOCIATIVE:  # One that began earlier has to wait for its carry.
            end = np.where(starts[which] < a, 1, end)
        return which, np.moveaxis(segments(ufunc, read(a, b), first, end, axis), axis, 0).copy()

    team.store.reserve(result.nbytes // result.shape[axis] * len(numbers))
    found, done = list(team.each(partials, blocks)), []

    def advance(carry: Summary) -> Summary:
        for (a, b), (which, values) in zip(blocks, found, strict=True):
            going_on = np.flatnonzero(starts[which] < a)
            if ufunc in ASSOCIATIVE and len(going_on):
                values[going_on] = ufunc(carry[0], values[going_on])
            elif len(going_on):
                rows = np.moveaxis(read(a, b), axis, 0)
                for at, before in zip(going_on, carry[0], strict=True):
                    values[at] = folded(ufunc, np.concatenate([[before], rows[: stops[which[at]] - a]]).copy(), (0,))
            ends = stops[which] <= b
            done.append((numbers[which[ends]], values[ends]))
            carry = [values[~ends]]
        return carry

    reductions.passed_on(team, advance)
    cuts = team.default_cuts(result.shape[axis])
    (first, end), owners = team.span(cuts), [stop for _, stop in team.spans(cuts)]
    rows = np.moveaxis(team.empty(resized(result.shape, axis, end - first), result.dtype), axis, 0)
    sent = [np.concatenate(column) for column in zip((numbers[:0], rows[:0]), *done, strict=True)]
    for places, values in team.deal(np.searchsorted(owners, sent[0], "right"), sent)[0]:
        rows[places - first] = values
    return Part(result.shape, result.dtype, axis, cuts, [(first, np.moveaxis(rows, 0, axis))])


@algorithm("ufunc.reduceat")
def _reduceat(job: Job) -> Any:
    team, (x, indices), result, axis = job.team, job.operands, job.result, job.attrs["axis"]
    if not indices.size:
        return np.empty(result.shape, result.dtype)
    if type(x) is not Part or x.axis == axis:
        return _across_blocks(job, layout.align(team, x, axis), indices)
    indices, read, blocks = layout.gather(team, indices), reader(x, job.call.operands[0]), team.own_blocks(x.cuts)
    bounds(indices, x.shape[axis])
    team.store.reserve(result.nbytes // team.size)
    arrays = team.each(lambda a, b: job.op.compute(np, read(a, b), indices, **job.attrs), blocks)
    pieces = [(start, team.keep(array)) for (start, _), array in zip(blocks, arrays, strict=True)]
    return Part(result.shape, result.dtype, x.axis, x.cuts, pieces)


def _neutral(ufunc: np.ufunc, dtype: DType) -> Any:
    """What leaves any element as it is."""
    if ufunc not in IDEMPOTENT:
        return np.array(-0.0 if ufunc is np.add else ufunc.identity).astype(dtype)
    is_lowest = ufunc in (np.maximum, np.fmax)
    if dtype.kind == "f":
        return np.nan if ufunc in (np.fmax, np.fmin) else -np.inf if is_lowest else np.inf
    return not is_lowest if dtype.kind == "b" else np.iinfo(dtype).min if is_lowest else np.iinfo(dtype).max


def _points_to_tally(job: Job, ufunc: np.ufunc) -> Shape | None:
    """The shape of the indices, if it pays to combine their values per block and the result does not mind."""
    (target, values, *arrays), key = job.operands, job.attrs["key"]
    dtype = target.dtype
    if ufunc not in _TALLIED or set(key) != {ARRAY} or any(x.dtype.kind == "b" for x in arrays):
        return None
    if dtype.char in "eFD" or values.dtype != dtype or ufunc.resolve_dtypes((dtype, dtype, None))[2] != dtype:
        return None
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    worth = math.prod(shape) * (_ROUTED if target.nbytes <= _SMALL_TARGET else 1)
    return shape if worth >= math.prod(target.shape[: len(key)]) * job.team.options.blocks > 0 else None


def _tallied(job: Job, ufunc: np.ufunc, shape: Shape) -> Any:
    """Sending each value to its place would bring all of them to the few tasks that hold a small target."""
    team, (target, values, *arrays) = job.team, job.operands
    inner, rest = np.add if ufunc is np.subtract else ufunc, target.shape[len(arrays) :]
    split = (x.axis + len(shape) - x.ndim for x in arrays if type(x) is Part)
    axis = next((at for at in split if shape[at] > 1), team.options.axis_of(shape))
    cuts = shapes.cuts_for(team, arrays, shape, axis)
    keys = [shapes.stretched(team, x, shape, axis, cuts) for x in arrays]
    values = shapes.stretched(team, values, shape + rest, axis, cuts)
    for x in (*keys, values):
        x.compute()

    def leaf(start: int, stop: int) -> Summary:
        totals = np.full(target.shape, _neutral(inner, target.dtype), target.dtype)
        key = tuple([x.rows(start, stop).reshape(-1) for x in keys])
        inner.at(totals, key, values.rows(start, stop).reshape(len(key[0]), *rest))
        return (totals,)

    totals = reductions.combined(job, cuts, leaf, reductions.pairwise(inner), np.asarray)
    return jobs.run(team, elementwise.UFUNCS[ufunc].name, target, totals)


@algorithm("ufunc.at")
def _at(job: Job) -> Any:
    ufunc, box = named(job.attrs["ufunc"]), job.operands
    if shape := _points_to_tally(job, ufunc):
        return _tallied(job, ufunc, shape)
    writes.make(writes.to_key(job.team, box, job.attrs["key"], box[2:], box[1], functools.partial(change_at, ufunc)))
    return box[0]
