"""Pulls large fetched values on a thread of its own, so that Ctrl-C and timeouts never land inside gRPC."""

from __future__ import annotations

import queue
import threading

from farhand.client.connection.session import Session
from farhand.cluster.transport import staging
from farhand.protos import encoding
from farhand.protos.errors import CancelledError, Error, Failure, bug
from farhand.worker.storage.spare import SPARE


class Downloader:
    """The link's thread calls `add` and `close`. Any thread may `abandon`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._wanted: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._current = 0
        self._thread: threading.Thread | None = None

    def add(self, request: int) -> None:
        self._session.pins.fetches.add(request)
        self._wanted.put(request)
        if self._thread is None:
            try:
                SPARE.cover(self._start)
            except MemoryError as error:
                self._finish(self._wanted.get() or request, Failure.of(error, self._session.context.client.task))

    def abandon(self, request: int) -> None:
        if self._session.requests.pop(request, None) is not None and self._current == request:
            self._session.route.interrupt(CancelledError())

    def close(self) -> None:
        """The session has ended, so no request is waiting."""
        if self._thread is not None:
            self._wanted.put(None)
            self._session.route.interrupt(CancelledError())
            self._thread.join()

    def _start(self) -> None:
        thread = threading.Thread(target=self._run, name="farhand-download", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            raise MemoryError("the system has no room for another thread") from None
        self._thread = thread

    def _run(self) -> None:
        while (request := self._wanted.get()) is not None:
            self._current = request
            self._download(request)
        self._session.route.close()

    def _download(self, request: int) -> None:
        session = self._session
        answer: object = None
        while answer is None:
            session.route.interrupt(None)
            if request not in session.requests:
                break
            try:
                with SPARE.guarding(staging.allocate) as allocate:
                    items = session.route.pull(request, allocate, writable=True).items
                session.context.counters.bytes_received += encoding.nbytes(items)
                answer = items[0] if len(items) == 1 else items  # A task's share of a split array may be several.
            except CancelledError:
                continue  # The interruption may have been meant for the download before this one.
            except (Error, MemoryError) as error:
                answer = Failure.of(error, session.task)
            except Exception as error:
                answer = Failure.of(bug("a download", error), None)
        self._finish(request, answer)

    def _finish(self, request: int, answer: object) -> None:
        session = self._session
        session.pins.fetches.discard(request)
        session.free(request)
        if (future := session.requests.pop(request, None)) is not None:
            future.set(answer)
