"""A context's lease on one incarnation of a task, as users' threads see it: a queue to add to, and answers to wait for.

Users' threads take no lock here. Each thing that they do is one `put`, so Ctrl-C cannot leave half of it. A copy's send
is always put before its receive, so every wait between tasks points back in time and none can form a cycle.
"""

from __future__ import annotations

import itertools
import os
import queue
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from farhand.client.connection.budget import Budget
from farhand.client.connection.pins import Pins
from farhand.client.events import source_lines
from farhand.client.threads.waiting import Future, Signal, timed_out
from farhand.client.threads.weak_set import WeakMembers
from farhand.client.values.place import Place
from farhand.client.values.signatures import Call
from farhand.client.values.value import Value, next_id
from farhand.cluster.specs.address import join_address, split_address
from farhand.cluster.transport.fault_proxy import alongside
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.route import Route
from farhand.ops.base import Meta
from farhand.protos import wire
from farhand.protos.errors import Error, FailedPreconditionError, Failure, InternalError, StaleHandleError
from farhand.protos.instructions import CODES, Instruction
from farhand.protos.worker_pb2 import Activity, Identity

if TYPE_CHECKING:
    from farhand.client.connection.link import Link

MAX_QUEUED = 1 << 15  # Ops and frees.
MAX_QUEUED_BYTES = 256 * wire.MIB
_BOOKKEEPING = wire.REQUESTS | {wire.FORGIVE, wire.RESUME}  # Instructions that `sync` need not wait for.
_next_serial = itertools.count(1).__next__


@dataclass(slots=True)
class Load:
    """Bytes on their way to a task. Users' threads raise `issued`, and the link's threads follow with `passed`.

    Small arrays pass when the worker has them. Large ones end in any order, so they pass as they leave the queue, and
    count as `moving` from then on.
    """

    issued: int = 0
    passed: int = 0
    moving: int = 0

    def is_full(self) -> bool:
        return self.issued - self.passed + self.moving > MAX_QUEUED_BYTES


class Payload(NamedTuple):
    """Data on its way in: a host array, code, or a peer's pin. `mark` is its load's `issued` with it counted."""

    source: Any
    mark: int
    is_for_pool: bool = False


class Request(Future):
    """The answer to a question that a session was asked."""

    __slots__ = ("number", "session")
    number: int
    session: Session

    def held_up_by(self) -> list[str]:
        return self.session.held_up_by()


class Session:
    """The link's threads write the state; anyone reads it.

    `queue` holds `(call, fields)` for an op, `(code, instruction, held)` for any other instruction, a handle for a
    free, and None to wake the sender. What an entry holds is dropped when the worker has run it.
    """

    def __init__(self, link: Link) -> None:
        self.link, self.context, self.task = link, link.context, link.task
        self.key, self.serial = os.urandom(16), _next_serial()
        self.identity = Identity()
        self.endpoint = Endpoint(link.task, link.address, self.key)
        self.route = Route(self.context.dialer, self.endpoint)
        self.places: list[Place] = []
        self.queue: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.bell: queue.SimpleQueue[None] = queue.SimpleQueue()  # Ends the sender's nap.
        self.free = self._put = self.queue.put  # Finalizers call `free` with a handle. It is C code.
        self.requests: dict[int, Request] = {}
        self.changes = Signal()
        self.up = self.is_direct = False
        self.room = 0  # MAX_QUEUED while up, so that the hot path makes one comparison.
        self.gone = ""  # Why its values are lost, as in "has restarted".
        self.broken = False  # Whether that is a bug in farhand, which `gone` then describes.
        self.closed = ""  # Set instead when the context itself has ended.
        self.failed_copies = self.sheddings = 0
        self.failed_updates = self.has_backlog = self.is_draining = False
        self.cancels = 0
        self.receivers: WeakMembers[Session] = WeakMembers()
        # Work is pending while a stamp, which users' threads set after a put, differs from the one last confirmed.
        self.issued = self.confirmed = self._written_off = 0
        self.updated = self.update_confirmed = self.update_reported = 0
        self.small, self.bulk = Load(), Load()  # Apart, so that a large transfer leaves room for small ones.
        self.transfers: dict[int, Any] = {}  # Large ones that have not ended, by the numbers of their batches.
        self.late: dict[int, Payload] = {}  # Small copies that later work has passed, by their pins.
        self.awaited = 0  # The serial of the session that the worker last said it was waiting for.
        self.activity = Activity()  # The latest.
        self.budget: Budget | None = None  # If the task has a memory limit.
        self.pins = Pins(self.context.dialer.failure_timeout)

    def opened(self, identity: Identity, place: Callable[[str], Place]) -> None:
        """`place` makes the one for a device's name."""
        self.budget = Budget(identity.memory_limit) if identity.HasField("memory_limit") else None
        self.identity, self.places = identity, [place(f"{self.task}/device:{name}") for name in identity.devices]
        # Through a relay or a tunnel, all traffic goes the way that the user laid for it.
        self.is_direct = split_address(self.link.address)[1] == identity.port
        self.endpoint = self.endpoint._replace(
            local_socket=identity.local_socket if self.is_direct else "",
            data_address=alongside(self.link.address, self._data_address),
            data_key=identity.data_key,
        )
        self.route = Route(self.context.dialer, self.endpoint, wake=self.wake)
        if (profile := self.context.profile) is not None:
            profile.include(self)

    def _data_address(self, address: str) -> str:
        host, port = split_address(address)
        is_direct = port == self.identity.port and self.identity.data_port
        return join_address(host, self.identity.data_port) if is_direct else ""

    def set_up(self, up: bool) -> None:
        self.up, self.room = up, MAX_QUEUED if up else 0
        self.changes.notify()

    @property
    def ended(self) -> bool:
        return bool(self.gone or self.closed)

    @property
    def has_work(self) -> bool:
        """What a pool has sent does not count, since the pool goes on without a task."""
        if self.issued != self.confirmed or self.late or self.has_backlog:
            return self.issued != self._written_off
        return bool(self.transfers) and not all(is_for_pool for _, _, is_for_pool in self.transfers.copy().values())

    @property
    def has_updates(self) -> bool:
        return self.updated != self.update_confirmed

    @property
    def copy_epoch(self) -> int:
        """Rises whenever a copy to this task may have failed, after which no earlier one is reused."""
        return self.failed_copies + self.cancels

    def held_up_by(self) -> list[str]:
        """As `Future.held_up_by`."""
        sessions = {session.serial: session for session in self.context.sessions if session is not self}
        tasks, session = [], self
        while (other := sessions.pop(session.awaited, None)) is not None and (other.has_work or other.requests):
            tasks.append((session := other).task)
        return tasks

    def new_value(self, place: Place, meta: Meta | None, op: str, site: int) -> Value:
        value = Value(place, meta, next_id(), op, site)
        value.__del__ = MethodType(self.free, value.id)
        return value

    def check(self, value: Value | None = None) -> None:
        """Raises unless the task can take work. `value` is what the caller wanted to use."""
        if not self.up and not self.ended:
            self.link.revive()
        if self.ended:
            raise self.error(value)

    def error(self, value: Value | None = None, *, told: bool = True) -> Error:
        """Why this session is over. `told` says that the error goes straight to the user."""
        if self.closed:
            return FailedPreconditionError(self.closed, task=self.task)
        where = f"{self.task} ({self.link.address})"
        if self.broken:
            message = f"{self.gone}. What this context held on {self.task} is lost."
        elif value is None:
            message = f"{where} {self.gone}, and the work queued there is lost."
        else:
            what = "variable" if value.op in ("variable", "read") else "tensor"
            message = (
                f"this {what} lived on {where}, which {self.gone}. It was made by {value.op} at "
                f"{source_lines.line(value.site)}. Make it again, or restore it from a checkpoint."
            )
        if self.has_updates:
            message += " Some variable updates there were not confirmed, so their outcome is unknown."
            if told:
                self.update_reported = self.updated
        return InternalError(message) if self.broken else StaleHandleError(message, task=self.task)

    def wait_for_room(self, deadline: float | None = None, *, load: Load | None = None) -> None:
        if self.queue.qsize() >= self.room or (load is not None and load.is_full()):
            self._await_room(deadline, load)

    def _await_room(self, deadline: float | None, load: Load | None) -> None:
        def roomy() -> bool:
            return not (load is not None and self.has_work and load.is_full()) and self.queue.qsize() < MAX_QUEUED

        while not (self.up and roomy()):
            self.check()
            self.flush()
            if not self.changes.wait(lambda: not self.up or roomy(), deadline):
                raise timed_out([self.task], self.held_up_by())

    def submit_op(self, call: Call, fields: Sequence[Any]) -> None:
        """Queues an op. `fields` are those of `RunOp.flat`."""
        self._put((call, fields))
        self.issued = stamp = next_id()
        if call.updates:
            self.updated = stamp

    def weigh(self, nbytes: int) -> None:
        """Counts what the last op holds as a small upload. No value has the handle 0, so its free only has the mark."""
        self.small.issued = mark = self.small.issued + nbytes
        self._put((wire.FREE, 0, Payload(None, mark)))

    def submit(self, instruction: Instruction, held: Payload | None = None, *, updates: bool = False) -> None:
        """Queues any other instruction."""
        code = CODES[type(instruction)]
        self._put((code, instruction, held))
        if code not in _BOOKKEEPING:
            self.issued = stamp = next_id()
            if updates:
                self.updated = stamp
        if self.gone or self.closed:
            self.purge()  # It may have ended just before the put, and what the entry holds must go.

    def submit_for_pool(self, instruction: Instruction, held: Payload | None = None) -> None:
        if not self.ended:
            self._put((CODES[type(instruction)], instruction, held))

    def write_off(self) -> None:
        """Nobody cares whether the work so far gets done."""
        self._written_off = self.issued

    def request(self, kind: Callable[..., Instruction], *arguments: Any, future: Request | None = None) -> Request:
        """Queues a question. The caller has checked the session, and flushes it."""
        future = future or Request(self.task)
        future.session = self
        future.number = number = next_id()
        self.requests[number] = future
        self.submit(kind(number, *arguments))
        if self.gone or self.closed or self.link.down:
            self.fail_requests()
        return future

    def fail_requests(self) -> None:
        """Ends every wait. The work itself stays queued."""
        for number in list(self.requests):
            if (future := self.requests.get(number)) is not None:
                future.set(LOST)
                self.requests.pop(number, None)

    def loss(self, value: Value | None = None, *, told: bool = True) -> Error:
        """The error for a request whose answer is LOST."""
        return self.error(value, told=told) if self.ended else self.link.unavailable()

    def flush(self) -> None:
        self.bell.put(None)

    def wake(self) -> None:
        """Makes the sender look at what travels ahead of the queue."""
        self._put(None)
        self.bell.put(None)

    def purge(self) -> None:
        try:
            while True:
                self.queue.get_nowait()
        except queue.Empty:
            self.wake()  # The sender may be waiting for a wake that was just thrown away.


LOST = Failure("UnavailableError", "the task was lost")
