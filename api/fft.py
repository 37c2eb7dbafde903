"""Discrete Fourier transforms.

`n`, or `s` for several axes, is the length of the signal, which is cut or padded with zeros to fit. `norm` says which
direction is divided by that length; with "ortho", both are divided by its square root.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import DeviceLike, Ints, as_axis, as_dtype, as_ints
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.client.dispatch import scope
from farhand.ops import fft as ops
from farhand.ops.base import Op
from farhand.ops.rules import one_axis

__all__ = [
    "fft",
    "fft2",
    "fftfreq",
    "fftn",
    "fftshift",
    "hfft",
    "ifft",
    "ifft2",
    "ifftn",
    "ifftshift",
    "ihfft",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftfreq",
    "rfftn",
]

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_Ints: TypeAlias = Sequence[int] | None
_Step: TypeAlias = tuple[int | None, int]  # A length and an axis.

_OPPOSITE: dict[_Norm, _Norm] = {None: "forward", "backward": "forward", "forward": "backward"}


def _along(op: Op, x: Operand, n: int | None, axis: int, norm: _Norm) -> Tensor:
    return apply(op, x, n=as_axis(n), axis=operator.index(axis), norm="backward" if norm is None else norm)


def fft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The transform along one axis."""
    return _along(ops.fft, x, n, axis, norm)


def ifft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The inverse of `fft`."""
    return _along(ops.ifft, x, n, axis, norm)


def rfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The transform of a real signal, without the negative frequencies."""
    return _along(ops.rfft, x, n, axis, norm)


def irfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The inverse of `rfft`. Without `n`, the signal's length is taken to be even."""
    return _along(ops.irfft, x, n, axis, norm)


def hfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The real transform of a signal with Hermitian symmetry, from its first half."""
    return irfft(xp.conj(x), n=n, axis=axis, norm=_OPPOSITE.get(norm, norm))


def ihfft(x: Operand, /, n: int | None = None, axis: int = -1, norm: _Norm = "backward") -> Tensor:
    """The inverse of `hfft`."""
    return xp.conj(rfft(x, n=n, axis=axis, norm=_OPPOSITE.get(norm, norm)))


def _steps(name: str, x: Tensor, s: _Ints, axes: _Ints, *, real: bool = False) -> list[_Step]:
    if axes is None:
        axes = range(-(x.ndim if s is None else len(s)), 0)
    axes = [one_axis(axis, x.ndim) for axis in as_ints(axes)]
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s is {tuple(s)}, but it must have one length for each of the axes {tuple(axes)}")
    if real and not axes:
        raise IndexError(f"{name} needs at least one axis to transform")
    if s is None:
        return [(None, axis) for axis in axes]
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(as_ints(s), axes, strict=True)]


def _each(op: Op, x: Tensor, steps: list[_Step], norm: _Norm) -> Tensor:
    for n, axis in steps:
        x = _along(op, x, n, axis, norm)
    return x


def fftn(x: Operand, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
    """The transform along several axes, by default all."""
    x = xp.asarray(x)
    return _each(ops.fft, x, _steps("fftn", x, s, axes)[::-1], norm)


def ifftn(x: Operand, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
    """The inverse of `fftn`."""
    x = xp.asarray(x)
    return _each(ops.ifft, x, _steps("ifftn", x, s, axes)[::-1], norm)


def rfftn(x: Operand, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
    """The transform of a real signal along several axes, without the negative frequencies of the last."""
    x = xp.asarray(x)
    *others, last = _steps("rfftn", x, s, axes, real=True)
    others = [(x.shape[axis] if n is None else n, axis) for n, axis in others]  # The last may be among them.
    return _each(ops.fft, _along(ops.rfft, x, *last, norm), others[::-1], norm)


def irfftn(x: Operand, /, s: _Ints = None, axes: _Ints = None, norm: _Norm = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    x = xp.asarray(x)
    *others, last = _steps("irfftn", x, s, axes, real=True)
    return _along(ops.irfft, _each(ops.ifft, x, others, norm), *last, norm)


def fft2(a: Operand, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> Tensor:
    """The transform along two axes, by default the last."""
    return fftn(a, s=s, axes=axes, norm=norm)


def ifft2(a: Operand, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> Tensor:
    """The inverse of `fft2`."""
    return ifftn(a, s=s, axes=axes, norm=norm)


def rfft2(a: Operand, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> Tensor:
    """The transform of a real signal along two axes, without the negative frequencies of the second."""
    return rfftn(a, s=s, axes=axes, norm=norm)


def irfft2(a: Operand, s: _Ints = None, axes: _Ints = (-2, -1), norm: _Norm = None) -> Tensor:
    """The inverse of `rfft2`."""
    return irfftn(a, s=s, axes=axes, norm=norm)


def _frequencies(n: int, d: float, dtype: DTypeLike | None, device: DeviceLike | None, *, negative: bool) -> Tensor:
    if not isinstance(n, int | np.integer) or n < 0:
        raise ValueError(f"the number of samples must be a positive integer, not {n!r}")
    if (wanted := as_dtype(dtype)).kind != "f":
        raise TypeError(f"frequencies need a real floating dtype, not {wanted}")
    n, spacing = int(n), 1.0 / (n * d)
    cycles = xp.arange(n if negative else n // 2 + 1, device=device)
    with scope.device(cycles.device):  # `device=` outranks the caller's scope.
        if negative:
            cycles = (cycles + n // 2) % n - n // 2
        return xp.astype(cycles * spacing, wanted, copy=False)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that are `d` apart."""
    return _frequencies(n, d, dtype, device, negative=True)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> Tensor:
    """The frequency of each term of `rfft`, for `n` samples that are `d` apart."""
    return _frequencies(n, d, dtype, device, negative=False)


def _shift(x: Operand, axes: Ints | None, direction: int) -> Tensor:
    x = xp.asarray(x)
    axes = tuple(range(x.ndim)) if axes is None else as_ints(axes)
    return xp.roll(x, tuple([direction * (x.shape[one_axis(axis, x.ndim)] // 2) for axis in axes]), axis=axes)


def fftshift(x: Operand, /, axes: Ints | None = None) -> Tensor:
    """Moves the zero frequency to the middle of the given axes, or of all."""
    return _shift(x, axes, 1)


def ifftshift(x: Operand, /, axes: Ints | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)
