"""NumPy's parameters for the makers of the standard. With `like=`, they get that tensor's `device`."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import DeviceLike, Ints, as_dtype
from farhand._numpy.arranging.arrays import memory_order, ndim, placed
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor


def zeros(shape: Ints, dtype: DTypeLike | None = None, order: str = "C", *, device: DeviceLike | None = None) -> Tensor:
    memory_order("zeros", order)
    return xp.zeros(shape, dtype=dtype, device=device)


def ones(shape: Ints, dtype: DTypeLike | None = None, order: str = "C", *, device: DeviceLike | None = None) -> Tensor:
    return full(shape, 1, as_dtype(dtype), order, device=device)


def full(
    shape: Ints,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    order: str = "C",
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    memory_order("full", order)
    if not ndim(fill_value):
        return xp.full(shape, fill_value, dtype=dtype, device=device)
    with placed(device):
        return xp.broadcast_to(xp.asarray(fill_value, dtype=dtype, device=device), shape).copy()


def eye(
    N: int,
    M: int | None = None,
    k: int = 0,
    dtype: DTypeLike = float,
    order: str = "C",
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    memory_order("eye", order)
    return xp.eye(N, M, k=k, dtype=dtype, device=device)


def arange(
    start: float = 0,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    return xp.arange(start, stop, step, dtype=dtype, device=device)


def full_like(
    a: Any,
    fill_value: Operand,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    memory_order("full_like", order)
    if shape is None and not ndim(fill_value):
        return xp.full_like(a, fill_value, dtype=dtype, device=device)
    return full(a.shape if shape is None else shape, fill_value, as_dtype(dtype, a.dtype), device=device or a.device)


def zeros_like(
    a: Any,
    dtype: DTypeLike | None = None,
    order: str = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: DeviceLike | None = None,
) -> Tensor:
    memory_order("zeros_like", order)
    if shape is None:
        return xp.zeros_like(a, dtype=dtype, device=device)
    return zeros(shape, as_dtype(dtype, a.dtype), device=device or a.device)


def ones_like(a: Any, *arguments: Any, **options: Any) -> Tensor:
    return full_like(a, 1, *arguments, **options)
