"""A device of one incarnation of a task, as a place: its ops, and copies up to it, down from it and from its peers."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.client.connection.budget import Budget
from farhand.client.connection.session import LOST, MAX_QUEUED_BYTES, Payload, Request, Session
from farhand.client.events import timeline
from farhand.client.threads.waiting import Future, wait_on
from farhand.client.values import client_place
from farhand.client.values.place import Place
from farhand.client.values.signatures import Call, Signature
from farhand.client.values.value import Remembered, Role, Value
from farhand.cluster.specs.device import Device
from farhand.ops.devices import CPU, on_host
from farhand.ops.manipulation import reshape
from farhand.ops.strides import packed
from farhand.protos import encoding, forms, wire
from farhand.protos.errors import Error, Failure
from farhand.protos.instructions import Fetch, Pull, Put, Question, Receive, Send, Upload
from farhand.worker.storage.promises import PREPARING

_LIGHT_BYTES = 1 * wire.KIB  # A full queue of calls up to this size is small beside its bound in bytes.
_tick = itertools.count().__next__


class TaskPlace(Place):
    __slots__ = ("session",)
    remote = True

    def __init__(self, device: Device, session: Session) -> None:
        super().__init__(device, session.context, session)
        self.session = session
        if self.kind == CPU:
            self.direct = session if session.budget is None else _Metered(session, session.budget)

    def submit(
        self, signature: Signature, operands: Sequence[Any], site: int, context: Any = None, last_use: int = 0
    ) -> list[Value]:
        session, call = self.session, signature.call
        # The updates of a step are queued all or none, so they never wait here.
        if (heavy := call.size > _LIGHT_BYTES) and not call.updates:
            session.wait_for_room(load=session.small)
        if (budget := session.budget) is not None:
            budget.make_room(_needs(signature, operands, last_use))
        values = []
        for known, dtype in signature.results:
            values.append(session.new_value(self, known, call.op.name, site))
            if known is None:
                values[-1].dtype = dtype
        outputs = values[0].id if signature.single else [value.id for value in values]
        given = [x.id if type(x) is Value else encoding.sealed(x) if type(x) is np.float64 else x for x in operands]
        session.submit_op(call if self.kind == CPU else call.on(self.kind), (site, outputs, last_use, *given))
        if heavy:
            session.weigh(call.size)
        if budget is not None and not call.op.view:
            budget.count(values)
        return values

    def bring(self, values: Sequence[Value], site: int) -> list[Value]:
        source = values[0].place
        if (budget := self.session.budget) is not None:
            budget.make_room(_nbytes(values))
        if isinstance(source, TaskPlace):
            copies = self._transfer(values, source, site)
        else:
            copies = [self._upload(value, site) for value in values]
        if budget is not None:
            budget.count(copies)
        return copies

    def read(self, question: Question, value: Value) -> Future:
        if not self.session.up:
            self.session.check(value)
        return self.session.request(question, value.id)

    def download(self, value: Value, site: int) -> Future:
        session = self.session
        session.wait_for_room()
        download = _Download(session, site, value.meta.stored if value.meta else 0)
        if download.nbytes > wire.INLINE_BYTES:  # The worker pins it until it has been pulled.
            ahead = [future for future in session.requests.copy().values() if type(future) is _Download]
            wait_on(ahead, lambda: sum(future.nbytes for future in ahead if not future.done) <= MAX_QUEUED_BYTES, None)
        session.request(Fetch, value.id, future=download)
        session.context.downloads.add(download)
        self.flush()
        return download

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        return self.session.route.stage(array)

    def fits(self, nbytes: int) -> bool:
        return self.session.budget is None or self.session.budget.fits(nbytes)

    def note_use(self, entry: Remembered) -> None:
        if (budget := self.session.budget) is not None:
            for place in self.session.places:
                place.direct = None  # The hot path makes no room, and does not say when its values die.
            budget.note_use(entry)

    def doubt(self) -> int:
        return 0 if self.session.budget is None or self.fits(0) else self.session.issued

    def has_settled(self, doubt: int) -> bool:
        session = self.session
        return session.confirmed >= doubt and not (session.transfers or session.late)

    def flush(self) -> None:
        self.session.context.flush()
        self.session.flush()

    def abandon(self, future: Future) -> None:
        if isinstance(future, Request):
            self.session.link.downloader.abandon(future.number)

    def check(self, value: Value | None = None) -> None:
        if not self.session.up:
            self.session.check(value)

    def revive(self) -> None:
        self.session.link.revive()

    def wait_for_room(self, deadline: float | None = None) -> None:
        self.session.wait_for_room(deadline)

    def loss(self, failure: Failure, value: Value, *, told: bool) -> Error | None:
        return self.session.loss(value, told=told) if failure is LOST or self.session.ended else None

    @property
    def sessions(self) -> Sequence[Session]:
        return (self.session,)

    @property
    def up(self) -> bool:
        return self.session.up

    @property
    def ended(self) -> bool:
        return self.session.ended

    @property
    def copy_epoch(self) -> int:
        return self.session.copy_epoch

    @property
    def obstacle(self) -> str:
        session = self.session
        if session.queue.qsize() < session.room - 100:
            return ""
        return "closed" if session.closed else "stale" if session.gone else "pending" if session.up else "unavailable"

    def _transfer(self, values: Sequence[Value], origin: TaskPlace, site: int) -> list[Value]:
        """Copies values of one worker to this one, in one bundle."""
        source, target = origin.session, self.session
        if (topology := source.context.topology).has_filters:
            topology.check_filters(origin, self)
        source.wait_for_room()
        nbytes = _nbytes(values)
        load = target.bulk if nbytes is not None and nbytes > wire.INLINE_BYTES else target.small
        target.wait_for_room(load=load)
        # The source keeps the bundle until this pin dies: when the copy has arrived or failed, or never got queued.
        pin = source.new_value(origin, None, "copy", site)
        copies = [self._new_copy(value, site) for value in values]
        source.receivers.add(target)
        watched = None if source.budget is None else source.pins.add(pin, target)
        first = _tick()
        source.submit(Send(pin.id, [value.id for value in values], target.serial if load is target.small else 0))
        _tick()
        source.context.unflushed.add(source)
        load.issued = mark = load.issued + (
            sum([x.meta.stored for x in values if x.meta]) if nbytes is None else nbytes
        )
        receive = Receive(site, [copy.id for copy in copies], source.serial, pin.id, target.failed_copies, nbytes)
        target.submit(receive if load is target.small else Pull._make(receive), Payload(pin, mark))
        # Another thread's copy between the two halves of this one could make the receive wait for its own source.
        if _tick() == first + 2 and watched is not None:
            watched.in_order = True
        return copies

    def _upload(self, value: Value, site: int) -> Value:
        session, data = self.session, on_host(client_place.content(value))
        load = (
            session.small
            if isinstance(data, Failure) or forms.stored_bytes(data) <= wire.INLINE_BYTES
            else session.bulk
        )
        session.wait_for_room(load=load)
        copy = self._new_copy(value, site)
        if isinstance(data, Failure):
            session.submit(Put(site, copy.id, encoding.sealed(data)))
            return copy
        load.issued = mark = load.issued + forms.stored_bytes(data)
        session.submit(self._upload_of(data, copy, site), Payload(data, mark))
        return copy

    def upload_for_pool(self, data: NDArray[Any], site: int) -> Value:
        """It never waits, since a pool bounds its own queue."""
        copy = self.session.new_value(self, None, "asarray", site)
        self.session.submit_for_pool(self._upload_of(data, copy, site), Payload(data, 0, True))
        return copy

    def _upload_of(self, data: NDArray[Any], copy: Value, site: int) -> Put | Upload:
        nbytes = forms.stored_bytes(data)
        self.context.counters.bytes_sent += nbytes
        if timeline.recording:
            timeline.note("send", "upload", timeline.now(), site, copy.id, nbytes)
        if nbytes <= wire.INLINE_BYTES:
            return Put(site, copy.id, data)
        return Upload(site, copy.id, *encoding.described(data))

    def _new_copy(self, value: Value, site: int) -> Value:
        copy = self.session.new_value(
            self, value.meta and packed(value.meta), "asarray" if value.role is Role.HOST else "to_device", site
        )
        if value.meta is None:
            copy.dtype = value.dtype
        return copy


def _nbytes(values: Sequence[Value]) -> int | None:
    total = 0
    for value in values:
        if value.meta is None:
            return None
        total += value.meta.stored
    return total


def _needs(signature: Signature, operands: Sequence[Any], last_use: int) -> int | None:
    """The most that an op may allocate, if that is known."""
    op = signature.call.op
    if op.updates or op in PREPARING:
        return _nbytes(operands[:1])  # It is copied if what was read from it still lives.
    if (op.view and op is not reshape) or (op.in_place and last_use & 1):
        return 0
    sizes = [known.nbytes for known, _ in signature.results if known is not None]
    return sum(sizes) if len(sizes) == len(signature.results) else None


class _Metered:
    """What the hot path sees of a session with a budget, until the task has a remembered copy."""

    def __init__(self, session: Session, budget: Budget) -> None:
        self._session, self._budget = session, budget
        self.queue, self.free = session.queue, session.free

    @property
    def room(self) -> int:
        return self._session.room

    def submit_op(self, call: Call, fields: Sequence[Any]) -> None:
        self._session.submit_op(call, fields)
        self._budget.count_untracked(call.nbytes)


class _Download(Request):
    """A copy to the client, which is poisoned like any other if its source is lost first."""

    __slots__ = ("__weakref__", "_site", "nbytes")

    def __init__(self, session: Session, site: int, nbytes: int) -> None:
        super().__init__(session.task)
        self.session, self._site, self.nbytes = session, site, nbytes

    def set(self, answer: object) -> None:
        if answer is LOST:
            name = f"copy from {self.task} to the client"
            answer = Failure.of(self.session.loss(told=False), self.task, name, self._site)
        super().set(answer)
