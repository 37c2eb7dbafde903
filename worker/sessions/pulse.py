"""While a session works, its client hears a few times a second how far it has come, and on which line it is."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from farhand.protos.wire import PULSE_SECONDS


class Pulse:
    """The event loop owns every field."""

    def __init__(self, beat: Callable[[], bool]) -> None:
        """`beat` returns whether the session is still at work."""
        self._beat = beat
        self._timer: asyncio.TimerHandle | None = None
        self._has_worked = False

    def note_work(self) -> None:
        self._has_worked = True
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(PULSE_SECONDS, self._tick)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self) -> None:
        """It keeps its rhythm through short pauses, so that its beats are fair samples of the time."""
        has_worked, self._has_worked, self._timer = self._has_worked, False, None
        if self._beat() or has_worked:
            self._timer = asyncio.get_running_loop().call_later(PULSE_SECONDS, self._tick)
