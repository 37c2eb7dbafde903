"""Histograms, and other ways to put elements into bins."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._guards import guarded
from farhand._namespace.creation import asarray
from farhand._namespace.elementwise import where
from farhand._namespace.searching import searchsorted
from farhand._numpy.statistics import bin_widths
from farhand._numpy.statistics.arguments import as_known, on_host, tensors
from farhand.client.arrays.apply import apply, apply_on
from farhand.client.arrays.nesting import holds_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import DType
from farhand.ops.extended import statistics_bins as ops
from farhand.ops.extended.statistics_tables import bin_index
from farhand.ops.searching import INDEX

_FEW_EDGES = 1 << 12  # For so few, one op counts tile by tile, and no index is stored for each element.
_TOTALS = {"b": np.int64, "i": np.int64, "u": np.uint64, "f": np.float64, "c": np.complex128}


def _anchored(data: Sequence[Any], *others: Any) -> list[Any]:
    """The data as tensors. Host data follows a tensor among the bins or the range, too."""

    def leaves(x: Any) -> list[Any]:
        return [leaf for each in x for leaf in leaves(each)] if holds_tensors(x) else [] if on_host(x) else [x]

    return tensors(*data, *leaves(others)[:1])[: len(data)]


def _real(name: str, x: Tensor) -> Tensor:
    if x.dtype.kind == "c":
        raise TypeError(f"{name} needs real numbers, not {x.dtype}")
    return x.astype(np.uint8) if x.dtype.kind == "b" else x


def _ends(name: str, x: Tensor, given: Any) -> tuple[Any, Any]:
    if given is None:
        return (x.min(), x.max()) if x.size else (0, 1)
    low, high = (end[()] if isinstance(end, np.ndarray) else end for end in given)
    if getattr(low, "ndim", 0) or getattr(high, "ndim", 0):
        raise ValueError(f"{name}: a range is two numbers, not arrays")
    return low, high


def _edges(name: str, x: Tensor, bins: Any, range: Any, data: DType | None) -> Tensor:
    """`bins` is a number or the edges."""
    known = as_known(bins)
    if known.ndim > 1:
        raise ValueError(f"{name}: the edges of the bins must be a vector, not of shape {known.shape}")
    if known.ndim:
        ascend = ~(known[:-1] > known[1:])
        return asarray(guarded(known, ascend, f"{name}: the edges of the bins must ascend"), device=x.device)
    try:
        count = operator.index(bins)
    except TypeError:
        raise TypeError(f"{name}: a number of bins must be an integer, not {bins!r}") from None
    if count < 1:
        raise ValueError(f"{name} needs at least one bin, not {count}")
    low, high = _ends(name, x, range)
    if on_host(low) and on_host(high):
        return asarray(ops.even_edges(low, high, count, data), device=x.device)
    return apply_on(x.device, ops.bin_edges, low, high, count=count, data=data)


def _line(name: str, a: Any, bins: Any, range: Any, weights: Any) -> tuple[Tensor, Tensor, Any]:
    """The data, the edges and the weights of a histogram along one axis."""
    a, weights = _anchored([a, weights], bins, range)
    a = _real(name, a)
    if weights is not None and weights.shape != a.shape:
        raise ValueError(f"{name}: the weights have shape {weights.shape}, but the data has shape {a.shape}")
    if not isinstance(bins, str):
        return a, _edges(name, a, bins, range, a.dtype), weights
    if bins not in bin_widths.ESTIMATORS:
        raise ValueError(f"{name}: {bins!r} is not an estimator; use one of {', '.join(bin_widths.ESTIMATORS)}")
    if weights is not None:
        raise TypeError(f"{name} cannot estimate the bins of weighted data; give their number or their edges")
    low, high = _ends(name, a, range)
    one_bin = _edges(name, a, 1, (low, high), a.dtype)
    inside = a
    if range is not None:
        low, high = (low - 0.5, high + 0.5) if on_host((low, high)) and low == high else (low, high)
        inside = a[(a >= low) & (a <= high)]
    if not inside.size:
        return a, one_bin, None
    width = bin_widths.estimated(bins, inside, low, high)
    return a, apply(ops.bin_edges, low, high, width, count=None, data=a.dtype), None


def _totals(indices: Tensor, weights: Tensor | None, length: int) -> Tensor:
    if weights is None:
        return apply(ops.bincount, indices, length=length, grows=False, dtype=INDEX)
    return apply(
        ops.bincount, indices, weights, length=length, grows=False, dtype=np.dtype(_TOTALS[weights.dtype.kind])
    )


def histogram_bin_edges(a: Operand, bins: Any = 10, range: Any = None, weights: Operand | None = None) -> Tensor:
    """The edges that `histogram` would use. With an estimator's name for `bins`, their number depends on the data."""
    return _line("histogram_bin_edges", a, bins, range, weights)[1]


def histogram(
    a: Operand, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Operand | None = None
) -> tuple[Tensor, Tensor]:
    """How many elements, or how much of their weight, each bin has, and the edges of the bins.

    `bins` is a number of equal bins over `range`, their edges, or the name of one of NumPy's estimators. Only the last
    bin includes its right edge. With `density`, the histogram's integral is 1.
    """
    a, edges, weights = _line("histogram", a, bins, range, weights)
    if weights is None and edges.size <= _FEW_EDGES:
        counts = apply(ops.histogram, a, edges)
    else:
        counts = _totals(apply(bin_index, a, edges), weights, max(edges.size, 1))[:-1]
        counts = counts.astype(INDEX if weights is None else weights.dtype)
    if density:
        return counts / (edges[1:] - edges[:-1]).astype(np.float64) / counts.sum(), edges
    return counts, edges


def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Operand | None = None
) -> tuple[Tensor, list[Tensor]]:
    """The histogram of the rows of a matrix, or of a sequence of coordinate vectors, and the edges along each axis.

    `bins` and `range` have an entry for each axis, as `histogram` takes them. One number of bins serves all axes.
    """
    is_matrix = getattr(sample, "ndim", 0) == 2
    if isinstance(sample, list | tuple) and sample and all(getattr(each, "ndim", 0) == 1 for each in sample):
        *columns, weights = _anchored([*sample, weights], bins, range)
        dtype = np.result_type(*[column.dtype for column in columns])
        columns = [column.astype(dtype, copy=False) for column in columns]
    else:
        sample, weights = _anchored([sample, weights], bins, range)
        if sample.ndim > 2:
            raise ValueError(f"histogramdd takes a matrix of points, not shape {sample.shape}")
        columns = list(sample.T if is_matrix else sample) if sample.ndim == 2 else [sample.reshape(-1)]
    if len({each.shape for each in (*columns, weights) if each is not None}) != 1 or not columns:
        shapes = [each.shape for each in (*columns, weights) if each is not None]
        raise ValueError(f"histogramdd needs coordinates and weights of one length, not of shapes {shapes}")
    if weights is not None:
        _real("histogramdd", weights)
    bins = [bins] * len(columns) if _length(bins) is None else bins
    range = [None] * len(columns) if range is None else range
    if not len(bins) == len(range) == len(columns):
        raise ValueError(f"histogramdd has {len(columns)} axes, but bins for {len(bins)} and ranges for {len(range)}")
    columns = [_real("histogramdd", column) for column in columns]
    edges = [_edges("histogramdd", *each, None) for each in zip(columns, bins, range, strict=True)]
    # Along each axis, a last bin takes what is in no other.
    shape, places = [max(each.size, 1) for each in edges], None
    if math.prod(shape) >= 1 << 63:
        raise ValueError(f"histogramdd cannot hold {math.prod(shape):,} bins; ask for fewer")
    for column, own, length in zip(columns, edges, shape, strict=True):
        indices = apply(bin_index, column, own)
        places = indices.astype(INDEX) if places is None else places * length + indices
    assert places is not None
    counts = _totals(places, weights, math.prod(shape)).reshape(shape)[(slice(-1),) * len(shape)].astype(np.float64)
    if density:
        total = counts.sum()
        for axis, own in enumerate(edges):
            counts = counts / (own[1:] - own[:-1])[:, *[None] * (len(edges) - 1 - axis)]
        counts = counts / total
    return counts, edges


def _length(bins: Any) -> int | None:
    return len(bins) if isinstance(bins, Sequence | builtins.range) or getattr(bins, "shape", None) else None


def histogram2d(
    x: Operand,
    y: Operand,
    bins: Any = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`histogramdd` of two vectors, and the edges for each. One vector of edges serves both."""
    x, y, weights = _anchored([x, y, weights], bins, range)
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError(f"histogram2d takes two vectors, not shapes {x.shape} and {y.shape}")
    counts, edges = histogramdd(
        [x, y], bins if _length(bins) in (None, 1, 2) else [bins, bins], range, density, weights
    )
    return counts, edges[0], edges[1]


def bincount(x: Operand, /, weights: Operand | None = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 up occurs in a vector, or the sum of its weights. Its length depends on them."""
    indices, amounts = tensors(np.zeros(0, int) if isinstance(x, list | tuple) and not x else x, weights)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"bincount counts integers, not {indices.dtype}; convert with astype first")
    if indices.ndim != 1 or (amounts is not None and amounts.shape != indices.shape):
        shapes = [each.shape for each in (indices, amounts) if each is not None]
        raise ValueError(f"bincount takes a vector, and weights of its length, not shapes {shapes}")
    if (length := operator.index(minlength)) < 0:
        raise ValueError(f"bincount: minlength must not be negative, but it is {length}")
    weighting = [] if amounts is None or not indices.size else [_real("bincount", amounts)]
    dtype = np.dtype(np.float64) if weighting else INDEX
    return apply(ops.bincount, _real("bincount", indices), *weighting, length=length, grows=True, dtype=dtype)


def digitize(x: Operand, bins: Operand, right: bool = False) -> Tensor:
    """For each element, how many of the ascending or descending edges come before it.

    A bin includes its smaller edge, or with `right` its larger.
    """
    edges = as_known(bins)
    data, table = (_real("digitize", each) for each in tensors(x, edges))
    if edges.ndim != 1:
        raise ValueError(f"digitize: the edges must be a vector, not of shape {edges.shape}")
    rises, falls = (edges[1:] > edges[:-1]).any(), (edges[1:] < edges[:-1]).any()
    falls = guarded(falls, ~(rises & falls), "digitize: the edges must all ascend or all descend")
    side: Any = "left" if right else "right"
    if on_host(falls):
        return (
            len(table) - searchsorted(table[::-1], data, side=side) if falls else searchsorted(table, data, side=side)
        )
    places = searchsorted(where(falls, table[::-1], table), data, side=side)
    bins_of: Tensor = places * where(falls, -1, 1) + falls * len(table)
    return bins_of
