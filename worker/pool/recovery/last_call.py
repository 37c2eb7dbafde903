"""The outcome of a user's function, until the whole team has it."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any


class LastCall:
    """A call that a loss has cut short is replayed, though it may have changed an object on the first task. That task
    then gives the outcome that it had. No later call begins before this one's result is kept, so one is enough.
    """

    def __init__(self) -> None:
        self._outcome: dict[int, tuple[Any, Exception | None]] = {}  # By the result's handle.

    def outcome(self, handle: int, call: Callable[[], Any]) -> Any:
        if handle not in self._outcome:
            self._outcome.clear()
            try:
                self._outcome[handle] = call(), None
            except Exception as error:
                self._outcome[handle] = None, error
        result, raised = self._outcome[handle]
        if raised is None:
            return result
        try:
            raise raised
        finally:
            del raised  # This frame would keep it, and so its callers' arrays, in a cycle.

    def forget(self, handles: Collection[int] | None = None) -> None:
        """Once none of these calls, or none at all, will be replayed."""
        if handles is None or any(handle in handles for handle in self._outcome):
            self._outcome.clear()
