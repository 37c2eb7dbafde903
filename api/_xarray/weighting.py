"""Weighted quantiles as xarray defines them, for all the lines at once."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from farhand import _namespace as xp


def quantiles(x: Any, weights: Any, *, q: Iterable[float], skipna: bool | None, ndim: int) -> Any:
    """Over the last `ndim` axes, which give way to one for `q`.

    In order, the values share the interval from 0 to 1 by their weights. A quantile is their mean over a stretch
    as wide as one effective sample, which moves from one end to the other as `q` does.
    """
    shape = (*x.shape[:-ndim], math.prod(x.shape[-ndim:]))
    x, weights = x.reshape(shape), xp.asarray(weights, device=x.device).reshape(shape)
    order = xp.argsort(x, axis=-1)
    x, weights = (xp.take_along_axis(each, order, axis=-1).astype(np.float64, copy=False) for each in (x, weights))
    if skipna:
        weights = xp.where(xp.isnan(x), 0, weights)
    x = xp.where((weights == 0) & (True if skipna else ~xp.isnan(x)), 0, x)
    shares = weights / weights.sum(-1, keepdims=True)
    width, edges = (shares * shares).sum(-1, keepdims=True), xp.cumulative_sum(shares, axis=-1, include_initial=True)

    def mean_from(start: Any) -> Any:
        return (x * xp.diff(xp.clip(edges, start, start + width), axis=-1)).sum(-1)

    return xp.stack([mean_from((1 - width) * float(each)) for each in q], axis=-1) / width
