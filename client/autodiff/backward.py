"""The backward pass. Each step is made of ordinary ops, on the device of the step that it undoes.

So an outer tape or a trace records it like anything else, and higher orders need nothing more.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from farhand.client.arrays.apply import adopt
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tensor import wrap
from farhand.client.arrays.traced_float import wrap_number
from farhand.client.autodiff.rows import Rows
from farhand.client.dispatch import reading, scope
from farhand.client.dispatch.record import RecordedOp, carries_gradient
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.values.place import Place
from farhand.client.values.value import Number, Value
from farhand.cluster.specs.device import POOL
from farhand.ops import dtypes, elementwise, indexing
from farhand.ops.base import identity
from farhand.protos.errors import InvalidArgumentError, UnimplementedError
from farhand.worker.storage import variables

Gradient = Value | Rows


def moved(value: Value, place: Place) -> Value:
    return value if value.place is place else run_op(identity, [value], {}, source_lines.here(), place)[0]


class Backward:
    """One pass over `nodes`, which it empties as it goes, so that values are freed once they are behind it."""

    def __init__(self, nodes: list[RecordedOp], sources: Sequence[Value]) -> None:
        self._sources = set(sources)
        self._wanted = set(sources)  # The values that depend on a source.
        self._nodes = []
        self._read_values: set[Value] = set()
        for node in nodes:
            if any(isinstance(value, Value) and value in self._wanted for value in (*node.operands, *node.inner)):
                self._wanted.update(filter(carries_gradient, node.results))
                self._nodes.append(node)
                if node.op is variables.read:
                    self._read_values.update(node.results)
        self.gradients: dict[Value, Gradient] = {}

    def add(self, value: Value, gradient: Gradient) -> None:
        """Adds to what `value` has gathered so far."""
        if (earlier := self.gradients.get(value)) is None:
            self.gradients[value] = gradient
        elif isinstance(earlier, Rows) and isinstance(gradient, Rows):
            self.gradients[value] = earlier.joined(gradient)
        else:
            first, second = _dense(earlier), _dense(gradient)
            operands = [first, moved(second, first.place)]
            self.gradients[value] = run_op(elementwise.add, operands, {}, source_lines.here(), first.place)[0]

    def run(self) -> None:
        while self._nodes:
            node = self._nodes.pop()
            take = [self.gradients.get if value in self._sources else self.gradients.pop for value in node.results]
            incoming = [get(value, None) for get, value in zip(take, node.results, strict=True)]
            if any(gradient is not None for gradient in incoming):
                self._step(node, incoming)
            self._wanted.difference_update(node.results)
            self._read_values.difference_update(node.results)

    def _step(self, node: RecordedOp, incoming: list[Any]) -> None:
        if node.custom is None and (node.op is identity or node.op is variables.read):
            self.add(node.operands[0], incoming[0])  # It moves when an op on another device needs it.
        elif self._picks_rows(node):
            table, rows = node.operands
            self.add(table, Rows(table, [(rows, _dense(incoming[0]))]))
        else:
            context = node.place.context
            with scope.overriding(device=node.place.device, **({"context": context} if context else {})):
                self._apply_rule(node, incoming)

    def _picks_rows(self, node: RecordedOp) -> bool:
        if node.op is not indexing.gather or node.attrs["key"] != (indexing.ARRAY,) or scope.mode.get().records:
            return False
        if node.operands[0] not in self._read_values:
            return False
        table, rows = map(reading.resolve, node.operands)
        # Every task of a pool would need all the rows to update a table that is whole, however many there are.
        return rows.dtype.kind != "b" and (node.place.device.type != POOL or rows.size <= table.shape[0])

    def _apply_rule(self, node: RecordedOp, incoming: list[Any]) -> None:
        name = getattr(node.custom, "__qualname__", node.op.name)
        where = f"{name} at {source_lines.line(node.site)}"
        if (rule := node.custom or node.op.gradient) is None:
            cures = (
                f"Give it one with fh.register_gradient, declare that it has none with fh.not_differentiable({name!r})"
            )
            cure = "Give the function one with fh.custom_gradient" if node.op.stateful else cures
            raise InvalidArgumentError(f"{where} has no gradient. {cure}, or wrap its result in fh.stop_gradient")
        arrays = [value for value in (*node.operands, *node.results) if isinstance(value, Value)]
        if node.custom is None and any(_tensor(value).dtype.kind == "c" for value in arrays):
            raise UnimplementedError(f"{where} works on complex numbers, and gradients cover real ones only")
        gs = [
            None if g is None else _tensor(moved(_dense(g), value.place))
            for g, value in zip(incoming, node.results, strict=True)
        ]
        results = [_tensor(value) for value in node.results]
        xp = results[0].__array_namespace__()
        if node.custom is not None:
            self._check_captures(node, where)
            outgoing = rule(*[xp.zeros_like(y) if g is None else g for g, y in zip(gs, results, strict=True)])
        else:
            g, result = (gs[0], results[0]) if len(results) == 1 else (tuple(gs), tuple(results))
            outgoing = rule(xp, g, result, *map(_tensor, node.operands), **node.attrs)
        outgoing = outgoing if isinstance(outgoing, tuple | list) else (outgoing,)
        if len(outgoing) != len(node.operands):
            raise InvalidArgumentError(
                f"the gradient of {where} gave {len(outgoing)} values for {len(node.operands)} inputs. "
                "Return one for each, with None for an input that has no gradient"
            )
        for index, (operand, gradient) in enumerate(zip(node.operands, outgoing, strict=True)):
            if gradient is not None and isinstance(operand, Value) and operand in self._wanted:
                gradient = gradient() if callable(gradient) else gradient
                self.add(operand, conform(gradient, operand, f"the gradient of {where} for input {index}"))

    def _check_captures(self, node: RecordedOp, where: str) -> None:
        """A custom gradient answers for its arguments alone, so any other way to a source would be lost."""
        arguments = {operand for operand in node.operands if isinstance(operand, Value)}
        frontier = (set(node.inner) & self._wanted) - arguments
        for earlier in reversed(self._nodes):
            if not frontier or frontier & self._sources:
                break
            if frontier.intersection(earlier.results):
                inputs = {value for value in (*earlier.operands, *earlier.inner) if isinstance(value, Value)}
                frontier = frontier.difference(earlier.results) | (inputs & self._wanted) - arguments
        if frontier & self._sources:
            raise InvalidArgumentError(
                f"{where} is a custom gradient whose function uses a variable or a watched tensor that is not among "
                "its arguments. Pass it as an argument, and return its gradient too"
            )


def conform(gradient: Any, value: Value, what: str) -> Value:
    """A gradient that came from outside, checked against `value`'s shape and given its dtype."""
    wanted = reading.resolve(value)
    if not isinstance(gradient, Array):
        gradient = adopt(gradient, dtype=wanted.dtype, device=value.place.device)
    if gradient.shape != wanted.shape:
        raise InvalidArgumentError(
            f"{what} has shape {gradient.shape}, but must have shape {wanted.shape}. "
            "Sum it over the axes that were broadcast, or reshape it"
        )
    result: Value = value_of(gradient)
    if gradient.dtype == wanted.dtype:
        return result
    return run_op(dtypes.astype, [result], {"dtype": wanted.dtype}, source_lines.here(), result.place)[0]


def _dense(gradient: Gradient) -> Value:
    return gradient.dense() if isinstance(gradient, Rows) else gradient


def _tensor(operand: Any) -> Any:
    if isinstance(operand, Number):
        return wrap_number(operand)
    return wrap(operand) if isinstance(operand, Value) else operand
