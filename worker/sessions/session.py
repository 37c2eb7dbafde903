"""One context's presence on a worker, as the event loop sees it. It outlives the streams that carry it."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Callable
from typing import Any

from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.route import Route
from farhand.protos import encoding, wire
from farhand.protos.sequence import Incoming, Outgoing
from farhand.protos.worker_pb2 import Activity, Command, Report
from farhand.worker.fusion.backlog import BUSY
from farhand.worker.sessions.inline import InlineRunner
from farhand.worker.sessions.pulse import Pulse
from farhand.worker.sessions.runner import Runner
from farhand.worker.sessions.trimming import TrimTimer
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.task import Task
from farhand.worker.transfers.mail import FIRST_PIN

_BUSY_LOOK = 0.01


class Writer:
    """The writing side of one stream. Its handler sits in `run`; its reader may `flush`, to save a turn of the loop."""

    def __init__(self, context: Any, next_report: Callable[[], tuple[bytes, bool]]) -> None:
        self._context, self._next_report = context, next_report
        self._news = asyncio.Event()
        self._writing, self._behind, self._last = True, False, False
        self._handler = asyncio.current_task()
        self.attached = True

    async def run(self) -> None:
        """Returns after the session's last report."""
        self._writing = False
        while True:
            self._news.clear()
            last = self._last
            await self.flush()
            if last and not self._writing:
                return
            await self._news.wait()

    async def flush(self) -> None:
        self._behind = True
        if self._writing:
            return
        self._writing = True
        while self._behind and self.attached:
            data, current = self._next_report()
            self._behind = not current
            await self._context.write(data)
        self._writing = False
        if self._last:
            self._news.set()

    def wake(self, *, last: bool) -> None:
        self._last |= last
        self._news.set()

    def detach(self) -> None:
        if self.attached and self._handler is not None:
            self._handler.cancel()
        self.attached = False


class Session:
    """The event loop owns every field. The runner calls only `report` and `offered`, and others `stirred`."""

    def __init__(self, key: bytes, task: Task, dialer: Dialer, queries: dict[str, Callable[..., Any]]) -> None:
        self.key, self.silence, self.failure_timeout = key, dialer.silence, dialer.failure_timeout
        self.writer: Writer | None = None
        self.runner = Runner(task, dialer, self, queries)
        self.store, self.counters = self.runner.store, self.runner.counters
        self._inline = InlineRunner(self.runner)
        self._trims = TrimTimer(self.runner.trim)
        self._pulse = Pulse(self._beat)
        self._activity: Activity | None = None  # For the next report.
        self._was_busy = self._is_draining = False
        self._replying = False  # Whether the reader is about to write the report itself.
        self._loop = asyncio.get_running_loop()
        self._commands = Incoming()
        self._answers: Outgoing[bytes] = Outgoing()
        self._progress = Report()
        self._routes: dict[int, Route] = {}
        self._pulls: dict[int, asyncio.Event] = {}
        self._next_letter = asyncio.Event()  # It is cleared as soon as it is set.
        self._local_stream: tuple[int, socket.socket] | None = None
        self._faults = task.faults
        self._serial = 0
        self._closed = False
        self.runner.thread.start()

    @property
    def backlog(self) -> int:
        """The batches that have come and are not finished. Any thread may ask."""
        return max(0, self._commands.seen - self.runner.done)

    def receive(self, body: memoryview, command: Command) -> bool:
        """Returns whether there is a report to write at once."""
        self._answers.acknowledge(command.reports_seen)
        if command.HasField("peers"):
            self._set_peers(command)
        self.runner.cancel(command.cancels)
        if not command.number and (command.released or command.stalled):
            self.runner.room.hear(command.released, command.stalled)
        if self._inline.awaited and not command.number:
            self._inline.advance()  # A cancel or a new list of peers may have made its wait pointless.
        number, arrivals = command.number, self.runner.arrivals
        arrivals.uploads.absorb(body, command)
        if command.chunk:
            self._faults.stop_transfer()
        if not number or not self._commands.accept(number):
            return False
        ahead = number - self._progress.done
        if ahead > 2 * wire.WINDOW_BATCHES:
            raise ValueError(f"more than {wire.WINDOW_BATCHES} batches were sent ahead")
        if command.transfer:
            arrivals.announce(number, *encoding.unpack(command.transfer))
        self._pulse.note_work()
        before = self._progress
        self._replying = True
        self._inline.submit(body, idle=ahead == 1)
        self._replying = False
        return self._progress is not before

    def deliver(self, sender: int, pin: int, body: memoryview, transport: str) -> None:
        if self._faults.armed and body:
            self._faults.stop_transfer()
        if pin >= FIRST_PIN:
            return self.runner.mail.deliver(sender, pin, body, transport)
        self.runner.inbox.deliver(sender, pin, body, transport)
        if pin == self._inline.awaited:
            self._inline.advance()

    def keep_local_stream(self, attempt: int, stream: socket.socket | None) -> None:
        """Holds a socket for the stream of that attempt, in place of any that no stream came for."""
        if self._local_stream is not None:
            self._local_stream[1].close()
        self._local_stream = None if stream is None else (attempt, stream)

    def take_local_stream(self, attempt: int) -> socket.socket:
        if self._local_stream is None or self._local_stream[0] != attempt:
            raise ValueError("no socket was left for this stream")
        (_, stream), self._local_stream = self._local_stream, None
        return stream

    def attach(self, context: Any) -> Writer:
        """Makes this stream the one that carries reports, from the oldest that the client has not acknowledged."""
        if self.writer is not None:
            self.writer.detach()
        self._answers.rewind()
        self.writer = Writer(context, self._next_report)
        return self.writer

    def announce_drain(self) -> None:
        self._is_draining = True
        if self.writer is not None:
            self.writer.wake(last=False)

    def _next_report(self) -> tuple[bytes, bool]:
        """A frame, and whether it brings the client up to date."""
        progress, taken = self._progress, self._answers.take()
        # These change while a batch runs, so they are read as the report leaves.
        arrivals = self.runner.arrivals
        if arrivals.due or progress.moving or progress.late:
            progress.moving[:], progress.late[:] = arrivals.moving()
        arrivals.uploads.acknowledge(progress)
        progress.failed_copies, progress.sheddings = self.runner.pulls.failed_copies, self.runner.sheddings
        if self._is_draining:
            progress.draining = True
        if taken is None and self._activity is not None:
            report, self._activity = Report(activity=self._activity), None
            report.MergeFrom(progress)
            return report.SerializeToString(), True
        if taken is None:
            return progress.SerializeToString(), True
        report = Report(number=taken[0], failed_copies=progress.failed_copies, sheddings=progress.sheddings)
        if self._answers.all_taken:
            report.MergeFrom(progress)
        return SPARE.cover(wire.frame, taken[1], report), self._answers.all_taken and self._activity is None

    async def offer(self, pin: int) -> list[encoding.Item] | None:
        """What was sent under `pin`, once it has been. None if the session ends first."""
        while pin >= FIRST_PIN and self.on_offer(pin) is None and not self._closed:
            await self._next_letter.wait()
        if self.on_offer(pin) is None and not self._closed:
            await self._pulls.setdefault(pin, asyncio.Event()).wait()
        return self.on_offer(pin)

    def on_offer(self, pin: int) -> list[encoding.Item] | None:
        return self.store.pinned(pin) if pin < FIRST_PIN else self.runner.mail.answer(pin)

    def close(self) -> None:
        self._closed = True
        self._trims.close()
        self._pulse.close()
        self.keep_local_stream(0, None)
        self.runner.stop()
        self._inline.give_up()
        for waiting in (*self._pulls.values(), self._next_letter):
            waiting.set()
        for route in self._routes.values():
            route.close()

    def report(self, answers: bytes, progress: Report) -> None:
        self._on_loop(self._publish, answers, progress)

    def offered(self, pin: int, receiver: int, body: bytes, nbytes: int) -> None:
        self._on_loop(self._hand_over, pin, receiver, body, nbytes)

    def stirred(self) -> None:
        with contextlib.suppress(RuntimeError):  # The server has stopped.
            self._loop.call_soon_threadsafe(self._guarded, self._look_at_arrivals)

    def _beat(self) -> bool:
        done, (left, site) = self.runner.done, self.runner.executor.activity()
        is_busy = bool(self.backlog or left)
        if (is_busy or self._was_busy) and self.writer is not None:
            self._activity = Activity(batch=done + bool(self.backlog and left), left=left, site=site * is_busy)
            self.writer.wake(last=False)
        self._was_busy = is_busy
        return is_busy

    def _look_at_arrivals(self) -> None:
        """A runner lands what has come at the end of each batch. With no batch to run, the loop does it."""
        if self._closed or self._progress.violation:
            return
        if self.runner.arrivals.news and self._progress.done == self._commands.seen:
            if BUSY in self.runner.store.absent:  # Its thread may be running what it had put off.
                self._loop.call_later(_BUSY_LOOK, self._guarded, self._look_at_arrivals)
            else:
                self.runner.run_inline((), False)
        elif self.writer is not None:
            self.writer.wake(last=False)

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        if self.runner.inline:
            return function(*arguments)
        with contextlib.suppress(RuntimeError):  # The server stopped while an op was running.
            self._loop.call_soon_threadsafe(self._guarded, function, *arguments)

    def _guarded(self, function: Callable[..., None], *arguments: Any) -> None:
        """The loop would only log an exception, and leave the client waiting."""
        try:
            function(*arguments)
        except Exception as error:
            if not self._progress.violation:
                self.runner.breach(error)

    def _publish(self, answers: bytes, progress: Report) -> None:
        if answers:
            self._answers.add(answers)
        # What the thread reports as it goes idle may come after the loop has run a later batch.
        if not self._progress.violation and (progress.violation or progress.done >= self._progress.done):
            self._progress = progress
        if not self._closed:
            self._trims.note_work()
        if self.writer is not None and not self._replying:
            self.writer.wake(last=bool(progress.violation))
        if self.runner.arrivals.news:
            self.stirred()

    def _hand_over(self, pin: int, receiver: int, body: bytes, nbytes: int) -> None:
        if pin >= FIRST_PIN and not self._closed:
            self._next_letter.set()
            self._next_letter.clear()
        elif (waiting := self._pulls.pop(pin, None)) is not None:
            waiting.set()
        peer = self.runner.pulls.peers.get(receiver)
        if peer is None or peer.gone or self._closed:
            return
        if self._faults.armed and body:
            self._faults.stop_transfer()
        if receiver not in self._routes:
            self._routes[receiver] = self.runner.pulls.route_to(peer)
        try:
            self.counters.sent_by[self._routes[receiver].push(self._serial, pin, body)] += nbytes
        except MemoryError:
            SPARE.spend()  # The receiver pulls it.

    def _set_peers(self, command: Command) -> None:
        peers = {peer.serial: peer for peer in command.peers.peers}
        self._serial = next((peer.serial for peer in peers.values() if peer.session == self.key), 0)
        self.runner.mail.serial = self._serial
        self.runner.pulls.set_peers(peers)
        self.runner.mail.end(command.peers.ended_teams)
        self.runner.reconsider()
        for serial in [serial for serial in self._routes if serial not in peers or peers[serial].gone]:
            self._routes.pop(serial).close()
