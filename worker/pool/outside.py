"""Ops that reach outside a pool's arrays, to files and to the user's code. The first task stands for the pool."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import numpy as np
from numpy.lib import format as npy

from farhand.ops.base import meta
from farhand.ops.layouts import Span
from farhand.protos import forms
from farhand.worker.execution import files, user_code
from farhand.worker.pool import layout
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, laid_end_to_end
from farhand.worker.pool.team import ROUND_BYTES, Team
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
    result = job.op.compute(team.owner, *operands, **job.attrs) if team.rank == 0 else None
    if job.attrs.get("keep"):
        return [result or user_code.Kept(None)]
    return [team.keep(team.from_first([as_if_sent(team, np.asarray(result))] if team.rank == 0 else [])[0])]


def _load(job: Job) -> list[Any]:
    team, whole = job.team, None
    if team.rank == 0:
        whole = job.op.compute(team.owner, path=job.attrs["path"], mmap=True)
    shape, sample = team.from_first([] if whole is None else [np.array(whole.shape, int), np.empty(0, whole.dtype)])
    known = meta(tuple(shape.tolist()), sample.dtype)
    if (axis := team.options.fresh(known)) is None:
        return [team.keep(team.from_first([] if whole is None else [whole.copy("K")])[0])]
    cuts, pieces = team.default_cuts(known.shape[axis]), []
    for spans in team.rounds(cuts, known.nbytes):
        letters = {0: []} if whole is None else {rank: [cut(whole, axis, *span)] for rank, span in enumerate(spans)}
        [rows] = team.swap(letters)[0]
        if whole is not None:
            team.store.reserve(rows.nbytes)
        pieces.append((spans[team.rank][0], team.keep(rows if whole is None else rows.copy("K"))))
    return [Part(known.shape, known.dtype, axis, cuts, pieces)]


AS_THEY_ARE = {"once": _once, "load": _load}
"""No plan knows the layout of their results: one may be an object, and only a file says how its array is split."""


@algorithm("save")
def _save(job: Job) -> Any:
    team, [x] = job.team, job.operands
    if type(x) is not Part:
        return _once(job)
    x = layout.align(team, x, 0)
    rows, nobody = max(1, ROUND_BYTES * x.shape[0] // max(x.nbytes, 1)), [(0, 0)] * (team.size - 1)
    with files.saving(team.owner, job.attrs["path"]) if team.rank == 0 else contextlib.nullcontext() as file:
        if file is not None:
            npy.write_array_header_1_0(file, {"descr": x.dtype.str, "fortran_order": False, "shape": x.shape})
        for start in range(0, x.shape[0], rows):
            for _, array in layout.window(team, x, [(start, min(start + rows, x.shape[0])), *nobody]):
                assert file is not None
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        team.fence()
    return team.from_first([np.empty(0, np.uint8)])[0]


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
