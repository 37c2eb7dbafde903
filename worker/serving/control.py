"""A local worker's end of its control socket, over which a test arms faults and cuts it off from its peers.

`cluster/launch/control.py` is the other end. A worker that was given no such socket takes no such orders.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import json
import socket
from typing import Any

from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos.errors import Failure
from farhand.worker.storage.faults import Armed, Faults


class Control:
    """The event loop owns every field. A fault is announced by the thread that it lands on."""

    def __init__(self, descriptor: int, faults: Faults) -> None:
        self._connection, self._faults = socket.socket(fileno=descriptor), faults
        self._connection.set_inheritable(False)
        self._connection.setblocking(True)
        self._unread = b""
        self._armed: dict[int, Armed] = {}
        self.notice: float | None = None  # How long the next termination signal leaves it. Any thread may read this.

    async def start(self) -> None:
        asyncio.get_running_loop().add_reader(self._connection, self._read)

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = self._connection.recv(65536)
        if not data:
            asyncio.get_running_loop().remove_reader(self._connection)
        *lines, self._unread = (self._unread + data).split(b"\n")
        for number, verb, arguments in map(json.loads, lines):
            if verb == "arm":
                self._arm(number, *arguments)
            elif verb == "disarm":
                self._faults.disarm(self._armed[arguments[0]])
            elif verb == "drain":
                [self.notice] = arguments
            else:
                PARTITIONS.silence(None, arguments)
            self._say(number, "obeyed")

    def _arm(self, number: int, fault: Any, op: str | None, after_ops: int, during: str | None) -> None:
        is_error = not isinstance(fault, str)
        announce = functools.partial(self._say, number, "error" if is_error else fault)
        self._armed[number] = Armed(Failure(*fault) if is_error else fault, op, after_ops, during, announce)
        self._faults.arm(self._armed[number])

    def _say(self, number: int, news: str) -> None:
        with contextlib.suppress(OSError):  # The launcher has gone, and this process is about to.
            self._connection.sendall(json.dumps([number, news]).encode() + b"\n")
