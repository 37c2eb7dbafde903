"""Keeps the ports of local workers that have ended, for their restarts."""

from __future__ import annotations

import contextlib
import socket
import sys

from farhand.cluster.specs.address import split_address


class HeldPorts:
    """Each is bound but not listened on. So it still refuses connections, and a worker can still bind it, but Linux
    gives it to nobody who asks for any free port, as every outgoing connection does.
    """

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}

    def hold(self, address: str) -> None:
        if sys.platform == "linux" and address not in self._sockets:
            self._sockets[address] = held = socket.socket()
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with contextlib.suppress(OSError):
                held.bind(split_address(address))

    def release(self, address: str) -> None:
        if (held := self._sockets.pop(address, None)) is not None:
            held.close()

    def close(self) -> None:
        for address in list(self._sockets):
            self.release(address)
