"""Any value of a pool as plain data and arrays, which can be kept and sent, and back again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import REGISTRY
from farhand.protos import forms, pools
from farhand.protos.errors import Failure
from farhand.worker.execution.user_code import Kept, Stored
from farhand.worker.pool.part import Part
from farhand.worker.storage import variables
from farhand.worker.storage.promises import Promise
from farhand.worker.storage.variables import Cell, Change, Handle, TaskContext

_ARRAY, _FAILURE, _VARIABLE, _PROMISE, _CODE, _OBJECT = range(6)


class Frozen(NamedTuple):
    kind: int
    details: Any  # Plain data.
    leaves: Sequence[Any]  # Parts, whole arrays and scalars, or the user's object.

    @property
    def needs(self) -> int:
        if self.kind in (_FAILURE, _OBJECT):
            return pools.FAILURE if self.kind == _FAILURE else pools.FIRST_RANK
        return pools.EVERY_RANK if any(type(leaf) is Part for leaf in self.leaves) else pools.ANY_RANK

    @property
    def failures(self) -> Sequence[Failure]:
        """The one that it is, or those that poison its reads."""
        return [self.details] if self.kind == _FAILURE else self.details[4] if self.kind == _VARIABLE else ()


NO_OBJECT = Frozen(_OBJECT, None, [Kept(None)])


def freeze(value: Any) -> Frozen:
    """It holds the value's arrays, so a write to them copies first."""
    if type(value) is Failure:
        return Frozen(_FAILURE, value, ())
    if type(value) is Handle:
        cell = value.cell
        with cell.lock:
            cell.catch_up(value.owner.store)
            unseen = list(value.owner.unseen.get(cell.key, ()))
            return Frozen(_VARIABLE, (cell.container, cell.ended, cell.shape, cell.dtype, unseen), _held(cell.box))
    if type(value) is Promise:
        if (change := value.change) is None:
            return Frozen(_PROMISE, None, ())
        name = next(op.name for op, function in variables.CHANGES.items() if function is change.function)
        return Frozen(_PROMISE, (name, change.attrs), _held(change.operands))
    if type(value) is Stored:
        return Frozen(_CODE, None, [np.frombuffer(value.data, np.uint8)])
    return Frozen(_OBJECT if type(value) is Kept else _ARRAY, None, _held([value]))


def _held(values: Sequence[Any]) -> list[Any]:
    return [x.mapped(lambda array: array, x.shape, x.axis) if type(x) is Part else x for x in values]


def thaw(frozen: Frozen, owner: TaskContext) -> Any:
    kind, details, leaves = frozen
    if kind == _VARIABLE:
        container, ended, shape, dtype, unseen = details
        cell = Cell(leaves[0] if leaves else np.broadcast_to(np.zeros((), dtype), shape), container, None)
        if ended:
            cell.end(ended)
        if unseen:
            owner.unseen[cell.key] = list(unseen)
        return Handle(cell, owner)
    if kind == _PROMISE:
        return Promise(details and Change(variables.CHANGES[REGISTRY[details[0]]], leaves, details[1]))
    return details if kind == _FAILURE else Stored(leaves[0].tobytes()) if kind == _CODE else leaves[0]


def describe(frozen: Frozen) -> tuple[Any, list[NDArray[Any]]]:
    """All but the rows of its parts, as plain data and whole arrays."""
    parts = {index: (x.shape, x.dtype, x.axis, x.cuts) for index, x in enumerate(frozen.leaves) if type(x) is Part}
    wholes = {index: x for index, x in enumerate(frozen.leaves) if isinstance(x, np.ndarray)}
    scalars = [None if index in parts or index in wholes else x for index, x in enumerate(frozen.leaves)]
    strides = {index: x.strides for index, x in wholes.items()}
    return (frozen.kind, frozen.details, scalars, parts, strides), list(wholes.values())


def described(description: Any, wholes: Sequence[NDArray[Any]]) -> Frozen:
    """Undoes `describe`. Its parts have no rows."""
    kind, details, scalars, parts, strides = description
    leaves = list(scalars)
    for index, (shape, dtype, axis, cuts) in parts.items():
        leaves[index] = Part(shape, dtype, axis, cuts, ())
    for (index, own), array in zip(strides.items(), wholes, strict=True):
        leaves[index] = _with_gaps(array, own)
    return Frozen(kind, details, leaves)


def _with_gaps(array: NDArray[Any], strides: Sequence[int]) -> NDArray[Any]:
    """An array that has come packed, with a gap wherever the original had one, and running the same way.

    NumPy picks its loops by that, and so how a sum or a product rounds.
    """
    axes = sorted([a for a, n in enumerate(array.shape) if n > 1 and strides[a]], key=lambda a: abs(strides[a]))
    steps = [0 if not stride else array.itemsize for stride in strides]
    own = theirs = array.itemsize
    for axis in axes:
        steps[axis] = own if abs(strides[axis]) == theirs else own + array.itemsize
        own, theirs = steps[axis] * array.shape[axis], abs(strides[axis]) * array.shape[axis]
    for axis, length in enumerate(array.shape):
        if length == 1:  # It takes no room, but may decide whether a product goes to BLAS.
            steps[axis] = abs(strides[axis])
    if not array.size or tuple(strides) == array.strides:
        return array
    spaced = np.ndarray(array.shape, array.dtype, np.zeros(own, np.uint8), 0, steps)
    spaced = np.flip(spaced, tuple([axis for axis, stride in enumerate(strides) if stride < 0]))
    spaced[...] = array
    spaced.flags.writeable = forms.stored_bytes(spaced) == spaced.nbytes
    return spaced
