"""A list of a context's remote tensors, taken when somebody asks, so that ops keep no books for it.

The garbage collector finds the values. What only tasks know, they are asked beside their queues, and briefly.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import math
import operator
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import grpc
import numpy as np

from farhand.client.connection.session import Session
from farhand.client.connection.state import ContextState
from farhand.client.events import source_lines
from farhand.client.pool.place import PoolPlace
from farhand.client.pool.reads import placed
from farhand.client.values.place import Place
from farhand.client.values.value import Value
from farhand.cluster.specs.device import Device
from farhand.ops.base import REGISTRY, DType, Meta, Shape
from farhand.protos import wire
from farhand.protos.monitor_pb2 import Layout, LayoutList, LayoutRequest

_PATIENCE = 0.5  # For one answer.
_MAX_CUTS = 1 << 19  # In one answer.
Block = tuple[str, int, int]


@dataclass(frozen=True)
class TensorInfo:
    """One record of `Context.tensors`. What depends on the data is None until a task has computed it."""

    shape: Shape | None
    dtype: DType | None
    nbytes: int | None
    device: Device
    op: str
    line: str
    axis: int | None
    blocks: Sequence[Block] = field(hash=False)
    is_view: bool
    is_lost: bool


class _Found(NamedTuple):
    """A value's fields."""

    place: Place
    id: int
    meta: Meta | None
    dtype: DType | None
    op: str
    site: int
    axis: int | None
    is_code: bool


def tensors_of(context: ContextState) -> list[TensorInfo]:
    by_place: dict[Place, dict[int, _Found]] = defaultdict(dict)
    for found in _values():
        # An outline has no handle, and an alias has that of another value.
        if found.place.context is context and found.id and not found.is_code:
            by_place[found.place][found.id] = found
    answers: dict[Place, dict[int, Layout]] = {place: {} for place in by_place}
    askers = []
    for place, values in by_place.items():
        if unknown := [x.id for x in values.values() if x.meta is None or x.axis is not None]:
            work = place, unknown, answers[place]
            askers.append(threading.Thread(target=_ask, args=work, name="farhand-census", daemon=True))
            askers[-1].start()
    for asker in askers:
        asker.join()
    records = [x for place, values in by_place.items() for x in _records(place, values, answers[place])]
    return sorted(records, key=lambda x: (x.is_lost, x.is_view, -(x.nbytes or 0)))


def _values() -> Iterator[_Found]:
    """One call into C, so that no other thread runs meanwhile: one more reference to a value makes a write copy it."""
    referrers = itertools.chain.from_iterable(map(gc.get_referrers, [Value]))
    values, again = itertools.tee(filter(functools.partial(type.__instancecheck__, Value), referrers))
    finished = itertools.compress(values, map(hasattr, again, itertools.repeat("site")))  # That field is set last.
    rows = list(map(operator.attrgetter(*_Found._fields), finished))
    return map(_Found._make, rows)


def _team(place: Place) -> Sequence[Session]:
    """Those that hold its values just now."""
    if not isinstance(place, PoolPlace):
        return place.sessions if place.up else ()
    crew = place.driver.tasks.crew
    return crew.sessions if crew is not None and crew.is_up else ()


def _ask(place: Place, handles: Sequence[int], answers: dict[int, Layout]) -> None:
    """Any member of a pool knows all the cuts, so the second is asked only if the first is slow."""
    blocks = place.options.blocks if isinstance(place, PoolPlace) else 1
    step = min(wire.MAX_LAYOUTS, _MAX_CUTS // blocks)
    dialer, team = place.context.dialer, _team(place)
    for session in [*team[:1], *team[1:][-1:]]:
        with contextlib.suppress(grpc.RpcError), dialer.open(session.link.address) as channel:
            call = channel.unary_unary("/farhand.Monitor/Layouts")
            for start in range(0, len(handles), step):
                request = LayoutRequest(session=session.key, handles=handles[start : start + step])
                answer = call(request.SerializeToString(), timeout=_PATIENCE, metadata=dialer.access.metadata)
                for layout in LayoutList.FromString(answer).layouts:
                    answers.update(dict.fromkeys(layout.handles, layout))
            return


def _records(place: Place, values: dict[int, _Found], answers: dict[int, Layout]) -> Iterator[TensorInfo]:
    tasks, has_ended = [session.task for session in _team(place)], place.ended
    stale = place.driver.tasks.stale if isinstance(place, PoolPlace) else {}
    spreads: dict[int, list[Block]] = {}  # By the identity of a layout.
    for handle, found in sorted(values.items()):
        shape, dtype = (None, found.dtype) if found.meta is None else (found.meta.shape, found.meta.dtype)
        axis, blocks = found.axis, []
        if (layout := answers.get(handle)) is not None:
            shape, dtype, axis = tuple(layout.shape), np.dtype(layout.dtype), layout.axis if layout.cuts else None
            if layout.cuts and tasks:
                blocks = spreads.get(id(layout)) or spreads.setdefault(id(layout), placed(layout.cuts, tasks))
        nbytes = None if shape is None or dtype is None else math.prod(shape) * dtype.itemsize
        op = REGISTRY.get(found.op)
        label, is_view = (found.op, False) if op is None else (op.label, op.view)
        line, is_lost = source_lines.line(found.site), has_ended or handle in stale
        yield TensorInfo(shape, dtype, nbytes, place.device, label, line, axis, blocks, is_view, is_lost)
