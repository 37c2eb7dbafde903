"""Brings a checkpoint's arrays to their tasks beside the live ones, and then switches every variable over at once."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from farhand import _namespace as xp
from farhand.checkpoint import _format
from farhand.checkpoint._format import Entry
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor, wrap
from farhand.client.arrays.variable import Variable, new_handle, rebind
from farhand.client.connection.session import LOST, Session
from farhand.client.dispatch import placement, reading
from farhand.client.dispatch.run import issue, run_op
from farhand.client.dispatch.transaction import BETWEEN_COMMITS
from farhand.client.events import source_lines
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import wait_for
from farhand.client.values import signatures
from farhand.client.values.client_place import host_value
from farhand.client.values.place import Place
from farhand.client.values.value import Value
from farhand.cluster.specs.device import POOL
from farhand.ops.base import identity
from farhand.ops.manipulation import resplit
from farhand.protos.errors import (
    Error,
    FailedPreconditionError,
    Failure,
    InvalidArgumentError,
    StaleHandleError,
)
from farhand.worker.storage import variables

_log = logging.getLogger("farhand.checkpoint")
_SAME_WORDS = 16  # Several failed updates may read alike. An error that keeps coming back is something else.


def homes(arrays: Sequence[Array]) -> dict[Place, Place]:
    """For each array's place, the one that has its name now."""
    places = {anchor_of(array).place for array in arrays}
    # Only a round trip shows a restart that has just happened.
    for session in {session for place in places for session in place.sessions}:
        _first_unseen(session)
    return {place: _successor(place) for place in places}


def _first_unseen(session: Session) -> Failure | None:
    if not session.up:
        return None
    barrier = session.context.ask_all([session], "sync")[session]
    wait_for([barrier], None, lambda answer: False)
    return None if barrier.answer is LOST else cast("Failure | None", barrier.answer)


def _successor(place: Place) -> Place:
    if not place.remote:
        return place
    try:
        now = placement.named(place.device, place.context)
    except InvalidArgumentError:
        raise StaleHandleError(
            f"part of the state lived on {place.name}, and the cluster no longer has a device of that name. Add the "
            "task again, or restore into variables and tensors on other tasks",
            task=place.task,
        ) from None
    return place if now.home is place.home else now


def pieces(chunks: Iterator[bytes], entry: Entry) -> Iterator[tuple[Any, Any]]:
    """The index and the elements of each slice in a data file."""
    dtype = np.dtype(entry["dtype"])
    next(chunks)  # The manifest says all that the header does.
    # The chunks come first and the zip is strict, so their checksum is reached.
    for chunk, (index, shape) in zip(chunks, _format.slices(tuple(entry["shape"]), dtype), strict=True):
        yield index, np.frombuffer(chunk, dtype).reshape(shape)


def upload(chunks: Iterator[bytes], entry: Entry, places: Sequence[Place]) -> list[Tensor]:
    """A data file's array at each place."""
    tensors: list[Tensor] = []
    for index, piece in pieces(chunks, entry):
        if index is ...:
            tensors = [_put(piece, place) for place in places]
        else:
            tensors = tensors or [_empty(entry, place) for place in places]
            for tensor in tensors:
                tensor[index] = piece
        _wait([anchor_of(tensor) for tensor in tensors])  # So that the client holds one slice at a time.
    return tensors


def split_as(given: Value, value: Value) -> Value:
    """The split axis decides how a pool's sums round."""
    if value.axis == given.axis or (given.axis or 0) >= reading.resolve(value).ndim:
        return value
    return _run(resplit, [value], source_lines.here(), axis=given.axis)[0]


def _put(array: Any, place: Place) -> Tensor:
    return wrap(run_op(identity, [host_value(array)], {}, source_lines.here(), place)[0])


def _empty(entry: Entry, place: Place) -> Tensor:
    return xp.empty_like(xp.broadcast_to(_put(np.zeros((), entry["dtype"]), place), tuple(entry["shape"])))


def _wait(values: Sequence[Value]) -> None:
    reading.confirm(values)


def switch(
    assignments: Sequence[tuple[Variable, Value]], tensors: Sequence[Value], changes: Sequence[Callable[[], None]]
) -> None:
    """Gives each variable its value and makes the other `changes`, once every task has shown that it is ready."""
    site = source_lines.here()
    living = {anchor_of(variable): value for variable, value in assignments if _lives(anchor_of(variable), value, site)}
    rehearsals = [_run(variables.rehearse, pair, site, update=variables.assign.name)[0] for pair in living.items()]
    _wait([*rehearsals, *tensors, *(value for _, value in assignments)])
    handles = [
        anchor_of(variable) if anchor_of(variable) in living else new_handle(variable, value)
        for variable, value in assignments
    ]
    _wait(handles)
    _report_failed_updates(handles, site)

    def commit() -> None:
        with BETWEEN_COMMITS:
            for handle in handles:
                placement.context_of([handle])  # Raises for a task that has been lost since.
            for handle, (variable, value) in zip(handles, assignments, strict=True):
                call = signatures.look_up(variables.assign, [handle, value], {})
                issue(call, [handle, value], handle.place, None, site)
                for old in anchor_of(variable).place.sessions if anchor_of(variable) is not handle else ():
                    old.update_reported = old.updated  # Whether its last updates applied no longer matters.
                rebind(variable, handle)
            for change in changes:
                change()

    uninterrupted(commit)
    _wait([_run(variables.read, [handle], site)[0] for handle in handles])


def _lives(handle: Value, value: Value, site: int) -> bool:
    """Whether the variable is still where its value has been brought, so that it need not be made again."""
    if handle.place is value.place and handle.place.device.type == POOL:
        try:
            _wait(_run(variables.rehearse, [handle], site, update=variables.assign.name))
        except StaleHandleError:
            return False
        except FailedPreconditionError as error:
            return variables.HALF_UPDATED not in str(error)
    return handle.place is value.place


def _run(op: Any, operands: Sequence[Value], site: int, **attrs: Any) -> list[Value]:
    return run_op(op, operands, attrs, site, operands[0].place)


def _report_failed_updates(handles: Sequence[Value], site: int) -> None:
    """A failed update poisons reads until it has been reported, and a restore is how a program gets past one."""
    seen: Counter[str] = Counter()
    while True:
        try:
            return _wait([_run(variables.read, [handle], site)[0] for handle in handles])
        except Error as error:
            seen[str(error)] += 1
            lost = any(not handle.place.up for handle in handles)
            if lost or seen[str(error)] > _SAME_WORDS:
                raise
            if seen[str(error)] == 1:
                _log.warning("restoring over a failed update: %s", error)
