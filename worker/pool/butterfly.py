"""Combines something of every task's on every task, in a number of rounds that grows with the logarithm of their count.

Runs of ranks merge four at a time. Within a run all tasks know the same, so each hears from one task of each other run.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

from farhand.worker.pool.team import Arrays, Team

_WAYS = 4  # A round costs a link's latency, which is worth a few letters.

Heard = list[tuple[range, Arrays]]  # Adjacent runs of ranks, in order, and what each knows.


class _Round(NamedTuple):
    sources: list[tuple[range, int]]  # Each run that merges, and the rank to hear it from.
    readers: list[int]


def spread(team: Team, arrays: Arrays, merge: Callable[[Heard], Arrays]) -> Heard:
    """What the last few runs know, which cover the team. `merge` says what several runs know together."""
    heard: Heard = []
    for sources, readers in _rounds(team.size, team.rank):
        if len(heard) > 1:
            arrays = merge(heard)
        letters: dict[int, Arrays] = {rank: () for _, rank in sources}
        received = team.swap(letters | dict.fromkeys(readers, arrays))
        heard = [(run, received[rank]) for run, rank in sources]
    return heard


@functools.lru_cache(maxsize=64)
def _rounds(size: int, rank: int) -> list[_Round]:
    """Every task has as many. Runs differ in length by one at most, so nobody writes to more than two of another's."""
    rounds: list[_Round] = []
    whole = range(size)
    while not rounds or _WAYS ** len(rounds) < size:
        count = min(_WAYS, len(whole))
        runs = [whole[a:b] for a, b in itertools.pairwise(len(whole) * k // count for k in range(count + 1))]
        whole = next(run for run in runs if rank in run)
        place = rank - whole.start
        sources = [(run, run[place % len(run)]) for run in runs]
        rounds.append(_Round(sources, [reader for run in runs for reader in run[place :: len(whole)]]))
    return rounds[::-1]
