"""Ops that make a histogram's edges, and that count or add up by bin."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import sharding
from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Result, define
from farhand.ops.elementwise import BEYOND_THE_STANDARD
from farhand.ops.extended.statistics_tables import TILE, bin_index
from farhand.ops.rules import Input, on_arrays
from farhand.ops.searching import INDEX
from farhand.ops.sharding import Call, Plan


def even_edges(low: Any, high: Any, count: int, data: DType | None) -> NDArray[Any]:
    """Those of a histogram of such data or, for None, of one axis of `histogramdd`, which ignores the data's dtype."""
    if not (np.isfinite(low) and np.isfinite(high)):
        raise ValueError(
            f"a histogram's range must be finite, not [{low}, {high}]. If the data has NaNs or infinities, pass range="
        )
    if low > high:
        raise ValueError(f"a histogram's range must ascend, not [{low}, {high}]")
    if data is None:
        return np.histogramdd(np.empty((0, 1)), count, [(low, high)])[1][0]
    return np.histogram_bin_edges(np.empty(0, data), count, (low, high))


def _bin_edges(xp: Any, *operands: Any, count: int | None, data: DType | None) -> NDArray[Any]:
    low, high, *width = (x[()] if isinstance(x, np.ndarray) else x for x in operands)
    if count is None:
        even_edges(low, high, 1, data)  # A bad range is the likelier cause of a bad width.
        # Integers may be further apart than their dtype can say.
        extent = int(high) - int(low) if np.result_type(low, high).kind in "iu" else np.subtract(high, low)
        count = int(np.ceil(extent / width[0])) if width[0] else 1
    return even_edges(low, high, count, data)


def _bin_edges_rule(low: Input, high: Input, *width: Input, count: int | None, data: DType | None) -> Result:
    ends = [(x.dtype.type if isinstance(x, Meta) else type(x))(at) for at, x in enumerate((low, high))]
    return None if count is None else (count + 1,), even_edges(ends[0], ends[1], 1, data).dtype


def _histogram(xp: Any, x: Any, edges: Any) -> Any:
    flat, widths = np.ravel(x), np.diff(edges.astype(float))
    if not (len(widths) and widths.max() < 1.1 * widths.min()):
        return np.histogram(flat, edges)[0]  # It sorts, which is only quicker if an element's bin can't be guessed.
    counts = np.zeros(len(edges), INDEX)
    for start in range(0, len(flat), TILE):
        counts += np.bincount(bin_index.compute(np, flat[start : start + TILE], edges), minlength=len(edges))
    return counts[:-1].copy()


def length_for(least: Any, most: Any, length: int) -> int:
    """How many bins such indices need, if there are at least `length`."""
    if least < 0:
        raise ValueError(f"bincount counts integers from 0 up, but one is {least}")
    return max(length, int(most) + 1)


def _bincount(xp: Any, x: Any, weights: Any = None, *, length: int, grows: bool, dtype: DType) -> Any:
    flat, weights = np.ravel(x), None if weights is None else np.ravel(weights)
    if grows and len(flat):
        length = length_for(flat.min(), flat.max(), length)
    totals = np.zeros(length, dtype)
    for start in range(0, len(flat), TILE):
        indices = flat[start : start + TILE].astype(INDEX, copy=False)
        if weights is None and length <= TILE:
            totals += np.bincount(indices, minlength=length)
        else:
            np.add.at(totals, indices, 1 if weights is None else weights[start : start + TILE].astype(dtype))
    return totals


def _bincount_rule(x: Meta, *weights: Meta, length: int, grows: bool, dtype: DType) -> Result:
    return None if grows else (length,), dtype


def _plan(call: Call) -> Plan:
    if call.is_whole and call.fresh() == (None,):
        return Plan("whole", (None,))
    return Plan("tally", (0,) if call.results[0] is None else call.fresh())


def _edges_plan(call: Call) -> Plan:
    return Plan("whole", call.fresh())


sharding.PATTERNS["tally"] = sharding.Pattern(
    _plan,
    "Each block is counted, and the counts are added in a fixed tree. With very many bins, the elements go to the "
    "tasks that hold theirs",
)
sharding.PATTERNS["edges"] = sharding.Pattern(_edges_plan, "Every task makes them, from the ends of the range")
bin_edges = define("bin_edges", _bin_edges, _bin_edges_rule, gradient=NOT_DIFFERENTIABLE, pattern="edges")
"""From `low` to `high`. If `count` is None, a third operand is about how wide a bin should be, or 0 for just one."""
histogram = on_arrays(
    "histogram",
    _histogram,
    lambda x, edges: ((max(edges.size - 1, 0),), INDEX),
    gradient=NOT_DIFFERENTIABLE,
    pattern="tally",
)
"""The counts, for edges that are few enough to come to every task."""
bincount = on_arrays(
    "bincount",
    _bincount,
    _bincount_rule,
    gradient=lambda xp, g, y, x, *weights, **_: (None, *[lambda: xp.take(g, x)] * len(weights)),
    pattern="tally",
)
"""Of indices and perhaps weights of the same shape. Unless it `grows`, the indices are known to be below `length`."""
BEYOND_THE_STANDARD.update({bin_edges, histogram, bincount})
