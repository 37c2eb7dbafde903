"""The dtypes, which are NumPy's own, and the functions on them. Only `astype` involves a worker."""

from __future__ import annotations

import builtins
import functools
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand._namespace._arguments import DeviceLike, as_dtype, stays
from farhand.client.arrays.apply import apply_on, copy_of
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor, as_scalar, is_scalar
from farhand.ops import dtypes as ops
from farhand.ops.base import DType

bool = np.bool
int8 = np.int8
int16 = np.int16
int32 = np.int32
int64 = np.int64
uint8 = np.uint8
uint16 = np.uint16
uint32 = np.uint32
uint64 = np.uint64
float16 = np.float16
float32 = np.float32
float64 = np.float64
complex64 = np.complex64
complex128 = np.complex128


def _dtype_if_array(x: object) -> Any:
    return x.dtype if isinstance(x, Operators | np.ndarray) else x


def astype(x: Operand, dtype: DTypeLike, /, *, copy: builtins.bool = True, device: DeviceLike | None = None) -> Tensor:
    """`x` converted to `dtype`. With `copy=False`, `x` itself if there is nothing to change."""
    wanted = as_dtype(dtype)
    if not copy and isinstance(x, Tensor) and x.dtype == wanted and stays(x, device):
        return x
    if isinstance(x, Tensor) and x.dtype == wanted == bool and anchor_of(x).meta and not anchor_of(x).windows:
        return copy_of(x, device)  # Libraries do this to each mask, and an op would end the chain that is fused.
    result = apply_on(device, ops.astype, x, dtype=wanted)
    return result if anchor_of(result).meta is None else as_scalar(result, is_scalar(x) or isinstance(x, np.generic))


def can_cast(from_: DTypeLike | Operators, to: DTypeLike, /) -> builtins.bool:
    """Whether type promotion can turn the first dtype into the second."""
    return np.can_cast(_dtype_if_array(from_), to)


@dataclass(frozen=True)
class FloatInfo:
    """The standard's fields, then NumPy's best-known ones. They are Python numbers, so they change no dtype."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType
    tiny: float
    smallest_subnormal: float
    epsneg: float
    resolution: float
    precision: int
    nmant: int
    minexp: int
    maxexp: int


@functools.cache
def _float_info(dtype: DType) -> FloatInfo:
    info = np.finfo(dtype)
    values = [getattr(info, field.name) for field in fields(FloatInfo)]
    return FloatInfo(*[value.item() if isinstance(value, np.generic) else value for value in values])


def finfo(type: DTypeLike | Operators, /) -> FloatInfo:
    """The limits of a floating-point dtype, or of each part of a complex one."""
    return _float_info(np.finfo(_dtype_if_array(type)).dtype)


def iinfo(type: DTypeLike | Operators, /) -> np.iinfo[Any]:
    """The limits of an integer dtype."""
    return np.iinfo(_dtype_if_array(type))


def isdtype(dtype: DType | type, kind: DTypeLike | tuple[DTypeLike, ...]) -> builtins.bool:
    """Whether `dtype` is of a kind, such as "integral" or "real floating", or of any in a tuple of kinds."""
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> DType:
    """The dtype that type promotion gives."""
    return np.result_type(*map(_dtype_if_array, arrays_and_dtypes))
