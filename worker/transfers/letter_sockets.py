"""Small letters between members on one host, straight from one session's thread to the other's.

Going through both event loops takes two more hand-overs between threads, which is most of a small sum's time. A letter
waits in its socket until the reader next waits for any.
"""

from __future__ import annotations

import contextlib
import select
import socket
import threading
from collections.abc import Callable

from farhand.cluster.transport.local_socket import LETTERS, MAX_PUSH_BYTES, PUSHED, LocalSocket
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.worker.transfers.pulls import Pulls


class LetterSockets:
    """The event loop calls `adopt`, and any thread `ring`. All else is for the session's thread."""

    def __init__(self, pulls: Pulls, deliver: Callable[[int, int, memoryview], None]) -> None:
        self._pulls, self._deliver = pulls, deliver
        self._outgoing: dict[int, socket.socket | None] = {}  # By receiver.
        self._incoming: dict[int, tuple[socket.socket, int]] = {}  # By descriptor, with the sender.
        self._poll = select.poll()
        self._lock = threading.Lock()  # Guards the three fields below.
        self._adopted: list[tuple[socket.socket, int]] = []
        self._bell: tuple[socket.socket, socket.socket] | None = None
        self._is_closed = False

    @property
    def is_listening(self) -> bool:
        return self._bell is not None

    def send(self, sender: int, receiver: int, pin: int, body: bytes) -> bool:
        """Returns whether it has gone. It never blocks."""
        peers = self._pulls.peers
        peer = peers.get(receiver)
        if peer is None or peer.gone or len(body) > MAX_PUSH_BYTES or peer.address in PARTITIONS.silenced:
            return False
        if receiver not in self._outgoing:
            for serial in [serial for serial in self._outgoing if serial not in peers or peers[serial].gone]:
                _close(self._outgoing.pop(serial))
            self._outgoing[receiver] = LocalSocket(peer.local_socket, peer.session).open_push_socket(sender, LETTERS)
        if (connection := self._outgoing[receiver]) is None:
            return False
        try:
            connection.sendmsg([PUSHED.pack(pin), body], (), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError:
            self._outgoing[receiver] = None
            connection.close()
            return False
        return True

    def adopt(self, connection: socket.socket, sender: int) -> None:
        """Takes a peer's end, or else closes it."""
        with self._lock, contextlib.ExitStack() as refusal:
            refusal.callback(connection.close)
            if self._is_closed:
                return
            if self._bell is None:
                ends = socket.socketpair()
                for end in ends:
                    end.setblocking(False)
                self._bell = ends
            self._adopted.append((connection, sender))
            refusal.pop_all()

    def ring(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._bell is not None:
                self._bell[1].send(b"!")

    def wait(self, seconds: float) -> None:
        """Delivers what has come. If nothing has, it first waits for a letter or a ring."""
        if self._adopted or not self._incoming:
            self._take_adopted()
        for descriptor, _ in self._poll.poll(seconds * 1000):
            if descriptor in self._incoming:
                self._read(descriptor)
            elif self._bell is not None:
                self._bell[0].recv(4096)

    def drain(self) -> None:
        if self._adopted:
            self._take_adopted()
        for descriptor in list(self._incoming):
            while self._read(descriptor):
                pass

    def close(self) -> None:
        with self._lock:
            self._is_closed, bell, self._bell = True, self._bell, None
            incoming = [connection for connection, _ in (*self._adopted, *self._incoming.values())]
            for connection in (*(bell or ()), *incoming, *self._outgoing.values()):
                _close(connection)

    def _take_adopted(self) -> None:
        with self._lock:
            assert self._bell is not None
            self._poll.register(self._bell[0], select.POLLIN)
            for connection, sender in self._adopted:
                self._incoming[connection.fileno()] = connection, sender
                self._poll.register(connection, select.POLLIN)
            self._adopted.clear()

    def _read(self, descriptor: int) -> bool:
        connection, sender = self._incoming[descriptor]
        try:
            data = connection.recv(PUSHED.size + MAX_PUSH_BYTES)
        except BlockingIOError:
            return False
        except (OSError, MemoryError):
            data = b""
        if len(data) < PUSHED.size:  # Whatever is lost with it is pulled.
            self._poll.unregister(descriptor)
            self._incoming.pop(descriptor)[0].close()
            return False
        self._deliver(sender, PUSHED.unpack_from(data)[0], memoryview(data)[PUSHED.size :])
        return True


def _close(connection: socket.socket | None) -> None:
    if connection is not None:
        connection.close()
