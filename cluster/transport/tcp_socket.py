"""A TCP connection, plain or under TLS, that reads into and writes from its caller's own buffers.

Its methods are coroutines, so that one text serves both an event loop and a thread. A `ThreadConnection` blocks where
it would yield, so `finish` runs such a coroutine to its end. Every failure is an OSError.
"""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import select
import socket
import ssl
import sys
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from farhand.cluster.security.credentials import MEMBER_NAME

T = TypeVar("T")

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}  # It only frees what a vanished end held.
_MAX_SLOW_RECORDS = 16
_GULP = 1 << 19


class StarvedError(OSError):
    """`ssl` gives up the GIL for each record of 16 KiB, and a busy thread has been keeping it for 5 ms every time."""


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    raise RuntimeError("a thread's connection has yielded")


class Connection:
    """One thread owns it, and any may `abort`. A wait of over `patience` seconds raises TimeoutError."""

    def __init__(self, stream: socket.socket, patience: float | None) -> None:
        self.patience, self._socket = patience, stream
        self._lock = threading.Lock()  # Keeps `abort` from a descriptor that has been closed and given out again.
        self._is_aborted = self._is_secure = False
        self._slow_records = 0
        stream.setblocking(False)
        with contextlib.suppress(OSError):  # The other end has gone already, which the first read will show.
            stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name, value in _KEEPALIVE.items():
                self.tune(name, value)

    def tune(self, option: str, value: int) -> None:
        """Sets an option of TCP's, if this system has it."""
        if hasattr(socket, option):
            self._socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    async def connect(self, address: Any) -> None:
        if (code := self._socket.connect_ex(address)) in (errno.EINPROGRESS, errno.EINTR):
            await self._wait(writing=True)
            code = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if code:
            raise OSError(code, os.strerror(code))

    async def secure(self, context: ssl.SSLContext, *, as_server: bool) -> None:
        with self._lock:
            self._socket = stream = context.wrap_socket(
                self._socket, as_server, False, server_hostname=None if as_server else MEMBER_NAME
            )
        self._is_secure = True
        while True:
            try:
                return stream.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as error:
                writing = isinstance(error, ssl.SSLWantWriteError)
            await self._wait(writing=writing)

    async def read(self, size: int) -> memoryview:
        await self.read_into(data := memoryview(bytearray(size)))
        return data

    async def read_into(self, target: memoryview) -> None:
        while target:
            if (count := self._move(self._socket.recv_into, target, 0)) is None:
                await self._await_bytes(len(target))
            else:
                target = target[count:]

    async def write(self, data: bytes | memoryview) -> None:
        data, flags = memoryview(data), 0 if self._is_secure else _NO_SIGNAL
        while data:
            if (count := self._move(self._socket.send, data, flags)) is None:
                await self._wait(writing=True)
            else:
                data = data[count:]

    def has_news(self) -> bool:
        """For a connection on which the other end says nothing, so that news is its end."""
        return self._poll(select.POLLIN, 0)

    def for_thread(self, patience: float) -> ThreadConnection:
        """The same connection. This object must not be used again, not even to close it."""
        connection = ThreadConnection(self._socket, patience)
        connection._is_secure = self._is_secure
        return connection

    def abort(self) -> None:
        """Makes the present call fail, and all later ones."""
        self._is_aborted = True
        with self._lock, contextlib.suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # An SSLSocket's own would let it go on in clear.

    def close(self) -> None:
        with self._lock:
            self._socket.close()

    def _move(self, call: Any, buffer: memoryview, flags: int) -> int | None:
        if self._is_aborted:
            raise ConnectionAbortedError
        began = time.monotonic() if self._is_secure else 0
        try:
            count: int = call(buffer, flags)
        except _NOT_NOW:
            return None
        if not count:
            raise ConnectionResetError
        if began:
            is_slow = time.monotonic() - began > max(sys.getswitchinterval(), 0.001) and len(buffer) > count
            self._slow_records = self._slow_records + 1 if is_slow else max(0, self._slow_records - 1)
            if self._slow_records > _MAX_SLOW_RECORDS:
                raise StarvedError
        return count

    def _poll(self, event: int, seconds: float | None) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(None if seconds is None else seconds * 1000))

    async def _await_bytes(self, wanted: int) -> None:
        await self._wait(writing=False)

    async def _wait(self, *, writing: bool) -> None:
        raise NotImplementedError

    @staticmethod
    async def result(future: Future[T], seconds: float) -> T:
        """Waits in the way that this kind of connection does."""
        raise NotImplementedError


class ThreadConnection(Connection):
    async def _await_bytes(self, wanted: int) -> None:
        """Linux can let a large read sleep through single packets, which spares the reader a fifth of its work."""
        if wanted >= _GULP and sys.platform == "linux" and not self._is_secure:
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _GULP)
            is_ready = self._poll(select.POLLIN, self.patience)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
            if not (is_ready or self._poll(select.POLLIN, 0)):
                raise TimeoutError
        else:
            await self._wait(writing=False)

    async def _wait(self, *, writing: bool) -> None:
        if not self._poll(select.POLLOUT if writing else select.POLLIN, self.patience):
            raise TimeoutError

    @staticmethod
    async def result(future: Future[T], seconds: float) -> T:
        return future.result(seconds)


class LoopConnection(Connection):
    """One task may read while another writes. One that is waiting when it is closed must be cancelled."""

    def close(self) -> None:
        if (descriptor := self._socket.fileno()) >= 0:  # The next connection may get this number at once.
            asyncio.get_running_loop().remove_reader(descriptor)
            asyncio.get_running_loop().remove_writer(descriptor)
        super().close()

    async def _wait(self, *, writing: bool) -> None:
        loop, descriptor = asyncio.get_running_loop(), self._socket.fileno()
        woken: asyncio.Future[bool] = loop.create_future()

        def wake(is_ready: bool) -> None:
            if not woken.done():
                woken.set_result(is_ready)

        (loop.add_writer if writing else loop.add_reader)(descriptor, wake, True)
        timer = None if self.patience is None else loop.call_later(self.patience, wake, False)
        try:
            if not await woken:
                raise TimeoutError
        finally:
            if self._socket.fileno() == descriptor:
                (loop.remove_writer if writing else loop.remove_reader)(descriptor)
            if timer is not None:
                timer.cancel()

    @staticmethod
    async def result(future: Future[T], seconds: float) -> T:
        return future.result() if future.done() else await asyncio.wait_for(asyncio.wrap_future(future), seconds)
