"""Least squares for many lines at once, each with gaps of its own."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand import _namespace as xp


def least_squares(design: NDArray[Any], y: Any, /, rcond: float | None = None, skipna: bool = False) -> Any:
    """The coefficients and the squared residuals of each line along the first axis, as `np.linalg.lstsq` has them.

    Each line's rows `[design, y]` are reduced to a triangle, since normal equations would lose half the digits.
    """
    length, order = design.shape
    if not skipna or y.dtype.kind != "f" or length <= order or not y.size:
        return NotImplemented
    y = xp.moveaxis(y, 0, -1)[..., None]
    is_known = ~xp.isnan(y)
    count = xp.sum(is_known, axis=(-2, -1))
    rows = xp.where(np.arange(order + 1) < order, np.pad(design, ((0, 0), (0, 1))), y)
    triangle: Any = np.linalg.qr(xp.where(is_known, rows, 0), mode="r")
    u, singular, vt = np.linalg.svd(triangle[..., :order, :order])

    cutoff = np.finfo(np.float64).eps * xp.maximum(count, order)
    if rcond is not None:
        cutoff = xp.where(count == length, float(rcond), cutoff)  # xarray has it apply only to lines without gaps.
    is_kept = (singular > cutoff[..., None] * singular[..., :1]) & (np.arange(order) < count[..., None])
    weights = xp.where(is_kept, xp.sum(u * triangle[..., :order, order:], axis=-2) / singular, 0)
    coefficients = xp.where(count[..., None] > 0, xp.sum(vt * weights[..., None], axis=-2), np.nan)
    residuals = xp.where(is_kept[..., -1] & (count > order), triangle[..., order, order] ** 2, np.nan)
    return xp.moveaxis(coefficients, -1, 0), residuals
