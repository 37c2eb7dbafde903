"""Copies between a pool and another remote place, as ordinary copies between tasks.

Rows pass through the client only when they are `relayed`, after two tasks have failed to reach each other.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from farhand.client.connection.session import Session
from farhand.client.dispatch import reading
from farhand.client.pool.crew import Crew
from farhand.client.values import signatures
from farhand.client.values.client_place import CLIENT
from farhand.client.values.place import Place
from farhand.client.values.value import Value
from farhand.ops import indexing, layouts, manipulation
from farhand.ops.base import identity, meta
from farhand.ops.strides import packed
from farhand.protos.errors import TaskLostError


def shares(value: Value, crew: Crew, axis: int | None, site: int, relayed: bool) -> list[Value]:
    """Each member's rows of a value from elsewhere, at that member."""
    rows = [value] * len(crew.members)
    if axis is not None:
        spans = layouts.spans(layouts.default_cuts(reading.resolve(value).shape[axis], crew.options.blocks), len(rows))
        keys = [{"key": (*[(None, None, None)] * axis, (*span, None))} for span in spans]
        rows = [value.place.submit(signatures.look_up(indexing.index, [value], key), [value], site)[0] for key in keys]
    return [
        x if x.place.home is member.home else _moved(x, member, site, relayed)
        for x, member in zip(rows, crew.members, strict=True)
    ]


def collect(value: Value, exported: Sequence[Value], target: Place, site: int, relayed: bool) -> Value:
    """All of a pool's value on one task, from each member's rows."""
    if is_whole := value.axis is None:
        exported = [x for x in exported if x.place.home is target.home] or exported[:1]
    parts = [x if x.place is target else _moved(x, target, site, relayed) for x in exported]
    op, attrs = (identity, {}) if is_whole else (manipulation.concat, {"axis": value.axis})
    [copy] = target.submit(signatures.look_up(op, parts, attrs), parts, site)
    copy.op, copy.dtype = "to_device", value.dtype
    if (known := value.meta) is not None:
        copy.meta = packed(known) if is_whole or known.stored == known.nbytes else meta(known.shape, known.dtype)
    return copy


def _moved(value: Value, target: Place, site: int, relayed: bool) -> Value:
    if relayed:
        [value] = CLIENT.bring([value], site)
    return value.place.give([value], target, site)[0]


@contextlib.contextmanager
def attempt(sessions: Sequence[Session]) -> Iterator[None]:
    """A block that the loss of one of these ends quietly, and without leaving that task work that `sync` waits for."""
    idle = [session for session in sessions if not session.has_work]
    try:
        yield
    except TaskLostError:
        if all(session.up for session in sessions):
            raise
    finally:
        for session in idle:
            if not session.up:
                session.write_off()
