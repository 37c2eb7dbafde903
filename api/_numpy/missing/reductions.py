"""Reductions that skip NaNs. Unlike NumPy's, they give no warning for a slice that has nothing else."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_axes, as_axis, as_dtype, as_tensors
from farhand._numpy.pointwise.outputs import as_mask, stored
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import elementwise, reductions
from farhand.ops.base import REGISTRY, DType, Op
from farhand.ops.extended import missing as ops
from farhand.ops.rules import check_fits, one_axis, stretches


def _operand(a: Operand, *others: Any) -> Tensor:
    """Host data follows a tensor among the options."""
    return as_tensors(a, *[x for x in others if isinstance(x, Tensor)])[0]


def _may_have_nans(a: Tensor) -> bool:
    return a.dtype.kind in "fc"


def _op_for(name: str, a: Tensor) -> Op:
    return REGISTRY[name if _may_have_nans(a) else name.removeprefix("nan")]


def _masked(name: str, a: Tensor, where: Any, fill: Any) -> Tensor:
    if where is True:
        return a
    mask = as_mask(name, where, a)
    if not stretches(mask.shape, a.shape):
        raise ValueError(f"{name}: where= has shape {mask.shape}, which cannot be broadcast to {a.shape}")
    return xp.where(mask, a, fill if isinstance(fill, Tensor) else a.dtype.type(fill))


def _initial(name: str, initial: Operand, like: Tensor) -> Tensor:
    check_fits(initial, like.dtype)  # type: ignore[arg-type]
    [_, start] = as_tensors(like, initial)
    if start.ndim:
        raise ValueError(f"{name}: initial= must be one number, not an array of shape {start.shape}")
    return start.astype(like.dtype, copy=False)


def _accumulator(dtype: DTypeLike | None, a: Tensor, out: Any) -> DType | None:
    """As in NumPy, a wider target widens the work."""
    if dtype is None and _may_have_nans(a) and hasattr(out, "dtype"):
        return np.result_type(a.dtype, out.dtype)
    return None if dtype is None else as_dtype(dtype)


def _total(name: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, initial: Any, where: Any) -> Tensor:
    a, is_sum = _operand(a, where, initial), name == "nansum"
    a, dtype = _masked(name, a, where, not is_sum), _accumulator(dtype, a, out)
    result = apply(_op_for(name, a), a, axis=as_axes(axis), dtype=dtype, keepdims=bool(keepdims))
    if initial is not None:
        result = apply(elementwise.add if is_sum else elementwise.multiply, _initial(name, initial, result), result)
    return stored(name, result, out)


def nansum(
    a: Operand,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tensor:
    """The sum, with NaNs counted as 0."""
    return _total("nansum", a, axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Operand,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tensor:
    """The product, with NaNs counted as 1."""
    return _total("nanprod", a, axis, dtype, out, keepdims, initial, where)


def _extreme(name: str, a: Any, axis: Any, out: Any, keepdims: bool, initial: Any, where: Any) -> Tensor:
    a, axis = _operand(a, where, initial), as_axes(axis)
    op = _op_for(name, a)
    if initial is None:
        if where is not True:
            raise ValueError(f"{name} with where= needs initial=, for the slices of which it picks nothing")
        return stored(name, apply(op, a, axis=axis, keepdims=bool(keepdims)), out)
    start = _initial(name, initial, a)
    a = _masked(name, a, where, start)
    if not a.size:
        result = xp.sum(a, axis=axis, dtype=a.dtype, keepdims=keepdims) + start
    else:
        found = apply(op, a, axis=axis, keepdims=bool(keepdims))
        result = apply(REGISTRY["fmin" if name == "nanmin" else "fmax"], start, found)
    return stored(name, result, out)


def nanmin(
    a: Operand,
    axis: Ints | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tensor:
    """The smallest element that is not NaN, or NaN if there is none."""
    return _extreme("nanmin", a, axis, out, keepdims, initial, where)


def nanmax(
    a: Operand,
    axis: Ints | None = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Operand | None = None,
    where: Operand = True,
) -> Tensor:
    """The largest element that is not NaN, or NaN if there is none."""
    return _extreme("nanmax", a, axis, out, keepdims, initial, where)


def _place(name: str, a: Operand, axis: int | None, out: Any, keepdims: bool) -> Tensor:
    a = _operand(a)
    if hasattr(out, "dtype") and not np.can_cast(out.dtype, np.intp):
        raise TypeError(f"{name} gives indices, which a {out.dtype} target cannot take")
    return stored(name, apply(_op_for(name, a), a, axis=as_axis(axis), keepdims=bool(keepdims)), out)


def nanargmin(a: Operand, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element that is not NaN. A slice with none fails when the result is read."""
    return _place("nanargmin", a, axis, out, keepdims)


def nanargmax(a: Operand, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element that is not NaN. A slice with none fails when the result is read."""
    return _place("nanargmax", a, axis, out, keepdims)


def _for_average(name: str, a: Tensor, dtype: Any, out: Any, where: Any) -> tuple[Tensor, DType | None]:
    """The operand as floats, with NaN for what `where` leaves out, and the dtype to work in."""
    wanted = _accumulator(dtype, a, out)
    if not _may_have_nans(a):
        a = a.astype(wanted if wanted is not None and wanted.kind in "fc" else np.float64)
        return _masked(name, a, where, math.nan), None
    for option, given in (("dtype", wanted), ("out", getattr(out, "dtype", None))):
        if given is not None and given.kind not in "fc":
            raise TypeError(f"{name} of {a.dtype} needs a floating-point or complex {option}, not {given}")
    return _masked(name, a, where, math.nan), wanted


def _as_asked(name: str, result: Tensor, dtype: Any, out: Any) -> Tensor:
    return stored(name, result if dtype is None else result.astype(dtype, copy=False), out)


def nanmean(
    a: Operand,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Operand = True,
) -> Tensor:
    """The mean of the elements that are not NaN, or NaN if there are none."""
    a = _operand(a, where)
    if not _may_have_nans(a) and where is True:
        return stored("nanmean", xp.mean(a, axis=axis, dtype=dtype, keepdims=keepdims), out)
    a, wanted = _for_average("nanmean", a, dtype, out, where)
    result = apply(ops.nanmean, a, axis=_average_axes(axis, a), dtype=wanted, keepdims=bool(keepdims))
    return _as_asked("nanmean", result, dtype, out)


def _average_axes(axis: Ints | None, a: Tensor) -> int | tuple[int, ...] | None:
    """NumPy makes these of sums, which let 0 and -1 name the axis that a 0-d array lacks."""
    axes = as_axes(axis)
    return None if not a.ndim and axes in (0, -1) else axes


def _spread(
    name: str, a: Any, axis: Any, dtype: Any, out: Any, keepdims: bool, where: Any, mean: Any, *ddof: Any
) -> Tensor:
    if ddof[0] != 0 and ddof[1] is not None:
        raise ValueError(f"{name} takes ddof or correction, which mean the same, but not both")
    a, correction = _operand(a, where, mean), float(ddof[0] if ddof[1] is None else ddof[1])
    if not _may_have_nans(a) and where is True and mean is None and dtype is None:
        op = _op_for(name, a)
        return stored(name, apply(op, a, axis=as_axes(axis), correction=correction, keepdims=bool(keepdims)), out)
    a, wanted = _for_average(name, a, dtype, out, where)
    options: dict[str, Any] = {"axis": _average_axes(axis, a), "keepdims": bool(keepdims)}
    if mean is None:
        result = apply(REGISTRY[name], a, correction=correction, dtype=wanted, **options)
    else:
        missing, deviations = xp.isnan(a), (a - mean).astype(a.dtype, copy=False)
        if deviations.shape != a.shape:
            raise ValueError(f"{name}: mean= has shape {np.shape(mean)}, which cannot be broadcast to {a.shape}")
        squares = (deviations * deviations.conj()).real if a.dtype.kind == "c" else xp.square(deviations)
        total = xp.sum(xp.where(missing, 0, squares), dtype=wanted, **options)
        freedom = xp.sum(~missing, **options) - correction
        result = (total / xp.where(freedom > 0, freedom, math.nan)).astype(total.dtype, copy=False)
        result = xp.sqrt(result) if name == "nanstd" else result
    return _as_asked(name, result, dtype, out)


def nanvar(
    a: Operand,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand | None = None,
    correction: float | None = None,
) -> Tensor:
    """The variance of the elements that are not NaN, or NaN unless there are more than `ddof` of them."""
    return _spread("nanvar", a, axis, dtype, out, keepdims, where, mean, ddof, correction)


def nanstd(
    a: Operand,
    axis: Ints | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Operand = True,
    mean: Operand | None = None,
    correction: float | None = None,
) -> Tensor:
    """The square root of `nanvar`."""
    return _spread("nanstd", a, axis, dtype, out, keepdims, where, mean, ddof, correction)


def _running(op: Op, plain: Op, a: Operand, axis: int | None, dtype: DTypeLike | None, out: Any) -> Tensor:
    a = _operand(a)
    a = xp.reshape(a, -1) if axis is None or not a.ndim else a
    along, dtype = one_axis(as_axis(axis) or 0, a.ndim), _accumulator(dtype, a, out)
    result = apply(op if _may_have_nans(a) else plain, a, axis=along, dtype=dtype, include_initial=False)
    return stored(op.name, result, out)


def nancumsum(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
    """The running sum along an axis, or along the flattened tensor, with NaNs counted as 0."""
    return _running(ops.nancumsum, reductions.cumulative_sum, a, axis, dtype, out)


def nancumprod(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
    """The running product along an axis, or along the flattened tensor, with NaNs counted as 1."""
    return _running(ops.nancumprod, reductions.cumulative_prod, a, axis, dtype, out)
