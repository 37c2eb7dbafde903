"""One team of a pool as sessions, which are given the same work in the same order."""

from __future__ import annotations

import itertools
import operator
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from farhand.client.connection.task_place import TaskPlace
from farhand.client.pool.recovery.log import Step
from farhand.client.values.value import Value
from farhand.ops import layouts
from farhand.ops.layouts import Options
from farhand.protos import encoding
from farhand.protos.errors import Failure
from farhand.protos.instructions import CODES, Adopt, Amend, Instruction, JoinPool, RunOnPool, Spoil

_exhaust = deque[None](maxlen=0).extend
_failed_copies = operator.attrgetter("failed_copies")
TOO_LATE = Failure("StaleHandleError", "the pool changed its tasks while this value was being copied to it")


class Upload(NamedTuple):
    array: NDArray[Any]
    axis: int | None


class Delivered(NamedTuple):
    """A value whose rows have been sent to one team's members."""

    crew: Crew
    shares: list[Value]  # It is emptied once they have been taken.
    shape: Sequence[int]
    axis: int | None


class Amendment(NamedTuple):
    failure: Failure | None
    containers: Sequence[str]


class Crew:
    """The pool's thread sends. The pool answers for that work, so it does not count as the sessions' own."""

    def __init__(self, number: int, members: Sequence[TaskPlace], options: Options, pool: int, heals: bool) -> None:
        self.number, self.members, self.options = number, members, options
        self.sessions = [member.session for member in members]
        self.is_over = False  # Any thread may set it. No answer counts after that.
        self._puts = [session.queue.put for session in self.sessions]
        serials = [session.serial for session in self.sessions]
        alike = len({session.identity.arithmetic for session in self.sessions}) == 1
        self._send_each([JoinPool(number, serials, n, tuple(options), alike, pool, heals) for n in range(len(serials))])

    @property
    def is_up(self) -> bool:
        return not self.is_over and all(session.up for session in self.sessions)

    def send(self, instruction: Instruction) -> None:
        self._fan_out(itertools.repeat((CODES[type(instruction)], instruction, None)))

    def free(self, handle: int) -> None:
        self._fan_out(itertools.repeat(handle))

    def flush(self) -> None:
        for session in self.sessions:
            session.flush()

    def run(self, step: Step) -> None:
        work, failure = step.work, step.failure and encoding.sealed(step.failure)
        if type(work) is tuple:
            epoch = sum(map(_failed_copies, self.sessions))
            self.send(RunOnPool(self.number, step.position, failure, epoch, *work))
        elif type(work) is Amendment:
            seen = work.failure and encoding.sealed(work.failure)
            self.send(Amend(self.number, step.rewrites[0] if step.rewrites else 0, seen, work.containers))
        elif failure is not None or (type(work) is Delivered and work.crew is not self):
            self.send(Spoil(step.facts[0].handle, failure or encoding.sealed(TOO_LATE)))
        else:
            shape, shares = (work.shape, work.shares) if type(work) is Delivered else self._upload(work, step.site)
            handle = step.facts[0].handle
            self._send_each(
                [Adopt(self.number, step.position, step.site, handle, x.id, shape, work.axis) for x in shares]
            )
            shares.clear()

    def _upload(self, upload: Upload, site: int) -> tuple[Sequence[int], list[Value]]:
        array, axis = upload
        rows = [array] * len(self.members)
        if axis is not None:
            spans = layouts.spans(layouts.default_cuts(array.shape[axis], self.options.blocks), len(rows))
            rows = [array[(*[slice(None)] * axis, slice(*span))] for span in spans]
        return array.shape, [member.upload_for_pool(x, site) for member, x in zip(self.members, rows, strict=True)]

    def _send_each(self, instructions: Sequence[Instruction]) -> None:
        self._fan_out([(CODES[type(instruction)], instruction, None) for instruction in instructions])

    def _fan_out(self, entries: Iterable[Any]) -> None:
        """One call into C. If a copy between two members came in between, each could end up waiting for the other."""
        _exhaust(map(operator.call, self._puts, entries))
