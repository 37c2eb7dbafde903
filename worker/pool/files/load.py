"""Each task reads its own rows of what the first has surveyed."""

from __future__ import annotations

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import wire
from farhand.protos.errors import NotFoundError, PermissionDeniedError
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.loading import OpenFile, Reader, Request, Survey
from farhand.worker.formats.source import attempt
from farhand.worker.pool.files import shares
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import ROUND_BYTES, Team

_MOST_PASSED = 64 * wire.MIB


@algorithm("load")
def _load(job: Job) -> Any:
    team, [axis] = job.team, job.plan.results
    try:
        result = job.op.compute(team.owner, **job.attrs) if axis is None else _own_rows(team, axis, **job.attrs)
    except (NotFoundError, PermissionDeniedError) as error:
        raise type(error)(
            f"{error}. It was there when fh.load first looked, and every task of a pool must see it for as long as "
            "tensors depend on it. If it has not been moved or deleted, give them all the same shared data folder"
        ) from None
    team.all_gather(())  # So that all fail if one does.
    return result


def _own_rows(team: Team, axis: int, *, request: bytes, survey: bytes) -> Part:
    task, asked, found = team.owner.task, Request.unpacked(request), Survey.unpacked(survey)
    cuts = team.default_cuts(found.shape[axis])
    held = boxes.along(boxes.whole(found.shape), axis, team.span(cuts))
    with attempt("load", os.fsdecode(asked.paths[0])):
        rows = team.empty(boxes.shape_of(held), found.dtype)
    reader, spans = Reader(task, asked, found), team.spans(cuts)
    # Pieces that travel need room, which a task that is nearly full lacks. It can still decode a chunk a second time.
    room = team.memory.room if team.memory.is_strict else 4 * _MOST_PASSED
    room = min(int(theirs) for [theirs] in team.all_gather([np.array(room)]))
    most = min(_MOST_PASSED, room // 2 - ROUND_BYTES)
    for index, regions in enumerate(found.regions()):
        own, rounds = shares.shares(regions, found.files[index].grain, rows.itemsize, axis, spans, team.rank, most)
        if own or rounds or not asked.is_list:
            with reader.file(index) as file:
                file.fill([(tile, rows[boxes.within(tile, held)]) for tile in own])
                for tiles in rounds:
                    _pass_on(team, file, tiles, rows, held)
    return Part(found.shape, found.dtype, axis, cuts, [(held[axis][0], rows)])


def _pass_on(team: Team, file: OpenFile, tiles: list[shares.Shared], rows: NDArray[Any], held: Box) -> None:
    handled = [(x, np.empty(boxes.shape_of(x.box), rows.dtype)) for x in tiles if x.handler == team.rank]
    file.fill([(tile.box, values) for tile, values in handled])
    letters = {
        rank: [values[boxes.within(tile.pieces[rank], tile.box)] for tile, values in handled if rank in tile.pieces]
        for rank in shares.partners(tiles, team.rank)
    }
    received = {rank: iter(arrays) for rank, arrays in team.swap(letters).items()}
    for tile in tiles:
        rows[boxes.within(tile.pieces[team.rank], held)] = next(received[tile.handler])
