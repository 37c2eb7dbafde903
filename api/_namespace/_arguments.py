"""Puts the many ways of spelling an axis, a shape or a dtype into the one form that ops take as attributes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from farhand.client.arrays.apply import adopt
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.variable import Variable
from farhand.cluster.specs.device import Device, matches
from farhand.ops.base import DType

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
DeviceLike: TypeAlias = Device | str

_CODES = "?bBhHiIlLqQefdFD"  # Every bool and number but long double, whose layout differs between machines.


def as_ints(value: Ints) -> tuple[int, ...]:
    """One integer or a sequence of them, as a tuple."""
    if type(value) is tuple or isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0:
        return tuple(map(operator.index, value))  # type: ignore[arg-type]
    return (operator.index(value),)


def as_axis(axis: SupportsIndex | None) -> int | None:
    return None if axis is None else operator.index(axis)


def as_axes(axis: Ints | None) -> int | tuple[int, ...] | None:
    return axis if axis is None or type(axis) is int else as_ints(axis)


def as_dtype(dtype: DTypeLike | None, default: Any = np.float64) -> DType:
    """A dtype that a tensor can have, in native byte order."""
    result = np.dtype(default if dtype is None else dtype)
    if result.char not in _CODES:
        raise TypeError(f"a tensor cannot have dtype {result}; use a bool, integer, float or complex dtype")
    return result if result.isnative else result.newbyteorder("=")


def stays(x: Tensor, device: DeviceLike | None) -> bool:
    """Whether `device=` leaves `x` where it is."""
    return device is None or matches(Device(device), x.device)


def as_tensors(*operands: Operand) -> list[Tensor]:
    """The operands of a function that is composed of several ops.

    Each variable is read once, so that all of the ops see one value. Host data follows the first tensor.
    """
    given = [x.read() if isinstance(x, Variable) else x for x in operands]
    device = next((x.device for x in given if isinstance(x, Tensor)), None)
    return [x if isinstance(x, Tensor) else adopt(x, device=device) for x in given]


def along(axis: int, start: int | None, stop: int | None) -> tuple[slice, ...]:
    """The key that slices one axis, which is counted from the front."""
    return (*[slice(None)] * axis, slice(start, stop))
