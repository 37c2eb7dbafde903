"""Piecewise linear interpolation."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._guards import guarded
from farhand._namespace.elementwise import where
from farhand._namespace.manipulation import concat
from farhand._namespace.searching import argsort
from farhand._numpy.statistics.arguments import as_known, tensors
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.ops.extended import statistics_tables as ops


def interp(x: Operand, xp: Operand, fp: Operand, left: Any = None, right: Any = None, period: Any = None) -> Tensor:
    """At `x`, the line through the points `(xp, fp)`, where `xp` ascends.

    Outside them it is `left` and `right`, by default the first and last of `fp`. With a `period`, it repeats instead,
    and `xp` may be in any order.
    """
    at, points, values, left, right = tensors(x, xp, fp, left, right)
    if points.ndim != 1 or points.shape != values.shape:
        raise ValueError(f"interp: xp and fp must be vectors of one length, not {points.shape} and {values.shape}")
    dtype = np.result_type(values.dtype, np.float64)
    if any(each is not None and each.dtype.kind == "c" for each in (at, points, *[left, right] * (dtype.kind == "f"))):
        raise TypeError("interp: x and xp must be real, and so must left and right unless fp is complex")
    if any(each is not None and each.ndim for each in (left, right)):
        raise TypeError("interp: left and right must be single numbers")
    if not points.size:
        if at.size:
            raise ValueError("interp needs at least one point, but xp is empty")
        return at.astype(dtype)  # type: ignore[no-any-return]
    points, values = points.astype(np.float64, copy=False), values.astype(dtype, copy=False)
    if period is not None:
        period, left, right = abs(as_known(period).astype(np.float64)), None, None
        period = guarded(period, period != 0, "interp: the period must not be zero")
        at, order = at % period, argsort(points := points % period)
        points, values = points[order], values[order]
        points, values = (
            concat([points[-1:] - period, points, points[:1] + period]),
            concat([values[-1:], values, values[:1]]),
        )
    result = apply(ops.interp, at, points, values)
    if left is not None:
        result = where(at < points[0], left, result)
    if right is not None:
        result = where(at > points[-1], right, result)
    return as_scalar(result)
