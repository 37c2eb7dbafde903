"""The launcher's end of a local worker's control socket. `worker/serving/control.py` is the other.

The worker inherits the socket, so nothing that can be dialled leads to it. Each side writes lines of JSON. The
orders are numbered, and the worker says which it has carried out and which faults are about to land.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
from collections.abc import Callable
from typing import Any


class Control:
    """Any thread may call it, and none ever blocks on the socket. `_lock` guards every field."""

    def __init__(self, connection: socket.socket, landing: Callable[[str], None]) -> None:
        """`landing` is given each "kill" or "pause" that the worker announces, and returns once that has happened."""
        connection.setblocking(False)
        self._connection, self._landing = connection, landing
        self._lock = threading.Lock()
        self._unsent = self._unread = b""
        self._ordered = self._obeyed = 0
        self._fired: set[int] = set()

    def order(self, verb: str, *arguments: Any) -> int:
        """Returns the order's number."""
        with self._lock:
            self._ordered += 1
            self._unsent += json.dumps([self._ordered, verb, arguments]).encode() + b"\n"
            self._exchange()
            return self._ordered

    def has_obeyed(self) -> bool:
        """Whether the worker has carried out every order."""
        self.listen()
        return self._obeyed == self._ordered

    def has_fired(self, number: int) -> bool:
        """Whether the fault that this order armed has landed."""
        self.listen()
        return number in self._fired

    def listen(self) -> None:
        with self._lock:
            self._exchange()

    def close(self) -> None:
        with self._lock:
            self._exchange()
            self._connection.close()

    def _exchange(self) -> None:
        with contextlib.suppress(OSError):  # There is no room or no news, or the worker has ended.
            while self._unsent:
                sent = self._connection.send(self._unsent, getattr(socket, "MSG_NOSIGNAL", 0))
                self._unsent = self._unsent[sent:]
        for _ in range(2):  # If the worker ended with orders unread, one error may come ahead of its last words.
            with contextlib.suppress(OSError):
                while data := self._connection.recv(65536):
                    self._unread += data
        *lines, self._unread = self._unread.split(b"\n")
        for number, news in map(json.loads, lines):
            if news == "obeyed":
                self._obeyed = number
            else:
                self._fired.add(number)
                if news != "error":
                    self._landing(news)


def poll(condition: Callable[[], object], timeout: float) -> bool:
    """Whether `condition` came true in time."""
    deadline, pause = time.monotonic() + timeout, 0.0002
    while not condition():
        if (left := deadline - time.monotonic()) <= 0:
            return False
        time.sleep(min(pause, left))
        pause = min(2 * pause, 0.005)
    return True
