"""Convolutions. The blocks of the result and the slices of the kernel decide how sums round, and the tasks do not."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.layouts import Span
from farhand.worker.pool import layout
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team

KERNEL_SLICE = 1 << 18  # The most elements of the kernel, and so of a halo, that a task holds at a time.


def _reachable(team: Team, x: Any, wanted: list[Span]) -> Part:
    """A vector of which each task can read the elements that it wants."""
    pieces = layout.window(team, x, wanted) if type(x) is Part else [(0, x)]
    return Part(x.shape, x.dtype, 0, (), pieces)


def _terms(job: Job, cuts: tuple[int, ...], taps: Span) -> Any:
    """For each of this task's blocks, what one slice of the kernel adds to it."""
    team, (signal, kernel), first = job.team, job.operands, job.attrs["first"] + taps[0]

    def reach(start: int, stop: int) -> Span:
        low, high = max(first + start, 0), min(first + stop - 1 + taps[1] - taps[0], signal.size)
        return (low, high) if start < stop and low < high else (0, 0)

    weights = np.ascontiguousarray(_reachable(team, kernel, [taps] * team.size).rows(*taps))
    near = _reachable(team, signal, [reach(*span) for span in team.spans(cuts)])

    def term(start: int, stop: int) -> NDArray[Any]:
        low, high = reach(start, stop)
        found: NDArray[Any] = job.op.compute(
            np, near.rows(low, high), weights, first=first + start - low, count=stop - start
        )
        return found

    return team.each(term, team.own_blocks(cuts))


@algorithm("convolve")
def _convolve(job: Job) -> Part:
    team, result, length = job.team, job.result, job.operands[1].size
    cuts = team.default_cuts(result.size)
    start, stop = team.span(cuts)
    team.store.reserve((stop - start) * result.dtype.itemsize)
    sums = list(map(team.keep, _terms(job, cuts, (0, min(KERNEL_SLICE, length)))))
    for at in range(KERNEL_SLICE, length, KERNEL_SLICE):
        for total, term in zip(sums, _terms(job, cuts, (at, min(at + KERNEL_SLICE, length))), strict=True):
            total += term
    return Part(result.shape, result.dtype, 0, cuts, zip([row for row, _ in team.own_blocks(cuts)], sums, strict=True))
