"""Ops that broadcast their operands and work on each element alone. Each is named as the Array API names it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops import corrections
from farhand.ops.base import Op, Result, define
from farhand.ops.rules import Input, broadcast, check_fits, probe, shape_of

UFUNCS: dict[np.ufunc, Op] = {}
"""The op that does the work of each NumPy ufunc."""


def _elementwise(name: str, kernel: Callable[..., Any] | None = None) -> Op:
    function = getattr(np, name)

    def rule(*inputs: Input) -> Result:
        dtype = probe(name, function, *inputs)
        return broadcast(name, *map(shape_of, inputs)), dtype

    op = define(name, kernel, rule)
    if isinstance(function, np.ufunc):
        UFUNCS[function] = op
    return op


abs = _elementwise("abs")
acos = _elementwise("acos")
acosh = _elementwise("acosh")
asin = _elementwise("asin")
asinh = _elementwise("asinh")
atan = _elementwise("atan")
atanh = _elementwise("atanh")
bitwise_invert = _elementwise("bitwise_invert")
ceil = _elementwise("ceil")
conj = _elementwise("conj")
cos = _elementwise("cos")
cosh = _elementwise("cosh")
exp = _elementwise("exp")
expm1 = _elementwise("expm1", corrections.expm1)
floor = _elementwise("floor")
imag = _elementwise("imag")
isfinite = _elementwise("isfinite")
isinf = _elementwise("isinf")
isnan = _elementwise("isnan")
log = _elementwise("log")
log10 = _elementwise("log10")
log1p = _elementwise("log1p")
log2 = _elementwise("log2")
logical_not = _elementwise("logical_not")
negative = _elementwise("negative")
positive = _elementwise("positive")
real = _elementwise("real")
reciprocal = _elementwise("reciprocal")
round = _elementwise("round")
sign = _elementwise("sign")
signbit = _elementwise("signbit")
sin = _elementwise("sin")
sinh = _elementwise("sinh")
sqrt = _elementwise("sqrt")
square = _elementwise("square")
tan = _elementwise("tan")
tanh = _elementwise("tanh", corrections.tanh)
trunc = _elementwise("trunc")

add = _elementwise("add")
atan2 = _elementwise("atan2")
bitwise_and = _elementwise("bitwise_and")
bitwise_left_shift = _elementwise("bitwise_left_shift")
bitwise_or = _elementwise("bitwise_or")
bitwise_right_shift = _elementwise("bitwise_right_shift")
bitwise_xor = _elementwise("bitwise_xor")
copysign = _elementwise("copysign")
divide = _elementwise("divide")
equal = _elementwise("equal")
floor_divide = _elementwise("floor_divide", corrections.floor_divide)
greater = _elementwise("greater")
greater_equal = _elementwise("greater_equal")
hypot = _elementwise("hypot")
less = _elementwise("less")
less_equal = _elementwise("less_equal")
logaddexp = _elementwise("logaddexp")
logical_and = _elementwise("logical_and")
logical_or = _elementwise("logical_or")
logical_xor = _elementwise("logical_xor")
maximum = _elementwise("maximum")
minimum = _elementwise("minimum")
multiply = _elementwise("multiply")
nextafter = _elementwise("nextafter")
not_equal = _elementwise("not_equal")
pow = _elementwise("pow")
remainder = _elementwise("remainder")
subtract = _elementwise("subtract")


def _where_rule(condition: Input, x1: Input, x2: Input) -> Result:
    dtype = probe("where", np.where, condition, x1, x2)
    # NumPy's `where` wraps an integer that is out of range, where its arithmetic raises.
    check_fits(x1, dtype)
    check_fits(x2, dtype)
    return broadcast("where", shape_of(condition), shape_of(x1), shape_of(x2)), dtype


def _clip(xp: Any, x: Any, *bounds: Any, sides: tuple[str, ...]) -> Any:
    """`sides` names each bound as "min" or "max", since an absent one cannot be an operand."""
    return xp.clip(x, **dict(zip(sides, bounds, strict=True)))


def _clip_rule(*inputs: Input, sides: tuple[str, ...]) -> Result:
    dtype = probe("clip", lambda *samples: _clip(np, *samples, sides=sides), *inputs)
    return broadcast("clip", *map(shape_of, inputs)), dtype


where = define("where", None, _where_rule)
clip = define("clip", _clip, _clip_rule)
