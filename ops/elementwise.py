"""Ops that broadcast their operands and work on each element alone. Each has its Array API name, or else NumPy's.

A row gives the op's name and, for each operand, its gradient in terms of the result `y` and that result's gradient `g`.
An op with none gives only integers or booleans.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops import corrections
from farhand.ops.base import NOT_DIFFERENTIABLE, Op, Result, define
from farhand.ops.rules import Input, broadcast, check_fits, from_partials, probe, shape_of, unbroadcast

UFUNCS: dict[np.ufunc, Op] = {}
"""The op that does the work of each NumPy ufunc."""
BEYOND_THE_STANDARD: set[Op] = set()
"""Another library's function of the same name need not mean what NumPy's does."""


def _elementwise(name: str, *partials: Callable[..., Any], kernel: Callable[..., Any] | None = None) -> Op:
    function = getattr(np, name)

    def rule(*inputs: Input) -> Result:
        dtype = probe(name, function, *inputs)
        return broadcast(name, *map(shape_of, inputs)), dtype

    op = define(
        name, kernel, rule, gradient=from_partials(*partials) if partials else NOT_DIFFERENTIABLE, pattern="elementwise"
    )
    if isinstance(function, np.ufunc):
        UFUNCS[function] = op
    return op


def beyond(name: str, *partials: Callable[..., Any], kernel: Callable[..., Any] | None = None) -> Op:
    """For a function of NumPy's that the standard lacks."""
    BEYOND_THE_STANDARD.add(op := _elementwise(name, *partials, kernel=kernel))
    return op


def _first_in_a_tie(ufunc: np.ufunc, xp: Any, x1: Any, x2: Any) -> Any:
    """Which of 0.0 and -0.0 NumPy gives depends on their place in the array, and so would depend on a pool's tasks."""
    result = ufunc(x1, x2)
    if result.ndim and result.dtype.kind == "f" and (zeros := result == 0).any():
        np.copyto(result, x1, where=zeros & (x1 == 0))
    return result


def _one_result(ufunc: np.ufunc, index: int, partial: Callable[..., Any] | None = None) -> Op:
    """Of a ufunc that has two. Only an op with one result fuses."""

    def function(x: Any) -> Any:
        return ufunc(x)[index]

    op = define(
        f"{ufunc.__name__}.{index}",
        lambda xp, x: function(x),
        lambda x: (shape_of(x), probe(ufunc.__name__, function, x)),
        gradient=from_partials(partial) if partial else NOT_DIFFERENTIABLE,
        pattern="elementwise",
        label=ufunc.__name__,
    )
    BEYOND_THE_STANDARD.add(op)
    return op


def _passed(xp: Any, g: Any, *_: Any) -> Any:
    return g


def _flat(xp: Any, g: Any, *_: Any) -> Any:
    """A step function has a gradient, which is zero."""
    return xp.zeros_like(g)


def _share(xp: Any, g: Any, smaller: Any, larger: Any) -> Any:
    """`g` where the two are in that order. A tie splits it evenly."""
    return xp.where(smaller > larger, 0, xp.where(smaller == larger, g * 0.5, g))


def _over_length(xp: Any, x: Any, length: Any) -> Any:
    """Zero at the origin, as for `abs`."""
    return x / xp.where(length == 0, 1, length)


def _over_squared_length(xp: Any, x: Any, other: Any) -> Any:
    length = xp.hypot(x, other)
    return x / length / length


def _weight(xp: Any, y: Any, x: Any, other: Any, log_of_base: float = 1) -> Any:
    """`base ** (x - y)`, but defined at infinities, since log-probabilities are often `-inf`."""
    gap = xp.where(xp.isinf(y) & (x == other), 0, x - other)
    return xp.nn.sigmoid(gap if log_of_base == 1 else gap * log_of_base)


def _unless_nan(xp: Any, g: Any, x: Any, other: Any, share: Any) -> Any:
    """For an op that passes over a NaN."""
    return xp.where(xp.isnan(x), 0, xp.where(xp.isnan(other), g, share))


def _pow_for_base(xp: Any, g: Any, y: Any, base: Any, power: Any) -> Any:
    # `x ** 0` is constant even at 0, where the plain formula multiplies zero by infinity.
    if isinstance(power, int | float):
        return g * (power * (base if power == 2 else base ** (power - 1 if power else 0)))
    power = xp.astype(power, y.dtype, copy=False)
    return g * power * xp.where((base == 0) & (power == 0), 1, base) ** (power - 1)


def _pow_for_power(xp: Any, g: Any, y: Any, base: Any, power: Any) -> Any:
    base = xp.astype(base, y.dtype, copy=False)
    return g * y * xp.log(xp.where(base == 0, 1, base))


abs = _elementwise("abs", lambda xp, g, y, x: g * xp.sign(x))
acos = _elementwise("acos", lambda xp, g, y, x: -g / xp.sqrt((1 - x) * (1 + x)))
acosh = _elementwise("acosh", lambda xp, g, y, x: g / (xp.sqrt(x - 1) * xp.sqrt(x + 1)))
asin = _elementwise("asin", lambda xp, g, y, x: g / xp.sqrt((1 - x) * (1 + x)))
asinh = _elementwise("asinh", lambda xp, g, y, x: g / xp.hypot(x, 1))
atan = _elementwise("atan", lambda xp, g, y, x: g / (1 + x * x))
atanh = _elementwise("atanh", lambda xp, g, y, x: g / ((1 - x) * (1 + x)))
bitwise_invert = _elementwise("bitwise_invert")
ceil = _elementwise("ceil", _flat)
conj = _elementwise("conj", _passed)
cos = _elementwise("cos", lambda xp, g, y, x: -g * xp.sin(x))
cosh = _elementwise("cosh", lambda xp, g, y, x: g * xp.sinh(x))
exp = _elementwise("exp", lambda xp, g, y, x: g * y)
expm1 = _elementwise("expm1", lambda xp, g, y, x: g * xp.exp(x), kernel=corrections.expm1)
floor = _elementwise("floor", _flat)
imag = _elementwise("imag", _flat)
isfinite = _elementwise("isfinite")
isinf = _elementwise("isinf")
isnan = _elementwise("isnan")
log = _elementwise("log", lambda xp, g, y, x: g / x)
log10 = _elementwise("log10", lambda xp, g, y, x: g / (x * math.log(10)))
log1p = _elementwise("log1p", lambda xp, g, y, x: g / (1 + x))
log2 = _elementwise("log2", lambda xp, g, y, x: g / (x * math.log(2)))
logical_not = _elementwise("logical_not")
negative = _elementwise("negative", lambda xp, g, y, x: -g)
positive = _elementwise("positive", _passed)
real = _elementwise("real", _passed)
reciprocal = _elementwise("reciprocal", lambda xp, g, y, x: -g * y * y)
round = _elementwise("round", _flat)
sign = _elementwise("sign", _flat)
signbit = _elementwise("signbit")
sin = _elementwise("sin", lambda xp, g, y, x: g * xp.cos(x))
sinh = _elementwise("sinh", lambda xp, g, y, x: g * xp.cosh(x))
sqrt = _elementwise("sqrt", lambda xp, g, y, x: g / (2 * y))
square = _elementwise("square", lambda xp, g, y, x: g * (2 * x))
tan = _elementwise("tan", lambda xp, g, y, x: g * (1 + y * y))
tanh = _elementwise("tanh", lambda xp, g, y, x: g * (1 - y * y), kernel=corrections.tanh)
trunc = _elementwise("trunc", _flat)

add = _elementwise("add", _passed, _passed)
atan2 = _elementwise(
    "atan2",
    lambda xp, g, y, a, b: g * _over_squared_length(xp, b, a),
    lambda xp, g, y, a, b: -g * _over_squared_length(xp, a, b),
)
bitwise_and = _elementwise("bitwise_and")
bitwise_left_shift = _elementwise("bitwise_left_shift")
bitwise_or = _elementwise("bitwise_or")
bitwise_right_shift = _elementwise("bitwise_right_shift")
bitwise_xor = _elementwise("bitwise_xor")
copysign = _elementwise("copysign", lambda xp, g, y, a, b: g * xp.sign(a) * xp.sign(y), _flat)
divide = _elementwise("divide", lambda xp, g, y, a, b: g / b, lambda xp, g, y, a, b: -g * y / b)
equal = _elementwise("equal")
floor_divide = _elementwise("floor_divide", _flat, _flat, kernel=corrections.floor_divide)
greater = _elementwise("greater")
greater_equal = _elementwise("greater_equal")
hypot = _elementwise(
    "hypot", lambda xp, g, y, a, b: g * _over_length(xp, a, y), lambda xp, g, y, a, b: g * _over_length(xp, b, y)
)
less = _elementwise("less")
less_equal = _elementwise("less_equal")
logaddexp = _elementwise(
    "logaddexp", lambda xp, g, y, a, b: g * _weight(xp, y, a, b), lambda xp, g, y, a, b: g * _weight(xp, y, b, a)
)
logical_and = _elementwise("logical_and")
logical_or = _elementwise("logical_or")
logical_xor = _elementwise("logical_xor")
maximum = _elementwise(
    "maximum", lambda xp, g, y, a, b: _share(xp, g, b, a), lambda xp, g, y, a, b: _share(xp, g, a, b)
)
minimum = _elementwise(
    "minimum", lambda xp, g, y, a, b: _share(xp, g, a, b), lambda xp, g, y, a, b: _share(xp, g, b, a)
)
multiply = _elementwise("multiply", lambda xp, g, y, a, b: g * b, lambda xp, g, y, a, b: g * a)
nextafter = _elementwise("nextafter", _passed, _flat)
not_equal = _elementwise("not_equal")
pow = _elementwise("pow", _pow_for_base, _pow_for_power)
remainder = _elementwise("remainder", _passed, lambda xp, g, y, a, b: -g * (a // b))
subtract = _elementwise("subtract", _passed, lambda xp, g, y, a, b: -g)

bitwise_count = beyond("bitwise_count")
cbrt = beyond("cbrt", lambda xp, g, y, x: g / (3 * y * y))
deg2rad = beyond("deg2rad", lambda xp, g, y, x: g * math.radians(1))
degrees = beyond("degrees", lambda xp, g, y, x: g * math.degrees(1))
exp2 = beyond("exp2", lambda xp, g, y, x: g * y * math.log(2))
fabs = beyond("fabs", lambda xp, g, y, x: g * xp.sign(x))
rad2deg = beyond("rad2deg", lambda xp, g, y, x: g * math.degrees(1))
radians = beyond("radians", lambda xp, g, y, x: g * math.radians(1))
rint = beyond("rint", _flat)
spacing = beyond("spacing", _flat)

float_power = beyond(
    "float_power", lambda xp, g, y, a, b: _pow_for_base(xp, g, y, xp.astype(a, y.dtype, copy=False), b), _pow_for_power
)
fmax = beyond(
    "fmax",
    lambda xp, g, y, a, b: _unless_nan(xp, g, a, b, _share(xp, g, b, a)),
    lambda xp, g, y, a, b: _unless_nan(xp, g, b, a, _share(xp, g, a, b)),
    kernel=functools.partial(_first_in_a_tie, np.fmax),
)
fmin = beyond(
    "fmin",
    lambda xp, g, y, a, b: _unless_nan(xp, g, a, b, _share(xp, g, a, b)),
    lambda xp, g, y, a, b: _unless_nan(xp, g, b, a, _share(xp, g, b, a)),
    kernel=functools.partial(_first_in_a_tie, np.fmin),
)
fmod = beyond("fmod", _passed, lambda xp, g, y, a, b: g * xp.round((y - a) / b))
gcd = beyond("gcd")
heaviside = beyond("heaviside", _flat, lambda xp, g, y, a, b: xp.where(a == 0, g, 0))
lcm = beyond("lcm")
ldexp = beyond("ldexp", lambda xp, g, y, a, b: xp.ldexp(g, b), _flat)
logaddexp2 = beyond(
    "logaddexp2",
    lambda xp, g, y, a, b: g * _weight(xp, y, a, b, math.log(2)),
    lambda xp, g, y, a, b: g * _weight(xp, y, b, a, math.log(2)),
)

PAIRS: dict[np.ufunc, tuple[Op, Op]] = {
    np.divmod: (floor_divide, remainder),
    np.frexp: (_one_result(np.frexp, 0, lambda xp, g, y, x: xp.ldexp(g, -xp.frexp(x)[1])), _one_result(np.frexp, 1)),
    np.modf: (_one_result(np.modf, 0, _passed), _one_result(np.modf, 1, _flat)),
}
"""The ops that give each result of the ufuncs that have two."""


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


def _clip_gradient(xp: Any, g: Any, y: Any, x: Any, *bounds: Any, sides: tuple[str, ...]) -> list[Any]:
    """An element on a bound counts as inside. Where the bounds cross, the result is the upper one."""
    given = dict(zip(sides, bounds, strict=True))

    def partial(side: str | None, operand: Any) -> Any:
        share = g
        if "max" in given:
            raised = xp.maximum(x, given["min"]) if "min" in given else x
            above = xp.greater(raised, given["max"])
            share = xp.where(above, g, 0) if side == "max" else xp.where(above, 0, g)
        if "min" in given and side != "max":
            below = xp.less(x, given["min"])
            share = xp.where(below, share, 0) if side == "min" else xp.where(below, 0, share)
        return unbroadcast(xp, share, operand)

    return [functools.partial(partial, *pair) for pair in [(None, x), *given.items()]]


_where_gradient = from_partials(
    _flat,
    lambda xp, g, y, condition, x1, x2: xp.where(condition, g, 0),
    lambda xp, g, y, condition, x1, x2: xp.where(condition, 0, g),
)
where = define("where", None, _where_rule, gradient=_where_gradient, gives_scalars=False, pattern="elementwise")
clip = define("clip", _clip, _clip_rule, gradient=_clip_gradient, pattern="elementwise")
