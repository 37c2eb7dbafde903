"""Sorting along the split axis, and what is built on that."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.indexing import ARRAY
from farhand.ops.searching import INDEX, sort_in_place, stable_order
from farhand.worker.pool import layout, shapes
from farhand.worker.pool.jobs import Job, algorithm, run
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team

_SAMPLES = 64  # For each task. Their shares of a sort then differ by a few percent.


def sample_sort(team: Team, x: Part, *, with_order: bool) -> list[Part]:
    """A vector's values in stable order, and the indices that give them."""
    start, stop = team.span(x.cuts)
    team.store.reserve((stop - start) * (x.dtype.itemsize + 8 * with_order))
    if with_order:
        values = layout.share(team, x)
        order = stable_order(values)
        arrays = [values[order], order + start]
        del values, order
    else:
        arrays = [np.concatenate([np.empty(0, x.dtype), *x.arrays])]
        sort_in_place(arrays[0], x.arrays)
    ends = _ends(team, arrays[0], x.shape[0])
    received = team.all_to_all([[array[a:b] for array in arrays] for a, b in itertools.pairwise(ends)])
    arrays = [np.concatenate(each) for each in zip(*received, strict=True)]
    del received
    if with_order:
        order = np.argsort(arrays[0], stable=True)
        arrays = [array[order] for array in arrays]
    else:
        arrays[0].sort(stable=True)  # It merges the sorted runs that it finds.
    # All of a task's rows count as its first block, until the cuts are evened out.
    cuts = team.counted([len(arrays[0]), *[0] * len(team.blocks)][: len(team.blocks)])
    parts = [Part(x.shape, array.dtype, 0, cuts, [(team.span(cuts)[0], team.keep(array))]) for array in arrays]
    return [layout.align(team, part, 0, team.default_cuts(x.shape[0])) for part in parts]


def _ends(team: Team, values: NDArray[Any], total: int) -> list[int]:
    """Where to cut this task's sorted values, so that each task gets about its share even if many are equal."""
    places = np.arange(0, len(values), max(1, total // (_SAMPLES * team.size**2)))
    samples = team.all_gather([values[places], places])
    keys, places = (np.concatenate(each) for each in zip(*samples, strict=True))
    ranks, order = np.repeat(np.arange(team.size), [len(each[0]) for each in samples]), np.argsort(keys, stable=True)
    ends = []
    for first in team.firsts:
        if (at := len(order) * first // team.options.blocks) in (0, len(order)):
            ends.append(len(values) if at else 0)
        elif ranks[chosen := order[at]] == team.rank:
            ends.append(int(places[chosen]))
        else:
            ends.append(int(np.searchsorted(values, keys[chosen], "right" if team.rank < ranks[chosen] else "left")))
    return ends


def _sorted_line(team: Team, line: Any, *, indices: bool, descending: bool) -> Any:
    line = layout.align(team, shapes.flipped(team, line, [0]) if descending else line, 0)
    found = sample_sort(team, line, with_order=indices)[-1]
    if not descending:
        return found
    found = shapes.flipped(team, found, [0])
    return run(team, "subtract", line.shape[0] - 1, found) if indices else found


@algorithm("sort")
def _sort(job: Job) -> Any:
    team, [x], result = job.team, job.operands, job.result
    if not x.size:
        return np.empty(result.shape, result.dtype)
    options = {"indices": job.op.name == "argsort", "descending": job.attrs["descending"]}
    if x.ndim == 1:
        return _sorted_line(team, x, **options)
    order = [*(axis for axis in range(x.ndim) if axis != x.axis), x.axis]
    lines = shapes.transposed(x, order)
    rows = [_sorted_line(team, shapes.sliced(team, lines, place), **options) for place in np.ndindex(lines.shape[:-1])]
    stacked = shapes.joined(team, [shapes.sliced(team, row, (None,)) for row in rows], 0, 1, result.dtype)
    return shapes.transposed(shapes.reshaped(team, stacked, lines.shape), [order.index(axis) for axis in range(x.ndim)])


@algorithm("unique")
def _unique(job: Job) -> Any:
    team, [x], parts = job.team, job.operands, job.attrs["parts"]
    if not x.size:
        return list(job.op.compute(np, np.empty(x.shape, x.dtype), parts=parts))
    values, *order = sample_sort(team, shapes.reshaped(team, x, (x.size,)), with_order=parts in ("inverse", "all"))
    later, earlier = (shapes.sliced(team, values, (part,)) for part in ((1, None, None), (None, -1, None)))
    is_first = shapes.joined(team, [np.ones(1, bool), run(team, "not_equal", later, earlier)], 0, 0, np.dtype(bool))
    key = {"key": (ARRAY,)}
    results = [run(team, "gather", values, is_first, **key)]
    if parts == "all":
        results.append(run(team, "gather", order[0], is_first, **key))
    if order:
        ranks = run(
            team, "subtract", run(team, "cumulative_sum", is_first, axis=0, dtype=INDEX, include_initial=False), 1
        )
        results.append(shapes.reshaped(team, run(team, "scatter", ranks, order[0], shape=(x.size,), **key), x.shape))
    if parts in ("counts", "all"):
        starts = run(team, "nonzero", is_first)
        stops = shapes.joined(team, [shapes.sliced(team, starts, ((1, None, None),)), np.array([x.size])], 0, 0, INDEX)
        results.append(run(team, "subtract", stops, starts))
    return results


def _looked_up(team: Team, table: Part, queries: Any, side: Any, *, membership: bool) -> Any:
    """Asks the task whose rows of the sorted table each query falls among."""
    own, start = layout.share(team, table), team.span(table.cuts)[0]
    lasts = [arrays[0] for arrays in team.all_gather([own[-1:]])]
    holders = np.array([rank for rank, last in enumerate(lasts) if len(last)] or [0])
    bounds = np.concatenate(lasts)[:-1]

    def answer(asked: NDArray[Any]) -> NDArray[Any]:
        places = np.searchsorted(own, asked, side)
        if not membership:
            return places + start
        found: NDArray[Any] = own[np.minimum(places, len(own) - 1)] == asked if len(own) else np.zeros(len(asked), bool)
        return found

    shape, pieces = queries.shape, []
    if type(queries) is not Part:
        queries = layout.align(team, queries.reshape(-1), 0)
    for spans in team.rounds(queries.cuts, queries.size * 16):
        rows = queries.rows(*spans[team.rank])
        found = team.ask(holders[np.searchsorted(bounds, asked := rows.reshape(-1), side)], [asked], answer)
        pieces.append((spans[team.rank][0], team.keep(found).reshape(rows.shape)))
    result = Part(queries.shape, np.dtype(bool) if membership else INDEX, queries.axis, queries.cuts, pieces)
    return shapes.reshaped(team, result, shape)


@algorithm("look up")
def _look_up(job: Job) -> Any:
    team = job.team
    first, second, *sorter = (x if type(x) is Part else np.asarray(x) for x in job.operands)
    if job.op.name == "searchsorted":
        if sorter and run(team, "any", run(team, "less", sorter[0], 0), axis=None, keepdims=False):
            raise ValueError("Sorter index out of range.")
        table = run(team, "take", first, sorter[0], key=(ARRAY,)) if sorter else first
        return _looked_up(team, layout.align(team, table, 0), second, job.attrs["side"], membership=False)
    queries, table, possible = first, shapes.reshaped(team, second, (second.size,)), True
    if {table.dtype.kind, queries.dtype.kind} == {"i", "u"} and np.result_type(table.dtype, queries.dtype).kind == "f":
        # No dtype holds both exactly, but what is negative matches nothing.
        table = run(team, "gather", table, run(team, "greater_equal", table, 0), key=(ARRAY,))
        possible = run(team, "greater_equal", queries, 0)
        queries, table = (run(team, "astype", x, dtype=np.dtype(np.uint64)) for x in (queries, table))
    [table] = sample_sort(team, layout.align(team, table, 0), with_order=False)
    found = run(team, "logical_and", _looked_up(team, table, queries, "left", membership=True), possible)
    return run(team, "logical_not", found) if job.attrs["invert"] else found
