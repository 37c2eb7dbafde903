"""What a trace depends on in a call's arguments, and what is fed in afresh each time."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.client.arrays import tree
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tensor import Tensor, read_only, wrap
from farhand.client.arrays.traced_float import wrap_number
from farhand.client.arrays.variable import Variable, goes_by_identity, target_of, wrap_handle
from farhand.client.dispatch import reading
from farhand.client.tracing.contents import ATOMS, Rest, check_comparable, hashes_by_identity
from farhand.client.tracing.trace import Trace
from farhand.client.values.client_place import host_value

_FLOATS = frozenset({float, np.float16, np.float32, np.float64})


def _is_fed(leaf: Any) -> bool:
    if isinstance(leaf, Array):
        return not (isinstance(leaf, Variable) and goes_by_identity(leaf))
    return isinstance(leaf, np.ndarray | np.inexact) and leaf.dtype.kind in "biufc"


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs
        self.inputs: list[Any] = []
        self.fixed: list[Any] = []  # What the signature leaves to `Contents`.
        self.parts: list[Any] = []  # Every node and leaf, each before its branches.
        self._records: dict[int, int] = {}  # By id, each dataclass's place among the parts.
        self._handles: dict[Any, int] = {}  # Each variable's first place among the inputs.
        self.signature = self._describe(self._given, ())

    def stand_ins(self, trace: Trace) -> list[Any]:
        """For each of `parts`, the same with symbols for the inputs. The first is `(args, kwargs)`."""
        parts: list[Any] = []
        self._stand_in(self._given, (), trace, parts)
        return parts

    def _stand_in(self, thing: Any, above: tree.Above, trace: Trace, parts: list[Any]) -> Any:
        index = len(parts)
        parts.append(thing)
        if (first := self._records.get(id(thing), index)) != index:
            parts[index] = parts[first]
        elif (found := tree.branches(thing, above)) is not None:
            new = [self._stand_in(branch, (*above, thing), trace, parts) for branch in found.values()]
            parts[index] = tree.replaced(thing, found, new)
        elif type(thing) in _FLOATS:
            parts[index] = wrap_number(trace.float_argument(thing))
        elif _is_fed(thing):
            given = self.inputs[len(trace.arguments)]
            parts[index] = (
                wrap_handle(trace.variable_argument(given))
                if isinstance(thing, Variable)
                else read_only(wrap(trace.argument(given)), "it is an argument of a traced function")
            )
        return parts[index]

    def _describe(self, thing: Any, above: tree.Above) -> Any:
        self.parts.append(thing)
        kind = type(thing)
        # Every call pays for this walk, so the usual cases come first and are written out.
        if kind is Tensor:
            return self._describe_array(thing)
        if kind is tuple or kind is list:
            tree.check_depth(len(above))
            way = (*above, thing)
            return kind, *[self._describe(branch, way) for branch in thing]
        if kind is dict and not thing:
            return kind
        if kind in _FLOATS:
            self.inputs.append(thing)
            return kind
        if kind in ATOMS:
            return kind, thing
        if _is_fed(thing):
            return self._describe_array(thing)
        if id(thing) in self._records:
            if any(thing is owner for owner in above):  # This way leads to the original, with its own tensors.
                self.fixed.append(thing)
            return self._records[id(thing)]
        if (found := tree.branches(thing, above)) is None:
            check_comparable(thing)
            self.fixed.append(thing)
            return None
        if record := tree.is_record(thing):
            self._records[id(thing)] = len(self.parts) - 1
        way, fed = (*above, thing), len(self.inputs)
        described = [self._describe(branch, way) for branch in found.values()]
        if record and fed == len(self.inputs) and hashes_by_identity(thing):
            self.fixed.append(thing)  # The function gets this very object, and may go by its identity.
        elif kind is not dict:
            self.fixed.append(Rest(thing, found))
        if all(type(name) is str for name in found):
            return kind, tuple(found), *described
        self.fixed.append(tuple(found))
        return kind, None, *described

    def _describe_array(self, leaf: Any) -> Any:
        if isinstance(leaf, Array):
            value = target_of(leaf) if isinstance(leaf, Variable) else value_of(leaf)
        else:
            value = host_value(leaf)
        self.inputs.append(value)
        known = value.meta or reading.resolve(value)
        first = self._handles.setdefault(value, len(self.inputs)) if isinstance(leaf, Variable) else None
        return first, value.role, known.shape, known.dtype, value.place.name
