"""Seeded faults that land on a local cluster while a block runs."""

from __future__ import annotations

import math
import random
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Self, cast

from farhand.client.dispatch import scope
from farhand.client.pool.pool import Pool
from farhand.client.threads.waiting import seconds
from farhand.cluster.launch.control import poll
from farhand.cluster.launch.injection import Plan, disarm
from farhand.cluster.launch.local import CLIENT, LocalCluster, arm
from farhand.cluster.specs.description import describe
from farhand.protos import errors
from farhand.testing._arguments import whole_number

if TYPE_CHECKING:
    from farhand.client.connection.state import ContextState

_KINDS = ("kill", "pause", "partition", "cut off", "transfer", "snapshot")
_USUAL_TIMEOUT = 10.0  # `connect`'s, for when no context is open.
_SETTLE_LIMIT = 120.0  # Beyond the failure timeout.
_SETTLE_SLICE = 5.0


class _Fault(NamedTuple):
    kind: str
    task: str
    other: str
    length: float  # In seconds.


def chaos(cluster: LocalCluster, *, seed: int, every: float = 1.0) -> Chaos:
    """A `with` block during which faults land on `cluster`, one at a time, with about `every` seconds of calm between.

    They are kills, also in mid-transfer and mid-snapshot, pauses, and partitions between tasks or from the client.
    Each is undone, and the pools of the cluster's open contexts have settled, before the next one and before the block
    ends. The same seed gives the same faults in the same order. An exception that leaves the block gets a note with the
    seed and the log.
    """
    if not isinstance(cluster, LocalCluster):
        raise errors.InvalidArgumentError(f"chaos takes a LocalCluster, not {cluster!r}")
    if (every := seconds("every", every, positive=True)) == math.inf:
        raise errors.InvalidArgumentError("every must be a finite number of seconds")
    return Chaos(cluster, whole_number("seed", seed), every)


class Chaos:
    """What `fh.testing.chaos` gives."""

    # Its thread writes `_log`, `_missed` and `_error`, and the block's thread the rest.

    def __init__(self, cluster: LocalCluster, seed: int, every: float) -> None:
        self._cluster, self._seed, self._every = cluster, seed, every
        self._log: list[str] = []
        self._missed: list[int] = []
        self._error: Exception | None = None
        self._ending = threading.Event()
        self._failed = False
        self._thread = threading.Thread(target=self._run, name="farhand-chaos", daemon=True)

    @property
    def log(self) -> list[str]:
        """One line for each fault that has landed, in order. The list grows while the block runs."""
        return self._log

    @property
    def missed(self) -> list[int]:
        """The positions in `log` of the kills that waited in vain for a transfer or a snapshot, and landed without."""
        return self._missed

    def __enter__(self) -> Self:
        """Starts the faults."""
        if self._thread.ident is not None:
            raise errors.FailedPreconditionError("this block has been used. Call fh.testing.chaos again")
        self._thread.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Undoes the present fault. It raises if one could not be undone, or a pool did not settle."""
        self._failed = error is not None
        self._ending.set()
        self._thread.join()
        if error is not None and self._error is not None:
            error.add_note(f"The faults had stopped, with {type(self._error).__name__}: {self._error}")
        if (failure := error or self._error) is not None:
            lines = "".join(f"\n  {number}. {line}" for number, line in enumerate(self._log, 1)) or " none"
            failure.add_note(f"The faults of chaos(cluster, seed={self._seed}, every={self._every:g}):{lines}")
            if error is None:
                raise failure

    def _run(self) -> None:
        chance = random.Random(self._seed)
        kinds: list[str] = []
        try:
            while not self._ending.wait(self._every * chance.uniform(0.5, 1.5)):
                kinds = kinds or chance.sample(_KINDS, len(_KINDS))  # So that a short run meets every kind too.
                if tasks := list(describe(self._cluster.spec).tasks):
                    self._land(self._draw(chance, kinds.pop(), tasks))
                    self._settle()
        except Exception as error:
            self._error = error

    def _draw(self, chance: random.Random, kind: str, tasks: list[str]) -> _Fault:
        task = chance.choice(tasks)
        other = chance.choice([other for other in tasks if other != task] or [CLIENT])
        timeout = self._failure_timeout()
        if kind not in ("pause", "partition", "cut off"):
            length = chance.uniform(0, min(timeout, self._every))
        elif chance.random() < 1 / 3:
            length = chance.uniform(1.1, 1.3) * timeout
        else:
            length = chance.uniform(0.1, 1) * min(timeout, 2 * self._every)
        return _Fault(kind, task, CLIENT if kind == "cut off" else other, length)

    def _land(self, fault: _Fault) -> None:
        cluster, (kind, task, other, length) = self._cluster, fault
        if kind == "pause":
            cluster.pause(task)
            self._hold(f"pause {task} for {length:.2f} s", length, lambda: cluster.resume(task))
        elif kind in ("partition", "cut off"):
            cluster.partition(task, other)
            self._hold(f"partition {task} from {other} for {length:.2f} s", length, cluster.heal)
        elif kind == "kill" or self._await_moment(task, kind):
            cluster.kill(task)
            moment = "" if kind == "kill" else f" in its next {kind} or else after {self._every:g} s"
            self._hold(
                f"kill {task}{moment}, and restart it {length:.2f} s later", length, lambda: cluster.restart(task)
            )

    def _await_moment(self, task: str, phase: str) -> bool:
        """Returns whether the task has been killed in that phase, or else should be killed now."""
        injection = arm(self._cluster, task, Plan("kill", during=phase))
        poll(lambda: injection.fired or self._ending.is_set(), self._every)
        disarm(injection)
        if injection.fired:
            return True
        if self._ending.is_set():
            return False
        self._missed.append(len(self._log))
        return True

    def _hold(self, line: str, length: float, undo: Callable[[], None]) -> None:
        self._log.append(line)
        self._ending.wait(length)
        undo()

    def _contexts(self) -> list[ContextState]:
        """The token tells them, whether they follow the cluster or were given its addresses."""
        return [state for state in tuple(scope.open_contexts) if state.dialer.access.token == self._cluster.token]

    def _failure_timeout(self) -> float:
        return max((state.dialer.failure_timeout for state in self._contexts()), default=_USUAL_TIMEOUT)

    def _settle(self) -> None:
        deadline = time.monotonic() + self._failure_timeout() + _SETTLE_LIMIT
        for state in self._contexts():
            while not (self._failed or state.closed):
                try:
                    _settle_context(state)
                    break
                except (errors.TaskLostError, errors.DeadlineExceededError) as error:
                    if time.monotonic() > deadline:
                        raise errors.DeadlineExceededError(f"a pool did not settle after a fault: {error}") from error
                    time.sleep(0.05)
                except errors.FailedPreconditionError:
                    if not state.closed:
                        raise


def _settle_context(state: ContextState) -> None:
    for link in state.links.values():
        if not link.session.up:  # One that does not follow the cluster has not been told that the task is back.
            state.is_alive(link)
    for pool in tuple(state.pools.values()):
        cast(Pool, pool.device).settle(_SETTLE_SLICE)
