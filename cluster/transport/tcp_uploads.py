"""The thread that takes a session's uploads to the worker's data port."""

from __future__ import annotations

import itertools
import logging
import threading

from farhand.cluster.transport.data_port import COUNT, NUMBERED, UPLOADS, DataPort
from farhand.cluster.transport.outbox import Outbox
from farhand.cluster.transport.tcp_socket import StarvedError, ThreadConnection, finish
from farhand.protos import encoding

_log = logging.getLogger("farhand.client")
_next_attempt = itertools.count(1).__next__


class Uplink:
    """It redials for as long as each connection gets something through, and then gives the outbox back to gRPC.

    A write has no time limit, since a worker may take long to get to an upload. One that is kept waiting for bytes says
    so in a report. The thread owns every field, except that any thread may set `_is_broken`.
    """

    def __init__(self, port: DataPort, outbox: Outbox) -> None:
        self._port, self._outbox = port, outbox
        self._connection: ThreadConnection | None = None
        self._attempt, self._is_broken = 0, False
        self._delivered = -1  # The chunks that the worker had when the last connection began.
        self._thread = threading.Thread(target=self._run, name="farhand-upload", daemon=True)

    def start(self) -> bool:
        self._outbox.lend(self)
        try:
            self._thread.start()
        except RuntimeError:
            self._outbox.give_back()
            return False
        return True

    def hang_up(self, attempt: int | None = None) -> None:
        if attempt in (None, self._attempt):
            self._is_broken = True
            if (connection := self._connection) is not None:
                connection.abort()
            self._outbox.stir()

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        try:
            while self._outbox.await_work() and self._port.is_usable:
                finish(self._serve_connection())
        except (OSError, MemoryError) as error:
            self._port.reputation.note_failure(error)
        except Exception as error:
            _log.exception("uploads go on over gRPC after a bug in farhand")
            self._port.reputation.note_failure(error)
        finally:
            self._outbox.give_back()

    async def _serve_connection(self) -> None:
        """It raises if another connection is not worth trying."""
        self._attempt, self._is_broken = _next_attempt(), False
        self._connection = connection = await self._port.dial(ThreadConnection, UPLOADS, self._attempt)
        try:
            [delivered] = COUNT.unpack(await connection.read(COUNT.size))
            if delivered == self._delivered:
                raise TimeoutError
            if self._delivered >= 0:
                self._port.reputation.note_success()
            self._delivered, connection.patience = delivered, None
            self._outbox.resume_after(delivered)
            await self._send_chunks(connection)
        finally:
            self._connection = None
            connection.close()

    async def _send_chunks(self, connection: ThreadConnection) -> None:
        while chunk := self._outbox.await_chunk(lambda: not self._is_broken and self._outbox.carrier is self):
            body = encoding.raw(chunk[1])
            try:
                await connection.write(NUMBERED.pack(chunk[0], len(body)))
                await connection.write(body)
            except StarvedError:
                raise
            except OSError:
                return
            del chunk, body
