"""Tasks without processes. A value is its version, whose rows it has, and the chance outcomes behind it."""

from collections import deque
from typing import NamedTuple

from farhand.client.pool.recovery.roster import Status
from farhand.protos import pools
from farhand.protos.errors import Failure
from farhand.protos.pools import BROKEN, Holding, Progress

INJECTED = Failure("InternalError", "by chance")
DROPPED = Failure("StaleHandleError", "dropped")


class Share(NamedTuple):
    version: int
    rows: tuple | None  # Its rank and its team's size, if it is split.
    outcomes: frozenset  # (version, what chance decided there)


class Op(NamedTuple):
    version: int
    inputs: dict  # Each handle, and the version that it must have.
    outputs: dict  # Each handle, and whether it is split.
    is_update: bool
    talks: bool
    is_pure: bool


class Team:
    """What its members have posted for each other, by the number of the round."""

    def __init__(self, members):
        self.members, self.posts, self.ended_for, self.is_dissolved = members, {}, set(), False


class Task:
    def __init__(self, serial, world):
        self.serial, self.world, self.status = serial, world, Status.UP
        self.inbox, self.outbox = deque(), deque()
        self.store, self.shelf, self.firm, self.passed = {}, {}, set(), 0
        self.running = self.team = None
        self.rounds, self.seconds, self.is_replaying = 0, 0.0, False

    def work(self):
        """Goes on by one instruction, or one round of it."""
        if self.team is not None and self.team.is_dissolved and self.world.random.random() < 0.3:
            self.team.ended_for.add(self.serial)
        if self.running is None:
            name, *arguments = self.inbox.popleft()
            self.running = getattr(self, name)(*arguments)
        if self.running is not None and next(self.running, "done") == "done":
            self.running = None

    def shed(self):
        self.shelf = {item: entry for item, entry in self.shelf.items() if item in self.firm}
        self.outbox.append(("shed", self.team))

    @property
    def rows(self):
        return self.team.members.index(self.serial), len(self.team.members)

    @property
    def has_ended(self):
        return self.serial in self.team.ended_for

    def tell_all(self, letter):
        """Everyone's letters, or None once the team has ended here."""
        team, world = self.team, self.world
        self.rounds += 1
        posts = team.posts.setdefault(self.rounds, {})
        if not self.has_ended:
            posts[self.serial] = letter
        while not self.has_ended:
            yield
            missed = [x for x in team.members if not world.reaches(self.serial, x) or x in team.ended_for]
            if len(posts) == len(team.members) and (not missed or world.random.random() < 0.3):
                return [posts[x] for x in team.members]
            if missed and world.tolerate and world.random.random() < 0.5 and not self.has_ended:
                team.ended_for.add(self.serial)
                is_rift = frozenset((self.serial, missed[0])) in world.rifts
                self.outbox.append(("broke", team, missed[0] * is_rift))
        return None

    def join(self, team):
        assert not self.store
        self.team, self.rounds, self.seconds = team, 0, 0.0

    def leave(self, keep, handles):
        for handle in handles:
            if (value := self.store.pop(handle)) is not BROKEN:
                self.shelf[keep, handle] = value, self.rows[1], [self.rows[0]]
                self.firm.add((keep, handle))

    def free(self, handle):
        del self.store[handle]

    def release(self, keep, handle):
        self.shelf.pop((keep, handle), None)

    def replay(self, items):
        self.firm, self.is_replaying = set(items or ()), items is not None

    def spoil(self, handle, failure):
        self.store[handle] = failure

    def run(self, op, position, forced):
        world, outcomes, failure = self.world, set(), forced
        for handle, version in () if self.has_ended else op.inputs.items():
            if type(value := self.store[handle]) is Failure:
                failure = failure or value
            else:
                assert value.version == version and value.rows in (None, self.rows), "an op read the wrong value"
                outcomes |= value.outcomes
        is_inherited = failure is not None
        if failure is None and not self.has_ended and world.strikes(self, op):
            failure = INJECTED
        if op.talks and (letters := (yield from self.tell_all((failure, world.random.random())))):
            failure = next((x for x, _ in letters if x is not None), None)
            outcomes |= set() if op.is_pure else {(op.version, letters[0][1])}
        if self.has_ended:
            self.store |= dict.fromkeys(op.outputs, BROKEN)
            return
        self.seconds += 0.01
        if failure is not None and (op.is_update or not is_inherited):
            self.outbox.append(("failed", self.team, position, failure))
        for handle, is_split in op.outputs.items():
            if op.is_update and failure is not None and type(old := self.store[handle]) is Share:
                self.store[handle] = old._replace(version=op.version, outcomes=old.outcomes | {(op.version, "failed")})
            else:
                applied = {(op.version, "applied")} if op.is_update else set()
                self.store[handle] = failure or Share(
                    op.version, self.rows if is_split else None, frozenset(outcomes | applied)
                )

    def keep(self, keep, handles, holders, is_handover=False):
        if self.has_ended:
            return
        rank, size = self.rows
        lots = pools.lots(holders) if is_handover else [[other] for other in range(size)]
        entries = {handle: (self.store[handle], sum(map(len, lots)), [*lots[rank]]) for handle in handles}
        self.shelf |= {(keep, handle): entry for handle, entry in entries.items()}
        if not (
            letters := (yield from self.tell_all(([entry[0] for entry in entries.values()], self.world.is_full())))
        ):
            return
        for handle, values in zip(handles, zip(*[values for values, _ in letters], strict=True), strict=True):
            if failure := next((x for x in values if type(x) is Failure), None):
                self.shelf[keep, handle] = failure, size, [rank]
        if any(is_full for _, is_full in letters):
            self.outbox.append(("no_room", self.team, keep))
        elif (yield from self.tell_all(None)):
            for _, _, ranks in entries.values():
                ranks += [own[x.index(rank) % len(own)] for own, x in zip(lots, holders, strict=True) if rank in x]
            yield from self.tell_all(None)
        if not self.has_ended:
            self.passed = keep

    def restore(self, items):
        letters = yield from self.tell_all([self.shelf.get(item) for item in items])
        for index, item in enumerate(items):
            entries = [theirs[index] for theirs in letters or ()]
            values = [entry[0] for entry in entries if entry is not None]
            if not pools.suffices([entry and _holding(*entry) for entry in entries]):
                self.store[item[1]] = DROPPED if letters else BROKEN
            else:
                value = next((x for x in values if type(x) is Failure), values[0])
                self.store[item[1]] = value._replace(rows=self.rows) if type(value) is Share and value.rows else value
            self.firm.discard(item)

    def ask(self, poll, what, *arguments):
        if what == "stock":
            answer = self.passed, {item: _holding(*entry) for item, entry in self.shelf.items()}
        else:
            answer = Progress(self.seconds, 0.0, 1 << 40) if what == "mark" else self.store[arguments[0]]
        self.outbox.append(("answer", poll, answer))


def _holding(value, size, ranks):
    needs = pools.FAILURE if type(value) is Failure else pools.EVERY_RANK if value.rows else pools.ANY_RANK
    return Holding(needs, size, tuple(ranks))
