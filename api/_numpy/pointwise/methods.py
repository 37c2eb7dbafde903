"""The methods of ufuncs. What NumPy would refuse, and which dtype it would give, is found by trying it on a sample."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand import _namespace as xp
from farhand._namespace._arguments import as_axes, as_dtype, as_tensors
from farhand._numpy.pointwise import calls, outputs
from farhand.client.arrays.apply import apply
from farhand.client.arrays.array import Array
from farhand.client.arrays.indexing import parse_key
from farhand.client.arrays.interop import CURE
from farhand.client.arrays.tensor import Tensor, as_scalar, is_view, write_at
from farhand.client.arrays.variable import Variable
from farhand.ops import elementwise
from farhand.ops.base import DType
from farhand.ops.extended import pointwise_methods as ops
from farhand.ops.indexing import ARRAY
from farhand.ops.rules import many_axes, one, one_axis, stretches

ABSENT: Any = object()  # For `initial`, where None has a meaning of its own.

# Ops of their own, which fuse and have quicker gradients.
_REDUCTIONS: dict[np.ufunc, Callable[..., Tensor]] = {
    np.add: xp.sum,
    np.multiply: xp.prod,
    np.maximum: xp.max,
    np.minimum: xp.min,
    np.logical_and: xp.all,
    np.logical_or: xp.any,
}
_SCANS: dict[np.ufunc, Callable[..., Tensor]] = {np.add: xp.cumulative_sum, np.multiply: xp.cumulative_prod}


def _sample(x: Tensor) -> NDArray[Any]:
    return np.ones([min(n, 1) for n in x.shape], x.dtype)


def _tried(ufunc: np.ufunc, method: str, x: Tensor, *arguments: Any, dtype: Any, out: Any, **options: Any) -> DType:
    """The dtype that the method works in."""
    if dtype is None and isinstance(out := outputs.only(out), Array | np.ndarray) and ufunc.nin == 2 == ufunc.nout + 1:
        dtype = ufunc.resolve_dtypes((out.dtype, x.dtype, None), casting="unsafe", reduction=True)[0]
    with np.errstate(all="ignore"):
        found = getattr(ufunc, method)(_sample(x), *arguments, dtype=dtype, **options)
    _check_runs(ufunc, method)
    return as_dtype(np.asarray(found).dtype)


def _check_runs(ufunc: np.ufunc, method: str) -> None:
    if ufunc not in elementwise.UFUNCS or (ufunc is np.ldexp and method != "at"):  # Its two dtypes always differ.
        raise TypeError(f"the NumPy ufunc {ufunc.__name__}.{method} does not run on tensors; {CURE}")


def _in_any_order(ufunc: np.ufunc, x: Tensor, axes: tuple[int, ...], dtype: DType, keepdims: bool) -> Tensor:
    if ufunc in _SCANS:
        return _REDUCTIONS[ufunc](x, axis=axes, dtype=dtype, keepdims=keepdims)
    if ufunc in _REDUCTIONS:
        return _REDUCTIONS[ufunc](x.astype(dtype, copy=False), axis=axes, keepdims=keepdims)
    return apply(ops.reduce, x.astype(dtype, copy=False), ufunc=ufunc.__name__, axis=axes, keepdims=keepdims)


def _in_order(ufunc: np.ufunc, x: Tensor, axis: int, start: Tensor, mask: Tensor | None) -> Tensor:
    """From `start`, along one axis, which is kept."""
    first = xp.broadcast_to(start, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    if mask is None:
        return apply(ops.reduce, xp.concat([first, x], axis=axis), ufunc=ufunc.__name__, axis=(axis,), keepdims=True)
    # Each line has a place for its result, and another for the elements that it leaves out.
    places = xp.arange(first.size, device=x.device).reshape(first.shape)
    found = xp.broadcast_to(start, (2 * first.size,)).copy()
    at(ufunc, found, xp.broadcast_to(2 * places + ~mask, x.shape), xp.where(mask, x, x.dtype.type(1)))
    return found[::2].reshape(first.shape).copy()


def reduce(
    ufunc: np.ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = ABSENT,
    where: Any = True,
) -> Any:
    name, keepdims, axis = f"{ufunc.__name__}.reduce", bool(keepdims), as_axes(axis)
    x, *others = as_tensors(array, *[each for each in (initial, where) if isinstance(each, Array)])
    mask = None if where is True else outputs.as_mask(name, others[-1] if isinstance(where, Array) else where, x)
    if mask is not None and not stretches(mask.shape, x.shape):
        raise ValueError(f"{name}: where= has shape {mask.shape}, which does not fit the shape {x.shape}")
    options = {} if initial is ABSENT else {"initial": _sample(others[0]) if isinstance(initial, Array) else initial}
    dtype = _tried(ufunc, "reduce", x, axis, dtype=dtype, out=out, where=mask is None or np.ones((), bool), **options)
    axes = many_axes(axis, x.ndim) if x.ndim else ()
    start = None
    if initial is not ABSENT and initial is not None:
        given = others[0] if isinstance(initial, Array) else np.array(np.asarray(initial).item(), dtype)
        start = as_tensors(x, given)[1].astype(dtype, copy=False)
    shape = tuple([1 if at in axes else n for at, n in enumerate(x.shape) if keepdims or at not in axes])
    if start is not None and not x.size:
        result = xp.broadcast_to(start, shape).copy()
    elif start is not None and ufunc not in ops.ASSOCIATIVE:
        lines = x.astype(dtype, copy=False)
        found = _in_order(ufunc, lines if axes else lines[None], axes[0] if axes else 0, start, mask)
        result = found.reshape(shape)
    else:
        if mask is not None:
            neutral = start if ufunc in ops.IDEMPOTENT else np.array(ufunc.identity).astype(dtype)[()]
            x = xp.where(mask, x.astype(dtype, copy=False), neutral)  # type: ignore[arg-type]
        result = _in_any_order(ufunc, x, axes, dtype, keepdims)
        result = result if start is None else calls.call(ufunc, start, result)
    return outputs.stored(name, as_scalar(result), out)


def _one_axis(axis: Any, ndim: int) -> int:
    """Of what NumPy has accepted, which may be a tuple of one, or None for a vector."""
    return one_axis(operator.index(axis[0] if isinstance(axis, tuple) else axis or 0), ndim)


def accumulate(ufunc: np.ufunc, array: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    [x] = as_tensors(array)
    dtype, axis = _tried(ufunc, "accumulate", x, axis, dtype=dtype, out=out), _one_axis(axis, x.ndim)
    if ufunc in _SCANS:
        result = _SCANS[ufunc](x, axis=axis, dtype=dtype)
    else:
        result = apply(ops.accumulate, x.astype(dtype, copy=False), ufunc=ufunc.__name__, axis=axis)
    return outputs.stored(f"{ufunc.__name__}.accumulate", result, out)


def reduceat(ufunc: np.ufunc, array: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None) -> Any:
    name = f"{ufunc.__name__}.reduceat"
    x, starts = as_tensors(array, calls.as_indices(name, indices))
    if starts.ndim != 1:
        raise ValueError(f"{name} needs a vector of indices, not shape {starts.shape}")
    dtype, axis = _tried(ufunc, "reduceat", x, [], axis, dtype=dtype, out=out), _one_axis(axis, x.ndim)
    result = apply(ops.reduceat, x.astype(dtype, copy=False), starts, ufunc=ufunc.__name__, axis=axis)
    return outputs.stored(name, result, out)


def outer(ufunc: np.ufunc, A: Any, B: Any, /, **options: Any) -> Any:
    if ufunc.nin != 2 or ufunc.signature is not None:
        kind = ValueError if ufunc.nin != 2 else TypeError
        raise kind(f"{ufunc.__name__} has no outer, which needs a function of two elements")
    left, right = as_tensors(A, B)
    return calls.call(ufunc, left[(..., *[None] * right.ndim)], right, **options)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any = None, /) -> None:
    name = f"{ufunc.__name__}.at"
    outputs.check_target(name, a)
    given = [] if b is None else [calls.as_array(b)]
    given = [x if isinstance(x, Tensor) else np.asarray(x) for x in given]
    with np.errstate(all="ignore"):
        ufunc.at(np.ones(1, a.dtype), [0], *[one(x.dtype) for x in given])
    if isinstance(a, np.ndarray):  # It is the client's, so the rest is fetched.
        parts = indices if isinstance(indices, tuple) else (indices,)
        key = tuple([np.asarray(part) if isinstance(part, Array) else part for part in parts])
        return ops.change_at(ufunc, a, key, np.asarray(given[0]) if given else None)
    _check_runs(ufunc, "at")
    key, arrays = parse_key(indices)
    if given and ufunc.resolve_dtypes((a.dtype, given[0].dtype, None))[:2] == (a.dtype, a.dtype):
        given = [given[0].astype(a.dtype, copy=False)]  # NumPy is many times quicker when it need not convert.
    if not arrays:  # No element is named twice.
        part = a[indices]
        if given and not stretches(given[0].shape, part.shape):
            raise ValueError(f"{name}: values of shape {given[0].shape} do not fit a selection of shape {part.shape}")
        a[indices] = calls.call(ufunc, part, *given).astype(a.dtype, copy=False)
    elif isinstance(a, Variable) and ufunc is np.add and key == (ARRAY,) and _are_rows(a, arrays[0], given[0]):
        a.scatter_add(arrays[0], given[0])
    else:
        target = a if isinstance(a, Tensor) and not is_view(a) else a.copy()
        write_at(target, ops.at, given[0] if given else np.False_, key, arrays, ufunc=ufunc.__name__)
        if target is not a:
            a[...] = target
    return None


def _are_rows(a: Variable, rows: Any, values: Any) -> bool:
    return bool(rows.dtype.kind != "b" and values.dtype == a.dtype)
