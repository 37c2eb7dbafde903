"""The receiving side of copies between workers.

A push is only a shortcut. Whatever is large, late, lost or finds the inbox full is pulled from the sender, who keeps it
pinned until the client has seen the receive run.
"""

from __future__ import annotations

import contextlib
import queue
import threading
import time
from collections import OrderedDict

from farhand.cluster.channels import Dialer
from farhand.cluster.door import Door
from farhand.cluster.transfer import Source
from farhand.protos import encoding, wire
from farhand.protos.errors import Error, StaleHandleError, UnavailableError
from farhand.protos.worker_pb2 import Peer
from farhand.worker.executor import Executor, cancelled

_PUSH_WAIT = 0.05
_MAX_BYTES = 32 * wire.MIB
_MAX_PARCELS = 1 << 16


class Inbox:
    """One session's. The event loop delivers and sets the view, the executor's thread collects; `_lock` guards both."""

    def __init__(self, executor: Executor, dialer: Dialer) -> None:
        self._executor, self._dialer = executor, dialer
        self._lock = threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._parcels: OrderedDict[int, tuple[bytes | memoryview, bool]] = OrderedDict()
        self._bytes = 0
        self._too_late: OrderedDict[int, None] = OrderedDict()
        self._awaited = 0
        self._silent: set[int] = set()  # Senders whose last push did not come. Their parcels are pulled at once.
        self._pulling: tuple[int, Source] | None = None
        self.peers: dict[int, Peer] = {}
        # The executor's thread alone uses these.
        self._sources: dict[int, Source] = {}
        self._unreachable: dict[int, tuple[int, str]] = {}
        self.failed_copies = 0

    def deliver(self, sender: int, pin: int, body: memoryview, by_door: bool) -> None:
        with self._lock:
            self._silent.discard(sender)
            if pin in self._too_late:
                del self._too_late[pin]
            elif pin not in self._parcels:
                kept = body if self._bytes + len(body) <= _MAX_BYTES else b""
                self._parcels[pin] = kept, by_door
                self._bytes += len(kept)
                if len(self._parcels) > _MAX_PARCELS:
                    self._bytes -= len(self._parcels.popitem(last=False)[1][0])
                if pin == self._awaited:
                    self._bell.put(None)

    def holds(self, pin: int) -> bool:
        """Whether the whole parcel is here."""
        return bool(self._parcels.get(pin, (b"",))[0])

    def is_on_its_way(self, sender: int, pin: int) -> bool:
        return pin not in self._parcels and sender not in self._silent and self._obstacle(sender) is None

    def reconsider(self) -> None:
        """Ends a wait that a new view or a cancel has made pointless."""
        with self._lock:
            if self._awaited:
                self._bell.put(None)
            if self._pulling is not None and (error := self._obstacle(self._pulling[0])) is not None:
                self._pulling[1].interrupt(error)

    def collect(self, sender: int, pin: int, known_failures: int) -> tuple[list[encoding.Item], bool]:
        """Waits for a parcel, or raises why it cannot come. Also says whether it was pushed through the door."""
        body, by_door = self._await_push(sender, pin)
        if self._executor.skipping:
            raise cancelled()
        if body:
            return encoding.unpack_parcel(body), by_door
        # Copies issued before the client heard that this sender is cut off fail together, not after a timeout each.
        failures, reason = self._unreachable.get(sender, (0, ""))
        if known_failures < failures and sender in self.peers:
            raise UnavailableError(reason, task=self.peers[sender].task)
        try:
            return self._pull(sender, pin), False
        except UnavailableError as error:
            self._unreachable[sender] = self.failed_copies + 1, str(error)
            raise

    def close(self) -> None:
        for source in self._sources.values():
            source.close()
        with self._lock:
            self._parcels.clear()

    def _obstacle(self, sender: int) -> Error | None:
        peer = self.peers.get(sender)
        if self._executor.skipping:
            return cancelled()
        if peer is None:
            return StaleHandleError("its sender has left the cluster")
        if peer.gone:
            return StaleHandleError(f"{peer.task} ({peer.address}) {peer.gone}", task=peer.task)
        if peer.down:
            return UnavailableError(f"{peer.task} ({peer.address}) cannot be reached", task=peer.task)
        return None

    def _await_push(self, sender: int, pin: int) -> tuple[bytes | memoryview, bool]:
        deadline = time.monotonic() + _PUSH_WAIT
        while True:
            with self._lock:
                self._awaited = 0
                if (parcel := self._parcels.pop(pin, None)) is not None:
                    self._bytes -= len(parcel[0])
                    return parcel
                remaining = deadline - time.monotonic()
                if remaining <= 0 or sender in self._silent or self._obstacle(sender):
                    self._silent.add(sender)
                    self._too_late[pin] = None
                    if len(self._too_late) > _MAX_PARCELS:
                        self._too_late.popitem(last=False)
                    return b"", False
                self._awaited = pin
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=remaining)

    def _pull(self, sender: int, pin: int) -> list[encoding.Item]:
        peers = self.peers
        for serial in [serial for serial in self._sources if serial not in peers or peers[serial].gone]:
            self._sources.pop(serial).close()
            self._unreachable.pop(serial, None)
        with self._lock:
            if (error := self._obstacle(sender)) is not None:
                raise error
            peer = self.peers[sender]
            if sender not in self._sources:
                self._sources[sender] = Source(
                    self._dialer, peer.task, peer.address, peer.session, Door(peer.door, peer.session)
                )
            source = self._sources[sender]
            source.interruption = None
            self._pulling = sender, source
        try:
            return source.pull(pin, self._executor.task.memory.allocate)
        finally:
            with self._lock:
                self._pulling = None

    def set_view(self, peers: dict[int, Peer]) -> None:
        with self._lock:
            self.peers = peers
        self.reconsider()
