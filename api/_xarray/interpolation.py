"""Linear and nearest interpolation, with SciPy's answers. The client finds the neighbours, and the tasks weigh them."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from farhand import _namespace as xp


def _is_rising(grid: NDArray[Any]) -> bool:
    return len(grid) > 1 and bool(np.all(grid[1:] > grid[:-1]))


def _cells(grid: NDArray[Any], x: NDArray[Any], side: Literal["left", "right"]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The grid point before each of `x`, and how far that is on its way to the next."""
    grid = grid.astype(np.float64)
    low = np.clip(np.searchsorted(grid, x, side) - 1, 0, len(grid) - 2)
    return low, (x - grid[low]) / (grid[low + 1] - grid[low])


def along_last(variable: Any, old: Any, new: Any, interpolator: Callable[..., Any], options: dict[str, Any], /) -> Any:
    """As by `interp1d`, which is what `interpolator` wraps."""
    y, grid, x = variable.data, np.asarray(old[0]), np.asarray(new[0]).ravel()
    fill: Any = options.get("fill_value")
    is_plain = not any(map(np.ndim, fill if isinstance(fill, tuple) else [fill])) and "axis" not in options
    if options.get("method") not in ("linear", "nearest") or not is_plain or not _is_rising(grid):
        return NotImplemented
    # On a line of zeros, SciPy checks the options and the bounds, and shows the dtype and what lies beyond the ends.
    beyond = interpolator(grid, np.zeros((1,) * min(y.ndim - 1, 1) + grid.shape, y.dtype), **options)(x).ravel()
    extrapolates = isinstance(fill, str)
    if options["method"] == "nearest":
        nearest = interpolator(grid, np.arange(len(grid)), method="nearest", fill_value="extrapolate")(x)
        result = y[..., np.nan_to_num(nearest).astype(np.intp)].astype(beyond.dtype, copy=False)
    else:
        low, share = _cells(grid, x, "left")
        high = low + 1
        if y.ndim == 1 and (y.dtype == np.float64 or y.dtype.kind in "biu") and not extrapolates:
            # There SciPy calls `np.interp`, which lets no NaN beside a grid point spoil it.
            low, high = np.where(share == 1, high, low), np.where(share == 0, low, high)
            share = np.where(low == high, 0.5, share)
        result = (y[..., low] * (1 - share) + y[..., high] * share).astype(beyond.dtype, copy=False)
    is_outside = ((x < grid[0]) | (x > grid[-1])) & (not extrapolates)
    result = xp.where(is_outside, beyond, result) if is_outside.any() else result
    return result.reshape(y.shape[:-1] + new[0].shape)


def at_points(
    grids: Sequence[Any], y: Any, points: Any, /, *, method: str, bounds_error: bool, fill_value: Any = np.nan
) -> Any:
    """As by `interpn`: the grids belong to the leading axes, and `points` has a column for each."""
    grids, points = [np.asarray(grid) for grid in grids], np.asarray(points, np.float64)
    if method not in ("linear", "nearest") or np.ndim(fill_value) or not all(map(_is_rising, grids)):
        return NotImplemented
    column = (len(points),) + (1,) * (y.ndim - len(grids))
    is_outside = ((points < [grid[0] for grid in grids]) | (points > [grid[-1] for grid in grids])).any(axis=1)
    is_unknown = np.isnan(points).any(axis=1)
    if bounds_error and (is_outside | is_unknown).any():
        raise ValueError(f"the point {points[is_outside | is_unknown][0]} is out of bounds, and bounds_error is set")
    cells = [_cells(grid, x, "right") for grid, x in zip(grids, points.T, strict=True)]
    if method == "nearest":
        result = y[tuple([low + (share > 0.5) for low, share in cells])]
        result = result if y.dtype.kind in "fc" else result.astype(np.float64)
    else:
        corners = itertools.product(*[[(low, 1 - share), (low + 1, share)] for low, share in cells])
        terms = (
            y[tuple([index for index, _ in corner])] * np.reshape(math.prod([weight for _, weight in corner]), column)
            for corner in corners
        )
        result = functools.reduce(operator.add, terms)
    for where, value in ((is_outside, fill_value), (is_unknown, np.nan)):
        if value is not None and where.any():
            result = xp.where(where.reshape(column), result.dtype.type(value), result)
    return result
