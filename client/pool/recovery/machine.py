"""A pool's decisions: what its tasks are sent, when a snapshot is taken, and what follows a loss or a join.

Work, answers and the tasks' statuses go in, and orders come out. A *team* is the set of sessions that the pool has for
a time. Every change of team goes the same way:

1. The old team is dissolved. Each member shelves what it has of the values that it holds, which is the *salvage*.
2. The next team's members say what is on their shelves. If a value needs a task that is only silent, the pool *stalls*.
3. The new team restores from the shelves, makes second copies of that, and replays the steps for the rest.

A member that leaves makes a *handover* first.

A loss at any point begins again at 1. Nothing leaves a shelf before what replaces it has been confirmed.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from farhand.client.pool.recovery import rebuild
from farhand.client.pool.recovery.handover import Handover
from farhand.client.pool.recovery.log import Fact, Keep, Kind, Log, Step, is_view_of_living
from farhand.client.pool.recovery.orders import Change, Orders
from farhand.client.pool.recovery.rebuild import Action, Stock
from farhand.client.pool.recovery.roster import Roster, Status, Task
from farhand.client.pool.recovery.window import Window
from farhand.protos import wire
from farhand.protos.errors import Failure
from farhand.protos.pools import ACCEPTED, SETTLED, Progress

MAX_STRIKES = 3
_GROUP_BYTES = 32 * wire.MIB
_HEAVY = 0.002  # After one death, an op that takes this many seconds is replayed by itself.


@dataclass(frozen=True)
class Limits:
    """A snapshot is taken when the log passes one of these."""

    steps: int = 20_000
    held_bytes: int = 16 * wire.MIB
    seconds: float = 2.0
    patience: float = 8.0  # A replay may also take this many times what the snapshot would.
    outlived_bytes: int = wire.MIB  # Beyond twice what the snapshot would move.


class Machine:
    """The owner calls `advance` after whatever it has told it, and `add` only while it `is_open`."""

    def __init__(self, orders: Orders, tolerate: int, limits: Limits = Limits()) -> None:
        self._orders, self.tolerate, self._limits = orders, tolerate, limits
        self.log = Log(tolerate > 0, lambda keep, handle: orders.release(keep.members, keep.number, handle))
        self.roster, self.window = Roster(), Window(self.log)
        self.members: Sequence[int] = ()  # Empty between two teams.
        self.is_stalled = False
        self._was_busy = False  # Whether a team was dissolved with work unconfirmed.
        self.snapshots = 0
        self._change: Change | None = Change()
        self._held: dict[int, Fact] = {}  # What the team's handles stand for, once it has run what it was sent.
        self._todo: deque[Action] = deque()
        self._last_replay_mark = self._awaited_mark = self._snapshot_mark = self._join_mark = 0
        self._is_broken = self._has_retried = self._has_leavers = False
        self._attempt = 0
        self._tried: object = None
        self._outlived_floor = 0
        self._put_off_at = -math.inf  # The log's seconds when a close look last found a snapshot too dear.
        self._room = 0
        self._join_below = math.inf  # The live bytes at which there may be room for a new layout.
        self._handover = Handover(self.log, self.roster, orders)

    @property
    def is_open(self) -> bool:
        """Whether the team has every living value, and can be asked for them."""
        return self._change is None and not self.is_stalled

    @property
    def is_replaying(self) -> bool:
        return self._change is not None and bool(self.members)

    @property
    def takes_work(self) -> bool:
        return self._change is None and not self.is_stalled and self.window.has_room and not self._wants_change()

    @property
    def is_settled(self) -> bool:
        return self.is_open and not self._wants_change() and not self.window.has_keeps

    @property
    def has_work(self) -> bool:
        return self._was_busy or not self.window.is_empty

    @property
    def is_protected(self) -> bool:
        if not self.tolerate or self.is_stalled:
            return not self.tolerate
        if (change := self._change) is not None:  # Through a join, the old second copies stay until there are new ones.
            return change.was_protected and not change.is_recovery and len(self.roster.chosen) > self.tolerate
        return len(self.members) > self.tolerate and self.log.degraded.issubset(self._handover.keeps)

    def has_seen_off(self, serials: Iterable[int]) -> bool:
        """Whether it has done all that it can to do without these tasks, which are leaving."""
        return self.is_open and not (self._wants_change() and any(serial in self.members for serial in serials))

    def depends_on(self, serials: Iterable[int]) -> list[int]:
        """Those of these that hold blocks which it could not move, though it has tasks that might take them later."""
        holders = self.members or self._keepers()
        is_hopeful = bool(self.log.live and self.roster.others())
        return [x for x in serials if is_hopeful and x in holders and self.roster.status(x) is Status.UP]

    @property
    def is_cramped(self) -> bool:
        """Whether a member would leave, but the others had no room for its blocks."""
        return self._has_leavers and self._handover.has_lacked_room and bool(self.roster.leavers(self.members))

    def reconsider(self) -> None:
        """Other pools and contexts may have made room since."""
        self._handover.reconsider()

    def add(self, step: Step) -> None:
        self.snapshot_if_due()
        step.cost *= self.window.pace
        self.log.record(step)
        self._run(step)

    def free(self, handle: int) -> None:
        """Not during a replay."""
        self.log.free(handle)
        self._free(handle)

    def variables(self) -> list[int]:
        return [handle for handle, fact in self.log.live.items() if fact.is_variable]

    def mark(self, *, anyway: bool = False, depth: int = SETTLED) -> int:
        """The mark that confirms all that has been sent."""
        if anyway or self.window.is_open:
            self._orders.mark(self.window.mark(), depth)
        return self.window.last_mark

    def snapshot_if_due(self) -> None:
        log, limits = self.log, self._limits
        if self.tolerate and self.window.heard >= self._snapshot_mark:
            self._outlived_floor = min(self._outlived_floor, log.outlived)
            if (
                len(log.steps) > limits.steps
                or log.held > limits.held_bytes
                or (log.seconds > limits.seconds and self._is_replay_dear())
                or log.outlived - self._outlived_floor > limits.outlived_bytes + 2 * log.uncopied
            ):
                self.snapshot()

    def _is_replay_dear(self) -> bool:
        log, limits = self.log, self._limits
        seconds = log.seconds - self.window.guesswork
        worth = seconds / limits.patience * self.window.copy_rate  # In bytes.
        if seconds <= limits.seconds or worth <= log.uncopied or abs(seconds - self._put_off_at) < limits.seconds / 2:
            return False
        is_dear = worth > log.uncopied + log.orphaned()
        self._put_off_at = -math.inf if is_dear else seconds
        return is_dear

    def snapshot(self) -> None:
        if self._handover.is_under_way:  # It would take the handover's place on the shelves.
            return
        facts = self.log.to_snapshot()
        self.snapshots += bool(facts)
        self._keep(facts)
        self._snapshot_mark = self.mark(anyway=not facts)

    def secure(self, target: str) -> bool:
        """Works towards a log that never reads this file again, and returns whether it is there."""
        facts = self.log.depending_on(target)
        if facts and not self.window.has_keeps and not self._handover.is_under_way:
            self._keep(facts)
        return not facts

    def observe(self, tasks: Mapping[int, Task]) -> None:
        if any(task.is_leaving or serial not in self.roster.tasks for serial, task in tasks.items()):
            self._join_below = math.inf
        self.roster.tasks, self._has_leavers = tasks, any(task.is_leaving for task in tasks.values())
        self.roster.choose()

    def hear_break(self, member: int, missed: int) -> None:
        """A member of the latest team runs nothing more."""
        self._is_broken = bool(self.members)
        if missed:
            self.roster.rifts[member, missed] = None
            self.roster.choose()

    def hear_mended(self, rift: tuple[int, int]) -> None:
        self.roster.rifts.pop(rift, None)
        self.roster.choose()

    def hear_failure(self, position: int, failure: Failure) -> None:
        if (step := self.log.steps.get(position)) is not None and step.failure is None:
            step.failure = failure

    def hear_no_room(self, number: int) -> None:
        self._handover.hear_no_room(number)
        if (keep := self.log.keeps.get(number)) is not None and keep.is_whole:
            self.log.degrade([keep])

    def hear_shedding(self) -> None:
        if self.tolerate and self.log.keeps:
            self.log.degrade(self.log.keeps.values())
            self._orders.lacks_room()

    def confirm(self, mark: int, answers: Sequence[Progress]) -> None:
        was_snapshotting = self.window.heard < self._snapshot_mark
        keeps = self.window.confirm(mark, answers)
        for keep in keeps:
            self.log.secure(keep)
        self._room = min(answer.room for answer in answers)
        if was_snapshotting and self.window.heard >= self._snapshot_mark:
            self._outlived_floor = self.log.outlived
        is_short = any(keep in self.log.degraded for keep in keeps)
        if (change := self._change) is not None:
            if self._todo or self.window.heard < self._last_replay_mark:
                return
            self._change, self._was_busy, self._has_retried = None, False, False
            self.roster.veterans, is_short = self.members, bool(self.log.degraded)
            self.roster.choose()
            self._orders.changed(change)
        if not self.log.degraded:
            self._has_retried = False
        elif is_short and self._has_retried:
            self._orders.lacks_room()
        elif is_short:  # What has just been released may have been in the way.
            self._has_retried = True
            self.snapshot()

    def hear_stock(self, attempt: int, stocks: Mapping[int, tuple[int, Stock]] | None) -> None:
        """For each task, the last keep that it went on from and its shelf. None if one of them did not answer."""
        if attempt != self._attempt or self.members:
            return
        if stocks is None or self._tried != self._circumstances():
            self._tried = None
            return
        log, passed = self.log, max(last for last, _ in stocks.values())
        for fact in [x for x in log.unsecured if x.step is not None and x.step.kept_by <= passed]:
            log.cut(fact)
        chosen, limit = self.roster.chosen, self.roster.memory_limit(self.roster.chosen)
        plan = rebuild.plan(log, [stocks[serial][1] for serial in chosen], int(min(_GROUP_BYTES, limit / 16)))
        fits = limit == math.inf or plan.peak(len(chosen)) <= limit
        absent = self._keepers() - set(chosen)
        is_short = not fits or any(fact.handle not in plan.bound for fact in plan.lost)
        is_loss = not absent <= self.roster.released or (self._change is not None and self._change.is_recovery)
        if is_short and self.roster.recall(absent):
            self._tried = None
            if not is_loss:
                self._handover.put_off(chosen)
        elif is_short and any(self.roster.status(serial) is not Status.DEAD for serial in absent):
            self.is_stalled = True
        else:
            self._begin_replay(plan, fits or not absent)

    def advance(self) -> None:
        if self.members:
            self._check_team()
        elif self._has_leavers:
            self.roster.release(set(self.roster.leavers(self.roster.tasks)) - self._keepers())
        if not self.members and self._tried != self._circumstances():
            self._tried, self._attempt = self._circumstances(), self._attempt + 1
            self.is_stalled = not self.roster.chosen
            if self.roster.chosen:
                self._orders.take_stock(self.roster.chosen, self._attempt)
        if self._todo and not self.is_stalled:
            self._replay_some()

    def _keepers(self) -> set[int]:
        return {serial for keep in self.log.keeps.values() for serial in keep.members}

    def _circumstances(self) -> object:
        return self.roster.chosen, self.roster.tasks, len(self.log.live)

    def _wants_others(self) -> bool:
        chosen, members = self.roster.chosen, self.members
        return chosen != members and set(chosen) != set(members) and self.log.live_bytes < self._join_below

    def _wants_fewer(self) -> bool:
        return self._has_leavers and self._handover.is_due(self.members)

    def _wants_change(self) -> bool:
        return self._handover.is_under_way or self._wants_others() or self._wants_fewer()

    def _check_team(self) -> None:
        statuses = [self.roster.status(serial) for serial in self.members]
        if self._is_broken or any(status is not Status.UP for status in statuses):
            # With no log, what was sent to a silent task can only be waited for.
            self.is_stalled = not (self.tolerate or self._is_broken or Status.DEAD in statuses or not self.log.live)
            if not self.is_stalled:
                self._dissolve(is_loss=True)
            return
        self.is_stalled = False
        if self._change is None and self._has_leavers:
            self.roster.release(set(self.roster.leavers(self.roster.tasks)).difference(self.members))
        if self._change is None and self._wants_change():
            if not self._join_mark:
                self._join_mark = self.mark(anyway=True)
            elif not self.window.is_empty:
                self.mark()
            elif self._handover.is_refused:
                self._handover.withdraw(self.members)
                self._join_mark = 0
            elif self._handover.is_under_way:
                self._handover.finish()
                self._dissolve(is_loss=False)
            elif self._wants_fewer() and not (self._wants_others() and self.log.live_bytes > self._room):
                self._handover.begin(self.members)
                self.mark(anyway=True)
            elif self._has_room_for(self.roster.chosen):
                self._dissolve(is_loss=False)
            else:
                self._join_below, self._join_mark = self.log.live_bytes * 0.75, 0
                self._orders.cannot_grow()
        else:
            self._join_mark = 0

    def _has_room_for(self, members: Sequence[int]) -> bool:
        """A task holds a value's old rows until it has the new ones, and a new task needs room for its share."""
        facts = [fact for fact in self.log.live.values() if fact.is_split and not is_view_of_living(fact)]
        sizes = [fact.size // len(members) for fact in facts]
        limit = self.roster.memory_limit([serial for serial in members if serial not in self.members])
        must_move = bool(self.roster.leavers(self.members))
        return not sizes or ((must_move or max(sizes) <= self._room) and sum(sizes) <= limit)

    def _dissolve(self, *, is_loss: bool) -> None:
        log, change = self.log, self._change or Change(was_protected=self.is_protected)
        missing = [serial for serial in self.members if serial not in self.roster.chosen]
        change.is_recovery |= is_loss
        change.is_handover |= self._handover.is_under_way
        self._handover.end()
        change.missing |= dict.fromkeys(missing)
        change.last_team = self.members
        stretches = list(self.window.clear())
        steps = [step for stretch in stretches for step in stretch.steps]
        self._was_busy |= bool(steps)
        if any(self.roster.status(serial) is Status.DEAD for serial in missing):
            self._suspect(steps)
        for keep in (keep for stretch in stretches for keep in stretch.keeps):
            log.abandon(keep)
        for handle in [handle for handle, fact in self._held.items() if not fact.users]:
            self._free(handle)
        log.degrade(log.keeps.values())
        salvage = log.keep(self._held.values(), self.members, is_salvage=True)
        self._orders.dissolve(salvage.number, list(self._held))
        self._change, self.members, self._held, self._is_broken, self._tried = change, (), {}, False, None
        self._awaited_mark = self._snapshot_mark = self._join_mark = 0
        self._join_below = math.inf
        self._todo.clear()

    def _suspect(self, steps: Sequence[Step]) -> None:
        """A task has died, perhaps of one of these."""
        for step in steps:
            step.strikes += 1
        if len(steps) == 1 and (step := steps[0]).failure is None:
            is_last_chance = step.is_code and len(self.roster.chosen) <= 1
            if step.strikes >= MAX_STRIKES - is_last_chance:
                problem = f"{step.strikes} tasks died one after another while they ran it, so it is not tried again"
                step.failure = Failure("Error", problem, None, "", step.name, step.site)

    def _begin_replay(self, plan: rebuild.Plan, fits: bool) -> None:
        log, change = self.log, self._change
        assert change is not None
        self.members, self.is_stalled = self.roster.chosen, False
        change.missing |= {serial: None for serial in change.last_team if serial not in self.members}
        self.roster.released.difference_update(self.members)
        self._orders.form(self.members)
        self._todo += plan.actions
        for fact, keep in plan.sources.items():
            log.retain(fact, [other for other in fact.keeps if keep is not None and other.number <= keep.number])
            if keep is None and fact.step is not None:
                fact.step.kept_by = math.inf
        for fact in plan.lost:
            needed = (*fact.step.inputs, fact) if fact.step else (fact,)
            change.objects.update((fact, x) for x in needed if x.handle in plan.bound)
        for fact in log.unsecured - plan.sources.keys():
            log.cut(fact)
        for fact in plan.lost:
            failure = self._orders.give_up(fact, change)
            log.record(step := Step(None, fact.name, fact.site, (), [], [fact.handle], failure=failure))
            self._todo.append(step)
        change.lost += len(plan.lost)
        change.is_recovery |= any(not change.is_handover or fact.handle not in plan.bound for fact in plan.lost)
        if change.is_handover:  # It fell short, if anything but views has to be made again.
            change.is_recovery |= any(isinstance(x, Step) and x.kind is not Kind.CHEAP for x in plan.actions)
        items = [(keep.number, fact.handle) for fact, keep in plan.sources.items() if keep is not None]
        self._orders.replay(items, change.is_recovery, fits)
        self._replay_some()

    def _replay_some(self) -> None:
        todo, window, change = self._todo, self.window, self._change
        assert change is not None
        while todo and window.has_room and window.heard >= self._awaited_mark:
            if isinstance(action := todo[0], Step):
                # By itself, so that another death can be laid at its door.
                is_alone = action.strikes >= (1 if action.is_code or action.cost > _HEAVY else 2)
                if is_alone and not window.is_empty:
                    self._awaited_mark = self.mark()
                    return
                if action.work is not None:
                    change.replayed.add(action.position)
                self._run(action)
                self._awaited_mark = self.mark() if is_alone else 0
            elif isinstance(action, int):
                self._free(action)
            else:
                self._orders.restore([(keep.number, fact.handle) for keep, fact in action])
                self._held |= {fact.handle: fact for _, fact in action}
                change.restored += sum(fact.size for _, fact in action)
                from_files = {fact for _, fact in action if fact.step is not None and fact.step.files is not None}
                for fact in from_files:  # The file is its second copy.
                    self.log.retain(fact, ())
                self._keep([fact for _, fact in action if fact not in from_files])
            todo.popleft()
        if not todo:
            self._orders.replay(None, change.is_recovery, False)
            self._last_replay_mark = self.mark(anyway=True)

    def _run(self, step: Step) -> None:
        self._orders.run(step)
        for fact in step.facts:
            self._held[fact.handle] = fact
        is_time = self.window.add(step)
        if not step.users:
            step.work = step.weight = step.files = None
        elif step.kind in (Kind.ONCE, Kind.BULKY):
            for keep in self._keep([fact for fact in step.facts if fact.step is step and not fact.keeps]):
                step.kept_by = min(step.kept_by, keep.number)
        if is_time or step.kind is Kind.BULKY:
            self.mark(depth=ACCEPTED if self._change is None else SETTLED)

    def _free(self, handle: int) -> None:
        if self._held.pop(handle, None) is not None:
            self._orders.free(handle)

    def _keep(self, facts: Sequence[Fact]) -> list[Keep]:
        keeps = []
        for start in range(0, len(facts), rebuild.GROUP_VALUES):
            keeps.append(keep := self.log.keep(facts[start : start + rebuild.GROUP_VALUES], self.members))
            if self.tolerate:
                holders = self.roster.holders(self.members, self.tolerate)
                self._orders.keep(keep.number, [fact.handle for fact in keep.pending], holders)
            self.window.add_keep(keep)
            self.mark()
        return keeps
