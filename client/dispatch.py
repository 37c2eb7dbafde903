"""The one path of every op: check it, place it, bring its inputs there, and queue it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import ref

import numpy as np

from farhand.client import copies, local, nesting, placement, reading, scope, signatures, sites
from farhand.client.array import Array
from farhand.client.signatures import Signature, cached, freeze
from farhand.client.tensor import Tensor
from farhand.client.value import CLIENT, Place, Role, Value, next_id
from farhand.cluster.device import Device
from farhand.ops.base import Op, identity, meta
from farhand.protos import encoding

if TYPE_CHECKING:
    from farhand.client.membership import Membership

_SCALARS = frozenset({bool, int, float, complex})
_mode, _DEFAULT, _here, _new = scope.mode.get, scope.DEFAULT, sites.here, object.__new__


def apply(op: Op, /, *operands: Any, **attrs: Any) -> Tensor:
    """Issues an op that has one result."""
    # The hot path, written out: a call seen before, with one result, whose tensors are all on one worker that has room.
    # It does what `apply_on` would, which takes every other case.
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
        signature = cached.get(tuple(key))
        if signature is not None and signature.meta is not None and place is not None:
            session, mode = place.session, _mode()
            if (
                session is not None
                and session.queue.qsize() < session.room
                and (mode is _DEFAULT or place.name in mode.fits)
            ):
                item[0] = site = _here()
                item[1] = number = next_id()
                value = Value(place, signature.meta, number, op.name, site)
                session.live[ref(value, session.put)] = number
                session.put((signature.call, item))
                session.issued = number
                result = _new(Tensor)
                result._value = value
                if op.view:
                    result._become_view(operands[0], op, attrs, inputs[0])
                return result
    return apply_on(None, op, *operands, **attrs)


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
    return tuple(map(Tensor._of, run(op, [as_operand(operand) for operand in operands], attrs, _here())))


def adopt(data: Any, *, dtype: Any = None, device: str | Device | None = None) -> Tensor:
    """A tensor with a copy of host data."""
    if nesting.holds_tensors(data):
        return nesting.stacked(data, dtype, device)
    where = None if device is None else Device(device)
    return Tensor._of(run(identity, [host_value(data, dtype)], {}, _here(), where)[0])


def as_operand(operand: Any) -> Any:
    """A Value, or a scalar that travels with the call."""
    if isinstance(operand, Array):
        return operand._operand()
    if type(operand) in _SCALARS:
        return operand
    if isinstance(operand, np.generic):
        return encoding.supported(operand.dtype).type(operand)
    if isinstance(operand, int | float | complex):
        plain: Any = next(kind for kind in (int, float, complex) if isinstance(operand, kind))
        return plain(operand)
    return nesting.stacked(operand)._operand() if nesting.holds_tensors(operand) else host_value(operand)


def host_value(data: Any, dtype: Any = None) -> Value:
    array = local.snapshot(data, dtype)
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
    inputs = [operand for operand in operands if type(operand) is Value]
    holders = inputs if like is None else [like._anchor(), *inputs]
    context = placement.context_of(holders)
    for value in inputs:
        if value.meta is None:
            reading.resolve(value)
    signature = signatures.look_up(op, operands, attrs)
    if isinstance(where, Place):
        place = where
    elif op.at_home and inputs and inputs[0].role is not Role.HOST:
        place = inputs[0].place
    else:
        place = placement.choose(holders, where, context)
    if context is not None and context.policy != "silent" and not isinstance(where, Device):
        placement.enforce_policy(op, operands, place, context.policy)
    if place.session is not None:
        place.session.wait_for_room()
    moved = [copies.on(operand, place, site) if type(operand) is Value else operand for operand in operands]
    if op is identity and inputs and moved[0].role is Role.TENSOR and moved[0].place is place:
        return moved  # Values never change, so two tensors can share one.
    return issue(signature, moved, place, context, site, donated)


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
    session.put((signature.call, item))
    session.issued = stamp = next_id()
    if op.updates:
        session.updated = stamp
    return values
