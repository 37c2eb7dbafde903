"""The thread that runs one session's batches in order, with the instructions that move data or answer requests."""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.interface import TCP, Delivery
from farhand.ops.devices import ACCELERATORS, Resident, on_host
from farhand.ops.strides import strides_of
from farhand.protos import encoding, forms, wire
from farhand.protos.errors import CancelledError, Error, Failure
from farhand.protos.instructions import (
    Compile,
    Describe,
    Fetch,
    JoinPool,
    Map,
    Put,
    Query,
    Receive,
    Resume,
    RunProgram,
    Send,
    TransferPoint,
)
from farhand.protos.worker_pb2 import Report
from farhand.worker.execution.executor import Executor, cancelled
from farhand.worker.execution.programs import Program
from farhand.worker.monitoring.counters import Counters
from farhand.worker.monitoring.profile import Recorder, now
from farhand.worker.pool.part import Part
from farhand.worker.sessions.recency import Recency
from farhand.worker.sessions.room import Room
from farhand.worker.sessions.trimming import trim
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import Handle, TaskContext
from farhand.worker.threads.limits import show_name
from farhand.worker.transfers import shared_memory
from farhand.worker.transfers.arrival import CLIENT, Arrival
from farhand.worker.transfers.arrivals import MAX_LATE, Arrivals
from farhand.worker.transfers.inbox import Inbox
from farhand.worker.transfers.mail import Mail
from farhand.worker.transfers.pulls import Pulls

_log = logging.getLogger("farhand.worker")
_QUIET_WAIT = 0.02  # The client is told of a longer wait for a copy.
_TRIM = object()
_NOTHING = contextlib.nullcontext()


class Outside(Protocol):
    """What a runner asks of the event loop. Each method returns at once."""

    def report(self, answers: bytes, progress: Report) -> None: ...
    def offered(self, pin: int, receiver: int, body: bytes, nbytes: int) -> None: ...
    def stirred(self) -> None: ...


class Runner:
    """The event loop calls `submit`, `trim`, `cancel` and `stop`. All else belongs to `thread` while it has a batch.

    While it has none, the loop may use `run_inline`.
    """

    def __init__(self, task: Task, dialer: Dialer, outside: Outside, queries: dict[str, Callable[..., Any]]) -> None:
        owner = TaskContext(task)
        self.store, self.counters = owner.store, Counters()
        self.executor = executor = Executor(owner, self.store, self.counters)
        self.pulls = Pulls(dialer, task.faults, may_map=not task.memory.spills)
        self.inbox = Inbox(executor, self.pulls)
        self.arrivals = Arrivals(task.memory, self.pulls, outside.stirred)
        self.room = Room(executor, self.arrivals, self._report_pins, self._land_ended)
        self.mail = Mail(executor, self.pulls, dialer.failure_timeout, outside.offered, self._held_up_by)
        self.done = self.sheddings = 0
        self._recency = Recency(self.store)
        self._endings = contextlib.ExitStack()
        self._received = self._used = 0  # As in a report.
        self._task, self._outside = task, outside
        self._queries: dict[str, Callable[..., Any]] = {
            "sync": owner.first_unseen,
            "reset": owner.reset,
            "start_profile": self._start_profile,
            "stop_profile": self._stop_profile,
            "clock": now,
            **queries,
        }
        self._batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._answers: list[Any] = []
        self._answer_bytes = 0
        self.inline = False
        self._batch_seconds = 0.0  # Spent so far on a batch that runs in slices.
        self._lock = threading.Lock()  # Guards the three fields below, and `executor.skipping`, which they decide.
        self._cancels = self._resumes = 0
        self._stopped = False
        if not ACCELERATORS:  # Reading from one waits for its kernels.
            executor.quick |= {wire.SEND, wire.FETCH}
        executor.handlers |= {
            wire.PUT: self._put,
            wire.TRANSFER_POINT: self._reach_transfer_point,
            wire.MAP: lambda upload: self._take_upload(upload, shared_memory.claim(self.store, upload)),
            wire.FORGIVE: lambda seen: (self.store if seen.failure.target else owner).forgive(seen.failure),
            wire.SEND: self._send,
            wire.RECEIVE: self._receive,
            wire.RESUME: self._resume,
            wire.COMPILE: self._compile,
            wire.RUN: self._run_program,
            wire.FETCH: self._fetch,
            wire.DESCRIBE: self._describe,
            wire.QUERY: self._query,
            wire.JOIN_POOL: self._join_first_pool,
        }
        self.thread = threading.Thread(target=self._run, name="farhand-executor", daemon=True)

    def submit(self, body: Any) -> None:
        """Queues bytes from the wire, or the decoded rest of a batch."""
        self._batches.put(body)

    def trim(self) -> None:
        self._batches.put(_TRIM)

    def run_inline(self, instructions: Sequence[Any], finished: bool) -> None:
        """For the event loop, while the thread has nothing to do. `finished` says that they end a batch."""
        self.inline = True
        try:
            self._execute(instructions, finished)
            self.done += finished
            if finished or self._answers or not instructions:
                self._outside.report(*self._progress())
        finally:
            self.inline = False

    def breach(self, error: Exception) -> None:
        violation = f"{type(error).__name__}: {error}"
        _log.warning("%s: ending a session whose work cannot be run (%s)", self._task.name, violation)
        _log.debug("%s", "".join(traceback.format_exception(error)))
        self._outside.report(b"", Report(violation=violation[:1000]))

    def cancel(self, cancels: int) -> None:
        """Skips work up to the RESUME instruction that the client queued with this cancel."""
        if cancels > self._cancels:
            self._cancels = cancels
            self._decide_skipping()
            self.arrivals.cancel()

    def stop(self) -> None:
        self._stopped = self.executor.stopped = True
        self._decide_skipping()
        self.arrivals.stop()
        self._batches.put(None)

    def reconsider(self) -> None:
        """Ends the waits that a new list of peers or a cancel has made pointless."""
        self.inbox.reconsider()
        self.pulls.reconsider()
        self.mail.reconsider()

    def _resume(self, resume: Resume) -> None:
        self._resumes = max(self._resumes, resume.cancel)
        self._decide_skipping()

    def _decide_skipping(self) -> None:
        with self._lock:
            self.executor.skipping = self._stopped or self._cancels > self._resumes
            if (inner := self.executor.inner) is not None:
                inner.skipping = self.executor.skipping
        self.reconsider()

    def _run(self) -> None:
        show_name(self.thread)
        np.seterr(all="ignore")  # Dividing 0 by 0 is the user's business, and nobody reads warnings here.
        self._task.memory.tenants.add(self._recency)
        try:
            with self._task.memory.waiting_with(self.room.wait):
                while self._run_next():
                    self.done += 1
                    self._outside.report(*self._progress())
        except Exception as error:
            self.breach(error)
        finally:
            self._task.memory.tenants.discard(self._recency)
            self.executor.clear()
            self._endings.close()
            self.arrivals.close()
            self.inbox.close()
            self.mail.close()
            self.pulls.close()
            trim()

    def _run_next(self) -> bool:
        while (batch := self._next_batch()) is _TRIM:
            trim()
        if batch is None or self._stopped:
            return False
        batch = SPARE.cover(encoding.unpack, batch) if type(batch) is memoryview else batch
        with self._recency.running(batch) if self._task.memory.spills else _NOTHING:
            self._execute(batch, True)
        return True

    def _next_batch(self) -> Any:
        """Ops that have been put off wait only so long for the next."""
        backlog = self.executor.backlog
        if (patience := backlog.patience()) is not None and not self._stopped:
            with contextlib.suppress(queue.Empty):
                if patience > 0:
                    return self._batches.get(timeout=patience)
            backlog.finish(regrets=False)
            self._outside.report(*self._progress())
            backlog.rest()
        return self._batches.get()

    def _execute(self, instructions: Sequence[Any], finished: bool) -> None:
        began = time.perf_counter()
        self.executor.run(instructions)
        if self.arrivals.news:
            self._land_ended()
        self._batch_seconds += time.perf_counter() - began
        if finished:
            self.counters.count_batch(self._batch_seconds)
            self._batch_seconds = 0.0
            if self._task.memory.limit is not None:
                self._used = self._task.memory.used

    def _progress(self) -> tuple[bytes, Report]:
        answers = SPARE.cover(encoding.pack, self._answers) if self._answers else b""
        self._answers, self._answer_bytes = [], 0
        executor = self.executor
        report = Report(
            done=self.done, failed_updates=bool(executor.owner.unseen), received=self._received, used=self._used
        )
        if executor.defers:
            report.has_backlog = executor.defers = executor.backlog.has_work
        return answers, report

    def _report_pins(self, pins: Sequence[int]) -> None:
        answers, progress = self._progress()
        progress.pins.extend(pins)
        self._outside.report(answers, progress)

    @contextlib.contextmanager
    def _held_up_by(self, sender: int) -> Iterator[None]:
        """Reports a wait. The sender may itself be waiting for the room of bundles that this batch has received."""
        answers, progress = self._progress()
        progress.held_up_by = 0 if sender == CLIENT else sender
        self._outside.report(answers, progress)
        try:
            yield
        finally:
            self._outside.report(*self._progress())

    def _answer(self, request: int, answer: Any, nbytes: int = 0) -> None:
        self._answers.append([request, answer])
        if self.inline:
            return
        self._answer_bytes += nbytes
        # An answer leaves with its batch's acknowledgement, unless work that may be slow lies in between.
        following = next((code for code in self.executor.upcoming() if code != wire.FREE), wire.FETCH)
        slow = following not in wire.REQUESTS or self.arrivals.due
        if slow or self._answer_bytes > wire.BATCH_BYTES:
            self._outside.report(*self._progress())

    def _fail_copy(self, outputs: Sequence[int], error: Exception, sender: int, site: int) -> None:
        SPARE.spend_on(error)
        self.pulls.count_failure()
        self._poison(outputs, error, sender, site)

    def _poison(self, outputs: Sequence[int], error: Exception, sender: int, site: int) -> None:
        peer = self.pulls.peers.get(sender)
        op = "upload" if sender == CLIENT else f"copy from {peer.task if peer else 'a task'} to {self._task.name}"
        failure = Failure.of(error, self._task.name, *(() if isinstance(error, CancelledError) else (op, site)))
        for handle in outputs:
            self.store.put(handle, failure)

    def _arrive(self, outputs: Sequence[int], delivery: Delivery) -> None:
        if self._task.faults.armed:
            self._task.faults.during("transfer")
        items, transport, by_grpc, by_tcp = delivery
        nbytes, memory = encoding.nbytes(items), self._task.memory
        if SPARE.spent and nbytes:
            SPARE.admit(nbytes)
        for item in items if memory.limit is not None or nbytes >= wire.LARGE_BYTES else ():
            memory.track(item)
        for handle, item in zip(outputs, items, strict=True):
            self.store.put(handle, item)
        self.counters.bytes_received += nbytes
        self.counters.received_by[transport] += nbytes - by_grpc - by_tcp
        if by_tcp:
            self.counters.received_by[TCP] += by_tcp

    def _take_upload(self, upload: Put | Map, delivery: Delivery) -> None:
        try:
            if self.executor.skipping:
                raise cancelled()
            self._arrive((upload.output,), delivery)
        except (Error, MemoryError) as error:
            self._fail_copy((upload.output,), error, CLIENT, upload.site)

    def _put(self, put: Put) -> None:
        if not isinstance(put.value, np.ndarray | Failure):
            raise TypeError(f"a {type(put.value).__name__} is not an array")
        self._take_upload(put, Delivery([put.value]))

    def _reach_transfer_point(self, point: TransferPoint) -> None:
        arrival = self.arrivals.reach_point(lambda: self.executor.skipping)
        self.store.unstage(arrival.number)  # It may have come just as the client gave up on that transport.
        self._expect(arrival)

    def _expect(self, arrival: Arrival) -> None:
        self.store.expect(arrival.outputs, functools.partial(self._await, arrival))
        if self._task.memory.is_strict and arrival.room is None:
            self._await(arrival)  # It must be refused now, and not take room that later instructions free.

    def _await(self, arrival: Arrival) -> None:
        if (recorder := self.executor.recorder) is not None:
            recorder.awaiting(arrival.number)
        if not arrival.ended.wait(_QUIET_WAIT):
            with self._held_up_by(arrival.sender):
                arrival.ended.wait()
        self._land_ended()

    def _land_ended(self) -> None:
        for arrival in self.arrivals.take_ended():
            began, before = now(), self.counters.bytes_received
            self._land(arrival)
            if (recorder := self.executor.recorder) is not None:
                name, nbytes = (
                    "upload" if arrival.sender == CLIENT else "receive",
                    self.counters.bytes_received - before,
                )
                recorder.record("receive", name, began, arrival.site, arrival.number, nbytes)

    def _land(self, arrival: Arrival) -> None:
        outcome, arrival.outcome, arrival.room = arrival.outcome, None, None
        freed = [handle for handle in arrival.outputs if not self.store.arrived(handle)]
        if isinstance(outcome, Exception):
            self._poison(arrival.outputs, outcome, arrival.sender, arrival.site)
        elif outcome is not None:
            try:
                self._arrive(arrival.outputs, outcome)
            except (Error, MemoryError) as error:
                self._fail_copy(arrival.outputs, error, arrival.sender, arrival.site)
        for handle in freed:
            self.store.free(handle)

    def _on_host(self, value: Any) -> Any:
        try:
            return on_host(value)
        except Exception as error:  # A plugin's.
            return Failure.of(error, self._task.name)

    def _bundle(self, values: Iterable[Any]) -> tuple[list[encoding.Item], int]:
        items, nbytes = [], 0
        for value in values:
            if ACCELERATORS:
                value = self._on_host(value)
            if isinstance(value, np.ndarray):
                nbytes += value.nbytes if value.flags.forc else forms.stored_bytes(value)
            elif not isinstance(value, Failure):
                refusal = "only arrays can leave the task that they live on"
                value = Failure("InvalidArgumentError", refusal, self._task.name)
            items.append(value)
        self.counters.bytes_sent += nbytes
        return items, nbytes

    def _injected_failure(self) -> Failure | None:
        try:
            self._task.faults.fail_transfer()
        except Error as error:
            return Failure.of(error, self._task.name)
        return None

    def _send(self, send: Send) -> None:
        items, nbytes = self._bundle(map(self.store.get, send.handles))
        if self._task.faults.armed and (failure := self._injected_failure()) is not None:
            items, nbytes = [failure] * len(items), 0
        self.store.pin(send.pin, items)
        try:
            body, pushed = (encoding.pack_bundle(items), nbytes) if nbytes <= wire.INLINE_BYTES else (b"", 0)
        except MemoryError:
            SPARE.spend()
            body, pushed = b"", 0  # The receiver pulls it.
        self._outside.offered(send.pin, send.receiver, body, pushed)

    def _receive(self, receive: Receive) -> None:
        try:
            if (delivery := self.inbox.collect(receive.sender, receive.pin) or self._take_late(receive)) is not None:
                self._arrive(receive.outputs, delivery)
        except (Error, MemoryError) as error:
            self._fail_copy(receive.outputs, error, receive.sender, receive.site)
        self._received += 1

    def _take_late(self, receive: Receive) -> Delivery | None:
        """Lets later work pass a bundle that has not come, or else waits for it."""
        memory, executor = self._task.memory, self.executor
        # Under a limit it takes its room here, so its size must be known. A cancel would end it even if it is a vote.
        may_pass = (receive.nbytes is not None or not memory.is_strict) and not executor.owner.in_doubt
        if may_pass and len(self.arrivals.due) < MAX_LATE:
            if executor.recorder is not None:
                executor.recorder.postpone(receive.pin)
            self._expect(self.arrivals.add_late(receive, self.inbox, lambda: executor.skipping))
            return None
        with self._held_up_by(receive.sender):
            return self.inbox.forgo(receive.pin) or self.pulls.pull(
                receive.sender, receive.pin, receive.known_failures, memory.allocate, executor.drops_copies
            )

    def _join_first_pool(self, order: JoinPool) -> None:
        from farhand.worker.pool.member import Member  # A worker that serves no pool never loads it.

        member = Member(self.executor, self.mail, functools.partial(self._answer, wire.NOTICE), self._note_shedding)
        self._queries |= member.queries
        self._endings.callback(member.close)
        member.join(order)

    def _note_shedding(self) -> None:
        """For any thread."""
        self.sheddings += 1
        self._outside.stirred()

    def _compile(self, part: Compile) -> None:
        self.store.put(part.handle, SPARE.cover(Program, part.code, self.executor))

    def _run_program(self, call: RunProgram) -> None:
        self.store.resident[call.program].run(self.executor, call)

    def _fetch(self, fetch: Fetch) -> None:
        """Answers with the value or, if it is large, with Ellipsis: it is then pinned under the request's number."""
        if self._task.faults.armed and (failure := self._injected_failure()) is not None:
            return self._answer(fetch.request, failure)
        value = self.store.get(fetch.handle)
        items, nbytes = self._bundle(value.arrays if type(value) is Part else (value,))
        if nbytes <= wire.INLINE_BYTES:
            self._task.faults.stop_transfer()
            self._answer(fetch.request, items if type(value) is Part else items[0], nbytes)
        else:
            self.store.pin(fetch.request, items)
            self._answer(fetch.request, ...)

    def _describe(self, describe: Describe) -> None:
        value = self.store.get(describe.handle)
        if type(part := value.cell.box[0] if type(value) is Handle and value.cell.box else value) is Part:
            return self._answer(describe.request, (part.shape, part.dtype, None, part.axis, part.cuts))
        if not isinstance(value, Failure | np.ndarray | Resident | Handle):
            value = Failure("InvalidArgumentError", "this handle is not an array, and has no shape", self._task.name)
        self._answer(
            describe.request, value if isinstance(value, Failure) else (value.shape, value.dtype, strides_of(value))
        )

    def _query(self, query: Query) -> None:
        if query.name != "pool_progress":
            self.executor.backlog.rest(regrets=True)
        elif self.arrivals.due:
            self.executor.backlog.settle()
        for arrival in list(self.arrivals.due):
            self._await(arrival)
        try:
            answer = self._queries[query.name](*query.arguments)
        except (Error, MemoryError) as error:
            answer = Failure.of(error, self._task.name)
        self._answer(query.request, answer)

    def _start_profile(self, limit: int) -> None:
        self.executor.recorder = Recorder(self.counters, limit)

    def _stop_profile(self) -> Any:
        recorder, self.executor.recorder = self.executor.recorder, None
        return (recorder or Recorder(self.counters, 0)).result()
