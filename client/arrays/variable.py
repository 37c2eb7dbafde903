"""Variables: state that stays on one task and changes atomically."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.client.arrays import nesting, selection
from farhand.client.arrays.apply import as_operand
from farhand.client.arrays.array import Array
from farhand.client.arrays.indexing import parse_key
from farhand.client.arrays.operators import Operand, as_operator
from farhand.client.arrays.pointer import anchor_of, value_of
from farhand.client.arrays.tensor import FROM_VARIABLE, Tensor, read_only, row_parts, wrap
from farhand.client.dispatch import reading, scope
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.values.client_place import host_value
from farhand.client.values.value import Role, Value
from farhand.cluster.specs.device import Device
from farhand.ops import elementwise, indexing
from farhand.ops.base import Op
from farhand.protos.errors import InvalidArgumentError
from farhand.worker.storage import variables


def _combining(op: Op) -> Callable[[Variable, Operand], Variable]:
    def method(self: Variable, other: Operand, /) -> Variable:
        self._update(variables.combine, other, function=op.name)
        return self

    return as_operator(method, op, "Variable.__i{stem}__", "`self {symbol}= other`, as one atomic update.")


class Variable(Array):
    """State on one task, usable wherever a tensor is. Its shape and dtype are those of `value`, for good.

    With `shared_name` it attaches to the variable of that name in `container` on its task, if there is one, whose value
    then wins. A shared variable outlives its clients, until it is destroyed or its container is reset.
    """

    # What a restore needs to make the variable again on a task that has lost it.
    _shared_name: str | None = None
    _container = ""

    _by_identity = False

    def __new__(cls, *args: Any, **options: Any) -> Variable:
        if cls is Variable and options.get("device") is None and (make := scope.mode.get().maker) is not None:
            made: Variable = make(*args, **options)
            return made
        return super().__new__(cls)

    def __init__(
        self, value: Operand, *, device: str | Device | None = None, shared_name: str | None = None, container: str = ""
    ) -> None:
        if not isinstance(container, str) or not (
            shared_name is None or (isinstance(shared_name, str) and shared_name)
        ):
            raise InvalidArgumentError(
                f"shared_name and container must be names, not {shared_name!r} and {container!r}"
            )
        if nesting.holds_tensors(value):
            initial = nesting.stacked(value, device=device)
        else:
            initial = value_of(value) if isinstance(value, Array) else host_value(value)
        self._shared_name, self._container = shared_name, container
        attrs = {"container": container, "name": shared_name}
        where = None if device is None else Device(device)
        [self._handle] = run_op(variables.create, [initial], attrs, source_lines.here(), where)
        if shared_name is not None:
            reading.confirm([self._handle])

    def _replicas(self) -> list[Variable]:
        return [self]

    def _target(self) -> Value:
        if (trace := scope.mode.get().trace) is not None and not self._is_traced():
            return trace.capture_variable(self, self._anchor)
        return self._handle

    def _anchor(self) -> Value:
        return self._handle

    def _operand(self) -> Value:
        value = self._read()
        value.role = Role.VARIABLE
        return value

    def _read(self) -> Value:
        return run_op(variables.read, [self._target()], {}, source_lines.here())[0]

    def _update(self, op: Op, *operands: Any, **attrs: Any) -> None:
        run_op(op, [self._target(), *map(as_operand, operands)], attrs, source_lines.here())

    def read(self) -> Tensor:
        """The present value, which later updates leave as it is."""
        return read_only(wrap(self._read()), FROM_VARIABLE)

    def assign(self, value: Operand) -> None:
        """Replaces the content atomically, without waiting. `value` must broadcast to the variable's shape."""
        self._update(variables.assign, value)

    def assign_add(self, value: Operand) -> None:
        """Adds `value` atomically, without waiting. A gradient of a few rows touches only those rows."""
        if not self._scatter(value, 1):
            self._update(variables.assign_add, value)

    def assign_sub(self, value: Operand) -> None:
        """Subtracts `value` atomically, without waiting. A gradient of a few rows touches only those rows."""
        if not self._scatter(value, -1):
            self._update(variables.assign_sub, value)

    def _scatter(self, value: Operand, sign: int) -> bool:
        """Applies a gradient of a few rows as just those rows, in one update."""
        if not isinstance(value, Tensor) or not (parts := row_parts(value)) or value.shape != self.shape:
            return False
        self._update(variables.add_rows, sign, *(tensor for part in parts for tensor in part))
        return True

    def scatter_add(self, rows: Operand, values: Operand) -> None:
        """Adds `values[i]` to row `rows[i]`. A row that is named twice gets both."""
        if isinstance(rows, list | tuple) and not rows:
            rows = np.empty(0, int)
        self._update(variables.scatter_add, rows, values)

    def destroy(self) -> None:
        """Frees the variable for all its clients, and waits until that is done."""
        reading.confirm(run_op(variables.destroy, [self._target()], {}, source_lines.here()))

    def __copy__(self) -> Variable:
        """An independent variable with the present value, on the same devices. It is never shared."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _shared_name=None)
        twin._detach()
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Variable:
        """The same as `copy.copy` gives, with deep copies of any attributes that were added to it."""
        twin = memo[id(self)] = self.__copy__()
        added = {name: x for name, x in vars(self).items() if name not in ("_handle", "_copies", "_shared_name")}
        vars(twin).update(copy.deepcopy(added, memo))
        return twin

    def _detach(self) -> None:
        """Gives it storage of its own."""
        with scope.overriding(records=()):
            self._handle = new_handle(self, self._read())

    def __getitem__(self, key: Any, /) -> Tensor:
        """`self[key]`, of the present value. With arrays or one element for a key, `self[key] += x` is atomic."""
        part = super().__getitem__(key)
        return selection.selected(part, self, key) if anchor_of(part).op != indexing.index.name else part

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        """`self[key] = value`, as one atomic update."""
        parts, arrays = parse_key(key)
        if (change := selection.change_in(value, self, key)) is not None:
            return self._update(variables.update_items, change[1], *arrays, key=parts, function=change[0].name)
        given = nesting.as_array(value, self.dtype) if isinstance(value, list | tuple) else value
        self._update(variables.set_items, given, *arrays, path=(), key=parts)

    def __iadd__(self, other: Operand, /) -> Variable:  # type: ignore[override]
        """`self += other`, which is `assign_add`."""
        self.assign_add(other)
        return self

    def __isub__(self, other: Operand, /) -> Variable:  # type: ignore[override]
        """`self -= other`, which is `assign_sub`."""
        self.assign_sub(other)
        return self

    __imul__ = _combining(elementwise.multiply)
    __itruediv__ = _combining(elementwise.divide)
    __ifloordiv__ = _combining(elementwise.floor_divide)
    __imod__ = _combining(elementwise.remainder)
    __ipow__ = _combining(elementwise.pow)
    __iand__ = _combining(elementwise.bitwise_and)
    __ior__ = _combining(elementwise.bitwise_or)
    __ixor__ = _combining(elementwise.bitwise_xor)
    __ilshift__ = _combining(elementwise.bitwise_left_shift)
    __irshift__ = _combining(elementwise.bitwise_right_shift)


def wrap_handle(handle: Value) -> Variable:
    variable = object.__new__(Variable)
    variable._handle = handle
    return variable


def target_of(variable: Variable) -> Value:
    """Its handle, as an op's first operand."""
    return variable._target()


def decay_and_add(variable: Variable, decay: float, value: Operand) -> None:
    """`variable = variable * decay + value`, as one atomic update."""
    variable._update(variables.decay_and_add, value, decay=decay)


def replicas_of(variable: Variable) -> list[Variable]:
    """The plain variables that hold its value. A checkpoint saves the first, and restores all."""
    return variable._replicas()


def goes_by_identity(variable: Variable) -> bool:
    """Whether a traced function takes it as a capture, since no one handle can stand for it."""
    return variable._by_identity


def new_handle(variable: Variable, value: Value) -> Value:
    """The handle of a variable with this one's names, at `value`'s place. A shared one may be there already."""
    attrs = {"container": variable._container, "name": variable._shared_name}
    return run_op(variables.create, [value], attrs, source_lines.here(), value.place)[0]


def rebind(variable: Variable, handle: Value) -> None:
    variable._handle = handle
