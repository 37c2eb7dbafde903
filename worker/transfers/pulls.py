"""A session's peers, and pulling bundles from them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Sequence

import grpc

from farhand.cluster.specs.address import split_address
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.interface import Delivery, Endpoint
from farhand.cluster.transport.route import Route
from farhand.protos import encoding
from farhand.protos.errors import Error, InternalError, StaleHandleError, UnavailableError
from farhand.protos.worker_pb2 import Peer
from farhand.worker.execution.executor import cancelled
from farhand.worker.storage.faults import Faults
from farhand.worker.storage.spare import SPARE


class Pulls:
    """Several threads may pull at once. `_lock` guards every write, and the event loop replaces `peers`."""

    def __init__(self, dialer: Dialer, faults: Faults, *, may_map: bool) -> None:
        """`may_map` allows shared memory."""
        self._dialer, self.faults, self._may_map = dialer, faults, may_map
        self._lock = threading.Lock()
        self._idle: dict[int, list[Route]] = {}
        self._busy: dict[Route, tuple[int, Callable[[], bool]]] = {}
        self._unreachable: dict[int, tuple[int, str]] = {}
        self.peers: dict[int, Peer] = {}
        self.failed_copies = 0

    def count_failure(self) -> None:
        with self._lock:
            self.failed_copies += 1

    def obstacle(self, sender: int) -> Error | None:
        """Why the client's list of peers says that nothing will come from this sender."""
        peer = self.peers.get(sender)
        if peer is None:
            return StaleHandleError("its sender has left the cluster")
        if peer.broken:
            return InternalError(peer.gone)
        if peer.gone:
            return StaleHandleError(f"{peer.task} ({peer.address}) {peer.gone}", task=peer.task)
        if peer.down:
            return UnavailableError(f"{peer.task} ({peer.address}) cannot be reached", task=peer.task)
        return None

    def pull(
        self,
        sender: int,
        pin: int,
        known_failures: float,
        allocate: encoding.Allocator,
        unwanted: Callable[[], bool],
        final: Callable[[], bool] = lambda: True,
        following: Sequence[int] = (),
        in_place: bool = False,
    ) -> Delivery:
        """Waits for a bundle, or raises why it cannot come.

        `unwanted` is asked again at each `reconsider`. `final` says whether a failure now is the copy's failure.
        `following` are the pins that the caller will pull from this sender next, and in that order.
        """
        self._close_departed()
        with self._lock:
            route = self._take_route(sender, pin)
            if (error := cancelled() if unwanted() else self._refusal(sender, known_failures)) is None:
                route = route or self.route_to(self.peers[sender])
                route.interrupt(None)
                self._busy[route] = sender, unwanted
        if error is not None:
            if route is not None:
                route.close()  # It may have asked ahead for this bundle.
            try:
                raise error
            finally:
                del error  # This frame would keep it, and so its callers' arrays, in a cycle.
        assert route is not None
        try:
            with SPARE.guarding(allocate) as guarded:
                delivery = route.pull(pin, guarded, following=following, in_place=in_place or not self._may_map)
        except UnavailableError as error:
            with self._lock:
                if final():
                    self._unreachable[sender] = self.failed_copies + 1, str(error)
            raise
        finally:
            if route.next_pin == pin:  # It failed before it began.
                route.close()
            with self._lock:
                del self._busy[route]
                self._idle.setdefault(sender, []).append(route)
        if self.faults.armed and final():
            self.faults.during("transfer")
        return delivery

    def share_a_host(self, serials: Sequence[int]) -> bool:
        """Whether these sessions look as if they could pass memory to each other."""
        peers = [peer for peer in map(self.peers.get, serials) if peer is not None]
        return all(peer.local_socket for peer in peers) and len({split_address(x.address)[0] for x in peers}) <= 1

    def reaches(self, serial: int) -> bool:
        """Asks that peer now, and does not wait long."""
        if (peer := self.peers.get(serial)) is not None:
            with contextlib.suppress(grpc.RpcError):
                return self._dialer.hello(peer.address, min(1.0, self._dialer.failure_timeout / 4)).task == peer.task
        return False

    def route_to(self, peer: Peer) -> Route:
        endpoint = Endpoint(peer.task, peer.address, peer.session, peer.local_socket, peer.data_address, peer.data_key)
        return Route(self._dialer, endpoint, midway=self.faults.stop_transfer)

    def set_peers(self, peers: dict[int, Peer]) -> None:
        with self._lock:
            self.peers = peers

    def reconsider(self) -> None:
        """Ends the pulls that a new list of peers or a cancel has made pointless."""
        with self._lock:
            for route, (sender, unwanted) in self._busy.items():
                if (error := cancelled() if unwanted() else self.obstacle(sender)) is not None:
                    route.interrupt(error)

    def close(self) -> None:
        """For when no thread pulls any more."""
        for routes in self._idle.values():
            for route in routes:
                route.close()

    def _refusal(self, sender: int, known_failures: float) -> Error | None:
        if (error := self.obstacle(sender)) is not None:
            return error
        # Copies issued before the client heard that this sender is cut off fail together, not one timeout each.
        failures, reason = self._unreachable.get(sender, (0, ""))
        return UnavailableError(reason, task=self.peers[sender].task) if known_failures < failures else None

    def _take_route(self, sender: int, pin: int) -> Route | None:
        """The idle one that has asked for this bundle already, or else one that has asked for none."""
        idle = self._idle.get(sender, [])
        for wanted in (pin, None):
            for index in reversed(range(len(idle))):
                if idle[index].next_pin == wanted:
                    return idle.pop(index)
        return None

    def _close_departed(self) -> None:
        with self._lock:
            departed = [serial for serial in self._idle if serial not in self.peers or self.peers[serial].gone]
            routes = [route for serial in departed for route in self._idle.pop(serial)]
            for serial in departed:
                self._unreachable.pop(serial, None)
        for route in routes:
            route.close()
