"""Which tasks a context has. Workers learn their peers from the list that it publishes."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

import grpc

from farhand.client.connection.link import Link
from farhand.client.connection.session import LOST, Session
from farhand.client.connection.topology import Topology
from farhand.client.events.journal import Journal
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import Future, Signal, wait_for
from farhand.client.threads.weak_set import WeakMembers
from farhand.client.values import signatures
from farhand.client.values.place import Place
from farhand.cluster.specs.device import Device, parse_task, task_name
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.fault_proxy import alongside
from farhand.protos import errors
from farhand.protos.instructions import Query
from farhand.protos.worker_pb2 import Peer, PeerList
from farhand.worker.monitoring.counters import Counters
from farhand.worker.storage.variables import TaskContext

DRAIN_SECONDS = 2.0  # How long a task that leaves gets to finish its variable updates and hand over its copies.
_FAREWELL = 0.5
# How far a pool's work has come: it is with the sessions, its updates are done, all is done, the pool is at rest.
ISSUED, UPDATED, DONE, SETTLED = "issued", "updated", "done", "settled"


class Observer(Protocol):
    """An open profile."""

    path: str

    def include(self, session: Session) -> None: ...


class PoolState(Protocol):
    """A pool. None of these waits, but for `join`."""

    device: Any  # The `Pool`.

    @property
    def queued(self) -> int:
        """How many entries it has not passed on to its members."""

    def barrier(self, level: str) -> Future:
        """Done once its work so far has come that far. The answer is a failure to raise, or None."""

    def farewell(self, sessions: Sequence[Session]) -> Future:
        """Done once it has moved its blocks off these, which are departing, or with the failure that says why not."""

    def needs(self, session: Session) -> bool:
        """Whether it uses that one, or may yet turn to it for blocks."""

    def cancel(self, stamp: int) -> None: ...
    def amend(self, seen: errors.Failure | None, containers: Sequence[str]) -> None: ...
    def notice(self, session: Session, notice: Sequence[Any]) -> None: ...
    def stir(self) -> None: ...
    def join(self) -> None: ...


class ContextState:
    """The inside of a context.

    `dialled`, `links`, `departing`, `serving`, `topology` and `peers` are replaced whole, under `_lock`, and read
    without it. `changing` admits one change of membership at a time; links never take it.
    """

    def __init__(
        self, dialer: Dialer, lease: float, client: Place, owner: TaskContext, policy: str, default: Device | None
    ) -> None:
        self.dialer, self.lease, self.client, self.owner = dialer, lease, client, owner
        self.policy, self.default_device = policy, default
        self.counters, self.journal = Counters(), Journal()
        self.dialled: dict[str, Link] = {}  # Every task of the cluster.
        self.links: dict[str, Link] = {}  # Those that have ever answered.
        self.departing: Sequence[Link] = ()  # Those that have left the cluster, and are handing over what they hold.
        self.is_open_ended = False  # Whether tasks of any name may yet come by themselves.
        self.serving: Sequence[Place] = ()  # The places of `links` and `departing`, as of one moment.
        self.changes = Signal()
        self.topology, self.peers = Topology(client, [], {}), PeerList()
        self.pools: dict[object, PoolState] = {}  # By their arguments. It is replaced whole.
        self.teams = itertools.count()  # Numbers each set of sessions that a pool has had.
        self.closed = ""
        self.profile: Observer | None = None
        self.unflushed: set[Session] = set()  # Those with a send that some later wait may depend on.
        self.downloads: WeakMembers[Future] = WeakMembers()  # Copies to the client, which `sync` waits for.
        self.in_doubt: deque[Session] = deque()  # Those that ended with variable updates unconfirmed.
        self.unseen: list[errors.Failure] = []  # Failed variable updates on tasks that have left.
        self.detours: dict[str, Callable[[str], str]] = {}  # For the task at an address, what it dials for a peer's.
        self.filters: dict[str, tuple[Device, ...]] = {}
        self._departed: deque[Peer] = deque(maxlen=64)
        self._ended_teams: deque[int] = deque(maxlen=256)
        self._lock, self.changing = threading.Lock(), threading.Lock()

    @property
    def sessions(self) -> list[Session]:
        return [link.session for link in (*self.links.values(), *self.departing)]

    def check_open(self) -> None:
        if self.closed:
            raise errors.FailedPreconditionError(self.closed)

    def link(self, task: str | Device) -> Link | None:
        """None for the client's own task."""
        self.check_open()
        name, links = task_name(*parse_task(task)), self.links
        if name not in links and (awaited := self.dialled.get(name)) is not None:
            return awaited
        if name not in links and name != self.client.task:
            raise errors.InvalidArgumentError(f"unknown task {name}. The cluster has {', '.join(links) or 'no tasks'}")
        return links.get(name)

    def flush(self) -> None:
        for session in tuple(self.unflushed):
            self.unflushed.discard(session)
            session.flush()

    def ask_all(self, sessions: Iterable[Session], query: str, *arguments: object) -> dict[Session, Future]:
        futures: dict[Session, Future] = {session: session.request(Query, query, arguments) for session in sessions}
        self.flush()
        for session in futures:
            session.flush()
        return futures

    def sync(self, sessions: Iterable[Session], deadline: float | None, also: Iterable[Future] = ()) -> list[Future]:
        """Waits for their work, and raises if one is lost. Each answer is an unseen failed update, or None."""
        barriers = self.ask_all(sessions, "sync")
        wait_for([*barriers.values(), *also], deadline, lambda answer: answer is LOST)
        for session, barrier in barriers.items():
            if barrier.done and barrier.answer is LOST:
                raise session.loss()
        return list(barriers.values())

    def publish(self) -> None:
        with self._lock:
            self.links = {task: link for task, link in self.dialled.items() if link.session.places}
            links = [(link, link.session) for link in self.links.values()]
            filters = {session.task: tuple(map(Device, session.identity.device_filters)) for _, session in links}
            places = [place for _, session in links for place in session.places]
            self.serving = [*places, *(place for link in self.departing for place in link.session.places)]
            awaited = [Device(task) for task in self.dialled if task not in self.links]
            self.topology = Topology(self.client, places, filters | self.filters, awaited)
            links += [(link, link.session) for link in self.departing]
            peers = [*self._departed, *(_peer(session, link.down) for link, session in links)]
            self.peers = PeerList(peers=peers, ended_teams=self._ended_teams)
        for _, session in links:
            if session.up:
                session.wake()
        self.stir_pools()

    def change(self, links: dict[str, Link], leaving: Sequence[Link], filters: dict[str, tuple[Device, ...]]) -> None:
        with self._lock:
            self.departing, self.dialled, self.filters = leaving, links, filters
        self.publish()

    def forget(self, links: Sequence[Link]) -> None:
        """These were departing, and have been closed."""
        if links:
            with self._lock:
                self.departing = [link for link in self.departing if link not in links]
                for link in links:
                    self._note_departure(link.session)
            self.publish()
            _join(links)

    def stir_pools(self) -> None:
        self.changes.notify()
        for pool in self.pools.values():
            pool.stir()

    def await_pools(self, level: str, deadline: float | None) -> list[Future]:
        barriers = [pool.barrier(level) for pool in self.pools.values()]
        if barriers:
            wait_for(barriers, deadline, lambda answer: False)
        return barriers

    def end_team(self, number: int) -> None:
        """Has the workers skip what is queued for one of a pool's teams."""
        with self._lock:
            self._ended_teams.append(number)
        self.publish()

    def divert(self, session: Session, peers: PeerList) -> None:
        """Rewrites the copy of the list that goes to a task whose own connections must take a detour."""
        if (detour := self.detours.get(session.link.address)) is not None:
            for peer in peers.peers:
                if not peer.gone and peer.serial != session.serial:
                    beside = defaultdict(str, {peer.address: peer.data_address})
                    peer.address, peer.local_socket = detour(peer.address), ""
                    peer.data_address = peer.data_address and alongside(peer.address, beside.__getitem__)

    def retired(self, session: Session) -> None:
        with self._lock:
            self._note_departure(session)
        self.publish()

    def _note_departure(self, session: Session) -> None:
        if session.has_updates and session.update_reported != session.updated:
            self.in_doubt.append(session)
        self._departed.append(_peer(session, True))

    def catch_up(self, task: str) -> None:
        """Gives the work that is queued on a task a moment to finish."""
        link, deadline = self.links.get(task), time.monotonic() + DRAIN_SECONDS
        with contextlib.suppress(errors.DeadlineExceededError):
            self.await_pools(DONE, deadline)
            if link is not None and link.session.up and link.session.has_work:
                wait_for(list(self.ask_all([link.session], "sync").values()), deadline, bool)

    def is_alive(self, link: Link) -> bool:
        """Asks now. If the task answers, it also takes work by the time that this returns."""
        deadline = time.monotonic() + self.dialer.failure_timeout
        alive = []

        def ask() -> None:
            try:
                identity = self.dialer.hello(link.address, self.dialer.failure_timeout * 0.8)
            except grpc.RpcError as error:
                # A worker whose op holds the GIL cannot answer, but its connection goes on answering pings.
                alive.append(error.code() == grpc.StatusCode.DEADLINE_EXCEEDED and link.session.up)
            else:
                alive.append(identity.task == link.task and link.await_incarnation(identity.incarnation, deadline))

        uninterrupted(ask)
        return alive[0]

    def close(self, reason: str) -> None:
        self.closed = reason
        self.changes.notify()

        def close() -> None:
            with self.changing:
                self.stir_pools()
                for pool in self.pools.values():
                    pool.join()
                dismiss(self.dialled.values(), closed=reason)
            signatures.forget()

        uninterrupted(close)

    def disown(self, reason: str) -> None:
        """In a forked child, which has none of the threads and must touch none of the connections."""
        self.closed = reason
        for session in self.sessions:
            session.closed, session.up, session.room = reason, False, 0


def _peer(session: Session, down: bool) -> Peer:
    address = session.link.address
    return Peer(
        serial=session.serial,
        task=session.task,
        address=address,
        session=session.key,
        down=down,
        gone=session.gone,
        local_socket=session.endpoint.local_socket,
        broken=session.broken,
        data_address=session.endpoint.data_address,
        data_key=session.endpoint.data_key,
    )


def dismiss(links: Iterable[Link], *, gone: str = "", closed: str = "") -> None:
    for link in links:
        link.close(gone=gone, closed=closed)
    _join(links)


def _join(links: Iterable[Link]) -> None:
    deadline = time.monotonic() + _FAREWELL
    for link in links:
        if link.thread.ident is not None:
            link.join(deadline)
