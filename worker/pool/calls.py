"""Runs one `RunOnPool` on a member's values."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand.ops import sharding
from farhand.ops.base import REGISTRY, Meta, meta
from farhand.ops.layouts import Options
from farhand.protos import encoding, wire
from farhand.protos.instructions import RunOnPool
from farhand.worker.execution import user_code
from farhand.worker.execution.executor import settle
from farhand.worker.fusion.backlog import Demand
from farhand.worker.pool import algorithms, arithmetic, jobs, outside, state  # noqa: F401 - they register
from farhand.worker.pool.part import Part
from farhand.worker.pool.recovery.last_call import LastCall
from farhand.worker.pool.team import Team
from farhand.worker.storage.spare import SPARE

_WITHOUT_BLAS = frozenset({"elementwise", "view", "reshape", "write", "variable", "random", "create", "join"})
_FUSING = frozenset({"blockwise", "reduce", "product", "select", "view", "windows"})
_NOTHING = contextlib.nullcontext()
_CACHED_BYTES = 4 * wire.KIB  # Longer calls are decoded each time.


class Known(NamedTuple):
    """A call as the client has described it. `call` has None where an operand is a scalar or has no shape."""

    name: str
    scalars: Sequence[bool]
    call: sharding.Call | None  # None if this worker lacks the op.
    plan: sharding.Plan
    alone: bool
    nbytes: float = math.inf  # Of its largest operand or result, if all are known.
    may_fuse: bool = False


def decode(data: bytes, team: Team) -> Known:
    return (_decode_cached if len(data) < _CACHED_BYTES else _decode)(data, team.options, team.alike)


def _decode(data: bytes, options: Options, alike: bool) -> Known:
    name, attrs, scalars, operands, axes, results, fields = encoding.unpack(data)
    op, plan = REGISTRY.get(name), sharding.Plan(*fields)
    if op is None:
        return Known(name, scalars, None, plan, False)
    metas = list(map(_meta, operands))
    call = sharding.Call(op, metas, axes, encoding.unpack(attrs), list(map(_meta, results)), options)
    arrays = [x for x, scalar in zip(metas, scalars, strict=True) if not scalar] + list(call.results)
    nbytes = max([math.inf if x is None else x.nbytes for x in arrays], default=0)
    may_fuse = plan.algorithm in _FUSING and len(results) == 1 and nbytes < math.inf and not op.plugin
    return Known(op.label, scalars, call, plan, sharding.runs_alone(op, plan, alike), nbytes, may_fuse)


_decode_cached = functools.lru_cache(maxsize=1024)(_decode)


def _meta(described: Sequence[Any] | None) -> Meta | None:
    return None if described is None else meta(*described)


def may_wait(team: Team, known: Known, order: RunOnPool) -> bool:
    """Whether the op is worth putting off, and can be. The members need not agree."""
    if not known.may_fuse or known.call is None:
        return False
    backlog = team.backlog
    if follows_only(team, known):
        given = zip(known.scalars, order.operands, strict=True)
        if not any(not scalar and backlog.node_of(x) for scalar, x in given):
            return False
    return backlog.admits(0 if known.call.op.view else most_bytes(team, known))


def follows_only(team: Team, known: Known) -> bool:
    """Whether the op is put off only if an operand has been."""
    return known.plan.algorithm == "view" or known.nbytes < min(team.options.split_bytes, wire.MIB)


def most_bytes(team: Team, known: Known) -> int:
    """What a task may need for the op, if every operand has to be moved."""
    return int(known.nbytes) * (len(known.scalars) + 1) // team.size


def operands_of(team: Team, known: Known, order: RunOnPool, deferred: bool) -> list[Any]:
    """With `deferred`, those that have been put off stay so."""
    found: dict[int, Any] = {}
    for scalar, x in zip(known.scalars, order.operands, strict=True):
        if not scalar and x not in found:
            node = team.backlog.node_of(x) if deferred else None
            wrap: Any = node and node.wrap
            found[x] = team.store.get(x) if node is None else Part.deferred(Demand(team.backlog, node), wrap.cuts)
    return [x if scalar else found[x] for scalar, x in zip(known.scalars, order.operands, strict=True)]


def perform(
    team: Team,
    known: Known,
    call: sharding.Call,
    order: RunOnPool,
    operands: list[Any],
    may_wait: bool,
    last_call: LastCall | None,
) -> list[Any]:
    """The results or, for an update, a list of the changes that are left to make."""
    if known.alone:
        results = _alone(team, call, operands)
    else:
        if any(known.scalars):
            given = zip(known.scalars, order.operands, call.operands, strict=True)
            call = call._replace(operands=[x if scalar else described for scalar, x, described in given])
        takes = call.op.in_place and order.last_use & 1
        uses_blas = call.op.pattern not in _WITHOUT_BLAS or call.op.plugin or call.op.in_place
        with (
            team.store.taking(order.operands[0], operands, 0) if takes else _NOTHING,
            arithmetic.OneBlasThread() if uses_blas else _NOTHING,
        ):
            job = jobs.Job(team, call, known.plan, operands, may_wait)
            if last_call is not None and call.op is user_code.call:
                job = job._replace(once=functools.partial(last_call.outcome, order.outputs[0]))
            results = outside.AS_THEY_ARE.get(known.plan.algorithm, jobs.perform)(job)
    if SPARE.spent and not call.op.view and not (known.alone and call.op.stateful):
        shared_by = 1 if known.alone else team.size
        SPARE.admit(sum(x.nbytes for x in results if isinstance(x, np.ndarray | Part)) // shared_by)
    return results


def _alone(team: Team, call: sharding.Call, operands: list[Any]) -> list[Any]:
    op = call.op
    if not (op.view or op.stateful):
        team.store.reserve(sum([result.nbytes for result in call.results if result is not None]), at_once=True)
    found = op.compute(team.owner if op.stateful else np, *operands, **call.attrs)
    return [team.memory.track(settle(x)) for x in (found if isinstance(found, tuple | list) else [found])]
