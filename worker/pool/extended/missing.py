"""Sliding windows over split arrays. The reductions that skip NaNs are with the other reductions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.extended import missing_windows
from farhand.ops.layouts import Span
from farhand.worker.fusion.tiling import Tile
from farhand.worker.pool import layout
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part


@algorithm("windows")
def _windows(job: Job) -> Any:
    team, [x], result = job.team, job.operands, job.result
    if not result.size:
        return np.empty(result.shape, result.dtype)
    reach = x.shape[x.axis] - result.shape[x.axis]
    cuts = tuple([min(at, result.shape[x.axis]) for at in x.cuts])
    wanted = [(start, stop + reach * (start < stop)) for start, stop in team.spans(cuts)]
    rows = Part(x.shape, x.dtype, x.axis, x.cuts, layout.window(team, x, wanted))
    if job.op is missing_windows.moving:
        attrs = job.attrs

        def moved(tile: Tile, *, out: NDArray[Any]) -> NDArray[Any]:
            return missing_windows.move(rows.rows(tile.start, tile.stop + reach), out, **attrs)

        return stages.made(job, x.axis, cuts, moved, granule=1 << (2 * reach).bit_length(), is_dear=True)
    view = job.op.bind(np, job.attrs)
    pieces = [(a, view(team.keep(rows.rows(a, b + reach)))) for a, b in _runs(rows, team.span(cuts), reach)]
    return Part(result.shape, result.dtype, x.axis, cuts, pieces)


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
