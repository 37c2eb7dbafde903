"""Who holds an array's buffer, and how much memory a task's arrays take."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from farhand.cluster.launch.cgroups import cap_memory
from farhand.protos import wire
from farhand.protos.errors import ResourceExhaustedError

# An array costs about this much in bookkeeping alone, so without a floor, tiny ones would slip far past the limit.
MIN_ARRAY_BYTES = 512
# A vote on a step's updates must reach even a full task. It travels as any array does, so its empty shape marks it.
VOTE_SHAPE = (0, int.from_bytes(b"vote"))


def owner(array: NDArray[Any]) -> NDArray[Any]:
    """The array whose buffer this one looks into."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def total_bytes(values: Iterable[Any]) -> int:
    """Counts a buffer once, however many views it has."""
    buffers = (owner(value) if isinstance(value, np.ndarray) else value for value in values)
    return sum({id(buffer): getattr(buffer, "nbytes", 0) for buffer in buffers}.values())


def is_counted(buffer: NDArray[Any]) -> bool:
    """One that is mapped from a file is not, since the kernel can take its pages back."""
    return buffer.base is None or getattr(buffer.base, "takes_memory", False)


def _owns_data(array: NDArray[Any]) -> bool:
    return array.flags.owndata or hasattr(array.base, "is_own_buffer")


def _references(box: Any, key: Any) -> int:
    return sys.getrefcount(box[key])


_ALONE = _references([np.empty(0)], 0)


def held_alone(box: Any, key: Any = 0) -> bool:
    """Whether `box[key]` may be overwritten: no handle, view, transfer or user code could tell."""
    if type(box[key]) is not np.ndarray or _references(box, key) != _ALONE:
        return False
    array = box[key]
    if type(array.base) is not np.ndarray or not array.flags.writeable:
        return bool(array.flags.writeable and _owns_data(array))
    # A view that skips part of its buffer, or repeats it, is copied instead.
    whole = _owns_data(array.base) and array.base.nbytes == array.nbytes
    return bool(whole and array.flags.forc and sys.getrefcount(array.base) == _ALONE)


def sealed_alone(box: list[Any]) -> bool:
    """Whether `box[0]` is all that holds some shared memory, which a copy would therefore only replace."""
    if type(box[0]) is not np.ndarray or _references(box, 0) != _ALONE or type(box[0].base) is not np.ndarray:
        return False
    array: Any = box[0]
    shared = getattr(array.base.base, "takes_memory", False) and array.nbytes <= array.base.nbytes
    return bool(shared and sys.getrefcount(array.base) == _ALONE)


def _available(otherwise: int) -> int:
    """The bytes that Linux could hand out without swapping."""
    with contextlib.suppress(OSError, IndexError), open("/proc/meminfo", "rb", buffering=0) as figures:
        return int(figures.read(256).partition(b"MemAvailable:")[2].split()[0]) * wire.KIB
    return otherwise


class _Buffer(weakref.ref[NDArray[Any]]):
    __slots__ = ("key", "nbytes")
    key: int
    nbytes: int


Waiter = Callable[[Callable[[], int]], None]  # It is given a function that says how many bytes are lacking.


class Reserve(Protocol):
    """Arrays that are held in case of a loss, and that give way to any other use of the memory."""

    def arrays(self) -> list[NDArray[Any]]:
        """All that `shed` would let go of."""

    def copies(self) -> list[NDArray[Any]]:
        """What it holds for other tasks."""

    def shed(self) -> bool:
        """Drops what it can, on any thread. Returns whether there was anything."""


Use = tuple[int, int]  # The greater, the sooner it is likely to be needed again.


class Tenant(Protocol):
    """A session, which knows when its arrays were used."""

    working: threading.RLock  # Held by the only thread that may write to them.

    def uses(self) -> Iterable[tuple[Use, NDArray[Any], Any]]:
        """Each array, with a lock that its other writers hold, or None."""


class _Patience(threading.local):
    waiter: Waiter | None = None
    may_overdraw = False


class Memory:
    """The budget that all the stores of a task share. With no limit, it refuses only what the machine cannot hold."""

    spills = False

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.is_strict = limit is not None and not self.spills  # Whether room has to be claimed in program order.
        self._machine = cap_memory(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
        self._lock = threading.Lock()  # Guards the two fields below.
        self._used = 0
        self._buffers: dict[int, _Buffer] = {}
        self._freed: deque[_Buffer] = deque()  # Finalizers run at any allocation, so they only append here.
        self._patience = _Patience()
        # Held while the task's figures are taken, when every array has one more reference than its users know of.
        self.counting = threading.Lock()
        self.reserves: set[Reserve] = set()
        self.tenants: set[Tenant] = set()

    @property
    def spilled(self) -> int:
        """The bytes that are on disk."""
        return 0

    @property
    def used(self) -> int:
        """The bytes of the tracked buffers that are alive."""
        with self._lock:
            return self._collect()

    def shortfall(self, nbytes: int) -> int:
        """How much would have to go for an allocation to fit the limit."""
        return 0 if self.limit is None else max(0, self.used + nbytes - self.limit)

    @property
    def room(self) -> int:
        """What can still be allocated: up to the limit, or else up to nine tenths of the machine."""
        if self.limit is not None:
            return self.limit - self.used
        return min(_available(self._machine), self._machine - self.used) - self._machine // 10

    def could_hold(self, nbytes: int) -> bool:
        """Whether the machine could, if it held nothing else."""
        return nbytes <= self._machine

    def can_take(self, nbytes: int) -> bool:
        return self._patience.may_overdraw or nbytes <= self.room

    def shed_for(self, nbytes: int) -> bool:
        """Drops the reserves if an allocation would not fit beside them. Returns whether it dropped any."""
        if not self.reserves or (self.limit is None and nbytes < wire.MIB) or max(nbytes, MIN_ARRAY_BYTES) <= self.room:
            return False
        reserves = tuple(self.reserves)
        most = sum(max(owner(x).nbytes, MIN_ARRAY_BYTES) for reserve in reserves for x in reserve.arrays())
        if self.limit is not None and nbytes > self.room + most and not self._patience.may_overdraw:
            return False  # It will be refused anyway.
        return sum([reserve.shed() for reserve in reserves]) > 0

    @contextlib.contextmanager
    def overdrawing(self, allowed: bool) -> Iterator[None]:
        """In this block, the limit refuses this thread nothing."""
        self._patience.may_overdraw = allowed
        try:
            yield
        finally:
            self._patience.may_overdraw = False

    @contextlib.contextmanager
    def waiting_with(self, waiter: Waiter | None) -> Iterator[None]:
        """In this block, this thread calls `waiter` before it is refused. The event loop has none, so never waits."""
        before, self._patience.waiter = self._patience.waiter, waiter
        try:
            yield
        finally:
            self._patience.waiter = before

    def await_room(self, shortfall: Callable[[], int]) -> None:
        """Waits for room that is about to be freed, if this thread may."""
        if (waiter := self._patience.waiter) is not None and shortfall():
            waiter(shortfall)

    def pace(self) -> None:
        """For long ops to call now and then, so that what they have read from disk does not pile up."""

    def check(self, nbytes: int, *, at_once: bool = False) -> None:
        """Refuses an allocation that would not fit. `at_once` says that a kernel will make it all in one call."""
        if nbytes > self._machine:
            raise ResourceExhaustedError(
                f"it needs {nbytes:,} bytes, and the machine or container has {self._machine:,}"
            )
        self._await_count(nbytes)
        self.shed_for(nbytes)
        if self.limit is not None:
            if self._used + nbytes > self.limit:
                self._await_room_for(nbytes)
            with self._lock:
                self._check_limit(nbytes)

    def track(self, array: Any) -> Any:
        """Counts a new array's buffer for as long as it lives, or refuses it.

        With no limit it passes over small arrays, for which counting takes longer than most ops.
        """
        if not isinstance(array, np.ndarray) or (self.limit is None and array.nbytes < wire.LARGE_BYTES):
            return array
        if array.shape == VOTE_SHAPE:
            return array
        buffer = owner(array)
        if not is_counted(buffer):
            return array
        nbytes = max(buffer.nbytes, MIN_ARRAY_BYTES)
        if self.limit is not None and self._used + nbytes > self.limit and not self._counts(buffer):
            self._await_count(nbytes)
            self.shed_for(nbytes)
            self._await_room_for(nbytes)
        with self._lock:
            if not self._counts(buffer):
                self._check_limit(nbytes)
                self._enter(buffer, nbytes)
        return array

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], *, lasts: bool = False) -> NDArray[Any]:
        """`lasts` says that it is for a result, and not for something on its way."""
        self.check(math.prod(shape) * dtype.itemsize)
        array: NDArray[Any] = self.track(np.empty(shape, dtype))
        return array

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        self.check(array.nbytes)
        result: NDArray[Any] = self.track(array.copy("K"))
        return result

    def concat(self, *arrays: NDArray[Any], axis: int) -> NDArray[Any]:
        result: NDArray[Any] = self.track(np.concat(arrays, axis))
        return result

    def fill(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        """Copies between arrays of one shape, either of which may be on disk."""
        target[...] = source

    def stand_in(self, nbytes: int) -> NDArray[Any] | None:
        """Holds the room of a result that is yet to come. Its pages are never touched, so it takes no real memory."""
        return self.allocate((nbytes,), np.dtype(np.uint8)) if self.is_strict else None

    def _enter(self, buffer: NDArray[Any], nbytes: int) -> None:
        entry = _Buffer(buffer, self._freed.append)
        entry.key, entry.nbytes = id(buffer), nbytes
        self._buffers[entry.key] = entry
        self._used += nbytes

    def _await_count(self, nbytes: int) -> None:
        """What was freed during a count goes only when that ends."""
        if self.limit is not None and self._used + nbytes > self.limit:
            with self.counting:
                pass

    def _await_room_for(self, nbytes: int) -> None:
        def shortfall() -> int:
            self.shed_for(nbytes)  # What has been freed since may make that worthwhile.
            return self.shortfall(nbytes)

        self.await_room(shortfall)

    def _counts(self, buffer: NDArray[Any]) -> bool:
        known = self._buffers.get(id(buffer))
        return known is not None and known() is buffer

    def _collect(self) -> int:
        while self._freed:
            entry = self._freed.popleft()
            self._used -= entry.nbytes
            if self._buffers.get(entry.key) is entry:
                del self._buffers[entry.key]
        return self._used

    def _check_limit(self, nbytes: int) -> None:
        used = self._collect()
        if self.limit is not None and used + nbytes > self.limit and not self._patience.may_overdraw:
            raise ResourceExhaustedError(
                f"it needs {nbytes:,} bytes, and the task holds {used:,} of its memory limit of {self.limit:,}. "
                "Drop some tensors, or raise --memory-limit"
            )
