"""The faults that a test has armed in a task, and the moments at which they land."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from farhand.protos.errors import Failure


@dataclass(eq=False)
class Armed:
    """`announce` is called just before it lands, which is the last moment at which a kill can be told."""

    fault: str | Failure  # "kill", "pause", or what to fail with.
    op: str | None
    after_ops: int
    during: str | None
    announce: Callable[[], None]


class Faults:
    """Any thread may call it. `_lock` guards `_waiting`, and callers look at `armed` first, without it."""

    def __init__(self) -> None:
        self.armed = False
        self._lock = threading.Lock()
        self._waiting: list[Armed] = []

    def arm(self, fault: Armed) -> None:
        with self._lock:
            self._waiting.append(fault)
            self.armed = True

    def disarm(self, fault: Armed) -> None:
        with self._lock:
            self._remove(fault)

    def before_op(self, name: str) -> None:
        """Counts an op. It kills, pauses or raises if a fault is due."""
        with self._lock:
            counting = [fault for fault in self._waiting if fault.during is None and fault.op in (None, name)]
            due = [fault for fault in counting if fault.after_ops <= 0]
            for fault in counting:
                fault.after_ops -= 1
            self._land(due)

    def during(self, phase: str, kind: type = object) -> None:
        """Marks the middle of a "transfer", "snapshot" or "replay". It kills, pauses or raises if a fault is due."""
        with self._lock:
            self._land([armed for armed in self._waiting if armed.during == phase and isinstance(armed.fault, kind)])

    def stop_transfer(self) -> None:
        """Lands only a kill or a pause: for where the bytes are under way, and an error would be retried or lost."""
        if self.armed:
            self.during("transfer", str)

    def fail_transfer(self) -> None:
        """Lands only an error: for a sender, which cannot put one in a bundle's place once that is under way."""
        self.during("transfer", Failure)

    def _land(self, due: list[Armed]) -> None:
        """The first one alone, so that each has a moment of its own. The others stay due."""
        if not due:
            return
        first = due[0]
        self._remove(first)
        first.announce()
        if isinstance(first.fault, Failure):
            raise first.fault.error()
        if first.fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        # Sent to the process, it might stop another thread first and let this one run on.
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    def _remove(self, fault: Armed) -> None:
        self._waiting = [other for other in self._waiting if other is not fault]
        self.armed = bool(self._waiting)
