"""The standing connection over which one session hands bundles to a peer's data port. It lives on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque

from farhand.cluster.transport.data_port import NUMBERED, PUSHES, DataPort
from farhand.cluster.transport.push_stream import MAX_BYTES, PushStream
from farhand.cluster.transport.tcp_socket import LoopConnection, StarvedError

_MAX_UNACKNOWLEDGED = 3600.0


class TcpPushes:
    """It dials at the first bundle. Those that find no connection go to gRPC's stream, and a break may lose some."""

    def __init__(self, port: DataPort, failure_timeout: float, fallback: PushStream) -> None:
        self._port, self._fallback = port, fallback
        self._timeout = min(failure_timeout, _MAX_UNACKNOWLEDGED)
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._bytes = 0
        self._news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, sender: int, pin: int, body: bytes) -> None:
        if self._bytes < MAX_BYTES:
            self._waiting.append((pin, body))
            self._bytes += NUMBERED.size + len(body)
            self._task = self._task or asyncio.get_running_loop().create_task(self._run(sender))
            self._news.set()

    def close(self) -> None:
        if self._task is not None:
            self._task.cancel()

    def _take(self) -> tuple[int, bytes]:
        self._bytes -= NUMBERED.size + len(self._waiting[0][1])
        return self._waiting.popleft()

    async def _run(self, sender: int) -> None:
        try:
            while self._waiting and self._port.is_usable:
                with contextlib.closing(await self._port.dial(LoopConnection, PUSHES, sender)) as connection:
                    connection.patience = None
                    connection.tune("TCP_USER_TIMEOUT", int(self._timeout * 1000))
                    await self._write(connection)
        except (OSError, MemoryError) as error:
            self._port.reputation.note_failure(error)
        finally:
            self._task = None
        while self._waiting:
            self._fallback.add(sender, *self._take())

    async def _write(self, connection: LoopConnection) -> None:
        """It takes at least one bundle, so that a worker which hangs up at once is not redialled for ever."""
        while self._port.is_usable:
            pin, body = self._take()
            try:
                await connection.write(NUMBERED.pack(pin, len(body)) + body)
            except StarvedError:
                raise
            except OSError:
                return
            del body
            if not self._waiting:
                self._news.clear()
                await self._news.wait()
                if connection.has_news():
                    return
