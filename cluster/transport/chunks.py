"""The transport that is always there: arrays in chunks, over gRPC. `worker/serving/service.py` is its other end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.cluster.transport import staging
from farhand.cluster.transport.download import Download
from farhand.cluster.transport.interface import GRPC, Delivery
from farhand.cluster.transport.outbox import Outbox
from farhand.cluster.transport.pull import PullCall
from farhand.cluster.transport.push_stream import PushStream
from farhand.protos import encoding
from farhand.protos.errors import Error
from farhand.protos.instructions import Upload


class GrpcTransport:
    name = GRPC

    def __init__(self, call: PullCall, outbox: Outbox, pushes: PushStream) -> None:
        self._call, self._outbox, self._pushes = call, outbox, pushes

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        return staging.copied(array, encoding.supported(array.dtype))

    def upload(self, site: int, handle: int, array: NDArray[Any]) -> Upload:
        self._outbox.add(array)
        return Upload(site, handle, *encoding.described(array))

    def push(self, sender: int, pin: int, body: bytes) -> None:
        self._pushes.add(sender, pin, body)

    def pull(self, pin: int, allocate: encoding.Allocator, *, writable: bool, following: Sequence[int]) -> Delivery:
        self._call.fill(download := Download(pin, allocate))
        return download.delivery()

    def interrupt(self, error: Error | None) -> None:
        self._call.interrupt(error)

    def close(self) -> None:
        self._call.close()
        self._pushes.close()
