"""A memory budget that moves arrays to disk before it refuses any.

Arrays in memory may take three quarters of the limit. The rest is for letters, a kernel's temporaries, and the pages
of arrays on disk that are in use. What is on its way in cannot move, so it leaves the last eighth to small arrays.
Nothing is ever reloaded: ops work on those arrays where they are.
"""

from __future__ import annotations

import contextlib
import errno
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from farhand.ops.strides import slowest_first
from farhand.protos import errors, wire
from farhand.worker.storage import neighbours
from farhand.worker.storage.memory import MIN_ARRAY_BYTES, VOTE_SHAPE, Memory, Tenant, Use, is_counted, owner
from farhand.worker.storage.pages import Disk
from farhand.worker.storage.residency import Residency

T = TypeVar("T")
_NEVER: Use = (-1, 0)
_FULL = (errno.ENOSPC, errno.EDQUOT)
_STRETCH = 16 * wire.MIB  # The most addresses that one step of a copy may range over.


def checked_folder(folder: str | os.PathLike[str]) -> str:
    """Makes the folder if need be, and tries it."""
    if sys.platform != "linux":
        raise errors.FailedPreconditionError("spilling to disk needs Linux. Leave the spill folder out")
    try:
        os.makedirs(path := os.path.abspath(folder), exist_ok=True)
        Disk(path).allocate((1,), np.dtype(np.uint8))
    except OSError as error:
        if error.errno not in _FULL:
            problem = f"cannot spill to {os.fspath(folder)!r}: {error.strerror}"
            raise errors.InvalidArgumentError(f"{problem}. Name a folder that this worker can write to") from None
    return path


class SpillingMemory(Memory):
    limit: int
    spills = True

    def __init__(self, limit: int, folder: str) -> None:
        super().__init__(limit)
        self._disk, self._budget = Disk(folder), limit * 3 // 4
        self._residency = Residency(self._disk, limit, self._shed)
        self._moving = threading.RLock()  # One thread at a time moves arrays, so that none is moved twice.

    @property
    def spilled(self) -> int:
        return self._disk.used

    @property
    def room(self) -> int:
        return max(self._budget - self.used, 0) + self._disk.room

    def shortfall(self, nbytes: int) -> int:
        return 0

    def could_hold(self, nbytes: int) -> bool:
        return True

    def shed_for(self, nbytes: int) -> bool:
        return False

    def pace(self) -> None:
        self._residency.check()

    def check(self, nbytes: int, *, at_once: bool = False) -> None:
        if not at_once:
            if nbytes > self.limit and not self._disk_can_take(nbytes - self.limit):
                self._refuse(nbytes, errno.ENOSPC)
            return
        if nbytes > self.limit:
            raise errors.ResourceExhaustedError(
                f"it needs {nbytes:,} bytes in memory at once, and the task's limit is {self.limit:,}. "
                "Run it on a pool, which works a block at a time, or raise --memory-limit"
            )
        if nbytes >= wire.LARGE_BYTES:
            self._fits(nbytes)

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any], *, lasts: bool = False) -> NDArray[Any]:
        nbytes = math.prod(shape) * dtype.itemsize
        may_stay = wire.LARGE_BYTES <= nbytes <= self._budget and (
            self._fits(nbytes) or (not lasts and self.used + nbytes <= self.limit * 7 // 8)
        )
        if nbytes >= wire.LARGE_BYTES and not may_stay:
            array = self._on_disk(nbytes, lambda: self._disk.allocate(shape, dtype))
            if array is not None:
                return array
        array = np.empty(shape, dtype)
        self._count(array, nbytes)
        return array

    def copy(self, array: NDArray[Any]) -> NDArray[Any]:
        result = self._laid_like(array, array.shape)
        self.fill(result, array)
        return result

    def concat(self, *arrays: NDArray[Any], axis: int) -> NDArray[Any]:
        """NumPy's result, with its order of axes in memory, but made on disk if need be."""
        at = axis % max(arrays[0].ndim, 1)
        if len({(x.ndim, x.shape[:at], x.shape[at + 1 :]) for x in arrays}) > 1:
            return np.concat(arrays, axis)  # It raises.
        corner = np.concat([x[(slice(2),) * x.ndim] for x in arrays], axis)
        ends = np.cumsum([x.shape[axis] for x in arrays]).tolist()
        shape = list(arrays[0].shape)
        shape[axis] = ends[-1]
        result = self._laid_like(corner, shape)
        for target, source in zip(np.split(result, ends[:-1], axis), arrays, strict=True):
            self.fill(target, source)
        return result

    def _laid_like(self, model: NDArray[Any], shape: Sequence[int]) -> NDArray[Any]:
        order = slowest_first(model.strides)
        turned = self.allocate(tuple([shape[axis] for axis in order]), model.dtype, lasts=True)
        return turned.transpose(np.argsort(order))

    def fill(self, target: NDArray[Any], source: NDArray[Any]) -> None:
        spans = [
            (n - 1) * max(abs(a), abs(b)) for n, a, b in zip(target.shape, target.strides, source.strides, strict=True)
        ]
        if target.size and sum(spans) > _STRETCH:
            axis = spans.index(max(spans))
            for halves in zip(np.array_split(target, 2, axis), np.array_split(source, 2, axis), strict=True):
                self.fill(*halves)
        else:
            target[...] = source
            self.pace()

    def track(self, array: Any) -> Any:
        self.pace()
        if not isinstance(array, np.ndarray) or array.shape == VOTE_SHAPE or not self._is_new(buffer := owner(array)):
            return array
        if not _can_move(buffer):
            self._count(buffer, buffer.nbytes)
            return array
        with self._moving:
            if self._is_new(buffer):  # Sessions that share a variable may both have found its array new.
                if buffer.nbytes > self._budget or not self._fits(buffer.nbytes):
                    self._on_disk(buffer.nbytes, lambda: self._disk.take(buffer))
                if buffer not in self._disk:
                    self._count(buffer, buffer.nbytes)
        return array

    def _is_new(self, buffer: NDArray[Any]) -> bool:
        return is_counted(buffer) and buffer not in self._disk and not self._counts(buffer)

    def _count(self, buffer: NDArray[Any], nbytes: int) -> None:
        nbytes = max(nbytes, MIN_ARRAY_BYTES)
        if self._used + nbytes > self.limit and self.used + nbytes > self.limit:
            tries = self._tries(lambda: self._disk.room < self.limit)
            if not any(self._admits(nbytes) for _ in tries) and not self._patience.may_overdraw:
                raise errors.ResourceExhaustedError(
                    f"it needs {nbytes:,} bytes, and the task holds {self.used:,} of its memory limit of "
                    f"{self.limit:,}, which it cannot move to {self._disk.folder}. Arrays under "
                    f"{wire.LARGE_BYTES:,} bytes never move. Drop some tensors, free that disk, or raise --memory-limit"
                )
        with self._lock:
            if not self._counts(buffer):
                self._enter(buffer, nbytes)

    def _disk_can_take(self, nbytes: int) -> bool:
        """Second copies give way only to what it could hold at all."""
        return nbytes <= self._disk.capacity and any(nbytes <= self._disk.room for _ in self._tries(lambda: True))

    def _admits(self, nbytes: int) -> bool:
        # A session at work may hold the budget with arrays that only it can move. That is no reason to refuse.
        most = self.limit if self._make_room(nbytes) else self.limit + self._budget
        return self.used + nbytes <= most

    def _fits(self, nbytes: int) -> bool:
        """Whether so much more fits the budget, once the coldest arrays have gone to disk."""
        if self.used + nbytes > self._budget:
            self._make_room(nbytes)
        return self.used + nbytes <= self._budget

    def _make_room(self, nbytes: int) -> bool:
        """Returns whether it could choose among the arrays of every session."""
        with self._moving, contextlib.ExitStack() as held:
            tenants = tuple(self.tenants)
            reached = [tenant for tenant in tenants if _try(tenant.working, held)]
            with contextlib.suppress(OSError):
                # It frees somewhat more, since finding the coldest takes a look at every value.
                for buffer, lock in self._coldest(reached):
                    if self.used + nbytes <= self._budget * 7 // 8:
                        break
                    if lock is None or _try(lock, held):
                        self._move(buffer)
        return len(reached) == len(tenants)

    def _coldest(self, tenants: list[Tenant]) -> list[tuple[NDArray[Any], Any]]:
        """The buffers that may move while these are kept from working. Second copies come first."""
        uses = [(_NEVER, array, None) for reserve in tuple(self.reserves) for array in reserve.arrays()]
        uses += [use for tenant in tenants for use in tenant.uses()]
        found: dict[int, tuple[NDArray[Any], Any]] = {}
        for _, array, lock in sorted(uses, key=lambda each: each[0]):  # A buffer's warmest use decides its place.
            if self._counts(buffer := owner(array)) and _can_move(buffer):
                found[id(buffer)] = buffer, found.pop(id(buffer), (None, None))[1] or lock
        return list(found.values())

    def _move(self, buffer: NDArray[Any]) -> None:
        self._disk.take(buffer)
        with self._lock:
            self._used -= self._buffers.pop(id(buffer)).nbytes
        self._residency.watch()

    def _on_disk(self, nbytes: int, put: Callable[[], T]) -> T | None:
        """What `put` gives, or None if the disk is full but the limit has room. Second copies give way to it."""
        codes: list[int] = []
        for _ in self._tries(lambda: codes[-1] in _FULL):
            try:
                done = put()
            except OSError as error:
                codes.append(error.errno or errno.EIO)
                if self.used + nbytes <= self.limit:
                    return None
            else:
                self._residency.watch()
                return done
        # Not from the handler: the OSError's frames would keep what the op has made so far, and so the disk full.
        self._refuse(nbytes, codes[-1])
        return None

    def _tries(self, is_full: Callable[[], bool]) -> Iterator[None]:
        """Before each further try, second copies give way: this task's, and then on a full disk its neighbours'."""
        yield
        while self._shed():
            yield
        if is_full() and not self._patience.may_overdraw:
            neighbours.ask_for_room(self._disk.folder)
            yield

    def _refuse(self, nbytes: int, code: int) -> None:
        if not self._patience.may_overdraw:
            raise errors.ResourceExhaustedError(
                f"it needs {nbytes:,} bytes, the task holds {self.used:,} of its memory limit of "
                f"{self.limit:,}, and it cannot spill to {self._disk.folder}: {os.strerror(code)}. "
                "Drop some tensors, free that disk, or give --spill-dir a larger one"
            )

    def _shed(self) -> bool:
        return sum([reserve.shed() for reserve in tuple(self.reserves)]) > 0


def _can_move(buffer: NDArray[Any]) -> bool:
    return type(buffer) is np.ndarray and buffer.flags.owndata and buffer.nbytes >= wire.LARGE_BYTES


def _try(lock: Any, held: contextlib.ExitStack) -> bool:
    if is_taken := bool(lock.acquire(blocking=False)):
        held.callback(lock.release)
    return is_taken
