"""Ops that put only some elements of each line in their sorted places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops import sharding
from farhand.ops.base import NOT_DIFFERENTIABLE, Op
from farhand.ops.elementwise import BEYOND_THE_STANDARD
from farhand.ops.extended.statistics_quantiles import by_lines
from farhand.ops.rules import on_arrays
from farhand.ops.searching import INDEX
from farhand.ops.sharding import Call, Plan


def check_ranks(kth: Any, length: int) -> None:
    if len(wrong := np.ravel(kth)[np.ravel((kth < -length) | (kth >= length))]):
        raise ValueError(f"kth is {wrong[0]}, which is out of bounds for {length} elements")


def _gradient(xp: Any, g: Any, y: Any, x: Any, kth: Any, *, axis: int) -> tuple[Any, None]:
    """The result has the elements of `x`, so sorting both shows where each went."""
    by_rank = xp.take_along_axis(g, xp.argsort(y, axis=axis), axis=axis)
    return xp.take_along_axis(by_rank, xp.argsort(xp.argsort(x, axis=axis), axis=axis), axis=axis), None


def _plan(call: Call) -> Plan:
    labels = list(range(call.operands[0].ndim))
    found = by_lines(call, (call.attrs["axis"],), [labels, ["kth"]], labels)
    return found or Plan("partition", call.fresh() if call.axes[0] is None else (call.axes[0],))


def _partition(function: Callable[..., Any], **traits: Any) -> Op:
    """The op takes `x` and a vector of ranks. Its axis is counted from the front."""

    def kernel(xp: Any, x: Any, kth: Any, *, axis: int) -> Any:
        if x.size:
            check_ranks(kth, x.shape[axis])
        return function(x, kth, axis)

    def rule(x: Any, kth: Any, *, axis: int) -> Any:
        return x.shape, x.dtype if function is np.partition else INDEX

    return on_arrays(function.__name__, kernel, rule, pattern="partition", **traits)


sharding.PATTERNS["partition"] = sharding.Pattern(
    _plan, "Per line, after an all-to-all if the lines are cut. A few long lines are sorted"
)
partition = _partition(np.partition, gradient=_gradient)
argpartition = _partition(np.argpartition, gradient=NOT_DIFFERENTIABLE)
BEYOND_THE_STANDARD.update({partition, argpartition})
