"""Updates in two phases, so that several apply all or none.

Preparing an update raises whatever it could, changes no content, and gives a promise. Committing a promise cannot be
refused: a cancel passes it over, a repeat does nothing, and without room for a copy the update waits in its variable
(`Cell.catch_up`). A promise that is freed instead has no effect.

Where the client does not wait between the phases, each device votes on its promises, and every commit takes all the
votes as inputs. A vote is an empty array, or the failure that stands in for it.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farhand.ops import elementwise
from farhand.ops.base import Op, Result, define, meta
from farhand.ops.devices import Resident, on_host
from farhand.worker.storage import variables
from farhand.worker.storage.memory import VOTE_SHAPE
from farhand.worker.storage.variables import Change, Handle, TaskContext

_FLAG: Result = (), np.dtype(bool)
_VOTE: Result = VOTE_SHAPE, np.dtype(bool)


class Promise:
    """An update that is known to fit. `change` is None once it has been committed."""

    def __init__(self, change: Change | None) -> None:
        self.change = change


def _prepare(op: Op, owner: TaskContext, handle: Handle, /, *operands: Any, **attrs: Any) -> Promise:
    cell, change = handle.cell, Change(variables.CHANGES[op], operands, attrs)
    assert op.infer is not None
    # The client has not checked an operand whose shape it did not know.
    op.infer(*[meta(x.shape, x.dtype) if _is_array(x) else x for x in (handle, *operands)], **attrs)
    _try_values(op, handle, change)
    if not change.replaces(cell):
        owner.store.await_writable(cell.box)
    with cell.lock:
        cell.check()
        if not change.replaces(cell):
            cell.catch_up(owner.store)
            if type(cell.box[0]) is Resident:  # Only the device can tell what it refuses.
                change.work_out(cell.box[0])
            elif owner.task.memory.limit is not None:
                cell.make_writable(owner.store)
    return Promise(change)


def _is_array(operand: Any) -> bool:
    return isinstance(operand, np.ndarray | Resident | Handle)


def _try_values(op: Op, handle: Handle, change: Change) -> None:
    """Raises what the operands would make the update raise, on a stand-in. A variable's own values never matter."""
    one, operands = np.ones(1, handle.dtype), change.operands
    outline = np.lib.stride_tricks.as_strided(one, handle.shape, (0,) * len(handle.shape))
    if op is variables.set_items or op is variables.update_items:
        change.function(np, outline, *map(on_host, operands), **change.attrs)
    elif op is variables.scatter_add or op is variables.add_rows:
        parts = operands if op is variables.scatter_add else operands[1:]
        for rows, values in zip(parts[::2], parts[1::2], strict=True):
            np.broadcast_to(False, handle.shape[:1])[on_host(rows)]
            np.add.at(one, [0], _sample(values))
    else:
        change.function(np, one[: outline.size], _sample(operands[0]), **change.attrs)
        if change.attrs.get("function") == elementwise.pow.name and outline.size:
            variables.check_exponent(handle.dtype, on_host(operands[0]))


def _sample(operand: Any) -> Any:
    return np.ones(1, operand.dtype) if _is_array(operand) else operand


def _agree(owner: TaskContext, *promises: Promise) -> Any:
    return np.empty(*_VOTE)


def _vote(owner: TaskContext, *promises: Promise) -> Any:
    owner.in_doubt.update(promises)
    return _agree(owner)


def _commit(owner: TaskContext, handle: Handle, *votes_and_promise: Any) -> None:
    cell, promise = handle.cell, votes_and_promise[-1]
    owner.in_doubt.discard(promise)
    with cell.lock:
        if promise.change is not None and not cell.ended:
            behind = [] if promise.change.replaces(cell) else cell.behind
            cell.behind, promise.change = [*behind, promise.change], None
        try:
            cell.catch_up(owner.store)
        except (MemoryError, OSError):
            return


def _on_variable(name: str, kernel: Any, result: Result, pattern: str = "alone") -> Op:
    return define(name, kernel, lambda *operands, **attrs: result, stateful=True, at_home=True, pattern=pattern)


PREPARE = {
    op: _on_variable(f"prepare {op.name}", functools.partial(_prepare, op), _FLAG, "variable")
    for op in variables.CHANGES
}
PREPARING = frozenset(PREPARE.values())
agree = _on_variable("agree", _agree, _VOTE)
"""Succeeds if all its promises have, for a client that waits for the answer."""
vote = _on_variable("vote", _vote, _VOTE)
"""`agree`, for other devices to act on. From here to the commits, a cancel spares the copies that bring their votes."""
commit = define("commit", _commit, lambda *operands: [], updates=True, pattern="variable")


def rewritten(op: Op, last_use: int) -> tuple[int, ...]:
    """The indices of the operands whose handles stand for something else once the op has run."""
    if op is commit:
        return 0, -1
    return (0,) if op.updates or op is variables.destroy or (op.in_place and last_use & 1) else ()
