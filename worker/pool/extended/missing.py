"""Sliding windows over split arrays. The reductions that skip NaNs are with the other reductions."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.extended import missing_windows
from farhand.ops.layouts import Cuts, Span
from farhand.worker.fusion.tiling import Tile, cut, granules
from farhand.worker.pool import layout
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part


@algorithm("windows")
def _windows(job: Job) -> Any:
    team, [x], result = job.team, job.operands, job.result
    if not result.size:
        return np.empty(result.shape, result.dtype)
    if job.op is missing_windows.rolling:
        return _rolled(job, x)
    reach = x.shape[x.axis] - result.shape[x.axis]
    cuts = tuple([min(at, result.shape[x.axis]) for at in x.cuts])
    wanted = [(start, stop + reach * (start < stop)) for start, stop in team.spans(cuts)]
    rows = Part(x.shape, x.dtype, x.axis, x.cuts, layout.window(team, x, wanted))
    if job.op is missing_windows.moving:
        return _moved(job, rows, cuts, reach)
    view = job.op.bind(np, job.attrs)
    pieces = [(a, view(team.keep(rows.rows(a, b + reach)))) for a, b in _runs(rows, team.span(cuts), reach)]
    return Part(result.shape, result.dtype, x.axis, cuts, pieces)


def _by_granules(job: Job, axis: int, cuts: Cuts, reach: int, fill: Callable[[int, int, NDArray[Any]], None]) -> Part:
    """The result, of which `fill(start, stop, out)` writes those rows."""
    granule = stages.granule(job.result, axis, least=1 << (2 * reach).bit_length())

    def kernel(tile: Tile, *, out: NDArray[Any]) -> NDArray[Any]:
        for start, stop in granules(tile.lengths, granule):
            fill(tile.start + start, tile.start + stop, cut(out, axis, start, stop))
        return out

    return stages.made(job, axis, cuts, kernel, granule, is_dear=True)


def _moved(job: Job, rows: Part, cuts: Cuts, reach: int) -> Part:
    attrs = job.attrs

    def fill(start: int, stop: int, out: NDArray[Any]) -> None:
        missing_windows.move([array for _, array in rows.within(start, stop + reach)], rows.axis, out, **attrs)

    return _by_granules(job, rows.axis, cuts, reach, fill)


def _rolled(job: Job, x: Part) -> Part:
    axis, end, attrs = x.axis, x.shape[x.axis], job.attrs
    is_across = attrs["axes"] == (axis,)
    before, after = (attrs["before"], attrs["window"][0] - 1 - attrs["before"]) if is_across else (0, 0)

    def reached(start: int, stop: int) -> Span:
        return (max(start - before, 0), min(stop + after, end)) if start < stop else (start, stop)

    wanted = [reached(*span) for span in job.team.spans(x.cuts)]
    rows = Part(x.shape, x.dtype, axis, x.cuts, layout.window(job.team, x, wanted))

    def fill(start: int, stop: int, out: NDArray[Any]) -> None:
        if not is_across:
            return missing_windows.roll(rows.rows(start, stop), out, **attrs)
        head, tail = (missing_windows.margin(out, axis, n) for n in (before - start, stop + after - end))
        missing_windows.move(
            [*head, *[array for _, array in rows.within(*reached(start, stop))], *tail], axis, out, **attrs
        )

    return _by_granules(job, axis, x.cuts, before + after, fill)


def _runs(rows: Part, span: Span, reach: int) -> Iterator[Span]:
    """The windows that lie within one piece, and between them those whose rows have to be joined.

    A short piece goes with its neighbours, or the joins on either side of it would copy its rows twice.
    """
    done, end = span
    for start, array in rows.pieces:
        stop = min(start + array.shape[rows.axis] - reach, end)
        if stop - start >= max(reach, 1) or (start, stop) == span:
            yield from [(done, start)] * (done < start)
            yield start, stop
            done = stop
    yield from [(done, end)] * (done < end)
