"""Ops that make arrays, of which each task makes only its own rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import random
from farhand.ops.base import Meta, meta
from farhand.ops.layouts import Cuts
from farhand.worker.pool import layout, shapes, sorting
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, resized
from farhand.worker.pool.team import Team

DRAW_RUN = 1 << 15  # Elements that one stream gives. Changing it changes every pool's random numbers.


def _made(team: Team, result: Meta, axis: int, cuts: Cuts, rows: Callable[[int, int], Any]) -> Part:
    start, stop = team.span(cuts)
    team.store.reserve(result.nbytes * (stop - start) // max(cuts[-1], 1))
    runs = team.runs(cuts, result.nbytes)
    pieces = [(start, team.keep(array)) for (start, _), array in zip(runs, team.each(rows, runs), strict=True)]
    return Part(result.shape, result.dtype, axis, cuts, pieces)


def _arange(first: int, end: int, length: int, *, start: Any, stop: Any, step: Any, dtype: Any) -> Any:
    """NumPy rounds the first two elements, and goes on in steps of their difference."""
    if length <= 2:
        return np.arange(start, stop, step, dtype=dtype)[first:end]
    head = np.empty(2, dtype)
    head[0], head[1] = start, start + step
    wide = head.astype(np.float32) if dtype == np.float16 else head
    found = (wide[0] + np.arange(first, end).astype(wide.dtype) * (wide[1] - wide[0])).astype(dtype, copy=False)
    found[: max(2 - first, 0)] = head[first:end]
    return found


def _linspace(first: int, end: int, start: Any, stop: Any, *, num: int, dtype: Any, endpoint: bool) -> Any:
    working = np.result_type(start, stop, 1.0)
    steps, width = num - endpoint, np.subtract(stop, start, dtype=working)
    found = np.arange(first, end).astype(working)
    if steps > 0 and width / steps == 0:
        found = found / steps * width
    else:
        found = found * (width / steps if steps > 0 else width)
    found = found + start
    if endpoint and num > 1 and end == num:
        found[-1] = stop
    return (np.floor(found) if dtype.kind in "iu" else found).astype(dtype, copy=False)


@algorithm("create")
def _create(job: Job) -> Any:
    name, result, axis = job.op.name, job.result, job.plan.results[0] or 0

    def rows(start: int, stop: int) -> Any:
        if name == "arange":
            return _arange(start, stop, result.size, **job.attrs)
        if name == "linspace":
            return _linspace(start, stop, *job.operands, **job.attrs)
        attrs = {**job.attrs, "shape": resized(result.shape, axis, stop - start)}
        if name == "eye":
            attrs["k"] += -start if axis else start
        return job.op.compute(np, *job.operands, **attrs)

    return _made(job.team, result, axis, job.team.default_cuts(result.shape[axis]), rows)


@algorithm("triangle")
def _triangle(job: Job) -> Any:
    team, result, axis = job.team, job.result, job.plan.results[0] or 0
    x = shapes.stretched(
        team, job.operands[0], result.shape, axis, shapes.cuts_for(team, job.operands, result.shape, axis)
    )
    shift = {result.ndim - 2: 1, result.ndim - 1: -1}.get(axis, 0)
    return _made(
        team, result, axis, x.cuts, lambda a, b: job.op.compute(np, x.rows(a, b), k=job.attrs["k"] + shift * a)
    )


def _drawn(job: Job, first: int, end: int, size: int, parameters: list[Any]) -> NDArray[Any]:
    """These places of the flat result. The parameters cover whole runs."""
    (key, counter, *_), attrs, runs = job.operands, job.attrs, []
    for run in range(first // DRAW_RUN, -(-end // DRAW_RUN)):
        start, stop = run * DRAW_RUN, min((run + 1) * DRAW_RUN, size)
        stream = random.stream(key, counter, run)
        if job.op is random.permutation:
            found = stream.integers(0, 2**64, stop - start, np.uint64)
        elif job.op is random.unit:
            found = stream.random(stop - start, attrs["dtype"])
        elif job.op is random.standard_normal:
            found = stream.standard_normal(stop - start)
        else:
            ends = [x.rows(start, stop) if type(x) is Part else x[start:stop] if np.ndim(x) else x for x in parameters]
            found = stream.integers(ends[0], ends[1], stop - start, attrs["dtype"], attrs["endpoint"])
        runs.append(found[max(first - start, 0) : end - start])
    return np.concatenate(runs)


def _check(job: Job) -> None:
    """The op itself refuses bad parameters, when it is asked for no numbers."""
    team, (key, counter, *parameters) = job.team, job.operands
    shape = np.broadcast_shapes(*[getattr(x, "shape", ()) for x in parameters])
    groups = [parameters]
    if split := [x for x in parameters if type(x) is Part]:
        axis = split[0].axis + len(shape) - split[0].ndim
        cuts = shapes.cuts_for(team, split, shape, axis)
        parts = [shapes.stretched(team, x, shape, axis, cuts) for x in parameters]
        groups = [[x.rows(*run) for x in parts] for run in team.runs(cuts, split[0].nbytes)]
    for group in groups:
        job.op.compute(np, key, counter, *group, **{**job.attrs, "size": (0,)})


@algorithm("random")
def _random(job: Job) -> Any:
    team, result, axis = job.team, job.result, job.plan.results[0]
    size, parameters = result.size, job.operands[2:] if job.op is random.integers else []
    if job.op in (random.unit, random.standard_normal):
        _check(job)
    if not size:
        return np.empty(result.shape, result.dtype)
    if axis is None:
        flat = [
            np.broadcast_to(layout.gather(team, x), result.shape).ravel() if getattr(x, "ndim", 0) else x
            for x in parameters
        ]
        [found] = team.agreed(lambda: _drawn(job, 0, size, size, flat))
        return np.argsort(found, stable=True) if job.op is random.permutation else found.reshape(result.shape)
    if any(getattr(x, "ndim", 0) for x in parameters):
        cuts = tuple([min(-(-at // DRAW_RUN) * DRAW_RUN, size) for at in team.default_cuts(size)])
        rows = team.default_cuts(result.shape[axis])
        wide = [shapes.stretched(team, x, result.shape, axis, rows) if getattr(x, "ndim", 0) else x for x in parameters]
        parameters = [
            layout.align(team, shapes.reshaped(team, x, (size,)), 0, cuts) if type(x) is Part else x for x in wide
        ]
    elif math.prod(result.shape[:axis]) == 1:
        cuts = tuple([at * (size // result.shape[axis]) for at in team.default_cuts(result.shape[axis])])
    else:
        cuts = team.default_cuts(size)
    dtype = np.dtype(np.uint64) if job.op is random.permutation else result.dtype
    line = _made(team, meta((size,), dtype), 0, cuts, lambda start, stop: _drawn(job, start, stop, size, parameters))
    if job.op is random.permutation:
        return sorting.sample_sort(team, line, with_order=True)[1]
    return layout.align(
        team, shapes.reshaped(team, line, result.shape, axis), axis, team.default_cuts(result.shape[axis])
    )
