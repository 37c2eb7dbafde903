"""A session's uploads, as numbered chunks that are kept until the worker has them, whichever way they travel."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from numpy.typing import NDArray

from farhand.protos import encoding, wire
from farhand.protos.sequence import Outgoing
from farhand.protos.worker_pb2 import Command, Report


class Carrier(Protocol):
    """What takes the chunks in place of the session's stream."""

    def hang_up(self, attempt: int | None = None) -> None:
        """Ends its present connection, or that attempt's if it is the present one."""

    def join(self) -> None: ...


class Outbox:
    """The chunks share the session's stream, numbered apart so that batches can pass them, unless they are *lent*.

    The sender's thread fills and takes, or else the carrier's, and the link's acknowledges. `_changed` guards all.
    """

    def __init__(self, wake_sender: Callable[[], None]) -> None:
        self._wake_sender = wake_sender
        self._changed = threading.Condition(threading.Lock())
        self._chunks: Outgoing[NDArray[Any]] = Outgoing()
        self._uncut: deque[Iterator[NDArray[Any]]] = deque()
        self.carrier: Carrier | None = None

    def add(self, array: NDArray[Any]) -> None:
        with self._changed:
            self._uncut.append(encoding.pieces(array))
            self._changed.notify()

    def fill(self) -> bool:
        """Makes one more message ready, if there is one and the worker has room for it."""
        if not self._uncut:
            return False
        with self._changed:
            return self.carrier is None and self._cut()

    def take(self) -> tuple[memoryview, Command] | None:
        """The next message that the present stream has not carried."""
        if not self._chunks.kept:
            return None
        with self._changed:
            chunk = self._chunks.take() if self.carrier is None else None
        return None if chunk is None else (encoding.raw(chunk[1]), Command(chunk=chunk[0]))

    def acknowledge(self, report: Report) -> bool:
        """Returns whether that has made room that the sender may be waiting for."""
        if report.dropped_uplink and (carrier := self.carrier) is not None:
            carrier.hang_up(report.dropped_uplink)
        if report.chunks_taken <= self._chunks.acknowledged:
            return False
        with self._changed:
            was_full = len(self._chunks.kept) >= wire.WINDOW_CHUNKS
            self._chunks.acknowledge(report.chunks_taken)
            if was_full:
                self._changed.notify()
            return was_full and self.carrier is None

    def rewind(self) -> None:
        """Starts a new stream. Whatever broke the last may have broken the carrier's connection too."""
        with self._changed:
            if (carrier := self.carrier) is None:
                self._chunks.rewind()
        if carrier is not None:
            carrier.hang_up()

    def clear(self) -> None:
        with self._changed:
            carrier, self.carrier = self.carrier, None
            self._chunks = Outgoing()
            self._uncut.clear()
        if carrier is not None:
            carrier.hang_up()
            carrier.join()

    def lend(self, carrier: Carrier) -> None:
        with self._changed:
            self.carrier = carrier

    def give_back(self) -> None:
        with self._changed:
            self.carrier = None
            self._chunks.rewind()
        self._wake_sender()

    def resume_after(self, number: int) -> None:
        """For the carrier, whose new connection has been told how many chunks the worker has.

        They stay in the window, since the worker may only have queued them.
        """
        with self._changed:
            self._chunks.rewind(number)

    def await_chunk(self, is_wanted: Callable[[], bool]) -> tuple[int, NDArray[Any]] | None:
        """For the carrier. `is_wanted` is asked again at each `stir`."""
        with self._changed:
            while is_wanted():
                if not self._chunks.all_taken or self._cut():
                    return self._chunks.take()
                self._changed.wait()
        return None

    def await_work(self) -> bool:
        """For the carrier. It returns whether the chunks are still lent."""
        with self._changed:
            self._changed.wait_for(lambda: self.carrier is None or self._chunks.kept or self._cut())
            return self.carrier is not None

    def stir(self) -> None:
        with self._changed:
            self._changed.notify()

    def _cut(self) -> bool:
        while self._uncut and len(self._chunks.kept) < wire.WINDOW_CHUNKS:
            if (piece := next(self._uncut[0], None)) is not None:
                self._chunks.add(piece)
                return True
            self._uncut.popleft()
        return False
