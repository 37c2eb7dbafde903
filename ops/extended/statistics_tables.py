"""Ops that look each element of their first operand up in a table: ascending vectors of one length."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import indexing, sharding
from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Result
from farhand.ops.elementwise import BEYOND_THE_STANDARD
from farhand.ops.rules import on_arrays
from farhand.ops.searching import INDEX
from farhand.ops.sharding import Call, Plan

TILE = 1 << 15  # Elements, which with their temporaries fit the cache.
SHORT_TABLE = 1 << 17  # So many rows may come to every task.


def _plan(call: Call) -> Plan:
    axis = call.fresh()[0] if call.axes[0] is None else call.axes[0]
    if call.is_whole and axis is None:
        return Plan("whole", (None,))
    if axis is None or (call.operands[1].size > SHORT_TABLE and any(each is not None for each in call.axes[1:])):
        return Plan("table", (axis,))
    return Plan("blockwise", (axis,), (axis, *[None] * (len(call.axes) - 1)), (axis,))


sharding.PATTERNS["table"] = sharding.Pattern(
    _plan, "Per block. If the table is long and split, each element goes to the task that holds its part of it"
)


def bin_dtype(edges: int) -> DType:
    return np.min_scalar_type(edges) if edges < 1 << 32 else INDEX


def _searched(x: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    places = np.searchsorted(edges, x, "right") - 1
    places[x == edges[-1]] = len(edges) - 2
    places[places < 0] = len(edges) - 1
    return places


def _guessed(x: NDArray[Any], edges: NDArray[Any]) -> NDArray[Any]:
    """The bins if they were equally wide."""
    count, first = len(edges) - 1, np.float64(edges[0])
    scaled = (x - first) * (count / (edges[-1] - first))
    guesses: NDArray[Any] = np.fmin(np.fmax(scaled, 0, out=scaled), count - 1, out=scaled).astype(INDEX)
    return guesses


def _bin_index(xp: Any, x: Any, edges: NDArray[Any]) -> NDArray[Any]:
    flat, result = np.ravel(x), np.zeros(np.size(x), bin_dtype(len(edges)))
    is_worth_guessing = True
    for start in range(0, len(flat) if len(edges) > 1 else 0, TILE):
        tile, target = flat[start : start + TILE], result[start : start + TILE]
        if not is_worth_guessing:
            target[...] = _searched(tile, edges)
            continue
        target[...] = guesses = _guessed(tile, edges)
        wrong = np.flatnonzero(~((tile >= edges.take(guesses)) & (tile < edges[1:].take(guesses))))
        target[wrong] = _searched(tile[wrong], edges)
        is_worth_guessing = 2 * len(wrong) < len(tile)
    return result.reshape(np.shape(x))


def _interp(xp: Any, x: Any, points: Any, values: Any) -> Any:
    return np.interp(x, points, values)


def _interp_rule(x: Meta, points: Meta, values: Meta) -> Result:
    return x.shape, values.dtype


def _interp_gradient(xp: Any, g: Any, y: Any, x: Any, points: Any, values: Any) -> Any:
    """At a point of the table, the slope is that to its right. Outside the table it is zero."""
    after = xp.searchsorted(points, x, side="right")
    ends = xp.clip(xp.stack([after - 1, after]), 0, len(points) - 1)
    (left, right), (low, high), is_inside = points[ends], values[ends], ends[0] != ends[1]
    width = xp.where(is_inside, right - left, 1)
    share, pull = xp.where(is_inside, x - left, 0) / width, g * xp.where(is_inside, high - low, 0) / width

    def spread(amounts: Any) -> Any:
        shares = xp.stack([amounts - amounts * share, amounts * share])
        return xp._apply(indexing.scatter, shares, ends, key=(indexing.ARRAY,), shape=points.shape)

    return pull, lambda: spread(-pull), lambda: spread(g)


bin_index = on_arrays(
    "bin_index",
    _bin_index,
    lambda x, edges: (x.shape, bin_dtype(edges.size)),
    gradient=NOT_DIFFERENTIABLE,
    pattern="table",
)
"""Each element's bin, or the number of bins if it is in none. Only the last bin includes its right edge."""
interp = on_arrays("interp", _interp, _interp_rule, gradient=_interp_gradient, pattern="table")
"""Its table is in double precision."""
BEYOND_THE_STANDARD.update({bin_index, interp})
