"""Functions that make tensors."""

from __future__ import annotations

import operator
from typing import Any, Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from farhand._namespace._arguments import DeviceLike, Ints, as_dtype, as_ints, as_tensors, stays
from farhand._namespace.manipulation import broadcast_arrays, permute_dims, reshape
from farhand.client.arrays import windowed
from farhand.client.arrays.apply import adopt, apply, apply_on, copy_of
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.pointer import anchor_of, value_of
from farhand.client.arrays.tensor import Tensor, as_scalar, is_scalar, wrap
from farhand.client.arrays.variable import Variable
from farhand.client.dispatch.reading import resolve
from farhand.client.events.source_lines import here
from farhand.ops import creation as ops
from farhand.ops.base import DType, Op, identity
from farhand.ops.dtypes import astype
from farhand.ops.rules import as_meta
from farhand.ops.strides import slowest_first, strides_of


def asarray(
    obj: object, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor with the content of `obj`. Host data is always copied; a tensor only if something has to change."""
    wanted = None if dtype is None else as_dtype(dtype)
    if isinstance(obj, Variable):
        obj = obj.read()
    if not isinstance(obj, Tensor):
        if copy is False:
            raise ValueError(f"copy=False cannot be met: a tensor never shares memory with a {type(obj).__name__}")
        return adopt(obj, dtype=wanted, device=device)
    same_dtype = wanted is None or wanted == obj.dtype
    if (
        not copy
        and same_dtype
        and stays(obj, device)
        and (copy is False or anchor_of(obj).meta is None or not is_scalar(obj))
    ):
        return obj
    if copy is False:
        change = f"moving from {obj.device} to {device}" if same_dtype else f"converting {obj.dtype} to {wanted}"
        raise ValueError(f"copy=False cannot be met: {change} takes a copy")
    if device is None and not copy and same_dtype:
        device = obj.device
    return as_scalar(copy_of(obj, device) if same_dtype else apply_on(device, astype, obj, dtype=wanted), False)


def zeros(shape: Ints, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor of zeros."""
    return apply_on(device, ops.zeros, shape=as_ints(shape), dtype=as_dtype(dtype))


def empty(shape: Ints, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor to fill in. It holds zeros, since a worker's uninitialized memory could show another client's data."""
    return zeros(shape, dtype=dtype, device=device)


def ones(shape: Ints, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """A tensor of ones."""
    return apply_on(device, ops.full, 1, shape=as_ints(shape), dtype=as_dtype(dtype))


def full(
    shape: Ints, fill_value: Operand, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """A tensor with `fill_value` in every element. One that has axes is stretched to the shape."""
    if _has_axes(fill_value):
        pattern: Any = asarray(fill_value, device=device)
        return cast(Tensor, np.full(shape, pattern, dtype, like=pattern))
    wanted = as_dtype(_dtype_of(fill_value) if dtype is None else dtype)
    return apply_on(device, ops.full, fill_value, shape=as_ints(shape), dtype=wanted)


def _has_axes(value: Any) -> bool:
    """The standard allows only single numbers in some places. For more, NumPy's function is called on tensors."""
    return isinstance(value, list | tuple) or bool(getattr(value, "ndim", 0))


def _dtype_of(value: Any) -> DType:
    if isinstance(value, Operators):
        return value.dtype
    return as_meta(value).dtype if isinstance(value, int) else np.asarray(value).dtype


def _like(x: Operand, dtype: Any, device: DeviceLike | None, other: Ints | None, op: Op, *operands: Operand) -> Tensor:
    like = x if isinstance(x, Tensor | Variable) else None
    model = np.asarray(x) if like is None else like
    shape, wanted = model.shape if other is None else as_ints(other), as_dtype(dtype, model.dtype)
    if like is not None and other is None and (found := windowed.windows_of(anchor_of(like))) is not None:
        return wrap(found.over(value_of(_like(wrap(found.base), wanted, device, None, op, *operands)), here()))
    strides = strides_of(model) if like is None else resolve(anchor_of(like)).strides
    # NumPy keeps the model's order of axes, if there are as many.
    is_ordered = strides and all(strides) and len(strides) == len(shape)
    order = slowest_first(strides) if strides and is_ordered else []
    if order == sorted(order):
        return apply_on(device, op, *operands, like=like, shape=shape, dtype=wanted)
    made = apply_on(device, op, *operands, like=like, shape=tuple([shape[axis] for axis in order]), dtype=wanted)
    return wrap(value_of(permute_dims(made, [order.index(axis) for axis in range(len(shape))])))


def zeros_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, shape: Ints | None = None
) -> Tensor:
    """Zeros, by default with the shape, dtype and device of `x`."""
    return _like(x, dtype, device, shape, ops.zeros)


def empty_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, shape: Ints | None = None
) -> Tensor:
    """A tensor to fill in, by default with the shape, dtype and device of `x`."""
    return _like(x, dtype, device, shape, ops.zeros)


def ones_like(
    x: Operand, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None, shape: Ints | None = None
) -> Tensor:
    """Ones, by default with the shape, dtype and device of `x`."""
    return _like(x, dtype, device, shape, ops.full, 1)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    shape: Ints | None = None,
) -> Tensor:
    """`fill_value` in every element, by default with the shape, dtype and device of `x`."""
    if _has_axes(fill_value):
        where: Any = device
        return cast(Tensor, np.full_like(as_tensors(x)[0], fill_value, dtype, shape=shape, device=where))
    return _like(x, dtype, device, shape, ops.full, fill_value)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """A matrix with ones on diagonal `k` and zeros elsewhere."""
    shape = as_ints((n_rows, n_rows if n_cols is None else n_cols))
    return apply_on(device, ops.eye, shape=shape, k=operator.index(k), dtype=as_dtype(dtype))


def _real(value: Any) -> int | float:
    # Going through NumPy refuses a tensor that a tape is recording, whose gradient would be lost here.
    number = np.asarray(value).item() if isinstance(value, Operators | np.ndarray | np.generic) else value
    if not isinstance(number, int | float):
        raise TypeError(f"arange takes real numbers, not {value!r}")
    return float(number) if isinstance(number, float) else int(number)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> Tensor:
    """The numbers from `start` up to but not including `stop`, or from 0 to `start` if there is no `stop`."""
    start, stop, step = map(_real, (0, start, step) if stop is None else (start, stop, step))
    wanted = as_dtype(dtype, np.result_type(np.int64, start, stop, step))
    return apply_on(device, ops.arange, start=start, stop=stop, step=step, dtype=wanted)


def linspace(
    start: complex | Operators,
    stop: complex | Operators,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`. If those have axes, the numbers lie along a new first one."""
    if _has_axes(start) or _has_axes(stop):
        given: list[Any] = [asarray(end, device=device) if _has_axes(end) else end for end in (start, stop)]
        options: dict[str, Any] = {"endpoint": endpoint, "dtype": dtype, "device": device}
        return cast(Tensor, np.linspace(given[0], given[1], num, **options))
    ends = [end.dtype if isinstance(end, Operators) else end for end in (start, stop)]
    wanted = as_dtype(dtype, np.result_type(*ends, 1.0))
    return apply_on(device, ops.linspace, start, stop, num=operator.index(num), dtype=wanted, endpoint=bool(endpoint))


def meshgrid(*arrays: Operand, indexing: Literal["xy", "ij"] = "xy") -> tuple[Tensor, ...]:
    """Coordinate grids from coordinate vectors."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [reshape(x, (-1,) + (1,) * (len(arrays) - 1 - axis)) for x, axis in zip(arrays, axes, strict=True)]
    return tuple(apply(identity, grid) for grid in broadcast_arrays(*lines))


def tril(x: Operand, /, *, k: int = 0) -> Tensor:
    """`x` with zeros above diagonal `k`."""
    return apply(ops.tril, x, k=operator.index(k))


def triu(x: Operand, /, *, k: int = 0) -> Tensor:
    """`x` with zeros below diagonal `k`."""
    return apply(ops.triu, x, k=operator.index(k))
