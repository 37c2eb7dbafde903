"""A session's part in pools: the instructions that concern them."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from farhand.ops.devices import on_host
from farhand.ops.layouts import Options
from farhand.protos import pools, wire
from farhand.protos.errors import Error, Failure
from farhand.protos.instructions import Adopt, Amend, Export, JoinPool, Keep, LeavePool, Replay, Restore
from farhand.protos.pools import BROKEN
from farhand.worker.execution.executor import Executor
from farhand.worker.pool import layout, outside
from farhand.worker.pool.part import Part
from farhand.worker.pool.performer import Performer, Seat
from farhand.worker.pool.post import TeamPost
from farhand.worker.pool.recovery import keeping
from farhand.worker.pool.recovery.shelf import Shelf
from farhand.worker.pool.team import Team
from farhand.worker.storage import variables
from farhand.worker.storage.memory import total_bytes
from farhand.worker.storage.spare import SPARE
from farhand.worker.transfers.mail import Mail


class Member:
    """It belongs to whoever runs the session's batches."""

    def __init__(
        self, executor: Executor, mail: Mail, notify: Callable[[Any], None], on_shedding: Callable[[], None]
    ) -> None:
        self._executor, self._store, self._mail = executor, executor.store, mail
        self._notify, self._on_shedding, self._faults = notify, on_shedding, executor.store.task.faults
        self._performer = Performer(executor, mail, notify)
        self._seats: dict[int, Seat] = {}
        self._shelves: dict[int, Shelf] = {}  # By pool.
        self.queries: dict[str, Callable[..., Any]] = {
            "pool_progress": self._progress,
            "pool_stock": lambda pool: self._shelves[pool].stock(),
            "pool_reaches": mail.reaches,
        }
        executor.handlers |= {
            wire.JOIN_POOL: self.join,
            wire.LEAVE_POOL: self._leave,
            wire.RUN_ON_POOL: lambda order: self._performer.run(self._seats[order.team], order),
            wire.ADOPT: self._adopt,
            wire.EXPORT: self._export,
            wire.AMEND: self._amend,
            wire.SPOIL: lambda order: self._store.put(order.handle, order.failure),
            wire.KEEP: self._keep,
            wire.RESTORE: self._restore,
            wire.RELEASE: lambda order: self._shelves[order.pool].release(order.keep, order.handle),
            wire.REPLAY: self._replay,
        }

    def join(self, order: JoinPool) -> None:
        size, options, store = len(order.serials), Options(*order.options), self._store
        if not (0 <= order.team < wire.MAX_TEAMS and 0 <= order.rank < size <= wire.MAX_MEMBERS and options.blocks > 0):
            raise ValueError("a pool's number, size or options are out of range")
        if order.pool not in self._shelves:
            self._shelves[order.pool] = shelf = Shelf(self._on_shedding)
            store.memory.reserves.add(shelf)
        owner = variables.TaskContext(store.task, store)  # Its failed updates end with the team.
        owner.in_doubt = self._executor.owner.in_doubt
        post = TeamPost(self._mail, order.team, order.serials, order.rank)
        team = Team(order.rank, size, options, order.alike, post, owner, backlog := self._executor.backlog)
        self._seats[order.team] = Seat(
            order.team, team, post, self._shelves[order.pool], order.heals, seconds=-backlog.seconds
        )

    def close(self) -> None:
        self._store.memory.reserves.difference_update(self._shelves.values())
        self._shelves.clear()
        self._seats.clear()

    def _leave(self, order: LeavePool) -> None:
        seat = self._seats.pop(order.team)
        self._mail.end([order.team])
        keeping.salvage(seat.team, seat.shelf, order.keep, order.handles, seat.heals)
        for handle in order.handles:
            self._store.free(handle)

    def _progress(self, team: int, depth: int) -> tuple[Any, ...]:
        seat, backlog = self._seats[team], self._executor.backlog
        if depth == pools.FINISHED:
            backlog.finish()
        elif depth == pools.SETTLED:
            backlog.settle()
        memory = self._store.memory
        copies = 0 if memory.limit is None else sum(total_bytes(reserve.copies()) for reserve in tuple(memory.reserves))
        return tuple(
            pools.Progress(seat.seconds + backlog.seconds, seat.keeping, memory.room + copies, backlog.has_work)
        )

    def _adopt(self, order: Adopt) -> None:
        seat, rows = self._seats[order.team], self._store.get(order.rows)
        try:
            if type(rows) is not Failure:
                team = seat.team
                rows = outside.as_if_sent(team, on_host(rows))
                if order.axis is not None:
                    cuts = team.default_cuts(order.shape[order.axis])
                    rows = Part(tuple(order.shape), rows.dtype, order.axis, cuts, [(team.span(cuts)[0], rows)])
        except Exception as error:  # It may be an accelerator's.
            self._mail.count_failed_copy()
            rows = self._performer.failure(error, "to_device", order.site)
        if self._performer.is_over(seat, is_cancelled=type(rows) is Failure and rows.kind == "CancelledError"):
            rows = BROKEN
        elif type(rows) is Failure:
            self._notify((pools.FAILED, seat.number, order.position, rows))
        self._store.put(order.output, rows)

    def _export(self, order: Export) -> None:
        x = self._store.get(order.handle)
        try:
            if type(x) is Part and self._store.memory.spills and len(x.arrays) > 1:
                x = layout.joined(self._store.memory, x)
            elif type(x) is Part:
                self._store.reserve(sum(array.nbytes for array in x.arrays) if len(x.arrays) > 1 else 0)
                start, stop = (x.starts[0], x.starts[-1] + x.arrays[-1].shape[x.axis]) if x.arrays else (0, 0)
                x = self._store.memory.track(x.rows(start, stop))
        except (Error, MemoryError) as error:
            x = self._performer.failure(error, "to_device", order.site)
        self._store.put(order.output, x)

    def _amend(self, order: Amend) -> None:
        self._seats[order.team].team.owner.forgive(order.failure)
        variable = self._store.get(order.handle)
        if type(variable) is variables.Handle and variable.cell.container in order.containers:
            variable.cell.end(variables.RESET.format(variable.cell.container))

    def _keep(self, order: Keep) -> None:
        seat, began = self._seats[order.team], time.perf_counter()
        failure = self._together(seat, lambda: keeping.keep(seat.team, seat.shelf, order))
        if failure is not BROKEN:
            seat.shelf.passed = order.keep
            seat.shelf.last_call.forget(order.handles)
            if failure is not None:
                self._notify((pools.NO_ROOM, seat.number, order.keep))
        seat.keeping += time.perf_counter() - began

    def _restore(self, order: Restore) -> None:
        seat = self._seats[order.team]
        with self._store.memory.overdrawing(seat.replay is not None and seat.replay.fits):
            failure = self._together(seat, lambda: keeping.restore(seat.team, seat.shelf, order.items))
        if failure is not None:
            for _, handle in order.items:
                self._store.put(handle, failure)

    def _together(self, seat: Seat, work: Callable[[], None]) -> Failure | None:
        """Runs what moves data for recovery, and gives its failure."""
        if self._mail.has_ended(seat.number):
            return BROKEN
        failure, self._mail.is_for_recovery = None, True
        try:
            work()
        except Exception as error:
            SPARE.spend_on(error)
            failure = Failure.of(error, self._store.task.name)
            if self._performer.is_over(seat, heals=True):
                return BROKEN
            seat.post.fail(failure)
        finally:
            self._mail.is_for_recovery = False
        seat.post.end_op()
        return failure

    def _replay(self, order: Replay) -> None:
        seat = self._seats[order.team]
        seat.replay = order if order.items is not None else None
        seat.shelf.hold_firm(order.items or ())
        if order.items is not None or self._mail.has_ended(order.team):
            return
        seat.shelf.last_call.forget()
        if order.is_recovery:
            self._executor.counters.pool_recoveries += 1
            try:
                self._faults.during("replay")
            except Error:
                return  # There is no op to fail.
