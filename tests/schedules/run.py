"""One schedule: a random program, and faults at random points between every two events."""

import itertools
import random
from dataclasses import dataclass, field

from farhand.client.pool.recovery import roster
from farhand.client.pool.recovery.log import Fact, Kind, Step
from farhand.client.pool.recovery.machine import Limits, Machine
from farhand.client.pool.recovery.roster import Status
from farhand.protos.errors import Failure

from schedules.tasks import INJECTED, Op, Share, Task, Team

STALE = Failure("StaleHandleError", "lost")
_MAX_EVENTS = 20_000


@dataclass(eq=False)
class Poll:
    members: tuple
    team: Team | None
    then: object
    answers: dict = field(default_factory=dict)


class World:
    """It is the machine's `Orders`, and plays the pool's thread and the user."""

    def __init__(self, seed, notices=False):
        self.random = draw = random.Random(seed)
        self.tolerate = draw.choice([1, 1, 1, 2, 2, 0])
        self.is_reckless = not self.tolerate or draw.random() < 0.25  # Whether faults may exceed `tolerate`.
        self.machine = Machine(
            self, self.tolerate, Limits(steps=draw.choice([2, 5, 50]), seconds=draw.choice([0.05, 9]))
        )
        self.tasks, self.seen, self.rifts = {}, {}, set()
        self.numbers = itertools.count(1)
        self.team, self.is_over, self.polls = None, False, []
        self.versions, self.splits, self.variables = {}, {}, set()
        self.reading, self.outcomes = None, {}
        self.lines, self.faults, self.exposure = draw.randint(5, 25), draw.randint(1, 5), 0
        self.injections, self.recoveries = 2 * (draw.random() < 0.4), 0
        self.leaving, self.told, self.notices, self.departures = set(), set(), notices and draw.randint(1, 5), 0
        self.is_gentle = notices and draw.random() < 0.4  # Tasks only come and go, so nothing may be lost or replayed.
        if self.is_gentle:
            self.is_reckless, self.faults = False, 0
        for _ in range(draw.randint(self.tolerate + 1, 4)):
            self.start_task()

    def play(self):
        draw = self.random
        for _ in range(_MAX_EVENTS):
            busy, chance = self.busy(), draw.random()
            if busy and chance < 0.8:
                task = draw.choice(busy)
                for _ in range(draw.randint(1, 4)):
                    if task.running or task.inbox:
                        task.work()
                while task.outbox and draw.random() < 0.7:
                    self.hear(task, *task.outbox.popleft())
            elif chance < 0.93:
                if self.take_turn() and not self.busy():
                    return self.check_the_end()
            elif self.notices and chance < 0.94:
                self.give_notice()
            elif chance < 0.96:
                self.disturb()
            else:
                self.mend()
        raise AssertionError("the pool never came to rest")

    def busy(self):
        return [x for x in self.tasks.values() if x.status is Status.UP and (x.running or x.inbox or x.outbox)]

    def start_task(self):
        serial = next(self.numbers)
        self.tasks[serial] = Task(serial, self)

    def reaches(self, first, second):
        return self.tasks[second].status is Status.UP and frozenset((first, second)) not in self.rifts

    def strikes(self, task, op):
        """Whether this op fails by chance there. A replay is left alone, since it may have been seen to succeed."""
        strikes = bool(self.injections) and not task.is_replaying and self.random.random() < 0.03
        self.injections -= strikes
        return strikes

    def is_full(self):
        return self.is_reckless and self.tolerate and self.random.random() < 0.02

    def disturb(self):
        draw, machine = self.random, self.machine
        up = [x for x in self.tasks.values() if x.status is Status.UP]
        is_known = all(self.seen.get(serial) is task.status for serial, task in self.tasks.items())
        is_sound = not self.is_over and not any(pair <= set(machine.members) for pair in self.rifts)
        if is_known and is_sound and machine.is_open and machine.is_protected and not self.team.ended_for:
            self.exposure = 0
        if not self.faults or not up or not (self.is_reckless or (self.exposure < self.tolerate and len(up) > 1)):
            return
        self.faults, self.exposure, task = self.faults - 1, self.exposure + 1, draw.choice(up)
        fault = draw.choice(["kill", "kill", "freeze", "rift", "cut off", "shed" if self.is_reckless else "kill"])
        if fault == "rift" and self.tolerate and len(up) > 1:
            self.rifts.add(frozenset(x.serial for x in draw.sample(up, 2)))
        elif fault == "shed":
            task.shed()
        else:
            self.exposure += len(up) * (fault == "cut off")  # The pool may go on with the first that return.
            for each in up if fault == "cut off" else [task]:
                each.status = Status.DEAD if fault == "kill" else Status.SILENT

    def give_notice(self):
        self.notices -= 1
        self.leaving |= set(self.random.sample(sorted(self.tasks), 1))
        if self.random.random() < 0.5:
            self.start_task()

    def see_off(self):
        """A task that has given notice stays until the pool has no more use for it."""
        for serial in sorted(self.told):
            is_free = self.machine.has_seen_off([serial]) and serial not in self.machine.members
            if is_free and self.tasks[serial].status is Status.UP:
                self.tasks[serial].status = Status.DEAD
                self.departures += 1

    def mend(self):
        silent = [x for x in self.tasks.values() if x.status is Status.SILENT]
        if silent:
            self.random.choice(silent).status = Status.UP
        elif self.rifts and self.random.random() < 0.2:
            self.rifts.pop()
        elif sum(x.status is Status.UP and n not in self.leaving for n, x in self.tasks.items()) < self.random.choice(
            [1, 1, 1, 3]
        ):
            self.start_task()

    def take_turn(self):
        """What the pool's thread does. Returns whether all is over."""
        machine, statuses = self.machine, {serial: task.status for serial, task in self.tasks.items()}
        if statuses != self.seen or self.told != self.leaving:
            self.seen, self.told = statuses, set(self.leaving)
            machine.observe(
                {n: roster.Task(status, str(n % 3), None, n in self.told) for n, status in statuses.items()}
            )
            for poll in [
                x for x in self.polls if x.team is None and any(statuses[m] is not Status.UP for m in x.members)
            ]:
                self.polls.remove(poll)
                poll.then(None)
        for rift in [pair for pair in machine.roster.rifts if frozenset(pair) not in self.rifts]:
            machine.hear_mended(rift)
        machine.advance()
        if self.reading and machine.is_open and not self.is_over and self.reading[1] is not self.team:
            self.reading = self.reading[0], self.team
            self.poll(self.team, self.check_read, "read", self.reading[0])
        while machine.takes_work and not self.reading and (self.lines or self.versions) and self.random.random() < 0.8:
            self.write_line()
            machine.snapshot_if_due()
        if machine.is_open and not (self.lines or self.versions):
            machine.mark()
        self.see_off()
        is_calm = machine.is_settled and machine.window.is_empty and not self.rifts
        return is_calm and not (self.lines or self.versions) and Status.SILENT not in statuses.values()

    def write_line(self):
        draw, versions = self.random, self.versions
        if not self.lines:  # The end of the program reads everything, and drops it.
            handle = next(iter(versions))
            if ("read", handle) in self.outcomes:
                return self.drop(handle)
            self.outcomes["read", handle], self.reading = True, (handle, None)
            return None
        self.lines -= 1
        tensors, chance = [x for x in versions if x not in self.variables], draw.random()
        if versions and chance < 0.15:
            self.reading = draw.choice(list(versions)), None
        elif versions and chance < 0.35:
            self.drop(draw.choice(list(versions)))
        elif self.variables and chance < 0.55:
            variable = draw.choice(sorted(self.variables))
            self.issue([variable, *draw.sample(tensors, min(1, len(tensors)))], 0, [variable], Kind.PLAIN)
        elif tensors and chance < 0.65:
            self.issue([target := draw.choice(tensors)], 1, [target], Kind.PLAIN)
            self.drop(target)
        else:
            inputs = draw.sample(list(versions), min(draw.randint(0, 2), len(versions)))
            kind = draw.choice([Kind.PLAIN] * 3 + [Kind.CHEAP, Kind.ONCE, Kind.PLAIN if inputs else Kind.BULKY])
            made = self.issue(inputs, draw.choice([1, 1, 1, 2]), [], kind)
            if chance > 0.9:
                self.variables.add(made[0])
        return None

    def issue(self, inputs, count, rewrites, kind):
        version, made = next(self.numbers), [next(self.numbers) for _ in range(count)]
        self.splits |= {handle: self.random.random() < 0.7 for handle in made}
        talks = not count or kind is Kind.ONCE or self.random.random() < 0.4
        outputs = {handle: self.splits[handle] for handle in (*made, *rewrites)}
        op = Op(version, {x: self.versions[x] for x in inputs}, outputs, not count, talks, kind is not Kind.ONCE)
        self.versions |= dict.fromkeys(outputs, version)
        facts = [Fact(handle, 1 << 20, self.splits[handle], False, "", 0) for handle in made]
        self.machine.add(Step(op, "", 0, inputs, facts, rewrites, kind, self.random.choice([0.001, 0.01, 0.3])))
        return made

    def drop(self, handle):
        del self.versions[handle]
        self.variables.discard(handle)
        self.machine.free(handle)

    def check_read(self, answers):
        handle, self.reading = self.reading[0], None
        key = handle, (version := self.versions[handle])
        failure = next((x for x in answers if type(x) is Failure), None)
        if failure is not None and failure.kind == "StaleHandleError":
            assert self.is_reckless, "a value was lost within what the pool tolerates"
        elif failure is not None:
            assert failure == INJECTED or "died" in failure.message, f"the loss of a task showed as {failure}"
            assert self.is_reckless or self.outcomes.setdefault(key, "failed") == "failed", (
                "a value turned into a failure"
            )
        else:
            for rank, share in enumerate(answers):
                assert type(share) is Share and share.version == version, "a read gave the wrong value"
                assert share.rows in (None, (rank, len(answers))), "a read gave the wrong rows"
                for where, outcome in share.outcomes:
                    is_same = self.outcomes.setdefault(where, outcome) == outcome
                    assert is_same or (self.is_reckless and outcome == "failed"), "a replay changed what had been seen"
            assert self.is_reckless or self.outcomes.setdefault(key, "read") == "read", "a failure turned into a value"

    def check_the_end(self):
        log = self.machine.log
        assert not (log.live or log.steps or log.keeps or log.unsecured or log.degraded), "the log leaks"
        assert (log.live_bytes, log.uncopied, log.outlived, log.held) == (0, 0, 0, 0) and abs(log.seconds) < 1e-6
        for task in self.tasks.values():
            assert task.status is Status.DEAD or not (task.store or task.shelf), "a task leaks"
        assert set(self.machine.members) == {x for x, task in self.tasks.items() if task.status is Status.UP}

    def hear(self, task, what, subject, *details):
        if what == "answer":
            subject.answers[task.serial] = details[0]
            is_wanted = subject in self.polls and (subject.team is None or not self.is_over)
            if is_wanted and len(subject.answers) == len(subject.members):
                self.polls.remove(subject)
                subject.then([subject.answers[x] for x in subject.members])
        elif what == "shed":
            self.machine.hear_shedding()
        elif subject is self.team:
            self.is_over |= what == "broke"
            hear = {"broke": "hear_break", "failed": "hear_failure", "no_room": "hear_no_room"}[what]
            getattr(self.machine, hear)(*[task.serial] * (what == "broke"), *details)

    def send(self, *instruction, members=None):
        for serial in self.team.members if members is None else members:
            self.tasks[serial].inbox.append(instruction)

    def poll(self, team, then, *question, members=None):
        self.polls.append(poll := Poll(members or team.members, team, then))
        self.send("ask", poll, *question, members=poll.members)

    def form(self, members):
        if self.machine.roster.released and len(members) <= self.tolerate:  # Too few have stayed to be protected.
            self.exposure += self.tolerate
        self.team, self.is_over = Team(members), False
        self.send("join", self.team)

    def dissolve(self, keep, handles):
        self.is_over, self.polls = True, []
        self.team.is_dissolved = True
        self.send("leave", keep, handles)

    def run(self, step):
        if step.work is None:
            self.send("spoil", step.facts[0].handle, step.failure)
        else:
            self.send("run", step.work, step.position, step.failure)

    def free(self, handle):
        self.send("free", handle)

    def keep(self, keep, handles, holders):
        self.send("keep", keep, handles, holders)

    def hand_over(self, keep, handles, heirs):
        self.send("keep", keep, handles, heirs, True)

    def restore(self, items):
        self.send("restore", items)

    def replay(self, items, is_recovery, fits):
        self.send("replay", items)

    def release(self, members, keep, handle):
        self.send("release", keep, handle, members=members)

    def mark(self, mark, depth):
        self.poll(self.team, lambda answers: self.machine.confirm(mark, answers), "mark")

    def take_stock(self, members, attempt):
        def then(answers):
            self.machine.hear_stock(attempt, answers and dict(zip(members, answers, strict=True)))

        self.poll(None, then, "stock", members=members)

    def give_up(self, fact, change):
        return STALE

    def changed(self, change):
        assert not (self.is_gentle and change.is_recovery), "a task that gave notice cost a recovery"
        self.recoveries += change.is_recovery

    def lacks_room(self):
        assert self.is_reckless

    def cannot_shrink(self):
        assert self.is_reckless
