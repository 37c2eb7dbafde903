"""Sorting along the split axis, and what is built on that."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType
from farhand.ops.indexing import ARRAY
from farhand.ops.searching import INDEX, sort_in_place, stable_order
from farhand.protos import wire
from farhand.worker.pool import layout, shapes
from farhand.worker.pool.jobs import Job, algorithm, run
from farhand.worker.pool.part import Part, laid_end_to_end
from farhand.worker.pool.team import Team

_SAMPLES = 64  # For each pair of runs. The tasks' shares of a sort then differ by a few percent.
_MAX_SAMPLES = 1 << 20


def sample_sort(team: Team, x: Part, *, with_order: bool) -> list[Part]:
    """A vector's values in stable order, and the indices that give them.

    Each task sorts its rows in runs, and then takes its range of values from all runs, in as many rounds.
    It has one run, unless its share is too much for the memory of a task that spills.
    """
    (start, stop), width = team.span(x.cuts), x.dtype.itemsize + 8 * with_order
    team.store.reserve((stop - start) * width)
    rows = _run_length(team, x.shape[0], width)
    starts = range(start, stop, rows)
    runs = [_sorted_run(team, x, at, min(at + rows, stop), with_order) for at in starts]
    rounds = -(-x.shape[0] * int(max(np.diff(team.firsts))) // (team.options.blocks * rows))
    ends = _ends(team, [arrays[0] for arrays in runs], starts, x.shape[0], rounds)
    found = []
    for number in range(rounds):
        letters = [
            [array[own[at] : own[at + 1]] for arrays, own in zip(runs, ends, strict=True) for array in arrays]
            for at in range(number, team.size * rounds, rounds)
        ]
        if number == rounds - 1:
            del runs
        received = [array for arrays in team.all_to_all(letters) for array in arrays]
        del letters
        found.append([team.keep(array) for array in _merged(received, x.dtype, with_order)])
    # All of a task's rows count as its first block, until the cuts are evened out.
    cuts = team.counted([sum([len(arrays[0]) for arrays in found]), *[0] * len(team.blocks)][: len(team.blocks)])
    parts = [
        Part(x.shape, dtype, 0, cuts, laid_end_to_end(team.span(cuts)[0], [arrays[index] for arrays in found], 0))
        for index, dtype in enumerate([x.dtype, INDEX][: 1 + with_order])
    ]
    return [layout.align(team, part, 0, team.default_cuts(x.shape[0])) for part in parts]


def _run_length(team: Team, total: int, width: int) -> int:
    """The same on every task."""
    if total * width <= wire.MIB:
        return max(total, 1)
    limit = team.memory.limit if team.memory.spills else None
    own = total if limit is None else max(limit // 12, wire.MIB) // width
    return min([int(rows[0]) for [rows] in team.all_gather([np.array([own])])])


def _sorted_run(team: Team, x: Part, start: int, stop: int, with_order: bool) -> list[NDArray[Any]]:
    if with_order:
        values = x.rows(start, stop)
        order = stable_order(values)
        arrays = [values[order], order + start]
    else:
        pieces = [array for _, array in x.within(start, stop)]
        arrays = [np.concatenate(pieces)]
        sort_in_place(arrays[0], pieces)
    return [team.keep(array) for array in arrays] if team.memory.spills else arrays


def _merged(received: list[NDArray[Any]], dtype: DType, with_order: bool) -> list[NDArray[Any]]:
    """It takes sorted values, each followed by its indices if there are any, and empties the list."""
    values = np.concatenate([np.empty(0, dtype), *received[:: 1 + with_order]])
    indices = np.concatenate([np.empty(0, INDEX), *received[1::2]]) if with_order else None
    received.clear()
    if indices is None:
        values.sort(stable=True)  # It merges the sorted runs that it finds.
        return [values]
    order = np.argsort(values, stable=True)
    return [values[order], indices[order]]


def _ends(team: Team, runs: list[NDArray[Any]], starts: range, total: int, rounds: int) -> list[list[int]]:
    """Where to cut each run, so that each round of each task gets about its share even if many values are equal."""
    step = max(1, total // min(_SAMPLES * (team.size * rounds) ** 2, _MAX_SAMPLES))
    own: list[NDArray[Any]] = []
    for values, start in zip(runs, starts, strict=True):
        places = np.arange(step * start // total, len(values), step)  # Staggered, or like runs would give like samples.
        own += [values[places], places + start]
        team.memory.pace()
    heard = team.all_gather([np.concatenate(own[::2]), np.concatenate(own[1::2])] if own else [])
    samples = [array for arrays in heard for array in arrays]
    if not runs:
        return []
    keys, places = np.concatenate(samples[::2]), np.concatenate(samples[1::2])
    marks = [a * rounds + (b - a) * k for a, b in itertools.pairwise(team.firsts) for k in range(rounds)]
    ranks = len(keys) * np.array([*marks, team.options.blocks * rounds]) // (team.options.blocks * rounds)
    chosen = np.argsort(keys, stable=True)[np.minimum(ranks, len(keys) - 1)]
    count, keys, places, ends = len(keys), keys[chosen], places[chosen], []
    for values, start in zip(runs, starts, strict=True):
        # Equal values are in the order of their runs, and a sample's own run is cut at the sample.
        found = np.clip(places - start, np.searchsorted(values, keys, "left"), np.searchsorted(values, keys, "right"))
        ends.append(np.where(ranks == 0, 0, np.where(ranks == count, len(values), found)).tolist())
        team.memory.pace()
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
    table = layout.align(team, table, 0)
    if table.size:
        [table] = sample_sort(team, table, with_order=False)
    found = run(team, "logical_and", _looked_up(team, table, queries, "left", membership=True), possible)
    return run(team, "logical_not", found) if job.attrs["invert"] else found
