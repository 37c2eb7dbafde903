"""Ops that combine the elements along some axes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farhand.ops.base import DType, Meta, Op, Result
from farhand.ops.rules import Axes, many_axes, on_arrays, one, one_axis


@functools.cache
def _result_dtype(name: str, given: DType, wanted: DType | None) -> DType:
    return wanted if wanted is not None else np.asarray(getattr(np, name)(one(given))).dtype


def _reduction(name: str, *, needs_elements: bool = False, single_axis: bool = False, averages: bool = False) -> Op:
    def rule(x: Meta, *, axis: Axes | None, keepdims: bool, dtype: DType | None = None, **_: Any) -> Result:
        if x.ndim == 0 and axis in (0, -1) and not averages:  # NumPy lets these name the axis that 0-d lacks.
            axis = None
        axes = (one_axis(axis, x.ndim),) if single_axis and axis is not None else many_axes(axis, x.ndim)
        if needs_elements and 0 in [x.shape[index] for index in axes]:
            raise ValueError(f"{name} needs at least one element, but shape {x.shape} has none along axes {axes}")
        shape = [1 if index in axes else n for index, n in enumerate(x.shape) if keepdims or index not in axes]
        return tuple(shape), _result_dtype(name, x.dtype, dtype)

    return on_arrays(name, None, rule)


def _cumulative(name: str) -> Op:
    def rule(x: Meta, *, axis: int | None, dtype: DType | None, include_initial: bool) -> Result:
        if axis is None and x.ndim > 1:
            raise ValueError(f"{name} needs an axis for an array of shape {x.shape}")
        shape = list(x.shape or (1,))
        shape[one_axis(axis or 0, len(shape))] += include_initial
        return tuple(shape), _result_dtype(name, x.dtype, dtype)

    return on_arrays(name, None, rule)


sum = _reduction("sum")
prod = _reduction("prod")
all = _reduction("all")
any = _reduction("any")
count_nonzero = _reduction("count_nonzero")
mean = _reduction("mean", averages=True)
std = _reduction("std", averages=True)
var = _reduction("var", averages=True)
min = _reduction("min", needs_elements=True)
max = _reduction("max", needs_elements=True)
argmin = _reduction("argmin", needs_elements=True, single_axis=True)
argmax = _reduction("argmax", needs_elements=True, single_axis=True)
cumulative_sum = _cumulative("cumulative_sum")
cumulative_prod = _cumulative("cumulative_prod")
