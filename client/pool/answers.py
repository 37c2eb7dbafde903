"""One answer from the answers of a pool's tasks."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.client.connection.session import Request, Session
from farhand.client.values.value import Value
from farhand.ops.base import Meta
from farhand.ops.strides import slowest_first
from farhand.protos import encoding
from farhand.protos.errors import Failure
from farhand.protos.instructions import Instruction

Question = tuple[Session, Callable[..., Instruction], Sequence[Any]]


class Poll:
    """It calls `then` once, on a link's thread: with the first failure, or else with all the answers."""

    def __init__(self, questions: Sequence[Question], then: Callable[[Any], None]) -> None:
        self._then, self._heard = [then], itertools.count(1)
        self._shares = shares = [_Share(session, self) for session, _, _ in questions]
        self._count = len(shares)
        for share, (session, kind, arguments) in zip(shares, questions, strict=True):
            if self._then:
                session.request(kind, *arguments, future=share)
                session.flush()

    def hear(self, answer: Any) -> None:
        shares = self._shares
        if type(answer) is Failure or next(self._heard) == self._count:
            then = self.abandon()
            if then is not None:
                then(answer if type(answer) is Failure else [share.answer for share in shares])

    def abandon(self) -> Callable[[Any], None] | None:
        try:
            then = self._then.pop()
        except IndexError:
            return None
        shares, self._shares = self._shares, []
        for share in shares:
            if not share.done and hasattr(share, "number"):
                share.session.link.downloader.abandon(share.number)
        return then

    def held_up_by(self) -> list[str]:
        return max(([x.task, *x.held_up_by()] for x in self._shares if not x.done), key=len, default=[])


class _Share(Request):
    __slots__ = ("_poll",)

    def __init__(self, session: Session, poll: Poll) -> None:
        super().__init__(session.task)
        self.session, self._poll = session, [poll]

    def set(self, answer: Any) -> None:
        super().set(answer)
        poll = None
        with contextlib.suppress(IndexError):  # Only the first answer counts.
            poll = self._poll.pop()
        if poll is not None:
            poll.hear(self.answer)


def joined(value: Value, known: Meta, answers: list[Any]) -> NDArray[Any]:
    """A split array from each task's pieces, in the memory order that NumPy would have."""
    pieces = [piece for answer in answers for piece in ([answer] if type(answer) is np.ndarray else answer)]
    small = [piece for answer in answers if type(answer) is tuple for piece in answer]  # Nobody has counted those.
    value.place.context.counters.bytes_received += encoding.nbytes(small)
    strides = known.strides if known.strides and all(known.strides) else range(known.ndim, 0, -1)
    order = slowest_first(strides)
    result = np.empty([known.shape[axis] for axis in order], known.dtype).transpose(np.argsort(order))
    return np.concatenate(pieces, value.axis, out=result) if pieces else result
