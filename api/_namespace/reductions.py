"""Functions that combine the elements along some axes, or along all if `axis` is None."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from farhand._namespace._arguments import Ints, as_axes, as_axis, as_dtype
from farhand._namespace.dtypes import astype
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import reductions as ops
from farhand.ops.base import DType, Op


def _accumulator(dtype: DTypeLike | None) -> DType | None:
    return None if dtype is None else as_dtype(dtype)


def sum(x: Operand, /, *, axis: Ints | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The sum. Bools and narrow integers widen to 64 bits unless `dtype` is given."""
    return apply(ops.sum, x, axis=as_axes(axis), dtype=_accumulator(dtype), keepdims=bool(keepdims))


def prod(x: Operand, /, *, axis: Ints | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The product. Bools and narrow integers widen to 64 bits unless `dtype` is given."""
    return apply(ops.prod, x, axis=as_axes(axis), dtype=_accumulator(dtype), keepdims=bool(keepdims))


def _average(op: Op, x: Operand, dtype: DTypeLike | None, **attrs: Any) -> Tensor:
    if dtype is None:
        return apply(op, x, **attrs)
    return astype(apply(op, astype(x, dtype, copy=False), **attrs), dtype, copy=False)


def mean(x: Operand, /, *, axis: Ints | None = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Tensor:
    """The arithmetic mean. With `dtype`, the elements and the result are converted to it."""
    return _average(ops.mean, x, dtype, axis=as_axes(axis), keepdims=bool(keepdims))


def _correction(name: str, correction: float, ddof: float) -> float:
    if correction and ddof:
        raise ValueError(f"{name} takes ddof or correction, which mean the same, but not both")
    return float(correction or ddof)


def std(
    x: Operand,
    /,
    *,
    axis: Ints | None = None,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The standard deviation, with the count less `correction`, or NumPy's `ddof`, as the divisor."""
    correction = _correction("std", correction, ddof)
    return _average(ops.std, x, dtype, axis=as_axes(axis), correction=correction, keepdims=bool(keepdims))


def var(
    x: Operand,
    /,
    *,
    axis: Ints | None = None,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float = 0,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The variance, with the count less `correction`, or NumPy's `ddof`, as the divisor."""
    correction = _correction("var", correction, ddof)
    return _average(ops.var, x, dtype, axis=as_axes(axis), correction=correction, keepdims=bool(keepdims))


def min(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The smallest element."""
    return apply(ops.min, x, axis=as_axes(axis), keepdims=bool(keepdims))


def max(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """The largest element."""
    return apply(ops.max, x, axis=as_axes(axis), keepdims=bool(keepdims))


def all(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return apply(ops.all, x, axis=as_axes(axis), keepdims=bool(keepdims))


def any(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return apply(ops.any, x, axis=as_axes(axis), keepdims=bool(keepdims))


def count_nonzero(x: Operand, /, *, axis: Ints | None = None, keepdims: bool = False) -> Tensor:
    """How many elements are not zero."""
    return apply(ops.count_nonzero, x, axis=as_axes(axis), keepdims=bool(keepdims))


def argmin(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, in the flattened tensor if `axis` is None."""
    return apply(ops.argmin, x, axis=as_axis(axis), keepdims=bool(keepdims))


def argmax(x: Operand, /, *, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, in the flattened tensor if `axis` is None."""
    return apply(ops.argmax, x, axis=as_axis(axis), keepdims=bool(keepdims))


def cumulative_sum(
    x: Operand, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running sum along one axis, starting with 0 if `include_initial` is true."""
    return apply(
        ops.cumulative_sum, x, axis=as_axis(axis), dtype=_accumulator(dtype), include_initial=bool(include_initial)
    )


def cumulative_prod(
    x: Operand, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> Tensor:
    """The running product along one axis, starting with 1 if `include_initial` is true."""
    return apply(
        ops.cumulative_prod, x, axis=as_axis(axis), dtype=_accumulator(dtype), include_initial=bool(include_initial)
    )
