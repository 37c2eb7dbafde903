"""Filling and skipping NaNs along an axis."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand import _namespace as xp


def _places(x: Any, axis: int) -> Any:
    length = x.shape[axis]
    places = xp.arange(length, dtype=np.int32 if length < 1 << 31 else np.int64, device=x.device)
    return places.reshape((length,) + (1,) * (x.ndim - 1 - axis % x.ndim))


def _latest(x: Any, axis: int) -> Any:
    """For each element, the index of the last number up to there. It is 0 where there has been none."""
    return np.maximum.accumulate(xp.where(xp.isnan(x), 0, _places(x, axis)), axis=axis)


def pushed(x: Any, /, n: int | None, axis: int, method: str = "") -> Any:
    """With each number carried into the next `n` NaNs."""
    if n is not None and n < 0:
        raise ValueError(f"the limit of a fill must not be negative, but is {n}")
    if x.dtype.kind not in "fc" or not x.size:
        return x.copy()
    filled = xp.take_along_axis(x, latest := _latest(x, axis), axis=axis)
    return filled if n is None or n >= x.shape[axis] else xp.where(_places(x, axis) - latest <= n, filled, np.nan)


def bridged(y: Any, x: Any) -> Any:
    """With straight lines across the gaps in its last axis, whose coordinate is `x`. Gaps at the ends stay."""
    if y.dtype.kind != "f" or not y.size:
        return y.copy()
    left, right = _latest(y, -1), y.shape[-1] - 1 - _latest(y[..., ::-1], -1)[..., ::-1]
    low, high = (xp.take_along_axis(y, side, axis=-1).astype(np.float64, copy=False) for side in (left, right))
    x = xp.asarray(np.asarray(x, np.float64), device=y.device)
    share = (x - (start := x[left])) / (x[right] - start)
    return xp.where(xp.isnan(y), (low * (1 - share) + high * share).astype(y.dtype, copy=False), y)


def first(x: Any, /, axis: int | tuple[int], keepdims: bool = False) -> Any:
    """The first element of each line that is not NaN, or NaN."""
    [axis] = axis if isinstance(axis, tuple) else [axis]
    found = xp.take_along_axis(x, xp.argmax(x == x, axis=axis, keepdims=True), axis=axis)
    return found if keepdims else xp.squeeze(found, axis)


def last(x: Any, /, axis: int | tuple[int], keepdims: bool = False) -> Any:
    return first(xp.flip(x, axis=axis), axis, keepdims)
