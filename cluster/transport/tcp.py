"""The transport between hosts: TCP connections to a worker's data port. `worker/serving/data_listener.py` answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.data_port import DataPort
from farhand.cluster.transport.download import Download
from farhand.cluster.transport.interface import TCP, Delivery, Endpoint, RouteUnavailableError
from farhand.cluster.transport.outbox import Outbox
from farhand.cluster.transport.push_stream import PushStream
from farhand.cluster.transport.tcp_pulls import TcpPulls
from farhand.cluster.transport.tcp_pushes import TcpPushes
from farhand.cluster.transport.tcp_uploads import Uplink
from farhand.protos import encoding
from farhand.protos.errors import Error
from farhand.protos.instructions import Upload


class TcpTransport:
    """What it has begun and cannot finish, it hands to gRPC itself, from where it stopped."""

    name = TCP

    def __init__(self, dialer: Dialer, endpoint: Endpoint, pulls: TcpPulls, outbox: Outbox, pushes: PushStream) -> None:
        self._port, self._pulls, self._outbox = DataPort(dialer, endpoint), pulls, outbox
        self._pushes = TcpPushes(self._port, dialer.failure_timeout, pushes)

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        raise RouteUnavailableError  # Any memory will do.

    def upload(self, site: int, handle: int, array: NDArray[Any]) -> Upload:
        if self._outbox.carrier is None and not (self._port.is_usable and Uplink(self._port, self._outbox).start()):
            raise RouteUnavailableError
        self._outbox.add(array)
        return Upload(site, handle, *encoding.described(array))

    def push(self, sender: int, pin: int, body: bytes) -> None:
        if not self._port.is_usable:
            raise RouteUnavailableError
        self._pushes.add(sender, pin, body)

    def pull(self, pin: int, allocate: encoding.Allocator, *, writable: bool, following: Sequence[int]) -> Delivery:
        self._pulls.fill(download := Download(pin, allocate), following)
        return download.delivery()

    def interrupt(self, error: Error | None) -> None:
        self._pulls.interrupt(error)

    def close(self) -> None:
        self._pulls.close()
        self._pushes.close()
