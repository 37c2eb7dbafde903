"""Where an op runs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from farhand.client.connection.state import ContextState
from farhand.client.connection.topology import ALONE
from farhand.client.dispatch import scope
from farhand.client.events import source_lines
from farhand.client.values.client_place import CLIENT
from farhand.client.values.place import Place, pools
from farhand.client.values.value import Role, Value
from farhand.cluster.specs.device import POOL, Device, matches
from farhand.ops.base import Op
from farhand.protos.errors import InvalidArgumentError

POLICIES = ("silent", "warn", "explicit")
_TWO_CONTEXTS = "the inputs belong to two contexts. Move one over through the client, with fh.asarray(x.numpy())"


def context_of(inputs: Sequence[Value]) -> ContextState | None:
    """The context of the remote inputs, each of which must be usable, or else the current one."""
    context = None
    for value in inputs:
        if (place := value.place).remote:
            place.check(value)
            if context not in (None, place.context):
                raise InvalidArgumentError(_TWO_CONTEXTS)
            context = place.context
    return context or scope.current()


def choose(inputs: Sequence[Value], device: Device | None, context: ContextState | None) -> Place:
    """The place for an op that is not tied to its first operand's."""
    mode = scope.mode.get()
    pattern = device or mode.device
    holders = [value for value in inputs if value.role is not Role.HOST]
    if len(holders) > 1:
        holders.sort(key=_rank)
    for value in holders:
        if pattern is None or matches(pattern, value.place.device):
            if device is None:
                mode.fits.add(value.place.name)
            return value.place
    wanted = pattern or (None if context is None else context.default_device)
    if wanted is None:
        return CLIENT if context is None else context.client
    place = named(wanted, context, mode.device)
    if place.remote and any(value.place.remote and value.place.context is not place.context for value in holders):
        raise InvalidArgumentError(_TWO_CONTEXTS)
    return place


def named(pattern: Device, context: ContextState | None, in_scope: Device | None = None) -> Place:
    """The best place that fits, which is ready for work."""
    if pattern.type == POOL:
        return _pool(pattern)
    if context is None:
        return ALONE.find(pattern)[0]
    context.check_open()
    place = _best(pattern, context, in_scope)
    if not place.up:
        place.revive()
        place = _best(pattern, context, in_scope)  # It may have come back as a new incarnation.
    return place


def _pool(name: Device) -> Place:
    if (pool := pools.get(name.index)) is None or name.job is not None or name.task is not None:
        raise InvalidArgumentError(f"unknown device {name}. Make a pool with the pool() of an open context")
    pool.check()
    return pool


def _rank(value: Value) -> tuple[bool, bool, int]:
    return not value.place.remote, value.role is Role.VARIABLE, -value.meta.nbytes if value.meta else 0


def _best(pattern: Device, context: ContextState, in_scope: Device | None) -> Place:
    places = context.topology.find(pattern)
    if len(places) > 1:
        for hint in (in_scope, context.default_device, context.client.device):
            places = [place for place in places if hint is not None and matches(hint, place.device)] or places
        places = [place for place in places if place.up] or places
    return places[0]


def enforce_policy(op: Op, operands: Sequence[Any], place: Place, policy: str) -> None:
    for index, value in enumerate(operands):
        if isinstance(value, Value) and value.role is not Role.HOST and value.place.home is not place.home:
            problem = f"{op.label} runs on {place.name}, but its input {index} is on {value.place.name}"
            if policy == "explicit":
                raise InvalidArgumentError(f'{problem}. With placement="explicit", copy it there with to_device')
            warnings.warn(f"{problem}, so it is copied", stacklevel=source_lines.levels_to_user())
