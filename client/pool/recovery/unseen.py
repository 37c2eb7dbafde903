"""A pool's failed variable updates, until the user has been told of them. A replay reports them again."""

from __future__ import annotations

from farhand.protos.errors import Failure, TaskLostError

_KEPT = 1024


class Unseen:
    def __init__(self) -> None:
        self._failures: dict[Failure, None] = {}
        self._forgiven: dict[Failure, int] = {}  # The latest that have been seen, each with the log's position then.

    @property
    def first(self) -> Failure | None:
        return next(iter(self._failures), None)

    def note(self, position: int, failure: Failure) -> None:
        if position > self._forgiven.get(failure, 0) and len(self._failures) < _KEPT:
            self._failures[failure] = None

    def forgive(self, position: int, failure: Failure) -> None:
        self._failures.pop(failure, None)
        self._forgiven.pop(failure, None)
        self._forgiven[failure] = position
        if len(self._forgiven) > _KEPT:
            del self._forgiven[next(iter(self._forgiven))]

    def forget_losses(self) -> None:
        """Their variables have become stale, which says the same."""
        self._failures = {x: None for x in self._failures if not isinstance(x.error(), TaskLostError)}
