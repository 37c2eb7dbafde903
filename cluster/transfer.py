"""The receiving end of a bulk transfer, for clients and workers alike."""

from __future__ import annotations

import contextlib
import queue
import time
from typing import Any

import grpc
import numpy as np

from farhand.cluster.channels import SERVICE, Dialer, Patience
from farhand.protos import encoding, wire
from farhand.protos.errors import Error, StaleHandleError
from farhand.protos.worker_pb2 import Chunk, PullRequest


class Source:
    """A session on another task, to pull parcels from. One thread pulls at a time; any thread may `interrupt`.

    It has a connection of its own, so bulk data never queues ahead of small messages.
    """

    def __init__(self, dialer: Dialer, task: str, address: str, session: bytes) -> None:
        self._dialer, self._task, self._address, self._session = dialer, task, address, session
        self._channel: Any = None
        self._call: Any = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.interruption: Error | None = None

    def pull(self, pin: int, allocate: encoding.Allocator = np.empty) -> list[encoding.Item]:
        """Waits for as long as the sender takes, and goes on where it stopped if the connection breaks."""
        patience = Patience(self._dialer.grace)
        assembly: encoding.Assembly | None = None
        received = 0
        while True:
            try:
                chunks = self._start(PullRequest(session=self._session, pin=pin, skip=received))
                next(chunks)
                patience.reached()
                described = encoding.unpack(wire.split(next(chunks), Chunk)[0])
                assembly = assembly or encoding.Assembly(described, allocate)
                for chunk in chunks:
                    assembly.add(wire.split(chunk, Chunk)[0])
                    received += 1
                if assembly.complete:
                    return assembly.items
                raise StopIteration
            except StopIteration:
                lost = (
                    f"{self._task} ({self._address}) no longer holds the value: it has restarted or the lease has ended"
                )
                raise StaleHandleError(lost, task=self._task) from None
            except grpc.RpcError as error:
                self.close()
                if self.interruption is None and patience.exhausted(time.monotonic()):
                    raise self._dialer.explain(error, self._task, self._address) from None
            finally:
                call, self._call = self._call, None
                if call is not None:
                    call.cancel()
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=0 if self.interruption else patience.pause)

    def _start(self, request: PullRequest) -> Any:
        if self.interruption is None:
            self._channel = self._channel or self._dialer.open(self._address)
            method = self._channel.unary_stream(f"/{SERVICE}/Pull")
            self._call = method(request.SerializeToString(), metadata=self._dialer.access.metadata)
        # `interrupt` sets its flag before it looks for a call, so one of the two sees the other.
        if (error := self.interruption) is not None:
            raise type(error)(str(error), task=error.task)
        return self._call

    def interrupt(self, error: Error) -> None:
        """Makes pulls raise `error`, until `interruption` is cleared."""
        self.interruption = error
        if (call := self._call) is not None:
            call.cancel()
            self._bell.put(None)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
