"""The first task begins a draft, each writes its own rows there, and the first puts it in its place."""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos.errors import NotFoundError
from farhand.worker.execution import files
from farhand.worker.formats import boxes, saving
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import attempt, each_tile
from farhand.worker.pool import layout
from farhand.worker.pool.files import shares
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import ROUND_BYTES, Team
from farhand.worker.storage import npy


@algorithm("save")
def _save(job: Job) -> Any:
    team, [x], path = job.team, job.operands, os.fsdecode(job.attrs["path"])
    x = x if type(x) is Part else np.asarray(x)
    team.fence()
    with attempt("save", path):
        if saving.is_zarr(path) or team.owner.task.folders.holding(path).is_disk:
            _through_a_draft(team, x, path, job.attrs["ticket"])
        else:
            _through_the_first(team, x, path)
    return team.from_first([files.reply(b"")])[0]


def _through_a_draft(team: Team, x: Any, path: str, ticket: str) -> None:
    task, is_first = team.owner.task, team.rank == 0
    with saving.drafting(task.folders, path, ticket) if is_first else contextlib.nullcontext("") as token:
        token = team.from_first([files.reply(token.encode())])[0].tobytes().decode()
        try:
            if is_first or type(x) is Part:
                with saving.draft(task.folders, path, token, x.shape, x.dtype, getattr(x, "axis", 0)) as draft:
                    if is_first:
                        draft.begin()
                    _write_rows(team, draft, x) if type(x) is Part else saving.write_all(draft, task, x)
        except FileNotFoundError:
            raise NotFoundError(
                f"cannot save {path!r}: this task cannot see the draft that the pool's first task began beside it. "
                "Give them all the same shared data folder"
            ) from None
        team.fence()


def _write_rows(team: Team, draft: saving.Draft, x: Part) -> None:
    task, spans = team.owner.task, team.spans(x.cuts)
    own, rounds = shares.shares(
        [boxes.whole(x.shape)], draft.grain, x.dtype.itemsize, x.axis, spans, team.rank, math.inf
    )
    x.compute()
    for tiles in rounds:
        letters = {
            rank: [_values(x, tile.pieces[team.rank]) for tile in tiles if tile.handler == rank]
            for rank in shares.partners(tiles, team.rank)
        }
        received = {rank: iter(arrays) for rank, arrays in team.swap(letters).items()}
        handled = [(t.box, [next(received[rank]) for rank in t.pieces]) for t in tiles if t.handler == team.rank]
        each_tile(task, lambda box, pieces: draft.write(box, np.concatenate(pieces, x.axis)), handled)
    each_tile(task, lambda box: draft.write(box, _values(x, box)), [(box,) for box in own])


def _values(x: Part, box: Box) -> NDArray[Any]:
    key = boxes.slices(boxes.along(box, x.axis, (0, x.shape[x.axis])))
    pieces = [array[key] for _, array in x.within(*box[x.axis])]
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, x.axis)


def _through_the_first(team: Team, x: Any, path: str) -> None:
    """An object has one writer, who goes from its start to its end."""
    volume, nobody = team.owner.task.folders.holding(path), [(0, 0)] * (team.size - 1)
    with volume.replacing(path) if team.rank == 0 else contextlib.nullcontext() as file:
        if type(x) is Part:
            x = layout.align(team, x, 0)
            if file is not None:
                file.write(npy.header(x.shape, x.dtype))
            for [rows] in boxes.cells(((0, x.shape[0]),), [max(1, ROUND_BYTES * x.shape[0] // max(x.nbytes, 1))]):
                for _, array in layout.window(team, x, [rows, *nobody]):
                    assert file is not None
                    file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        elif file is not None:
            npy.write(saving.Paced(file, team.owner.task), x)
        team.fence()
