"""NumPy's ufuncs that the standard lacks, and NumPy's names for those that it has."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._namespace import elementwise as standard
from farhand._namespace._ufuncs import as_ufunc, binary, run, unary
from farhand.client.arrays.operators import Operand
from farhand.ops import elementwise as ops

absolute = standard.abs
arccos = standard.acos
arccosh = standard.acosh
arcsin = standard.asin
arcsinh = standard.asinh
arctan = standard.atan
arctan2 = standard.atan2
arctanh = standard.atanh
bitwise_not = invert = standard.bitwise_invert
conjugate = standard.conj
left_shift = standard.bitwise_left_shift
mod = standard.remainder
power = standard.pow
right_shift = standard.bitwise_right_shift
true_divide = standard.divide

bitwise_count = unary(ops.bitwise_count, "How many bits of the absolute value are set")
cbrt = unary(ops.cbrt, "The real cube root")
deg2rad = unary(ops.deg2rad, "Degrees as radians")
degrees = unary(ops.degrees, "Radians as degrees")
exp2 = unary(ops.exp2, "`2 ** x`")
fabs = unary(ops.fabs, "The absolute value of a real number, as a float")
rad2deg = unary(ops.rad2deg, "Radians as degrees")
radians = unary(ops.radians, "Degrees as radians")
rint = unary(ops.rint, "The nearest whole number as a float, the even one in a tie")
spacing = unary(ops.spacing, "The step from `x` to the next float away from zero")

float_power = binary(ops.float_power, "`x1 ** x2` in double precision")
fmax = binary(ops.fmax, "The larger of the two, or the other if one is NaN")
fmin = binary(ops.fmin, "The smaller of the two, or the other if one is NaN")
fmod = binary(ops.fmod, "The remainder that has the sign of `x1`")
gcd = binary(ops.gcd, "The greatest common divisor")
heaviside = binary(ops.heaviside, "0, `x2` or 1, as `x1` is negative, zero or positive")
lcm = binary(ops.lcm, "The least common multiple")
ldexp = binary(ops.ldexp, "`x1 * 2 ** x2`, for integers `x2`")
logaddexp2 = binary(ops.logaddexp2, "`log2(2 ** x1 + 2 ** x2)`, without overflow on the way")


def _composed(ufunc: np.ufunc, doc: str) -> Any:
    """For one that takes more than one op."""

    def of_one(x: Operand, /, **options: Any) -> Any:
        return run(ufunc, "__call__", x, **options)

    def of_two(x1: Operand, x2: Operand, /, **options: Any) -> Any:
        return run(ufunc, "__call__", x1, x2, **options)

    return as_ufunc(of_one if ufunc.nin == 1 else of_two, ufunc.__name__, doc)


divmod = _composed(np.divmod, "`(x1 // x2, x1 % x2)`.")
frexp = _composed(np.frexp, "Each element's mantissa and its exponent of 2, from which `ldexp` makes it again.")
matvec = _composed(np.matvec, "The products of matrices `x1` with vectors `x2`. The leading axes broadcast.")
modf = _composed(np.modf, "Each element's fractional part and its whole part, both with its sign.")
vecmat = _composed(np.vecmat, "The products of conjugated vectors `x1` with matrices `x2`. The leading axes broadcast.")
