"""What one session keeps of a pool's past values, so that they can be restored."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos.pools import Holding
from farhand.worker.pool.part import Piece
from farhand.worker.pool.recovery.frozen import Frozen
from farhand.worker.pool.recovery.last_call import LastCall

Item = tuple[int, int]  # A keep and a handle.
Rows = list[tuple[int, Piece]]  # Each piece with the index of its leaf.


@dataclasses.dataclass(slots=True)
class Entry:
    """One value. The arrays are the live ones for as long as nothing writes to those."""

    frozen: Frozen
    size: int  # That of the team that kept it.
    rows: dict[int, Rows]  # By rank in that team: this task's own, and then its second copies.
    firm: bool = False  # Whether a restore is about to need it, or it is being handed over.

    @property
    def holding(self) -> Holding:
        return Holding(self.frozen.needs, self.size, tuple(self.rows))


class Shelf:
    """The session's thread fills it. Any thread may have it shed, so `_lock` guards `_entries`."""

    def __init__(self, on_shedding: Callable[[], None]) -> None:
        self._on_shedding = on_shedding
        self._lock = threading.Lock()
        self._entries: dict[Item, Entry] = {}
        self.last_call = LastCall()
        self.passed = 0  # The last keep that this task has gone on from.

    def put(self, item: Item, entry: Entry) -> None:
        with self._lock:
            self._entries[item] = entry

    def get(self, item: Item) -> Entry | None:
        return self._entries.get(item)

    def release(self, keep: int, handle: int) -> None:
        with self._lock:
            entry = self._entries.pop((keep, handle), None)
        del entry  # Outside the lock, since it may hold a user's object.

    def hold_firm(self, items: Iterable[Item]) -> None:
        """Only these are spared by `shed` from now on."""
        wanted = set(items)
        with self._lock:
            for item, entry in self._entries.items():
                entry.firm = item in wanted

    def stock(self) -> tuple[int, list[tuple[Any, ...]]]:
        with self._lock:
            return self.passed, [(*item, *entry.holding) for item, entry in self._entries.items()]

    def arrays(self) -> list[NDArray[Any]]:
        with self._lock:
            entries = [entry for entry in self._entries.values() if not entry.firm]
        wholes = [leaf for entry in entries for leaf in entry.frozen.leaves if isinstance(leaf, np.ndarray)]
        return wholes + [array for entry in entries for rows in list(entry.rows.values()) for _, (_, array) in rows]

    def copies(self) -> list[NDArray[Any]]:
        with self._lock:
            copies = [rows for entry in self._entries.values() for rows in list(entry.rows.values())[1:]]
        return [array for rows in copies for _, (_, array) in rows]

    def shed(self) -> bool:
        with self._lock:
            before = self._entries
            self._entries = {item: entry for item, entry in before.items() if entry.firm}
            has_shed = len(self._entries) < len(before)
        if has_shed:
            self._on_shedding()
        return has_shed
