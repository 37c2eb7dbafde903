"""What has happened to the tasks between two pictures, as events."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from farhand.client.events.journal import Journal

_ALIVE = ("up", "busy", "silent", "draining")
_MAX_NAMED = 3
# For one task, and for several.
_WORDS = {
    "joined": ("has joined the cluster", "have joined the cluster"),
    "left": ("has left the cluster", "have left the cluster"),
    "restarted": ("has restarted", "have restarted"),
    "down": ("is down", "are down"),
    "back": ("is back", "are back"),
    "draining": ("is about to stop", "are about to stop"),
    "spilled": ("has begun to keep arrays on disk", "have begun to keep arrays on disk"),
}


@dataclass
class _Known:
    state: str = "waiting"
    incarnation: str | None = None
    has_spilled: bool = False

    def update(self, row: dict[str, Any]) -> Iterator[str]:
        """Gives the kinds of what has changed."""
        state, incarnation = row["state"], row["incarnation"] or self.incarnation
        if self.incarnation not in (None, incarnation):
            self.has_spilled = False
            yield "restarted"
        elif state == "draining" != self.state:
            yield "draining"
        elif state != "waiting" and self.incarnation and (state in _ALIVE) != (self.state in _ALIVE):
            yield "back" if state in _ALIVE else "down"
        if row["spilled"] and not self.has_spilled:
            self.has_spilled = True
            yield "spilled"
        self.state, self.incarnation = self.state if state == "waiting" else state, incarnation


class Changes:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, _Known] = {}
        self._noted_at: float | None = None

    def note(self, rows: dict[str, dict[str, Any]]) -> None:
        """A change is dated to the last picture without it, so that it comes before what a pool did about it."""
        tasks = defaultdict(list, left=[task for task in self._known if task not in rows])
        if self._noted_at is not None:
            tasks["joined"] = [task for task in rows if task not in self._known]
        self._known = {task: self._known.get(task) or _Known() for task in rows}
        for task, known in self._known.items():
            for kind in known.update(rows[task]):
                tasks[kind].append(task)
        for kind, names in tasks.items():
            if names:
                rest = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
                text = f"{', '.join(names[:_MAX_NAMED])}{rest} {_WORDS[kind][len(names) > 1]}"
                self._journal.note(kind, text, at=self._noted_at)
        self._noted_at = time.time()
