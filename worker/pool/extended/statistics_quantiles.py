"""Quantiles of a few long lines that are cut."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.extended import statistics_quantiles as ops
from farhand.ops.indexing import ARRAY
from farhand.worker.pool import layout, shapes
from farhand.worker.pool.jobs import Job, algorithm, run
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team

Runs = Callable[[], Iterator[NDArray[Any]]]
_FEW = 1 << 16  # So many elements may always come to every task.
_MOST_SHARED = 8  # Of a longer line, at most one element in so many does.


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
    team, method = job.team, job.attrs["method"]
    # A sample stands for `step` elements, and a rank leaves two steps of each block in doubt. This evens out the two.
    step = math.isqrt(line.size // (2 * team.options.blocks * len(q))) or 1
    if line.size > _FEW and step < 2 * _MOST_SHARED:
        count = _numbers_in(team, line)

        def pick(ranks: NDArray[Any]) -> Any:
            values = run(
                team, "sort", shapes.reshaped(team, line, (line.size,)), axis=0, descending=False, stable=False
            )
            return _taken(team, values, ranks)

    else:
        count, pick = _selection(team, line, step)
    if ops.are_void(count, line.size, job.attrs["skip_nan"]):
        return np.nan
    ranks = ops.ranks_of(np.array([count]), q, method)
    low, high = np.split(pick(np.concatenate(ranks[:2])), 2)
    return team.agreed(lambda: ops.mixed(low, high, ranks, method, job.result.dtype))[0]


def _numbers_in(team: Team, line: Part) -> int:
    return line.size - int(_summed(team, sum(np.count_nonzero(np.isnan(array)) for array in line.arrays)))


def _summed(team: Team, counts: Any) -> Any:
    return sum(each for [each] in team.all_gather([np.asarray(counts, np.int64)]))


def _taken(team: Team, values: Part, places: NDArray[Any]) -> Any:
    return layout.gather(team, run(team, "take", values, places, key=(ARRAY,)))


def _sorted_blocks(team: Team, line: Part) -> Runs:
    """Each of this task's blocks in order, less its NaNs. Under a memory limit they are sorted anew each time."""

    def ordered(start: int, stop: int) -> NDArray[Any]:
        block = np.sort(line.rows(start, stop), axis=None)
        return block[: len(block) - np.count_nonzero(np.isnan(block))] if np.isnan(block[-1]) else block

    line.compute()
    blocks = team.own_blocks(line.cuts)
    if team.memory.limit is not None:
        return lambda: team.each(ordered, blocks)
    kept = list(team.each(ordered, blocks))
    return lambda: iter(kept)


def _selection(team: Team, line: Part, step: int) -> tuple[int, Callable[[NDArray[Any]], NDArray[Any]]]:
    """How many elements are numbers, and what gives those of some ranks.

    Every `step`th element of each sorted block is a sample. So the sample of rank j has at least `(j + 1) * step`
    elements up to it, and fewer than `(j + blocks) * step` below it. Only elements strictly between two samples
    are moved, and those are few even if many are equal.
    """
    runs, none = _sorted_blocks(team, line), np.empty(0, line.dtype)
    own = [(len(block), block[step - 1 :: step].copy()) for block in runs()]
    heard = team.all_gather([np.array(sum(n for n, _ in own)), np.concatenate([none, *(each for _, each in own)])])
    samples = np.sort(np.concatenate([each for _, each in heard]))

    def pick(ranks: NDArray[Any]) -> NDArray[Any]:
        # The samples that bound a rank from below and from above, where there are such.
        firsts, lasts = ranks // step - team.options.blocks, ranks // step
        bounds = np.unique(np.concatenate([samples[firsts[firsts >= 0]], samples[lasts[lasts < len(samples)]]]))
        # The bounds part the elements into classes: those below the first, those equal to it, those up to the next...
        is_open = np.zeros(len(bounds) + 1, bool)
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            start = np.searchsorted(bounds, samples[first], "right") if first >= 0 else 0
            is_open[start : np.searchsorted(bounds, samples[last]) + 1 if last < len(samples) else None] = True
        sizes, candidates = np.zeros(2 * len(bounds) + 1, np.int64), [none]
        for block in runs():
            inner = np.stack([block.searchsorted(bounds, side) for side in ("left", "right")], axis=1)  # type: ignore[call-overload]
            ends = np.concatenate([[0], inner.ravel(), [len(block)]])
            sizes += np.diff(ends)
            candidates.append(np.concatenate([block[a:b] for a, b in ends.reshape(-1, 2)[is_open]] or [none]))
        heard = team.all_gather([sizes, np.concatenate(candidates)])
        sizes = np.sum([each for each, _ in heard], axis=0)
        # One of each bound stands for its class, and the classes that no rank can be in are left out.
        known = np.sort(np.concatenate([bounds, *(each for _, each in heard)]))
        shown = np.ones_like(sizes)
        shown[::2] = sizes[::2] * is_open
        classes = np.searchsorted(np.cumsum(sizes), ranks, "right")
        within = np.where(classes % 2, 0, ranks - (np.cumsum(sizes) - sizes)[classes])
        found: NDArray[Any] = known[(np.cumsum(shown) - shown)[classes] + within]
        return found

    return int(sum(n for n, _ in heard)), pick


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
