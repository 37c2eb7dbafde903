"""Runs one op on a pool's values, by the algorithm that its plan names."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand.ops import sharding
from farhand.ops.base import REGISTRY, Meta, Op, meta
from farhand.ops.layouts import Cuts
from farhand.ops.sharding import Call, Plan
from farhand.worker.fusion.node import Node
from farhand.worker.pool import layout
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import Team


class Job(NamedTuple):
    team: Team
    call: Call
    plan: Plan
    operands: list[Any]  # Parts, whole arrays and scalars.
    may_wait: bool = False  # Whether its result may be a deferred part, or `Owed`.
    once: Callable[[Callable[[], Any]], Any] = operator.call  # Makes a call that a replay must not make again.

    @property
    def op(self) -> Op:
        return self.call.op

    @property
    def attrs(self) -> dict[str, Any]:
        return self.call.attrs

    @property
    def result(self) -> Meta:
        known = self.call.results[0]
        assert known is not None
        return known


class Owed(NamedTuple):
    """The result of an op that combines blocks: a sink for this task's, and what then talks with the others."""

    sink: Node
    finish: Callable[[], Any]
    again: Callable[[list[Any]], Owed] | None = None  # The same op's, from other inputs that are cut alike.
    cuts: Cuts = ()

    def result(self, team: Team) -> Any:
        team.backlog.force(self.sink)
        self.sink.check()
        return self.finish()


Algorithm = Callable[[Job], Any]
ALGORITHMS: dict[str, Algorithm] = {}


def algorithm(*names: str) -> Callable[[Algorithm], Algorithm]:
    """Registers a function that gives an op's result, or a list of them, in any layout."""

    def register(function: Algorithm) -> Algorithm:
        ALGORITHMS.update(dict.fromkeys(names, function))
        return function

    return register


def describe(team: Team, op: Op, operands: Sequence[Any], attrs: dict[str, Any], known: Sequence[Any] = ()) -> Call:
    """`known` has the client's Metas, whose strides say in which order NumPy would take the elements."""
    given = [meta(x.shape, x.dtype) if isinstance(x, Part | np.ndarray) else x for x in operands]
    given = [x if theirs is None else theirs for x, theirs in zip(given, known or [None] * len(given), strict=True)]
    inferred: Any = [(None, None)] if op.infer is None else op.infer(*given, **attrs)
    pairs = inferred if isinstance(inferred, list) else [inferred]
    results = [None if shape is None else meta(tuple(map(int, shape)), np.dtype(dtype)) for shape, dtype in pairs]
    return Call(op, given, list(map(axis_of, operands)), attrs, results, team.options)


def axis_of(value: Any) -> int | None:
    """A variable's handle counts as its content."""
    axis: int | None = getattr(getattr(value, "cell", value), "axis", None)
    return axis


def perform(job: Job) -> list[Any]:
    found = ALGORITHMS[job.plan.algorithm](job)
    if type(found) is Owed:
        owed = _conforming(job, found)
        return [owed] if job.may_wait else owed.result(job.team)
    results = _conformed(job, found)
    for x in () if job.may_wait else results:
        if type(x) is Part:
            x.compute()
    return results


def _conforming(job: Job, owed: Owed) -> Owed:
    _, finish, again, cuts = owed
    repeat = again and (lambda inputs: _conforming(job, again(inputs)))
    return Owed(owed.sink, lambda: _conformed(job, finish()), repeat, cuts)


def _conformed(job: Job, found: Any) -> list[Any]:
    results = found if isinstance(found, list) else [found]
    if job.plan.algorithm == "variable":
        return results
    if job.plan.algorithm == "view":
        results = [layout.dense(job.team, x) if type(x) is Part else x for x in results]
    if job.plan.algorithm not in ("whole", "gather") and not (job.op.view or job.op.in_place):
        # Which task a term came from may show in the order of the axes in memory, and that in how later sums round.
        results = [x if type(x) is Part else np.asarray(x, order="C") for x in results]
    return [layout.conform(job.team, x, axis) for x, axis in zip(results, job.plan.results, strict=True)]


def run(team: Team, name: str, /, *operands: Any, **attrs: Any) -> Any:
    """Another op, as a step of an algorithm."""
    call = describe(team, REGISTRY[name], operands, attrs)
    results = perform(Job(team, call, sharding.plan(call), list(operands)))
    return results[0] if len(results) == 1 else results


@algorithm("whole", "gather")
def _on_every_task(job: Job) -> Any:
    team, op = job.team, job.op
    if op.in_place:
        return team.agreed(lambda: op.compute(np, team.store.writable(job.operands), *job.operands[1:], **job.attrs))
    operands = [layout.gather(team, x) for x in job.operands]
    if op.view:
        return op.compute(np, *operands, **job.attrs)
    team.store.reserve(sum(result.nbytes for result in job.call.results if result is not None), at_once=True)
    return team.agreed(lambda: op.compute(np, *operands, **job.attrs))


@algorithm("resplit")
def _resplit(job: Job) -> Any:
    [x], axis = job.operands, job.attrs["axis"]
    if type(x) is not Part or axis is None:
        return x
    return layout.align(job.team, x, axis, job.team.default_cuts(x.shape[axis]))
