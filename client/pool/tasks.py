"""A pool's end of its tasks: it carries out the machine's orders on sessions, and says what became of them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from farhand.client.connection.session import Session
from farhand.client.connection.state import ContextState
from farhand.client.connection.task_place import TaskPlace
from farhand.client.events import source_lines
from farhand.client.pool.answers import Poll
from farhand.client.pool.crew import Crew
from farhand.client.pool.recovery.log import Fact, Step
from farhand.client.pool.recovery.machine import Machine
from farhand.client.pool.recovery.orders import Change
from farhand.client.pool.recovery.roster import Status, Task
from farhand.client.pool.recovery.unseen import Unseen
from farhand.cluster.specs.address import split_address
from farhand.cluster.specs.device import Device, matches
from farhand.ops.devices import CPU
from farhand.ops.layouts import Options
from farhand.protos import pools, wire
from farhand.protos.errors import Failure, InvalidArgumentError, ResourceExhaustedError
from farhand.protos.instructions import Keep, LeavePool, Query, Release, Replay, Restore
from farhand.protos.pools import Holding, Progress

_log = logging.getLogger("farhand.client")
_PROBE_EVERY = 5.0
_LONGEST_PAUSE = 60.0  # Between two tries at making second copies again.
_CANCELLED = Failure("CancelledError", "the work was cancelled before it started")


def matching(context: ContextState, pattern: Device) -> list[TaskPlace]:
    return [x for x in context.serving if isinstance(x, TaskPlace) and x.kind == CPU and matches(pattern, x.device)]


class Tasks:
    """It is the machine's `Orders`, and belongs to the pool's thread, to which `post` passes a call from any other."""

    def __init__(
        self,
        context: ContextState,
        device: Device,
        pattern: Device,
        options: Options,
        tolerate: int,
        post: Callable[..., None],
    ) -> None:
        self._context, self._device, self._pattern, self._options, self._post = context, device, pattern, options, post
        self.machine = Machine(self, tolerate)
        self.crew: Crew | None = None  # The latest.
        self.unseen = Unseen()
        self.stale: dict[int, Failure] = {}  # By handle.
        self.recoveries = self.ops_replayed = self.failed_copies = 0
        self.cancelled_before = 0  # A stamp, which users' threads raise.
        self.observed = deque([0], maxlen=64)  # Links' threads add the log's position as of each answer to the user.
        self.probes: set[tuple[int, int]] = set()  # The rifts that are being tried.
        self._places: dict[int, TaskPlace] = {}  # By serial: those that match, and any that a message may yet name.
        self._candidates: list[TaskPlace] = []
        self._topology: object = None
        self._sheddings: dict[Session, int] = {}  # For each that has been a member.
        self._marks: dict[int, Poll | None] = {}  # None for one that has to be asked again.
        self._began = self._probed = 0.0
        self._protect_at, self._pause = 0.0, 0.5
        self._shrink_at, self._shrink_pause = math.inf, 0.0
        self._has_warned = self._has_backlog = False

    def observe(self) -> None:
        if (topology := self._context.topology) is not self._topology:
            self._topology, self._candidates = topology, self._admitted(matching(self._context, self._pattern))
            self._places |= {place.session.serial: place for place in self._candidates}
            self._sheddings = {session: count for session, count in self._sheddings.items() if not session.ended}
        tasks = {place.session.serial: _task(place.session) for place in self._candidates}
        if tasks != self.machine.roster.tasks:
            self.machine.observe(tasks)
        for session, count in self._sheddings.items():
            if session.sheddings != count:
                self._sheddings[session] = session.sheddings
                if session.serial in self.machine.members:
                    self.machine.hear_shedding()
        if None in self._marks.values() and self.crew is not None and self.crew.is_up:
            for mark in [mark for mark, poll in self._marks.items() if poll is None]:
                self.mark(mark)
        if self.machine.roster.rifts and time.monotonic() > self._probed + _PROBE_EVERY:
            self.probe()

    def protect_if_due(self) -> None:
        """Tries again to make second copies for which there was no room, less often each time."""
        now, machine = time.monotonic(), self.machine
        if not machine.log.degraded or machine.window.has_keeps:
            self._protect_at = 0.0
        elif not self._protect_at:
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            self._protect_at = now + self._pause
        elif now >= self._protect_at:
            self._protect_at = 0.0
            machine.snapshot()

    def shrink_if_due(self) -> None:
        """Likewise for a handover."""
        if time.monotonic() >= self._shrink_at:
            self._shrink_at = math.inf
            self.machine.reconsider()
            self.machine.advance()

    def finish(self, *, anyway: bool) -> int:
        """The mark after which the members have run all that they were sent, and have put none of it off."""
        machine = self.machine
        return machine.mark(anyway=anyway or self._has_backlog or not machine.window.is_empty, depth=pools.FINISHED)

    def probe(self) -> None:
        """Has each pair of tasks that could not reach each other try again, from the side that is not at work."""
        self._probed = time.monotonic()
        for rift in self.machine.roster.rifts.keys() - self.probes:
            own, other = rift[::-1] if rift[0] in self.machine.members else rift
            self.probes.add(rift)
            question = self._places[own].session, Query, ("pool_reaches", [other])
            Poll([question], functools.partial(self._post, self._hear_probe, rift))

    def notice(self, session: Session, notice: Sequence[Any]) -> None:
        """For a link's thread, which must end the team before it reads on."""
        if (crew := self.crew) is not None and crew.number == notice[1]:
            crew.is_over |= notice[0] == pools.BROKE
            self._post(self._hear_notice, crew, session, notice[0], *notice[2:])

    def held_up_by(self) -> list[str]:
        """For any thread."""
        return next((poll.held_up_by() for poll in self._marks.copy().values() if poll is not None), [])

    def names(self) -> list[str]:
        """For any thread: the team's tasks, or those that the next is to have."""
        places, machine = self._places, self.machine
        return [places[serial].task for serial in machine.members or machine.roster.chosen if serial in places]

    @property
    def is_protected(self) -> bool:
        """For any thread. A member that is being dialled again may be about to count as lost."""
        crew, machine = self.crew, self.machine
        return machine.is_protected and (crew is None or not machine.tolerate or all(x.up for x in crew.sessions))

    def absence(self) -> Failure:
        """Why the pool is stalled."""
        roster = self.machine.roster
        away = [x for x in self._candidates if x.session.serial not in roster.chosen]
        away.sort(key=lambda place: roster.status(place.session.serial) is Status.DEAD)
        reasons = "; ".join(self._reason(place.session.serial) for place in away) or f"none matches {self._pattern}"
        problem = f"the pool {self._device} has too few of its tasks to go on: {reasons}. It resumes when they return"
        return Failure("UnavailableError", problem, away[0].task if away else None)

    def objection(self, serials: Sequence[int]) -> Failure | None:
        """Why one of these must stay, once the machine has done what it can."""
        machine = self.machine
        if not (needed := machine.depends_on(serials)):
            return None
        task, others = self._places[needed[0]].task, machine.roster.others()
        problem = f"{task} stays in the cluster, since the pool {self._device} could not move its blocks"
        cure = "To give those blocks up, stop that worker first"
        if away := [serial for serial in others if serial not in machine.roster.chosen]:
            reasons = "; ".join(map(self._reason, away))
            problem += f" without {reasons}. Try again when that is over. {cure}"
            return Failure("UnavailableError", problem, self._places[away[0]].task)
        problem += f": its other tasks have no room for them. Add tasks, or delete tensors. {cure}"
        return Failure("ResourceExhaustedError", problem, task)

    def form(self, members: Sequence[int]) -> None:
        if (number := next(self._context.teams)) >= wire.MAX_TEAMS:
            raise ResourceExhaustedError(
                f"a context's pools may be made or change their tasks {wire.MAX_TEAMS:,} times. Open a new context"
            )
        places, index = [self._places[serial] for serial in members], self._device.index or 0
        self.crew = Crew(number, places, self._options, index, self.machine.tolerate > 0)
        self._sheddings |= {session: session.sheddings for session in self.crew.sessions}

    def dissolve(self, keep: int, handles: Sequence[int]) -> None:
        crew = self._crew
        crew.is_over, self._began = True, self._began or time.monotonic()
        self._probed = time.monotonic()
        self._context.end_team(crew.number)
        crew.send(LeavePool(crew.number, keep, handles))
        for poll in filter(None, self._marks.values()):
            poll.abandon()
        self._marks = {}
        for session in crew.sessions:
            if session.ended:
                session.purge()

    def run(self, step: Step) -> None:
        """In a replay too, a cancel takes whatever nobody can know to have run."""
        if 0 < step.stamp < self.cancelled_before and not step.failure and step.position > max(self.observed.copy()):
            step.failure = _CANCELLED
            self.failed_copies += 1
        self._crew.run(step)

    def free(self, handle: int) -> None:
        self._crew.free(handle)

    def keep(self, keep: int, handles: Sequence[int], holders: Sequence[Sequence[int]]) -> None:
        self._crew.send(Keep(self._crew.number, keep, handles, holders, False))

    def hand_over(self, keep: int, handles: Sequence[int], heirs: Sequence[Sequence[int]]) -> None:
        self._crew.send(Keep(self._crew.number, keep, handles, heirs, True))

    def restore(self, items: Sequence[tuple[int, int]]) -> None:
        self._crew.send(Restore(self._crew.number, items))

    def replay(self, items: Sequence[tuple[int, int]] | None, is_recovery: bool, fits: bool) -> None:
        self._crew.send(Replay(self._crew.number, items, is_recovery, fits))

    def release(self, members: Sequence[int], keep: int, handle: int) -> None:
        for place in filter(None, map(self._places.get, members)):
            place.session.submit_for_pool(Release(self._device.index or 0, keep, handle))

    def mark(self, mark: int, depth: int = pools.FINISHED) -> None:
        crew = self._crew
        questions = [(session, Query, ("pool_progress", [crew.number, depth])) for session in crew.sessions]
        self._marks[mark] = Poll(questions, functools.partial(self._post, self._hear_mark, crew, mark))

    def take_stock(self, members: Sequence[int], attempt: int) -> None:
        seated = [session for serial in members if (session := self._places[serial].session) in self._sheddings]
        then = functools.partial(self._post, self._hear_stock, members, seated, attempt)
        if seated:
            Poll([(session, Query, ("pool_stock", [self._device.index])) for session in seated], then)
        else:
            then([])

    def give_up(self, fact: Fact, change: Change) -> Failure:
        reasons = "; ".join(map(self._reason, change.missing)) or "its work was cut short"
        tolerate = self.machine.tolerate
        why = f"tolerate={tolerate} did not cover it" if not self._has_warned else "it had no room for second copies"
        kind, cure = "variable" if fact.is_variable else "tensor", "Make it again, or restore it from a checkpoint"
        if fact in change.objects:
            kind, why, cure = "object", "an object cannot leave its task", "Make it again"
        lost = change.objects.get(fact, fact)
        problem = (
            f"this {kind} lived on the pool {self._device}, which could not rebuild it ({why}): {reasons}. It was made "
            f"by {lost.name} at {source_lines.line(lost.site)}. {cure}."
        )
        self.failed_copies += 1
        if fact.is_variable:
            self.unseen.forget_losses()
        task = next((self._places[serial].task for serial in change.missing), None)
        self.stale[fact.handle] = failure = Failure("StaleHandleError", problem, task)
        return failure

    def changed(self, change: Change) -> None:
        has_moved, seconds, self._began = bool(self._began), time.monotonic() - self._began, 0.0
        if change.is_recovery:
            self.recoveries += 1
            self.ops_replayed += len(change.replayed)
            self._warn(
                "lost" if change.lost else "recovered",
                "the pool %s lost %s. It restored %.1f MB and replayed %d ops in %.2f s, and goes on with %d tasks%s",
                self._device,
                "; ".join(map(self._reason, change.missing)) or "contact between its tasks",
                change.restored / 1e6,
                len(change.replayed),
                seconds,
                len(self.machine.members),
                f". {change.lost} values could not be rebuilt" if change.lost else "",
            )
        elif has_moved:
            moved = f"moved its blocks in {seconds:.2f} s, and goes on with {len(self.machine.members)} tasks"
            self._context.journal.note("moved", f"the pool {self._device} {moved}")
        if not self.machine.roster.leavers(self.machine.members):
            self._shrink_pause = 0.0
        self._places = {serial: place for serial, place in self._places.items() if place in self._candidates}

    def lacks_room(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(
                "short",
                "the pool %s is not protected: its tasks are short of memory, so second copies were dropped. The loss "
                "of a task may now lose data. Add tasks or memory, or make the pool with tolerate=0",
                self._device,
            )

    def cannot_grow(self) -> None:
        self._warn(
            "short", "the pool %s leaves tasks out for now, since there is no room to move its blocks", self._device
        )

    def cannot_shrink(self) -> None:
        if not self._shrink_pause:
            self._warn(
                "short", "the pool %s has no room on its other tasks for the blocks of those that leave", self._device
            )
        self._shrink_pause = min(2 * self._shrink_pause or 0.5, _LONGEST_PAUSE)
        self._shrink_at = time.monotonic() + self._shrink_pause

    @property
    def _crew(self) -> Crew:
        assert self.crew is not None
        return self.crew

    def _warn(self, kind: str, message: str, *details: object) -> None:
        self._context.journal.note(kind, message % details)
        _log.warning(message, *details)

    def _admitted(self, places: list[TaskPlace]) -> list[TaskPlace]:
        """Those that the device filters let work together, beginning with the members."""
        members = self.machine.members
        admitted: list[TaskPlace] = []
        for place in sorted(places, key=lambda place: place.session.serial not in members)[: wire.MAX_MEMBERS]:
            with contextlib.suppress(InvalidArgumentError):
                check_filters(self._context, zip(admitted, itertools.repeat(place)))
                admitted.append(place)
        return sorted(admitted, key={place: index for index, place in enumerate(places)}.__getitem__)

    def _reason(self, serial: int) -> str:
        session, roster = self._places[serial].session, self.machine.roster
        rift = next((pair for pair in roster.rifts if serial in pair), None)
        if session.gone or session.link.is_refused:
            what = session.gone or "has died"
        elif serial in roster.released:
            what = "has left"
        elif rift is not None and session.up:
            what = f"is cut off from {self._places[rift[rift[0] == serial]].task}"
        else:
            what = "went silent"
        return f"{session.task} ({session.link.address}), which {what}"

    def _hear_notice(self, crew: Crew, session: Session, kind: int, *details: Any) -> None:
        if crew is not self.crew:
            return
        if kind == pools.BROKE:
            self.machine.hear_break(session.serial, *details)
        elif kind == pools.FAILED:
            self.failed_copies += 1
            self.machine.hear_failure(*details)
        elif kind == pools.NOT_UPDATED:
            self.unseen.note(*details)
        else:
            self.machine.hear_no_room(*details)

    def _hear_mark(self, crew: Crew, mark: int, answers: Any) -> None:
        if crew is self.crew and not crew.is_over:
            if type(answers) is Failure:
                self._marks[mark] = None
            else:
                self._marks.pop(mark, None)
                progress = [Progress(*answer) for answer in answers]
                self._has_backlog = any(member.has_backlog for member in progress)
                self.machine.confirm(mark, progress)

    def _hear_stock(self, members: Sequence[int], seated: Sequence[Session], attempt: int, answers: Any) -> None:
        if type(answers) is Failure:
            return self.machine.hear_stock(attempt, None)
        stocks: dict[int, Any] = dict.fromkeys(members, (0, {}))
        for session, (passed, entries) in zip(seated, answers, strict=True):
            stocks[session.serial] = passed, {entry[:2]: Holding(*entry[2:]) for entry in entries}
        self.machine.hear_stock(attempt, stocks)

    def _hear_probe(self, rift: tuple[int, int], answers: Any) -> None:
        self.probes.discard(rift)
        if answers == [True]:
            self.machine.hear_mended(rift)


def check_filters(context: ContextState, pairs: Iterable[tuple[TaskPlace, TaskPlace]]) -> None:
    for pair in pairs if context.topology.has_filters else ():
        context.topology.check_filters(*pair)


def _task(session: Session) -> Task:
    """One whose stream has only just broken still counts as up."""
    link = session.link
    status = Status.DEAD if session.ended or link.is_refused else Status.SILENT if link.down else Status.UP
    limit = None if session.budget is None else session.budget.limit
    return Task(status, split_address(link.address)[0], limit, session.is_draining or link in session.context.departing)
