"""The transport between processes on one host. `worker/transfers/shared_memory.py` is its other end.

Large arrays pass as descriptors of sealed memory, and small bundles over a standing local socket.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.cluster.transport import segments
from farhand.cluster.transport.download import Download
from farhand.cluster.transport.interface import SHARED_MEMORY, Delivery, Endpoint, RouteUnavailableError
from farhand.cluster.transport.local_socket import MAX_PUSH_BYTES, PUSHED, LocalSocket
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.cluster.transport.tcp_pulls import TcpPulls
from farhand.protos import encoding, forms
from farhand.protos.errors import Error
from farhand.protos.instructions import Map


class SharedMemoryTransport:
    """Arrays that it brings are read-only, unless they are asked for `writable`."""

    name = SHARED_MEMORY

    def __init__(self, endpoint: Endpoint, pulls: TcpPulls) -> None:
        self._socket, self._pulls = LocalSocket(endpoint.local_socket, endpoint.session), pulls
        self._push_socket: socket.socket | None = None
        self._address, self._has_pushed = endpoint.address, False

    def stage(self, array: NDArray[Any]) -> NDArray[Any]:
        self._check_worthwhile(array)
        try:
            return segments.share(array)
        except OSError:
            raise RouteUnavailableError from None

    def upload(self, site: int, handle: int, array: NDArray[Any]) -> Map:
        self._check_worthwhile(array)
        shared = array if segments.location(array) else self.stage(array)
        if (location := segments.location(shared)) is None:
            raise RouteUnavailableError
        try:
            self._socket.give(handle, location[0])
        except OSError:
            raise RouteUnavailableError from None
        return Map(site, handle, *encoding.described(shared), location[1])

    def push(self, sender: int, pin: int, body: bytes) -> None:
        if not self._has_pushed:
            self._has_pushed, self._push_socket = True, self._socket.open_push_socket(sender)
        if self._push_socket is not None and len(body) <= MAX_PUSH_BYTES:
            try:
                self._push_socket.sendmsg([PUSHED.pack(pin), body], (), socket.MSG_NOSIGNAL)
                return
            except BlockingIOError:
                pass
            except OSError:
                self.close()
        raise RouteUnavailableError

    def pull(self, pin: int, allocate: encoding.Allocator, *, writable: bool, following: Sequence[int]) -> Delivery:
        if not self._socket.near:
            raise RouteUnavailableError
        self._pulls.fill(download := Download(pin, allocate, shared=True), following)
        unshared = download.delivery()
        count, copied = len(download.offsets) - len(unshared.items), iter(unshared.items)
        try:
            mapped = iter(self._socket.take(pin, count, writable=writable) if count else ())
            items = [
                next(copied) if at is None else next(mapped).array(*encoding.checked(*item[:2]), at, item[2])
                for item, at in zip(download.described, download.offsets, strict=True)
            ]
        except OSError:
            raise RouteUnavailableError from None
        if self._address in PARTITIONS.silenced:  # The local socket knows nothing of one that began meanwhile.
            raise RouteUnavailableError
        return unshared._replace(items=items, transport=SHARED_MEMORY)

    def interrupt(self, error: Error | None) -> None:
        self._pulls.interrupt(error)

    def close(self) -> None:
        push_socket, self._push_socket = self._push_socket, None
        if push_socket is not None:
            push_socket.close()

    def _check_worthwhile(self, array: NDArray[Any]) -> None:
        if forms.stored_bytes(array) < segments.MIN_BYTES or not self._socket.near:
            raise RouteUnavailableError
