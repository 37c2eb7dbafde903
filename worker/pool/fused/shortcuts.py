"""What a member remembers of a call, so that in a loop it skips the planning, which takes longer than a small op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand.ops import windows
from farhand.ops.layouts import Cuts
from farhand.protos import wire
from farhand.worker.fusion.backlog import Demand
from farhand.worker.fusion.node import Kind, Node, Source
from farhand.worker.pool import shapes
from farhand.worker.pool.calls import Known
from farhand.worker.pool.jobs import Owed
from farhand.worker.pool.part import Part, cut
from farhand.worker.storage.store import Store

_TRANSPOSES = ("permute_dims", "matrix_transpose", "moveaxis")
_CUT_IN_STEP = ("blockwise", "product")
_SCALAR, _WHOLE = -1, -2  # In place of an operand's bytes for each row.


class _InStep(NamedTuple):
    """Likewise, for a whole operand of which a task reads its own rows."""

    axis: int
    row_bytes: int


class Stage(NamedTuple):
    """Makes a node or an `Owed` like an earlier one, from operands that are cut as that one's were."""

    cuts: Cuts
    forms: list[Any]
    make: Callable[[list[Any]], Node | Owed]
    follows_only: bool  # Whether it is too small to wait, unless an operand does.
    nbytes: int

    def repeat(self, store: Store, operands: Sequence[Any]) -> Node | Owed | None:
        # Plain, since it runs for every op of a chain.
        inputs, follows = [], False
        for form, x in zip(self.forms, operands, strict=True):
            if form != _SCALAR:
                found: Any = store.resident.get(x) if x in store.resident else store.absent.get(x)
                if type(form) is _InStep:
                    if type(found) is not np.ndarray:
                        return None
                    x = Source(functools.partial(cut, found, form.axis), form.row_bytes)
                elif type(found) is Demand and found.node.wrap.cuts == self.cuts:  # type: ignore[union-attr]
                    x, follows = found.node, True
                elif type(found) is Part and found.cuts == self.cuts:
                    x = Source(found.rows, form)
                elif type(found) is np.ndarray and form == _WHOLE:
                    x = found
                else:
                    return None
            inputs.append(x)
        return self.make(inputs) if follows or not self.follows_only else None


def stage_of(
    known: Known, operands: Sequence[Any], result: Part | Owed, follows_only: bool, nbytes: int
) -> Stage | None:
    """For a result that has been put off. None unless its node takes the operands just as they are."""
    make: Any
    if isinstance(result, Owed):
        node, make = result.sink, result.again
    else:
        assert result.demand is not None
        node = result.demand.node
        make = functools.partial(_node, node.kind, node.kernel, node.traits)
    if make is None or node.kind is Kind.VIEW or len(node.inputs) != len(operands):
        return None
    forms: list[Any] = []
    for at, (scalar, x, taken) in enumerate(zip(known.scalars, operands, node.inputs, strict=True)):
        if type(x) is Part and type(taken) in (Node, Source) and x.cuts == result.cuts and x.operand == taken:
            forms.append(x.nbytes // max(x.shape[x.axis], 1))
        elif x is taken:
            forms.append(_SCALAR if scalar else _WHOLE)
        elif type(x) is np.ndarray and type(taken) is Source and known.plan.algorithm in _CUT_IN_STEP:
            forms.append(_InStep(known.plan.along[at] or 0, taken.row_bytes))
        else:
            return None
    return Stage(result.cuts, forms, make, follows_only, nbytes)


def _node(kind: Kind, kernel: Callable[..., Any], traits: tuple[Any, ...], inputs: list[Any]) -> Node:
    return Node(kind, kernel, inputs, *traits)


def kernel_of(known: Known) -> Callable[..., Any] | None:
    """For a small op on whole arrays that has no effect but its one result, or for a transpose."""
    if known.call is not None and known.plan.algorithm == "view" and known.call.op.name in _TRANSPOSES:
        step, [axis] = windows.Step(known.call.op.name, known.call.attrs), known.call.axes
        if axis is not None and known.call.operands[0].size:  # An empty result is laid out anew.
            return functools.partial(shapes.transposed, order=windows.permutation(step, known.call.operands[0].ndim))
    if known.call is None or not known.alone or known.nbytes >= wire.LARGE_BYTES or len(known.call.results) != 1:
        return None
    op = known.call.op
    return None if op.stateful or op.in_place else op.bind(np, known.call.attrs)
