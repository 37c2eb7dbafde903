"""Convolutions of vectors, and the windows that taper a signal."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import DeviceLike, as_tensors
from farhand._numpy.arranging.arrays import placed, with_ndim
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.extended.arranging_signals import sliding_dot


def _vectors(name: str, a: Operand, v: Operand, ndim: int) -> list[Tensor]:
    pair = [with_ndim(x, ndim) for x in as_tensors(a, v)]
    if any(x.ndim != 1 or not x.size for x in pair):
        raise ValueError(f"{name} takes two vectors that are not empty, not shapes {pair[0].shape} and {pair[1].shape}")
    return pair


def _slid(name: str, a: Tensor, v: Tensor, mode: str, *, leans_late: bool = False) -> Tensor:
    """The convolution, with the shorter vector as the kernel. An even kernel has two middles, for mode "same"."""
    signal, kernel = (v, a) if len(v) > len(a) else (a, v)
    overhang = len(kernel) - 1
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"{name}: mode must be 'full', 'same' or 'valid', not {mode!r}")
    dropped = {"full": 0, "same": overhang, "valid": 2 * overhang}[mode]
    first, count = (dropped + leans_late) // 2 - overhang, len(signal) + overhang - dropped
    return apply(sliding_dot, signal, xp.flip(kernel), first=first, count=count)


def convolve(a: Operand, v: Operand, mode: Literal["full", "same", "valid"] = "full") -> Tensor:
    """The convolution of two vectors: wherever they overlap, the longer one's length of that, or where they do wholly.

    It takes time in proportion to the product of their lengths.
    """
    signal, kernel = _vectors("convolve", a, v, 1)
    return _slid("convolve", signal, kernel, mode)


def correlate(a: Operand, v: Operand, mode: Literal["full", "same", "valid"] = "valid") -> Tensor:
    """For each lag `k`, the sum of `a[n + k] * conj(v[n])`. The modes are those of `convolve`."""
    signal, kernel = _vectors("correlate", a, v, 0)
    kernel = xp.flip(xp.conj(kernel) if kernel.dtype.kind == "c" else kernel)
    return _slid("correlate", signal, kernel, mode, leans_late=len(kernel) > len(signal))


def _window(length: float, device: DeviceLike | None, height: Callable[[Tensor], Tensor]) -> Tensor:
    """`height` of so many places from -1 to 1."""
    with placed(device):
        if length <= 1:
            return xp.ones(int(length == 1))
        return height(xp.arange(1 - length, length, 2, dtype=np.float64) / float(length - 1))


def bartlett(M: int, *, device: DeviceLike | None = None) -> Tensor:
    """The triangular window of `M` points, which is zero at both ends."""
    return _window(M, device, lambda x: 1 - abs(x))


def blackman(M: int, *, device: DeviceLike | None = None) -> Tensor:
    """Blackman's window of `M` points, a sum of two cosines."""
    return _window(M, device, lambda x: 0.42 + 0.5 * xp.cos(math.pi * x) + 0.08 * xp.cos(2 * math.pi * x))


def hamming(M: int, *, device: DeviceLike | None = None) -> Tensor:
    """Hamming's window of `M` points, a raised cosine that ends at 0.08."""
    return _window(M, device, lambda x: 0.54 + 0.46 * xp.cos(math.pi * x))


def hanning(M: int, *, device: DeviceLike | None = None) -> Tensor:
    """Hann's window of `M` points, a raised cosine that ends at zero."""
    return _window(M, device, lambda x: 0.5 + 0.5 * xp.cos(math.pi * x))


def kaiser(M: int, beta: float, *, device: DeviceLike | None = None) -> Tensor:
    """Kaiser's window of `M` points, which narrows as `beta` grows."""
    return xp.asarray(np.kaiser(M, beta), device=device)
