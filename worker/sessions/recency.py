"""When a session's values were last used, or will be next, so that the coldest are spilled first."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import wire
from farhand.protos.instructions import RunOnPool, RunOp
from farhand.worker.storage.memory import Use
from farhand.worker.storage.store import Store
from farhand.worker.storage.variables import Cell, Handle


class Recency:
    """A `Tenant`, whose uses are a batch's number and how early in that batch. `working` guards all its fields."""

    def __init__(self, store: Store) -> None:
        self.working = threading.RLock()
        self._store = store
        self._batches = 0
        self._uses: dict[int, Use] = {}

    @contextlib.contextmanager
    def running(self, batch: Sequence[Any]) -> Iterator[None]:
        with self.working:
            self._note(batch)
            self._store.memory.pace()
            yield

    def uses(self) -> Iterator[tuple[Use, NDArray[Any], Any]]:
        # A shared variable outlives the sessions that had it open.
        values: list[tuple[Use, Any]] = [((0, 0), cell) for cell in self._store.task.shared.copy().values()]
        for handle, value in self._store.by_handle().items():
            use = self._uses.setdefault(handle, (self._batches, 0))
            values.append((use, value.cell if type(value) is Handle else value))
        for use, value in values:
            held, lock = (value.box.copy(), value.lock) if type(value) is Cell else ([value], None)
            for each in held:
                for array in each if type(each) is list else getattr(each, "arrays", [each]):
                    if type(array) is np.ndarray:
                        yield use, array, lock

    def _note(self, batch: Sequence[Any]) -> None:
        self._batches += 1
        if len(self._uses) > 2 * len(self._store.resident) + 1024:
            self._uses = {handle: use for handle, use in self._uses.items() if handle in self._store.resident}
        for at in range(len(batch) - 2, -1, -2):
            if (code := batch[at]) >= 0 or code == wire.RUN_ON_POOL:
                op = RunOp.of(batch[at + 1]) if code >= 0 else RunOnPool(*batch[at + 1])
                outputs = (op.outputs,) if isinstance(op.outputs, int) else op.outputs
                # A scalar may be taken for a handle, which only keeps that value in memory for longer.
                self._uses |= {x: (self._batches, -at) for x in (*outputs, *op.operands) if type(x) is int}
