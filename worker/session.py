"""One context's presence on a worker, as the event loop sees it. It outlives the streams that carry it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from farhand.cluster.channels import Dialer
from farhand.protos import encoding, wire
from farhand.protos.sequence import Incoming, Outgoing
from farhand.protos.worker_pb2 import Command, Parcel, Report
from farhand.worker.pusher import Pusher
from farhand.worker.runner import Runner
from farhand.worker.task import Task


class Session:
    """The event loop owns every field. The runner's thread calls only `report` and `offered`."""

    def __init__(self, key: bytes, task: Task, dialer: Dialer, queries: dict[str, Callable[..., Any]]) -> None:
        self.key = key
        self.stream: asyncio.Task[Any] | None = None  # The handler of the stream that is attached.
        self.runner = Runner(task, dialer, self, queries)
        self._dialer = dialer
        self._loop = asyncio.get_running_loop()
        self._commands = Incoming()
        self._answers: Outgoing[bytes] = Outgoing()
        self._progress = Report()
        self._news = asyncio.Event()
        self._pushers: dict[int, Pusher] = {}
        self._pulls: dict[int, asyncio.Event] = {}
        self._serial = 0
        self._closed = False
        self.runner.thread.start()

    def receive(self, body: memoryview, command: Command) -> None:
        self._answers.acknowledge(command.reports_seen)
        if command.HasField("view"):
            self._set_view(command)
        self.runner.cancel(command.cancels)
        if command.number and self._commands.accept(command.number):
            if command.number - self.runner.done > 2 * wire.WINDOW_BATCHES:
                raise ValueError(f"more than {wire.WINDOW_BATCHES} batches were sent ahead")
            self.runner.submit(command.raw, body)

    async def write_reports(self, context: Any) -> None:
        """Serves a new stream, until a report ends the session."""
        self._answers.rewind()
        while True:
            self._news.clear()
            report, body, taken = self._progress, b"", self._answers.take()
            while taken is not None:
                number, body = taken
                if (taken := self._answers.take()) is not None:
                    await context.write(wire.frame(body, Report(number=number, failed_copies=report.failed_copies)))
                    report = self._progress
            outgoing = Report(number=number if body else 0)
            outgoing.MergeFrom(report)
            await context.write(wire.frame(body, outgoing))
            if report.violation:
                return
            await self._news.wait()

    async def offer(self, pin: int) -> list[encoding.Item] | None:
        """What was sent under `pin`, once it has been. None if the session ends first."""
        offers = self.runner.executor.offers
        if pin not in offers and not self._closed:
            await self._pulls.setdefault(pin, asyncio.Event()).wait()
        return offers.get(pin)

    def close(self) -> None:
        self._closed = True
        self.runner.stop()
        for waiting in self._pulls.values():
            waiting.set()
        for pusher in self._pushers.values():
            pusher.task.cancel()

    def report(self, answers: bytes, progress: Report) -> None:
        self._on_loop(self._publish, answers, progress)

    def offered(self, pin: int, receiver: int, body: bytes) -> None:
        self._on_loop(self._hand_over, pin, receiver, body)

    def _on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        with contextlib.suppress(RuntimeError):  # The server stopped while an op was running.
            self._loop.call_soon_threadsafe(function, *arguments)

    def _publish(self, answers: bytes, progress: Report) -> None:
        if answers:
            self._answers.add(answers)
        self._progress = progress
        self._news.set()

    def _hand_over(self, pin: int, receiver: int, body: bytes) -> None:
        if (waiting := self._pulls.pop(pin, None)) is not None:
            waiting.set()
        peer = self.runner.inbox.peers.get(receiver)
        if peer is None or peer.gone or self._closed:
            return
        if receiver not in self._pushers:
            self._pushers[receiver] = Pusher(self._dialer, peer.address)
        self._pushers[receiver].push(wire.frame(body, Parcel(session=peer.session, pin=pin, source=self._serial)))

    def _set_view(self, command: Command) -> None:
        peers = {peer.serial: peer for peer in command.view.peers}
        self._serial = next((peer.serial for peer in peers.values() if peer.session == self.key), 0)
        self.runner.inbox.set_view(peers)
        for serial in [serial for serial in self._pushers if serial not in peers or peers[serial].gone]:
            self._pushers.pop(serial).task.cancel()
