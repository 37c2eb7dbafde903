"""A pool's own thread, which takes what users' threads have queued to the machine, and answers their waits.

Each thing that a user's thread does is one `put`, so Ctrl-C cannot leave an op on some tasks only.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from farhand.client.connection.session import LOST
from farhand.client.connection.state import DONE, ISSUED, SETTLED, ContextState
from farhand.client.pool.answers import Poll
from farhand.client.pool.crew import Amendment, Crew
from farhand.client.pool.reads import Barrier, Read
from farhand.client.pool.recovery.log import Step
from farhand.client.pool.tasks import Tasks
from farhand.client.threads.waiting import Future, Signal
from farhand.cluster.specs.device import Device
from farhand.ops.base import meta
from farhand.ops.layouts import Options
from farhand.protos.errors import Error, Failure, TaskLostError, bug

_log = logging.getLogger("farhand.client")
_NAP = 0.001  # Lets a run of ops gather, unless somebody waits.
_LOOK = 0.25  # How often it looks again while something is amiss.
_TURN = 512  # The most entries that it takes between two looks at the news.
_MAX_TRIES = 3


class Driver:
    """Its thread owns the machine and every private field, except that any thread may end a read or add a farewell.

    `entries` has a `Step`, a `Read`, a `Barrier`, an `Amendment`, a handle to free, or None to wake the thread.
    """

    def __init__(self, context: ContextState, device: Device, pattern: Device, options: Options, tolerate: int) -> None:
        self._context = context
        self.entries: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.changes = Signal()
        self.tasks = Tasks(context, device, pattern, options, tolerate, self.post)
        self.stall: Failure | None = None  # Why it takes no work just now.
        self.end: Failure | None = None  # Or ever again.
        self._machine = self.tasks.machine
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._news: deque[Callable[[], object]] = deque()
        self._backlog: deque[Any] = deque()
        self._reads: dict[Read, None] = {}
        self._barriers: list[Barrier] = []
        self._looks: list[Future] = []
        self._farewells: dict[Future, list[int]] = {}  # Each with the serials of the tasks that leave.
        self._is_behind = False  # Whether the last turn left entries.
        self._asked: Crew | None = None  # The team that has been asked all the reads.
        self.thread = threading.Thread(target=self._run, name=f"farhand-pool {device}", daemon=True)

    @property
    def queued(self) -> int:
        return self.entries.qsize() + len(self._backlog)

    def flush(self) -> None:
        self._bell.put(None)

    def stir(self) -> None:
        """The bell comes first, so that a turn which passes over the None still finds it rung."""
        self._bell.put(None)
        self.entries.put(None)

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Has the thread make this call soon, ahead of the queue."""
        self._news.append(functools.partial(function, *arguments))
        self.stir()

    def look(self) -> None:
        """Returns once the thread has taken in what the links know now."""
        if threading.current_thread() is self.thread:  # A handler of its log has called.
            return
        self.post(lambda future: self._looks.append(future), future := Future(""))
        future.wait(lambda: future.done or self.end or self._context.closed)

    def farewell(self, serials: list[int]) -> Future:
        self.post(self._machine.reconsider)
        self._farewells[future := Future("")] = serials
        self.stir()
        if self.end is not None:
            future.set(None)
        return future

    def submit(self, wait: Read | Barrier) -> None:
        self.entries.put(wait)
        if self.end is not None:
            self._refuse(wait, self.end)

    def abandon(self, read: Read) -> None:
        self._reads.pop(read, None)
        read.value = None
        read.abandon()

    def _run(self) -> None:
        try:
            while not self._context.closed:
                self._turn()
                self._sleep()
            self.end = Failure("FailedPreconditionError", self._context.closed)
        except Exception as error:
            problem = error if isinstance(error, Error) else bug("a pool's thread", error)
            _log.error("%s", problem, exc_info=error)
            self.end = Failure.of(problem, None)
        self._refuse_all(self.end)
        self._backlog.clear()
        self._news.clear()
        for future in self._farewells.copy():
            future.set(None)
        for step in self._machine.log.steps.values():
            step.work = step.weight = step.files = None
        self.changes.notify()

    def _turn(self) -> None:
        machine = self._machine
        while not self._bell.empty():
            self._bell.get()
        farewells = self._farewells.copy()  # Before it observes, so that it knows these tasks to be leaving.
        self.tasks.observe()
        machine.advance()
        while self._news:
            self._news.popleft()()
            machine.advance()
        if machine.is_open and (crew := self.tasks.crew) is not None:
            self._ask_again(crew)
            self._take_entries()
            machine.snapshot_if_due()
            self.tasks.protect_if_due()
            self.tasks.shrink_if_due()
        elif machine.is_stalled:
            self._free_ahead()
        self.stall = self.tasks.absence() if machine.is_stalled else None
        if self.stall is not None:
            self._refuse_all(self.stall)
        elif self._barriers:
            self._barriers = [barrier for barrier in self._barriers if not self._pass(barrier)]
        for future, serials in farewells.items():
            if machine.is_stalled or machine.has_seen_off(serials):
                future.set(self.tasks.objection(self._farewells.pop(future)))
        while self._looks:
            self._looks.pop().set(None)
        self.changes.notify()

    def _sleep(self) -> None:
        machine = self._machine
        is_amiss = machine.roster.rifts or machine.log.degraded or machine.is_cramped
        is_calm = machine.is_open and not is_amiss and self._asked is not None
        if not self._bell.empty():
            return
        with contextlib.suppress(queue.Empty):
            if not (machine.takes_work or machine.is_stalled):
                self._bell.get(timeout=_LOOK)
            elif not (self._backlog and machine.takes_work) and self.entries.empty():
                if (entry := self.entries.get(timeout=None if is_calm else _LOOK)) is not None:
                    self._backlog.append(entry)
                    self._bell.get(timeout=_NAP)
            elif self.entries.qsize() < _TURN and not self._is_behind:
                self._bell.get(timeout=_NAP)

    def _take_entries(self) -> None:
        machine, backlog, entries = self._machine, self._backlog, self.entries
        self._is_behind = True
        entry: Any = None
        for _ in range(_TURN):
            if not backlog and entries.empty():
                self._is_behind = False
                return
            if type(entry) is not int and not machine.takes_work:  # A free leaves that as it was.
                return
            entry = backlog.popleft() if backlog else entries.get()
            if type(entry) is Step:
                machine.add(entry)
            elif type(entry) is int:
                self._free(entry)
            elif isinstance(entry, Read):
                self._reads[entry] = None
                self._ask(entry)
            elif type(entry) is Barrier:
                self._barriers.append(entry)  # First, so that it is answered even if this thread fails.
                self._reach(entry)
            elif type(entry) is Amendment:
                if entry.failure is not None:
                    self.tasks.unseen.forgive(machine.log.position, entry.failure)
                for handles in [[handle] for handle in machine.variables()] or [[]]:
                    machine.add(Step(entry, "", 0, handles, [], handles))

    def _free(self, handle: int) -> None:
        self.tasks.stale.pop(handle, None)
        self._machine.free(handle)

    def _free_ahead(self) -> None:
        """A stalled pool can go on once nobody wants what it cannot rebuild."""
        self._drain()
        while self._backlog and type(self._backlog[0]) is int and not self._machine.is_replaying:
            self._free(self._backlog.popleft())
        self._machine.advance()

    def _drain(self) -> None:
        while not self.entries.empty():
            if (entry := self.entries.get()) is not None:
                self._backlog.append(entry)

    def _ask(self, read: Read) -> None:
        read.abandon()
        if (value := read.value) is None or (crew := self.tasks.crew) is None:
            self._reads.pop(read, None)
        else:
            read.crew, read.position = crew, self._machine.log.position
            read.poll = Poll(read.questions(crew, value), functools.partial(self._hear, read, crew))

    def _ask_again(self, crew: Crew) -> None:
        if self._asked is not crew and crew.is_up:
            self._asked = crew
            for read in [read for read in self._reads.copy() if read.crew is not crew]:
                self._ask(read)

    def _retry(self, read: Read, crew: Crew) -> None:
        if read.crew is crew:
            read.crew = self._asked = None

    def _hear(self, read: Read, crew: Crew, answer: Any) -> None:
        """On a link's thread."""
        if crew.is_over or (value := read.value) is None:
            return
        if type(answer) is not Failure:
            try:
                answer = read.combined(crew, value, answer)
            except Exception as error:
                answer = Failure.of(error if isinstance(error, MemoryError) else bug("a fetch", error), None)
        elif answer is LOST or (isinstance(answer.error(), TaskLostError) and not crew.is_up):
            return self.post(self._retry, read, crew)
        elif isinstance(answer.error(), TaskLostError) and not answer.op and read.tries < _MAX_TRIES:
            read.tries += 1  # A download may notice a loss before the link does.
            return self.post(self._retry, read, crew)
        self.tasks.observed.append(read.position)
        if value.meta is None and type(read) is Read and type(answer) is not Failure:
            self.post(self._machine.log.resize, value.id, meta(*answer).stored, value.axis is not None)
        del value
        self._reads.pop(read, None)
        read.end(answer)

    def _reach(self, barrier: Barrier) -> None:
        machine = self._machine
        if barrier.level == ISSUED:
            return barrier.set(None)
        if barrier.target is not None:
            return
        machine.snapshot_if_due()
        if barrier.level == SETTLED:
            self.tasks.probe()
            machine.reconsider()
            if machine.log.degraded:
                machine.snapshot()
        barrier.mark = self.tasks.finish(anyway=barrier.level == SETTLED)

    def _pass(self, barrier: Barrier) -> bool:
        machine = self._machine
        if barrier.done:
            return True
        if barrier.target is not None:
            if machine.is_open and machine.secure(barrier.target):
                barrier.set(None)
            return barrier.done
        is_done = machine.is_open and machine.window.heard >= barrier.mark
        if is_done and (barrier.level != SETTLED or (machine.is_settled and not self.tasks.probes)):
            barrier.set(self.tasks.unseen.first)
        return barrier.done

    def _refuse_all(self, failure: Failure) -> None:
        """Ends every wait. The work stays queued."""
        self._drain()
        waits = [entry for entry in self._backlog if isinstance(entry, Read | Barrier)]
        self._backlog = deque([entry for entry in self._backlog if not isinstance(entry, Read | Barrier)])
        reads, self._reads, barriers, self._barriers = self._reads, {}, self._barriers, []
        for wait in (*reads.copy(), *barriers, *waits):
            self._refuse(wait, failure)

    def _refuse(self, wait: Read | Barrier, failure: Failure) -> None:
        if isinstance(wait, Read):
            return wait.end(failure)
        is_busy = self._machine.has_work or any(type(entry) is Step for entry in self._backlog.copy())
        wait.set(failure if wait.level == SETTLED or (wait.level == DONE and is_busy) else None)
