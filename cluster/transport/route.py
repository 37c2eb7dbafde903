"""The one place where a transport is chosen."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.chunks import GrpcTransport
from farhand.cluster.transport.interface import GRPC, Delivery, Endpoint, RouteUnavailableError, Transport
from farhand.cluster.transport.outbox import Outbox
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.cluster.transport.pull import PullCall
from farhand.cluster.transport.push_stream import PushStream
from farhand.cluster.transport.shared_memory import SharedMemoryTransport
from farhand.cluster.transport.tcp import TcpTransport
from farhand.cluster.transport.tcp_pulls import TcpPulls
from farhand.protos import encoding
from farhand.protos.errors import Error
from farhand.protos.instructions import Map, Upload

T = TypeVar("T")


class Route:
    """The transports to one endpoint, quickest first. Each method is `Transport`'s, done by the first that can.

    `outbox` has whatever they need carried on the session's own stream, and calls `wake` when there is more of that.
    `midway` is called in the middle of each pull.
    """

    def __init__(
        self,
        dialer: Dialer,
        endpoint: Endpoint,
        *,
        midway: Callable[[], None] = lambda: None,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.outbox, self._address = Outbox(wake), endpoint.address
        call, pushes = PullCall(dialer, endpoint, midway), PushStream(dialer, endpoint)
        self._pulls = TcpPulls(dialer, endpoint, call, midway)
        self._transports: tuple[Transport, ...] = (
            SharedMemoryTransport(endpoint, self._pulls),
            TcpTransport(dialer, endpoint, self._pulls, self.outbox, pushes),
            GrpcTransport(call, self.outbox, pushes),
        )

    @property
    def next_pin(self) -> int | None:
        """The first that it has asked for ahead, if any."""
        return self._pulls.next_pin

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._first(lambda transport: transport.stage(array))

    def upload(self, site: int, handle: int, array: NDArray[Any]) -> Upload | Map:
        return self._first(lambda transport: transport.upload(site, handle, array))

    def push(self, sender: int, pin: int, body: bytes) -> str:
        """Returns the name of the transport that took it."""
        if self._address in PARTITIONS.silenced:
            return GRPC  # It is lost on the way, and the receiver tries to pull it.
        for transport in self._transports:  # Every hop passes here, so this is written out.
            try:
                transport.push(sender, pin, body)
                break
            except RouteUnavailableError:
                pass
        return transport.name

    def pull(
        self,
        pin: int,
        allocate: encoding.Allocator = np.empty,
        *,
        writable: bool = False,
        following: Sequence[int] = (),
        in_place: bool = False,
    ) -> Delivery:
        """`in_place` passes over shared memory, whose arrays are not those that `allocate` gives."""
        return self._first(lambda way: way.pull(pin, allocate, writable=writable, following=following), int(in_place))

    def interrupt(self, error: Error | None) -> None:
        for transport in self._transports:
            transport.interrupt(error)

    def close(self) -> None:
        for transport in self._transports:
            transport.close()

    def _first(self, attempt: Callable[[Transport], T], start: int = 0) -> T:
        for transport in self._transports[start:-1]:
            try:
                return attempt(transport)
            except RouteUnavailableError:
                pass
        return attempt(self._transports[-1])
