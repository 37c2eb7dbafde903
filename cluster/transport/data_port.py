"""How a connection to a worker's data port begins, at both ends, and when a caller does not even try.

Under TLS both ends first show the cluster's certificate. Then each proves that it knows the token and the port's key,
which a worker tells only to callers that gRPC has let in. The worker goes first, and neither secret travels, so a
stranger who holds that port behind a port mapping learns nothing. Only then does the caller name a session.
"""

from __future__ import annotations

import functools
import hmac
import os
import select
import socket
import struct
import time
from typing import TypeVar

from farhand.cluster.security.access import Access
from farhand.cluster.specs.address import split_address
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.names import numbers_soon
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.cluster.transport.tcp_socket import Connection

C = TypeVar("C", bound=Connection)

PULLS, UPLOADS, PUSHES = 1, 2, 3
PURPOSE = struct.Struct("<B16sQ")  # One of those, the session's key, and an upload's attempt or a pusher's serial.
NUMBERED = struct.Struct("<QI")  # It precedes a body: a chunk's number or a bundle's pin, and the length.
COUNT = struct.Struct("<Q")
_MAGIC = b"farhand\x01"
_NONCE, _PROOF = 16, 32
_SHORT_REST, _LONG_REST, _LONGEST_REST = 1.0, 60.0, 3600.0


class PortClosedError(OSError):
    """The port is closed or filtered, or something else listens there."""


def enabled() -> bool:
    return os.environ.get("FARHAND_DIRECT_TCP") != "0" and hasattr(select, "poll")


class Reputation:
    """What this process has learned of one port. Threads may race to write it, at the price of one more dial."""

    def __init__(self) -> None:
        self._failures, self._rests_until = 0, 0.0

    @property
    def is_good(self) -> bool:
        return time.monotonic() >= self._rests_until

    def note_success(self) -> None:
        self._failures = 0

    def note_failure(self, error: BaseException) -> None:
        if self.is_good:  # Transfers that fail together count once.
            rest = _LONG_REST if isinstance(error, PortClosedError) else _SHORT_REST
            self._rests_until = time.monotonic() + min(rest * 4**self._failures, _LONGEST_REST)
            self._failures = min(self._failures + 1, 8)


@functools.lru_cache(maxsize=8192)
def _reputation(address: str, key: bytes) -> Reputation:
    return Reputation()


class DataPort:
    """A caller's view of an endpoint's."""

    def __init__(self, dialer: Dialer, endpoint: Endpoint) -> None:
        self._dialer, self._endpoint = dialer, endpoint
        self._exists = bool(endpoint.data_address) and enabled()
        self.reputation = _reputation(endpoint.data_address, endpoint.data_key)

    @property
    def is_usable(self) -> bool:
        return self._exists and self.reputation.is_good and self._endpoint.address not in PARTITIONS.silenced

    async def dial(self, kind: type[C], purpose: int, number: int = 0) -> C:
        access, connection = self._dialer.access, await self._connected(kind)
        try:
            if access.credentials is not None:
                await connection.secure(access.credentials.contexts[0], as_server=False)
            await connection.write(_MAGIC + (ours := os.urandom(_NONCE)))
            answer = bytes(await connection.read(_NONCE + _PROOF))
            workers, callers = _proofs(access, self._endpoint.data_key, ours + answer[:_NONCE])
            if not hmac.compare_digest(answer[_NONCE:], workers):
                raise PortClosedError
            await connection.write(callers + PURPOSE.pack(purpose, self._endpoint.session, number))
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connected(self, kind: type[C]) -> C:
        (host, port), patience = split_address(self._endpoint.data_address), self._dialer.silence
        numbers = await kind.result(numbers_soon(host), patience)
        for number in numbers:
            connection = None
            try:
                family, *_, address = socket.getaddrinfo(number.encode(), port, type=socket.SOCK_STREAM)[0]
                connection = kind(socket.socket(family), patience / len(numbers))
                await connection.connect(address)
            except BaseException as error:
                if connection is not None:
                    connection.close()
                if not isinstance(error, OSError):
                    raise
            else:
                connection.patience = patience
                return connection
        raise PortClosedError


async def admit(connection: Connection, access: Access, key: bytes) -> tuple[int, bytes, int]:
    """The worker's part. It gives the fields of the caller's `PURPOSE`."""
    if access.credentials is not None:
        await connection.secure(access.credentials.contexts[1], as_server=True)
    if await connection.read(len(_MAGIC)) != _MAGIC:
        raise PermissionError
    nonces = bytes(await connection.read(_NONCE)) + os.urandom(_NONCE)
    workers, callers = _proofs(access, key, nonces)
    await connection.write(nonces[_NONCE:] + workers)
    if not hmac.compare_digest(await connection.read(_PROOF), callers):
        raise PermissionError
    return PURPOSE.unpack(await connection.read(PURPOSE.size))


def _proofs(access: Access, key: bytes, nonces: bytes) -> tuple[bytes, bytes]:
    secret = key + (access.token or "").encode()
    return hmac.digest(secret, b"worker" + nonces, "sha256"), hmac.digest(secret, b"caller" + nonces, "sha256")
