"""Fourier transforms along one axis. `farhand.fft` composes the rest."""

from __future__ import annotations

import numpy as np

from farhand.ops.base import Meta, Op, Result
from farhand.ops.rules import on_arrays, one_axis, probe

_NORMS = ("backward", "ortho", "forward")


def _transform(name: str) -> Op:
    def rule(x: Meta, *, n: int | None, axis: int, norm: str) -> Result:
        shape, axis = list(x.shape), one_axis(axis, x.ndim)
        if n is None:
            n = 2 * (shape[axis] - 1) if name == "irfft" else shape[axis]
        if n < 1:
            raise ValueError(f"{name} needs at least one point, but n is {n} along axis {axis} of shape {x.shape}")
        if norm not in _NORMS:
            raise ValueError(f"{name}: norm must be one of {_NORMS}, not {norm!r}")
        shape[axis] = n // 2 + 1 if name == "rfft" else n
        return tuple(shape), probe(name, lambda sample: getattr(np.fft, name)(sample, n=2), x)

    return on_arrays(f"fft.{name}", None, rule)


fft = _transform("fft")
ifft = _transform("ifft")
rfft = _transform("rfft")
irfft = _transform("irfft")
