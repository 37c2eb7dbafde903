"""Pulls over a standing connection to a worker's data port, straight into the arrays.

It never judges the worker. Silence or a break is put to gRPC, whose call raises or says that the bundle is ready.
If the port then brings nothing, gRPC carries the rest.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence

from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.data_port import COUNT, PULLS, DataPort, PortClosedError
from farhand.cluster.transport.download import Download
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.cluster.transport.pull import PullCall
from farhand.cluster.transport.tcp_socket import StarvedError, ThreadConnection, finish
from farhand.protos import wire
from farhand.protos.errors import Error
from farhand.protos.worker_pb2 import PullRequest

MAX_AHEAD = 32


class TcpPulls:
    """One thread runs it at a time; any thread may `interrupt`."""

    def __init__(self, dialer: Dialer, endpoint: Endpoint, call: PullCall, midway: Callable[[], None]) -> None:
        self._port, self._address, self._call, self._midway = DataPort(dialer, endpoint), endpoint.address, call, midway
        self._connection: ThreadConnection | None = None
        self._asked: deque[tuple[int, bool]] = deque()  # Pins and `shared`, in the order in which answers will come.
        self._is_interrupted = False

    @property
    def next_pin(self) -> int | None:
        return self._asked[0][0] if self._asked else None

    def fill(self, download: Download, following: Sequence[int]) -> None:
        """As `PullCall.fill`."""
        is_ready = False
        while self._is_usable():
            before, was_open = download.received, self._connection is not None
            self._call.close()  # A new channel finds a silent peer sooner, which makes up for the time spent here.
            if (problem := self._attempt(download, following)) is None:
                return self._port.reputation.note_success()
            has_moved = download.received - before >= wire.CHUNK_BYTES
            if not self._is_usable():
                break
            if isinstance(problem, PortClosedError | StarvedError) or (is_ready and not has_moved):
                self._port.reputation.note_failure(problem)
                break
            is_ready = isinstance(problem, TimeoutError) or not (has_moved or was_open)
            if is_ready:
                self._call.fill(download, wait_only=True)
        self.close()
        self._call.fill(download)

    def interrupt(self, error: Error | None) -> None:
        self._call.interrupt(error)
        self._is_interrupted = error is not None
        if error is not None:
            self._abort()

    def close(self) -> None:
        connection, self._connection = self._connection, None
        self._asked.clear()
        if connection is not None:
            connection.close()

    def _is_usable(self) -> bool:
        return self._port.is_usable and not self._is_interrupted

    def _abort(self) -> None:
        if (connection := self._connection) is not None:
            connection.abort()

    def _attempt(self, download: Download, following: Sequence[int]) -> OSError | None:
        try:
            with PARTITIONS.watching(self._address, self._abort):
                finish(self._pull(download, following))
        except BaseException as error:
            self.close()
            if isinstance(error, OSError) and not isinstance(error, Error):
                return type(error)()  # Its own frames would keep the arrays in a cycle.
            raise
        return None

    async def _pull(self, download: Download, following: Sequence[int]) -> None:
        if self._asked and (self._asked[0] != (download.pin, download.shared) or download.received):
            self.close()
        self._connection = connection = self._connection or await self._port.dial(ThreadConnection, PULLS)
        if not self._is_usable():  # Whoever changes that does so before looking for a connection.
            raise ConnectionAbortedError
        await self._ask(connection, download, following)
        [size] = COUNT.unpack(await connection.read(COUNT.size))
        if size > wire.MAX_MESSAGE_BYTES:
            raise PortClosedError
        assembly = download.begin(await connection.read(size))
        while not assembly.complete:
            await connection.read_into((room := assembly.room()).data)
            assembly.advance(len(room))
            download.by_tcp += len(room)
            self._midway()
        self._midway()
        self._asked.popleft()

    async def _ask(self, connection: ThreadConnection, download: Download, following: Sequence[int]) -> None:
        requests = [] if self._asked else [download.request()]
        asked_ahead = max(len(self._asked) - 1, 0)
        requests += [PullRequest(pin=pin, shared=download.shared) for pin in following[asked_ahead:MAX_AHEAD]]
        self._asked.extend((request.pin, request.shared) for request in requests)
        await connection.write(b"".join(COUNT.pack(x.ByteSize()) + x.SerializeToString() for x in requests))
