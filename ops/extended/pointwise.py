"""Functions of each element that are not ufuncs."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops import elementwise
from farhand.ops.base import NOT_DIFFERENTIABLE, Meta, Result
from farhand.ops.extended.pointwise_methods import numpys
from farhand.ops.rules import Input, broadcast, from_partials, probe, shape_of, stretches, unbroadcast


def _sinc_partial(xp: Any, g: Any, y: Any, x: Any) -> Any:
    """Near zero the closed form cancels, and a series takes over."""
    is_small = abs(x) < (0.003 if y.dtype.itemsize == 8 else 0.1)
    far, near = xp.where(is_small, 1, x), xp.where(is_small, x, 0) * math.pi
    square = near * near
    series = math.pi * near * (square * (1 / 30 - square / 840) - 1 / 3)
    return g * xp.where(is_small, series, (xp.cos(math.pi * far) - y) / far)


i0 = elementwise.beyond("i0", lambda xp, g, y, x: g * xp.special.i1(x))
i0.gives_scalars = False
sinc = elementwise.beyond("sinc", _sinc_partial)


def _nan_to_num(xp: Any, x: Any, nan: Any, posinf: Any, neginf: Any) -> Any:
    return np.nan_to_num(x, nan=nan, posinf=posinf, neginf=neginf)


def _nan_to_num_rule(x: Input, *stand_ins: Input) -> Result:
    for each in stand_ins:
        if not stretches(shape_of(each), shape_of(x)):
            raise ValueError(f"nan_to_num: a value of shape {shape_of(each)} does not fit the shape {shape_of(x)}")
    return shape_of(x), probe("nan_to_num", functools.partial(_nan_to_num, np), x, *stand_ins)


_nan_to_num_gradient = from_partials(
    lambda xp, g, y, x, *_: xp.where(xp.isfinite(x), g, 0),
    lambda xp, g, y, x, *_: xp.where(xp.isnan(x), g, 0),
    lambda xp, g, y, x, *_: xp.where(x == math.inf, g, 0),
    lambda xp, g, y, x, *_: xp.where(x == -math.inf, g, 0),
)
nan_to_num = numpys("nan_to_num", _nan_to_num, _nan_to_num_rule, gradient=_nan_to_num_gradient, pattern="elementwise")


def _complex_of(xp: Any, real: Any, imag: Any) -> Any:
    result = np.array(real, np.result_type(real, 1j))
    result.imag = imag
    return result


complex_of = numpys(
    "complex_of",
    _complex_of,
    lambda real, imag: (real.shape, np.result_type(real.dtype, 1j)),
    gradient=NOT_DIFFERENTIABLE,
    pattern="elementwise",
    label="round",
)
"""From parts of one shape. `real + 1j * imag` would make NaNs of infinities."""


def _choose_rule(which: Input, *choices: Input) -> Result:
    dtype = probe("choose", lambda which, *choices: np.choose(which, choices, mode="clip"), which, *choices)
    return broadcast("choose", shape_of(which), *map(shape_of, choices)), dtype


def _choose_gradient(xp: Any, g: Any, y: Any, which: Any, *choices: Any) -> list[Callable[[], Any] | None]:
    def partial(number: int, choice: Any) -> Any:
        return unbroadcast(xp, xp.where(which == number, g, 0), choice)

    return [None, *(functools.partial(partial, *pair) for pair in enumerate(choices))]


choose = numpys(
    "choose",
    lambda xp, which, *choices: np.choose(which, choices),
    _choose_rule,
    gradient=_choose_gradient,
    pattern="elementwise",
)


def _within(xp: Any, indices: Any, *, length: int) -> Any:
    indices = np.asarray(indices)
    low, high = (indices.min(), indices.max()) if indices.size else (0, -1)
    if low < -length or high >= length:
        raise IndexError(f"index {high if high >= length else low} is out of bounds for axis 0 with size {length}")
    return np.where(indices < 0, indices + length, indices) if low < 0 else indices.copy()


within = numpys(
    "within",
    _within,
    lambda indices, *, length: (indices.shape, indices.dtype),
    gradient=NOT_DIFFERENTIABLE,
    pattern="elementwise",
    label="put",
)
"""Indices of int64 that count from the front, and that are known to be in bounds."""


def _pack(xp: Any, bits: Any, *, bitorder: Any) -> Any:
    return np.packbits(bits.reshape(-1), bitorder=bitorder).reshape(bits.shape[:-1])


def _unpack(xp: Any, x: Any, *, bitorder: Any) -> Any:
    return np.unpackbits(x.reshape(-1), bitorder=bitorder).reshape(*x.shape, 8)


def _pack_rule(bits: Meta, *, bitorder: str) -> Result:
    return bits.shape[:-1], np.dtype(np.uint8)


def _unpack_rule(x: Meta, *, bitorder: str) -> Result:
    return (*x.shape, 8), x.dtype


# A byte's bits lie along a last axis of their own.
packbits = numpys("packbits", _pack, _pack_rule, gradient=NOT_DIFFERENTIABLE, pattern="(bits)->()")
unpackbits = numpys("unpackbits", _unpack, _unpack_rule, gradient=NOT_DIFFERENTIABLE, pattern="()->(bits)")
