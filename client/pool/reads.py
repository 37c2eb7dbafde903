"""What users' threads ask of a pool. Each request is asked again of the next team, until one answers."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from farhand.client.pool.answers import Poll, Question, joined
from farhand.client.pool.crew import Crew
from farhand.client.threads.waiting import Future
from farhand.client.values.value import Value
from farhand.ops import layouts
from farhand.ops.base import meta
from farhand.protos.errors import Failure
from farhand.protos.instructions import Describe, Export, Fetch


class Wait(Future):
    __slots__ = ("__weakref__", "_behind")

    def __init__(self, pool: str, behind: Callable[[], list[str]]) -> None:
        """`behind` is `held_up_by` for the pool's oldest work."""
        super().__init__(pool)
        self._behind = behind

    def held_up_by(self) -> list[str]:
        return self._behind()


class Barrier(Wait):
    """Its answer is a failed update that nobody has seen, None, or why the pool cannot work."""

    __slots__ = ("level", "mark", "target")
    level: str  # As in `PoolState.barrier`.
    mark: int
    target: str | None  # If there is one, it waits only until no replay would read that file or folder.


class Read(Wait):
    """A value's description. It keeps the value alive until it has its answer."""

    __slots__ = ("crew", "poll", "position", "site", "tries", "value")

    def __init__(self, value: Value, behind: Callable[[], list[str]], site: int | None = None) -> None:
        """`site` is that of a copy to the client, which is poisoned like any other if its source cannot be reached."""
        super().__init__(value.place.name, behind)
        self.value: Value | None = value
        self.site, self.tries, self.position = site, 0, 0
        self.crew: Crew | None = None
        self.poll: Poll | None = None

    def questions(self, crew: Crew, value: Value) -> list[Question]:
        """Any task may know that the value has failed."""
        return [(session, Describe, [value.id]) for session in crew.sessions]

    def combined(self, crew: Crew, value: Value, answers: list[Any]) -> Any:
        shape, dtype, strides, *layout = answers[0]
        if layout:  # Only here does the client learn how a loaded file was split.
            (value.same or value).axis = value.axis = layout[0]
        return shape, dtype, strides if value.order is None else value.order(shape)

    def end(self, answer: Any) -> None:
        if self.site is not None and type(answer) is Failure and not answer.op and answer.kind == "UnavailableError":
            answer = answer._replace(op="copy to the client", site=self.site)
        self.value = self.crew = None
        self.abandon()
        self.set(answer)

    def abandon(self) -> None:
        poll, self.poll = self.poll, None
        if poll is not None:
            poll.abandon()

    def held_up_by(self) -> list[str]:
        return super().held_up_by() if (poll := self.poll) is None else poll.held_up_by()


class Content(Read):
    __slots__ = ()

    def questions(self, crew: Crew, value: Value) -> list[Question]:
        fetches: list[Question] = [(session, Fetch, [value.id]) for session in crew.sessions]
        described = super().questions(crew, value)
        return [fetches[0], *described[1:]] if value.axis is None else fetches + described[: value.meta is None]

    def combined(self, crew: Crew, value: Value, answers: list[Any]) -> Any:
        if value.axis is None:
            return answers[0]
        known = value.meta if len(answers) == len(crew.sessions) else None
        return joined(value, known or meta(*super().combined(crew, value, [answers.pop()])), answers)


class Blocks(Read):
    """The task and the rows of each block of a split value."""

    __slots__ = ()

    def combined(self, crew: Crew, value: Value, answers: list[Any]) -> Any:
        return placed(answers[0][4], [member.task for member in crew.members])


def placed(cuts: Sequence[int], tasks: Sequence[str]) -> list[tuple[str, int, int]]:
    """Each block's task and rows."""
    runs = zip(tasks, itertools.pairwise(layouts.first_blocks(len(cuts) - 1, len(tasks))), strict=True)
    return [(task, cuts[block], cuts[block + 1]) for task, run in runs for block in range(*run)]


class Shares(Read):
    """The team, and each member's rows as a value of that task's own."""

    __slots__ = ("_exported",)

    def questions(self, crew: Crew, value: Value) -> list[Question]:
        known = value.meta if value.axis is None else None
        self._exported = [member.session.new_value(member, known, "copy", value.site) for member in crew.members]
        for session, share in zip(crew.sessions, self._exported, strict=True):
            session.submit_for_pool(Export(value.site, share.id, value.id))
        return super().questions(crew, value)

    def combined(self, crew: Crew, value: Value, answers: list[Any]) -> Any:
        return crew, self._exported
