"""Pulls that run on threads of their own, so that several peers' large letters move at once."""

from __future__ import annotations

import threading
from collections.abc import Callable

from farhand.cluster.transport.interface import Delivery
from farhand.worker.threads.limits import show_name

MAX_AT_ONCE = 8


class Errand:
    """It calls `ended` on its own thread. Starting one raises RuntimeError if the system has no room for a thread."""

    def __init__(self, pull: Callable[[], Delivery], ended: Callable[[], None]) -> None:
        self._ended = ended
        self._outcome: list[Delivery | Exception] = []
        self._thread = threading.Thread(target=self._run, args=(pull,), name="farhand-letter", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return not self._outcome

    def join(self) -> None:
        self._thread.join()

    def result(self) -> Delivery:
        self.join()
        try:
            if isinstance(outcome := self._outcome.pop(), Exception):
                raise outcome
            return outcome
        finally:
            del outcome  # This frame would keep an error, and so its callers' arrays, in a cycle.

    def _run(self, pull: Callable[[], Delivery]) -> None:
        show_name(self._thread)
        try:
            self._outcome.append(pull())
        except Exception as error:
            self._outcome.append(error.with_traceback(None))  # Its frames hold what had come so far.
        self._ended()
