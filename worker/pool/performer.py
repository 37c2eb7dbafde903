"""Runs a team's ops on one member, or puts them off, and sees to their failures.

In a pool that heals, a member that misses a peer's letter *breaks*: it says so ahead of any further answer, and skips
the rest of the team's work. So a loss never shows in a value. The client then forms a new team, and replays.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from farhand.protos import pools, wire
from farhand.protos.errors import CancelledError, Error, FailedInputError, Failure, NotFoundError
from farhand.protos.instructions import Replay, RunOnPool
from farhand.protos.pools import BROKEN
from farhand.worker.execution.executor import UNKNOWN_OP, Executor, cancelled, settle
from farhand.worker.fusion.node import Node, Origin
from farhand.worker.monitoring.profile import now
from farhand.worker.pool import calls
from farhand.worker.pool.fused import shortcuts
from farhand.worker.pool.jobs import Owed
from farhand.worker.pool.part import Part
from farhand.worker.pool.post import TeamPost
from farhand.worker.pool.recovery.shelf import Shelf
from farhand.worker.pool.team import Team
from farhand.worker.storage import promises, variables
from farhand.worker.storage.spare import SPARE
from farhand.worker.transfers.mail import Mail

_MAX_SHORTCUTS = 1024
_DEFERRED: list[Any] = []


@dataclasses.dataclass
class Seat:
    """This session in one team."""

    number: int
    team: Team
    post: TeamPost
    shelf: Shelf
    heals: bool
    replay: Replay | None = None
    seconds: float = 0.0  # Spent on its ops, less what the session's backlog has counted.
    keeping: float = 0.0
    shortcuts: dict[bytes, tuple[calls.Known, Any]] = dataclasses.field(default_factory=dict)  # By call.

    def remember(self, call: bytes, known: calls.Known, way: Any) -> None:
        if len(self.shortcuts) >= _MAX_SHORTCUTS:
            self.shortcuts.clear()
        if len(call) <= wire.KIB:
            self.shortcuts[call] = known, way


class Performer:
    """It belongs to whoever runs the session's batches."""

    def __init__(self, executor: Executor, mail: Mail, notify: Callable[[Any], None]) -> None:
        self._executor, self._store, self._mail = executor, executor.store, mail
        self._notify, self._faults = notify, executor.store.task.faults

    def run(self, seat: Seat, order: RunOnPool) -> None:
        executor, backlog = self._executor, self._executor.backlog
        is_plain = order.failure is None and not (executor.skipping or executor.recorder)
        if (shortcut := seat.shortcuts.get(order.call)) and is_plain and self._take_shortcut(seat, order, *shortcut):
            return None
        known = shortcut[0] if shortcut else calls.decode(order.call, seat.team)
        if not shortcut and (kernel := shortcuts.kernel_of(known)) is not None:
            seat.remember(order.call, known, kernel)
        may_wait = is_plain and not self._mail.has_ended(order.team) and calls.may_wait(seat.team, known, order)
        if not may_wait:
            backlog.make_way(known.call and known.call.op, known.nbytes >= wire.MIB)
        if self._mail.has_ended(order.team):
            backlog.settle()
            return self._skip(known, order)
        operands = calls.operands_of(seat.team, known, order, may_wait)
        inherited = next((x for x in operands if type(x) is Failure), None)

        def perform() -> list[Any]:
            try:
                results = self._perform(seat, known, order, operands, order.failure or inherited, may_wait)
            except BaseException:
                backlog.settle()
                raise
            else:
                if may_wait and self._defer(seat, known, order, operands, results[0]):
                    return _DEFERRED
            finally:
                operands.clear()
            backlog.settle()
            return results

        self._conclude(seat, known, order, perform, inherited)

    def _take_shortcut(self, seat: Seat, order: RunOnPool, known: calls.Known, way: Any) -> bool:
        """Returns whether it could. If not, the general way does the op or finds its failure."""
        store, backlog = self._store, self._executor.backlog
        if self._faults.armed or seat.replay is not None or SPARE.spent:
            return False
        if type(way) is shortcuts.Stage:
            if self._mail.has_ended(order.team) or not backlog.admits(way.nbytes):
                return False
            if (made := way.repeat(store, order.operands)) is not None:
                try:
                    self._put_off(seat, known, order, made)
                except (Error, MemoryError):  # It has no room, which uneven cuts can hide from `admits`.
                    return False
            return made is not None
        if known.may_fuse and backlog.node_of(order.operands[0]):
            return False  # The transpose of a deferred value is put off too.
        backlog.settle()
        if store.memory.limit is not None or self._mail.has_ended(order.team):
            return False
        try:
            given = zip(known.scalars, order.operands, strict=True)
            store.resident[order.outputs[0]] = settle(way(*[x if scalar else store.resident[x] for scalar, x in given]))
        except Exception:
            return False
        seat.post.end_op()
        self._executor.counters.tally(known.name).ran += 1
        return True

    def _defer(self, seat: Seat, known: calls.Known, order: RunOnPool, operands: list[Any], result: Any) -> bool:
        """Returns whether the result is one that the backlog has taken."""
        if type(result) is not Owed and (type(result) is not Part or result.demand is None):
            return False
        sizes = calls.follows_only(seat.team, known), calls.most_bytes(seat.team, known)
        if (stage := shortcuts.stage_of(known, operands, result, *sizes)) is not None:
            seat.remember(order.call, known, stage)
        demand: Any = getattr(result, "demand", None)
        self._put_off(seat, known, order, result if type(result) is Owed else demand.node)
        return True

    def _pay(self, seat: Seat, known: calls.Known, order: RunOnPool, owed: Owed) -> None:
        if self._mail.has_ended(order.team):
            return self._skip(known, order)
        epoch = self._mail.epoch  # A later op may be running.
        self._conclude(seat, known, order, functools.partial(owed.result, seat.team), None)
        self._mail.epoch = epoch

    def _put_off(self, seat: Seat, known: calls.Known, order: RunOnPool, node: Node | Owed) -> None:
        if isinstance(node, Owed):
            pay = functools.partial(self._pay, seat, known, order, node)
            return self._executor.backlog.owe(node.sink, order.outputs, pay)
        backlog, tally = self._executor.backlog, self._executor.counters.tally(known.name)
        notify, notice = self._notify, (pools.FAILED, seat.number, order.position)

        def report(failure: Failure) -> None:
            notify((*notice, failure))

        handles = [x for scalar, x in zip(known.scalars, order.operands, strict=True) if not scalar]
        backlog.add(node, order.outputs[0], Origin(known.name, order.site, tally, report), handles)
        backlog.then(seat.post.end_op)

    def _conclude(
        self,
        seat: Seat,
        known: calls.Known,
        order: RunOnPool,
        work: Callable[[], list[Any]],
        inherited: Failure | None,
    ) -> None:
        """Does an op's work, and whatever follows from its outcome."""
        executor, post, op = self._executor, seat.post, None if known.call is None else known.call.op
        tally = executor.counters.tally("unknown" if op is None else known.name)
        began, swept = now(), executor.backlog.seconds + seat.seconds
        failure, results, self._mail.epoch = None, [], order.epoch
        try:
            results = work()
        except BaseException as error:  # A kernel's SystemExit is its own failure too.
            failure = self.failure(error, known.name, order.site)
            tally.failed += not isinstance(error, FailedInputError | CancelledError)
            if self.is_over(seat, is_cancelled=isinstance(error, CancelledError)):
                return self._skip(known, order)
            if not known.alone:
                post.fail(failure)
        seat.seconds = swept + (now() - began) / 1e9 - executor.backlog.seconds
        if results is _DEFERRED:
            return None
        if op is not None and (op.updates or op in promises.PREPARING):  # One member's promise will speak for all.
            failure = self._vote(seat, known, order, failure, results.pop() if results and op.updates else [])
            if self.is_over(seat):
                return self._skip(known, order)
        post.end_op()
        if failure is not None and not order.outputs:
            self._notify((pools.NOT_UPDATED, seat.number, order.position, failure._replace(update=True)))
        if failure is not None and (inherited is None or not order.outputs):
            self._notify((pools.FAILED, seat.number, order.position, failure))
        tally.ran += failure is None
        for handle, value in zip(order.outputs, [failure] * len(order.outputs) if failure else results, strict=True):
            executor.put(handle, value)
        if op is not None and op.in_place and order.last_use & 1:  # Whether it wrote in place may differ by task.
            self._store.put(order.operands[0], failure or results[0])
        if executor.recorder is not None:
            executor.recorder.record("op", known.name, began, order.site)

    def _perform(
        self,
        seat: Seat,
        known: calls.Known,
        order: RunOnPool,
        operands: list[Any],
        failure: Failure | None,
        may_wait: bool,
    ) -> list[Any]:
        if seat.replay is not None and seat.replay.is_recovery:
            self._executor.counters.pool_replayed_ops += 1
            self._faults.during("replay")
        if known.call is None:
            raise NotFoundError(UNKNOWN_OP.format(known.name))
        if self._executor.skipping and known.call.op is not promises.commit and order.failure is None:
            raise cancelled()
        if failure is not None:
            raise FailedInputError(failure)
        if self._faults.armed:
            self._faults.before_op(known.name)
        last_call = seat.shelf.last_call if seat.heals else None
        return calls.perform(seat.team, known, known.call, order, operands, may_wait, last_call)

    def _vote(
        self, seat: Seat, known: calls.Known, order: RunOnPool, failure: Failure | None, changes: Sequence[Any]
    ) -> Failure | None:
        """Makes the changes to a variable if every member can make its own."""
        variable, is_update = self._store.get(order.operands[0]), not order.outputs
        try:
            if (failure := seat.post.vote(failure)) is None:
                for change in changes:
                    change()
        except Exception as error:
            if failure is None:
                failure = self.failure(error, known.name, order.site)
                if is_update:  # The others may have applied it.
                    variable.cell.end(f"{variables.HALF_UPDATED}, because {failure.message}")
                    doubt = "Some of the pool's tasks may have applied the update, so the variable has been destroyed"
                    failure = failure._replace(message=f"{failure.message}. {doubt}")
        if failure is not None and is_update:
            noted = seat.team.owner.note_lost_update(variable, failure)
            if type(variable) is Failure:  # As in `Executor._fail`.
                self._store.put(order.operands[0], noted)
        return failure

    def is_over(self, seat: Seat, *, is_cancelled: bool = False, heals: bool = False) -> bool:
        """Whether the team has ended. It breaks here for a missed letter, or for a cancel of what had once been run."""
        missed = seat.post.missed if seat.heals or heals else None
        if (missed is not None or (is_cancelled and seat.replay)) and not self._mail.has_ended(seat.number):
            self._mail.end([seat.number])
            self._notify((pools.BROKE, seat.number, missed or 0))
        return self._mail.has_ended(seat.number)

    def _skip(self, known: calls.Known, order: RunOnPool) -> None:
        """Leaves no handle with content that the op should have changed."""
        handles = list(order.outputs)
        if known.call is not None:
            handles += [order.operands[index] for index in promises.rewritten(known.call.op, order.last_use)]
        for handle in handles:
            self._store.put(handle, BROKEN)

    def failure(self, error: BaseException, name: str, site: int) -> Failure:
        SPARE.spend_on(error)
        return Failure.of(error, self._store.task.name, *(() if isinstance(error, CancelledError) else (name, site)))
