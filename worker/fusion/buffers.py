"""Memory that is used again, since the system takes longer to hand out a fresh page than most ops take to fill it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.worker.fusion.schedule import Schedule
from farhand.worker.fusion.tiling import inverse
from farhand.worker.storage.memory import held_alone
from farhand.worker.storage.store import Store

_CACHE_LINE = 64
_MAX_VIEWS = 64


class Buffers:
    """It belongs to the session's thread. During a sweep, each thread has one of `scratch` to itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._spare: deque[list[Any]] = deque()  # Each in a box. Something else may still hold it.
        self.scratch: list[Scratch] = []

    def take(self, shape: Shape, dtype: DType, order: tuple[int, ...]) -> NDArray[Any]:
        """An array for a result, counted against the task's memory."""
        turned = tuple([shape[axis] for axis in order])
        array, memory = self._spare_one(turned, dtype), self._store.memory
        if array is None:
            array = (
                memory.allocate(turned, dtype, lasts=True) if memory.spills else memory.track(np.empty(turned, dtype))
            )
        return array if list(order) == sorted(order) else array.transpose(inverse(order))

    def restock(self, wanted: int) -> None:
        """Takes in what has been freed, and keeps the newest of it up to what a sweep is about to need."""
        freed, spare = self._store.recycled, self._spare
        while freed:
            value = freed.pop(0)
            spare += [[array] for array in getattr(value, "arrays", [value]) if type(array) is np.ndarray]
        total = sum([box[0].nbytes for box in spare])
        while total > 2 * wanted:
            total -= spare.popleft()[0].nbytes

    def drop_spare(self) -> None:
        self._spare.clear()
        self._store.recycled.clear()

    def clear(self) -> None:
        self.drop_spare()
        self._store.recyclable.clear()
        self.scratch.clear()

    def _spare_one(self, shape: Shape, dtype: DType) -> NDArray[Any] | None:
        for index, box in enumerate(self._spare):
            if box[0].shape == shape and box[0].dtype == dtype and box[0].base is None and held_alone(box):
                del self._spare[index]
                found: NDArray[Any] = box[0]
                return found if found.flags.c_contiguous else None
        return None


class Scratch:
    """One thread's buffers for temporaries. Each begins on a cache line."""

    def __init__(self) -> None:
        self._buffers: list[NDArray[Any]] = []
        self._views: dict[tuple[Schedule, int], list[Any]] = {}

    def temporaries(self, schedule: Schedule, rows: int) -> list[Any]:
        """A new list with each step's `out` for a tile of so many rows, or None."""
        if (outs := self._views.get((schedule, rows))) is None:
            if self._grow(schedule.sizes) or len(self._views) >= _MAX_VIEWS:
                self._views.clear()
            outs = self._views[schedule, rows] = [None] * len(schedule.forms)
            for at, number in schedule.scratch.items():
                form = schedule.forms[at]
                shape = form.with_rows(rows)
                array: Any = np.ndarray([shape[axis] for axis in form.order], form.dtype, self._buffers[number])
                outs[at] = array.transpose(inverse(form.order))
        return outs.copy()

    def _grow(self, sizes: list[int]) -> bool:
        short = [at for at, size in enumerate(sizes) if at >= len(self._buffers) or len(self._buffers[at]) < size]
        for at in short:
            raw = np.empty(sizes[at] + _CACHE_LINE, np.uint8)
            self._buffers[at : at + 1] = [raw[-raw.ctypes.data % _CACHE_LINE :][: sizes[at]]]
        return bool(short)
