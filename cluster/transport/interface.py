"""What every way of moving arrays to and from a task offers. `route` picks among them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from farhand.protos import encoding
from farhand.protos.errors import Error
from farhand.protos.instructions import Map, Upload

# As metrics name them.
GRPC, SHARED_MEMORY, TCP = NAMES = "grpc", "shared_memory", "tcp"


class RouteUnavailableError(Exception):
    """This transport cannot do it just now, and has left nothing behind. The next one should try."""


class Endpoint(NamedTuple):
    """A session on a task."""

    task: str
    address: str
    session: bytes
    local_socket: str = ""
    data_address: str = ""
    data_key: bytes = b""


class Delivery(NamedTuple):
    """A bundle that has arrived."""

    items: list[encoding.Item]
    transport: str = GRPC
    by_grpc: int = 0  # Bytes that another transport left to gRPC.
    by_tcp: int = 0  # And to the data port.


class Transport(Protocol):
    """One caller's way to one endpoint. Waiting for the sender and noticing faults stay with gRPC, whichever it is."""

    name: str

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        """A private copy of the array, made where `upload` takes it most cheaply. For any thread."""

    def upload(self, site: int, handle: int, array: NDArray[Any]) -> Upload | Map:
        """Sets the bytes on their way, and gives the instruction that claims them. For the session's sender."""

    def push(self, sender: int, pin: int, body: bytes) -> None:
        """Hands over a small bundle, which may get lost. For a worker's event loop, so it never blocks."""

    def pull(self, pin: int, allocate: encoding.Allocator, *, writable: bool, following: Sequence[int]) -> Delivery:
        """Waits for a bundle, and goes on where it stopped if a connection breaks. For one thread at a time.

        It may ask ahead for the `following` pins. Whoever does not then pull those, in that order, must `close`.
        """

    def interrupt(self, error: Error | None) -> None:
        """Makes pulls raise `error`, until it is called with None. For any thread."""

    def close(self) -> None:
        """For the thread that pushes or pulls."""
