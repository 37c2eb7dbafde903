"""What dispatch and tensors need of a trace, which `tracing/` builds on top of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from farhand.client.values.place import Place
from farhand.client.values.signatures import Signature
from farhand.client.values.value import Number, Symbol, Value


class Tracer(Protocol):
    name: str
    events: list[Any]

    def add(self, signature: Signature, operands: Sequence[Any], place: Place, site: int) -> list[Value]:
        """Records an op in place of running it."""

    def capture_variable(self, holder: object, read: Callable[[], Value]) -> Symbol:
        """`capture` for a variable's handle. One that is also an argument gets that argument's symbol."""

    def on(self, value: Value, place: Place, site: int) -> Value:
        """The value at `place`."""

    def capture(self, holder: object, anchor: Value, read: Callable[[], Value]) -> Symbol:
        """A tensor or variable from outside. `read` gives its value at each call, and keeps `holder` alive."""

    def derive(self, function: Callable[..., Any], operands: Sequence[Any], example: Any) -> Number:
        """A number that the client works out at each call."""

    def calculate(self, function: Callable[..., Any], operands: Sequence[Any]) -> Number:
        """A float that follows from the float arguments alone, and so can be looked at."""

    def look(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any:
        """What `function` gives for such floats now. The trace then holds only for calls in which it gives the same."""

    def as_array(self, number: Number) -> Symbol:
        """The number as 0-d host data."""
