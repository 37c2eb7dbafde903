"""Memory that is used again, since the system takes longer to hand out a fresh page than most ops take to fill it."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.worker.fusion.tiling import inverse
from farhand.worker.storage.memory import held_alone
from farhand.worker.storage.store import Store

_CACHE_LINE = 64


class Buffers:
    """It belongs to the session's thread. During a sweep, each thread has one list of `scratch` to itself."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._spare: deque[list[Any]] = deque()  # Each in a box. Something else may still hold it.
        self.scratch: list[list[NDArray[Any]]] = []

    def take(self, shape: Shape, dtype: DType, order: tuple[int, ...]) -> NDArray[Any]:
        """An array for a result, counted against the task's memory."""
        turned = tuple([shape[axis] for axis in order])
        array = self._spare_one(turned, dtype)
        if array is None:
            array = self._store.memory.track(np.empty(turned, dtype))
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


def grown(scratch: list[NDArray[Any]], sizes: list[int]) -> list[NDArray[Any]]:
    """The list, with buffers of at least these sizes, each beginning on a cache line."""
    for index, size in enumerate(sizes):
        if index >= len(scratch) or len(scratch[index]) < size:
            raw = np.empty(size + _CACHE_LINE, np.uint8)
            scratch[index : index + 1] = [raw[-raw.ctypes.data % _CACHE_LINE :][:size]]
    return scratch
