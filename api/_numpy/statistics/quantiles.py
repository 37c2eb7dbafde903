"""Medians, quantiles and percentiles, all exact. None changes its input, whatever `overwrite_input` says."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._namespace._arguments import Ints
from farhand._namespace.manipulation import expand_dims
from farhand._numpy.pointwise.outputs import stored
from farhand._numpy.statistics.arguments import axes_of, lined_up, on_host, tensors
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.extended import statistics_quantiles as ops


def _quantile(name: str, a: Any, q: Any, axis: Any, out: Any, method: str, keepdims: Any, weights: Any) -> Tensor:
    if not name.endswith("median") and method not in ops.METHODS:
        raise ValueError(f"{name}: {method!r} is not a method; use one of {', '.join(ops.METHODS)}")
    if weights is not None and method != "inverted_cdf":
        raise ValueError(f"{name} takes weights only with method='inverted_cdf', not {method!r}")
    is_known = on_host(q)
    a, weights, given = tensors(a, weights, None if is_known else q)
    q = given if not is_known else q if type(q) in (int, float) else np.asarray(q)
    if name.endswith("percentile"):
        q = q / 100
    if a.dtype.kind == "c" and method != ops.MEDIAN:
        raise TypeError(f"{name} needs real numbers, not {a.dtype}")
    if is_known:
        ops.checked(q)
    axes, skip_nan = tuple(sorted(axes_of(a, axis))), name.startswith("nan")
    weighting = [] if weights is None else [lined_up(name, weights, a, axis)]
    if skip_nan and not a.size:  # NumPy then gives the mean, without the axes of q.
        q, method, weighting = 0.5, ops.MEDIAN, []
    result = apply(ops.quantile, a, q, *weighting, axes=axes, method=method, skip_nan=skip_nan)
    return stored(name, expand_dims(result, [each - a.ndim for each in axes]) if keepdims else result, out)


def median(
    a: Operand, axis: Ints | None = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """The middle element in sorted order, or the mean of the middle two. It is NaN if an element is."""
    return _quantile("median", a, 0.5, axis, out, ops.MEDIAN, keepdims, None)


def nanmedian(
    a: Operand, axis: Ints | None = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> Tensor:
    """The median of the elements that are not NaN, or NaN if there are none."""
    return _quantile("nanmedian", a, 0.5, axis, out, ops.MEDIAN, keepdims, None)


def _function(name: str, doc: str) -> Any:
    def function(
        a: Operand,
        q: Operand,
        axis: Ints | None = None,
        out: Any = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
        *,
        weights: Operand | None = None,
    ) -> Tensor:
        return _quantile(name, a, q, axis, out, method, keepdims, weights)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


quantile = _function(
    "quantile",
    """The value below which lies the share `q` of the elements, by any of NumPy's 13 methods.

    The axes of `q` come first. It is NaN if an element is. `weights` need `method="inverted_cdf"`.
    """,
)
percentile = _function("percentile", "`quantile`, with `q` from 0 to 100.")
nanquantile = _function("nanquantile", "The `quantile` of the elements that are not NaN, or NaN if there are none.")
nanpercentile = _function("nanpercentile", "`nanquantile`, with `q` from 0 to 100.")
