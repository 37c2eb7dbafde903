"""Schedules steps on whichever workers are alive."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from farhand.client.arrays import tree
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import anchor_of
from farhand.client.connection.progress import new_bar
from farhand.client.connection.session import Session
from farhand.client.context import Context, state_of
from farhand.client.threads.uninterrupted import start_thread
from farhand.client.threads.waiting import Signal, deadline_in, timed_out
from farhand.cluster.specs.device import parse_task
from farhand.distribute._attempt import PerWorker, WorkerLostError, attempt, snapshot
from farhand.protos.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    TaskLostError,
    UnavailableError,
    bug,
)

_log = logging.getLogger("farhand.distribute")
_LOOK_AGAIN = 0.05  # For workers that have joined or come back.
_NOTICE_EVERY = 30


@dataclass
class _Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    future: Future[Any] = field(default_factory=Future)
    losses: int = 0

    def is_given_data_on(self, task: str | None) -> bool:
        return any(isinstance(x, Array) and anchor_of(x).place.task == task for x in tree.leaves(self.args))


class Coordinator:
    """Runs steps on the tasks of `job`, with up to `in_flight` on each at once.

    A step is a Python function that runs on one of the client's threads, under a worker's device scope. Its variable
    updates apply all or none, and once. If its worker is lost first, it runs again elsewhere, `max_tries` times in all.
    """

    # `_lock` guards every field. The dispatcher's thread lives while steps wait, and each try has a thread of its own.

    def __init__(self, ctx: Context, job: str = "worker", *, in_flight: int = 3, max_tries: int = 5) -> None:
        if not isinstance(ctx, Context):
            raise InvalidArgumentError(f"a Coordinator takes the context that fh.connect returned, not {ctx!r}")
        if not all(type(count) is int and count > 0 for count in (in_flight, max_tries)):
            raise InvalidArgumentError(f"in_flight and max_tries count from 1, so not {in_flight!r} and {max_tries!r}")
        self._context, self._job = state_of(ctx), job
        self._context.check_open()
        if not self._workers():
            known = ", ".join(sorted({parse_task(task)[0] for task in self._context.links}))
            raise InvalidArgumentError(f"the cluster has no job {job!r} to run steps on. Its jobs are: {known}")
        self._in_flight, self._max_tries = in_flight, max_tries
        self._lock = threading.RLock()  # Taken directly: Ctrl-C can cut a Condition's `__exit__` short.
        self._state = threading.Condition(self._lock)
        self._waiting: deque[_Step] = deque()
        self._load: Counter[Session] = Counter()
        self._dispatching = False
        self._scheduled = self._finished = 0
        self._error: BaseException | None = None
        self._progress = Signal()
        self._thread = threading.local()  # Has `in_step` on a try's thread.

    def per_worker(self, setup: Callable[[], Any]) -> PerWorker:
        """An argument that stands for `setup()`'s result on the step's worker. It is made again after a restart."""
        if not callable(setup):
            raise InvalidArgumentError(f"per_worker takes a function with no arguments, not {setup!r}")
        return PerWorker(setup)

    def schedule(self, step: Callable[..., Any], *args: Any) -> Future[Any]:
        """Returns at once. The future gives `step(*args)` with its tensors fetched, once its updates are applied."""
        if not callable(step):
            raise InvalidArgumentError(f"a step must be a function, not {step!r}")
        self._context.check_open()
        entry = _Step(step, snapshot(args))
        with self._lock:
            self._wake()  # First, so that Ctrl-C leaves no step without a dispatcher. It then waits for the lock.
            self._scheduled += 1
            self._waiting.append(entry)
        return entry.future

    def map(self, step: Callable[[Any], Any], items: Iterable[Any], *, progress: bool = False) -> list[Any]:
        """Schedules `step(item)` for each item, joins, and returns the results in order."""
        self._check_outside_steps()
        futures = [self.schedule(step, item) for item in items]
        self.join(progress=progress)
        return [future.result() for future in futures]

    def join(self, timeout: float | None = None, *, progress: bool = False) -> None:
        """Waits for every step, and raises the first error among them since the last join. `progress` shows a bar."""
        self._check_outside_steps()
        deadline, start = deadline_in(timeout), self._finished
        with contextlib.ExitStack() as stack:
            bar = stack.enter_context(new_bar(total=self._scheduled - start, unit="step")) if progress else None

            def done() -> bool:
                finished = self._finished
                if bar is not None:
                    bar.total = self._scheduled - start
                    bar.update(finished - start - bar.n)
                return finished == self._scheduled

            if not self._progress.wait(done, deadline):
                raise timed_out([f"/job:{self._job}"])
        with self._lock:
            error, self._error = self._error, None
        if error is not None:
            raise error

    def _check_outside_steps(self) -> None:
        if hasattr(self._thread, "in_step"):
            raise FailedPreconditionError(
                "a step, or its future's callback, called join or map, which would wait for that very step. "
                "Use schedule there, and join outside"
            )

    def _workers(self) -> list[Session]:
        return [session for session in self._context.sessions if parse_task(session.task)[0] == self._job]

    def _wake(self) -> None:
        if not self._dispatching:
            start_thread(self._dispatch, "farhand-coordinator")  # If Ctrl-C comes now, a second one does no harm.
            self._dispatching = True
        self._state.notify()

    def _dispatch(self) -> None:
        try:
            self._hand_out()
        except Exception as error:
            with self._lock:
                stranded, self._waiting, self._dispatching = self._waiting, deque(), False
            for step in stranded:
                self._fail(step, bug("the coordinator", error))

    def _hand_out(self) -> None:
        notice = 0.0
        while True:
            with self._lock:
                # Dropped here, since there may never be a worker to find out that they were cancelled.
                while self._waiting and self._waiting[0].future.cancelled():
                    self._waiting.popleft().future.set_running_or_notify_cancel()
                    self._count(None)
                if not self._waiting:
                    self._dispatching = False
                    return
                alive = [session for session in self._workers() if session.up]
                # A step that has lost a worker runs alone, so that if it is the cause, it takes no other with it.
                weight = self._in_flight if self._waiting[0].losses else 1
                free = [session for session in alive if self._load[session] + weight <= self._in_flight]
                if not free and not self._context.closed:
                    if alive:
                        notice = 0
                    elif time.monotonic() > notice:
                        notice = time.monotonic() + _NOTICE_EVERY
                        _log.warning("no task of job %r is alive; waiting with %d steps", self._job, len(self._waiting))
                    self._state.wait(_LOOK_AGAIN)
                    continue
                step, worker = self._waiting.popleft(), min(free, key=self._load.__getitem__, default=None)
                if worker is not None:
                    self._load[worker] += weight
            if worker is None:
                self._fail(step, FailedPreconditionError(self._context.closed))
            else:
                self._start(step, worker, weight)

    def _start(self, step: _Step, worker: Session, weight: int) -> None:
        try:
            threading.Thread(target=self._run, args=(step, worker, weight), name="farhand-step", daemon=True).start()
        except RuntimeError as error:
            with self._lock:
                self._load -= Counter({worker: weight})
            self._fail(step, ResourceExhaustedError(f"no thread can be started for a step: {error}"))

    def _run(self, step: _Step, worker: Session, weight: int) -> None:
        self._thread.in_step = True
        try:
            if step.losses or step.future.set_running_or_notify_cancel():
                step.future.set_result(attempt(step.function, step.args, worker))
            self._count(None)
        except WorkerLostError as lost:
            self._retry(step, worker, lost)
        except BaseException as error:
            for failed in (
                step,
                *(self._take_fellows(step, error.task) if isinstance(error, UnavailableError) else ()),
            ):
                self._fail(failed, error)
        finally:
            with self._lock:
                self._load -= Counter({worker: weight})
                self._state.notify()

    def _retry(self, step: _Step, worker: Session, lost: WorkerLostError) -> None:
        step.losses += 1
        if step.losses >= self._max_tries:
            name = getattr(step.function, "__name__", "a step")
            problem = f"{name} was given up after losing its worker in each of {step.losses} tries. It may be the cause"
            return self._fail(step, TaskLostError(f"{problem}. The last time: {lost.__cause__}", task=worker.task))
        _log.info("running a step again, since %s", lost.__cause__)
        with self._lock:
            self._waiting.appendleft(step)
            self._wake()

    def _take_fellows(self, failed: _Step, task: str | None) -> list[_Step]:
        """The waiting steps that would each redial `task`, only to fail in the same way."""
        through_arguments = failed.is_given_data_on(task)
        taken, kept = [], deque[_Step]()
        with self._lock:
            for step in self._waiting:
                if step.function == failed.function and (not through_arguments or step.is_given_data_on(task)):
                    taken.append(step)
                else:
                    kept.append(step)
            self._waiting = kept
        return taken

    def _fail(self, step: _Step, error: BaseException) -> None:
        if started := step.future.running() or step.future.set_running_or_notify_cancel():
            step.future.set_exception(error)
        self._count(error if started else None)

    def _count(self, error: BaseException | None) -> None:
        with self._lock:
            self._error = self._error or error
            self._finished += 1
        self._progress.notify()
