"""One try of one step on one worker."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from farhand.client import scope, tree
from farhand.client.fetch import fetch
from farhand.client.session import Session
from farhand.client.transaction import Transaction
from farhand.cluster.device import Device
from farhand.protos.errors import InvalidArgumentError, TaskLostError, UnavailableError


class PerWorker:
    """An argument that stands for `setup()`'s result on whichever worker runs the step."""

    def __init__(self, setup: Callable[[], Any]) -> None:
        self._setup = setup
        self._locks: dict[str, threading.Lock] = {}  # Each guards its task's entry below.
        self._results: dict[str, tuple[Session, Any]] = {}

    def _on(self, worker: Session) -> Any:
        with self._locks.setdefault(worker.task, threading.Lock()):
            entry = self._results.get(worker.task)
            if entry is None or entry[0] is not worker:
                entry = self._results[worker.task] = worker, self._setup()
            return entry[1]

    def __repr__(self) -> str:
        return f"<per worker: {getattr(self._setup, '__name__', self._setup)}>"


class WorkerLostError(Exception):
    """The step changed nothing, and may run again. Its cause says why."""


def attempt(step: Callable[..., Any], args: tuple[Any, ...], worker: Session) -> Any:
    """The step's fetched result, with its updates applied."""
    transaction, copies_failed = Transaction(), worker.copy_epoch
    stand_ins = [leaf for leaf in tree.leaves(args) if isinstance(leaf, PerWorker)]

    def own(argument: Any) -> Any:
        if not any(isinstance(leaf, PerWorker) for leaf in tree.leaves(argument)):
            return argument
        return tree.map_leaves(lambda leaf: leaf._on(worker) if isinstance(leaf, PerWorker) else leaf, argument)

    with scope.overriding(context=worker.context, device=Device(worker.task)):
        try:
            arguments = [own(argument) for argument in args]
            with scope.overriding(holder=transaction.hold):
                result = step(*arguments)
            result = fetch(result)
            transaction.prepare()
        except (TaskLostError, InvalidArgumentError) as error:
            if not _is_the_workers_fault(error, worker):
                raise
            if worker.copy_epoch != copies_failed:  # What the setup made may be among what failed.
                for stand_in in stand_ins:
                    stand_in._results.pop(worker.task, None)
            raise WorkerLostError from error
        transaction.commit()
    return result


def _is_the_workers_fault(error: TaskLostError | InvalidArgumentError, worker: Session) -> bool:
    if worker.closed:
        return False
    if isinstance(error, InvalidArgumentError):
        return bool(worker.gone) and "unknown device" in str(error)
    if not worker.up:
        return True
    # With both ends in reach now, it was a link between them that failed, or the worker has just come back.
    blamed = worker.context.links.get(error.task or "")
    return isinstance(error, UnavailableError) and blamed is not None and blamed.session.up
