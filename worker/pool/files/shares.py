"""Which task reads or writes which tile of a file, where the tasks' rows and the file's chunks need not line up.

A tile that lies in one task's rows is that task's. One that several have rows of goes to the least busy of them, and
its pieces travel. So no chunk is decoded twice, or has two writers. Every task works out the same.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from farhand.ops import layouts
from farhand.ops.base import Shape
from farhand.ops.layouts import Span
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.pool.team import ROUND_BYTES


class Shared(NamedTuple):
    box: Box
    handler: int
    pieces: dict[int, Box]  # By rank.


class Shares(NamedTuple):
    own: list[Box]
    rounds: list[list[Shared]]  # Those that concern this task, in each round in which it has any.


def shares(
    regions: Iterable[Box], grain: Shape, itemsize: int, axis: int, spans: Sequence[Span], rank: int, most: float
) -> Shares:
    """A tile of over `most` bytes is not passed on: each task takes its own piece of it."""
    own, rounds, loads = list[Box](), dict[int, list[Shared]](), [0] * len(spans)
    for region in regions:
        for rows in _stretches(region[axis], grain[axis], spans):
            holders = {other: part for other, span in enumerate(spans) if (part := layouts.overlap(span, rows))}
            if len(holders) == 1 and rank not in holders:
                continue
            for tile in boxes.tiles(boxes.along(region, axis, rows), grain, boxes.TILE_BYTES // itemsize):
                pieces = {k: boxes.along(tile, axis, layouts.overlap(x, tile[axis]) or x) for k, x in holders.items()}
                if len(holders) == 1 or (nbytes := boxes.size_of(tile) * itemsize) > most:
                    own += [pieces[rank]] if rank in holders else []
                    continue
                handler = min(holders, key=lambda other: (loads[other], -boxes.size_of(pieces[other])))
                if rank in holders:
                    rounds.setdefault(loads[handler] // ROUND_BYTES, []).append(Shared(tile, handler, pieces))
                loads[handler] += nbytes
    return Shares(own, [rounds[number] for number in sorted(rounds)])


def _stretches(rows: Span, step: int, spans: Sequence[Span]) -> Iterator[Span]:
    """Runs of whole chunks, each of which is one task's or a single chunk."""
    start, stop = rows
    edges = {start, stop}
    for cut in (cut - start for cut, _ in spans if start < cut < stop):
        edges |= {start + cut - cut % step, min(start + cut + -cut % step, stop)}
    return itertools.pairwise(sorted(edges))


def partners(tiles: Iterable[Shared], rank: int) -> set[int]:
    """The tasks with which this one exchanges pieces in a round, itself included."""
    return {other for tile in tiles for other in (tile.pieces if tile.handler == rank else [tile.handler])}
