"""Functions that change their first argument. Where that is a NumPy array, the other arguments are fetched."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from farhand import _namespace as xp
from farhand._guards import guarded
from farhand._namespace._arguments import as_tensors
from farhand._numpy.pointwise import calls, choosing, outputs
from farhand.client.arrays import nesting
from farhand.client.arrays.apply import adopt, apply
from farhand.client.arrays.array import Array
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.extended import pointwise as ops
from farhand.ops.rules import one_axis, stretches

_P = ParamSpec("_P")


def _writing(function: Callable[_P, None]) -> Callable[_P, None]:
    first = function.__code__.co_varnames[0]

    def fetched(x: Any) -> Any:
        return np.asarray(x) if isinstance(x, Array) or nesting.holds_tensors(x) else x

    @functools.wraps(function)
    def checked(*arguments: _P.args, **options: _P.kwargs) -> None:
        target = arguments[0] if arguments else options.get(first)
        outputs.check_target(function.__name__, target)
        if isinstance(target, np.ndarray):
            getattr(np, function.__name__)(*map(fetched, arguments), **{key: fetched(x) for key, x in options.items()})
        else:
            function(*arguments, **options)

    return checked


def _beside(target: Any, x: Any, dtype: Any = None) -> Tensor:
    """Host data goes to the target's device, and straight into `dtype`, so that no integer is rounded or wrapped."""
    if not isinstance(x, Array):
        return adopt(x, dtype=dtype, device=target.device)
    [given] = as_tensors(x)
    return given if dtype is None else given.astype(dtype, copy=False)


def _cycled(values: Tensor, count: int) -> Tensor:
    """So many elements, from the start again as often as needed. One alone is left to be broadcast."""
    flat = values.reshape(-1)
    if flat.size == 1:
        return flat.reshape(())
    return flat[:count] if count <= flat.size else xp.tile(flat, (-(-count // flat.size),))[:count]


def _put_flat(a: Any, places: Tensor, values: Tensor) -> None:
    """`a.flat[places] = values`, for places that count from the front and are in bounds."""
    if not a.ndim:
        single = a.reshape(1).copy()
        single[places] = values
        a[...] = single[0]
        return
    key = []
    for length in a.shape[:0:-1]:
        rest = places // length
        key.append(places - rest * length)  # NumPy's remainder takes several times as long.
        places = rest
    a[(places, *key[::-1])] = values


def _flat_mask(name: str, a: Any, mask: Operand) -> Tensor:
    given = _beside(a, mask, bool)
    if given.size != a.size:
        raise ValueError(f"{name} needs a mask of the array's size, but the shapes are {given.shape} and {a.shape}")
    return given.reshape(a.shape)


def _safe_values(name: str, a: Any, values: Operand) -> Tensor:
    if isinstance(values, Array | np.ndarray):
        outputs.check_cast(name, values.dtype, a.dtype, "safe")
    return _beside(a, values, a.dtype)


@_writing
def copyto(dst: Any, src: Operand, casting: str = "same_kind", where: Operand = True) -> None:
    """Writes `src` into `dst` where `where` holds. Both broadcast to its shape."""
    if type(src) in (int, float, complex):
        np.copyto(converted := np.empty((), dst.dtype), src, casting)  # type: ignore[arg-type]
        src = converted
    values = _beside(dst, src)
    outputs.check_cast("copyto", values.dtype, dst.dtype, casting)
    if (extra := values.ndim - dst.ndim) > 0 and values.shape[:extra] == (1,) * extra:
        values = values.reshape(values.shape[extra:])
    mask = None if where is True else outputs.as_mask("copyto", where, values)
    for shape in (values.shape, () if mask is None else mask.shape):
        if not stretches(shape, dst.shape):
            raise ValueError(f"copyto: shape {shape} cannot be broadcast to the target's, {dst.shape}")
    outputs.write(dst, values, mask)


@_writing
def put(a: Any, ind: Operand, v: Operand, mode: str = "raise") -> None:
    """`a.flat[ind] = v`, with `v` repeated as needed. The last write to a place wins.

    An index out of bounds is wrapped or clipped if `mode` says so, and is otherwise reported when `a` is read.
    """
    places = choosing.in_range("put", _beside(a, calls.as_indices("put", ind)).reshape(-1), a.size, mode)
    values = _beside(a, v, a.dtype)
    if places.size and values.size:
        _put_flat(a, apply(ops.within, places, length=a.size), _cycled(values, places.size))


@_writing
def putmask(a: Any, /, mask: Operand, values: Operand) -> None:
    """Where `mask` holds, writes the element that `values` has at the same flat place, repeated as needed."""
    chosen, given = _flat_mask("putmask", a, mask), _safe_values("putmask", a, values)
    if a.size and given.size:
        given = given if given.shape == a.shape else _cycled(given, a.size)
        outputs.write(a, given.reshape(a.shape) if given.ndim else given, chosen)


@_writing
def place(arr: Any, mask: Operand, vals: Operand) -> None:
    """Where `mask` holds, writes the elements of `vals` one after another, repeated as needed."""
    chosen, given = _flat_mask("place", arr, mask), _safe_values("place", arr, vals).reshape(-1)
    if not given.size:
        problem = "place: there are no values to insert, but the mask picks some elements"
        arr[...] = guarded(as_tensors(arr)[0], ~chosen, problem)
    elif given.size == 1:
        outputs.write(arr, given[0], chosen)
    else:
        outputs.write(arr, xp.take(given, (chosen.cumsum() - 1) % given.size).reshape(arr.shape), chosen)


@_writing
def put_along_axis(arr: Any, indices: Operand, values: Operand, axis: int | None) -> None:
    """Writes `values` to the elements that `take_along_axis` reads. With no axis, `indices` are flat places."""
    places, axis = _beside(arr, indices), None if axis is None else one_axis(operator.index(axis), arr.ndim)
    if places.dtype.kind not in "iu" and (axis is not None or places.ndim == 1):
        raise IndexError(f"put_along_axis needs integer indices, not {places.dtype}")
    if places.ndim != (1 if axis is None else arr.ndim):
        raise ValueError(f"put_along_axis: indices of shape {places.shape} do not suit shape {arr.shape}, axis {axis}")
    if axis is None:
        places = apply(ops.within, places.astype(np.int64, copy=False), length=arr.size)
        return _put_flat(arr, places, _beside(arr, values, arr.dtype))
    key = [xp.arange(n, device=arr.device)[(..., *[None] * (arr.ndim - 1 - at))] for at, n in enumerate(arr.shape)]
    arr[(*key[:axis], places, *key[axis + 1 :])] = values
    return None


@_writing
def fill_diagonal(a: Any, val: Operand, wrap: bool = False) -> None:
    """Writes `val` along the diagonal, repeated as needed. With `wrap`, a tall matrix's diagonal starts again."""
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError(f"fill_diagonal needs a matrix, or more axes of one length, not shape {a.shape}")
    values = _beside(a, val, a.dtype)
    if not a.size or not values.size:
        return
    if wrap and a.ndim == 2:
        places = xp.arange(0, a.size, a.shape[1] + 1, device=a.device)
        _put_flat(a, places, _cycled(values, places.size))
    else:
        a[(xp.arange(min(a.shape), device=a.device),) * a.ndim] = _cycled(values, min(a.shape))
