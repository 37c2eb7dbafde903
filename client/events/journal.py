"""What has happened to a context, kept all along so that a dashboard which is opened late can tell."""

from __future__ import annotations

import time
from collections import deque
from typing import NamedTuple

MAX_EVENTS = 200
MAX_SITES = 4096  # Further lines count as one, the unknown line.


class Event(NamedTuple):
    time: float
    kind: str
    text: str


class Journal:
    """Any thread may write, or read a copy of a field. With no lock, two notes at one moment may count as one."""

    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=MAX_EVENTS)
        self.seconds: dict[int, float] = {}  # By site, summed over tasks.
        self.gathers: dict[tuple[str, int], tuple[int, int]] = {}  # By op and site: how often, and how many bytes.

    def note(self, kind: str, text: str, *, at: float | None = None) -> None:
        self.events.append(Event(time.time() if at is None else at, kind, text))

    def note_time(self, site: int, seconds: float) -> None:
        if site:
            site = site if site in self.seconds or len(self.seconds) < MAX_SITES else 0
            self.seconds[site] = self.seconds.get(site, 0.0) + seconds

    def note_gather(self, op: str, site: int, nbytes: int) -> None:
        key = op, site if (op, site) in self.gathers or len(self.gathers) < MAX_SITES else 0
        count, total = self.gathers.get(key, (0, 0))
        self.gathers[key] = count + 1, total + nbytes
