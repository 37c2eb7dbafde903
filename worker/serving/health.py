"""How a worker says that it is well: gRPC's standard health service, and the one behind `farhand status`.

The event loop owns every field.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from farhand.cluster.transport.channels import SERVICE
from farhand.protos import wire
from farhand.protos.health_pb2 import HealthCheckRequest, HealthCheckResponse
from farhand.protos.monitor_pb2 import LayoutRequest, TaskStatus
from farhand.worker.serving.layouts import layouts_in
from farhand.worker.serving.service import Service, guarded

_NAMES = ("", SERVICE)
_WATCHER_GRACE = 0.1


class Health:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._started = time.monotonic()
        self._untold: set[asyncio.Event] = set()  # One for each watcher that last heard SERVING.
        self.metrics_address = ""

    def handlers(self) -> list[grpc.GenericRpcHandler]:
        health: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Check": grpc.unary_unary_rpc_method_handler(guarded(self._check)),
            "Watch": grpc.unary_stream_rpc_method_handler(guarded(self._watch)),
        }
        monitor: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Status": grpc.unary_unary_rpc_method_handler(self._status),
            "Layouts": grpc.unary_unary_rpc_method_handler(self._layouts),
        }
        return [
            grpc.method_handlers_generic_handler("grpc.health.v1.Health", health),
            grpc.method_handlers_generic_handler("farhand.Monitor", monitor),
        ]

    async def drain(self, seconds: float) -> None:
        """Stops taking contexts, tells the watchers, and waits up to `seconds` for the open contexts to close."""
        self._service.begin_drain(is_announced=seconds > 0)
        for watcher in self._untold:
            watcher.set()
        began = time.monotonic()
        while (self._untold and time.monotonic() - began < _WATCHER_GRACE) or (
            self._service.in_use and time.monotonic() - began < seconds
        ):
            await asyncio.sleep(0.01)

    def _verdict(self, name: str) -> bytes:
        status = HealthCheckResponse.NOT_SERVING if self._service.draining else HealthCheckResponse.SERVING
        status = status if name in _NAMES else HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse(status=status).SerializeToString()

    async def _check(self, request: bytes, context: Any) -> bytes:
        name = HealthCheckRequest.FromString(request).service
        if name not in _NAMES:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"unknown service. Ask about {SERVICE}, or name none")
        return self._verdict(name)

    async def _watch(self, request: bytes, context: Any) -> None:
        name, change = HealthCheckRequest.FromString(request).service, asyncio.Event()
        if name in _NAMES and not self._service.draining:
            self._untold.add(change)
        try:
            await context.write(self._verdict(name))
            await change.wait()
            await context.write(self._verdict(name))
            self._untold.discard(change)
            await asyncio.Future()  # A watch lasts until its caller or the server ends it.
        except asyncio.CancelledError:
            pass
        finally:
            self._untold.discard(change)

    async def _status(self, request: bytes, context: Any) -> bytes:
        # Counting a million tensors would hold up every stream on the loop.
        figures = await asyncio.to_thread(self._service.figures)
        identity = self._service.identity
        return TaskStatus(
            protocol=identity.protocol,
            version=identity.version,
            task=identity.task,
            incarnation=identity.incarnation,
            draining=self._service.draining,
            uptime_seconds=time.monotonic() - self._started,
            memory_bytes=_resident_bytes(),
            live_tensors=figures.live_tensors,
            live_bytes=figures.live_bytes,
            ops_run=figures.counters.ops_run,
            contexts=figures.contexts,
            queued_batches=figures.queued_batches,
            metrics_address=self.metrics_address,
            cpu_seconds=time.process_time(),
            memory_limit=self._service.memory_limit or 0,
            spilled_bytes=figures.spilled_bytes,
            second_copy_bytes=figures.second_copy_bytes,
            pool_recoveries=figures.counters.pool_recoveries,
        ).SerializeToString()

    async def _layouts(self, data: bytes, context: Any) -> bytes:
        try:
            request = LayoutRequest.FromString(data)
        except DecodeError:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the request is malformed")
        if len(request.handles) > wire.MAX_LAYOUTS:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"ask about at most {wire.MAX_LAYOUTS} handles")
        store = self._service.store_of(request.session)
        return b"" if store is None else layouts_in(store, request.handles).SerializeToString()


def _resident_bytes() -> int:
    """0 where the system does not say."""
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0
