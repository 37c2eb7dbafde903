"""Which tasks a pool can use, and which of them hold whose second copies. Tasks go by their sessions' serials."""

from __future__ import annotations

import enum
import functools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple


class Status(enum.Enum):
    UP = enum.auto()
    SILENT = enum.auto()  # It may come back with all that it held.
    DEAD = enum.auto()


class Task(NamedTuple):
    status: Status
    host: str = ""
    memory_limit: int | None = None
    is_leaving: bool = False


class Roster:
    def __init__(self) -> None:
        self.tasks: Mapping[int, Task] = {}  # In the cluster's order.
        self.rifts: dict[tuple[int, int], None] = {}  # The first could not reach the second.
        self.veterans: Sequence[int] = ()  # The last team that got to work.
        self.released: set[int] = set()  # Those that are leaving, and whose blocks others have.
        self.chosen: tuple[int, ...] = ()

    def status(self, serial: int) -> Status:
        return self.tasks[serial].status if serial in self.tasks else Status.DEAD

    def choose(self) -> None:
        """Those that are up, less the fewest that it takes to leave no rift. The first task stays first."""
        self.rifts = {pair: None for pair in self.rifts if Status.DEAD not in map(self.status, pair)}
        chosen = [serial for serial, task in self.tasks.items() if task.status is Status.UP]
        self.released = set(self.leavers(self.released))
        chosen = [serial for serial in chosen if serial not in self.released] or chosen
        while rifts := [pair for pair in self.rifts if pair[0] in chosen and pair[1] in chosen]:
            chosen.remove(_most_to_blame(rifts, self.veterans))
        self.chosen = tuple(sorted(chosen, key=lambda serial: serial not in self.veterans[:1]))

    def leavers(self, serials: Iterable[int]) -> list[int]:
        return [serial for serial in serials if serial in self.tasks and self.tasks[serial].is_leaving]

    def release(self, serials: Iterable[int]) -> None:
        if fresh := set(serials) - self.released:
            self.released |= fresh
            self.choose()

    def recall(self, serials: Collection[int]) -> bool:
        """Takes back those among these that were released and are still up. Returns whether there were any."""
        found = {serial for serial in self.released if serial in serials and self.status(serial) is Status.UP}
        self.released -= found
        self.choose()
        return bool(found)

    def heirs(self, members: Sequence[int]) -> Sequence[Sequence[int]]:
        """For each rank, those that share out its rows: all that stay, if it leaves."""
        leavers = self.leavers(members)
        staying = [rank for rank, serial in enumerate(members) if serial not in leavers]
        return [staying if serial in leavers else [] for serial in members]

    def others(self) -> list[int]:
        """Those that mean to stay, and are up or may come back."""
        return [serial for serial, task in self.tasks.items() if not task.is_leaving and task.status is not Status.DEAD]

    def memory_limit(self, members: Sequence[int]) -> float:
        """The lowest."""
        return min([x for serial in members if (x := self.tasks[serial].memory_limit) is not None], default=math.inf)

    def holders(self, members: Sequence[int], copies: int) -> Sequence[Sequence[int]]:
        return holders(tuple([self.tasks[serial].host for serial in members]), copies)


def _most_to_blame(rifts: Sequence[tuple[int, int]], veterans: Collection[int]) -> int:
    counts = Counter([serial for pair in set(map(frozenset, rifts)) for serial in pair])
    accused = Counter([pair[1] for pair in rifts])
    return max(counts, key=lambda serial: (counts[serial], serial not in veterans, accused[serial], serial))


@functools.lru_cache(maxsize=16)
def holders(hosts: tuple[str, ...], copies: int) -> Sequence[Sequence[int]]:
    """For each rank, those that get its rows: on other hosts as far as there are any, and evenly among them."""
    size, load = len(hosts), Counter[int]()
    found: list[list[int]] = [[] for _ in hosts]
    for _ in range(min(copies, size - 1)):
        for rank, own in enumerate(found):
            used = {hosts[other] for other in (rank, *own)}
            others = [other for offset in range(1, size) if (other := (rank + offset) % size) not in own]
            own.append(min([(hosts[other] in used, load[other], at, other) for at, other in enumerate(others)])[-1])
            load[own[-1]] += 1
    return found
