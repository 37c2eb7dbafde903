"""What the members of a pool tell its client, besides values."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

from farhand.protos.errors import Failure

# A notice is `(kind, team, *details)`. It comes ahead of every answer that it bears on.
BROKE: Final = 0  # The member runs nothing more. It has the serial of the peer that it could not reach, or 0.
FAILED: Final = 1  # It has an op's position in the log, and its failure.
NO_ROOM: Final = 2  # It has a keep that got no second copies.
NOT_UPDATED: Final = 3  # As FAILED, with the failure as it poisons the variable's reads.

# What it takes to restore a value from the shelves.
ANY_RANK: Final = 0
EVERY_RANK: Final = 1
FIRST_RANK: Final = 2  # It cannot travel, so that member must be the first again.
FAILURE: Final = 3

BROKEN = Failure("UnavailableError", "the pool lost a task before this was done")
"""Stands for every value that a team skips once it has ended."""


class Holding(NamedTuple):
    """What one task has of one value on its shelf."""

    needs: int
    size: int  # That of the team that kept it, in which each further one of a handover's `lots` counts as a rank.
    ranks: Sequence[int]  # Those in that team whose rows it has, beginning with its own.


def lots(heirs: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each member in a handover, the ranks that its rows go by: its own, and a new one for each further heir."""
    fresh = itertools.count(len(heirs))
    return [[rank, *[next(fresh) for _ in theirs[1:]]] for rank, theirs in enumerate(heirs)]


def suffices(holdings: Sequence[Holding | None]) -> bool:
    """Whether a team whose members have these can restore the value."""
    if not (found := [holding for holding in holdings if holding is not None]):
        return False
    if any(holding.needs in (ANY_RANK, FAILURE) for holding in found):
        return True
    if found[0].needs == FIRST_RANK:
        return holdings[0] is not None and holdings[0].ranks[0] == 0
    return covers(found)


def covers(holdings: Iterable[Holding]) -> bool:
    """Whether every rank of the team that kept a value is accounted for."""
    found = list(holdings)
    return len({rank for holding in found for rank in holding.ranks}) == found[0].size


class Progress(NamedTuple):
    """A member's answer to a mark in the log."""

    seconds: float  # Spent on the team's ops so far.
    keeping: float  # And on its keeps.
    room: int  # The bytes that it could still allocate, if it dropped its second copies.
    has_backlog: bool = False  # Whether it has put off some of those ops.


# What a mark asks of the ops that a member has put off: nothing, that they need no other member, or that they are done.
ACCEPTED, SETTLED, FINISHED = range(3)
