"""Reductions and running totals that skip NaNs. They go tile by tile, so they set aside next to nothing."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import reductions
from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Op, meta
from farhand.ops.extended import missing_summaries as summaries
from farhand.ops.extended import missing_windows  # noqa: F401 - it registers
from farhand.ops.rules import Axes, many_axes, on_arrays, one_axis

_WIDE_ROW = 256  # From so many elements on, a call for each row is quicker than NumPy's walk down each column.


def _reduction(plain: Op, partial: Callable[..., Any] | None = None) -> Op:
    """The twin of an op, for floats and complex numbers. `partial` is as for that op."""
    name, infer = f"nan{plain.name}", plain.infer
    assert infer is not None

    def kernel(xp: Any, x: Any, *, axis: Axes | None, keepdims: bool, **attrs: Any) -> Any:
        x = np.asarray(x)
        shape, dtype = reductions.result_of(plain, meta(x.shape, x.dtype), axis=axis, keepdims=keepdims, **attrs)
        if not x.size:
            with warnings.catch_warnings(action="ignore"):
                return np.asarray(getattr(np, name)(x, axis=axis, keepdims=keepdims)).astype(dtype)
        x, axes = (x, many_axes(axis, x.ndim)) if x.ndim else (x[None], (0,))
        task = summaries.Task(name, x.shape, axes, x.dtype, dtype, attrs.get("correction", 0))
        reducer = summaries.reducer_of(task)
        with np.errstate(all="ignore"):
            [result] = summaries.folded(
                x, axes, reducer, [0] * x.ndim, lambda *summary: [reducer.finish(*summary).astype(dtype, copy=False)]
            )
        return result.reshape(shape)

    gradient = reductions.gradient_of(partial) if partial else NOT_DIFFERENTIABLE
    return on_arrays(name, kernel, infer, gradient=gradient, pattern="reduce")


def _count(xp: Any, g: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """In a dtype that holds any count, which `g`'s may not."""
    return xp.sum(x == x, axis=axes, dtype=summaries.wide(np.finfo(g.dtype).dtype), keepdims=True)


def _where_present(xp: Any, x: Any, gradient: Any, dtype: DType) -> Any:
    return xp.where(xp.isnan(x), 0, xp.astype(gradient, dtype, copy=False))


def _mean_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], **_: Any) -> Any:
    return _where_present(xp, x, g / xp.maximum(_count(xp, g, x, axes), 1), g.dtype)


def _var_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], *, correction: float, **_: Any) -> Any:
    freedom = _count(xp, g, x, axes) - correction
    deviations = xp.where(xp.isnan(x), 0, x - xp.nanmean(x, axis=axes, keepdims=True))
    return _where_present(xp, x, 2 * g / xp.where(freedom > 0, freedom, math.nan) * deviations, deviations.dtype)


def _std_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], **attrs: Any) -> Any:
    """Zero where the elements are all equal, as for `abs`."""
    return _var_partial(xp, xp.nn.div_no_nan(g, 2 * y()), y, x, axes, **attrs)


def _extreme_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Tied elements share it evenly."""
    chosen = x == y()
    return xp.where(chosen, g / xp.maximum(xp.sum(chosen, axis=axes, dtype=g.dtype, keepdims=True), 1), 0)


def _through_filling(plain: Op, fill: int) -> Callable[..., Any]:
    """The gradient of an op that is `plain` on an operand with `fill` in place of its NaNs."""

    def gradient(xp: Any, g: Any, y: Any, x: Any, **attrs: Any) -> tuple[Any]:
        assert plain.gradient is not None
        missing = xp.isnan(x)
        [found] = plain.gradient(xp, g, y, xp.where(missing, fill, x), **attrs)
        return (xp.where(missing, 0, found),)

    return gradient


def _filling(plain: Op, fill: int) -> Op:
    op = _reduction(plain)
    op.gradient = _through_filling(plain, fill)
    return op


def accumulate(ufunc: np.ufunc, x: NDArray[Any], axis: int, out: NDArray[Any]) -> None:
    """`ufunc.accumulate`, with the same bits."""
    if axis == summaries.fastest_first(x)[0] or x.size < _WIDE_ROW * x.shape[axis] or x.dtype != out.dtype:
        ufunc.accumulate(x, axis, out.dtype, out)
    elif x.size:
        rows, totals = np.moveaxis(x, axis, 0), np.moveaxis(out, axis, 0)
        totals[0] = rows[0]
        for before, row, total in zip(totals, rows[1:], totals[1:], strict=False):
            ufunc(before, row, out=total)


def _cumulative(name: str, plain: Op, ufunc: np.ufunc) -> Op:
    infer: Any = plain.infer

    def kernel(xp: Any, x: Any, *, axis: int, dtype: DType | None, include_initial: bool) -> Any:
        x = np.asarray(x)
        axis, result = one_axis(axis, x.ndim), np.empty_like(x, dtype)
        tile, before = summaries.tile_for(x, [axis]), (slice(None),) * axis
        for box in summaries.boxes(x.shape, tile, range(x.ndim)):
            rows = summaries.without_nans(x[box], ufunc.identity).astype(result.dtype)
            if start := box[axis].start:
                first = rows[(*before, slice(1))]
                ufunc(result[(*box[:axis], slice(start - 1, start), *box[axis + 1 :])], first, out=first)
            accumulate(ufunc, rows, axis, result[box])
        return result

    return on_arrays(name, kernel, infer, gradient=_through_filling(plain, ufunc.identity), pattern="scan")


nansum = _filling(reductions.sum, 0)
nanprod = _filling(reductions.prod, 1)
nanmean = _reduction(reductions.mean, _mean_partial)
nanvar = _reduction(reductions.var, _var_partial)
nanstd = _reduction(reductions.std, _std_partial)
nanmin = _reduction(reductions.min, _extreme_partial)
nanmax = _reduction(reductions.max, _extreme_partial)
nanargmin = _reduction(reductions.argmin)
nanargmax = _reduction(reductions.argmax)
nancumsum = _cumulative("nancumsum", reductions.cumulative_sum, np.add)
nancumprod = _cumulative("nancumprod", reductions.cumulative_prod, np.multiply)
