"""Quantiles and partitions of a few long lines that are cut."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.extended import statistics_quantiles as ops
from farhand.ops.extended.statistics_partitions import check_ranks, partition
from farhand.ops.indexing import ARRAY
from farhand.protos import wire
from farhand.worker.pool import layout, shapes
from farhand.worker.pool.jobs import Job, algorithm, run
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team

Change = Callable[[NDArray[Any]], NDArray[Any]]
_FEW = 1 << 16  # So many elements may always come to every task.
_LEAST_STEP = 16  # Of a longer line, at most one element in so many is a sample.
_FEW_RANKS = 32  # For more, a pass over the elements for each costs more than sorting them.
_DEVIATIONS = 5  # A random sample misjudges a rank by more than so many standard deviations once in a million times.


@algorithm("partition")
def _partition(job: Job) -> Any:
    team, (x, kth), axis = job.team, job.operands, job.attrs["axis"]
    kth = layout.gather(team, kth)
    if x.nbytes <= wire.MIB:
        x = layout.gather(team, x)
        return team.agreed(lambda: job.op.compute(np, x, kth, axis=axis))[0]
    check_ranks(kth, x.shape[axis])
    return run(team, "sort" if job.op is partition else "argsort", x, axis=axis, descending=False, stable=True)


@algorithm("quantile")
def _quantile(job: Job) -> Any:
    team, (x, q, *weights), result = job.team, job.operands, job.result
    axes, q = job.attrs["axes"], layout.gather(team, q)
    x, vector = x if type(x) is Part else np.asarray(x), ops.checked(q)
    if not result.size:
        return np.empty(result.shape, result.dtype)
    if not x.size or not axes:  # With no axes to reduce, only a lone element comes here.
        operands = [layout.gather(team, each) for each in (x, *weights)]
        return team.agreed(lambda: job.op.compute(np, operands[0], q, *operands[1:], **job.attrs))[0]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    split = x.axis if type(x) is Part and x.axis in axes else max(axes, key=lambda axis: x.shape[axis])
    x = layout.align(team, x, split)
    weights = [shapes.stretched(team, each, x.shape, split, x.cuts) for each in weights]
    arrays = [
        shapes.transposed(each, [*kept, split, *(axis for axis in axes if axis != split)]) for each in (x, *weights)
    ]
    found = np.empty((len(vector), *arrays[0].shape[: len(kept)]), result.dtype)
    for place in np.ndindex(found.shape[1:]):
        lines = [shapes.sliced(team, each, place) for each in arrays]
        found[:, *place] = (_weighted if weights else _unweighted)(job, vector, *lines)
    return (found + result.dtype.type(0)).reshape(result.shape)


def _unweighted(job: Job, q: NDArray[Any], line: Part) -> Any:
    team, method, count = job.team, job.attrs["method"], _numbers_in(job.team, line)
    if ops.are_void(count, line.size, job.attrs["skip_nan"]):
        return np.nan
    ranks = ops.ranks_of(np.array([count]), q, method)
    wanted, back = np.unique(np.concatenate(ranks[:2]), return_inverse=True)
    if count > _FEW and len(wanted) <= _FEW_RANKS:
        found = _selected(team, line, *_narrowed(team, line, count, wanted))
    elif count > _FEW and _step(team, count, wanted) < _LEAST_STEP:
        values = run(team, "sort", shapes.reshaped(team, line, (line.size,)), axis=0, descending=False, stable=False)
        found = _taken(team, values, wanted)
    else:
        found = _selected(team, line, _numbers, count, wanted)
    low, high = np.split(found[back], 2)
    return team.agreed(lambda: ops.mixed(low, high, ranks, method, job.result.dtype))[0]


def _numbers(x: NDArray[Any]) -> NDArray[Any]:
    return x[~is_nan] if (is_nan := np.isnan(x)).any() else x


def _numbers_in(team: Team, line: Part) -> int:
    return line.size - int(_summed(team, sum(np.count_nonzero(np.isnan(array)) for array in line.arrays)))


def _summed(team: Team, counts: Any) -> Any:
    return sum(each for [each] in team.all_gather([np.asarray(counts, np.int64)]))


def _taken(team: Team, values: Part, places: NDArray[Any]) -> Any:
    return layout.gather(team, run(team, "take", values, places, key=(ARRAY,)))


def _narrowed(team: Team, line: Part, count: int, ranks: NDArray[Any]) -> tuple[Change, int, NDArray[Any]]:
    """What leaves few elements of a block but those of these ascending ranks, how many it leaves in all, and their
    ranks among those. A random sample says where to look, and counting shows whether it was right.
    """
    random, wanted = np.random.default_rng(team.rank), min(line.size // (4 * _LEAST_STEP), _FEW)
    drawn = [array.flat[random.integers(array.size, size=array.size * wanted // line.size)] for array in line.arrays]
    heard = team.all_gather([_numbers(np.concatenate([np.empty(0, line.dtype), *drawn]))])
    sample = np.sort(np.concatenate([each for [each] in heard]))
    places, margin = ranks * len(sample) // count, int(_DEVIATIONS * math.sqrt(len(sample)) / 2)
    windows: list[list[Any]] = []  # Ascending and apart. None stands for an open end.
    for first, last in zip(places - margin, places + margin, strict=True):
        low, high = sample[first] if first > 0 else None, sample[last] if last < len(sample) - 1 else None
        if windows and (low is None or windows[-1][1] is None or low <= windows[-1][1]):
            windows[-1][1] = high
        else:
            windows.append([low, high])

    def tally(start: int, stop: int) -> NDArray[Any]:
        block = line.rows(start, stop)
        ends = [
            (low is not None and block < low, block == block if high is None else block <= high)
            for low, high in windows
        ]
        return np.array([list(map(np.count_nonzero, pair)) for pair in ends])

    def keep(block: NDArray[Any]) -> NDArray[Any]:
        is_kept = np.zeros(block.shape, bool)
        for low, high in windows:
            is_kept |= (block == block if low is None else block >= low) & (high is None or block <= high)
        return block.compress(is_kept)

    own = sum(team.each(tally, team.own_blocks(line.cuts)), np.zeros((len(windows), 2), np.int64))
    starts, stops = _summed(team, own).T
    which, sizes = np.searchsorted(starts, ranks, "right") - 1, stops - starts
    if which[0] < 0 or (ranks >= stops[which]).any():
        return _numbers, count, ranks
    return keep, int(sizes.sum()), ranks - (stops - np.cumsum(sizes))[which]


def _step(team: Team, count: int, ranks: NDArray[Any]) -> int:
    """A sample stands for so many elements, and a rank leaves as many of each block in doubt. This evens the two."""
    return math.isqrt(count // (team.options.blocks * len(ranks))) or 1


def _selected(team: Team, line: Part, keep: Change, count: int, ranks: NDArray[Any]) -> NDArray[Any]:
    """The elements of these ranks, among the `count` that `keep` leaves of the blocks.

    Every `step`th element of each sorted block is a sample. So the sample of rank j has at least `(j + 1) * step`
    elements up to it, and fewer than `(j + blocks) * step` below it. Only elements strictly between two samples
    are moved, and those are few even if many are equal.
    """

    def ordered(start: int, stop: int) -> NDArray[Any]:
        return np.sort(keep(line.rows(start, stop).ravel()))

    blocks, step, none = team.own_blocks(line.cuts), _step(team, count, ranks), np.empty(0, line.dtype)
    # Under a memory limit they are sorted twice, so that only one is held at a time.
    held = list(team.each(ordered, blocks)) if team.memory.limit is None else None
    own = [block[step - 1 :: step].copy() for block in held or team.each(ordered, blocks)]
    samples = np.sort(np.concatenate([each for [each] in team.all_gather([np.concatenate([none, *own])])]))
    # The samples that bound a rank from below and from above, where there are such.
    firsts, lasts = ranks // step - team.options.blocks, ranks // step
    bounds = np.unique(np.concatenate([samples[firsts[firsts >= 0]], samples[lasts[lasts < len(samples)]]]))
    # The bounds part the elements into classes: those below the first, those equal to it, those up to the next...
    is_open = np.zeros(len(bounds) + 1, bool)
    for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
        start = np.searchsorted(bounds, samples[first], "right") if first >= 0 else 0
        is_open[start : np.searchsorted(bounds, samples[last]) + 1 if last < len(samples) else None] = True
    sizes, candidates = np.zeros(2 * len(bounds) + 1, np.int64), [none]
    for block in held or team.each(ordered, blocks):
        inner = np.stack([block.searchsorted(bounds), block.searchsorted(bounds, "right")], axis=1)
        ends = np.concatenate([[0], inner.ravel(), [len(block)]])
        sizes += np.diff(ends)
        candidates.append(np.concatenate([none, *(block[a:b] for a, b in ends.reshape(-1, 2)[is_open])]))
    heard = team.all_gather([sizes, np.concatenate(candidates)])
    sizes = np.sum([each for each, _ in heard], axis=0)
    # One of each bound stands for its class, and the classes that no rank can be in are left out.
    known, shown = np.sort(np.concatenate([bounds, *(each for _, each in heard)])), np.ones_like(sizes)
    shown[::2] = sizes[::2] * is_open
    classes = np.searchsorted(np.cumsum(sizes), ranks, "right")
    within = np.where(classes % 2, 0, ranks - (np.cumsum(sizes) - sizes)[classes])
    found: NDArray[Any] = known[(np.cumsum(shown) - shown)[classes] + within]
    return found


def _weighted(job: Job, q: NDArray[Any], line: Part, weights: Part) -> Any:
    team, skip_nan, count = job.team, job.attrs["skip_nan"], _numbers_in(job.team, line)
    ops.check_weights(_summed(team, any((array < 0).any() for array in weights.arrays)))
    if skip_nan and not count:
        return np.nan
    line, weights = (shapes.reshaped(team, each, (line.size,)) for each in (line, weights))
    order = run(team, "argsort", line, axis=0, descending=False, stable=True)
    order = shapes.sliced(team, order, ((None, count if skip_nan else None, None),))
    ordered = layout.align(team, run(team, "take", weights, order, key=(ARRAY,)), 0)
    start, stop = team.span(ordered.cuts)
    running, total = team.empty((stop - start,), np.dtype(float)), np.zeros(1)
    running[...] = layout.share(team, ordered)
    # One task after another, so that the sums round as NumPy's do: a last bit can decide between two elements.
    for rank in range(team.size):
        if rank == team.rank and len(running):
            running[0] += total[0]
            total = np.cumsum(running, out=running)[-1:]
        [total] = team.all_gather([total])[rank]
    ops.check_weights(False, total)
    if ops.are_void(count, line.size, skip_nan):
        return np.nan
    return _taken(team, line, _taken(team, order, _summed(team, ops.short_of(running[None], total, q)[0])))
