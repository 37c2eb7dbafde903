"""Ops that reach outside a pool's arrays, such as to the user's code. The first task stands for the pool."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farhand.ops.layouts import Span
from farhand.protos import forms
from farhand.worker.execution import user_code
from farhand.worker.pool import layout
from farhand.worker.pool.files import load, save  # noqa: F401 - they register
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, laid_end_to_end
from farhand.worker.pool.team import Team
from farhand.worker.storage.memory import owner


def as_if_sent(team: Team, array: Any) -> Any:
    """Laid out as the other tasks' copies are, since a sum goes by that, and keeping no larger buffer alive."""
    if forms.split(array)[0].flags.c_contiguous and owner(array).nbytes <= forms.stored_bytes(array):
        return array
    team.store.reserve(forms.stored_bytes(array))
    return team.keep(forms.copied(array))


def _once(job: Job) -> list[Any]:
    team = job.team
    operands = [layout.gather(team, x) for x in job.operands]
    team.fence()
    result = job.once(lambda: job.op.compute(team.owner, *operands, **job.attrs)) if team.rank == 0 else None
    if job.attrs.get("keep"):
        return [result or user_code.Kept(None)]
    return [team.keep(team.from_first([as_if_sent(team, np.asarray(result))] if team.rank == 0 else [])[0])]


AS_THEY_ARE = {"once": _once}
"""No plan knows the layout of their results, of which one may be an object."""


@algorithm("map")
def _map(job: Job) -> Any:
    team, count, halo = job.team, job.attrs["count"], job.attrs["halo"]
    if job.plan.results[0] is None:
        return _once(job)
    tensors, (code, *others) = job.operands[-count:], [layout.gather(team, x) for x in job.operands[:-count]]
    function = user_code.loaded(team.owner, code, others, job.attrs["python"])
    length = user_code.common_length(tensors)
    cuts = next((x.cuts for x in tensors if type(x) is Part and x.axis == 0), team.default_cuts(length))

    def widened(span: Span) -> Span:
        return (max(span[0] - halo, 0), min(span[1] + halo, length)) if span[0] < span[1] else span

    wanted = list(map(widened, team.spans(cuts)))
    parts = [
        layout.align(team, x, 0, None if type(x) is Part and x.axis == 0 else cuts) for x in tensors if type(x) is Part
    ]
    moved = iter([Part(x.shape, x.dtype, 0, cuts, layout.window(team, x, wanted)) for x in parts])
    readers = [next(moved).rows if type(x) is Part else functools.partial(cut, x, 0) for x in tensors]
    found = []
    for start, stop in team.own_blocks(cuts):
        first, last = widened((start, stop))
        block = user_code.on_block(function, [np.ascontiguousarray(read(first, last)) for read in readers])
        found.append(team.keep(block[start - first : stop - first]))
    kinds = {(x.shape[1:], x.dtype): np.empty((0, *x.shape[1:]), x.dtype) for x in found}
    everyones = {(x.shape[1:], x.dtype): x for arrays in team.all_gather(list(kinds.values())) for x in arrays}
    if len(everyones) > 1:
        described = " and ".join(f"{dtype} rows of shape {shape}" for shape, dtype in everyones)
        raise ValueError(f"the function must return the same kind of rows for every block, but gave {described}")
    tail, dtype = next(iter(everyones), (tensors[0].shape[1:], tensors[0].dtype))
    return Part((length, *tail), dtype, 0, cuts, laid_end_to_end(team.span(cuts)[0], found, 0))
