"""The work that a team has been sent and has not confirmed, in stretches that each end in a *mark*.

Sending only about a second ahead is what lets snapshots go by the time that ops really take.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from farhand.client.pool.recovery.log import Keep, Log, Step
from farhand.protos import wire
from farhand.protos.pools import Progress

_SECONDS, _STEPS = 1.0, 4096
_STRETCHES = 4
_QUICKEST = 0.1  # The lowest pace.
_HELD_BYTES = 4 * wire.MIB


@dataclass(slots=True)
class Stretch:
    mark: int = 0
    steps: list[Step] = field(default_factory=list)
    keeps: list[Keep] = field(default_factory=list)
    guessed: float = 0.0  # What its steps cost before `Window.pace` was applied.
    cost: float = 0.0
    held: int = 0
    copied: int = 0  # The bytes of its keeps.


class Window:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._open, self._marked = Stretch(), deque[Stretch]()
        self._cost, self._count = 0.0, 0  # Of the marked ones.
        self._clocks = 0.0, 0.0
        self._history = 0.0, 0.0  # Measured and guessed seconds, with the older counting less.
        self.last_mark = self.heard = 0
        self.pace = 1.0  # Measured seconds for each guessed one.
        self.copy_rate = 500e6  # In bytes a second.

    @property
    def has_room(self) -> bool:
        return len(self._marked) < 2 or (self._cost < _SECONDS and self._count < _STEPS)

    @property
    def guesswork(self) -> float:
        """The seconds beyond the usual that the unconfirmed work is expected to take. That can be far out."""
        return max(0.0, self._cost + self._open.cost - _SECONDS)

    @property
    def is_open(self) -> bool:
        """Whether anything has been sent since the last mark."""
        return bool(self._open.steps or self._open.keeps)

    @property
    def is_empty(self) -> bool:
        return not (self._marked or self.is_open)

    @property
    def has_keeps(self) -> bool:
        return any(stretch.keeps for stretch in (self._open, *self._marked))

    def add(self, step: Step) -> bool:
        """Returns whether it is time for a mark."""
        stretch = self._open
        stretch.steps.append(step)
        stretch.guessed += step.cost / self.pace
        stretch.cost += step.cost
        stretch.held += step.held
        is_long = stretch.cost * _STRETCHES >= _SECONDS or len(stretch.steps) * _STRETCHES >= _STEPS
        return is_long or stretch.held >= _HELD_BYTES

    def add_keep(self, keep: Keep) -> None:
        self._open.keeps.append(keep)
        self._open.copied += sum([fact.size for fact in keep.pending if fact.is_split])

    def mark(self) -> int:
        stretch, self._open = self._open, Stretch()
        stretch.mark = self.last_mark = self.last_mark + 1
        self._marked.append(stretch)
        self._cost += stretch.cost
        self._count += len(stretch.steps) + len(stretch.keeps)
        return stretch.mark

    def confirm(self, mark: int, answers: Sequence[Progress]) -> list[Keep]:
        """Learns from the members' clocks, and returns the keeps that they have gone on from."""
        done = []
        while self._marked and self._marked[0].mark <= mark:
            done.append(self._marked.popleft())
            self._cost -= done[-1].cost
            self._count -= len(done[-1].steps) + len(done[-1].keeps)
        if not done:
            return []
        before, self._clocks = self._clocks, (max(x.seconds for x in answers), min(x.keeping for x in answers))
        seconds, keeping = (max(now - then, 1e-6) for now, then in zip(self._clocks, before, strict=True))
        if cost := sum(stretch.cost for stretch in done):
            for step in (step for stretch in done for step in stretch.steps):
                self._log.recost(step, step.cost * seconds / cost)
                step.strikes = step.stamp = 0
            # Members put ops off, so one stretch's time may fall in the next.
            guessed = sum(stretch.guessed for stretch in done)
            fading = 0.5 ** (max(seconds, cost / _STRETCHES) / _SECONDS)
            self._history = spent, guessed = self._history[0] * fading + seconds, self._history[1] * fading + guessed
            if max(spent, guessed) * 2 * _STRETCHES >= _SECONDS:
                self.pace = max(_QUICKEST, spent / guessed)
        if (copied := sum(stretch.copied for stretch in done)) >= 2 * _HELD_BYTES:
            self.copy_rate = max(copied / keeping, self.copy_rate / 2, 20e6)
        self.heard = mark
        return [keep for stretch in done for keep in stretch.keeps]

    def clear(self) -> Iterator[Stretch]:
        """The team has ended. Gives what it never confirmed."""
        stretches = [*self._marked, self._open]
        self._open, self._cost, self._count, self._clocks = Stretch(), 0.0, 0, (0.0, 0.0)
        self._marked.clear()
        return iter(stretches)
