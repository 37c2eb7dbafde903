"""Ops on tensors: turns what the user passed into operands, and the results into tensors."""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from types import MethodType
from typing import Any

import numpy as np

from farhand.client.arrays import nesting, windowed
from farhand.client.arrays.indexing import indexing_of
from farhand.client.arrays.pointer import Pointer, anchor_of, operand_of
from farhand.client.arrays.tensor import Tensor, as_scalar, covered_root, is_scalar, make_view, wrap
from farhand.client.dispatch import placement, reading, scope
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.values.client_place import host_value
from farhand.client.values.place import Place
from farhand.client.values.signatures import Signature, cached, freeze
from farhand.client.values.value import Number, Value, next_id
from farhand.cluster.specs.device import Device
from farhand.ops import dtypes, indexing
from farhand.ops.base import REGISTRY, Op, identity
from farhand.ops.devices import CPU
from farhand.ops.indexing import ARRAY, Key
from farhand.protos import encoding, wire

_SCALARS = frozenset({bool, int, float, complex, Number})
_INTEGERS = frozenset({int})
_ONE_INTEGER = (ARRAY,)
_PARTS = frozenset({"real", "imag", "linalg.diagonal"})  # Their results look into their operands, as views do.
_mode, _DEFAULT, _here, _new = scope.mode.get, scope.DEFAULT, source_lines.here, object.__new__
_signature_of, _site_of = cached.get, source_lines.known.get


def apply(op: Op, /, *operands: Any, **attrs: Any) -> Tensor:
    """Issues an op that has one result."""
    # The hot path, written out: a call seen before, with one result, whose tensors are all at one place that has room.
    # It submits what `apply_on` would, which takes every other case.
    mode = _mode()
    if mode.watched:
        return apply_on(None, op, *operands, **attrs)
    key: list[Any] = [op, freeze(attrs)] if attrs else [op]
    item: list[Any] = [0, 0, 0]  # `RunOp.flat`
    inputs = []  # Kept until the op is queued, since another thread may repoint a tensor and so free its value.
    place = None
    for operand in operands:
        kind = type(operand)
        if kind is Tensor:
            value = operand.__value__
            if value is None or (place is not None and value.place is not place):
                break
            place = value.place
            inputs.append(value)
            key.append(value.meta)
            item.append(value.id)
        elif kind is float:
            key.append(float)
            item.append(operand)
        elif kind is int:
            key.append(operand.bit_length() if operand >= 0 else ~(~operand).bit_length())
            item.append(operand)
        else:
            break
    else:
        signature = _signature_of(tuple(key))
        if (
            signature is not None
            and signature.meta is not None
            and place is not None
            and (mode is _DEFAULT or place.name in mode.fits)
        ):
            session = place.direct
            if session is not None and session.queue.qsize() < session.room:
                item[0] = site = _here()
                value = _new(Value)
                value.place = place
                value.meta = signature.meta
                value.id = item[1] = number = next_id()
                value.op = op.name
                value.site = site
                value.__del__ = MethodType(session.free, number)
                session.submit_op(signature.call, item)
            else:
                value = place.repeat(signature, inputs, item[3:], _here()) if place.repeats else None
            if value is not None:
                result = _new(Tensor)
                result.__value__ = value
                if op.view:
                    make_view(result, operands[0], op, attrs, inputs)
                return result
    return apply_on(None, op, *operands, **attrs)


def apply_pair(op: Op, x: Any, y: Any) -> Tensor:
    """`apply` for two operands, no attributes and no view. Only farhand's own functions may call it."""
    # Operators are most of what programs do, and without a loop or lists they cost half as much.
    a: float  # A handle or a scalar, as is `b`.
    b: float
    mode = _mode()
    if mode.watched:
        return apply_on(None, op, x, y)
    if type(x) is Tensor and (first := x.__value__) is not None:
        place, kind = first.place, type(y)
        if kind is Tensor and (second := y.__value__) is not None and second.place is place:
            signature, a, b = _signature_of((op, first.meta, second.meta)), first.id, second.id
        elif kind is float:
            signature, a, b = _signature_of((op, first.meta, float)), first.id, y
        elif kind is int and y >= 0:
            signature, a, b = _signature_of((op, first.meta, y.bit_length())), first.id, y
        elif kind is Tensor:
            return apply_on(None, op, x, y)
        else:
            return apply(op, x, y)
    elif type(x) is float and type(y) is Tensor and (second := y.__value__) is not None:
        place, signature, a, b = second.place, _signature_of((op, float, second.meta)), x, second.id
    else:
        return apply(op, x, y)
    session = place.direct
    if (
        signature is None
        or signature.meta is None
        or session is None
        or session.queue.qsize() >= session.room
        or not (mode is _DEFAULT or place.name in mode.fits)
    ):
        return apply(op, x, y) if place.repeats else apply_on(None, op, x, y)
    try:
        frame = _getframe(2)
        if (site := _site_of(id(frame.f_code) + frame.f_lasti, 0)) <= 0:
            site = _here()
    except ValueError:  # An operator was itself a thread's first frame.
        site = 0
    value = _new(Value)
    value.place = place
    value.meta = signature.meta
    value.id = number = next_id()
    value.op = op.name
    value.site = site
    value.__del__ = MethodType(session.free, number)
    session.submit_op(signature.call, (site, number, 0, a, b))
    result = _new(Tensor)
    result.__value__ = value
    return result


def apply_index(x: Any, key: Key) -> Tensor:
    """`x[key]` for a basic key. Its integers travel as operands, so that a new index is not a new call."""
    value = x.__value__ if type(x) is Tensor else None
    if value is None or value.meta is None or value.place.kind != CPU or _mode().watched:
        return _index_literally(x, key)
    form, integers = (_ONE_INTEGER, key) if len(key) == 1 and type(key[0]) is int else indexing.lifted(key)
    if (found := indexing_of(value.meta, form)) is None:
        return _index_literally(x, key)
    op, lengths, signature = found
    for at, length in enumerate(lengths):
        if not -length <= integers[at] < length:  # type: ignore[operator]
            return _index_literally(x, key)
    place, result = value.place, _new(Tensor)
    if (session := place.direct) is not None and session.queue.qsize() < session.room:
        result.__value__ = queue_directly(place, session, signature, _here(), 0, value.id, *integers)
    else:
        [result.__value__] = run_op(op, [value, *integers], {"key": form}, _here())
    if op.view:
        make_view(result, x, op, {"key": key}, (value,))
    return result


def _index_literally(x: Any, key: Key) -> Tensor:
    """Tapes, traces and accelerators get the key as it is, and so does the rule that says what is wrong with one."""
    # Only an all-integer key needs the shape, which may mean a wait.
    single = _INTEGERS.issuperset(map(type, key)) and len(key) == len(x.shape)
    return apply(indexing.element if single else indexing.index, x, key=key)


def queue_directly(place: Place, session: Any, signature: Signature, site: int, last_use: int, *given: Any) -> Value:
    """The end of the hot path, for a call with one result. `given` are handles and scalars."""
    value = _new(Value)
    value.place = place
    value.meta = signature.meta
    value.id = number = next_id()
    value.op = signature.call.op.name
    value.site = site
    value.__del__ = MethodType(session.free, number)
    session.submit_op(signature.call, (site, number, last_use, *given))
    return value


def apply_on(
    device: str | Device | None, op: Op, /, *operands: Any, like: Pointer | None = None, **attrs: Any
) -> Tensor:
    """`apply` with a `device=` argument. `like` counts in placement without being an operand."""
    site = _here()
    arguments = [as_operand(operand) for operand in operands]
    has_windows = device is None and like is None and any(type(x) is Value and x.windows for x in arguments)
    if has_windows and (found := windowed.underneath(op, arguments, attrs, site)) is not None:
        return wrap(found)
    [value] = run_op(
        op,
        arguments,
        attrs,
        site,
        None if device is None else Device(device),
        like=None if like is None else anchor_of(like),
    )
    result = wrap(value)
    if op.view and isinstance(operands[0], Pointer):
        make_view(result, operands[0], op, attrs, arguments)
    return result


def copy_of(x: Any, device: str | Device | None = None, *, order: str = "K") -> Tensor:
    """A tensor that can be written to independently, and that keeps no larger array alive. A scalar stays one."""
    result = apply_on(device, identity, x)
    value, original = anchor_of(result), anchor_of(x) if isinstance(x, Pointer) else None
    if original is not None and (known := value.meta) is not None and known.stored == known.nbytes:
        maker = REGISTRY.get((covered_root(x) or original).op)
        is_part = value.place is original.place and maker is not None and (maker.view or maker.name in _PARTS)
        if is_part or (order == "C" and known.strides is not None):
            result = wrap(run_op(dtypes.copy, [value], {"order": order}, _here(), value.place)[0])
    return as_scalar(result, known is not None and is_scalar(x)) if original is not None else result


def apply_many(op: Op, /, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
    """Issues an op that has any number of results."""
    arguments = [as_operand(operand) for operand in operands]
    for argument in arguments if op.infer is not None else ():
        if isinstance(argument, Value):
            reading.resolve(argument)  # Only the result rule knows how many results there are.
    return tuple(map(wrap, run_op(op, arguments, attrs, _here())))


def adopt(data: Any, *, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor with a copy of host data."""
    if nesting.holds_tensors(data):
        return wrap(nesting.stacked(data, dtype, device))
    where, bound_for = None if device is None else Device(device), None
    if type(data) is np.ndarray and data.nbytes > wire.INLINE_BYTES and _mode().trace is None:
        bound_for = placement.choose([], where, scope.current())
    return wrap(run_op(identity, [host_value(data, dtype, bound_for)], {}, _here(), where)[0])


def per_call(give: Callable[[], Any], example: Any, *, made_in: object = None) -> Any:
    """The scalar operand `give()`. In a traced function it is asked for at each call, and `example` has its type.

    What was `made_in` the trace itself starts afresh at each call, and so gives a constant.
    """
    trace = _mode().trace
    return give() if trace is None or trace is made_in else trace.derive(give, (), example)


def as_operand(operand: Any) -> Any:
    """A Value, or a scalar that travels with the call."""
    if type(operand) is Tensor and (value := operand.__value__) is not None and _mode().trace is None:
        return value
    if isinstance(operand, Pointer):
        return operand_of(operand)
    if type(operand) in _SCALARS or isinstance(operand, Value):
        return operand
    if isinstance(operand, np.generic):
        return encoding.supported(operand.dtype).type(operand)
    if isinstance(operand, int | float | complex):
        plain: Any = next(kind for kind in (int, float, complex) if isinstance(operand, kind))
        return plain(operand)
    return nesting.stacked(operand) if nesting.holds_tensors(operand) else host_value(operand)
