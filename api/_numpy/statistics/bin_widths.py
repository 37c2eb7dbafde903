"""The rules by which a histogram's bins are chosen from its data. Each gives a width, or 0 if it can't tell.

The number of bins is a quotient that is rounded up, and often whole. So each rule rounds as NumPy's does.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand._namespace.creation import arange
from farhand._namespace.elementwise import where
from farhand._namespace.extending import repeat
from farhand._namespace.searching import searchsorted, sort
from farhand._numpy.statistics.arguments import tensors
from farhand._numpy.statistics.quantiles import percentile
from farhand.client.arrays.apply import apply
from farhand.client.arrays.tensor import Tensor
from farhand.ops import elementwise
from farhand.ops.extended.statistics_bins import bincount


def _extent(x: Tensor) -> Tensor:
    if x.dtype.kind == "f":
        return x.max() - x.min()
    return (x.max().astype(np.uint64) - x.min().astype(np.uint64)).astype(np.float64)


def _sqrt(x: Tensor, *_: Any) -> Tensor:
    return _extent(x) / np.float64(np.sqrt(x.size))


def _sturges(x: Tensor, *_: Any) -> Tensor:
    return _extent(x) / np.float64(np.log2(x.size) + 1)


def _rice(x: Tensor, *_: Any) -> Tensor:
    return _extent(x) / (2 * math.pow(x.size, 1 / 3))


def _scott(x: Tensor, *_: Any) -> Tensor:
    return x.std() * math.pow(24 * math.sqrt(math.pi) / x.size, 1 / 3)


def _freedman_diaconis(x: Tensor, *_: Any) -> Tensor:
    quartiles: Tensor = percentile(x, [25, 75])
    return (quartiles[1] - quartiles[0]) * 2 * math.pow(x.size, -1 / 3)


def _auto(x: Tensor, *_: Any) -> Tensor:
    return apply(elementwise.minimum, apply(elementwise.maximum, _freedman_diaconis(x), _sqrt(x) / 2), _sturges(x))


def _doane(x: Tensor, *_: Any) -> Tensor:
    n, deviation = x.size, x.std()
    if n < 3:
        return deviation * 0
    scores = (x - x.mean()) / deviation
    skew = abs((scores * scores * scores).mean()) / np.sqrt(6 * (n - 2) / ((n + 1) * (n + 3)))
    return where(deviation > 0, _extent(x) / (1 + np.log2(n) + apply(elementwise.log2, 1 + skew)), 0)


def _stone(x: Tensor, low: Any, high: Any) -> Tensor:
    """The width of least cross-validated risk. All the candidates' bins, end to end, are about half as many as `x`."""
    n, most = x.size, max(100, math.isqrt(x.size))
    exact = np.result_type(*[getattr(end, "dtype", end) for end in (low, high)], 1.0)
    stored = np.result_type(*[getattr(end, "dtype", end) for end in (low, high)], x.dtype, 1.0)
    x, low, high = tensors(x, low, high)
    low, high, counts = low.astype(exact), high.astype(exact), arange(1, most + 1, device=x.device)
    count = repeat(counts, np.arange(1, most + 1))
    number = arange(len(count), device=x.device) - count * (count - 1) // 2
    left_edges = number.astype(exact) * ((high - low) / count.astype(exact)) + low
    starts = searchsorted(sort(x, axis=None), left_edges.astype(stored))
    # A candidate's last bin ends with the data, and any other where the next one starts.
    stops = where(number == count - 1, n, starts[(arange(len(count), device=x.device) + 1) % len(count)])
    squares = apply(bincount, count - 1, ((stops - starts) / n) ** 2, length=most, grows=False, dtype=np.dtype(float))
    widths = (extent := _extent(x)) / counts.astype(extent.dtype)
    return widths[((2 - (n + 1) * squares) / widths).argmin()]


ESTIMATORS: dict[str, Callable[..., Tensor]] = {
    "auto": _auto,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": _rice,
    "scott": _scott,
    "sqrt": _sqrt,
    "stone": _stone,
    "sturges": _sturges,
}


def estimated(name: str, x: Tensor, low: Any, high: Any) -> Tensor:
    """For data that is all within the range. Integers get no bins that are narrower than 1."""
    width = ESTIMATORS[name](x, low, high)
    return width if x.dtype.kind == "f" else where((width > 0) & (width < 1), 1, width)
