"""Turns the updates that the replicas asked for into ones that leave every copy the same."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._namespace.manipulation import broadcast_to
from farhand.client.arrays.apply import apply, apply_on
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tensor import Tensor, wrap
from farhand.client.dispatch import scope
from farhand.client.dispatch.transaction import Update
from farhand.client.events import source_lines
from farhand.client.values.value import Value
from farhand.cluster.specs.device import Device
from farhand.distribute._collectives import all_reduce, broadcast
from farhand.distribute._mirrored import Follower, MirroredVariable, Replica, follower_of
from farhand.ops import creation, dtypes, indexing
from farhand.ops.base import DType
from farhand.protos.errors import InvalidArgumentError
from farhand.worker.storage import variables

_BY_ROWS = (variables.scatter_add, variables.add_rows)


def averaged(replicas: Sequence[Replica]) -> list[Update]:
    """Each variable's first update on one replica is matched with its first on the others, and so on."""
    result = []
    for key, (variable, example) in {key: held for each in replicas for key, held in each.updates.items()}.items():
        lists = [replica.updates[key][1] if key in replica.updates else [] for replica in replicas]
        if len(set(counts := [len(updates) for updates in lists])) > 1:
            raise _unlike(example[0], f"they update it {counts} times")
        if (follower := follower_of(variable)) is not None and counts[0] > 1:
            raise InvalidArgumentError(
                f"a mirrored step applies an optimiser to a variable again at {source_lines.line(example[1].site)}, "
                "while its first update is still held back. Add up the gradients, and apply them once"
            )
        for updates in zip(*lists, strict=True):
            merged = _merged(updates, variable.dtype)
            result += merged if follower is None else _followed(follower, variable, merged)
    return result


def _followed(follower: Follower, variable: MirroredVariable, means: Sequence[Update]) -> list[Update]:
    devices, result = [_device(mean) for mean in means], []
    for device, mean in zip(devices, means, strict=True):
        replica = Replica(devices)
        with scope.overriding(device=device, holder=replica, replica=device):
            follower.step(variable, wrap(mean.operands[1]))
        result += [update for _, updates in replica.updates.values() for update in updates]
    return result


def _merged(updates: Sequence[Update], dtype: DType) -> list[Update]:
    if dtype.kind in "fc" and all(update.op in _BY_ROWS for update in updates):
        return _gathered_rows(updates, dtype)
    updates = [_dense(update, dtype) if update.op in _BY_ROWS else update for update in updates]
    if len({update.op for update in updates}) > 1:
        updates = [_as_addition(update, dtype) for update in updates]
    first = updates[0]
    if any((update.op, update.attrs) != (first.op, first.attrs) for update in updates):
        raise _unlike(first, "they differ in the kind of update or in its index")
    if len(first.operands) > 2:
        raise InvalidArgumentError(
            f"the write at {source_lines.line(first.site)} indexes a mirrored variable with an array, which may differ "
            "between replicas. Use scatter_add or slices, or write to it outside run"
        )
    means = _means(updates, dtype)
    return [update._replace(operands=[update.operands[0], x]) for update, x in zip(updates, means, strict=True)]


def _means(updates: Sequence[Update], dtype: DType) -> list[Any]:
    operands = [update.operands[1] for update in updates]
    if not any(isinstance(x, Value) for x in operands) and all(x == operands[0] for x in operands):
        return operands
    tensors = [_tensor(x, _device(update), dtype) for x, update in zip(operands, updates, strict=True)]
    shape = np.broadcast_shapes(*(x.shape for x in tensors))
    tensors = [x if x.shape == shape else broadcast_to(x, shape) for x in tensors]
    if dtype.kind in "fc":
        return [value_of(x) for x in all_reduce(tensors, "mean")]
    return [value_of(apply(dtypes.astype, x // len(tensors), dtype=dtype)) for x in all_reduce(tensors)]


def _gathered_rows(updates: Sequence[Update], dtype: DType) -> list[Update]:
    """Every copy adds every replica's rows, in the same order. Only those rows travel."""
    devices, result = [_device(update) for update in updates], []
    for update in updates:
        for rows, values in _row_parts(update, dtype):
            everywhere = zip(updates, broadcast(rows, devices), broadcast(values / len(updates), devices), strict=True)
            result += [
                Update(variables.scatter_add, [own.operands[0], value_of(r), value_of(v)], {}, update.site)
                for own, r, v in everywhere
            ]
    return result


def _row_parts(update: Update, dtype: DType) -> list[tuple[Tensor, Tensor]]:
    sign, *parts = update.operands[1:] if update.op is variables.add_rows else (1, *update.operands[1:])
    device = _device(update)
    pairs = [
        (_tensor(rows, device, np.dtype(int)), _tensor(values, device, dtype))
        for rows, values in zip(parts[::2], parts[1::2], strict=True)
    ]
    return pairs if sign > 0 else [(rows, -values) for rows, values in pairs]


def _dense(update: Update, dtype: DType) -> Update:
    handle = update.operands[0]
    shape = handle.meta.shape
    first, *rest = (
        apply(indexing.scatter, broadcast_to(values, rows.shape + shape[1:]), rows, key=(indexing.ARRAY,), shape=shape)
        for rows, values in _row_parts(update, dtype)
    )
    return Update(variables.assign_add, [handle, value_of(sum(rest, first))], {}, update.site)


def _as_addition(update: Update, dtype: DType) -> Update:
    if update.op is not variables.assign_sub:
        return update
    negated = -_tensor(update.operands[1], _device(update), dtype)
    return Update(variables.assign_add, [update.operands[0], value_of(negated)], {}, update.site)


def _tensor(operand: Any, device: Device, dtype: DType) -> Tensor:
    """`dtype` is for a scalar, which has none of its own."""
    if isinstance(operand, Value):
        return wrap(operand).to_device(device)
    return apply_on(device, creation.full, operand, shape=(), dtype=dtype)


def _device(update: Update) -> Device:
    handle: Value = update.operands[0]
    return handle.place.device


def _unlike(update: Update, how: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"the replicas do not agree on the mirrored variable that is updated at {source_lines.line(update.site)}: "
        f"{how}. Make the same updates on every replica, with zeros where one has nothing to add"
    )
