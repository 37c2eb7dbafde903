"""How each of a pool's values could be made again: from a *keep* on the tasks' shelves, or by the step that made it.

It names values without keeping them alive, and forgets whatever no living value depends on.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from farhand.protos.errors import Failure

_MAX_RECIPES = 5000
_MAX_RECIPE_DEPTH = 4


class Kind(enum.Enum):
    PLAIN = enum.auto()
    CHEAP = enum.auto()  # A view, or what comes from a seed, a shape or a file. Running it again beats a copy.
    BULKY = enum.auto()  # A large upload, which the client holds until it has been kept.
    ONCE = enum.auto()  # It may give something else the next time, so its result is kept before anything reads it.


@dataclass(eq=False)
class Files:
    """The files and folders that a step reads, by their resolved names."""

    places: Sequence[str]

    def overlap(self, target: str) -> bool:
        return any(f"{x}/".startswith(f"{target}/") or target.startswith(f"{x}/") for x in self.places)


@dataclass(slots=True, eq=False)
class Fact:
    """What one handle stands for, from the step that makes it until one that rewrites it."""

    handle: int
    size: int  # In bytes.
    is_split: bool
    is_variable: bool
    name: str
    site: int
    born: int = 0
    step: Step | None = None
    keeps: tuple[Keep, ...] = ()  # Oldest first.
    users: int = 1  # Its handle while that stands for it, the steps that read it, and keeps under way.
    is_live: bool = True

    def successor(self) -> Fact:
        return Fact(self.handle, self.size, self.is_split, self.is_variable, self.name, self.site)

    @property
    def is_copied(self) -> bool:
        return bool(self.keeps) and self.keeps[-1].is_whole


@dataclass(slots=True, eq=False)
class Step:
    work: Any  # What to send.
    name: str
    site: int
    reads: Sequence[int]
    facts: list[Fact]
    rewrites: Sequence[int] = ()
    kind: Kind = Kind.PLAIN
    cost: float = 0.0  # In seconds: a guess, until it has been measured.
    held: int = 0  # The bytes that `work` takes on the client.
    is_code: bool = False  # A user's function or a plugin's op.
    weight: object = None  # It is dropped with `work`.
    stamp: int = 0  # When it was issued, for a cancel to go by. Zero once it cannot be cancelled.
    failure: Failure | None = None
    position: int = 0
    inputs: Sequence[Fact] = ()
    users: int = 0
    strikes: int = 0  # Tasks that died while it may have been running.
    kept_by: float = math.inf  # For `Kind.ONCE`: it must not run again once a task has gone on from this keep.
    files: Files | None = None  # What it would read again.


@dataclass(slots=True, eq=False)
class Keep:
    number: int
    members: Sequence[int]
    pending: list[Fact] = field(default_factory=list)
    users: int = 0
    is_whole: bool = True  # Whether it has, or is about to have, all its second copies.
    is_agreed: bool = False  # Whether each member is known to have heard of the others' failures.


class Log:
    def __init__(self, has_history: bool, release: Callable[[Keep, int], None]) -> None:
        """`release` is told of each handle that a keep need no longer hold."""
        self._has_history, self._release = has_history, release
        self.live: dict[int, Fact] = {}
        self.steps: dict[int, Step] = {}  # By position, and in that order.
        self.keeps: dict[int, Keep] = {}
        self.degraded: set[Keep] = set()  # Those that are not whole.
        self.unsecured: set[Fact] = set()  # Results of `Kind.ONCE`, whose steps must run even if nobody wants them.
        self.position = self._last_keep = 0
        self.seconds = 0.0  # What a replay would take.
        self.held = 0  # The bytes that its steps take on the client, bulky ones aside.
        self.live_bytes = 0
        self.uncopied = 0  # The bytes that a snapshot would move.
        self.outlived = 0  # The bytes on the shelves that no handle stands for any more.

    def record(self, step: Step) -> None:
        live = self.live
        step.position = self.position = self.position + 1
        step.facts += [live[handle].successor() for handle in step.rewrites if handle in live]
        if step.facts and (self._has_history or self._is_shallow_view(step)):
            step.inputs = [live[handle] for handle in step.reads if handle in live]
            for fact in step.inputs:
                fact.users += 1
            self.steps[step.position], step.users = step, len(step.facts)
            self.seconds += step.cost
            self.held += step.held if step.kind is not Kind.BULKY else 0
        for fact in step.facts:
            self.free(fact.handle)
            live[fact.handle], fact.born, fact.step = fact, step.position, step if step.users else None
            self._count(fact, 1)
            if step.kind is Kind.ONCE and step.users:
                fact.users += 1
                self.unsecured.add(fact)

    def free(self, handle: int) -> None:
        if (fact := self.live.pop(handle, None)) is not None:
            self._count(fact, -1)
            fact.is_live = False
            self._count(fact, 1)
            self._let_go([fact])

    def resize(self, handle: int, size: int, is_split: bool) -> None:
        """For a value whose shape depended on the data."""
        if (fact := self.live.get(handle)) is not None:
            self._count(fact, -1)
            fact.size, fact.is_split = size, is_split
            self._count(fact, 1)

    def recost(self, step: Step, cost: float) -> None:
        if step.users:
            self.seconds += cost - step.cost
        step.cost = cost

    def to_snapshot(self) -> list[Fact]:
        """The living values that have to be kept for the log to be cut."""
        wanted, recipes = [], 0
        for fact in self.live.values():
            if fact.is_copied:
                continue
            if fact.step is not None and fact.is_split and recipes < _MAX_RECIPES and _is_recipe(fact, 0):
                self.recost(fact.step, 0.0)
                recipes += 1
            else:
                wanted.append(fact)
        return wanted

    def orphaned(self) -> int:
        """What a snapshot would move beyond `uncopied`: views whose bases were dropped. It looks at every value."""
        views = [x for x in self.live.values() if x.is_split and not x.is_copied and not _to_copy(x)]
        return sum([fact.size for fact in views if not _is_recipe(fact, 0)])

    def depending_on(self, target: str) -> list[Fact]:
        """The living values that have to be kept for no replay to read this file or folder."""
        found, exposed = [], set[Fact]()
        for step in self.steps.values():
            if (step.files is not None and step.files.overlap(target)) or not exposed.isdisjoint(step.inputs):
                made = [fact for fact in step.facts if fact.step is step]
                found += [fact for fact in made if fact.is_live]
                exposed.update(fact for fact in made if not fact.is_live)
        return found

    def keep(self, facts: Iterable[Fact], members: Sequence[int], *, is_salvage: bool = False) -> Keep:
        """Notes that these members are told to keep these. Unless it is a salvage, `secure` or `abandon` follows."""
        self._last_keep += 1
        keep = Keep(self._last_keep, members, is_whole=not is_salvage)
        for fact in facts:
            self._set_keeps(fact, (*fact.keeps, keep))
            self.keeps[keep.number] = keep
            keep.users += 1
            if is_salvage:
                self.degraded.add(keep)
            else:
                fact.users += 1
                keep.pending.append(fact)
        return keep

    def secure(self, keep: Keep) -> None:
        """The members have gone on from it, so nothing before it is needed for its values."""
        for fact in keep.pending:
            self.retain(fact, [x for x in fact.keeps if x.number >= keep.number and self._has_history])
            self.cut(fact)
        self.abandon(keep)

    def abandon(self, keep: Keep) -> None:
        pending, keep.pending = keep.pending, []
        self._let_go(pending)

    def degrade(self, keeps: Iterable[Keep]) -> None:
        for keep in keeps:
            keep.is_whole = False
            if keep.users:
                self.degraded.add(keep)
        self.uncopied = sum(map(_to_copy, self.live.values()))

    def retain(self, fact: Fact, keeps: Sequence[Keep]) -> None:
        """Releases its other keeps."""
        for keep in fact.keeps:
            if keep not in keeps:
                self._release(keep, fact.handle)
                keep.users -= 1
                if not keep.users:
                    del self.keeps[keep.number]
                    self.degraded.discard(keep)
        self._set_keeps(fact, tuple(keeps))

    def cut(self, fact: Fact) -> None:
        """Its step will not make it again."""
        unused = self._without_step(fact)
        if fact in self.unsecured:
            self.unsecured.remove(fact)
            unused.append(fact)
        self._let_go(unused)

    def _is_shallow_view(self, step: Step) -> bool:
        """Even with no history these are noted, so that they are views again after a change of team."""
        if step.kind is not Kind.CHEAP or not step.reads or (base := self.live.get(step.reads[0])) is None:
            return False
        for _ in range(_MAX_RECIPE_DEPTH):
            if base.step is None or not base.step.inputs:
                return True
            base = base.step.inputs[0]
        return False

    def _set_keeps(self, fact: Fact, keeps: tuple[Keep, ...]) -> None:
        self._count(fact, -1)
        fact.keeps = keeps
        self._count(fact, 1)

    def _count(self, fact: Fact, sign: int) -> None:
        if fact.is_live:
            self.live_bytes += sign * fact.size
            self.uncopied += sign * _to_copy(fact)
        elif fact.keeps:
            self.outlived += sign * fact.size

    def _let_go(self, facts: list[Fact]) -> None:
        while facts:
            fact = facts.pop()
            fact.users -= 1
            if not fact.users:
                if fact.keeps:
                    self.retain(fact, ())
                facts += self._without_step(fact)

    def _without_step(self, fact: Fact) -> list[Fact]:
        """Returns the inputs of a step that nothing needs any more."""
        if (step := fact.step) is None:
            return []
        self._count(fact, -1)
        fact.step = None
        self._count(fact, 1)
        step.users -= 1
        if step.users:
            return []
        del self.steps[step.position]
        self.seconds -= step.cost
        self.held -= step.held if step.kind is not Kind.BULKY else 0
        inputs, step.inputs, step.facts = step.inputs, (), []
        step.work = step.weight = step.files = None
        return list(inputs)


def _to_copy(fact: Fact) -> int:
    """Every task has all of a whole value, so keeping one moves nothing."""
    if not fact.is_split or (fact.keeps and fact.keeps[-1].is_whole):
        return 0
    return 0 if fact.step is not None and fact.step.kind is Kind.CHEAP else fact.size


def is_view_of_living(fact: Fact, depth: int = 0) -> bool:
    """Whether a few steps that move next to nothing make it from living values, whose memory it shares."""
    step = fact.step
    if step is None or step.kind is not Kind.CHEAP or not step.inputs or depth >= _MAX_RECIPE_DEPTH:
        return False
    return all(x.is_live or is_view_of_living(x, depth + 1) for x in step.inputs)


def _is_recipe(fact: Fact, depth: int) -> bool:
    """Whether its step alone makes it from what a snapshot keeps anyway, or from something not much larger."""
    if (step := fact.step) is None or step.kind is not Kind.CHEAP or depth > _MAX_RECIPE_DEPTH:
        return False
    return all(x.is_live or (x.is_copied and x.size <= 2 * fact.size) or _is_recipe(x, depth + 1) for x in step.inputs)
