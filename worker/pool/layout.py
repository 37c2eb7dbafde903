"""Brings an array, split or whole, into another layout."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Shape
from farhand.ops.dtypes import detached
from farhand.ops.layouts import Cuts, Span, overlap
from farhand.protos import forms, wire
from farhand.protos.encoding import Allocator
from farhand.worker.pool.part import Part, Piece, cut, laid_end_to_end, resized
from farhand.worker.pool.team import Team
from farhand.worker.storage.memory import Memory

_SPARSE = 8  # How many times its own size a view spans.


def window(team: Team, x: Part, wanted: Sequence[Span]) -> list[Piece]:
    """This task's rows, of those that each task wants. Only rows that a task lacks are moved."""
    held, rank = team.spans(x.cuts), team.rank
    letters = {}
    for other in range(team.size):
        given, taken = overlap(held[rank], wanted[other]), overlap(held[other], wanted[rank])
        if given or taken:
            letters[other] = [array for _, array in x.within(*given)] if given else []
    received = team.swap(letters)
    arrays = [array for other in sorted(received) for array in received[other]]
    return list(laid_end_to_end(max(wanted[rank][0], 0), arrays, x.axis))


def gather(team: Team, x: Any) -> Any:
    """All of it on every task. A scalar, or an array that is whole, is left as it is."""
    if type(x) is not Part:
        return x
    x, result = dense(team, x), team.empty(x.shape, x.dtype)
    for spans in team.rounds(x.cuts, x.nbytes * team.size):
        own = [array for _, array in x.within(*spans[team.rank])]
        for (start, _), arrays in zip(spans, team.all_gather(own), strict=True):
            for at, array in laid_end_to_end(start, arrays, x.axis):
                cut(result, x.axis, at, at + array.shape[x.axis])[...] = array
    return result


def align(team: Team, x: Any, axis: int, cuts: Cuts | None = None) -> Part:
    """`x` split along `axis`, at its own cuts or the default ones if none are given. The pieces may be views."""
    if type(x) is Part and x.axis == axis:
        if cuts is None or cuts == x.cuts:
            return x
        return Part(x.shape, x.dtype, axis, cuts, window(team, x, team.spans(cuts)))
    cuts = cuts or team.default_cuts(x.shape[axis])
    if type(x) is Part:
        return _turned(team, x, axis, cuts)
    start, stop = team.span(cuts)
    return Part(x.shape, x.dtype, axis, cuts, [(start, cut(x, axis, start, stop))])


def share(team: Team, x: Part) -> NDArray[Any]:
    """This task's rows as one array."""
    return joined(team.memory, x) if team.memory.spills and len(x.arrays) > 1 else x.rows(*team.span(x.cuts))


def joined(memory: Memory, x: Part) -> NDArray[Any]:
    """Its pieces in a new array, which may be on disk."""
    rows = sum([array.shape[x.axis] for array in x.arrays])
    result = memory.allocate(resized(x.shape, x.axis, rows), x.dtype, lasts=True)
    for at, array in laid_end_to_end(0, x.arrays, x.axis):
        memory.fill(cut(result, x.axis, at, at + array.shape[x.axis]), array)
    return result


def dense(team: Team, x: Part) -> Part:
    """On a task that spills, `x` with a copy of each piece that picks a few elements from many pages.

    One kernel that read them all would bring every one of those pages into memory.
    """
    if not team.memory.spills or x.demand is not None or not any(map(_is_sparse, x.arrays)):
        return x
    return x.mapped(lambda array: team.memory.copy(array) if _is_sparse(array) else array, x.shape, x.axis)


def _is_sparse(array: NDArray[Any]) -> bool:
    low, high = np.lib.array_utils.byte_bounds(array)
    return bool(high - low > max(wire.MIB, _SPARSE * array.nbytes))


def conform(team: Team, x: Any, axis: int | None) -> Any:
    """`x` as a result that is split along `axis`, or whole."""
    if axis is None:
        return team.keep(gather(team, x))
    if type(x) is Part:
        return align(team, x, axis)
    return own(team, align(team, np.asarray(x), axis))


def own(team: Team, x: Part) -> Part:
    """`x` with pieces that keep no larger buffer alive."""
    return x.mapped(lambda array: team.keep(detached(array)), x.shape, x.axis)


def _turned(team: Team, x: Part, axis: int, cuts: Cuts) -> Part:
    pieces, rounds = [], team.rounds(cuts, x.nbytes)
    if len(rounds) > 1 and (way := _other_way(team, x)) is not None:
        return way(team, x, axis, cuts)
    for spans in rounds:
        start, stop = spans[team.rank]
        letters = [[cut(array, axis, *span) for array in x.arrays] if span[0] < span[1] else [] for span in spans]
        strips = [strip for arrays in team.all_to_all(letters) for strip in arrays]
        if start < stop:
            team.store.reserve(x.nbytes // x.shape[axis] * (stop - start))
            shape = resized(x.shape, axis, stop - start)
            pieces.append((start, team.keep(np.concatenate(strips, x.axis) if strips else np.empty(shape, x.dtype))))
        del strips
    return Part(x.shape, x.dtype, axis, cuts, pieces)


def _other_way(team: Team, x: Part) -> Callable[[Team, Part, int, Cuts], Part] | None:
    """The same on every task. On one host, rounds through shared memory make fewer copies than a stream."""
    is_in_order = all(forms.split(np.moveaxis(array, x.axis, 0))[1] is None for array in x.arrays)
    own = np.array([is_in_order, team.post.spans_hosts(), team.memory.spills])
    in_order, spans_hosts, spills = np.array([flags for [flags] in team.all_gather([own])]).T
    return _in_one_pass if spills.any() else _streamed if in_order.all() and spans_hosts.any() else None


def _in_one_pass(team: Team, x: Part, axis: int, cuts: Cuts) -> Part:
    """`_turned` for arrays on disk, where a round that took a few columns would read every page.

    Each round takes the next rows of the source, and adds one stretch to each piece of the result.
    """
    pieces = [(a, _rows_first(team, x, resized(x.shape, axis, b - a))) for a, b in team.runs(cuts, x.nbytes)]
    first = team.span(cuts)[0]
    for spans in team.rounds(x.cuts, x.nbytes):
        own = [array for _, array in x.within(*spans[team.rank])]
        letters = [[cut(array, axis, a, b) for array in own] if a < b else [] for a, b in team.spans(cuts)]
        for (start, _), strips in zip(spans, team.all_to_all(letters), strict=True):
            for at, strip in laid_end_to_end(start, strips, x.axis):
                for a, piece in pieces:
                    source = cut(strip, axis, a - first, a - first + piece.shape[axis])
                    team.memory.fill(cut(piece, x.axis, at, at + strip.shape[x.axis]), source)
    return Part(x.shape, x.dtype, axis, cuts, pieces)


def _rows_first(team: Team, x: Part, shape: Shape) -> NDArray[Any]:
    """An empty array in which the split axis of `x` is the slowest in memory."""
    return np.moveaxis(team.empty((shape[x.axis], *shape[: x.axis], *shape[x.axis + 1 :]), x.dtype), 0, x.axis)


def _streamed(team: Team, x: Part, axis: int, cuts: Cuts) -> Part:
    """`_turned` in one round, since a link falls idle between two. It needs no room but the result's.

    The old split axis is the slowest in memory, so what each task sends is one stretch of the result.
    """
    start, stop = team.span(cuts)
    result = np.moveaxis(_rows_first(team, x, resized(x.shape, axis, stop - start)), x.axis, 0)
    stretches = [result[a:b] for a, b in team.spans(x.cuts)]
    letters = [[cut(array, axis, a, b) for array in x.arrays] if a < b else [] for a, b in team.spans(cuts)]
    into = {rank: _carving(team, stretch) for rank, stretch in enumerate(stretches)}
    for rank, arrays in team.swap(dict(enumerate(letters)), into).items():
        strips = [np.moveaxis(array, x.axis, 0) for array in arrays]
        if not all(_lies_at(strip, stretches[rank][at:]) for at, strip in laid_end_to_end(0, strips, 0)):
            is_tangled = any(np.may_share_memory(strip, result) for strip in strips)
            np.concatenate([strip.copy() for strip in strips] if is_tangled else strips, out=stretches[rank])
    return Part(x.shape, x.dtype, axis, cuts, [(start, np.moveaxis(result, 0, x.axis))])


def _carving(team: Team, stretch: NDArray[Any]) -> Allocator:
    """Gives out the stretch from its start, and new memory for what does not fit, as when a pull starts again."""
    rest = stretch.reshape(-1)

    def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        nonlocal rest
        if (size := math.prod(shape)) > len(rest) or dtype != rest.dtype:
            return team.memory.allocate(shape, dtype)
        array, rest = rest[:size], rest[size:]
        return array.reshape(shape)

    return allocate


def _lies_at(strip: NDArray[Any], target: NDArray[Any]) -> bool:
    return strip.flags.c_contiguous and strip.ctypes.data == target.ctypes.data
