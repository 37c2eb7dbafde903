"""One picture of a cluster, drawn anew every two seconds by a thread of its own. Whoever looks gets the latest."""

from __future__ import annotations

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from statistics import fmean
from typing import TYPE_CHECKING, Any

from farhand._cli.survey import Finding
from farhand._dashboard.changes import Changes
from farhand._dashboard.probes import Probe
from farhand.client.events.journal import Journal
from farhand.cluster.security.access import Access
from farhand.cluster.specs.device import parse_task

if TYPE_CHECKING:
    from farhand._dashboard.program import Program

_log = logging.getLogger("farhand.client")
Row = dict[str, Any]
PERIOD, UNWATCHED_PERIOD = 2.0, 6.0
HISTORY_SECONDS = 600
_WATCHED_FOR = 10.0  # After a look.
_ANSWER_WAIT = 0.3  # Answers that come later go into the next picture.
_SILENT_AFTER = 2.0
_MEMORY = ("held", "copies", "spilled", "resident")
_FIGURES = {
    "held": "live_bytes",
    "copies": "second_copy_bytes",
    "spilled": "spilled_bytes",
    "limit": "memory_limit",
    "resident": "memory_bytes",
    "batches": "queued_batches",
    "recoveries": "pool_recoveries",
    "incarnation": "incarnation",
}


class Board:
    """Its thread owns every private field, but for `_picture`, `_looked_at` and `_is_closed`."""

    def __init__(
        self,
        title: str,
        tasks: Callable[[], list[Finding]],
        access: Callable[[], Access],
        program: Program | None = None,
    ) -> None:
        """`tasks` gives the cluster's tasks as they are now."""
        self._title, self._tasks, self._access, self._program = title, tasks, access, program
        self._journal = Journal() if program is None else program.journal
        self._probes: dict[tuple[str, str, str], Probe] = {}
        self._changes = Changes(self._journal)
        self._loads: dict[str, float | None] = {}
        self._history: deque[Row] = deque(maxlen=int(HISTORY_SECONDS / PERIOD))
        self._picture: tuple[float, Row | None] = time.monotonic(), None
        self._looked_at = -_WATCHED_FOR
        self._bell, self._is_fresh = threading.Event(), threading.Event()
        self._is_closed = self._has_failed = False
        self._thread = threading.Thread(target=self._run, name="farhand-board", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def look(self) -> bytes:
        """For any thread. After a pause it waits a moment for a picture that has everything in it."""
        was_watched, self._looked_at = self._is_watched, time.monotonic()
        if not was_watched:
            self._is_fresh.clear()
            self._bell.set()
        self._is_fresh.wait(PERIOD)
        drawn_at, picture = self._picture
        return json.dumps({**(picture or {}), "age": time.monotonic() - drawn_at}, separators=(",", ":")).encode()

    def close(self) -> None:
        self._is_closed = True
        self._bell.set()
        self._is_fresh.set()
        if self._thread.is_alive():
            self._thread.join(1)  # It may be reading a folder whose server is gone.

    @property
    def _is_watched(self) -> bool:
        return time.monotonic() < self._looked_at + _WATCHED_FOR

    def _run(self) -> None:
        while not self._is_closed:
            began, is_watched = time.monotonic(), self._is_watched
            try:
                picture = self._draw(is_watched)
                self._picture = time.monotonic(), picture
            except Exception:  # The page then says that it is stale, and the program goes on.
                if not self._has_failed:
                    _log.exception("the dashboard could not take its figures. This is a bug in farhand")
                self._has_failed = True
            if is_watched:
                self._is_fresh.set()
            self._bell.wait(max(began + (PERIOD if is_watched else UNWATCHED_PERIOD) - time.monotonic(), PERIOD / 4))
            self._bell.clear()
        self._follow(())

    def _draw(self, is_watched: bool) -> Row:
        self._follow(self._tasks())
        if self._program is not None and is_watched:
            self._program.count_if_due()
        deadline = time.monotonic() + _ANSWER_WAIT
        for probe in [probe for probe in self._probes.values() if probe.ring()]:
            probe.is_done.wait(deadline - time.monotonic())
        rows = {key[0]: _row(probe) for key, probe in self._probes.items()}
        program = None if self._program is None else self._program.picture(rows)
        self._smooth(rows)
        self._changes.note(rows)
        self._remember(list(rows.values()), program)
        return {
            "title": self._title,
            "time": time.time(),
            "tasks": list(rows.values()),
            "history": {name: [point[name] for point in self._history] for name in self._history[-1]},
            "events": [event._asdict() for event in sorted(self._journal.events.copy())],
            "program": program,
        }

    def _follow(self, tasks: Iterable[Finding]) -> None:
        wanted = {(x.task, x.address, x.entry.incarnation if x.entry else ""): x for x in tasks}
        if wanted.keys() != self._probes.keys():
            old, keys = self._probes, sorted(wanted, key=lambda key: parse_task(key[0]))
            self._probes = {key: old.pop(key) if key in old else Probe(wanted[key], self._access) for key in keys}
            for probe in old.values():
                probe.close()

    def _smooth(self, rows: dict[str, Row]) -> None:
        """One reading is too short to call a pool uneven."""
        for task, row in rows.items():
            before = self._loads.get(task)
            row["lately"] = row["cpu"] if None in (before, row["cpu"]) else before + (row["cpu"] - before) / 2
        self._loads = {task: row["lately"] for task, row in rows.items()}

    def _remember(self, rows: list[Row], program: Row | None) -> None:
        now, loads = time.time(), [row["cpu"] for row in rows if row["cpu"] is not None]
        known = [row for row in rows if row["held"] is not None]
        point: Row = {name: sum(row[name] for row in known) if known else None for name in _MEMORY}
        for name, summary in (("least", min), ("mean", fmean), ("most", max)):
            point[name] = round(summary(loads), 3) if loads else None
        queued = sum(row["batches"] or 0 for row in rows) if program is None else program["left"]
        self._history.append({"time": round(now, 1), "queued": queued, **point})
        while abs(now - self._history[0]["time"]) > HISTORY_SECONDS:
            self._history.popleft()


def _row(probe: Probe) -> Row:
    finding, silence = probe.finding, probe.silence
    row = {"name": finding.task, "address": finding.address, "state": finding.state, "problem": finding.problem}
    row |= {name: getattr(finding.status, field, None) for name, field in _FIGURES.items()}
    figures: Row = {"cpu": finding.cores, "ops": finding.ops_per_second}
    if silence > _SILENT_AFTER and finding.state in ("up", "draining"):
        problem = f"{finding.task} ({finding.address}) has not answered for {silence:.0f} s."
        figures |= {"state": "silent", "problem": problem, "cpu": None, "ops": None}
    return row | figures
