"""Runs small ops on the event loop itself, which saves two hand-offs between threads per round trip and per copy.

The loop must never block. So it runs a slice at a time, sets the batch aside while a push is on its way, and gives all
that is left to the session's thread as soon as it meets anything that may be slow.
"""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.protos import encoding, wire
from farhand.protos.instructions import Receive, RunProgram
from farhand.worker.fusion.backlog import BUSY
from farhand.worker.sessions.runner import Runner
from farhand.worker.storage.spare import SPARE
from farhand.worker.transfers.inbox import PUSH_WAIT

_SLICE = 2 * 64
_TURN = 0.001  # How long it goes on before other sessions get a turn.
_TOO_SLOW = 0.02  # A slice that takes this long was not made of quick ops after all.
_MAX_BYTES = 256 * wire.KIB
_SLICE_BYTES = 16 * wire.MIB  # More than a slice of quick instructions allocates.
_POLL = 0.002
# A thread that has given way waits out the other's time slice, where one that sleeps is woken at once. So after
# losing its core for `_CROWDED`, the loop does not poll for `_REST`.
_CROWDED, _REST = 0.0003, 0.005


class InlineRunner:
    """The loop owns every field, and owns the runner too while `_batches` is not empty."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._loop = asyncio.get_running_loop()
        self._batches: deque[Any] = deque()  # The first may be decoded, and run up to `_position`.
        self._position = 0
        self.awaited = 0  # The pin of the bundle that it is waiting for.
        self._timer: asyncio.TimerHandle | None = None
        self._awake_until = self._resting_until = 0.0
        self._quiet = contextvars.Context()
        self._quiet.run(np.seterr, all="ignore")

    def submit(self, body: memoryview, *, idle: bool) -> None:
        """`idle` says that every earlier batch has been reported."""
        if self._batches:
            self._batches.append(body)
        elif idle:
            self._batches.append(body)
            self.advance()
        else:
            self._runner.submit(body)

    def advance(self) -> None:
        self.awaited = 0
        if self._batches:
            try:
                self._quiet.run(self._run_for_a_while)
            except Exception as error:
                self._batches.clear()
                self._runner.breach(error)

    def give_up(self) -> None:
        """Leaves the rest to the thread, which can wait, pull and be interrupted."""
        self.awaited = 0
        self._awake_until = min(self._awake_until, 1e-9)  # Polling would take the GIL from that thread.
        while self._batches:
            batch = self._batches.popleft()
            self._runner.submit(batch[self._position :] if self._position else batch)
            self._position = 0

    def _run_for_a_while(self) -> None:
        began = self._loop.time()
        while self._run_slice():
            if (elapsed := self._loop.time() - began) > _TOO_SLOW:
                return self.give_up()
            if elapsed > _TURN:
                self._loop.call_soon(self.advance)
                return

    def _run_slice(self) -> bool:
        """Returns whether there is more that could run now."""
        runner, batch = self._runner, self._batches[0]
        if type(batch) is memoryview:
            # Any instruction might have to wait: for a transfer, the disk, or ops that have been put off.
            store = runner.store
            if runner.arrivals.due or store.memory.spills or BUSY in store.absent or len(batch) > _MAX_BYTES:
                self.give_up()
                return False
            self._batches[0] = batch = SPARE.cover(encoding.unpack, batch)
        start = self._position
        if runner.store.memory.limit is not None and self._may_wait_for_room(batch, start):
            self.give_up()
            return False
        end, stuck = self._quick_until(batch, start)
        self._position, finished = end, end >= len(batch)
        if end > start or finished:
            runner.run_inline(batch[start:end], finished)
        if finished:
            self._batches.popleft()
            self._position = 0
        if not stuck:
            if self._batches:
                return True
            self._stay_awake()
        elif batch[end] == wire.RECEIVE and runner.inbox.is_on_its_way(receive := Receive(*batch[end + 1])):
            self.awaited = receive.pin
            if (recorder := runner.executor.recorder) is not None:
                recorder.awaiting(receive.pin)
            self._stay_awake()
            if self._timer is None:
                self._timer = self._loop.call_later(PUSH_WAIT, self._check, self.awaited)
        else:
            self.give_up()
        return False

    def _may_wait_for_room(self, batch: Sequence[Any], start: int) -> bool:
        store = self._runner.store
        if not store.memory.shortfall(_SLICE_BYTES):
            return False
        followed = batch[start : min(start + _SLICE, len(batch) - 2) : 2]
        return store.has_pins or wire.SEND in followed or wire.FETCH in followed

    def _quick_until(self, batch: Sequence[Any], start: int) -> tuple[int, bool]:
        """Where to stop, and whether that is because the next instruction cannot run here now."""
        executor, inbox = self._runner.executor, self._runner.inbox
        quick, limit = executor.quick, min(len(batch), start + _SLICE)
        if quick.issuperset(batch[start:limit:2]):
            return limit, False
        for index in range(start, limit, 2):
            code = batch[index]
            if code in quick:
                continue
            if code in (wire.DEFINE, wire.COMPILE):
                return index + 2, False  # It changes what is quick.
            if code == wire.RUN and executor.store.resident[RunProgram(*batch[index + 1]).program].quick:
                return index + 2, False  # It is a slice's worth by itself.
            if code != wire.RECEIVE or not inbox.holds(Receive(*batch[index + 1]).pin):
                return index, True
        return limit, False

    def _stay_awake(self) -> None:
        """Polls for a moment, giving way to any other thread. A core that has slept takes longer to wake than a hop."""
        if (now := self._loop.time()) < self._resting_until:
            return
        polling, self._awake_until = self._awake_until > 0, now + _POLL
        if not polling:
            self._loop.call_soon(self._poll)

    def _poll(self) -> None:
        if (now := self._loop.time()) < self._awake_until and (self.awaited or not self._batches):
            os.sched_yield()
            if (after := self._loop.time()) - now < _CROWDED:
                self._loop.call_soon(self._poll)
                return
            self._resting_until = after + _REST
        self._awake_until = 0

    def _check(self, pin: int) -> None:
        """One timer serves a whole run of waits, since setting one for each would cost more than the wait."""
        self._timer = None
        if self.awaited == pin:
            self.give_up()
        elif self.awaited:
            self._timer = self._loop.call_later(PUSH_WAIT, self._check, self.awaited)
