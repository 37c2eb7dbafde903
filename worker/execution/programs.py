"""A task's part of a traced function: a fixed batch with a store of its own."""

from __future__ import annotations

import numpy as np

from farhand.protos import encoding
from farhand.protos.instructions import Define, RunProgram
from farhand.worker.execution.executor import Executor, Step
from farhand.worker.storage.store import Store

_QUICK_OPS = 128


class Program:
    """It runs through the same loop as eager ops, so a failure poisons just what depends on it."""

    is_code = True

    def __init__(self, code: bytes, outer: Executor) -> None:
        calls, self._batch, self._arrays, self._numbers, self._outputs = encoding.unpack(code)
        self._inner = Executor(outer.owner, Store(outer.owner.task), outer.counters)
        self._inner.handlers.clear()
        definitions = [Define(*definition) for definition, _ in calls]
        for slot, (call, (_, reuses)) in enumerate(zip(definitions, calls, strict=True)):
            self._inner.steps[slot] = Step(call, outer.owner, outer.counters, reuses)
        ops = sum(code >= 0 for code in self._batch[::2])
        self.quick = ops <= _QUICK_OPS and all(call.quick for call in definitions)

    def run(self, outer: Executor, call: RunProgram) -> None:
        # Arrays pass straight between the two tables, since a small step spends much of its time here.
        inner, store = self._inner, self._inner.store
        own, theirs = store.resident, outer.store.resident
        inner.skipping, inner.recorder, outer.inner = False, outer.recorder, inner
        if outer.skipping:  # Read after `inner` is in sight, so that a cancel reaches it one way or the other.
            inner.skipping = True
        for slot, handle in zip(self._arrays, call.arrays, strict=True):
            if handle in theirs:
                own[slot] = theirs[handle]
            else:
                store.put(slot, outer.store.get(handle))
        own.update(zip(self._numbers, call.numbers, strict=True))
        inner.run(self._batch)
        if store.absent:
            inner.backlog.rest()
        for slot, handle in zip(self._outputs, call.outputs, strict=True):
            if type(value := own.get(slot)) is np.ndarray:
                theirs[handle] = value
            else:
                outer.put(handle, store.get(slot))
        outer.inner = inner.recorder = None
        store.clear()
