"""Large uploads that come in: numbered chunks, on the session's stream or on a connection to the data port.

The client may change between the two at any chunk. A new connection is told how many have come, and a new chunk on the
stream ends the connection, so that each chunk counts once.
"""

from __future__ import annotations

import contextlib
import math
import queue
import threading
from collections import deque
from collections.abc import Callable

from farhand.cluster.transport.data_port import COUNT, NUMBERED
from farhand.cluster.transport.interface import GRPC, Delivery
from farhand.cluster.transport.tcp_socket import ThreadConnection, finish
from farhand.protos import encoding, wire
from farhand.protos.instructions import Upload
from farhand.protos.sequence import Incoming
from farhand.protos.worker_pb2 import Command, Report
from farhand.worker.execution.executor import cancelled
from farhand.worker.transfers.arrival import CLIENT, Arrival

_LOOK_AGAIN = memoryview(b"")  # In place of a chunk, when a connection has come.
_BIN = memoryview(bytearray(32 * wire.KIB))  # For unwanted bytes, which may be so for lack of memory.
_UNREPORTED = wire.WINDOW_CHUNKS // 4  # A report costs a good part of what a chunk over the data port does.


class _Upload(Arrival):
    def __init__(self, batch: int, upload: Upload, uploads: Uploads) -> None:
        self._described, self._uploads = (upload.dtype, upload.shape, upload.form), uploads
        shape, dtype = encoding.checked(upload.dtype, upload.shape)
        super().__init__(batch, upload.site, (upload.output,), CLIENT, upload.output, math.prod(shape) * dtype.itemsize)
        self.missing = self.nbytes  # Neither queued nor in the array.
        self.chunks: queue.SimpleQueue[memoryview | None] = queue.SimpleQueue()  # None follows the last.
        self.by_tcp = 0

    def bring(self, allocate: encoding.Allocator) -> Delivery:
        """It takes every chunk even if it keeps none, since the client sends them all."""
        try:
            if self.ended.is_set():
                raise cancelled()
            assembly = encoding.Assembly([self._described], allocate)
            self._uploads.take_chunks(self, assembly)
        except BaseException:
            self._uploads.take_chunks(self, None)
            raise
        return Delivery(assembly.items, GRPC, self.nbytes - self.by_tcp, self.by_tcp)


class Uploads:
    """One session's. The thread that brings uploads calls `take_chunks`, and the event loop the rest.

    That thread owns `_taken`, and `_lock` guards the other fields.
    """

    def __init__(self, stirred: Callable[[], None], midway: Callable[[], None]) -> None:
        self._stirred, self._midway = stirred, midway
        self._lock = threading.Lock()
        self._numbers, self._taken = Incoming(), 0
        self._unfilled: deque[_Upload] = deque()
        self._connection: ThreadConnection | None = None
        self._reading: ThreadConnection | None = None  # Its reader closes it.
        self._attempt = self._dropped = 0
        self._is_stopped = False

    def begin(self, batch: int, announced: Upload) -> Arrival:
        upload = _Upload(batch, announced, self)
        if not upload.nbytes:
            raise ValueError("an empty array is not uploaded in chunks")
        with self._lock:
            self._unfilled.append(upload)
        return upload

    def absorb(self, body: memoryview, command: Command) -> None:
        """Takes the command's body, if it is a new chunk."""
        if not command.chunk:
            return
        with self._lock:
            if not self._numbers.accept(command.chunk):
                return
            self._drop_connection()
            if command.chunk - self._taken > 2 * wire.WINDOW_CHUNKS:
                raise ValueError(f"more than {wire.WINDOW_CHUNKS} chunks were sent ahead")
            if not self._unfilled or len(body) > self._unfilled[0].missing:
                raise ValueError("more bytes arrived than the array's shape holds")
            self._unfilled[0].chunks.put(body)
            self._count(len(body))

    def attach(self, connection: ThreadConnection, attempt: int) -> None:
        """Takes over a connection, in place of any older one."""
        with self._lock:
            if self._is_stopped or attempt <= self._attempt:
                return connection.close()
            self._drop_connection()
            self._connection, self._attempt = connection, attempt
            with contextlib.suppress(OSError):  # A read will fail too.
                finish(connection.write(COUNT.pack(self._numbers.seen)))  # Its buffer is empty, so this cannot wait.
            if self._unfilled:
                self._unfilled[0].chunks.put(_LOOK_AGAIN)

    def acknowledge(self, report: Report) -> None:
        report.chunks_taken, report.dropped_uplink = self._taken, self._dropped

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            self._drop_connection()
            for upload in self._unfilled:
                upload.chunks.put(None)

    def take_chunks(self, upload: _Upload, assembly: encoding.Assembly | None) -> None:
        """Returns once the last has come, or the session has ended."""
        while True:
            with self._lock:
                self._reading = connection = self._connection if upload.chunks.empty() else None
            if connection is not None:
                self._read_chunk(connection, upload, assembly)
            elif (chunk := upload.chunks.get()) is None:
                return upload.chunks.put(None)
            elif chunk is not _LOOK_AGAIN:
                self._taken += 1
                if assembly is not None:
                    assembly.add(chunk)
                self._stirred()

    def _read_chunk(self, connection: ThreadConnection, upload: _Upload, assembly: encoding.Assembly | None) -> None:
        size = 0
        try:
            with contextlib.suppress(OSError, MemoryError):
                size = finish(self._receive(connection, upload, assembly))
        finally:
            with self._lock:
                self._reading = None
                if connection is not self._connection:
                    size = 0  # The client will send it again, to the same place.
                    connection.close()
                elif size:
                    self._numbers.seen += 1
                    self._count(size)
                else:
                    self._drop_connection()
        if size:
            self._taken += 1
            upload.by_tcp += size
            if assembly is not None:
                assembly.advance(size)
            self._midway()
        if not (size and upload.missing and self._taken % _UNREPORTED):
            self._stirred()

    async def _receive(self, connection: ThreadConnection, upload: _Upload, assembly: encoding.Assembly | None) -> int:
        number, size = NUMBERED.unpack(await connection.read(NUMBERED.size))
        if number != self._numbers.seen + 1 or size > upload.missing or self._unfilled[0] is not upload:
            return 0
        if assembly is not None:
            await connection.read_into(assembly.room(size).data)
        else:
            for left in range(size, 0, -len(_BIN)):
                await connection.read_into(_BIN[:left])
        return int(size)

    def _count(self, size: int) -> None:
        self._unfilled[0].missing -= size
        if not self._unfilled[0].missing:
            self._unfilled.popleft().chunks.put(None)

    def _drop_connection(self) -> None:
        if (connection := self._connection) is not None:
            self._connection, self._dropped = None, self._attempt
            connection.abort()
            if connection is not self._reading:
                connection.close()
