"""Exactly-once delivery over streams that break, with no sockets or clocks inside.

The sender numbers what it sends and keeps it until it is acknowledged. On a new stream it sends all that it kept once
more, and the receiver skips the numbers that it has seen.
"""

from __future__ import annotations

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Outgoing(Generic[T]):
    """The sending half."""

    def __init__(self) -> None:
        self.kept: deque[T] = deque()
        self.acknowledged = 0
        self._sent = 0

    def add(self, item: T) -> None:
        self.kept.append(item)

    def take(self) -> tuple[int, T] | None:
        """The next item that the current stream has not carried, with its number."""
        index = self._sent - self.acknowledged
        if index >= len(self.kept):
            return None
        self._sent += 1
        return self._sent, self.kept[index]

    @property
    def all_taken(self) -> bool:
        return self._sent - self.acknowledged >= len(self.kept)

    def acknowledge(self, number: int) -> list[T]:
        """Drops and returns the items up to `number`."""
        count = max(0, min(number - self.acknowledged, len(self.kept)))
        self.acknowledged += count
        self._sent = max(self._sent, self.acknowledged)
        return [self.kept.popleft() for _ in range(count)]

    def rewind(self, seen: int = 0) -> None:
        """Starts a new stream, which need not carry what the receiver is known to have `seen`."""
        self._sent = max(self.acknowledged, min(seen, self.acknowledged + len(self.kept)))


class Incoming:
    """The receiving half."""

    def __init__(self) -> None:
        self.seen = 0

    def accept(self, number: int) -> bool:
        """Whether the item with this number is new."""
        if number <= self.seen:
            return False
        if number != self.seen + 1:
            raise ValueError(f"message {number} came straight after message {self.seen}")
        self.seen = number
        return True
