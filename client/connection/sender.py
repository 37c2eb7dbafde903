"""Turns a session's queue into numbered commands, and keeps them until the worker has run them.

The route's outbox takes turns with the batches, so no batch waits for more of an upload than has already left.
"""

from __future__ import annotations

import functools
import itertools
import queue
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from farhand.client.connection.budget import Ledger
from farhand.client.connection.session import Payload, Session
from farhand.client.values.signatures import OPERAND_BYTES, Call
from farhand.cluster.transport.local_stream import LocalStream
from farhand.protos import encoding, wire
from farhand.protos.instructions import (
    CODES,
    Instruction,
    Keep,
    LeavePool,
    Pull,
    Receive,
    Replay,
    Restore,
    RunOnPool,
    RunProgram,
    Send,
    TransferPoint,
    Upload,
)
from farhand.protos.sequence import Incoming, Outgoing
from farhand.protos.worker_pb2 import Command, Open, PeerList, Report
from farhand.worker.storage.spare import SPARE

_NAP = 0.001
_pack_batch = functools.partial(encoding.pack, exact=False)


@dataclass(slots=True)
class _Batch:
    body: bytes = b""
    transfer: bytes = b""
    mark: int = 0
    entries: int = 0
    stamps: tuple[int, int] | None = None  # Set if nothing that was issued before these remains unsent.
    ledger: Ledger | None = None  # The budget's at that point.


@dataclass
class Stream:
    """One attempt to carry a session."""

    opening: Open
    decided: threading.Event = field(default_factory=threading.Event)
    local: LocalStream | None = None  # Settled by then.
    over: bool = False
    bug: Exception | None = None  # What stopped its sender.
    peers: PeerList | None = None
    cancels: int = 0


class Sender:
    """Each stream runs `commands` on a thread of its own, which owns the fields while it holds `_queue_lock`.

    The link's thread acknowledges; `_lock` guards `_outgoing` and the session's transfers.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._queue_lock, self._lock = threading.Lock(), threading.Lock()
        self._outgoing: Outgoing[_Batch] = Outgoing()
        self._backlog: deque[Any] = deque()
        self._slots: dict[Call, int] = {}
        self._receives: deque[Payload] = deque()  # The pins of those that the worker has not reached.
        self._received = 0
        self._hurry = False
        self.verdict: tuple[list[int], list[int]] | None = None  # If one is lost, the worker asks again.
        self.answers = Incoming()
        self.owes_receipt = False
        self.farewell = False

    @property
    def work_left(self) -> float:
        """For any thread: about how many instructions the worker has yet to end."""
        activity, done, kept = self._session.activity, self._outgoing.acknowledged, self._outgoing.kept.copy()
        sent = sum([batch.entries for number, batch in enumerate(kept, done + 1) if number > activity.batch])
        unsent = len(self._backlog) + self._session.queue.qsize()
        return (activity.left if activity.batch >= done else 0) + sent + unsent

    def commands(self, stream: Stream) -> Iterator[bytes]:
        yield Command(open=stream.opening).SerializeToString()
        stream.decided.wait()
        yield Command(use_local_stream=stream.local is not None).SerializeToString()
        try:
            while (command := self._next(stream)) is not None:
                if stream.local is None:
                    yield command
                elif not SPARE.cover(stream.local.send, command):
                    break
                del command
        except Exception as error:
            stream.bug = error
            self._session.link.cut()

    def fence(self, stream: Stream) -> None:
        """Returns once the stream's thread can take nothing more from the queue."""
        stream.over = True
        stream.decided.set()
        if not self._queue_lock.acquire(blocking=False):
            self._session.wake()
            self._queue_lock.acquire()
        with self._lock:
            self._outgoing.rewind()
        self._session.route.outbox.rewind()
        self._queue_lock.release()

    def acknowledge(self, report: Report) -> None:
        session, done = self._session, report.done
        if self._receives or session.late:
            self._release_pins(report)
        with self._lock:
            was_full = len(self._outgoing.kept) >= wire.WINDOW_BATCHES
            batches = self._outgoing.acknowledge(done)
            for number in session.transfers.keys() - report.moving if session.transfers else ():
                if number <= done:
                    session.bulk.moving -= session.transfers.pop(number)[0]
        for batch in batches:
            session.small.passed = max(session.small.passed, batch.mark)
            if batch.stamps is not None:
                session.confirmed, session.update_confirmed = batch.stamps
        if session.budget is not None and batches and (ledger := batches[-1].ledger) is not None:
            session.budget.observe(report.used, ledger)
        if batches and was_full:
            session.flush()
        session.changes.notify()

    def _release_pins(self, report: Report) -> None:
        kept, late = self._session.late, set(report.late)
        while self._received < report.received:
            payload = self._receives.popleft()
            self._received += 1
            if payload.source.id in late:
                kept[payload.source.id] = payload
        for pin in kept.keys() - late if kept else ():
            del kept[pin]

    def discard(self) -> None:
        """Drops what was never run. No stream is attached."""
        self._outgoing = Outgoing()
        session = self._session
        for held in (self._backlog, self._receives, self._slots, session.route.outbox, session.transfers, session.late):
            held.clear()
        session.purge()

    def _next(self, stream: Stream) -> bytes | None:
        session = self._session
        with self._queue_lock:
            while not stream.over:
                if self.farewell:
                    stream.over = True
                    return Command(close=True).SerializeToString()
                if (command := self._ready_command(stream)) is not None:
                    return command
                may_batch = len(self._outgoing.kept) < wire.WINDOW_BATCHES
                if session.route.outbox.fill():
                    if may_batch and (self._backlog or not session.queue.empty()):
                        self._hurry = True
                        self._add_batch()
                elif may_batch:
                    self._add_batch()
                else:
                    session.bell.get()
                    self._hurry = True
        return None

    def _ready_command(self, stream: Stream) -> bytes | None:
        session = self._session
        if (verdict := self.verdict) is not None:
            self.verdict = None
            return Command(released=verdict[0], stalled=verdict[1]).SerializeToString()
        with self._lock:
            batch = self._outgoing.take()
        # Batches go first, so that on a new stream too an upload's bytes follow its announcement.
        cargo = None if batch else session.route.outbox.take()
        # Read after the batch was made, so the list has every peer that the batch names.
        peers, cancels = session.context.peers, session.cancels
        if not (batch or cargo) and peers is stream.peers and cancels == stream.cancels and not self.owes_receipt:
            return None
        self.owes_receipt = False
        command = Command(cancels=cancels, reports_seen=self.answers.seen)
        if peers is not stream.peers:
            command.peers.CopyFrom(peers)
            session.context.divert(session, command.peers)
        stream.peers, stream.cancels = peers, cancels
        if batch:
            command.number, command.transfer = batch[0], batch[1].transfer
            return SPARE.cover(wire.frame, batch[1].body, command)
        if cargo:
            command.MergeFrom(cargo[1])
            return SPARE.cover(wire.frame, cargo[0], command)
        return command.SerializeToString()

    def _add_batch(self) -> None:
        if (batch := self._gather()) is not None:
            with self._lock:
                self._outgoing.add(batch)

    def _gather(self) -> _Batch | None:
        session, backlog = self._session, self._backlog
        # Napping before the long sleep spares a wake-up in a run of round trips, whose next flush comes within it.
        if not self._hurry:
            self._nap()
        if not backlog and session.queue.empty():
            backlog.append(session.queue.get())
            self._nap()
        while not session.bell.empty():
            session.bell.get()
        stamps = session.issued, session.updated
        ledger = None if session.budget is None else session.budget.ledger()
        waiting = session.queue.qsize()
        count = max(0, min(waiting, wire.BATCH_ENTRIES - len(backlog)))
        try:  # noqa: SIM105 - as in `_nap`
            backlog.extend(itertools.starmap(session.queue.get_nowait, itertools.repeat((), count)))
        except queue.Empty:  # An ended session's queue is purged from other threads.
            pass
        session.changes.notify()
        batch = self._encode()
        self._hurry = count < waiting or bool(backlog)
        if batch is not None and count == waiting and not backlog:
            batch.stamps, batch.ledger = stamps, ledger
        return batch

    def _nap(self) -> None:
        """Lets a batch fill, unless somebody is waiting for it."""
        if self._session.queue.qsize() < wire.BATCH_ENTRIES:
            try:  # noqa: SIM105 - every round trip passes here, and `suppress` costs a microsecond
                self._session.bell.get(True, _NAP)
            except queue.Empty:
                pass

    def _encode(self) -> _Batch | None:
        # The hot path: one pass, with no call per op but the appends.
        backlog, slots = self._backlog, self._slots
        batch, size = _Batch(), 0
        body: list[Any] = []
        while backlog:
            entry = backlog.popleft()
            if type(entry) is not tuple:
                if entry is not None:
                    body += (-1, entry)
            elif len(entry) == 2:
                slot = slots.get(entry[0])
                if slot is None:
                    slot = self._define(entry[0], body)
                    size += entry[0].size
                    if size > wire.BATCH_BYTES:
                        body += (slot, entry[1])
                        break
                body += (slot, entry[1])
            else:
                code, item, held = entry
                if code in (wire.UPLOAD, wire.PULL):
                    last = self._begin_transfer(batch, item, held)
                    body += (CODES[type(last)], last)
                    break
                body += (code, item)
                size += OPERAND_BYTES * _listed(item)
                if held is not None:
                    batch.mark = max(batch.mark, held.mark)
                    if code == wire.RECEIVE:
                        self._receives.append(held)
                    elif code != wire.FREE:
                        size += held.source.nbytes if code == wire.COMPILE else encoding.nbytes([held.source])
                if size > wire.BATCH_BYTES:
                    break
        if not body:
            return None
        batch.body, batch.entries = SPARE.cover(_pack_batch, body), len(body) // 2
        return batch

    def _begin_transfer(self, batch: _Batch, transfer: Upload | Pull, payload: Payload) -> Instruction:
        """Returns the instruction that ends the batch."""
        session = self._session
        nbytes, pin = (
            (transfer.nbytes, payload.source) if type(transfer) is Pull else (encoding.nbytes([payload.source]), None)
        )
        entry = nbytes, pin, payload.is_for_pool
        with self._lock:
            session.transfers[self._outgoing.acknowledged + len(self._outgoing.kept) + 1] = entry
            session.bulk.moving += nbytes
            session.bulk.passed = max(session.bulk.passed, payload.mark)
        if type(transfer) is Upload:
            claim = session.route.upload(transfer.site, transfer.output, payload.source)
            if type(claim) is not Upload:
                return claim  # The bytes are there already.
        batch.transfer = encoding.pack((CODES[type(transfer)], transfer))
        return TransferPoint()

    def _define(self, call: Call, body: list[Any]) -> int:
        slot = wire.CALL_SLOTS - 1  # Wide calls take turns in this one, so that neither end keeps them.
        if not call.wide:
            if len(self._slots) >= slot:
                self._slots.clear()
            slot = self._slots[call] = len(self._slots)
        body += (wire.DEFINE, call.definition._replace(slot=slot))
        return slot


def _listed(instruction: Instruction) -> int:
    """How many handles and scalars it lists."""
    if type(instruction) is Replay or type(instruction) is Restore:
        return 2 * len(instruction.items or ())
    if type(instruction) is Send or type(instruction) is Keep or type(instruction) is LeavePool:
        return len(instruction.handles)
    if type(instruction) is Receive:
        return len(instruction.outputs)
    if type(instruction) is RunProgram:
        return len(instruction.arrays) + len(instruction.numbers) + len(instruction.outputs)
    if type(instruction) is RunOnPool:
        return len(instruction.operands) + len(instruction.outputs) + len(instruction.call) // OPERAND_BYTES
    return 0
