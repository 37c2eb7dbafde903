"""The standing gRPC stream over which one session hands small values to a peer. It lives on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque

import grpc

from farhand.cluster.transport.channels import SERVICE, Dialer
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos import wire
from farhand.protos.worker_pb2 import Bundle

MAX_BYTES = 16 * wire.MIB
_REDIAL_PAUSE = 0.05


class PushStream:
    """It dials at the first bundle. What it cannot send, the receiver pulls."""

    def __init__(self, dialer: Dialer, endpoint: Endpoint) -> None:
        self._dialer, self._address, self._session = dialer, endpoint.address, endpoint.session
        self._waiting: deque[bytes] = deque()
        self._bytes = 0
        self._news = asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def add(self, sender: int, pin: int, body: bytes) -> None:
        if self._bytes < MAX_BYTES:
            self._waiting.append(wire.frame(body, Bundle(session=self._session, pin=pin, source=sender)))
            self._bytes += len(self._waiting[-1])
            self._task = self._task or asyncio.get_running_loop().create_task(self._run())
            self._news.set()

    def close(self) -> None:
        task, self._task = self._task, None  # Its traceback would hold the call in a cycle.
        if task is not None:
            task.cancel()

    async def _run(self) -> None:
        while True:
            await self._news.wait()
            async with await self._dialer.open_async(self._address) as channel:
                call = channel.stream_unary(f"/{SERVICE}/Push")(metadata=self._dialer.access.metadata)
                try:
                    await self._write(call)
                except (grpc.RpcError, asyncio.InvalidStateError):
                    pass
                except asyncio.CancelledError:
                    await _end(call)
                    raise
            self._waiting.clear()
            self._bytes = 0
            self._news.clear()
            await asyncio.sleep(_REDIAL_PAUSE)

    async def _write(self, call: grpc.aio.StreamUnaryCall[bytes, bytes]) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            while self._waiting:
                if self._address in PARTITIONS.silenced:
                    return
                bundle = self._waiting.popleft()
                self._bytes -= len(bundle)
                await call.write(bundle)


async def _end(call: grpc.aio.StreamUnaryCall[bytes, bytes]) -> None:
    """One that is cancelled stays in a cycle within gRPC, and keeps its connection until the collector finds it."""
    with contextlib.suppress(grpc.RpcError, grpc.aio.InternalError, asyncio.InvalidStateError, TimeoutError):
        async with asyncio.timeout(_REDIAL_PAUSE * 10):
            await call.done_writing()
            await call
