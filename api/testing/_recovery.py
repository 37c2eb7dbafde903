"""Runs a program again and again, with a kill at another op each time."""

from __future__ import annotations

import contextlib
import random
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from farhand.client.context import Context, connect
from farhand.cluster.launch.injection import Injection, disarm
from farhand.cluster.launch.local import LocalCluster, ended_tasks
from farhand.cluster.specs.description import describe
from farhand.protos import errors
from farhand.testing._arguments import whole_number
from farhand.testing._results import Result, captured, difference

Program = Callable[[Context], Any]

# A run hangs if it takes this many times as long as the clean one, and these seconds more to notice and repair a loss.
_SLOWDOWN, _ALLOWANCE = 10, 20.0


class _Point(NamedTuple):
    task: str
    after_ops: int

    def __str__(self) -> str:
        return f'cluster.inject("{self.task}", "kill", after_ops={self.after_ops})'


def check_recovery(program: Program, jobs: Mapping[str, int], *, points: int | None = 20, seed: int = 0) -> None:
    """Runs `program(ctx)` on a new `LocalCluster(jobs)` with no fault, and then once for each point with a kill there.

    A point is an op on one task. `seed` chooses `points` of them, spread over the run and the tasks, and `None` takes
    all. The program returns tensors, variables, arrays or numbers, nested in any way. If a run's result differs in any
    bit, or it raises or hangs, an `AssertionError` gives the `inject` call that repeats it. What the run with no fault
    raises is passed on. It warns of points that their runs never reached.
    """
    if not callable(program):
        raise errors.InvalidArgumentError(f"the program must be a function that takes a context, not {program!r}")
    if points is not None and whole_number("points", points) < 1:
        raise errors.InvalidArgumentError(f"points must be at least 1, or None for every op, not {points!r}")
    chance = random.Random(whole_number("seed", seed))
    with LocalCluster(jobs) as cluster:
        began = time.monotonic()
        with connect(cluster) as ctx:
            expected = _start(program, ctx).result()
            with contextlib.suppress(errors.FailedPreconditionError):  # The program may have closed it.
                ctx.sync()
        limit = _SLOWDOWN * (time.monotonic() - began) + _ALLOWANCE
        with connect(cluster) as ctx:
            counts = {task: ctx.stats(task).ops_run for task in describe(cluster.spec).tasks}
        if not (chosen := _spread(counts, points, chance)):
            raise AssertionError("the program ran no op on any task, so there is nowhere to kill it. Give it a device")
        missed = [point for point in chosen if not _check(program, cluster, point, expected, limit)]
    if missed:
        problem = (
            f"{len(missed)} of {len(chosen)} kills never landed, such as {missed[0]}, because the program ran fewer "
            "ops there than in its first run. Make it do the same in every run"
        )
        if len(missed) == len(chosen):
            raise AssertionError(problem)
        warnings.warn(problem, RuntimeWarning, stacklevel=2)


def _spread(counts: dict[str, int], points: int | None, chance: random.Random) -> list[_Point]:
    """One from each equal stretch of the run, on whichever of its tasks has had the fewest."""
    every = [_Point(task, before) for task, count in counts.items() for before in range(count)]
    every.sort(key=lambda point: (point.after_ops + 0.5) / counts[point.task])
    if points is None or points >= len(every):
        return every
    chosen: list[_Point] = []
    uses: Counter[str] = Counter()
    for index in range(points):
        stretch = every[len(every) * index // points : len(every) * (index + 1) // points]
        chosen.append(min(stretch, key=lambda point: (uses[point.task], chance.random())))
        uses[chosen[-1].task] += 1
    return chosen


def _check(program: Program, cluster: LocalCluster, point: _Point, expected: Result, limit: float) -> bool:
    """Returns whether the kill landed."""
    injection, cause = None, None
    try:
        with _fresh_context(cluster) as ctx:
            injection = cluster.inject(point.task, "kill", after_ops=point.after_ops)
            run = _start(program, ctx)
            with contextlib.suppress(TimeoutError):
                run.exception(limit)
            if not run.done():
                problem = f"the program hangs: it had not finished after {limit:.0f} s"
            elif (cause := run.exception()) is not None:
                problem = f"the program raised {type(cause).__name__}: {cause}"
            elif changed := difference(expected, run.result()):
                problem = f"the result differs: {changed}"
            else:
                return _has_landed(injection, ctx, point.task)
            raise _failure(problem, point, injection) from cause
    except errors.Error as error:
        if injection is None:
            raise
        raise _failure(f"closing the context raised {type(error).__name__}: {error}", point, injection) from error


def _failure(problem: str, point: _Point, injection: Injection) -> AssertionError:
    if not injection.fired:
        return AssertionError(f"{problem}\nThe kill of {point} had not landed, so runs differ even with no fault.")
    return AssertionError(f"{problem}\nTo repeat it, call this just before the program, on a new cluster:\n    {point}")


def _has_landed(injection: Injection, ctx: Context, task: str) -> bool:
    if not injection.fired:
        # The op may be one that the result did not wait for, and the program may have closed its context.
        with contextlib.suppress(errors.TaskLostError, errors.FailedPreconditionError):
            ctx.stats(task)
    disarm(injection)
    return injection.fired


def _fresh_context(cluster: LocalCluster) -> Context:
    """Starting a process is most of a point's cost, so only those that have died or kept a value are replaced."""
    for task in ended_tasks(cluster):
        cluster.restart(task)
    with connect(cluster) as ctx:
        used = [task for task in describe(cluster.spec).tasks if ctx.stats(task).live_tensors]
    for task in used:
        cluster.restart(task)
    return connect(cluster)


def _start(program: Program, ctx: Context) -> Future[Result]:
    """On a thread of its own, which can be left behind if it hangs."""
    outcome: Future[Result] = Future()

    def run() -> None:
        try:
            with ctx.as_current():
                outcome.set_result(captured(program(ctx)))
        except BaseException as error:  # pytest's own failures are no `Exception`.
            outcome.set_exception(error)

    threading.Thread(target=run, name="farhand-program", daemon=True).start()
    return outcome
