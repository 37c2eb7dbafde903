"""How one call goes to a pool's tasks. It is worked out once for each signature and set of split axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand.client.pool.recovery.log import Kind
from farhand.client.values.signatures import Signature
from farhand.client.values.value import Value
from farhand.ops import sharding
from farhand.ops.base import Meta, Op
from farhand.ops.layouts import Options
from farhand.protos import encoding, wire
from farhand.worker.storage import promises

# First guesses at an op's seconds. The pool scales them by what it measures.
_PER_OP, _PER_CALL = 30e-6, 0.02
PER_BYTE = 1 / 4e9
_PER_MULTIPLICATION = 1 / 20e9


class Routing(NamedTuple):
    results: tuple[int | None, ...]  # The split axes.
    gathered: tuple[int, ...]  # The operands that come to one place.
    call: bytes  # For `RunOnPool`.
    kind: Kind
    cost: float
    sizes: list[int]  # Of the results, in bytes. One that is not known is taken to be as large as an input.
    is_code: bool
    is_plain: bool  # Whether it only makes new values, from where its operands are.


def route(signature: Signature, operands: Sequence[Any], options: Options) -> Routing:
    op, attrs = signature.call.op, signature.call.attrs
    scalars = [type(x) is not Value for x in operands]
    metas = [x.meta if type(x) is Value else None for x in operands]
    axes = [x.axis if type(x) is Value else None for x in operands]
    given = [x.meta if type(x) is Value else x for x in operands]
    results = [known for known, _ in signature.results]
    plan = sharding.plan(sharding.Call(op, given, axes, attrs, results, options))
    gathered = [index for index, axis in enumerate(axes) if axis is not None]
    if plan.algorithm == "map":
        gathered = [index for index in gathered if index < len(operands) - attrs["count"]]
    elif plan.algorithm == "variable":
        gathered = gathered if axes[0] is None and op is not promises.commit else []
    elif not plan.gathers and plan.algorithm != "once":
        gathered = []
    described = [list(map(_described, metas)), axes, list(map(_described, results)), tuple(plan)]
    call = encoding.pack([op.name, signature.call.definition.attrs, scalars, *described])
    inputs = [known for known in metas if known is not None]
    guess = max([wire.MIB * (op.pattern == "once"), *(x.stored for x in inputs)])
    sizes = [guess if known is None else known.stored for known in results]
    is_code = op.plugin or op.pattern in ("once", "map")
    cost = _cost(op, inputs, results, sizes) + (_PER_CALL if op.pattern in ("once", "map") else 0)
    kind = _kind(op, attrs, inputs, plan, sizes)
    is_plain = not (gathered or is_code or op.stateful or op.in_place or kind is Kind.ONCE)
    return Routing(plan.results, tuple(gathered), call, kind, cost, sizes, is_code, is_plain)


def _described(known: Meta | None) -> tuple[Any, ...] | None:
    return None if known is None else (known.shape, known.dtype, known.strides)


def _kind(op: Op, attrs: dict[str, Any], inputs: Sequence[Meta], plan: sharding.Plan, sizes: Sequence[int]) -> Kind:
    if op.pattern == "load" and plan.results[0] is not None and sizes[0] > wire.INLINE_BYTES:
        return Kind.CHEAP  # It fails if the file has changed. A small array is not worth that risk.
    if op.pattern in ("once", "load", "save") or (op.pattern == "map" and not attrs["pure"]):
        return Kind.ONCE
    return Kind.CHEAP if op.view or (op.pattern in ("create", "random") and not inputs) else Kind.PLAIN


def _cost(op: Op, inputs: Sequence[Meta], results: Sequence[Meta | None], sizes: Sequence[int]) -> float:
    if op.view or op.pattern == "alone":
        return _PER_OP
    touched = [*inputs[1:]] * 3 if op.in_place or op.updates else inputs
    cost = _PER_OP + PER_BYTE * (sum(x.stored for x in touched) + (0 if op.in_place else sum(sizes)))
    if op.pattern == "product" and len(inputs) == 2 and results[0] is not None:
        cost += _PER_MULTIPLICATION * math.sqrt(inputs[0].size * inputs[1].size * results[0].size)
    return cost * (10 if op.pattern in ("sort", "unique", "factor", "fft", "random") else 1)
