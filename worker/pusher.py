"""The standing stream over which one session hands small values to a peer. It lives on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque

import grpc

from farhand.cluster.channels import SERVICE, Dialer
from farhand.protos import wire

_MAX_BYTES = 16 * wire.MIB
_REDIAL_PAUSE = 0.05


class Pusher:
    """Drops what it cannot send. The receiver pulls whatever does not come."""

    def __init__(self, dialer: Dialer, address: str) -> None:
        self._dialer, self._address = dialer, address
        self._waiting: deque[bytes] = deque()
        self._bytes = 0
        self._news = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    def push(self, parcel: bytes) -> None:
        if self._bytes < _MAX_BYTES:
            self._waiting.append(parcel)
            self._bytes += len(parcel)
            self._news.set()

    async def _run(self) -> None:
        while True:
            await self._news.wait()
            async with self._dialer.open(self._address, module=grpc.aio) as channel:
                call = channel.stream_unary(f"/{SERVICE}/Push")(metadata=self._dialer.access.metadata)
                with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):
                    await self._write(call)
            self._waiting.clear()
            self._bytes = 0
            self._news.clear()
            await asyncio.sleep(_REDIAL_PAUSE)

    async def _write(self, call: grpc.aio.StreamUnaryCall[bytes, bytes]) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            while self._waiting:
                parcel = self._waiting.popleft()
                self._bytes -= len(parcel)
                await call.write(parcel)
