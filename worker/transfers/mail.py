"""Letters between the members of a pool, within one op.

Letters go in pairs: whoever writes to a peer also waits for that peer's. A push is only the quick way. A letter that is
large, late or lost is pulled, so its writer keeps it until the peer's next one shows that it has arrived. Of a large
one only a notice is pushed, and the large letters of one exchange are pulled side by side.

A member whose op fails tells all the others, who then fail alike instead of waiting. Every member has the same ops in
the same order, and none waits for a later op than its own, so no wait can form a cycle.
"""

from __future__ import annotations

import contextlib
import functools
import math
import queue
import socket
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from farhand.cluster.transport.interface import SHARED_MEMORY, TCP, Delivery
from farhand.protos import encoding, wire
from farhand.protos.encoding import Item
from farhand.protos.errors import Failure, UnavailableError
from farhand.protos.pools import BROKEN
from farhand.worker.execution.executor import Executor, cancelled
from farhand.worker.transfers.errands import MAX_AT_ONCE, Errand
from farhand.worker.transfers.letter_sockets import LetterSockets
from farhand.worker.transfers.pulls import Pulls

FIRST_PIN = 1 << 63  # The client's own numbers stay below this.
_STEPS = 1 << 21  # Ops are counted modulo this, which is far more than a member can be behind.
ABORT, VOTE = 0xFFFF, 0xFFFE  # Rounds that all members agree on, however far each has come in the op.
_DRAIN_EVERY = 1 << 10  # Or a letter that nobody waits for could lie in its socket until the count has gone round.
_KEPT_FAILURES = 1024
FORGOTTEN = "another task of the pool was out of reach for too long to hear how the op ended here"
_QUIET_WAIT = 0.05  # The client is told of a longer wait.


class Address(NamedTuple):
    """What a letter's pin says."""

    team: int
    step: int  # The op's number in the team.
    round: int  # How many letters these two have exchanged in the op.
    rank: int  # The reader's.

    @property
    def pin(self) -> int:
        return FIRST_PIN | self.team << 49 | self.step << 28 | self.round << 12 | self.rank

    @staticmethod
    def of(pin: int) -> Address:
        return Address(pin >> 49 & wire.MAX_TEAMS - 1, pin >> 28 & _STEPS - 1, pin >> 12 & 0xFFFF, pin & 0xFFF)


class Mail:
    """One session's. The event loop calls `deliver`, `adopt`, `answer`, `end` and `reconsider`, its thread the rest."""

    def __init__(
        self,
        executor: Executor,
        pulls: Pulls,
        failure_timeout: float,
        push: Callable[[int, int, bytes, int], None],
        held_up_by: Callable[[int], AbstractContextManager[None]],
    ) -> None:
        self._executor, self._pulls, self._push, self._held_up_by = executor, pulls, push, held_up_by
        self._failure_timeout = failure_timeout
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Guards the fields below.
        self._steps: Counter[int] = Counter()  # For each team, the op that is running or comes next.
        self._received: dict[tuple[int, int], dict[tuple[int, int], tuple[memoryview, str]]] = {}
        self._written: dict[int, bytes | list[Item]] = {}
        self._failures: OrderedDict[tuple[int, int], Failure] = OrderedDict()
        self._silent: set[int] = set()  # Senders whose last push did not come. Their letters are pulled at once.
        self._waiting = False
        self._cut_off: dict[tuple[int, int], tuple[int, str]] = {}  # By team and sender: the op's `epoch`, and why.
        self._ended: set[int] = set()  # Teams.
        self._expected: dict[int, Address] = {}  # In this exchange, by sender, until somebody pulls them.
        self._errands: dict[int, Errand] = {}  # By sender.
        self._notices: deque[int] = deque()  # The senders of those that came since the exchange last looked.
        self._into: Mapping[int, encoding.Allocator] = {}
        self._is_abandoned = False
        self._is_awaited = False  # Whether a pull may be waiting for the next letter.
        self._sockets = LetterSockets(pulls, self._deliver_directly)
        self.serial = 0  # This session's.
        self.epoch = 0  # The running op's.
        self.is_for_recovery = False  # Whether its bytes are counted as that.

    def deliver(self, sender: int, pin: int, body: memoryview, transport: str) -> None:
        self._file(sender, pin, body, transport)
        self.reconsider()

    def adopt(self, connection: socket.socket, sender: int) -> None:
        """Takes a socket on which that peer will send letters."""
        self._sockets.adopt(connection, sender)
        self.reconsider()

    def _deliver_directly(self, sender: int, pin: int, body: memoryview) -> None:
        self._pulls.faults.stop_transfer()
        self._file(sender, pin, body, SHARED_MEMORY)

    def _file(self, sender: int, pin: int, body: memoryview, transport: str) -> None:
        address = Address.of(pin)
        with self._lock:
            self._silent.discard(sender)
            if not self._is_past(address) and address.team not in self._ended:
                self._received.setdefault(address[:2], {})[sender, address.round] = body, transport
                if not body and self._expected.get(sender) == address:
                    self._notices.append(sender)

    def answer(self, pin: int) -> list[Item] | None:
        """What a pull gets, or None if it has to wait for this session's next letter."""
        address = Address.of(pin)
        with self._lock:
            if (letter := self._written.get(pin)) is not None:
                return encoding.unpack_bundle(letter) if isinstance(letter, bytes) else letter
            if address.team in self._ended:
                return [BROKEN]
            self._is_awaited = True
            if (failure := self._failures.get(address[:2])) is None and self._is_past(address):
                failure = Failure("UnavailableError", FORGOTTEN, self._executor.owner.task.name)
            return None if failure is None or (address.round == VOTE and not self._is_past(address)) else [failure]

    def reconsider(self) -> None:
        if self._waiting:
            self._bell.put(None)
            self._sockets.ring()

    def end(self, teams: Iterable[int]) -> None:
        """Ends the waits for these teams' letters, here and on the peers that pull them."""
        with self._lock:
            if fresh := set(teams) - self._ended:
                self._ended |= fresh
                self._received = {key: letters for key, letters in self._received.items() if key[0] not in fresh}
                self._written = {pin: x for pin, x in self._written.items() if Address.of(pin).team not in fresh}

    def has_ended(self, team: int) -> bool:
        return team in self._ended

    def is_cut_off(self, sender: int) -> bool:
        """After a failed read: whether the client still takes that sender to be there."""
        return self._pulls.obstacle(sender) is None

    def reaches(self, sender: int) -> bool:
        return self._pulls.reaches(sender)

    def share_a_host(self, serials: Sequence[int]) -> bool:
        return self._pulls.share_a_host(serials)

    def close(self) -> None:
        self._sockets.close()
        with self._lock:
            self._received.clear()
            self._written.clear()

    def count_failed_copy(self) -> None:
        self._pulls.count_failure()

    def step(self, team: int) -> int:
        return self._steps[team]

    def advance(self, team: int) -> None:
        with self._lock:
            self._received.pop((team, self._steps[team]), None)
            self._steps[team] = (self._steps[team] + 1) % _STEPS
        if not self._steps[team] % _DRAIN_EVERY:
            self._sockets.drain()

    def note_failure(self, team: int, failure: Failure) -> None:
        with self._lock:
            self._failures[team, self._steps[team]] = failure
            if len(self._failures) > _KEPT_FAILURES:
                self._failures.popitem(last=False)

    def write(self, address: Address, receiver: int, items: Sequence[Item], limit: int, *, keep: bool = True) -> bool:
        """Returns whether the letter is over `limit`. Its arrays must then stay as they are until it is discarded."""
        nbytes = encoding.nbytes(items)
        body = encoding.pack_bundle(items) if nbytes <= limit else b""
        with self._lock:
            if keep and address.team not in self._ended:
                self._written[address.pin] = body or list(items)
            needs_loop, self._is_awaited = self._is_awaited or not body or self._pulls.faults.armed, False
        nbytes *= not self.is_for_recovery
        counters = self._executor.counters
        counters.bytes_sent += nbytes
        if not needs_loop and self._sockets.send(self.serial, receiver, address.pin, body):
            counters.sent_by[SHARED_MEMORY] += nbytes
        else:
            self._push(address.pin, receiver, body, nbytes if body else 0)
        return not body

    def discard(self, pins: Sequence[int]) -> None:
        with self._lock:
            for pin in pins:
                self._written.pop(pin, None)

    @contextlib.contextmanager
    def expecting(self, letters: Mapping[int, Address], into: Mapping[int, encoding.Allocator]) -> Iterator[None]:
        """For a block that reads these senders' letters. While it reads one, it pulls those that prove to be large.

        Not under a memory limit, since only the session's thread can wait for room. What is pulled from a sender in
        `into` goes where its allocator says.
        """
        self._into = into
        if len(letters) > 1 and self._executor.store.memory.limit is None:
            with self._lock:
                self._expected = dict(letters)
                self._notices.extend(sender for sender, address in letters.items() if self._has_notice(address, sender))
        try:
            yield
        finally:
            with self._lock:
                self._expected = {}
                self._notices.clear()
            if self._errands:
                self._is_abandoned = True
                self._pulls.reconsider()
                while self._errands:
                    self._errands.popitem()[1].join()
                self._is_abandoned = False
            self._into = {}

    def read(self, address: Address, sender: int) -> list[Item]:
        """Waits for a letter, or for the failure that stands in for it. A cancel does not end the wait."""
        memory, counters = self._executor.store.memory, self._executor.counters
        self._expected.pop(sender, None)
        if (pushed := self._await_push(address, sender, _QUIET_WAIT)) is None:
            with self._held_up_by(sender):
                pushed = self._await_push(address, sender, min(1.0, self._failure_timeout / 10))
                delivery = self._delivery(address, sender, pushed)
        else:
            delivery = self._delivery(address, sender, pushed)
        nbytes = encoding.nbytes(delivery.items)
        if self.is_for_recovery:
            counters.pool_copied_bytes += nbytes
        else:
            counters.bytes_received += nbytes
            counters.received_by[delivery.transport] += nbytes - delivery.by_grpc - delivery.by_tcp
            counters.received_by[TCP] += delivery.by_tcp
        return [memory.track(item) for item in delivery.items] if nbytes >= wire.LARGE_BYTES else delivery.items

    def _is_past(self, address: Address) -> bool:
        return (address.step - self._steps[address.team]) % _STEPS >= _STEPS // 2

    def _is_unwanted(self, address: Address) -> bool:
        return self._executor.stopped or address.team in self._ended or self._is_abandoned

    def _has_notice(self, address: Address, sender: int) -> bool:
        pushed = self._received.get(address[:2], {}).get((sender, address.round))
        return pushed is not None and not pushed[0]

    def _send_errands(self) -> None:
        while self._notices and sum(errand.is_running for errand in self._errands.values()) < MAX_AT_ONCE:
            address = self._expected.pop(sender := self._notices.popleft(), None)
            if address is not None and self.epoch > self._cut_off.get((address.team, sender), (-1, ""))[0]:
                self._send_errand(address, sender)

    def _send_errand(self, address: Address, sender: int) -> None:
        with contextlib.suppress(RuntimeError):  # The session's thread then pulls it, in its turn.
            self._errands[sender] = Errand(functools.partial(self._pull, address, sender), self.reconsider)

    def _await_pull(self, address: Address, sender: int) -> Delivery:
        """It leaves the pull to an errand while other notices may come."""
        if self._expected and sender not in self._errands:
            self._send_errand(address, sender)
        if (errand := self._errands.get(sender)) is None:
            return self._pull(address, sender)
        self._waiting = True
        try:
            while errand.is_running:
                self._send_errands()
                self._bell.get()
        finally:
            self._waiting = False
        return self._errands.pop(sender).result()

    def _pull(self, address: Address, sender: int) -> Delivery:
        allocate = self._into.get(sender, self._executor.store.memory.allocate)
        unwanted = functools.partial(self._is_unwanted, address)
        return self._pulls.pull(sender, address.pin, math.inf, allocate, unwanted, in_place=sender in self._into)

    def _await_push(self, address: Address, sender: int, seconds: float) -> tuple[memoryview, str] | None:
        deadline, self._waiting = time.monotonic() + seconds, True
        try:
            if sender in self._silent:
                self._sockets.drain()
            while True:
                self._send_errands()
                with self._lock:
                    letters = self._received.get(address[:2], {})
                    if (pushed := letters.pop((sender, address.round), None)) is not None:
                        return pushed
                    if address.round != VOTE and (pushed := letters.get((sender, ABORT))) is not None:
                        return pushed
                    remaining = 0 if sender in self._silent else deadline - time.monotonic()
                if (error := cancelled() if self._is_unwanted(address) else self._pulls.obstacle(sender)) is not None:
                    raise error
                if remaining <= 0:
                    return None
                if self._sockets.is_listening:
                    self._sockets.wait(remaining)
                    while not self._bell.empty():
                        self._bell.get()
                else:
                    with contextlib.suppress(queue.Empty):
                        self._bell.get(timeout=remaining)
        finally:
            self._waiting, error = False, None  # This frame would keep an error, and so the op's arrays, in a cycle.

    def _delivery(self, address: Address, sender: int, pushed: tuple[memoryview, str] | None) -> Delivery:
        if pushed is not None and pushed[0]:
            return Delivery(encoding.unpack_bundle(pushed[0]), pushed[1])
        pulls = self._pulls
        # Ops issued before the client heard that this sender is cut off fail together, not one timeout each.
        epoch, reason = self._cut_off.get((address.team, sender), (-1, ""))
        if self.epoch <= epoch and (peer := pulls.peers.get(sender)) is not None:
            raise UnavailableError(reason, task=peer.task)
        with self._lock:
            if pushed is None and (sender, address.round) not in self._received.get(address[:2], ()):
                self._silent.add(sender)
        try:
            return self._await_pull(address, sender)
        except UnavailableError as error:
            if pulls.obstacle(sender) is None:
                self._cut_off[address.team, sender] = self.epoch, str(error)
                pulls.count_failure()
            raise
