"""What the machine asks of a pool's tasks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from farhand.client.pool.recovery.log import Fact, Step
from farhand.protos.errors import Failure


@dataclass
class Change:
    """One change of team, with any that began before it had ended."""

    missing: dict[int, None] = field(default_factory=dict)
    last_team: Sequence[int] = ()
    is_recovery: bool = False
    is_handover: bool = False
    objects: dict[Fact, Fact] = field(default_factory=dict)  # For what is lost with an object, or is one: that object.
    was_protected: bool = True
    restored: int = 0  # In bytes.
    replayed: set[int] = field(default_factory=set)  # Positions.
    lost: int = 0


class Orders(Protocol):
    """Each returns at once. Those that name no members go to the present team."""

    def form(self, members: Sequence[int]) -> None: ...
    def dissolve(self, keep: int, handles: Sequence[int]) -> None: ...
    def run(self, step: Step) -> None: ...
    def free(self, handle: int) -> None: ...
    def keep(self, keep: int, handles: Sequence[int], holders: Sequence[Sequence[int]]) -> None: ...
    def hand_over(self, keep: int, handles: Sequence[int], heirs: Sequence[Sequence[int]]) -> None: ...
    def restore(self, items: Sequence[tuple[int, int]]) -> None: ...
    def replay(self, items: Sequence[tuple[int, int]] | None, is_recovery: bool, fits: bool) -> None: ...
    def release(self, members: Sequence[int], keep: int, handle: int) -> None: ...

    def mark(self, mark: int, depth: int) -> None:
        """Leads to `confirm`, unless the team is dissolved first."""

    def take_stock(self, members: Sequence[int], attempt: int) -> None:
        """Leads to `hear_stock`."""

    def give_up(self, fact: Fact, change: Change) -> Failure:
        """What a value that cannot be rebuilt becomes."""

    def changed(self, change: Change) -> None: ...
    def lacks_room(self) -> None: ...
    def cannot_grow(self) -> None: ...
    def cannot_shrink(self) -> None: ...
