"""Keeps workers' ports for them, whether they run or not. It imports no NumPy, since a host's agent uses it."""

from __future__ import annotations

import contextlib
import socket


class HeldPorts:
    """Each is bound but not listened on. So it still refuses connections, and on Linux a worker can still bind it, but
    the system gives it to nobody who asks for any free port, as every outgoing connection does.
    """

    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}

    def hold(self, host: str, port: int = 0) -> int:
        """Takes that port, or a free one for 0, and returns it. `host` is an IPv4 address, or "" for every address."""
        both = not host and socket.has_dualstack_ipv6()
        with contextlib.ExitStack() as undo:
            held = undo.enter_context(socket.socket(socket.AF_INET6 if both else socket.AF_INET))
            if both:
                held.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind((host, port))
            self._sockets[port := int(held.getsockname()[1])] = held
            undo.pop_all()
        return port

    def release(self, port: int) -> None:
        if (held := self._sockets.pop(port, None)) is not None:
            held.close()

    def close(self) -> None:
        for port in list(self._sockets):
            self.release(port)
