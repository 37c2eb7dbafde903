"""A worker's local socket, over which processes on its host pass it descriptors and small bundles."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
import struct
from collections.abc import Callable

from farhand.cluster.transport import local_socket, segments
from farhand.cluster.transport.interface import SHARED_MEMORY
from farhand.worker.sessions.session import Session
from farhand.worker.transfers import shared_memory


class LocalListener:
    """The event loop owns every field. `name` is empty where shared memory is off or cannot be had."""

    def __init__(self, find: Callable[[bytes], Session | None], *, is_wanted: bool) -> None:
        self._find, self._loop = find, asyncio.get_running_loop()
        self._open: set[socket.socket] = set()
        self._push_sockets: set[socket.socket] = set()  # Those that stay open.
        self.name = ""
        if is_wanted and segments.enabled():
            with contextlib.suppress(OSError):
                name, listener = os.urandom(16).hex(), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
                listener.bind(local_socket.address(name))
                listener.listen(128)
                self._watch(listener, self._accept)
                self.name = name

    def close(self) -> None:
        for connection in list(self._open):
            self._drop(connection)

    def _watch(self, connection: socket.socket, ready: Callable[[socket.socket], None]) -> None:
        connection.setblocking(False)
        self._open.add(connection)
        self._loop.add_reader(connection, ready, connection)

    def _drop(self, connection: socket.socket) -> None:
        if connection in self._open:
            self._open.remove(connection)
            self._push_sockets.discard(connection)
            self._loop.remove_reader(connection)
        connection.close()

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection = listener.accept()[0]
        except BlockingIOError:
            return
        except OSError:  # Out of descriptors. The caller stays queued, so looking again at once would spin.
            self._loop.remove_reader(listener)
            self._loop.call_later(local_socket.TIMEOUT, self._listen_again, listener)
            return
        try:
            local_socket.check_same_user(connection)
        except OSError:
            return self._drop(connection)
        self._watch(connection, self._serve)
        self._loop.call_later(
            2 * local_socket.TIMEOUT, lambda: None if connection in self._push_sockets else self._drop(connection)
        )

    def _listen_again(self, listener: socket.socket) -> None:
        if listener in self._open:
            self._watch(listener, self._accept)

    def _read_push(self, connection: socket.socket, key: bytes, sender: int) -> None:
        try:
            data = connection.recv(local_socket.PUSHED.size + local_socket.MAX_PUSH_BYTES)
            [pin] = local_socket.PUSHED.unpack_from(data)
        except BlockingIOError:
            return
        except (OSError, MemoryError, struct.error):
            return self._drop(connection)
        if (session := self._find(key)) is None:
            return self._drop(connection)
        session.deliver(sender, pin, memoryview(data)[local_socket.PUSHED.size :], SHARED_MEMORY)

    def _serve(self, connection: socket.socket) -> None:
        descriptors: list[int] = []
        with contextlib.suppress(OSError, struct.error):
            data, descriptors, _, _ = socket.recv_fds(connection, local_socket.REQUEST.size, segments.MAX_STRIPES)
            verb, key, number = local_socket.REQUEST.unpack(data)
            session = self._find(key)
            if session is None:
                pass
            elif verb == local_socket.PUSH and not descriptors:
                self._push_sockets.add(connection)
                return self._loop.add_reader(connection, self._read_push, connection, key, number)
            elif verb == local_socket.LETTERS and not descriptors:
                session.runner.mail.adopt(connection.dup(), number)
            elif verb == local_socket.GIVE and descriptors:
                shared_memory.accept(connection, session.store, number, descriptors)
            elif verb == local_socket.GIVE_STREAM and len(descriptors) == 1:
                stream = socket.socket(fileno=descriptors[0])
                descriptors.clear()
                stream.set_inheritable(False)
                session.keep_local_stream(number, stream)
                connection.send(b"+")
            elif verb == local_socket.TAKE:
                nbytes = shared_memory.hand_over(connection, list(session.on_offer(number) or ()))
                session.counters.sent_by[SHARED_MEMORY] += nbytes
        for descriptor in descriptors:
            os.close(descriptor)
        self._drop(connection)
