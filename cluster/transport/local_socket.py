"""The caller's side of a worker's local socket, for descriptors of shared memory and peers' small bundles.

Its name is random, and is told only to callers that gRPC has let in. It lives in Linux's abstract namespace, so it
is no path. Both ends must be the same user, and each request names a session by its secret key. All waiting for work
and all detection of faults stay with gRPC: a socket that does not answer promptly is passed over.
"""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import socket
import struct
from collections.abc import Iterator, Sequence

from farhand.cluster.transport import segments
from farhand.protos import wire

GIVE, TAKE, PUSH, GIVE_STREAM, LETTERS = 1, 2, 3, 4, 5
REQUEST = struct.Struct("<B16sQ")  # What to do, the session's key, and the handle, pin, serial or attempt.
PUSHED = struct.Struct("<Q")  # The pin that precedes each small bundle on a push socket.
MAX_PUSH_BYTES = wire.INLINE_BYTES + 16 * wire.KIB
MAX_ARRAYS = 32  # Shared ones, in one bundle.
TIMEOUT = 0.5


def address(name: str) -> str:
    return f"\0farhand-{name}"


def check_same_user(connection: socket.socket) -> None:
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    if user != os.geteuid():
        raise OSError(errno.EPERM, "the other end is another user")


class LocalSocket:
    """Each method raises OSError if the socket cannot be used just now."""

    def __init__(self, name: str, session: bytes) -> None:
        self.name, self._session = name, session
        self._near: bool | None = None if name and segments.enabled() else False

    @property
    def near(self) -> bool:
        """Whether the worker is on this host, with shared memory on at both ends."""
        if self._near is None:
            try:
                with self._connected():
                    self._near = True
            except (ConnectionRefusedError, PermissionError):
                self._near = False
            except OSError:
                return False
        return self._near

    def give(self, number: int, descriptors: Sequence[int], *, stream: bool = False) -> None:
        """Leaves memory with the worker for an instruction that follows, or a socket for a stream."""
        with self._connected() as connection:
            socket.send_fds(
                connection, [REQUEST.pack(GIVE_STREAM if stream else GIVE, self._session, number)], descriptors
            )
            if not connection.recv(1):
                raise OSError(errno.EAGAIN, "the worker did not take it")

    def take(self, pin: int, count: int, *, writable: bool) -> list[segments.Segment]:
        """The memory of an offered bundle's shared arrays, in order."""
        with self._connected() as connection:
            connection.send(REQUEST.pack(TAKE, self._session, pin))
            # A zero, and then how many stripes each array has.
            counts, descriptors, _, _ = socket.recv_fds(connection, 1 + MAX_ARRAYS, MAX_ARRAYS * segments.MAX_STRIPES)
        try:
            if len(counts) != 1 + count or len(descriptors) != sum(counts):
                raise OSError(errno.EMFILE, "the descriptors did not all arrive")
            bounds = itertools.pairwise(itertools.accumulate(counts))
            return [segments.Segment(descriptors[start:end], writable=writable) for start, end in bounds]
        finally:
            for descriptor in descriptors:
                os.close(descriptor)

    def open_push_socket(self, sender: int, verb: int = PUSH) -> socket.socket | None:
        """A standing connection to push bundles on, if one can be had. It never blocks."""
        if self._near is False:
            return None
        try:
            with self._connected(timeout=0) as connection:
                connection.send(REQUEST.pack(verb, self._session, sender))
                return connection.dup()
        except OSError:
            return None

    @contextlib.contextmanager
    def _connected(self, timeout: float = TIMEOUT) -> Iterator[socket.socket]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
            connection.settimeout(timeout)
            connection.connect(address(self.name))
            check_same_user(connection)
            yield connection
