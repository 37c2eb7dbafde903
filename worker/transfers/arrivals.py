"""Large uploads and large or late copies, which come in beside a session's ops and hold up only what needs them.

A batch announces a transfer, and its last instruction is that transfer's *point* in program order. The bytes may move
before the point is reached, and after. They *land* in the store only after it, by whoever runs the batches.

Transfers start in the order of their points, so one never queues behind a later one that may depend on it.
A small copy is not announced. It becomes a transfer at its point, if its push has not come by then.
"""

from __future__ import annotations

import itertools
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.cluster.transport.interface import Delivery
from farhand.cluster.transport.tcp_pulls import MAX_AHEAD
from farhand.protos import encoding, wire
from farhand.protos.errors import Error, ResourceExhaustedError, bug
from farhand.protos.instructions import Pull, Receive, Upload
from farhand.worker.execution.executor import cancelled
from farhand.worker.storage.memory import Memory
from farhand.worker.storage.spare import SPARE
from farhand.worker.threads.limits import show_name
from farhand.worker.transfers.arrival import CLIENT, LATE, Arrival
from farhand.worker.transfers.inbox import Inbox
from farhand.worker.transfers.pulls import Pulls
from farhand.worker.transfers.uploads import Uploads

# What starts ahead of its point takes memory that the ops before it may not have freed yet.
MAX_AHEAD_BYTES = 512 * wire.MIB
MAX_LATE = 1024  # Further ones are waited for at their point.
_LINGER = 1.0  # How long a sender's thread waits for its next transfer.


class _Copy(Arrival):
    def __init__(self, batch: int, pull: Pull | Receive, pulls: Pulls) -> None:
        super().__init__(batch, pull.site, pull.outputs, pull.sender, pull.pin, pull.nbytes or 0)
        self._known_failures, self._pulls = pull.known_failures, pulls

    def bring(self, allocate: encoding.Allocator) -> Delivery:
        """A failure ahead of its point does not count, since the sender may be back by then."""
        while True:
            try:
                return self._pulls.pull(
                    self.sender,
                    self.number,
                    self._known_failures,
                    allocate,
                    self.ended.is_set,
                    self.decided.is_set,
                    self.following,
                )
            except (Error, MemoryError):
                if self.decided.is_set():
                    raise
            self.decided.wait()


class _LateCopy(_Copy):
    def __init__(self, receive: Receive, pulls: Pulls, inbox: Inbox) -> None:
        super().__init__(LATE, receive, pulls)
        self._inbox = inbox

    def bring(self, allocate: encoding.Allocator) -> Delivery:
        """Its push has often come while the one before it was pulled."""
        return self._inbox.forgo(self.number) or super().bring(allocate)


class Arrivals:
    """One session's. Each sender's transfers move on a thread of their own, which calls `stirred` when there is news.

    The event loop calls `announce` and feeds `uploads`, and whoever runs the batches `reach_point`, `add_late` and
    `take_ended`, which alone change `due`. `_lock` guards the rest.
    """

    def __init__(self, memory: Memory, pulls: Pulls, stirred: Callable[[], None]) -> None:
        self._memory, self._pulls, self._stirred = memory, pulls, stirred
        self._lock = threading.Lock()
        self._announced: deque[Arrival] = deque()  # Before their point.
        self._unstarted: deque[Arrival] = deque()
        self._lanes: dict[tuple[int, bool], queue.SimpleQueue[Arrival | None]] = {}
        self._queued: dict[tuple[int, bool], deque[int]] = {}  # The numbers of what is in each lane.
        self._served: set[tuple[int, bool]] = set()  # The lanes that have a thread.
        self._threads: list[threading.Thread] = []
        self._stopped = False
        self.due: dict[Arrival, None] = {}  # After their point and not landed, oldest first.
        self.news = False  # One of those may have ended.
        self.uploads = Uploads(stirred, pulls.faults.stop_transfer)

    def announce(self, batch: int, code: int, item: Any) -> None:
        if len(self._announced) > 2 * wire.WINDOW_BATCHES:
            raise ValueError("too many transfers were announced ahead of their point")
        if code == wire.PULL:
            arrival: Arrival = _Copy(batch, Pull(*item), self._pulls)
        elif code == wire.UPLOAD:
            arrival = self.uploads.begin(batch, Upload(*item))
        else:
            raise ValueError(f"{code!r} is not a transfer")
        with self._lock:
            self._announced.append(arrival)
            self._unstarted.append(arrival)
            self._start_in_order()

    def reach_point(self, skipping: Callable[[], bool]) -> Arrival:
        room = self._reserve(self._announced[0].nbytes)
        with self._lock:
            arrival = self._announced.popleft()
            self._make_due(arrival, room, skipping())
            self._start_in_order()
        self._pulls.reconsider()
        return arrival

    def add_late(self, receive: Receive, inbox: Inbox, skipping: Callable[[], bool]) -> Arrival:
        arrival = _LateCopy(receive, self._pulls, inbox)
        room = self._reserve(arrival.nbytes)
        with self._lock:
            self._make_due(arrival, room, skipping() or self._stopped)
            if not self._stopped:
                self._start(arrival)
        return arrival

    def moving(self) -> tuple[list[int], list[int]]:
        """What has reached its point and not ended: the batches of large transfers, and the pins of late copies.

        Those that failed have been counted.
        """
        with self._lock:
            moving = [arrival for arrival in self.due if arrival.outcome is None]
        return [x.batch for x in moving if x.batch != LATE], [x.number for x in moving if x.batch == LATE]

    def take_ended(self) -> list[Arrival]:
        with self._lock:
            self.news = False
            ended = [arrival for arrival in self.due if arrival.ended.is_set()]
            for arrival in ended:
                del self.due[arrival]
        return ended

    def cancel(self) -> None:
        """Ends the copies that have reached their point. Such an upload counts as running, and finishes."""
        with self._lock:
            for arrival in self.due:
                if arrival.sender != CLIENT:
                    self._end(arrival, cancelled())
        self._pulls.reconsider()
        self._stirred()

    def stop(self) -> None:
        """Ends every transfer, and starts no more."""
        with self._lock:
            self._stopped = True
            for arrival in (*self.due, *self._announced):
                self._end(arrival, cancelled())
            self.uploads.stop()
            for waiting in self._lanes.values():
                waiting.put(None)
        self._pulls.reconsider()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join()
        with self._lock:
            for held in (self.due, self._announced, self._unstarted, self._lanes, self._queued):
                held.clear()

    def _reserve(self, nbytes: int) -> Any:
        """It may wait, so `_lock` is not held."""
        try:
            return self._memory.stand_in(nbytes)
        except (Error, MemoryError):
            return None  # The transfer finds that out itself, unless what it brings is its source's failure.

    def _make_due(self, arrival: Arrival, room: Any, skipped: bool) -> None:
        arrival.is_due, self.due[arrival] = True, None
        outcome, arrival.outcome = arrival.outcome, None
        if skipped:
            outcome = cancelled()  # Having come early does not save it.
        if outcome is not None:
            self._end(arrival, outcome)
        else:
            arrival.room = room
        arrival.decided.set()

    def _end(self, arrival: Arrival, outcome: Delivery | Exception) -> None:
        if arrival.outcome is None and (arrival in self.due or not arrival.is_due):
            arrival.outcome = outcome
            if arrival.is_due and isinstance(outcome, Exception):
                self._pulls.count_failure()
            self.news |= arrival.is_due
            arrival.ended.set()
            arrival.decided.set()

    def _start_in_order(self) -> None:
        while self._unstarted and not self._stopped:
            arrival = self._unstarted[0]
            if not arrival.is_due and (self._memory.limit is not None or arrival.nbytes > MAX_AHEAD_BYTES):
                return
            self._start(self._unstarted.popleft())

    def _start(self, arrival: Arrival) -> None:
        self._lanes.setdefault(arrival.lane, queue.SimpleQueue()).put(arrival)
        self._queued.setdefault(arrival.lane, deque()).append(arrival.number)
        if arrival.lane not in self._served:
            try:
                SPARE.cover(self._open_lane, arrival.lane)
            except MemoryError as error:  # It stays in the lane, so that a later thread takes an upload's chunks.
                self._end(arrival, ResourceExhaustedError(str(error)))
                self._stirred()

    def _open_lane(self, lane: tuple[int, bool]) -> None:
        waiting = self._lanes[lane]
        thread = threading.Thread(target=self._serve, args=(lane, waiting), name="farhand-arrivals", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            raise MemoryError("the system has no room for another thread") from None
        self._served.add(lane)
        self._threads = [*(other for other in self._threads if other.is_alive()), thread]

    def _serve(self, lane: tuple[int, bool], waiting: queue.SimpleQueue[Arrival | None]) -> None:
        show_name(threading.current_thread())
        while True:
            try:
                if (arrival := waiting.get(timeout=_LINGER)) is None:
                    return
                self._move(arrival)
                del arrival
            except queue.Empty:
                with self._lock:
                    if waiting.empty():
                        del self._lanes[lane], self._queued[lane]
                        self._served.remove(lane)
                        return

    def _move(self, arrival: Arrival) -> None:
        with self._lock:
            (queued := self._queued[arrival.lane]).popleft()
            if arrival.batch != LATE:  # A late copy is mostly brought by its push after all.
                arrival.following = list(itertools.islice(queued, MAX_AHEAD))
        try:
            outcome: Any = arrival.bring(self._memory.allocate if arrival.room is None else np.empty)
        except (Error, MemoryError) as error:
            SPARE.spend_on(error)
            outcome = error.with_traceback(None)  # Its frames hold what had come so far.
        except Exception as error:
            outcome = bug("a transfer", error)
        with self._lock:
            self._end(arrival, outcome)
            del outcome  # An array is written in place only if nothing else holds it.
        self._stirred()
