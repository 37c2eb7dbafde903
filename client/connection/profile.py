"""Opens a profile on every task of a context, and gathers their events onto the client's clock."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from typing import Any

from farhand.client.connection.session import Session
from farhand.client.connection.state import ISSUED, ContextState
from farhand.client.events import timeline, trace_file
from farhand.client.events.timeline import Event, Timeline, now
from farhand.client.threads.finishing import exit_after, finish, finishing
from farhand.client.threads.waiting import Future, deadline_in, wait_on
from farhand.client.values.value import next_id
from farhand.protos.errors import DeadlineExceededError, FailedPreconditionError, Failure
from farhand.protos.instructions import Query
from farhand.worker.monitoring.profile import EVENT, MAX_EVENTS

_log = logging.getLogger("farhand.client")
_PATIENCE = 2.0  # For queued work after an exception, which a long queue must not hold up, and for a clock's reading.
_CLOCK_READINGS = 8
_MARKED = ("recovered", "lost", "moved")  # The journal's kinds for a change of a pool's tasks.


class Profile:
    """The `with` block of `Context.profile`. Links' threads call `include`; all else is the block's own thread's."""

    def __init__(self, context: ContextState, path: str | os.PathLike[str]) -> None:
        self._context, self.path = context, os.fspath(path)

    def __enter__(self) -> None:
        context = self._context
        context.check_open()
        if context.profile is not None:
            raise FailedPreconditionError(
                f"this context is already writing a profile to {context.profile.path}. End that block first"
            )
        context.await_pools(ISSUED, None)
        self._file = open(self.path, "w", encoding="utf-8")  # Now, so that a bad path costs no run.
        self._origin, self._own = now(), Timeline(context.client.task, MAX_EVENTS)
        self._began = time.time()  # `_origin`, on the journal's clock.
        self._sessions: dict[Session, None] = {}
        self._answers: dict[Session, Future] = {}
        try:
            context.profile = self
            for session in context.sessions:
                if not session.ended:
                    self.include(session)
            timeline.recording.append(self._own)
        except BaseException:
            finish(self._stop)
            self._file.close()
            raise

    def include(self, session: Session) -> None:
        """Has the task record from this point in its queue."""
        self._sessions[session] = None
        session.submit(Query(next_id(), "start_profile", (MAX_EVENTS,)))

    def _stop(self) -> None:
        self._context.profile = None
        if self._own in timeline.recording:
            timeline.recording.remove(self._own)
        if not self._context.pools:
            self._ask_tasks()

    def _ask_tasks(self) -> None:
        self._answers = self._answers or self._context.ask_all(list(self._sessions), "stop_profile")

    @exit_after(lambda self: finishing(self._stop))
    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        try:
            with contextlib.suppress(DeadlineExceededError):
                self._context.await_pools(ISSUED, deadline_in(_PATIENCE if kind else None))
        finally:
            self._ask_tasks()
        answers = self._answers
        futures = list(answers.values())
        try:
            wait_on(futures, lambda: all(future.done for future in futures), deadline_in(_PATIENCE if kind else None))
        finally:
            with self._file:
                self._own.marks = [
                    (self._origin + round((event.time - self._began) * 1e9), event.text)
                    for event in self._context.journal.events.copy()
                    if event.kind in _MARKED and event.time >= self._began
                ]
                timelines = [self._own, *(self._timeline(session, future) for session, future in answers.items())]
                trace_file.write(self._file, timelines, self._origin)
        for each in timelines:
            if remark := trace_file.gap(each):
                _log.warning("the profile %s is incomplete for %s (%s)", self.path, each.task, remark)

    def _timeline(self, session: Session, future: Future) -> Timeline:
        if not future.done:
            return Timeline(session.task, missing="the task was still busy when the block was interrupted")
        if isinstance(future.answer, Failure) or (clock := self._clock(session)) is None:
            reason = "the context was closed" if session.closed else f"the task {session.gone or 'did not answer'}"
            return Timeline(session.task, missing=reason)
        (labels, data, dropped), (ahead, error) = future.answer, clock
        events = [
            Event(labels[label][0], labels[label][1], start - ahead, end - ahead, site, copy, nbytes)
            for label, start, end, site, copy, nbytes in EVENT.iter_unpack(data)
        ]
        return Timeline(session.task, events=events, dropped=dropped, clock_error=error)

    def _clock(self, session: Session) -> tuple[int, int] | None:
        readings: list[tuple[int, Any, int]] = []
        for _ in range(_CLOCK_READINGS):
            asked, future = now(), self._context.ask_all([session], "clock")[session]
            # The first may queue behind other threads' work, and without it the events have no place.
            if not _answered(future, _PATIENCE if readings else self._context.dialer.failure_timeout):
                break
            readings.append((asked, future.answer, now()))
        return align(readings) if readings else None


def _answered(future: Future, timeout: float) -> bool:
    return future.wait(lambda: future.done, deadline_in(timeout)) and not isinstance(future.answer, Failure)


def align(readings: list[tuple[int, int, int]]) -> tuple[int, int]:
    """How far a task's clock is ahead, and the most that this can be wrong by, from (asked, its reading, answered)."""
    least = max(reading - answered for _, reading, answered in readings)
    most = min(reading - asked for asked, reading, _ in readings)
    # The clock counts from its host's start. So a difference that may be zero means one host, where it is zero.
    ahead = 0 if least <= 0 <= most else (least + most) // 2
    return ahead, max(abs(most - ahead), abs(ahead - least))
