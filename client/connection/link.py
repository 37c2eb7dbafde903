"""The connection from a context to one address: it dials, reads reports, and dials again for as long as it is open.

A broken stream is redialled at once, unnoticed. After one failed dial the session is no longer `up`, and new work waits
for the outcome. After the grace period the link is `down`: waits end and new work is refused, but nothing is dropped.
Only an answer from the address, which says that the session is unknown, makes its handles stale.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np
from google.protobuf.message import DecodeError

from farhand.client.connection.downloader import Downloader
from farhand.client.connection.sender import Sender, Stream
from farhand.client.connection.session import Session
from farhand.client.connection.task_place import TaskPlace
from farhand.client.threads.waiting import Signal
from farhand.cluster.specs.device import Device
from farhand.cluster.transport.channels import SERVICE, Patience
from farhand.cluster.transport.duplex import open_duplex
from farhand.cluster.transport.local_socket import LocalSocket
from farhand.cluster.transport.local_stream import LocalStream
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos import encoding, errors, wire
from farhand.protos.version import VERSION
from farhand.protos.worker_pb2 import Open, Report, Welcome
from farhand.worker.storage.spare import SPARE

if TYPE_CHECKING:
    from farhand.client.connection.state import ContextState

_log = logging.getLogger("farhand.client")
_METHOD = f"/{SERVICE}/Session"
_SECOND_LOOK = 0.25  # How long work for a task that is down waits on a fresh dial before it is refused.
_HANG_UP = 5.0  # Far more than a cancelled stream takes to end.


class _MalformedReportError(Exception):
    """The worker is at fault. Its cause says how."""


class _SenderStoppedError(Exception):
    """Carries whatever the sender raised, which must not pass for a fault of the connection."""


def _parsed(data: bytes) -> tuple[memoryview, Report]:
    try:
        return wire.split(data, Report)
    except DecodeError as error:
        raise _MalformedReportError from error


class Link:
    """Its thread writes every field, except as `close` and `_redial` do. `_lock` orders them."""

    def __init__(self, context: ContextState, task: str, address: str) -> None:
        self.context, self.task, self.address = context, task, address
        self.changes = Signal()
        self.down = False
        self.problem: errors.Error = errors.UnavailableError(f"{task} ({address}) has not answered", task=task)
        self._lock = threading.Lock()
        self._closing = self._redialling = False
        self._spared_dial = 0  # Its failure stands for the time that a ping would have taken to miss a partition.
        self._replaced = b""  # The key of the last session that ended.
        self._call: Any = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._dials_begun = self._dials_failed = 0
        self._patience = Patience(context.dialer.grace)
        SPARE.keep()
        self._begin_session()
        self.session = self._session  # The last one that was opened. Placement sees no other.
        self.thread = threading.Thread(target=self._run, name=f"farhand-link {task}", daemon=True)

    def revive(self) -> None:
        """Returns once the task takes work again, in whatever incarnation, or raises."""
        if self.session.up:
            return
        begun, deadline = self._dials_begun, time.monotonic() + _SECOND_LOOK
        self._bell.put(None)

        def settled() -> bool:
            return self.session.up or self._closing or bool(self.session.closed)

        self.changes.wait(lambda: settled() or self.down)
        if not self.changes.wait(lambda: settled() or self._dials_failed > begun, deadline) or not settled():
            raise self.unavailable()

    @property
    def is_refused(self) -> bool:
        """Whether the task's own port is closed, so that its process must have ended. A tunnel's says nothing."""
        return self.down and "Connection refused" in str(self.problem) and self.session.is_direct

    @property
    def work_left(self) -> float:
        return self._sender.work_left if self.session.up else 0

    def await_incarnation(self, incarnation: str, deadline: float) -> bool:
        self._bell.put(None)
        return self.changes.wait(
            lambda: self._closing or (self.session.up and self.session.identity.incarnation == incarnation), deadline
        )

    def cut(self) -> None:
        """Ends the present stream."""
        with self._lock:
            if self._call is not None:
                self._call.cancel()

    def unavailable(self) -> errors.Error:
        if isinstance(self.problem, errors.InternalError):
            return errors.InternalError(str(self.problem), task=self.problem.task)
        return errors.UnavailableError(
            f"{self.problem}. What was issued will still run if that same process comes back", task=self.task
        )

    def close(self, *, gone: str = "", closed: str = "", broken: bool = False) -> None:
        """Ends the session for the given reason, and begins to say farewell. `join` finishes."""
        with self._lock:
            was_up = self._session.up
            self._closing = self._sender.farewell = True
            for session in (self._session, self.session):
                session.broken |= broken and not session.gone
                session.gone, session.closed = session.gone or gone, closed
                session.set_up(False)
                session.fail_requests()
            self._session.wake()
            if not was_up and self._call is not None:
                self._call.cancel()
        self._bell.put(None)
        self.changes.notify()

    def join(self, deadline: float) -> None:
        """A worker that has not taken the farewell by the deadline frees the session when its lease ends."""
        self.thread.join(max(0, deadline - time.monotonic()))
        if (call := self._call) is not None:
            call.cancel()
        self.thread.join(1)

    def _begin_session(self) -> None:
        self._session = Session(self)
        self._sender, self.downloader = Sender(self._session), Downloader(self._session)

    def _run(self) -> None:
        try:
            with PARTITIONS.watching(self.address, self._redial):
                for attempt in itertools.count(1):
                    if self._closing:
                        break
                    self._dials_begun, self._redialling = attempt, False
                    self._note_break(self._try_dial(attempt))
        except Exception as error:  # Not even its handling of faults works, so it dials no more.
            self.problem, self.down = self._bug(error), True
            self.close(gone=str(self.problem), broken=True)
            with contextlib.suppress(Exception):  # The bug may be in there.
                self.context.retired(self.session)
        self._sender.discard()
        self.downloader.close()

    def _redial(self) -> None:
        """Drops the stream, which does not count as a break, and returns once nothing more can leave on it."""
        with self._lock:
            self._redialling = True
            self._spared_dial = self._dials_begun + 1 if self.address in PARTITIONS.silenced else 0
            if (call := self._call) is not None:
                call.cancel()
        self._bell.put(None)
        self.changes.wait(lambda: call is None or self._call is not call, time.monotonic() + _HANG_UP)

    def _try_dial(self, attempt: int) -> errors.Error | None:
        """Returns what ended the stream, unless a new session should be opened at once."""
        try:
            self._dial(attempt)
        except grpc.RpcError as error:
            return self.context.dialer.explain(error, self.task, self.address)
        except errors.Error as error:
            return error
        except MemoryError:  # What was not taken has not been acknowledged, so a new stream brings it again.
            if not SPARE.spend():
                self._retire("sent more than the client had memory for")
            problem = f"the client has no memory left for what {self.task} ({self.address}) sends"
            return errors.UnavailableError(problem, task=self.task)
        except _MalformedReportError as error:
            _log.exception("%s sent something that cannot be understood", self.task)
            self._retire(f"sent a malformed report ({error.__cause__})")
            return errors.InternalError(f"{self.task} ({self.address}) sent a malformed report", task=self.task)
        except Exception as error:
            bug = self._bug(error)
            self._retire(str(bug), broken=True)
            return bug
        return None

    def _bug(self, error: Exception) -> errors.Error:
        problem = errors.bug("a thread of the client", error)
        _log.error("%s", problem, exc_info=error)
        return problem

    def _dial(self, attempt: int) -> None:
        """Serves one stream. It returns if the session has ended and a new one should be opened at once."""
        session, sender, dialer = self._session, self._sender, self.context.dialer
        stream = Stream(
            Open(
                protocol=wire.PROTOCOL_VERSION,
                task=self.task,
                session=session.key,
                resume=bool(session.places),
                attempt=attempt,
                may_use_local_stream=True,
                replaces=self._replaced,
                lease=self.context.lease,
                failure_timeout=dialer.failure_timeout,
            )
        )
        with dialer.open(self.address, patient=self.down) as channel:
            try:
                with self._lock:
                    if self._closing:
                        return
                    if self._redialling:  # The channel may lead the old way.
                        raise errors.UnavailableError(f"{self.task} ({self.address}) has not answered", task=self.task)
                    self._call = open_duplex(channel, _METHOD, sender.commands(stream), dialer.access.metadata)
                reason = self._serve(stream, iter(self._call))
            finally:
                sender.fence(stream)
                call, self._call = self._call, None
                if call is not None:
                    call.close()
                if stream.local is not None:
                    stream.local.close()
                if stream.bug is not None:
                    raise _SenderStoppedError(f"{type(stream.bug).__name__}: {stream.bug}") from stream.bug
        if reason is None:
            raise errors.UnavailableError(f"{self.task} ({self.address}) ended the stream", task=self.task)
        self._retire(reason, broken=session.broken)

    def _serve(self, stream: Stream, reports: Iterator[bytes]) -> str | None:
        """Returns why the session is gone, if it is."""
        session = self._session
        if (first := next(reports, None)) is None:
            return None
        welcome = _parsed(first)[1].welcome
        if not welcome.accepted:
            return self._refused(welcome)
        if not session.places:
            session.opened(welcome.identity, lambda name: TaskPlace(Device(name), session))
        local_socket = LocalSocket(session.endpoint.local_socket, session.key)
        stream.local = local = LocalStream.offer(local_socket, stream.opening.attempt)
        with contextlib.nullcontext(reports) if local is None else local.receiving(self._call, reports) as messages:
            with self._lock:
                if self._closing:
                    return None
                self.session, self.down = session, False
                self.context.publish()  # Before it is up, so that whoever was waiting finds its devices.
                session.set_up(True)
            self._patience.reached()
            self.changes.notify()
            self.context.stir_pools()
            stream.decided.set()
            return self._read(messages)

    def _read(self, reports: Iterator[bytes]) -> str | None:
        unreceipted = 0
        for data in reports:
            body, report = _parsed(data)
            if report.violation:
                self._session.broken = True  # Farhand wrote both what the worker was sent and what read it.
                return str(errors.bug(f"this context's session on {self.task}", report.violation))
            self._absorb(body, report)
            if SPARE.spent:
                SPARE.keep()
            if (unreceipted := unreceipted + len(body)) > wire.BATCH_BYTES:
                unreceipted, self._sender.owes_receipt = 0, True
                self._session.wake()
        return None

    def _absorb(self, body: memoryview, report: Report) -> None:
        session = self._session
        session.failed_copies = max(session.failed_copies, report.failed_copies)
        if report.sheddings > session.sheddings:
            session.sheddings = report.sheddings
            self.context.stir_pools()
        if report.HasField("activity"):
            session.activity = report.activity
            self.context.journal.note_time(report.activity.site, wire.PULSE_SECONDS)
        if report.draining and not session.is_draining:
            session.is_draining = True
            self.context.stir_pools()
        session.awaited = session.pins.receiver(report.pins) if report.pins else report.held_up_by
        if report.done or report.received:
            session.failed_updates, session.has_backlog = report.failed_updates, report.has_backlog
            self._sender.acknowledge(report)
        if session.route.outbox.acknowledge(report):
            session.wake()
        try:
            answers = SPARE.cover(encoding.unpack, body) if report.number else ()
            if report.number and not self._sender.answers.accept(report.number):
                answers = ()
        except ValueError as error:
            raise _MalformedReportError from error
        for request, answer in answers:
            if request == wire.NOTICE:
                for pool in self.context.pools.values():
                    pool.notice(session, answer)
            elif answer is ...:
                self.downloader.add(request)
            elif (future := session.requests.get(request)) is not None:
                if type(answer) is np.ndarray:
                    self.context.counters.bytes_received += encoding.nbytes([answer])
                future.set(answer)
                session.requests.pop(request, None)  # Only now, so that a bug above cannot strand its waiter.
        # After the answers, which may name a fetch's pin.
        if report.pins and any(verdict := session.pins.verdict(report.pins)):
            self._sender.verdict = verdict
            session.wake()

    def _refused(self, welcome: Welcome) -> str:
        known, found = self._session.identity, welcome.identity
        if self._session.places:
            if found.incarnation == known.incarnation:
                return f"was out of reach until this context's lease of {self.context.lease:g} s there expired"
            return "has restarted" if found.task == self.task else f"has been replaced by {found.task}"
        if found.protocol != wire.PROTOCOL_VERSION:
            raise errors.FailedPreconditionError(
                f"{self.task} ({self.address}) speaks protocol {found.protocol} (farhand {found.version}), but this "
                f"client speaks protocol {wire.PROTOCOL_VERSION} (farhand {VERSION}). Install the same release on both",
                task=self.task,
            )
        if found.task != self.task:
            raise errors.FailedPreconditionError(
                f"the cluster gives {self.address} as {self.task}, but the worker there is {found.task}. "
                "Check that the client and the workers read the same cluster file",
                task=self.task,
            )
        raise errors.ResourceExhaustedError(f"{self.task} ({self.address}) refused: {welcome.refusal}", task=self.task)

    def _retire(self, reason: str, *, broken: bool = False) -> None:
        session, sender, downloader = self._session, self._sender, self.downloader
        with self._lock:
            if self._closing:
                return
            _log.info("%s (%s) %s", self.task, self.address, reason)
            session.broken, self._replaced = broken, session.key
            session.gone = reason
            session.set_up(False)
            self._begin_session()
        session.fail_requests()
        sender.discard()
        self.context.retired(session)
        downloader.close()

    def _note_break(self, problem: errors.Error | None) -> None:
        if self._closing or self._redialling or self._dials_begun == self._spared_dial or problem is None:
            return self.changes.notify()
        self.problem = problem
        exhausted = self._patience.exhausted(time.monotonic())
        if self._patience.failed_dials:
            self.session.set_up(False)
        if exhausted and not self.down:
            _log.info("%s", problem)
            self.down = True
            self.session.fail_requests()
            self.context.publish()
        self._dials_failed = self._dials_begun
        self.changes.notify()
        with contextlib.suppress(queue.Empty):
            self._bell.get(timeout=self._patience.pause)
            while True:
                self._bell.get_nowait()
