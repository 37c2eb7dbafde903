"""The cache from (op, attributes, operand shapes and dtypes) to all that dispatch needs to know about a call."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.client.values.value import Number, Value
from farhand.ops import strides
from farhand.ops.base import DType, Meta, Op, meta
from farhand.ops.devices import CPU
from farhand.protos import encoding, wire
from farhand.protos.errors import ResourceExhaustedError
from farhand.protos.instructions import Define

# Together these keep any one op well inside a message.
MAX_OPERANDS = 1 << 20  # With its results.
MAX_ATTRIBUTE_BYTES = 1 * wire.MIB  # With any Python integers that are wider than 64 bits.

OPERAND_BYTES = 20  # The most that a handle or a scalar of fixed width takes on the wire, about.
_WIDE_BYTES = 8 * wire.KIB  # A full batch of narrower ops fits in a message without anyone counting.
_MAX_CACHED = 1 << 14
_MAX_CACHED_BYTES = 4 * wire.MIB  # Of attributes as they are on the wire.
_PLAIN = frozenset({int, str, bytes, type(None), type(...), *map(type, encoding.DTYPES.values())})


class Call:
    """An op with its attributes. A worker is told of one once, and then knows it by a small number.

    A `wide` call has so many operands or such large attributes that it is made anew for each use, and never cached.
    `size` bounds the bytes that defining a call adds to a batch, with its one use if it is wide.
    """

    __slots__ = ("_elsewhere", "attrs", "definition", "nbytes", "op", "size", "updates", "wide")

    def __init__(
        self, op: Op, attrs: dict[str, Any], scalars: tuple[bool, ...], nbytes: int, quick: bool, width: int = 0
    ) -> None:
        self.op, self.attrs, self.nbytes = op, attrs, nbytes
        self.updates = op.updates
        self.definition = Define(0, op.name, encoding.pack(attrs), scalars, nbytes, quick, CPU)
        self.size = len(self.definition.attrs) + width
        self.wide = self.size > _WIDE_BYTES
        self._elsewhere: dict[str, Call] = {}

    def on(self, device: str) -> Call:
        """The same call for an accelerator."""
        if (call := self._elsewhere.get(device)) is None:
            call = copy.copy(self)
            call.definition, call._elsewhere = self.definition._replace(quick=False, device=device), {}
            self._elsewhere[device] = call
        return call


class Signature:
    __slots__ = ("call", "meta", "results", "single")

    def __init__(self, call: Call, results: list[tuple[Meta | None, DType | None]], single: bool) -> None:
        self.call, self.results, self.single = call, results, single
        self.meta = results[0][0] if single else None  # Set when there is one result, and its shape is known.


cached: dict[tuple[Any, ...], Signature] = {}
indexings: dict[tuple[Any, ...], Any] = {}  # What `indexing_of` has found. Each has an entry in `cached`.
_calls: dict[tuple[Any, ...], Call] = {}
_cached_bytes = 0


def forget() -> None:
    """Empties the caches, which hold the attributes of calls."""
    global _cached_bytes
    _cached_bytes = 0
    cached.clear()
    indexings.clear()
    _calls.clear()


def freeze(attrs: dict[str, Any]) -> tuple[Any, ...]:
    key: list[Any] = [*attrs]
    for value in attrs.values():
        kind = type(value)
        key.append(value if kind in _PLAIN else (bool, value) if kind is bool else _frozen(value))
    return tuple(key)


def _frozen(value: Any) -> Any:
    """A key that tells apart what equality does not, such as 1, 1.0 and True, or 0.0 and -0.0."""
    kind = type(value)
    if kind is tuple or kind is list:
        if _PLAIN.issuperset(map(type, value)):
            return tuple(value)
        return tuple([part if type(part) in _PLAIN else _frozen(part) for part in value])
    if kind is bool:
        return (bool, value)
    return (kind, encoding.pack(value))


def key_of(operand: Any) -> Any:
    if isinstance(operand, Value):
        return operand.meta
    if type(operand) is int:
        return operand.bit_length() if operand >= 0 else ~(~operand).bit_length()
    return type(operand)


def look_up(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> Signature:
    """Raises what NumPy would for these operands. If a shape is unknown, so is the result."""
    operands = [operand.example if type(operand) is Number else operand for operand in operands]
    head = (op, freeze(attrs)) if attrs else (op,)
    key = (*head, *map(key_of, operands))
    if (signature := cached.get(key)) is not None:
        return signature
    _check_count(op, len(operands))
    digits = _check_bytes(op, operands, attrs)
    results: list[tuple[Meta | None, DType | None]] = [(None, None)]
    single = True
    metas = [operand.meta for operand in operands if isinstance(operand, Value)]
    if None in metas:
        single = not op.updates
        results = [] if op.updates else [(metas[0], None)] if op.in_place else results
    elif op.infer is not None:
        given = [operand.meta if isinstance(operand, Value) else operand for operand in operands]
        inferred = op.infer(*given, **attrs)
        single = not isinstance(inferred, list)
        results = [_result(*result) for result in (inferred if isinstance(inferred, list) else [inferred])]
        if single and (known := results[0][0]) is not None:
            results = [(meta(known.shape, known.dtype, strides.of_result(op, given, attrs, known.shape)), known.dtype)]
    count = len(operands) + (0 if single else len(results))
    _check_count(op, count)
    scalars = tuple([not isinstance(operand, Value) for operand in operands])
    outputs = [known for known, _ in results]
    which = (head, scalars, *costs(op, outputs, outputs + metas))
    if (width := count * OPERAND_BYTES + digits) > _WIDE_BYTES:
        return Signature(Call(op, attrs, scalars, which[2], False, width), results, single)
    call = _calls.get(which) or Call(op, attrs, *which[1:])
    if call.wide:
        return Signature(Call(op, attrs, *which[1:], width), results, single)
    return _remember(key, which, Signature(call, results, single))


def costs(op: Op, results: list[Meta | None], involved: list[Meta | None]) -> tuple[int, bool]:
    """The bytes that a call allocates, if they are worth checking first, and whether it is sure to be quick."""
    nbytes = 0 if op.view or op.stateful else sum(known.nbytes for known in results if known is not None)
    quick = op.bounded and all(
        known is not None and max(known.nbytes, 4 * known.size) < wire.LARGE_BYTES for known in involved
    )
    return min(nbytes, 2**63) if nbytes >= wire.LARGE_BYTES else 0, quick


def _check_count(op: Op, count: int) -> None:
    if count > MAX_OPERANDS:
        raise ResourceExhaustedError(
            f"{op.name} has {count:,} operands and results, and the limit is {MAX_OPERANDS:,}. Do it in parts"
        )


def _check_bytes(op: Op, operands: Sequence[Any], attrs: dict[str, Any]) -> int:
    """Returns the bytes of the integers that have no fixed width."""
    digits = sum([n.bit_length() // 8 for n in operands if type(n) is int and n.bit_length() > 64])
    if (size := digits + (len(encoding.pack(attrs)) if attrs else 0)) > MAX_ATTRIBUTE_BYTES:
        raise ResourceExhaustedError(
            f"the arguments of {op.name} that are not arrays take {size:,} bytes, and the limit is "
            f"{MAX_ATTRIBUTE_BYTES:,}. Pass large data as an array"
        )
    return digits


def _result(shape: Sequence[int] | None, dtype: Any) -> tuple[Meta | None, DType]:
    known = encoding.supported(np.dtype(dtype))
    if shape is not None and len(shape) > wire.MAX_RANK:
        raise ValueError(f"the result would have {len(shape)} dimensions, and the limit is {wire.MAX_RANK}")
    return None if shape is None else meta(tuple(map(int, shape)), known), known


def _remember(key: tuple[Any, ...], which: tuple[Any, ...], signature: Signature) -> Signature:
    global _cached_bytes
    if len(cached) >= _MAX_CACHED or _cached_bytes > _MAX_CACHED_BYTES:
        forget()
    _cached_bytes += signature.call.size
    cached[key], _calls[which] = signature, signature.call
    return signature
