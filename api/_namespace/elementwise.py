"""Functions that broadcast their arguments and work on each element alone."""

from __future__ import annotations

from typing import overload

from farhand._namespace._arguments import as_tensors
from farhand._namespace._ufuncs import binary, unary
from farhand._namespace.searching import nonzero
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import elementwise as ops

abs = unary(ops.abs, "The absolute value")
acos = unary(ops.acos, "The inverse cosine")
acosh = unary(ops.acosh, "The inverse hyperbolic cosine")
asin = unary(ops.asin, "The inverse sine")
asinh = unary(ops.asinh, "The inverse hyperbolic sine")
atan = unary(ops.atan, "The inverse tangent")
atanh = unary(ops.atanh, "The inverse hyperbolic tangent")
bitwise_invert = unary(ops.bitwise_invert, "`~x`")
ceil = unary(ops.ceil, "The smallest whole number not below `x`")
conj = unary(ops.conj, "The complex conjugate")
cos = unary(ops.cos, "The cosine")
cosh = unary(ops.cosh, "The hyperbolic cosine")
exp = unary(ops.exp, "`e ** x`")
expm1 = unary(ops.expm1, "`exp(x) - 1`, accurate near zero")
floor = unary(ops.floor, "The largest whole number not above `x`")
isfinite = unary(ops.isfinite, "Whether `x` is neither infinite nor NaN")
isinf = unary(ops.isinf, "Whether `x` is infinite")
isnan = unary(ops.isnan, "Whether `x` is NaN")
log = unary(ops.log, "The natural logarithm")
log10 = unary(ops.log10, "The logarithm to base 10")
log1p = unary(ops.log1p, "`log(1 + x)`, accurate near zero")
log2 = unary(ops.log2, "The logarithm to base 2")
logical_not = unary(ops.logical_not, "`not x`")
negative = unary(ops.negative, "`-x`")
positive = unary(ops.positive, "`+x`")
reciprocal = unary(ops.reciprocal, "`1 / x`")
sign = unary(ops.sign, "-1, 0 or 1, as `x` is negative, zero or positive")
signbit = unary(ops.signbit, "Whether the sign bit is set")
sin = unary(ops.sin, "The sine")
sinh = unary(ops.sinh, "The hyperbolic sine")
sqrt = unary(ops.sqrt, "The square root")
square = unary(ops.square, "`x * x`")
tan = unary(ops.tan, "The tangent")
tanh = unary(ops.tanh, "The hyperbolic tangent")
trunc = unary(ops.trunc, "`x` rounded toward zero")

add = binary(ops.add, "`x1 + x2`")
atan2 = binary(ops.atan2, "The angle of the point `(x2, x1)`")
bitwise_and = binary(ops.bitwise_and, "`x1 & x2`")
bitwise_left_shift = binary(ops.bitwise_left_shift, "`x1 << x2`")
bitwise_or = binary(ops.bitwise_or, "`x1 | x2`")
bitwise_right_shift = binary(ops.bitwise_right_shift, "`x1 >> x2`")
bitwise_xor = binary(ops.bitwise_xor, "`x1 ^ x2`")
copysign = binary(ops.copysign, "The magnitude of `x1` with the sign of `x2`")
divide = binary(ops.divide, "`x1 / x2`")
equal = binary(ops.equal, "`x1 == x2`")
floor_divide = binary(ops.floor_divide, "`x1 // x2`")
greater = binary(ops.greater, "`x1 > x2`")
greater_equal = binary(ops.greater_equal, "`x1 >= x2`")
hypot = binary(ops.hypot, "`sqrt(x1**2 + x2**2)`, without overflow on the way")
less = binary(ops.less, "`x1 < x2`")
less_equal = binary(ops.less_equal, "`x1 <= x2`")
logaddexp = binary(ops.logaddexp, "`log(exp(x1) + exp(x2))`, without overflow on the way")
logical_and = binary(ops.logical_and, "`x1 and x2`")
logical_or = binary(ops.logical_or, "`x1 or x2`")
logical_xor = binary(ops.logical_xor, "Whether exactly one of the two is true")
maximum = binary(ops.maximum, "The larger of the two, or NaN if either is")
minimum = binary(ops.minimum, "The smaller of the two, or NaN if either is")
multiply = binary(ops.multiply, "`x1 * x2`")
nextafter = binary(ops.nextafter, "The float next to `x1` in the direction of `x2`")
not_equal = binary(ops.not_equal, "`x1 != x2`")
pow = binary(ops.pow, "`x1 ** x2`")
remainder = binary(ops.remainder, "`x1 % x2`")
subtract = binary(ops.subtract, "`x1 - x2`")


def imag(x: Operand, /) -> Tensor:
    """The imaginary part, element by element."""
    return apply(ops.imag, x)


def real(x: Operand, /) -> Tensor:
    """The real part, element by element."""
    return apply(ops.real, x)


def round(x: Operand, /, decimals: int = 0) -> Tensor:
    """Each element rounded to `decimals` places, with a tie going to the even digit."""
    return as_tensors(x)[0].round(decimals) if decimals else apply(ops.round, x)


@overload
def where(condition: Operand, x1: Operand, x2: Operand, /) -> Tensor: ...
@overload
def where(condition: Operand, /) -> tuple[Tensor, ...]: ...
def where(condition: Operand, x1: Operand | None = None, x2: Operand | None = None, /) -> Tensor | tuple[Tensor, ...]:
    """`x1` where `condition` holds and `x2` elsewhere. Without them it is `nonzero`, as in NumPy."""
    if x1 is None and x2 is None:
        return nonzero(condition)
    if x1 is None or x2 is None:
        raise ValueError("where takes both of x1 and x2, or neither")
    return apply(ops.where, condition, x1, x2)


def clip(x: Operand, /, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`x` with each element limited to the given bounds."""
    bounds = {side: bound for side, bound in (("min", min), ("max", max)) if bound is not None}
    return apply(ops.clip, x, *bounds.values(), sides=tuple(bounds))
