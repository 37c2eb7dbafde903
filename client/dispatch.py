"""The one path of every op: check it, place it, bring its inputs there, and queue it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from sys import _getframe
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from farhand.client import copies, local, nesting, placement, reading, scope, signatures, sites
from farhand.client.array import Array
from farhand.client.autodiff.record import Node
from farhand.client.signatures import Signature, cached, freeze
from farhand.client.tensor import Tensor
from farhand.client.value import CLIENT, Number, Place, Role, Symbol, Traced, Value, next_id
from farhand.cluster import segments
from farhand.cluster.device import Device
from farhand.ops.base import Op, identity, meta
from farhand.protos import encoding

if TYPE_CHECKING:
    from farhand.client.membership import Membership

_SCALARS = frozenset({bool, int, float, complex, Number})
_mode, _DEFAULT, _here, _new = scope.mode.get, scope.DEFAULT, sites.here, object.__new__
_signature_of, _site_of = cached.get, sites.known.get


def apply(op: Op, /, *operands: Any, **attrs: Any) -> Tensor:
    """Issues an op that has one result."""
    # The hot path, written out: a call seen before, with one result, whose tensors are all on one worker that has room.
    # It does what `apply_on` would, which takes every other case.
    mode = _mode()
    if mode.watched:
        return apply_on(None, op, *operands, **attrs)
    key: list[Any] = [op, freeze(attrs)] if attrs else [op]
    item: list[Any] = [0, 0]
    inputs = []  # Kept until the op is queued, since another thread may repoint a tensor and so free its value.
    place = None
    for operand in operands:
        kind = type(operand)
        if kind is Tensor:
            value = operand._value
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
        if signature is not None and signature.meta is not None and place is not None:
            session = place.direct
            if (
                session is not None
                and session.queue.qsize() < session.room
                and (mode is _DEFAULT or place.name in mode.fits)
            ):
                item[0] = site = _here()
                value = _new(Value)
                value.place = place
                value.meta = signature.meta
                value.id = item[1] = number = next_id()
                value.op = op.name
                value.site = site
                value.__del__ = MethodType(session.put, number)
                session.put((signature.call, item))
                session.issued = number
                result = _new(Tensor)
                result._value = value
                if op.view:
                    result._become_view(operands[0], op, attrs, inputs[0])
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
    if type(x) is Tensor and (first := x._value) is not None:
        place, kind = first.place, type(y)
        if kind is Tensor and (second := y._value) is not None and second.place is place:
            signature, a, b = _signature_of((op, first.meta, second.meta)), first.id, second.id
        elif kind is float:
            signature, a, b = _signature_of((op, first.meta, float)), first.id, y
        elif kind is int and y >= 0:
            signature, a, b = _signature_of((op, first.meta, y.bit_length())), first.id, y
        else:
            return apply(op, x, y)
    elif type(x) is float and type(y) is Tensor and (second := y._value) is not None:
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
        return apply_on(None, op, x, y)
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
    put = session.put
    value.__del__ = MethodType(put, number)
    put((signature.call, (site, number, a, b)))
    session.issued = number
    result = _new(Tensor)
    result._value = value
    return result


def apply_on(device: str | Device | None, op: Op, /, *operands: Any, like: Array | None = None, **attrs: Any) -> Tensor:
    """`apply` with a `device=` argument. `like` counts in placement without being an operand."""
    site = _here()
    arguments = [as_operand(operand) for operand in operands]
    [value] = run(op, arguments, attrs, site, None if device is None else Device(device), like=like)
    result = Tensor._of(value)
    if op.view and isinstance(operands[0], Array):
        result._become_view(operands[0], op, attrs, arguments[0])
    return result


def apply_many(op: Op, /, *operands: Any, **attrs: Any) -> tuple[Tensor, ...]:
    """Issues an op that has any number of results."""
    arguments = [as_operand(operand) for operand in operands]
    for argument in arguments if op.infer is not None else ():
        if isinstance(argument, Value):
            reading.resolve(argument)  # Only the result rule knows how many results there are.
    return tuple(map(Tensor._of, run(op, arguments, attrs, _here())))


def adopt(data: Any, *, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor with a copy of host data."""
    if nesting.holds_tensors(data):
        return nesting.stacked(data, dtype, device)
    where = None if device is None else Device(device)
    shared = False
    if type(data) is np.ndarray and data.nbytes >= segments.MIN_BYTES and _mode().trace is None:
        session = placement.choose([], where, scope.current()).session
        shared = session is not None and session.door.near
    return Tensor._of(run(identity, [host_value(data, dtype, shared=shared)], {}, _here(), where)[0])


def per_call(give: Callable[[], Any], example: Any, *, made_in: object = None) -> Any:
    """The scalar operand `give()`. In a traced function it is asked for at each call, and `example` has its type.

    What was `made_in` the trace itself starts afresh at each call, and so gives a constant.
    """
    trace = _mode().trace
    return give() if trace is None or trace is made_in else trace.derive(give, (), example)


def as_operand(operand: Any) -> Any:
    """A Value, or a scalar that travels with the call."""
    if isinstance(operand, Array):
        return operand._as_operand()
    if type(operand) in _SCALARS:
        return operand
    if isinstance(operand, np.generic):
        return encoding.supported(operand.dtype).type(operand)
    if isinstance(operand, int | float | complex):
        plain: Any = next(kind for kind in (int, float, complex) if isinstance(operand, kind))
        return plain(operand)
    return nesting.stacked(operand)._operand() if nesting.holds_tensors(operand) else host_value(operand)


def host_value(data: Any, dtype: Any = None, *, shared: bool = False) -> Value:
    array = local.snapshot(data, dtype, shared=shared)
    value = Value(CLIENT, meta(array.shape, array.dtype))
    value.data, value.role = array, Role.HOST
    return value


def run(
    op: Op,
    operands: Sequence[Any],
    attrs: dict[str, Any],
    site: int,
    where: Device | Place | None = None,
    *,
    like: Array | None = None,
    donated: bool = False,
) -> list[Value]:
    """Issues an op on values and scalars."""
    mode, anchors = _mode(), [] if like is None else [like._anchor()]
    if mode.bindings is not None:
        operands, anchors = _bound(operands, mode.bindings), _bound(anchors, mode.bindings)
    inputs = [operand for operand in operands if isinstance(operand, Value)]
    context = placement.context_of(anchors + inputs)
    for value in inputs:
        # With not even a dtype known, or in a trace, the op goes ahead unchecked and its result is unknown too.
        if value.meta is None and value.dtype is not None and type(value) is not Symbol:
            reading.resolve(value)
    signature = signatures.look_up(op, operands, attrs)
    if isinstance(where, Place):
        place = where
    elif op.at_home and inputs and inputs[0].role is not Role.HOST:
        place = inputs[0].place
    else:
        place = placement.choose(anchors + inputs, where, context)
    explicit = isinstance(where, Device) or (op is identity and where is not None)
    if context is not None and context.policy != "silent" and not explicit:
        placement.enforce_policy(op, operands, place, context.policy)
    trace = mode.trace
    if trace is None and op.updates and mode.holder is not None and mode.holder(op, operands, attrs, site):
        return []
    if trace is None and place.session is not None:
        place.session.wait_for_room()
    bring = copies.on if trace is None else trace.on
    moved = [bring(operand, place, site) if isinstance(operand, Value) else operand for operand in operands]
    if mode.records and trace is None:
        # Aliases share their remembered copies, and to a tape each must have its own.
        moved = [copy if copy is operand else copy.alias() for operand, copy in zip(operands, moved, strict=True)]
    if trace is not None:
        results = trace.add(signature, moved, place, site)
    elif op.kernel is identity.kernel and inputs and moved[0].role is not Role.HOST and moved[0].place is place:
        results = [moved[0].alias()]  # Values never change, so two tensors can share one.
    else:
        results = issue(signature, moved, place, context, site, donated)
    for record in mode.records:
        for operand, copy in zip(operands, moved, strict=True):
            if copy is not operand:
                record.add_copy(operand, copy, site)
        record.add(Node(op, moved, attrs, results, place, site))
    return results


def _bound(operands: Sequence[Any], bindings: dict[Any, Any]) -> list[Any]:
    return [bindings.get(operand, operand) if isinstance(operand, Traced) else operand for operand in operands]


def issue(
    signature: Signature,
    operands: Sequence[Any],
    place: Place,
    context: Membership | None,
    site: int,
    donated: bool = False,
) -> list[Value]:
    """Queues an op whose inputs are all at `place`, or runs it if that is the client."""
    session, op = place.session, signature.call.op
    for operand in operands:
        if isinstance(operand, Traced):
            raise operand.escaped()
    if session is None:
        return local.run(
            signature, operands, place, local.NO_CONTEXT if context is None else context.owner, site, donated
        )
    values = []
    for known, dtype in signature.results:
        values.append(session.new_value(place, known, op.name, site))
        if known is None:
            values[-1].dtype = dtype
    item = [site, values[0].id if signature.single else [value.id for value in values]]
    for operand in operands:
        kind = type(operand)
        item.append(operand.id if kind is Value else encoding.sealed(operand) if kind is np.float64 else operand)
    session.put((signature.call if place.direct else signature.call.on(place.kind), item))
    session.issued = stamp = next_id()
    if op.updates:
        session.updated = stamp
    return values
