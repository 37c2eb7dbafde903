"""Every value that one context holds on a task, by its handle."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from farhand.protos import encoding, wire
from farhand.protos.errors import Failure
from farhand.worker.storage.memory import MIN_ARRAY_BYTES, held_alone, owner, sealed_alone
from farhand.worker.storage.task import Task


class _Taking:
    """Every write in place passes here, and a generator would cost three times as much."""

    __slots__ = ("_box", "_handle", "_held", "_index", "_resident")

    def __init__(self, resident: dict[int, Any], handle: int, box: list[Any], index: int) -> None:
        self._resident, self._handle, self._box, self._index = resident, handle, box, index

    def __enter__(self) -> None:
        self._held = self._resident.pop(self._handle, None) is not None

    def __exit__(self, *exception: object) -> None:
        if self._held:
            self._resident[self._handle] = self._box[self._index]


class Store:
    """It belongs to whoever runs the session's batches. Other threads may call `pinned`, `stage` and `contents`.

    A handle is in at most one table. The executor's loop reads and writes `resident` itself, so an op on a failed
    input leaves its fast path by a KeyError; while anything is `absent` it goes through `get`, which may block.
    """

    def __init__(self, task: Task) -> None:
        self.task, self.memory = task, task.memory
        self.resident: dict[int, Any] = {}
        self.absent: dict[int, Callable[[], None]] = {}  # On their way, or put off. The function ends that.
        self.recyclable: set[int] = set()  # When one of these is freed, its value goes to `recycled`.
        self.recycled: list[Any] = []
        self._failed: dict[int, Failure] = {}
        self._withheld: dict[int, Any] = {}  # What failed handles get back once the user has seen the failure.
        self._pins: dict[int, list[encoding.Item]] = {}
        self._staged: dict[int, Any] = {}

    def get(self, handle: int) -> Any:
        """The value, or the failure that stands in for it."""
        if handle in self.resident:
            return self.resident[handle]
        if handle in self.absent:
            try:
                self.absent[handle]()
            except (MemoryError, OSError) as error:
                return Failure.of(error, self.task.name)
            return self.get(handle)
        return self._failed.get(handle) or Failure("NotFoundError", f"there is no handle {handle!r}", self.task.name)

    def put(self, handle: int, value: Any) -> None:
        if type(value) is Failure:
            self.resident.pop(handle, None)
            self._failed[handle] = value
        else:
            self.resident[handle] = value

    def free(self, handle: int) -> None:
        if handle in self.recyclable:
            self.recyclable.remove(handle)
            self.recycled.append(self.resident.get(handle))
        if self.resident.pop(handle, None) is not None or self._pins.pop(handle, None) is not None:
            return
        for table in (self._failed, self._withheld, self.absent):
            table.pop(handle, None)

    def clear(self) -> None:
        for table in (self.resident, self._failed, self.absent, self._pins, self._staged):
            table.clear()
        self._withheld.clear()

    def withhold(self, handle: int, failure: Failure, value: Any) -> None:
        """The handle stands for `failure` until that is forgiven, and then for `value`."""
        self.put(handle, failure)
        self._withheld[handle] = value

    def withheld(self, handle: int) -> Any:
        return self._withheld.get(handle)

    def forgive(self, failure: Failure) -> None:
        for handle in [handle for handle in self._withheld if self._failed[handle] == failure]:
            del self._failed[handle]
            self.resident[handle] = self._withheld.pop(handle)

    def expect(self, handles: Iterable[int], wait: Callable[[], None]) -> None:
        """These are on their way in. `wait` returns once `arrived` has been called for them."""
        self.absent.update(dict.fromkeys(handles, wait))

    def arrived(self, handle: int) -> bool:
        """Ends that. Returns whether the handle is still wanted."""
        return self.absent.pop(handle, None) is not None

    def pin(self, number: int, items: list[encoding.Item]) -> None:
        """Keeps a bundle for a receiver, never overwritten, until `number` is freed."""
        self._pins[number] = items

    def pinned(self, number: int) -> list[encoding.Item] | None:
        return self._pins.get(number)

    @property
    def has_pins(self) -> bool:
        return bool(self._pins)

    def freed_with_pins(self, besides: Container[int]) -> tuple[list[int], int]:
        """The pins that hold a buffer which no handle does, oldest first, and the most that freeing them could give."""
        if not self._pins:
            return [], 0
        kept = {id(owner(value)) for value in self.resident.values() if isinstance(value, np.ndarray)}
        pins: dict[int, None] = {}
        sizes: dict[int, int] = {}
        for pin, items in self._pins.items():
            for buffer in (owner(item) for item in items if isinstance(item, np.ndarray)):
                if pin not in besides and id(buffer) not in kept:
                    pins[pin], sizes[id(buffer)] = None, max(buffer.nbytes, MIN_ARRAY_BYTES)
        return list(pins), sum(sizes.values())

    def stage(self, handle: int, content: Any) -> None:
        """Keeps what a transport has brought ahead of the instruction that claims it."""
        self._staged[handle] = content

    def unstage(self, handle: int) -> Any:
        return self._staged.pop(handle, None)

    @property
    def staged(self) -> int:
        return len(self._staged)

    def taking(self, handle: int, box: list[Any], index: int) -> _Taking:
        """A last use: in this block, only `box[index]` holds what the handle does. The handle then has that."""
        return _Taking(self.resident, handle, box, index)

    def await_writable(self, box: list[Any]) -> None:
        """Waits for transfers that leave `writable` neither the array to itself nor room for a copy."""

        if self.memory.limit is None:
            return

        def shortfall() -> int:
            try:
                alone = held_alone(box) or sealed_alone(box)
                return 0 if alone else self.memory.shortfall(max(box[0].nbytes, MIN_ARRAY_BYTES))
            except IndexError:  # The variable has been destroyed.
                return 0

        self.memory.await_room(shortfall)

    def is_alone(self, box: list[Any], key: Any = 0) -> bool:
        """A slower `held_alone`, which somebody who is taking the task's figures cannot mislead."""
        with self.memory.counting:
            return held_alone(box, key)

    def writable(self, box: list[Any]) -> Any:
        """`box[0]` if nobody else holds it, else a copy. It waits for no room: a variable's lock may be held."""
        if held_alone(box) or self.is_alone(box) or (self.memory.shed_for(box[0].nbytes) and self.is_alone(box)):
            return box[0]
        if self.memory.limit is None and box[0].nbytes < wire.LARGE_BYTES:
            return box[0].copy("K")  # As in `Memory.track`, counting would take longer than the copy.
        if self.task.is_client:
            self.reserve(box[0].nbytes)
            return box[0].copy("K")
        with self.memory.waiting_with(None):
            with self.memory.counting:
                is_sealed = sealed_alone(box)
            if is_sealed:
                box[0] = box[0].copy("K")
                return self.memory.track(box[0])
            return self.memory.copy(box[0])

    def reserve(self, nbytes: int, *, at_once: bool = False) -> None:
        """Makes sure that an allocation fits, as `Memory.check` does."""
        self.memory.check(nbytes, at_once=at_once)

    def by_handle(self) -> dict[int, Any]:
        """The values that it has, and its pins as lists of them."""
        return self.resident | self._withheld | self._pins

    def contents(self) -> list[Any]:
        """All that it has in memory, failures included."""
        pinned = [item for items in self._pins.copy().values() for item in items]
        return [*self.resident.copy().values(), *(self._failed | self._withheld).values(), *pinned]
