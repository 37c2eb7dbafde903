"""The op behind convolutions and correlations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import sharding
from farhand.ops.base import Meta, Result
from farhand.ops.elementwise import BEYOND_THE_STANDARD
from farhand.ops.rules import new_shape, on_arrays

_EDGE_LAGS = 256  # Where the kernel hangs over an end, so many lags share one padded copy.


def _overlapping(signal: NDArray[Any], kernel: NDArray[Any], first: int, count: int) -> NDArray[Any] | int:
    """A few lags at which the kernel hangs over an end. It is conjugated already, since NumPy will do so again."""
    low, high = max(1 - first - count, 0), min(len(signal) - first, len(kernel))
    if low >= high:
        return 0
    kernel, start, stop = kernel[low:high], first + low, first + count - 1 + high
    if count > 1 and not np.isfinite(kernel).all():  # Padding would turn an infinity into NaN, and spread that.
        return np.hstack([_overlapping(signal, kernel, start + lag, 1) for lag in range(count)])
    padded = np.zeros(stop - start, signal.dtype)
    padded[max(-start, 0) : len(signal) - start] = signal[max(start, 0) : stop]
    return np.correlate(padded, kernel)


def _sliding_dot(xp: Any, signal: Any, kernel: Any, *, first: int, count: int) -> Any:
    dtype = np.result_type(signal, kernel)
    signal, kernel = np.ascontiguousarray(signal, dtype), np.ascontiguousarray(kernel, dtype)
    kernel = kernel.conj() if dtype.kind == "c" else kernel
    if count and signal.size >= kernel.size > 0:
        for mode, overhang in (("valid", 0), ("same", len(kernel) // 2), ("full", len(kernel) - 1)):
            length = len(signal) if mode == "same" else len(signal) - len(kernel) + 1 + 2 * overhang
            if (first, count) == (-overhang, length):
                return np.correlate(signal, kernel, mode)  # type: ignore[call-overload]
    result = np.zeros(count, dtype)
    start = min(max(-first, 0), count)
    stop = max(min(len(signal) - len(kernel) + 1 - first, count), start)
    if start < stop and kernel.size:
        result[start:stop] = np.correlate(signal[first + start : first + stop + len(kernel) - 1], kernel)
    for lag, end in ((0, start), (stop, count)):
        for at in range(lag, end, _EDGE_LAGS):
            lags = min(_EDGE_LAGS, end - at)
            result[at : at + lags] = _overlapping(signal, kernel, first + at, lags)
    return result


def _rule(signal: Meta, kernel: Meta, *, first: int, count: int) -> Result:
    if (signal.ndim, kernel.ndim) != (1, 1):
        raise ValueError(f"a convolution takes two vectors, not shapes {signal.shape} and {kernel.shape}")
    return new_shape((count,)), np.result_type(signal.dtype, kernel.dtype)


def _gradient(xp: Any, g: Any, y: Any, signal: Any, kernel: Any, *, first: int, count: int) -> tuple[Any, Any]:
    return (
        lambda: xp._apply(sliding_dot, g, xp.flip(kernel), first=1 - first - kernel.size, count=signal.size),
        lambda: xp._apply(sliding_dot, signal, g, first=first, count=kernel.size),
    )


def _plan(call: sharding.Call) -> sharding.Plan:
    return sharding.Plan("whole" if call.is_whole and call.fresh() == (None,) else "convolve", call.fresh())


sharding.PATTERNS["convolve"] = sharding.Pattern(
    _plan, "Per block, after an exchange of edge elements. A long kernel passes by in slices"
)
sliding_dot = on_arrays("sliding_dot", _sliding_dot, _rule, gradient=_gradient, bounded=False, pattern="convolve")
"""`count` sums, of which number `i` is that of `signal[first + i + j] * kernel[j]` over the `j` that both have."""
BEYOND_THE_STANDARD.add(sliding_dot)
