"""A pool as a place. Dispatch, views, tapes and traces see one value on one device, whichever tasks hold it."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import numpy as np

from farhand.client.connection.session import MAX_QUEUED, MAX_QUEUED_BYTES, Session
from farhand.client.connection.state import UPDATED, ContextState
from farhand.client.connection.task_place import TaskPlace
from farhand.client.dispatch import reading
from farhand.client.events import source_lines
from farhand.client.pool import reads, tasks, transfers
from farhand.client.pool.crew import Amendment, Crew, Delivered, Upload
from farhand.client.pool.driver import Driver
from farhand.client.pool.reads import Barrier, Read
from farhand.client.pool.recovery.log import Fact, Files, Kind, Step
from farhand.client.pool.routing import PER_BYTE, Routing, route
from farhand.client.threads.waiting import Future, timed_out, wait_for
from farhand.client.threads.weak_set import WeakMembers
from farhand.client.values import client_place, signatures
from farhand.client.values.place import Place
from farhand.client.values.signatures import Signature
from farhand.client.values.value import Role, Value, next_id
from farhand.cluster.specs.device import Device
from farhand.ops import strides
from farhand.ops.base import Meta
from farhand.ops.devices import CPU, on_host
from farhand.ops.layouts import Options
from farhand.protos import encoding, wire
from farhand.protos.errors import (
    Failure,
    InvalidArgumentError,
    ResourceExhaustedError,
    TaskLostError,
)
from farhand.protos.instructions import Describe, Question
from farhand.worker.formats.loading import Survey
from farhand.worker.storage import promises, variables

_MAX_ROUTINGS = 1 << 12
_ANY_OPERANDS = ("once", "map", "alone")  # These patterns take objects and code, which have no shape.
_LIGHT_BYTES = MAX_QUEUED_BYTES // MAX_QUEUED
_axis, _id, _windows = map(operator.attrgetter, ("axis", "id", "windows"))


class _Weight:
    """It lives as long as the bytes that a step holds."""


class PoolPlace(Place):
    """It is also the context's `PoolState`."""

    __slots__ = (
        "__weakref__",
        "_has_updates",
        "_put",
        "_routings",
        "_weights",
        "driver",
        "gathers",
        "options",
        "pattern",
        "rereads",
    )
    remote = repeats = True

    def __init__(self, context: ContextState, device: Device, pattern: Device, options: Options, tolerate: int) -> None:
        super().__init__(device, context, self)
        self.kind, self.pattern, self.options = CPU, pattern, options
        self.gathers: Counter[str] = Counter()
        self.driver = Driver(context, device, pattern, options, tolerate)
        self.rereads: WeakMembers[Files] = WeakMembers()  # Of the steps that are queued or logged.
        self._has_updates = False
        self._put = self.driver.entries.put
        self._routings: dict[tuple[Any, ...], Routing] = {}
        self._weights: dict[weakref.ref[Any], int] = {}

    def submit(
        self, signature: Signature, operands: Sequence[Any], site: int, context: Any = None, last_use: int = 0
    ) -> list[Value]:
        op, call = signature.call.op, signature.call
        if op is variables.create and call.attrs["name"] is not None:
            raise InvalidArgumentError("a variable on a pool takes no shared_name. Put a shared one on a named task")
        if op.pattern not in _ANY_OPERANDS and any(type(x) is Value and x.meta is None for x in operands):
            for x in operands:
                if type(x) is Value:
                    reading.resolve(x)
            signature = signatures.look_up(op, operands, call.attrs)
            call = signature.call
        routing = self._routing(signature, operands)
        if routing.gathered:
            self.allow_gather([operands[index] for index in routing.gathered], op.label)
        values, facts = [], []
        for (known, dtype), axis, size in zip(signature.results, routing.results, routing.sizes, strict=True):
            values.append(value := self._new_value(known, axis, op.name, site))
            facts.append(Fact(value.id, size, axis is not None, op is variables.create, op.label, site))
            if known is None:
                value.dtype = dtype
                if op.pattern in ("select", "nonzero"):
                    metas = [x.meta if type(x) is Value else x for x in operands]
                    value.order = functools.partial(strides.of_result, op, metas, call.attrs)
        given = [x.id if type(x) is Value else encoding.sealed(x) if type(x) is np.float64 else x for x in operands]
        work = routing.call, site, [value.id for value in values], last_use, given
        reads = [x.id for x in operands if type(x) is Value]
        rewrites = [given[index] for index in promises.rewritten(op, last_use)]
        step = Step(work, op.label, site, reads, facts, rewrites, routing.kind, routing.cost, 0, routing.is_code)
        if op.pattern == "load" and routing.kind is Kind.CHEAP:
            step.files = Files([x for file in Survey.unpacked(call.attrs["survey"]).files for x in file.places])
            self.rereads.add(step.files)
        if op.updates:
            self._has_updates = True
        if op is not promises.commit:
            step.stamp = next_id()
        if call.size > wire.KIB:
            self._weigh(step, call.size, may_wait=not op.updates)
        self._put(step)
        return values

    def repeat(self, signature: Signature, inputs: Sequence[Value], given: list[Any], site: int) -> Value | None:
        driver, routing = self.driver, self._routings.get((signature, *map(_axis, inputs)))
        if routing is None or not routing.is_plain or any(map(_windows, inputs)) or driver.queued >= MAX_QUEUED:
            return None
        if driver.stall or driver.end or driver.tasks.stale or self.context.closed:
            return None
        op, [axis] = signature.call.op, routing.results
        value = self._new_value(signature.meta, axis, op.name, site)
        facts = [Fact(value.id, routing.sizes[0], axis is not None, False, label := op.label, site)]
        work, reads = (routing.call, site, [value.id], 0, given), list(map(_id, inputs))
        self._put(Step(work, label, site, reads, facts, (), routing.kind, routing.cost, stamp=next_id()))
        return value

    def allow_gather(self, values: Sequence[Value], what: str) -> None:
        nbytes = sum(reading.resolve(value).nbytes for value in dict.fromkeys(values))
        if nbytes > self.options.gather_bytes:
            raise ResourceExhaustedError(
                f"{what} would bring {nbytes:,} bytes of a split tensor to one place, and the pool's gather_bytes is "
                f"{self.options.gather_bytes:,}. Raise that, or ask for the move with .numpy(), to_device or "
                "fh.resplit(x, None)"
            )
        self.gathers[what] += 1
        self.context.journal.note_gather(what, source_lines.here(), nbytes)

    def bring(self, values: Sequence[Value], site: int) -> list[Value]:
        return [(self._take_in if value.place.remote else self._upload)(value, site) for value in values]

    def give(self, values: Sequence[Value], target: Place, site: int) -> list[Value]:
        if not isinstance(target, TaskPlace):
            return target.bring(values, site)
        there = next(place for place in target.session.places if place.kind == CPU)
        return [self._hand_out(value, there, site) for value in values]

    def read(self, question: Question, value: Value) -> Future:
        self.check(value)
        return self._ask(Read if question is Describe else reads.Content, value)

    def download(self, value: Value, site: int) -> Future:
        self.context.downloads.add(download := self._ask(reads.Content, value, site))
        self.flush()
        return download

    def blocks(self, value: Value) -> list[tuple[str, int, int]]:
        if value.axis is None:
            return []
        self.check(value)
        if reading.is_failure(answer := self._await(self._ask(reads.Blocks, value))):
            raise reading.surface(answer, [self.context])
        return list(answer)

    def flush(self) -> None:
        self.driver.flush()

    def abandon(self, future: Future) -> None:
        if isinstance(future, Read):
            self.driver.abandon(future)

    def check(self, value: Value | None = None) -> None:
        driver = self.driver
        self.context.check_open()
        if driver.stall is not None:
            self.revive()
        if (failure := driver.end or driver.stall) is None and type(value) is Value:
            failure = driver.tasks.stale.get(value.id)
        if failure is not None:
            raise failure.error()

    def revive(self) -> None:
        """Has each task that is away dialled again."""
        for link in [x.session.link for x in tasks.matching(self.context, self.pattern) if not x.up]:
            with contextlib.suppress(TaskLostError):
                link.revive()
        self.driver.look()

    def wait_for_room(self, deadline: float | None = None) -> None:
        if self.driver.queued >= MAX_QUEUED:
            self._wait_until(lambda: self.driver.queued < MAX_QUEUED, deadline)

    @property
    def queued(self) -> int:
        return self.driver.queued

    @property
    def up(self) -> bool:
        return not (self.driver.stall or self.ended)

    @property
    def ended(self) -> bool:
        return bool(self.driver.end or self.context.closed)

    @property
    def copy_epoch(self) -> int:
        return self.driver.tasks.failed_copies + self.driver.tasks.cancelled_before

    @property
    def obstacle(self) -> str:
        if not self.up:
            return "closed" if self.ended else "unavailable"
        return "pending" if self.driver.queued > MAX_QUEUED - 100 else ""

    def barrier(self, level: str) -> Future:
        barrier = Barrier(self.name, self.driver.tasks.held_up_by)
        barrier.level, barrier.target = level, None
        if level == UPDATED and not self._has_updates:
            barrier.set(None)
        else:
            self.driver.submit(barrier)
        self.flush()
        return barrier

    def secure(self, target: str) -> None:
        """Returns once no recovery would read this file or folder, or the pool turns out to be stalled."""
        if self.up and any(files.overlap(target) for files in self.rereads):
            barrier = Barrier(self.name, self.driver.tasks.held_up_by)
            barrier.level, barrier.target = UPDATED, target
            self.driver.submit(barrier)
            self._await(barrier)

    def farewell(self, sessions: Sequence[Session]) -> Future:
        return self.driver.farewell([session.serial for session in sessions])

    def needs(self, session: Session) -> bool:
        machine, serial = self.driver.tasks.machine, session.serial
        self.driver.look()
        has_let_go = serial in machine.roster.released and serial not in machine.members and machine.is_open
        return serial in machine.roster.tasks and not has_let_go

    def cancel(self, stamp: int) -> None:
        self.driver.tasks.cancelled_before = max(self.driver.tasks.cancelled_before, stamp)

    def amend(self, seen: Failure | None, containers: Sequence[str]) -> None:
        self._put(Amendment(seen, containers))

    def notice(self, session: Session, notice: Sequence[Any]) -> None:
        self.driver.tasks.notice(session, notice)

    def stir(self) -> None:
        self.driver.stir()

    def join(self) -> None:
        self.driver.thread.join()

    def _routing(self, signature: Signature, operands: Sequence[Any]) -> Routing:
        key = (signature, *[x.axis for x in operands if type(x) is Value])
        if (routing := self._routings.get(key)) is None:
            routing = route(signature, operands, self.options)
            if len(self._routings) >= _MAX_ROUTINGS:
                self._routings.clear()
            if signature.call.size <= wire.KIB:
                self._routings[key] = routing
        return routing

    def _new_value(self, known: Meta | None, axis: int | None, op: str, site: int) -> Value:
        value = Value(self, known, next_id(), op, site)
        value.__del__ = MethodType(self._put, value.id)
        if axis is not None:
            value.axis = axis
        return value

    def _ask(self, kind: type[Read], value: Value, site: int | None = None) -> Read:
        self.driver.submit(read := kind(value, self.driver.tasks.held_up_by, site))
        return read

    def _await(self, future: Future) -> Any:
        try:
            self.flush()
            wait_for([future], None, reading.is_failure)
            return future.answer
        finally:
            self.abandon(future)

    def _wait_until(self, ready: Callable[[], object], deadline: float | None = None) -> None:
        while not ready():
            self.check()
            self.flush()
            if not self.driver.changes.wait(lambda: ready() or not self.up, deadline):
                raise timed_out([self.name], self.driver.tasks.held_up_by())

    def _weigh(self, step: Step, nbytes: int, *, may_wait: bool = True) -> None:
        """Counts what a step holds against the queue's bound in bytes."""
        step.held = nbytes
        if nbytes > _LIGHT_BYTES:
            if may_wait:
                self._wait_until(lambda: sum(self._weights.copy().values()) <= MAX_QUEUED_BYTES)
            step.weight = weight = _Weight()
            self._weights[weakref.ref(weight, self._weights.pop)] = nbytes

    def _copy_step(self, value: Value, site: int) -> tuple[Value, Step]:
        known, name = reading.resolve(value), "asarray" if value.role is Role.HOST else "to_device"
        copy = self._new_value(strides.packed(known), None if value.is_code else self.options.fresh(known), name, site)
        fact = Fact(copy.id, known.stored, copy.axis is not None, False, name, site)
        return copy, Step(None, name, site, (), [fact], cost=1e-4 + 4 * PER_BYTE * known.stored, stamp=next_id())

    def _upload(self, value: Value, site: int) -> Value:
        data = on_host(client_place.content(value))
        copy, step = self._copy_step(value, site)
        if isinstance(data, Failure):
            step.failure = data
        else:
            step.work, nbytes = Upload(data, copy.axis), encoding.nbytes([data])
            step.kind = Kind.BULKY if nbytes > wire.INLINE_BYTES else Kind.PLAIN
            self._weigh(step, nbytes)
        self._put(step)
        return copy

    def _take_in(self, value: Value, site: int) -> Value:
        """It waits until the copy is protected, since the source may be the next task to be lost."""
        relayed = False
        while True:
            value.place.check(value)
            crew = self._crew()
            copy, step = self._copy_step(value, site)
            with transfers.attempt(crew.sessions):
                shares = transfers.shares(value, crew, copy.axis, site, relayed)
                step.work, step.kind = Delivered(crew, shares, reading.resolve(value).shape, copy.axis), Kind.ONCE
                self._put(step)
                self.context.flush()
                if not reading.is_failure(answer := self._await(self._ask(Read, copy))):
                    return copy
                if crew.is_up and (relayed or not _is_cut_off(answer)):
                    return copy
                relayed |= crew.is_up

    def _hand_out(self, value: Value, target: Place, site: int) -> Value:
        """It waits until the copy has arrived, since the ops that follow on the target could not be replayed."""
        relayed = False
        while True:
            self.check(value)
            target.check()
            if reading.is_failure(answer := self._await(self._ask(reads.Shares, value))):
                failed = client_place.hold(client_place.CLIENT, answer, value.op, site, value.meta)
                return target.bring([failed], site)[0]
            crew, exported = answer
            with transfers.attempt([session for session in crew.sessions if session is not target.home]):
                copy = transfers.collect(value, exported, target, site, relayed)
                arrival = target.read(Describe, copy)
                target.flush()
                if not reading.is_failure(answer := self._await(arrival)) or not target.up:
                    return copy
                if crew.is_up and (relayed or not _is_cut_off(answer)):
                    return copy
                relayed |= crew.is_up
            self._crew()

    def _crew(self) -> Crew:
        """The team, once all its members can be reached."""
        while (crew := self.driver.tasks.crew) is None or not crew.is_up:
            self._wait_until(lambda: self.driver.tasks.crew is not None and self.driver.tasks.crew.is_up)
        return crew


def _is_cut_off(failure: Failure) -> bool:
    return isinstance(failure.error(), TaskLostError)
