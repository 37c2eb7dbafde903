"""Waiting for memory that the program has let go of: bundles on their way out, and dropped ones on their way in.

A pin's free lies behind the op that needs its room, so the worker asks the client which pins have served. It asks until
it knows, and so loses nothing with a broken stream. Each of these transfers was issued before the op that waits for
it, so the waits form no cycle. The client names the pins for which it cannot promise that, as *stalled*.
"""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Sequence

from farhand.worker.execution.executor import Executor, cancelled
from farhand.worker.transfers.arrivals import Arrivals

_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02
_GRACE = 0.1  # The call that served a bundle may hold it for a moment longer than its pin does.
_MAX_ASKED = 1024


class Room:
    """The event loop calls `hear`, and the session's thread `wait`."""

    def __init__(
        self, executor: Executor, arrivals: Arrivals, ask: Callable[[Sequence[int]], None], land: Callable[[], None]
    ) -> None:
        self._executor, self._store, self._arrivals = executor, executor.store, arrivals
        self._ask, self._land = ask, land
        self._verdicts: queue.SimpleQueue[tuple[list[int], list[int]]] = queue.SimpleQueue()

    def hear(self, released: Sequence[int], stalled: Sequence[int]) -> None:
        self._verdicts.put((list(released), list(stalled)))

    def wait(self, shortfall: Callable[[], int]) -> None:
        """Returns once nothing is lacking, or too little is about to be freed. It raises if the work is cancelled."""
        self._executor.give_room()
        while not self._verdicts.empty():
            self._release(self._verdicts.get()[0])
        stalled: set[int] = set()
        pins, pinned = self._store.freed_with_pins(stalled)
        asked, pause, grace = False, _FIRST_PAUSE, 0.0
        try:
            while (lacking := shortfall()) > 0:
                if lacking > pinned + self._abandoned() and time.monotonic() >= grace:
                    return
                if self._executor.skipping:
                    raise cancelled()
                asked = True
                self._ask(pins[:_MAX_ASKED])
                with contextlib.suppress(queue.Empty):
                    released, hopeless = self._verdicts.get(timeout=pause)
                    self._release(released)
                    stalled.update(hopeless)
                    pins, pinned = self._store.freed_with_pins(stalled)
                    grace = time.monotonic() + _GRACE if released else grace
                pause = min(2 * pause, _LONGEST_PAUSE)
                if self._arrivals.news:
                    self._land()
        finally:
            if asked:
                self._ask(())

    def _release(self, pins: Sequence[int]) -> None:
        for pin in pins:
            if self._store.pinned(pin) is not None:
                self._store.free(pin)

    def _abandoned(self) -> int:
        """The room that is kept for values which were dropped on their way in."""
        absent = self._store.absent
        holding = (arrival for arrival in self._arrivals.due if arrival.room is not None)
        return sum(arrival.nbytes for arrival in holding if any(handle not in absent for handle in arrival.outputs))
