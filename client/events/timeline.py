"""What the client's own threads do while a profile is open. Callers test `recording` first, and take no lock."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from time import perf_counter_ns as now
from typing import NamedTuple

__all__ = ["Event", "Timeline", "note", "now", "recording"]


class Event(NamedTuple):
    """Times are nanoseconds on the client's clock. Both ends of a copy have the same `copy`."""

    category: str
    name: str
    start: int
    end: int
    site: int = 0
    copy: int = 0
    nbytes: int = 0
    thread: tuple[int, str] = (0, "executor")


@dataclass(eq=False)
class Timeline:
    """One process's events."""

    task: str
    limit: int = 0
    events: list[Event] = field(default_factory=list)
    dropped: int = 0
    clock_error: int = 0
    missing: str = ""  # Why its events could not be had.
    marks: list[tuple[int, str]] = field(default_factory=list)  # When a pool changed its tasks, and how.


recording: list[Timeline] = []


def note(category: str, name: str, start: int, site: int, copy: int = 0, nbytes: int = 0) -> None:
    """Records an event that ends now, on the calling thread."""
    thread = threading.current_thread()
    event = Event(category, name, start, now(), site, copy, nbytes, (thread.ident or 0, thread.name))
    for timeline in tuple(recording):
        if len(timeline.events) < timeline.limit:
            timeline.events.append(event)
        else:
            timeline.dropped += 1
