"""Ops that combine the elements along some axes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Op, Result, Shape
from farhand.ops.rules import Axes, many_axes, on_arrays, one, one_axis


@functools.cache
def _result_dtype(name: str, given: DType, wanted: DType | None) -> DType:
    return wanted if wanted is not None else np.asarray(getattr(np, name)(one(given))).dtype


def result_of(op: Op, x: Meta, **attrs: Any) -> tuple[Shape, DType]:
    """What a reduction gives."""
    infer: Any = op.infer
    found: tuple[Shape, DType] = infer(x, **attrs)
    return found


def gradient_of(partial: Callable[..., Any]) -> Callable[..., Any]:
    """`partial(xp, g, y, x, axes, **attrs)` gets a `g` and a `y()` that broadcast against `x`."""

    def gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: Axes | None, keepdims: bool, **attrs: Any) -> tuple[Any]:
        axes = tuple(sorted(many_axes(axis, x.ndim))) if x.ndim else ()

        def aligned(reduced: Any) -> Any:
            return reduced if keepdims or axes == tuple(range(len(axes))) else xp.expand_dims(reduced, axes)

        result = partial(xp, aligned(g), lambda: aligned(y), x, axes, **attrs)
        return (result if result.shape == x.shape else xp.broadcast_to(result, x.shape),)

    return gradient


def _count(x: Any, axes: tuple[int, ...]) -> int:
    return math.prod([x.shape[axis] for axis in axes])


def _mean_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...]) -> Any:
    return g * (1 / (_count(x, axes) or 1))  # The count itself may be too large for float16.


def _var_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], *, correction: float) -> Any:
    freedom = _count(x, axes) - correction
    return g * (2 / freedom if freedom > 0 else math.nan) * (x - xp.mean(x, axis=axes, keepdims=True))


def _std_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], *, correction: float) -> Any:
    """Zero where the elements are all equal, as for `abs`."""
    return _var_partial(xp, xp.nn.div_no_nan(g, 2 * y()), y, x, axes, correction=correction)


def _extreme_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...]) -> Any:
    """Tied elements share it evenly. A NaN is the extreme of its line."""
    chosen = (x == y()) | xp.isnan(x)
    return xp.where(chosen, g / xp.sum(chosen, axis=axes, dtype=g.dtype, keepdims=True), 0)


def _products_before(xp: Any, x: Any) -> Any:
    return xp.cumulative_prod(x, axis=-1, include_initial=True)[..., :-1]


def _prod_partial(xp: Any, g: Any, y: Any, x: Any, axes: tuple[int, ...], *, dtype: DType | None) -> Any:
    """The product of the other elements, found without dividing, so that zeros are right at every order."""
    last = tuple(range(-len(axes), 0))
    moved = xp.moveaxis(xp.astype(x, g.dtype, copy=False), axes, last)
    lines = xp.reshape(moved, (*moved.shape[: x.ndim - len(axes)], _count(x, axes)))
    others = _products_before(xp, lines) * _products_before(xp, lines[..., ::-1])[..., ::-1]
    return g * xp.moveaxis(xp.reshape(others, moved.shape), last, axes)


def _cumulative_sum_partial(xp: Any, g: Any, x: Any) -> Any:
    return xp.cumulative_sum(g[..., ::-1], axis=-1)[..., ::-1]


def _cumulative_prod_partial(xp: Any, g: Any, x: Any) -> Any:
    """Solves `s[i] = g[i] + x[i + 1] * s[i + 1]` in doubling strides. Dividing by `x` instead would fail at zeros."""
    x = xp.astype(x, g.dtype, copy=False)
    factors, stride = x[..., 1:], 1
    while stride < x.shape[-1]:
        g = xp.concat([g[..., :-stride] + factors * g[..., stride:], g[..., -stride:]], axis=-1)
        factors, stride = factors[..., :-stride] * factors[..., stride:], 2 * stride
    return g * _products_before(xp, x)


def _reduction(
    name: str,
    partial: Callable[..., Any] | None = None,
    *,
    needs_elements: bool = False,
    single_axis: bool = False,
    averages: bool = False,
) -> Op:
    def rule(x: Meta, *, axis: Axes | None, keepdims: bool, dtype: DType | None = None, **_: Any) -> Result:
        if x.ndim == 0 and axis in (0, -1) and not averages:  # NumPy lets these name the axis that 0-d lacks.
            axis = None
        axes = (one_axis(axis, x.ndim),) if single_axis and axis is not None else many_axes(axis, x.ndim)
        if needs_elements and 0 in [x.shape[index] for index in axes]:
            raise ValueError(f"{name} needs at least one element, but shape {x.shape} has none along axes {axes}")
        shape = [1 if index in axes else n for index, n in enumerate(x.shape) if keepdims or index not in axes]
        return tuple(shape), _result_dtype(name, x.dtype, dtype)

    return on_arrays(
        name, None, rule, gradient=gradient_of(partial) if partial else NOT_DIFFERENTIABLE, pattern="reduce"
    )


def _cumulative(name: str, partial: Callable[..., Any]) -> Op:
    """`partial(xp, g, x)` works along the last axis, and never sees the initial element."""

    def rule(x: Meta, *, axis: int | None, dtype: DType | None, include_initial: bool) -> Result:
        if axis is None and x.ndim > 1:
            raise ValueError(f"{name} needs an axis for an array of shape {x.shape}")
        shape = list(x.shape or (1,))
        shape[one_axis(axis or 0, len(shape))] += include_initial
        return tuple(shape), _result_dtype(name, x.dtype, dtype)

    def gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: int | None, include_initial: bool, **_: Any) -> tuple[Any]:
        g, lines = (xp.moveaxis(array, axis or 0, -1) for array in (g, x if x.ndim else x[None]))
        result = xp.moveaxis(partial(xp, g[..., 1:] if include_initial else g, lines), -1, axis or 0)
        return (result if x.ndim else result[0],)

    return on_arrays(name, None, rule, gradient=gradient, pattern="scan")


sum = _reduction("sum", lambda xp, g, y, x, axes, dtype: g)
prod = _reduction("prod", _prod_partial)
all = _reduction("all")
any = _reduction("any")
count_nonzero = _reduction("count_nonzero")
mean = _reduction("mean", _mean_partial, averages=True)
std = _reduction("std", _std_partial, averages=True)
var = _reduction("var", _var_partial, averages=True)
min = _reduction("min", _extreme_partial, needs_elements=True)
max = _reduction("max", _extreme_partial, needs_elements=True)
argmin = _reduction("argmin", needs_elements=True, single_axis=True)
argmax = _reduction("argmax", needs_elements=True, single_axis=True)
cumulative_sum = _cumulative("cumulative_sum", _cumulative_sum_partial)
cumulative_prod = _cumulative("cumulative_prod", _cumulative_prod_partial)
