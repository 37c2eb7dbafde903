"""Counting by bin, and looking elements up in a table that is cut."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import meta
from farhand.ops.extended import statistics_bins as ops
from farhand.ops.extended.statistics_tables import SHORT_TABLE, bin_index
from farhand.ops.indexing import ARRAY
from farhand.ops.searching import INDEX
from farhand.worker.pool import layout, reductions, shapes
from farhand.worker.pool.jobs import Job, algorithm, run
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team


def _split(team: Team, x: Any) -> Part:
    return x if type(x) is Part else layout.align(team, np.reshape(x, -1), 0)


@algorithm("tally")
def _tally(job: Job) -> Any:
    team, (given, *others), attrs = job.team, job.operands, job.attrs
    if not getattr(given, "size", 1):
        return job.op.compute(np, *[layout.gather(team, each) for each in job.operands], **attrs)
    x = _split(team, given)
    if job.op is ops.histogram:
        others = [layout.gather(team, others[0])]
    else:
        others = [layout.align(team, shapes.reshaped(team, each, x.shape), x.axis, x.cuts) for each in others]
        length = attrs["length"]
        if attrs["grows"]:
            least, most = (run(team, end, x, axis=None, keepdims=False) for end in ("min", "max"))
            length = ops.length_for(least, most, length)
        if length > max(SHORT_TABLE, x.size // team.options.blocks):  # A block's counts would outweigh it.
            amounts = run(team, "astype", others[0], dtype=attrs["dtype"]) if others else np.ones((), INDEX)
            return run(team, "scatter", amounts, run(team, "astype", x, dtype=INDEX), key=(ARRAY,), shape=(length,))
        attrs = attrs | {"length": length, "grows": False}
        job = job._replace(call=job.call._replace(results=[meta((length,), attrs["dtype"])]))
    for each in (x, *others):
        if type(each) is Part:
            each.compute()

    def leaf(start: int, stop: int) -> Any:
        rows = [each.rows(start, stop) if type(each) is Part else each for each in (x, *others)]
        return [job.op.compute(np, *rows, **attrs)]

    return reductions.combined(job, x.cuts, leaf, reductions.pairwise(np.add), np.asarray)


@algorithm("table")
def _table(job: Job) -> Any:
    """Each task answers from its own rows of the table and the next one, by the op's own kernel."""
    team, (given, *tables), result = job.team, job.operands, job.result
    length, x = tables[0].shape[0], _split(team, given)
    if not x.size:
        return np.empty(result.shape, result.dtype)
    if length < 2:  # The plan sends so short a table here only with few elements.
        operands = [layout.gather(team, each) for each in job.operands]
        return team.agreed(lambda: job.op.compute(np, *operands))[0]
    cuts = team.default_cuts(length)
    spans = [(a, min(b + 1, length)) if a < min(b, length - 1) else (0, 0) for a, b in team.spans(cuts)]
    holders, (start, stop) = np.flatnonzero([b for _, b in spans]), spans[team.rank]
    own = [
        Part(each.shape, each.dtype, 0, cuts, layout.window(team, layout.align(team, each, 0), spans)).rows(start, stop)
        for each in tables
    ]
    bounds = np.concatenate([first for [first] in team.all_gather([own[0][:1]])])[1:]

    def answer(asked: NDArray[Any]) -> NDArray[Any]:
        if not len(asked):
            return np.empty(0, result.dtype)
        found: NDArray[Any] = job.op.compute(np, asked, *own).astype(result.dtype, copy=False)
        if job.op is bin_index:
            places: NDArray[Any] = np.where(found == stop - start - 1, length - 1, found + start)
            return places
        return found

    def looked_up(first: int, last: int) -> NDArray[Any]:
        asked = (rows := x.rows(first, last)).reshape(-1)
        return team.keep(team.ask(holders[np.searchsorted(bounds, asked, "right")], [asked], answer)).reshape(
            rows.shape
        )

    pieces = [(each[team.rank][0], looked_up(*each[team.rank])) for each in team.rounds(x.cuts, 24 * x.size)]
    return shapes.reshaped(team, Part(x.shape, result.dtype, x.axis, x.cuts, pieces), result.shape)
