"""The gRPC call with which a client or a worker waits for a bundle, and which can also carry its bytes."""

from __future__ import annotations

import contextlib
import queue
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from farhand.cluster.transport.channels import SERVICE, Dialer, Patience, is_bug
from farhand.cluster.transport.download import Download
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos import encoding, wire
from farhand.protos.errors import Error, StaleHandleError
from farhand.protos.worker_pb2 import Chunk, PullRequest


class PullCall:
    """One thread runs it at a time; any thread may `interrupt`.

    It has a connection of its own, so bulk data never queues ahead of small messages.
    """

    def __init__(self, dialer: Dialer, endpoint: Endpoint, midway: Callable[[], None]) -> None:
        self._dialer, self._endpoint, self._midway = dialer, endpoint, midway
        self._silenced = PARTITIONS.silenced  # As it was when the channel was opened.
        self._redialling = False
        self._channel: Any = None
        self._call: Any = None
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._interruption: Error | None = None

    def fill(self, download: Download, *, wait_only: bool = False) -> None:
        """Waits for as long as the sender takes, and goes on after a break. With `wait_only` it takes no bytes."""
        with PARTITIONS.watching(self._endpoint.address, self._redial):
            self._fill(download, wait_only)

    def _fill(self, download: Download, wait_only: bool) -> None:
        patience, (task, address, *_) = Patience(self._dialer.pull_grace), self._endpoint
        while True:
            try:
                request = download.request()
                request.wait_only = wait_only
                messages = self._start(request)
                next(messages)
                patience.reached()
                head = wire.split(next(messages), Chunk)[0]
                return None if wait_only else self._read(download.begin(head), messages)
            except StopIteration:
                lost = "no longer holds the value: it has restarted or the lease has ended"
                raise StaleHandleError(f"{task} ({address}) {lost}", task=task) from None
            except grpc.RpcError as error:
                error.__traceback__ = None  # The error is the call itself, so this would keep the arrays in a cycle.
                self.close()
                if self._redialling:
                    continue
                if self._interruption is None and (is_bug(error) or patience.exhausted(time.monotonic())):
                    raise self._dialer.explain(error, task, address) from None
            finally:
                call, self._call = self._call, None
                if call is not None:
                    call.cancel()
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=0 if self._interruption else patience.pause)

    def _read(self, assembly: encoding.Assembly, messages: Iterator[bytes]) -> None:
        for message in messages:
            assembly.add(wire.split(message, Chunk)[0])
            self._midway()
        if not assembly.complete:
            raise StopIteration
        self._midway()

    def _redial(self) -> None:
        """Drops the call, which does not count as a break."""
        self._redialling = True
        if (call := self._call) is not None:
            call.cancel()

    def _start(self, request: PullRequest) -> Any:
        self._redialling = False
        if self._silenced is not (silenced := PARTITIONS.silenced):
            self._silenced = silenced
            self.close()
        if self._interruption is None:
            request.session = self._endpoint.session
            self._channel = self._channel or self._dialer.open(self._endpoint.address)
            method = self._channel.unary_stream(f"/{SERVICE}/Pull")
            try:
                self._call = method(request.SerializeToString(), metadata=self._dialer.access.metadata)
            except RuntimeError:
                # Without the thread that gRPC could not start, the channel's later calls and its close never end.
                self._channel = None
                raise MemoryError("the system has no room for another thread") from None
            if self._redialling:
                self._call.cancel()
        # `interrupt` sets its flag before it looks for a call, so one of the two sees the other.
        if (error := self._interruption) is not None:
            raise type(error)(str(error), task=error.task)
        return self._call

    def interrupt(self, error: Error | None) -> None:
        self._interruption = error
        if error is not None and (call := self._call) is not None:
            call.cancel()
            self._bell.put(None)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
