"""Asks each task for its figures on a thread of its own, so that a silent one holds nobody up."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from farhand._cli.survey import Finding, absence, ask
from farhand.cluster.security.access import Access
from farhand.cluster.transport.channels import Dialer

_WAIT = 5.0  # Longer than it takes pings to find a task frozen.
_FAILURE_TIMEOUT = 6.0
_TENSORS_A_SECOND = 5000  # A task goes through all its tensors to answer, so one with many is asked less often.
_LONGEST_REST = 30.0


class Probe:
    """Its thread writes every field, and replaces `finding` whole."""

    def __init__(self, task: Finding, access: Callable[[], Access]) -> None:
        """A folder's secrets may change, so `access` is called for each dial."""
        self.finding, self._entry, self._access = dataclasses.replace(task, state="waiting"), task.entry, access
        self.is_done = threading.Event()  # With the last question.
        self._bell = threading.Event()
        self._asked_at = self._rest_until = 0.0
        self._channel: Any = None
        self._is_closed = False
        self.is_done.set()
        self.thread = threading.Thread(target=self._run, name=f"farhand-probe {task.task}", daemon=True)
        self.thread.start()

    @property
    def silence(self) -> float:
        """How long the open question has gone unanswered."""
        return 0.0 if self.is_done.is_set() else time.monotonic() - self._asked_at

    def ring(self) -> bool:
        """Has it ask, unless it is still waiting or resting. Returns whether it does."""
        if not self.is_done.is_set() or time.monotonic() < self._rest_until:
            return False
        self._asked_at = time.monotonic()
        self.is_done.clear()
        self._bell.set()
        return True

    def close(self) -> None:
        self._is_closed = True
        self._bell.set()
        if (channel := self._channel) is not None:
            channel.close()

    def _run(self) -> None:
        while self._bell.wait() and not self._is_closed:
            dialer = Dialer(self._access(), _FAILURE_TIMEOUT)
            with dialer.open(self.finding.address) as self._channel, contextlib.suppress(ValueError):
                self._ask_while_answered(dialer)  # A channel that has been closed raises.
            self._channel = None

    def _ask_while_answered(self, dialer: Dialer) -> None:
        """After a failure comes a new channel, which inherits no backoff."""
        while self._bell.wait():
            self._bell.clear()
            if self._is_closed:
                return self._bell.set()
            last = dataclasses.replace(self.finding, entry=self._entry)
            finding = absence(last, dialer) if last.status is None else None
            self.finding = finding = finding or ask(self._channel, last, dialer, _WAIT)
            rest = 0 if finding.status is None else finding.status.live_tensors / _TENSORS_A_SECOND
            self._rest_until = self._asked_at + min(rest, _LONGEST_REST)
            self.is_done.set()
            if finding.status is None:
                return
