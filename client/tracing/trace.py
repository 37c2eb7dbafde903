"""Records one run of a function. Dispatch checks and places each op as ever, then hands it here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from farhand.client.dispatch import reading
from farhand.client.dispatch.record import RecordedOp
from farhand.client.tracing.graph import Graph, Node, Slot
from farhand.client.values.client_place import host_value
from farhand.client.values.place import Place
from farhand.client.values.signatures import Signature
from farhand.client.values.value import Number, Role, Symbol, Value
from farhand.ops.base import DType, Meta, identity
from farhand.protos.errors import InvalidArgumentError
from farhand.worker.storage import variables

Input = Symbol | Number


class Trace:
    """A `Tracer`. Only the tracing thread changes it, and nobody does afterwards."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.events: list[RecordedOp] = []
        self.arguments: list[Input] = []
        # What the client works out from the floats at each call, in order. A step with no number must give the answer
        # that it gave in the trace, or the trace does not hold for that call.
        self._steps: list[tuple[Number | None, Callable[..., Any], Sequence[Any], str]] = []
        self._floats: dict[Any, Any] = {}  # As they were in the call that was traced.
        # The other inputs, each with the function that gives it at a call, from the inputs before it.
        self.feeds: list[tuple[Input, Callable[[dict[Any, Any]], Any]]] = []
        self.constants: dict[Symbol, Value] = {}
        self._captured: dict[int, Symbol] = {}
        # A tape knows a variable by its symbol, so each has just one, by however many ways the function reaches it.
        self._passed: dict[Value, Symbol] = {}  # The variables among the arguments, by their handles in this call.
        self._variables: list[Symbol] = []
        self._twins: list[tuple[Callable[[], Value], Symbol | None]] = []  # Which argument each capture is, if any.
        self._copies: dict[tuple[Value, Place], Value] = {}
        self._index = itertools.count().__next__

    def argument(self, like: Value) -> Symbol:
        symbol = self._symbol(like.place, like.meta, like.dtype, "an argument", 0)
        symbol.role = Role.HOST if like.role is Role.HOST else Role.TENSOR
        self.arguments.append(symbol)
        return symbol

    def variable_argument(self, handle: Value) -> Symbol:
        symbol = self.argument(handle)
        if self._passed.setdefault(handle, symbol) is symbol:
            self._variables.append(symbol)
        return self._passed[handle]

    def float_argument(self, value: Any) -> Number:
        self.arguments.append(number := self._float(value))
        return number

    def calculate(self, function: Callable[..., Any], operands: Sequence[Any]) -> Number:
        number = self._float(self._evaluate(function, operands))
        self._steps.append((number, function, operands, ""))
        return number

    def look(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        answer = self._evaluate(function, operands)
        self._steps.append((None, function, operands, repr(answer)))  # 0.0 equals -0.0, and NaN nothing.
        return answer

    def admit(self, inputs: Sequence[Any]) -> dict[Any, Any] | None:
        """The arguments and what is worked out from them, by their symbols. None if the trace does not hold."""
        known = dict(zip(self.arguments, inputs, strict=True))
        if self._twins:
            passed = {known[symbol]: symbol for symbol in self._variables}
            if any(passed.get(read()) is not twin for read, twin in self._twins):
                return None
        for number, function, operands, expected in self._steps:
            try:
                answer = function(*[known[x] if type(x) is Number else x for x in operands])
            except (ArithmeticError, TypeError, ValueError):
                return None  # A new trace raises it on the user's line, where it may also be caught.
            if number is not None:
                known[number] = answer
            elif repr(answer) != expected:
                return None
        return known

    def traced_with(self, inputs: Sequence[Any]) -> dict[Any, Any]:
        """As `admit`, for the call that was traced."""
        return dict(zip(self.arguments, inputs, strict=True)) | self._floats

    def _float(self, value: Any) -> Number:
        number = Number(self, self._index(), type(value)(1))
        self._floats[number] = value
        return number

    def _evaluate(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        for operand in operands:
            if type(operand) is Number and operand not in self._floats:
                raise operand.escaped()
        try:
            return function(*[self._floats[x] if type(x) is Number else x for x in operands])
        except (ArithmeticError, ValueError):
            # The function may catch this, and then the trace holds only for these very numbers.
            for operand in operands:
                if type(operand) is Number:
                    self.look(float, [operand])
            raise

    def derive(self, function: Callable[..., Any], operands: Sequence[Any], example: Any) -> Number:
        number = Number(self, self._index(), example)
        self.feeds.append((number, lambda known: function(*[known[x] if type(x) is Number else x for x in operands])))
        return number

    def as_array(self, number: Number) -> Symbol:
        like = host_value(number.example)
        symbol = self._symbol(like.place, like.meta, None, "an argument", 0)
        symbol.role = Role.HOST
        self.feeds.append((symbol, lambda known: host_value(known[number])))
        return symbol

    def capture(self, holder: object, anchor: Value, read: Callable[[], Value]) -> Symbol:
        if id(holder) not in self._captured:
            symbol = self._symbol(anchor.place, reading.resolve(anchor), None, "a capture", 0)
            self._captured[id(holder)] = symbol
            self.feeds.append((symbol, lambda known: read()))
        return self._captured[id(holder)]

    def capture_variable(self, holder: object, read: Callable[[], Value]) -> Symbol:
        if self._passed and id(holder) not in self._captured:
            self._twins.append((read, twin := self._passed.get(read())))
            if twin is not None:
                self._captured[id(holder)] = twin
        return self.capture(holder, read(), read)

    def on(self, value: Value, place: Place, site: int) -> Value:
        value = self._own(value)
        if value.place.name == place.name:
            return value
        if (value, place) not in self._copies:
            copy = self._copies[value, place] = self._symbol(place, value.meta, value.dtype, "to_device", site)
            self.events.append(RecordedOp(identity, [value], {}, [copy], place, site))
        return self._copies[value, place]

    def add(self, signature: Signature, operands: Sequence[Any], place: Place, site: int) -> list[Value]:
        call = signature.call
        if call.op is variables.create:
            raise InvalidArgumentError(
                f"{self.name} creates a variable while it is traced, which would happen once and not at each call. "
                "Create it outside, and use it inside"
            )
        for operand in operands:
            if type(operand) is Number and operand.trace is not self:
                raise operand.escaped()
        results: list[Value] = [self._symbol(place, *result, call.op.name, site) for result in signature.results]
        self.events.append(RecordedOp(call.op, operands, call.attrs, results, place, site))
        return results

    def finish(self, outputs: Sequence[Value]) -> Graph:
        nodes = [
            Node(
                event.op.name,
                tuple(map(_slot, event.operands)),
                event.attrs,
                tuple(map(_slot, event.results)),
                event.place.name,
                event.site,
            )
            for event in self.events
            if event.custom is None
        ]
        inputs = [
            *self.arguments,
            *(step[0] for step in self._steps if step[0] is not None),
            *(fed for fed, _ in self.feeds),
        ]
        constants = {_slot(symbol): value.data for symbol, value in self.constants.items()}
        self._copies.clear()
        self._passed.clear()
        return Graph(
            self.name, tuple(map(_slot, inputs)), constants, tuple(nodes), tuple(_slot(self._own(x)) for x in outputs)
        )

    def _own(self, value: Value) -> Value:
        if isinstance(value, Symbol):
            if value.trace is not self:
                raise value.escaped()
            return value
        if value.role is Role.HOST:
            symbol = self._symbol(value.place, value.meta, None, "a constant", 0)
            self.constants[symbol] = value
            return symbol
        # It has no tensor to be read through, as with a handle to a kept object.
        symbol = self._symbol(value.place, value.meta, value.dtype, value.op, value.site)
        self.feeds.append((symbol, lambda known: value))
        return symbol

    def _symbol(self, place: Place, meta: Meta | None, dtype: DType | None, op: str, site: int) -> Symbol:
        return Symbol(self, self._index(), place, meta, dtype, op, site)


def _slot(operand: Any) -> Any:
    if type(operand) is Number:
        return Slot(operand.index, None, None, None)
    if not isinstance(operand, Symbol):
        return operand
    shape, dtype = (None, operand.dtype) if operand.meta is None else (operand.meta.shape, operand.meta.dtype)
    return Slot(operand.index, operand.place.name, shape, dtype)
