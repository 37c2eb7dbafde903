"""Waiting for values and shapes, and raising the failures that come instead."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.client.connection.session import Request
from farhand.client.connection.state import ContextState
from farhand.client.dispatch import scope
from farhand.client.events import source_lines, timeline
from farhand.client.threads.waiting import Future, wait_for
from farhand.client.values import client_place
from farhand.client.values.value import Symbol, Value
from farhand.ops.base import Meta, meta
from farhand.ops.devices import on_host
from farhand.ops.strides import strides_of
from farhand.protos import encoding, forms
from farhand.protos.errors import Error, Failure, InvalidArgumentError
from farhand.protos.instructions import Describe, Fetch, Forgive, Question

MAX_FILLED_BYTES = 64 << 20


def is_failure(answer: Any) -> bool:
    return type(answer) is Failure


def explain(failure: Failure) -> Error:
    if not failure.op:
        return failure.error()
    where = "" if failure.task is None or failure.task in failure.op else f" on {failure.task}"
    lost = ", so a variable was not updated" if failure.update else ""
    if failure.target:
        lost = ", so its target is as it was, without this write or any later one"
    return failure.error(f"{failure.op} at {source_lines.line(failure.site)} failed{where}{lost}: {failure.message}")


def surface(failure: Failure, contexts: Sequence[ContextState]) -> Error:
    """The error for the caller to raise. A failed update or a refused write stops poisoning reads once it is seen."""
    if failure.update or failure.target:
        for owner in list(client_place.owners):
            owner.forgive(failure)
        for context in contexts:
            context.unseen = [other for other in context.unseen if other != failure]
            for session in context.sessions:
                session.submit(Forgive(encoding.sealed(failure)))
            for pool in context.pools.values():
                pool.amend(failure, ())
    return explain(failure)


def _ask(question: Question, values: Sequence[Value], deadline: float | None, quietly: bool) -> list[Any]:
    """Each value's answer, in one wait. `quietly` raises failures without marking them as seen."""
    futures: list[Future] = []
    try:
        for value in values:
            futures.append(value.place.read(question, value))
        for place in {value.place for value in values}:
            place.flush()
        wait_for(futures, deadline, is_failure)
        if timeline.recording and question is Fetch:
            for future in futures:
                if type(future) is Request and future.done and not is_failure(future.answer):
                    nbytes = future.answer.nbytes
                    timeline.note("receive", "fetch", timeline.now(), source_lines.here(), future.number, nbytes)
    finally:
        for value, future in zip(values, futures, strict=False):
            if not future.done:
                value.place.abandon(future)
    for value, future in zip(values, futures, strict=True):
        if future.done and is_failure(future.answer):
            raise _error(future.answer, value, quietly)
    return [future.answer for future in futures]


def _error(failure: Failure, value: Value, quietly: bool) -> Error:
    place = value.place
    if (loss := place.loss(failure, value, told=not quietly)) is not None:
        return loss
    if quietly:
        return explain(failure)
    return surface(failure, [place.context] if place.remote else list(scope.open_contexts))


def confirm(values: Sequence[Value], deadline: float | None = None, *, quietly: bool = False) -> None:
    """Waits until the values exist, and raises if one has failed."""
    _ask(Describe, values, deadline, quietly)


def arrays(values: Sequence[Value], deadline: float | None, *, quietly: bool = False) -> list[NDArray[Any]]:
    """Arrays that the caller may keep and change."""
    answers = _ask(Fetch, values, deadline, quietly)
    return [_own(array, value.place.remote) for value, array in zip(values, answers, strict=True)]


def _own(array: Any, is_new: bool) -> NDArray[Any]:
    """A broadcast is filled in, so that it can be written to, unless it would swell too far."""
    own: NDArray[Any] = array if is_new else forms.copied(on_host(array))
    return own if own.flags.writeable or own.nbytes > MAX_FILLED_BYTES else own.copy()


def resolve(value: Value, deadline: float | None = None, *, quietly: bool = False) -> Meta:
    """The value's shape and dtype, waiting for them if they depend on the data."""
    if value.meta is None:
        if type(value) is Symbol:
            is_code = value.op in ("call", "map_blocks")
            cure = "Use its result" if is_code else "Use fh.where in place of a mask, or take the gradient"
            raise InvalidArgumentError(
                f"the shape of what {value.op} at {source_lines.line(value.site)} gives depends on the data, so it is "
                f"not known while tracing, and neither is a gradient through it. {cure} outside the traced function"
            )
        [answer] = _ask(Describe, [value], deadline, quietly)
        value.meta = meta(*answer) if value.place.remote else meta(answer.shape, answer.dtype, strides_of(answer))
    return value.meta
