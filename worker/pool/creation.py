"""Ops that make arrays, of which each task makes only its own rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import random
from farhand.ops.base import Meta, Shape, meta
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


def _run_of(each: Shape) -> int:
    """How many draws of that shape one stream gives."""
    return max(DRAW_RUN // math.prod(each), 1)


def _drawn(job: Job, first: int, end: int, line: Shape, parameters: list[Callable[[int, int], Any]]) -> NDArray[Any]:
    """These of all the draws, which lie along the first axis of `line`. The parameters cover whole runs."""
    (key, counter, *_), attrs, length, runs = job.operands, job.attrs, _run_of(line[1:]), []
    for run in range(first // length, -(-end // length)):
        start, stop = run * length, min((run + 1) * length, line[0])
        stream, given = random.stream(key, counter, run), [rows(start, stop) for rows in parameters]
        if job.op is random.permutation:
            found = stream.integers(0, 2**64, stop - start, np.uint64)
        elif job.op is random.unit:
            found = stream.random(stop - start, attrs["dtype"])
        elif job.op is random.standard_normal:
            found = stream.standard_normal(stop - start)
        elif job.op is random.integers:
            found = stream.integers(given[0], given[1], stop - start, attrs["dtype"], attrs["endpoint"])
        else:
            found = random.sample(stream, given, (stop - start,), name=attrs["name"], options=attrs["options"])
        runs.append(found[max(first - start, 0) : end - start])
    return np.concatenate(runs)


def _for_draws(team: Team, x: Any, core: int, batch: Shape, cuts: Cuts | None) -> Callable[[int, int], Any]:
    """Gives a parameter for a range of this task's draws. With no `cuts`, it makes them all."""
    shape = getattr(x, "shape", ())
    if len(shape) == core:
        same = layout.gather(team, x)
        return lambda start, stop: same
    own = shape[len(shape) - core :]
    flat_shape = (math.prod(batch), *own)
    if cuts is None:
        flat = np.broadcast_to(layout.gather(team, x), batch + own).reshape(flat_shape)
        return lambda start, stop: flat[start:stop]
    axis = team.options.axis_of(batch)
    wide = shapes.stretched(team, x, batch + own, axis, shapes.cuts_for(team, [x], batch + own, axis))
    part = layout.align(team, shapes.reshaped(team, wide, flat_shape, 0), 0, cuts)
    part.compute()
    return part.rows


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
    if job.op in (random.unit, random.standard_normal):
        _check(job)
    if not result.size:
        return np.empty(result.shape, result.dtype)
    cores = random.core_axes(job.attrs.get("name"))
    given = list(zip(job.operands[2:], cores, strict=True)) if job.op in (random.integers, random.draw) else []
    batch, each = (result.shape[:-1], result.shape[-1:]) if any(cores) else (result.shape, ())
    size, run = math.prod(batch), _run_of(each)
    cuts: Cuts | None
    if axis is None:
        cuts = None
    elif any(getattr(x, "ndim", 0) > core for x, core in given):
        cuts = tuple([min(-(-at // run) * run, size) for at in team.default_cuts(size)])
    elif axis < len(batch) and math.prod(batch[:axis]) == 1:
        cuts = tuple([at * (size // batch[axis]) for at in team.default_cuts(batch[axis])])
    else:
        cuts = team.default_cuts(size)
    parameters = [_for_draws(team, x, core, batch, cuts) for x, core in given]
    rows = functools.partial(_drawn, job, line=(size, *each), parameters=parameters)
    if axis is None or cuts is None:
        [found] = team.agreed(lambda: rows(0, size))
        return np.argsort(found, stable=True) if job.op is random.permutation else found.reshape(result.shape)
    dtype = np.dtype(np.uint64) if job.op is random.permutation else result.dtype
    line = _made(team, meta((size, *each), dtype), 0, cuts, rows)
    if job.op is random.permutation:
        return sorting.sample_sort(team, line, with_order=True)[1]
    return layout.align(
        team, shapes.reshaped(team, line, result.shape, axis), axis, team.default_cuts(result.shape[axis])
    )
