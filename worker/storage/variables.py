"""Variables: their storage, each context's failed updates, and the ops on them.

A read hands out the variable's array itself. An update writes in place only if nobody else still holds that array, so
what was read never changes.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from farhand.ops import indexing
from farhand.ops.base import REGISTRY, Meta, Op, Result, define, meta
from farhand.ops.devices import Resident
from farhand.ops.dtypes import detached
from farhand.ops.rules import stretches
from farhand.protos.errors import FailedInputError, FailedPreconditionError, Failure, InvalidArgumentError
from farhand.worker.storage.memory import total_bytes
from farhand.worker.storage.store import Store
from farhand.worker.storage.task import Task

_KEPT_FAILURES = 16  # Per variable and context. Repeats of one failure count once.
HALF_UPDATED = "was left half updated"
RESET = "was destroyed by a reset of container {!r}"
CHANGES: dict[Op, Callable[..., Any]] = {}  # Every update, with its function.
_WRITE = Op("write", None, lambda target, *operands, **attrs: (target.shape, target.dtype), in_place=True)


class Change:
    """An update with its operands. `function(xp, array, ...)` must check them, and allocate, before it writes."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Any], attrs: dict[str, Any]) -> None:
        self.function, self.operands, self.attrs = function, operands, attrs
        self._worked_out: tuple[Resident, Resident] | None = None

    def replaces(self, cell: Cell) -> bool:
        """Whether its operand can simply become the variable's array."""
        if self.function is not _fill or not isinstance(value := self.operands[0], np.ndarray | Resident):
            return False
        return bool((value.shape, value.dtype) == (cell.shape, cell.dtype))

    def work_out(self, old: Resident) -> Resident:
        """The result for an accelerator's array, which is a new one."""

        def kernel(xp: Any, array: Any, /, *rest: Any, **options: Any) -> Any:
            self.function(xp, array, *rest, **options)
            return array

        if self._worked_out is None or self._worked_out[0] is not old:
            self._worked_out = old, old.device.run(_WRITE, kernel, [old, *self.operands], self.attrs)
        return self._worked_out[1]


class Cell:
    """One variable's storage. `lock` guards `box`, `behind` and `ended`."""

    def __init__(self, value: Any, container: str, name: str | None) -> None:
        self.box = [value]
        self.behind: list[Change] = []  # Committed updates that have had no room yet, oldest first.
        self.key = object()  # Stands for it where its memory must not be kept.
        self.shape, self.dtype = tuple(value.shape), value.dtype
        self.container, self.name = container, name
        self.ended = ""
        self.lock = threading.RLock()

    def check(self) -> None:
        if self.ended:
            which = "this variable" if self.name is None else f"the variable {self.name!r}"
            raise FailedPreconditionError(f"{which} {self.ended}. Create it again")

    def end(self, why: str) -> None:
        with self.lock:
            self.ended = self.ended or why
            self.box.clear()
            self.behind = []

    def make_writable(self, store: Store) -> None:
        """Gives it an array that nobody else holds."""
        self.box[0] = store.writable(self.box)

    def changed(self, change: Change, store: Store) -> Any:
        """Its array after the change. If this raises, the content is as it was."""
        if change.replaces(self):
            return detached(change.operands[0])
        if type(self.box[0]) is Resident:
            return change.work_out(self.box[0])
        self.make_writable(store)
        change.function(np, self.box[0], *change.operands, **change.attrs)
        return self.box[0]

    def catch_up(self, store: Store) -> None:
        """Applies what is `behind`, or raises for lack of room. Nothing may see the array before that."""
        while self.behind:
            # On the client, Ctrl-C must find an update either applied and gone, or neither. So it goes to a copy.
            _kept = self.box[0] if store.task.is_client else None
            try:
                self.box[0] = self.changed(self.behind[0], store)
            except (MemoryError, OSError):
                raise
            except Exception:
                del self.behind[0]
                raise
            del self.behind[0]


class TaskContext:
    """One context's side of a task. Stateful kernels get it in place of a namespace."""

    def __init__(self, task: Task, store: Store | None = None) -> None:
        self.task, self.store = task, store or Store(task)
        self.cells: weakref.WeakSet[Cell] = weakref.WeakSet()
        self.unseen: dict[object, list[Failure]] = {}  # By the cell's key, or None for variables that were never made.
        self.in_doubt: weakref.WeakSet[Any] = weakref.WeakSet()  # Promises that have been voted for, and not committed.

    def note_lost_update(self, variable: Any, failure: Failure) -> Failure:
        """Keeps the failure until the user has seen it, and returns it marked. `variable` is the first operand."""
        owner, key = (variable.owner, variable.cell.key) if isinstance(variable, Handle) else (self, None)
        failures = owner.unseen.setdefault(key, [])
        failure = failure._replace(update=True)
        if failure not in failures and len(failures) < _KEPT_FAILURES:
            failures.append(failure)
        return failure

    def forgive(self, failure: Failure) -> None:
        """The user has seen this failure, so it no longer poisons reads."""
        for key, failures in list(self.unseen.items()):
            failures[:] = [other for other in failures if other != failure]
            if not failures:
                self.unseen.pop(key, None)

    def first_unseen(self) -> Failure | None:
        return next((failures[0] for failures in list(self.unseen.values()) if failures), None)

    def reset(self, containers: Iterable[str]) -> None:
        with self.task.shared_lock:
            for cell in [*self.task.shared.values(), *self.cells]:
                if cell.container in containers:
                    self.destroy(cell, RESET.format(cell.container))

    def destroy(self, cell: Cell, why: str) -> None:
        with self.task.shared_lock:
            if cell.name is not None and self.task.shared.get((cell.container, cell.name)) is cell:
                del self.task.shared[cell.container, cell.name]
            cell.end(why)


class Handle:
    """What a context's store holds for a variable."""

    def __init__(self, cell: Cell, owner: TaskContext) -> None:
        self.cell, self.owner = cell, owner
        self.shape, self.dtype = cell.shape, cell.dtype


def usage(task: Task, contents: Iterable[Any]) -> tuple[int, int]:
    """How many values these contents of stores and the task's shared variables come to, and their bytes."""
    cells, values = set(task.shared.copy().values()), []
    for value in contents:
        if isinstance(value, Handle):
            cells.add(value.cell)
        elif not getattr(value, "is_code", False):
            values.append(value)
    values += [array for cell in cells for array in cell.box.copy()]
    return len(values), total_bytes(array for value in values for array in getattr(value, "arrays", [value]))


def _create(owner: TaskContext, value: Any, *, container: str, name: str | None) -> Handle:
    if name is None:
        cell = Cell(detached(value), container, None)
        with owner.task.shared_lock:
            owner.cells.add(cell)
        return Handle(cell, owner)
    with owner.task.shared_lock:
        cell = owner.task.shared.setdefault((container, name), Cell(detached(value), container, name))
    if (cell.shape, cell.dtype) != (tuple(value.shape), value.dtype):
        raise InvalidArgumentError(
            f"the shared variable {name!r} has shape {cell.shape} and dtype {cell.dtype}, "
            f"so it cannot be opened with shape {tuple(value.shape)} and dtype {value.dtype}"
        )
    return Handle(cell, owner)


def _read(owner: TaskContext, handle: Handle) -> Any:
    if failures := handle.owner.unseen.get(handle.cell.key):
        raise FailedInputError(failures[0])
    with handle.cell.lock:
        handle.cell.check()
        handle.cell.catch_up(owner.store)
        return handle.cell.box[0]


def _destroy(owner: TaskContext, handle: Handle) -> Any:
    handle.owner.destroy(handle.cell, "has been destroyed")
    return np.True_


def _update(name: str, function: Callable[..., Any], infer: Callable[..., list[Result]]) -> Op:
    """Defines the update that applies `function`, which is as in `Change`."""

    def kernel(owner: TaskContext, handle: Handle, *operands: Any, **attrs: Any) -> None:
        cell, change = handle.cell, Change(function, operands, attrs)
        if owner.task.memory.limit is not None and not change.replaces(cell):
            owner.store.await_writable(cell.box)
        with cell.lock:
            cell.check()
            if cell.behind and not change.replaces(cell):
                cell.catch_up(owner.store)
            cell.box[0], cell.behind = cell.changed(change, owner.store), []

    op = define(name, kernel, infer, updates=True, pattern="variable")
    CHANGES[op] = function
    return op


def _fill(xp: Any, array: Any, value: Any) -> None:
    array[...] = value


def _add(xp: Any, array: Any, value: Any) -> None:
    array += value


def _subtract(xp: Any, array: Any, value: Any) -> None:
    array -= value


def _decay_and_add(xp: Any, array: Any, value: Any, *, decay: float) -> None:
    array *= decay
    array += value


def _scatter_add(xp: Any, array: Any, rows: Any, values: Any) -> None:
    xp.add.at(array, rows, indexing.stretched_for(array, rows, values))


def _add_rows(xp: Any, array: Any, sign: int, *parts: Any) -> None:
    """`parts` alternates rows and values. The rows have been read from this shape, so none is out of range."""
    signed = [values if sign > 0 else -values for values in parts[1::2]]
    for rows, values in zip(parts[::2], signed, strict=True):
        _scatter_add(xp, array, rows, values)


def _fits(shape: tuple[int, ...], dtype: np.dtype[Any], value: Any) -> list[Result]:
    if isinstance(value, Meta) and not stretches(value.shape, shape):
        raise ValueError(f"a value of shape {value.shape} cannot be broadcast to the shape to update, {shape}")
    given = value.dtype if isinstance(value, Meta | np.generic) else np.result_type(dtype, value)
    if not np.can_cast(given, dtype, "same_kind"):
        raise TypeError(f"a {dtype} variable cannot be updated with {given} values; convert them with astype")
    if type(value) is int:
        dtype.type(value)  # Raises OverflowError if it does not fit.
    return []


def _infer_update(variable: Meta, value: Any) -> list[Result]:
    return _fits(variable.shape, variable.dtype, value)


def _infer_decay(variable: Meta, value: Any, *, decay: float) -> list[Result]:
    return _infer_update(variable, decay) + _infer_update(variable, value)


def _infer_scatter(variable: Meta, rows: Any, values: Any) -> list[Result]:
    rows = rows if isinstance(rows, Meta) else np.asarray(rows)
    if not variable.ndim or (rows.dtype.kind not in "iu" and rows.size):
        raise IndexError(f"scatter_add needs integer rows and a variable with rows, not {rows.dtype} and {variable}")
    return _fits(rows.shape + variable.shape[1:], variable.dtype, values)


def _infer_set(variable: Meta, *operands: Any, **attrs: Any) -> list[Result]:
    assert indexing.assign.infer is not None
    indexing.assign.infer(variable, *operands, **attrs)
    return []


def _same(value: Meta, **attrs: Any) -> Result:
    return value.shape, value.dtype


create = define("variable", _create, _same, stateful=True, bounded=False, pattern="variable")
read = define("read", _read, _same, stateful=True, at_home=True, pattern="alone")
destroy = define(
    "destroy",
    _destroy,
    lambda variable: ((), np.dtype(bool)),
    stateful=True,
    at_home=True,
    bounded=False,
    pattern="alone",
)
assign = _update("Variable.assign", _fill, _infer_update)
assign_add = _update("assign_add", _add, _infer_update)
assign_sub = _update("assign_sub", _subtract, _infer_update)
decay_and_add = _update("decay_and_add", _decay_and_add, _infer_decay)
scatter_add = _update("scatter_add", _scatter_add, _infer_scatter)
add_rows = _update(
    "add_rows", _add_rows, lambda variable, sign, rows, values, *more: _infer_scatter(variable, rows, values)
)
assert indexing.assign.kernel is not None
set_items = _update("Variable.__setitem__", indexing.assign.kernel, _infer_set)


def check_exponent(base: np.dtype[Any], exponent: Any) -> None:
    """NumPy refuses a negative power of an integer only when it gets there, half-way through."""
    if base.kind in "iu" and np.size(exponent):
        np.power(np.ones(1, base), np.min(exponent) if isinstance(exponent, np.ndarray) else exponent)


def _combine(xp: Any, array: Any, value: Any, *, function: str) -> None:
    if xp is not np:
        array[...] = getattr(xp, function)(array, value)
        return
    if function == "pow":
        check_exponent(array.dtype, value)
    getattr(np, function)(array, value, out=array)


def _infer_combine(variable: Meta, value: Any, *, function: str) -> list[Result]:
    rule: Any = REGISTRY[function].infer
    return _fits(variable.shape, variable.dtype, meta(*rule(variable, value)))


def _combine_items(xp: Any, array: Any, value: Any, *arrays: Any, key: indexing.Key, function: str) -> None:
    where = indexing.filled(key, arrays)
    array[where] = getattr(xp, function)(array[where], value)


combine = _update("Variable.update", _combine, _infer_combine)
# The client has checked the same operator on the items that it read.
update_items = _update("Variable.update_items", _combine_items, lambda *operands, **attrs: [])


def _rehearse(owner: TaskContext, handle: Handle, *operands: Any, update: str) -> Any:
    """Raises if the variable has been destroyed."""
    handle.cell.check()
    return np.True_


rehearse = define(
    "rehearse", _rehearse, lambda *operands, **attrs: ((), np.dtype(bool)), stateful=True, at_home=True, pattern="alone"
)
