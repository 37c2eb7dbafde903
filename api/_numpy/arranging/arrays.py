"""Converting to tensors, copying them, and asking for their shapes."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import DeviceLike, Ints, as_axes, as_tensors
from farhand.client.arrays import nesting
from farhand.client.arrays.apply import copy_of
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor
from farhand.client.dispatch import scope
from farhand.client.dispatch.reading import resolve
from farhand.ops.base import Shape
from farhand.ops.rules import many_axes


def memory_order(name: str, order: str | None) -> str:
    """NumPy's letter for a layout, in upper case."""
    if order is not None and str(order).upper() not in ("C", "F", "A", "K"):
        raise ValueError(f"{name}: order must be 'C', 'F', 'A' or 'K', not {order!r}")
    return "C" if order is None else order.upper()


def with_ndim(x: Tensor, ndim: int) -> Tensor:
    """`x`, with axes of length 1 in front until it has so many."""
    return x if x.ndim >= ndim else xp.reshape(x, (1,) * (ndim - x.ndim) + x.shape)


def placed(device: DeviceLike | None) -> contextlib.AbstractContextManager[Any]:
    """A scope for a maker's several ops, since `device=` outranks the caller's."""
    return contextlib.nullcontext() if device is None else scope.device(device)


def array(
    object: object,
    dtype: DTypeLike | None = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    device: DeviceLike | None = None,
) -> Tensor:
    """A tensor with the content of `object` and at least `ndmin` axes. Unlike `asarray`, it copies by default.

    `order` is accepted, but the worker chooses the layout in memory.
    """
    memory_order("array", order)
    return with_ndim(xp.asarray(object, dtype=dtype, device=device, copy=copy), ndmin)


def asarray(a: object, dtype: DTypeLike | None = None, order: str | None = None, **options: Any) -> Tensor:
    return asanyarray(a, dtype, order, **options)


def asanyarray(
    a: object,
    dtype: DTypeLike | None = None,
    order: str | None = None,
    *,
    device: DeviceLike | None = None,
    copy: bool | None = None,
) -> Tensor:
    """What `asarray` gives, since tensors have no subclasses to keep."""
    return array(a, dtype, copy=copy, order=order, device=device)


def _packed(x: Tensor) -> Tensor:
    """`x` itself if NumPy would have it in C order, and otherwise a copy in that order."""
    known = resolve(anchor_of(x))
    return x if known.strides is None else copy_of(x, order="C")


def ascontiguousarray(a: object, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """A tensor in C order with at least one axis. It is a copy unless `a` is such a tensor already."""
    return _packed(with_ndim(xp.asarray(a, dtype=dtype, device=device), 1))


def asfortranarray(a: object, dtype: DTypeLike | None = None, *, device: DeviceLike | None = None) -> Tensor:
    """A tensor in Fortran order with at least one axis. It is a copy unless `a` is such a tensor already."""
    return _packed(with_ndim(xp.asarray(a, dtype=dtype, device=device), 1).T).T


def copy(a: Operand, order: str | None = "K", subok: bool = False) -> Tensor:
    """A tensor that can be written to independently."""
    return array(a, order=order)


def shape(a: Operand) -> Shape:
    """The length of each axis."""
    if nesting.holds_tensors(a):
        [a] = as_tensors(a)
    return a.shape if isinstance(a, Operators) else np.shape(a)


def ndim(a: Operand) -> int:
    """The number of axes."""
    return len(shape(a))


def size(a: Operand, axis: Ints | None = None) -> int:
    """The number of elements, in all or along the given axes."""
    lengths = shape(a)
    return math.prod([lengths[one] for one in many_axes(as_axes(axis), len(lengths))])
