"""Views with other axes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from numpy.exceptions import AxisError

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_ints, as_tensors
from farhand._numpy.arranging.arrays import memory_order, with_ndim
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import many_axes, one_axis


def transpose(a: Operand, axes: Ints | None = None) -> Tensor:
    """A view with the axes in the given order, or reversed if none is given."""
    [x] = as_tensors(a)
    return x.transpose(None if axes is None else as_ints(axes))


def swapaxes(a: Operand, axis1: int, axis2: int) -> Tensor:
    """A view in which two axes have changed places."""
    [x] = as_tensors(a)
    return x.swapaxes(*[one_axis(operator.index(axis), x.ndim) for axis in (axis1, axis2)])


def rollaxis(a: Operand, axis: int, start: int = 0) -> Tensor:
    """A view in which `axis` has moved to just before the one that was at `start`."""
    [x] = as_tensors(a)
    axis = one_axis(operator.index(axis), x.ndim)
    if not -x.ndim <= start <= x.ndim:
        raise AxisError(f"rollaxis: start must be from {-x.ndim} to {x.ndim} for shape {x.shape}, not {start}")
    before = start + x.ndim if start < 0 else start
    return xp.moveaxis(x, axis, before - (axis < before))


def _is_by_columns(name: str, x: Tensor, order: str | None) -> bool:
    letter = memory_order(name, order)
    if letter in "AK" and sum(length > 1 for length in x.shape) > 1:
        raise ValueError(
            f"{name}: order={order!r} goes by the layout in memory, which a worker chooses; use 'C' or 'F'"
        )
    return letter == "F"


def ravel(a: Operand, order: str | None = "C") -> Tensor:
    """A one-dimensional view, row by row, or with `order="F"` column by column."""
    [x] = as_tensors(a)
    return (x.T if _is_by_columns("ravel", x, order) else x).ravel()


def reshape(a: Operand, /, shape: Ints, order: str | None = "C", *, copy: bool | None = None) -> Tensor:
    [x] = as_tensors(a)
    if _is_by_columns("reshape", x, order):
        return xp.reshape(x.T, as_ints(shape)[::-1], copy=copy).T
    return xp.reshape(x, shape, copy=copy)


def with_depth(x: Tensor) -> Tensor:
    """A vector becomes one row and a matrix one layer of an image, whose channels come last."""
    return x if x.ndim > 2 else with_ndim(x, 2)[..., None]


def _each(change: Callable[[Tensor], Tensor], arrays: tuple[Operand, ...]) -> Any:
    results = tuple([change(x) for x in as_tensors(*arrays)])
    return results[0] if len(results) == 1 else results


def atleast_1d(*arys: Operand) -> Any:
    """Each argument with at least one axis. Several give a tuple."""
    return _each(lambda x: with_ndim(x, 1), arys)


def atleast_2d(*arys: Operand) -> Any:
    """Each argument with at least two axes, where a vector becomes a row. Several give a tuple."""
    return _each(lambda x: with_ndim(x, 2), arys)


def atleast_3d(*arys: Operand) -> Any:
    """Each argument with at least three axes: `(N,)` becomes `(1, N, 1)`, and `(M, N)` becomes `(M, N, 1)`."""
    return _each(with_depth, arys)


def _flipped(name: str, m: Operand, axis: int) -> Tensor:
    [x] = as_tensors(m)
    if x.ndim <= axis:
        raise ValueError(f"{name} reverses axis {axis}, which shape {x.shape} lacks")
    return xp.flip(x, axis=axis)


def flipud(m: Operand) -> Tensor:
    """A view with the rows in reverse order."""
    return _flipped("flipud", m, 0)


def fliplr(m: Operand) -> Tensor:
    """A view with the columns in reverse order."""
    return _flipped("fliplr", m, 1)


def rot90(m: Operand, k: int = 1, axes: Ints = (0, 1)) -> Tensor:
    """A view that is turned by `k` right angles, from the first of `axes` towards the second."""
    [x] = as_tensors(m)
    if len(pair := as_ints(axes)) != 2:
        raise ValueError(f"rot90 turns in a plane, which takes two axes, not {axes}")
    first, second = many_axes(pair, x.ndim)
    turns = operator.index(k) % 4
    flipped = xp.flip(x, axis=((), (second,), (first, second), (first,))[turns])
    return flipped.swapaxes(first, second) if turns % 2 else flipped
