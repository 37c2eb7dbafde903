"""Variables on a pool. An update gives the changes that are left to make, which the members then vote on."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.ops import indexing
from farhand.ops.base import Op
from farhand.ops.indexing import ARRAY
from farhand.ops.windows import Step, Window
from farhand.worker.pool import jobs, layout, writes
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team
from farhand.worker.pool.writes import Changes
from farhand.worker.storage import promises, variables
from farhand.worker.storage.variables import Cell, Change, Handle

_UPDATES = {prepare: op for op, prepare in promises.PREPARE.items()}


@algorithm("variable")
def _on_variable(job: Job) -> list[Any]:
    team, op, (first, *rest) = job.team, job.op, job.operands
    if op is variables.create:
        return [op.compute(team.owner, layout.own(team, first) if type(first) is Part else first, **job.attrs)]
    if op in _UPDATES:
        _changes(team, _UPDATES[op], first, rest, job.attrs)
        return [promises.Promise(Change(variables.CHANGES[_UPDATES[op]], rest, job.attrs))]
    if op is not promises.commit:
        return [_changes(team, op, first, rest, job.attrs)]
    promise = rest[-1]
    team.owner.in_doubt.discard(promise)
    change, promise.change = promise.change, None
    if change is None:
        return [[]]
    update = next(op for op, function in variables.CHANGES.items() if function is change.function)
    return [_changes(team, update, first, change.operands, change.attrs)]


def _changes(team: Team, op: Op, handle: Handle, operands: Sequence[Any], attrs: dict[str, Any]) -> Changes:
    cell = handle.cell
    cell.check()
    if type(cell.box[0]) is not Part:
        promise = promises.PREPARE[op].compute(team.owner, handle, *[layout.gather(team, x) for x in operands], **attrs)
        return [functools.partial(promises.commit.compute, team.owner, handle, promise)]
    if op is variables.scatter_add or op is variables.add_rows:
        return _added_rows(team, cell, *([1, *operands] if op is variables.scatter_add else operands))
    value, *arrays = operands
    if op is variables.update_items:
        name = indexing.gather.name if arrays else indexing.index.name
        old = jobs.run(team, name, cell.box[0], *arrays, key=attrs["key"])
        value = jobs.run(team, attrs["function"], old, value)
        del old
    if "key" not in attrs:
        change = functools.partial(variables.CHANGES[op], np, **attrs)
        _try(cell, value, change)
        if 0 in cell.shape:
            return []
        return writes.to_window(team, writes.writable(team, cell.box), Window.whole(cell.shape), value, change)
    _try(cell, value, writes.assign)
    if arrays:
        return writes.to_key(team, cell.box, attrs["key"], arrays, value, writes.assign_at)
    window = writes.window_of(cell.shape, [Step(indexing.index.name, {"key": attrs["key"]})])
    if 0 in window.shape:
        return []
    return writes.to_window(team, writes.writable(team, cell.box), window, value, writes.assign)


def _added_rows(team: Team, cell: Cell, sign: int, *parts: Any) -> Changes:
    x, changes = writes.writable(team, cell.box), []
    for rows, values in zip(parts[::2], parts[1::2], strict=True):
        _try(cell, values, lambda array, value: np.add.at(array, [0], value))
        rows = rows if type(rows) is Part else np.asarray(rows)
        changes += writes.to_indices(team, x, (ARRAY,), [rows], values, np.add.at if sign > 0 else np.subtract.at)
    return changes


def _try(cell: Cell, value: Any, change: writes.Change) -> None:
    """Raises what the value would make the change raise. Only an integer power depends on an array's elements."""
    if not isinstance(value, Part | np.ndarray):
        change(np.ones(1, cell.dtype), value)
        return
    pieces = value.arrays if isinstance(value, Part) else [value]
    lowest = [piece.min() for piece in pieces if piece.size and value.dtype.kind == "i"]
    change(np.ones(1, cell.dtype), np.full(1, min(lowest, default=1), value.dtype))
