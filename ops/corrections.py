"""Kernels for the few special values at which NumPy departs from the Array API standard.

Each runs NumPy's own function and replaces only those elements, so every other result is NumPy's to the last bit.
Another library's functions are taken as they are.
"""

from __future__ import annotations

from typing import Any

import numpy as np


def floor_divide(xp: Any, x1: Any, x2: Any) -> Any:
    """With an infinite operand it is plain division. NumPy, like Python, has `inf // 2` NaN and `-1 // inf` -1."""
    result = xp.floor_divide(x1, x2)
    if xp is not np or result.dtype.kind != "f":
        return result
    x1, x2 = np.asarray(x1, result.dtype), np.asarray(x2, result.dtype)
    infinite1, infinite2 = np.isinf(x1), np.isinf(x2)
    if np.count_nonzero(infinite1) or np.count_nonzero(infinite2):
        return np.where(infinite1 | infinite2, x1 / x2, result)
    return result


def expm1(xp: Any, x: Any) -> Any:
    """At a complex zero, infinity or NaN it is `exp(x) - 1`. NumPy's formula multiplies infinity by zero there."""
    result = xp.expm1(x)
    if xp is not np or result.dtype.kind != "c":
        return result
    special = ~np.isfinite(x) | (x == 0)
    return np.where(special, np.exp(x) - 1, result) if special.any() else result


def tanh(xp: Any, x: Any) -> Any:
    """At `inf + bj` the imaginary zero has the sign of `b`. NumPy, like C, gives it the sign of `sin(2 * b)`."""
    result = xp.tanh(x)
    if xp is not np or result.dtype.kind != "c":
        return result
    result = np.asarray(result)
    np.copysign(0.0, np.imag(x), out=result.imag, where=np.isinf(np.real(x)))
    return result
