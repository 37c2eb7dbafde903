"""A worker's data port, over which arrays travel without gRPC. `cluster/transport/tcp.py` is the caller's end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import os
import socket
import traceback
from collections.abc import Callable, Collection, Sequence

from google.protobuf.message import DecodeError

from farhand.cluster.security.access import Access
from farhand.cluster.transport import data_port
from farhand.cluster.transport.data_port import COUNT, NUMBERED
from farhand.cluster.transport.interface import TCP
from farhand.cluster.transport.tcp_pulls import MAX_AHEAD
from farhand.cluster.transport.tcp_socket import LoopConnection
from farhand.protos import wire
from farhand.protos.worker_pb2 import PullRequest
from farhand.worker.sessions.session import Session
from farhand.worker.storage.spare import SPARE
from farhand.worker.transfers import offers

_log = logging.getLogger("farhand.worker")
_HANDSHAKE = 20.0  # As for gRPC.
_MAX_STALL = 30.0  # What gRPC's pings give a frozen caller.
_MAX_REQUEST_BYTES = 256
_ACCEPT_PAUSE = 0.5


class DataListener:
    """The event loop owns every field. A caller that is refused, or that meets any trouble, is just hung up on."""

    def __init__(self, access: Access, find: Callable[[bytes], Session | None]) -> None:
        self._access, self._find, self._loop = access, find, asyncio.get_running_loop()
        self._listeners: list[socket.socket] = []
        self._callers: dict[asyncio.Task[None], bytes] = {}  # With the session that each has named, if it has.
        self.key = os.urandom(16)

    def listen(self, hosts: Sequence[str], port: int, spared: Collection[int]) -> int:
        """Gives the port, or raises OSError. For 0 it finds one that is free on all these hosts and not `spared`."""
        for _ in range(0 if port else 64):
            with contextlib.suppress(OSError):
                return self._bind(hosts, port, spared)
            self.close()
        return self._bind(hosts, port, ())

    def hang_up_on(self, session: bytes) -> None:
        for caller in [caller for caller, key in self._callers.items() if key == session]:
            caller.cancel()

    def close(self) -> None:
        while self._listeners:
            with self._listeners.pop() as listener:
                self._loop.remove_reader(listener)
        for caller in self._callers:
            caller.cancel()

    def _bind(self, hosts: Sequence[str], port: int, spared: Collection[int]) -> int:
        for host in hosts:
            family, *_, address = socket.getaddrinfo(host.encode(), port, type=socket.SOCK_STREAM)[0]
            both = (host == "::" or host.startswith("::ffff:")) and socket.has_dualstack_ipv6()  # As gRPC takes it.
            listener = socket.create_server(address, family=family, backlog=4096, dualstack_ipv6=both)
            self._listeners.append(listener)
            listener.setblocking(False)
            self._watch(listener)
            if (port := listener.getsockname()[1]) in spared:
                raise OSError("the port is another task's")
        return port

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self._loop.add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            while True:
                stream = listener.accept()[0]
                caller = self._loop.create_task(self._serve(stream))
                self._callers[caller] = b""
                caller.add_done_callback(functools.partial(self._forget, stream))
        except (BlockingIOError, ConnectionError):
            pass
        except (OSError, MemoryError):  # Out of descriptors. The caller stays queued, so looking at once would spin.
            self._loop.remove_reader(listener)
            self._loop.call_later(_ACCEPT_PAUSE, self._watch, listener)

    def _forget(self, stream: socket.socket, caller: asyncio.Task[None]) -> None:
        del self._callers[caller]
        stream.close()  # The task may have been cancelled before it took this over.

    async def _serve(self, stream: socket.socket) -> None:
        connection, caller = LoopConnection(socket.socket(fileno=stream.detach()), None), asyncio.current_task()
        assert caller is not None
        with contextlib.ExitStack() as stack:
            stack.callback(connection.close)
            try:
                async with asyncio.timeout(_HANDSHAKE):
                    purpose, key, number = await data_port.admit(connection, self._access, self.key)
                if (session := self._find(key)) is None:
                    return
                self._callers[caller] = key
                if purpose == data_port.PULLS:
                    await _serve_pulls(connection, session)
                elif purpose == data_port.PUSHES:
                    await _take_pushes(connection, session, number)
                elif purpose == data_port.UPLOADS:
                    stack.pop_all()
                    session.runner.arrivals.uploads.attach(connection.for_thread(session.silence), number)
            except Exception as error:
                _note(error)
            except asyncio.CancelledError:
                pass  # The task would keep the exception, whose frames have the session.


def _note(error: Exception) -> None:
    """The caller turns to gRPC, which reports a bug if it meets it too."""
    if isinstance(error, MemoryError):
        SPARE.spend()
    elif not isinstance(error, OSError | DecodeError):
        _log.error("a connection to the data port has failed: %s", "".join(traceback.format_exception(error)))


async def _take_pushes(connection: LoopConnection, session: Session, sender: int) -> None:
    while True:
        pin, size = NUMBERED.unpack(await connection.read(NUMBERED.size))
        if size > wire.MAX_MESSAGE_BYTES:
            return
        session.deliver(sender, pin, await connection.read(size), TCP)
        await asyncio.sleep(0)  # A sender that never pauses must not keep the loop.


async def _serve_pulls(connection: LoopConnection, session: Session) -> None:
    """It goes on reading while it answers, or it would wait for a bundle long after its caller had gone."""
    requests: asyncio.Queue[PullRequest] = asyncio.Queue()
    answering = asyncio.create_task(_answer_pulls(connection, session, requests))
    try:
        while True:
            [size] = COUNT.unpack(await connection.read(COUNT.size))
            if size > _MAX_REQUEST_BYTES or requests.qsize() > 2 * MAX_AHEAD:
                return
            requests.put_nowait(PullRequest.FromString(bytes(await connection.read(size))))
    finally:
        answering.cancel()


async def _answer_pulls(connection: LoopConnection, session: Session, requests: asyncio.Queue[PullRequest]) -> None:
    async def write(data: bytes | memoryview) -> None:
        # A frozen caller's kernel keeps the connection, and so the arrays, for ever. One that wakes dials again.
        async with asyncio.timeout(min(session.failure_timeout, _MAX_STALL)):
            await connection.write(data)

    async def send_head(head: bytes) -> None:
        await write(COUNT.pack(len(head)) + head)

    async def send(chunk: memoryview) -> None:
        await write(chunk)
        session.counters.sent_by[TCP] += len(chunk)
        await asyncio.sleep(0)  # A receiver that keeps up must not keep the loop.

    try:
        while (items := await session.offer((request := await requests.get()).pin)) is not None:
            await offers.serve(items, request, session.store.task, send_head, send)
            del items
    except Exception as error:
        _note(error)
    except asyncio.CancelledError:
        pass  # The task would keep the exception, whose frames have the arrays.
    connection.abort()
