"""Which task of a pool reads or writes which tile."""

import math
import random

import numpy as np

from farhand.ops import layouts
from farhand.worker.formats import boxes
from farhand.worker.pool.files import shares


def test_every_chunk_has_one_handler_and_every_task_gets_its_rows(effort):
    for seed in range(150 * effort):
        source = random.Random(seed)
        shape = tuple(source.randint(1, 25) for _ in range(source.randint(1, 3)))
        grain, axis = tuple(source.randint(1, n + 2) for n in shape), source.randrange(len(shape))
        spans = layouts.spans(layouts.default_cuts(shape[axis], source.randint(1, 9)), source.randint(1, 5))
        itemsize, handlers, got = source.choice([8, 1 << 18]), np.full(shape, -1), np.full(shape, -1)
        plans = [
            shares.shares([boxes.whole(shape)], grain, itemsize, axis, spans, k, math.inf) for k in range(len(spans))
        ]
        for rank, (own, rounds) in enumerate(plans):
            shared = [tile for tiles in rounds for tile in tiles]
            for box in own + [tile.box for tile in shared if tile.handler == rank]:
                assert all(
                    a % n == 0 and (b % n == 0 or b == end) for (a, b), n, end in zip(box, grain, shape, strict=True)
                )
                assert (handlers[boxes.slices(box)] == -1).all()
                handlers[boxes.slices(box)] = rank
            for box in own + [tile.pieces[rank] for tile in shared]:
                got[boxes.slices(box)] = rank
            for other, (_, theirs) in enumerate(plans):
                assert talks(rounds, rank, other) == talks(theirs, other, rank)
        assert (handlers >= 0).all()
        owners = np.repeat(np.arange(len(spans)), [stop - start for start, stop in spans])
        assert (np.moveaxis(got, axis, -1) == owners).all()


def talks(rounds, rank, other):
    """For each round in which two tasks exchange letters, the tiles that these are about."""
    return [
        [tile for tile in tiles if tile.handler in (rank, other) and {rank, other} <= tile.pieces.keys()]
        for tiles in rounds
        if other in shares.partners(tiles, rank)
    ]
