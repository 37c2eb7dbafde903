"""Functions that turn to complex numbers where a real answer does not exist, as in `numpy.emath`.

The data decide the result's dtype, so a call on real numbers waits for one bool.
"""

from __future__ import annotations

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor

__all__ = ["arccos", "arcsin", "arctanh", "log", "log2", "log10", "logn", "power", "sqrt"]


def _complex_if_outside(operand: Operand, low: int, high: int | None = None) -> Tensor:
    [x] = as_tensors(operand)
    if x.dtype.kind == "c" or not (x < low if high is None else (x < low) | (x > high)).any():
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbhBH" else np.complex128)


def sqrt(x: Operand) -> Tensor:
    """The square root, which is complex if any element is negative."""
    return xp.sqrt(_complex_if_outside(x, 0))


def log(x: Operand) -> Tensor:
    """The natural logarithm, which is complex if any element is negative."""
    return xp.log(_complex_if_outside(x, 0))


def log2(x: Operand) -> Tensor:
    """The logarithm to base 2, which is complex if any element is negative."""
    return xp.log2(_complex_if_outside(x, 0))


def log10(x: Operand) -> Tensor:
    """The logarithm to base 10, which is complex if any element is negative."""
    return xp.log10(_complex_if_outside(x, 0))


def logn(n: Operand, x: Operand) -> Tensor:
    """The logarithm of `x` to base `n`, which is complex if any element of either is negative."""
    base, x = as_tensors(n, x)
    return log(x) / log(base)


def power(x: Operand, p: Operand) -> Tensor:
    """`x ** p`, which is complex if any element of `x` is negative. Integers may have negative powers."""
    x, p = as_tensors(x, p)
    return xp.pow(_complex_if_outside(x, 0), p * 1.0 if p.dtype.kind == "i" and (p < 0).any() else p)


def arccos(x: Operand) -> Tensor:
    """The inverse cosine, which is complex if any element lies outside [-1, 1]."""
    return xp.acos(_complex_if_outside(x, -1, 1))


def arcsin(x: Operand) -> Tensor:
    """The inverse sine, which is complex if any element lies outside [-1, 1]."""
    return xp.asin(_complex_if_outside(x, -1, 1))


def arctanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent, which is complex if any element lies outside [-1, 1]."""
    return xp.atanh(_complex_if_outside(x, -1, 1))
