"""The addresses that a test has cut this process off from.

Nothing stands between two processes until then. A dial to such an address goes to a port that never answers, so that
the ordinary timeouts notice it. Whoever holds a call to it is told to drop that and dial again, as also when it heals.
"""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable, Iterator


class Partitions:
    """`_lock` orders the changes. `silenced` is replaced and never altered, so that readers need no lock."""

    def __init__(self) -> None:
        self.silenced: frozenset[str] = frozenset()
        self._lock = threading.Lock()
        self._by_owner: dict[object, frozenset[str]] = {}
        self._callers: dict[Callable[[], None], str] = {}
        self._void: socket.socket | None = None
        self._void_address = ""

    def silence(self, owner: object, addresses: Iterable[str]) -> None:
        """Replaces the addresses that `owner` has silenced."""
        with self._lock:
            if self._void is None:
                self._void = socket.create_server(("127.0.0.1", 0))
                self._void_address = f"127.0.0.1:{self._void.getsockname()[1]}"
            self._by_owner[owner] = frozenset(addresses)
            self._apply()

    def forget(self, owner: object) -> None:
        """For an owner's end. The port stays open until then, since a dial that found it closed would be refused."""
        with self._lock:
            self._by_owner.pop(owner, None)
            self._apply()
            if self._void is not None and not self._by_owner:
                self._void.close()
                self._void = None

    def to_dial(self, address: str) -> str:
        return self._void_address if address in self.silenced else address

    @contextlib.contextmanager
    def watching(self, address: str, redial: Callable[[], None]) -> Iterator[None]:
        """Has `redial` called, on the thread that makes the change, whenever `to_dial(address)` has changed."""
        self._callers[redial] = address
        try:
            yield
        finally:
            del self._callers[redial]

    def _apply(self) -> None:
        before, self.silenced = self.silenced, frozenset().union(*self._by_owner.values())
        for redial, address in self._callers.copy().items():
            if (address in before) != (address in self.silenced):
                redial()


PARTITIONS = Partitions()
