"""Functions of each element that are not ufuncs, and comparisons of whole arrays."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import along, as_tensors
from farhand._numpy.pointwise import calls, outputs
from farhand.client.arrays.apply import apply
from farhand.client.arrays.array import Array
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.resplit import resplit
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.ops.extended import pointwise as ops
from farhand.ops.rules import one_axis


def angle(z: Operand, deg: bool = False) -> Tensor:
    """Each number's angle from the positive real axis, in radians or, with `deg`, in degrees."""
    [x] = as_tensors(z)
    radians = xp.atan2(x.imag, x.real) if x.dtype.kind == "c" else xp.atan2(0, x)
    return radians * math.degrees(1) if deg else radians


def around(a: Operand, decimals: int = 0, out: Any = None) -> Tensor:
    """Each element rounded to `decimals` places, with a tie going to the even digit."""
    [x], decimals = as_tensors(a), operator.index(decimals)
    if decimals and x.dtype.kind == "b":
        raise TypeError("only numbers can be rounded to decimal places, and these are bools")
    if decimals == 0 or (decimals > 0 and x.dtype.kind in "iu"):
        rounded = xp.round(x)
    elif x.dtype.kind == "c":
        rounded = apply(ops.complex_of, around(x.real, decimals), around(x.imag, decimals))
    else:
        scale = 10.0 ** min(abs(decimals), 308) * (math.inf if abs(decimals) > 308 else 1)
        rounded = xp.round(x * scale) / scale if decimals > 0 else xp.round(x / scale) * scale
        rounded = rounded.astype(x.dtype, copy=False)
    return outputs.stored("round", rounded, out, "same_kind")


def clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None, **options: Any
) -> Any:
    if (a_min is not None or a_max is not None) and (min is not None or max is not None):
        raise ValueError("clip takes a_min and a_max, or min= and max=, but not some of each")
    operands = [a, min if a_min is None else a_min, max if a_max is None else a_max]
    if (dtype := options.pop("dtype", None)) is not None:
        arrays = [None if x is None else calls.as_array(x) for x in operands]
        given = np.result_type(*[getattr(x, "dtype", x) for x in arrays if x is not None])
        outputs.check_cast("clip", given, np.dtype(dtype), options.get("casting", "same_kind"))
        operands = [None if x is None else calls.converted(x, dtype) for x in arrays]
    result = xp.clip(*operands)
    return result if out is None and not options else calls.finish("clip", [result], out, **options)


def fix(x: Operand, out: Any = None) -> Tensor:
    """Each element rounded toward zero."""
    return xp.trunc(x, out=out)


def i0(x: Operand) -> Tensor:
    """The modified Bessel function of the first kind and order 0, element by element."""
    return apply(ops.i0, *as_tensors(x))


def sinc(x: Operand) -> Tensor:
    """`sin(pi * x) / (pi * x)`, and 1 at 0, element by element."""
    return apply(ops.sinc, *as_tensors(x))


def nan_to_num(
    x: Operand, copy: bool = True, nan: Operand = 0.0, posinf: Operand | None = None, neginf: Operand | None = None
) -> Tensor:
    """`x` with these values for NaN and the infinities, which by default become the most extreme finite numbers.

    With `copy=False` it changes `x` itself.
    """
    [given] = as_tensors(x)
    if given.dtype.kind not in "fc":
        return given if copy is False else as_scalar(given.copy())
    limits = np.finfo(given.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
    result = apply(ops.nan_to_num, given, nan, high, low)
    return outputs.stored("nan_to_num", result, x) if not copy and isinstance(x, Array) else result


def isclose(a: Operand, b: Operand, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False) -> Tensor:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`, element by element. An infinity is close only to itself."""
    x, y, relative, absolute = map(calls.as_array, (a, b, rtol, atol))
    if not isinstance(y, int | float | complex) or isinstance(y, Tensor):
        y = y.astype(np.result_type(y.dtype, 1.0), copy=False)  # Unsigned integers would wrap when subtracted.
    elif isinstance(y, int):
        y = float(y)
    with np.errstate(all="ignore"):
        close = xp.less_equal(xp.abs(xp.subtract(x, y)), absolute + relative * abs(y)) & np.isfinite(y) | xp.equal(x, y)
    found: Tensor = close | (xp.not_equal(x, x) & (y != y)) if equal_nan else close
    return found


def allclose(a: Operand, b: Operand, rtol: Operand = 1e-05, atol: Operand = 1e-08, equal_nan: bool = False) -> bool:
    """Whether `isclose` holds for every element. It waits for the answer."""
    return bool(xp.all(isclose(a, b, rtol, atol, equal_nan)))


def _comparable(a1: Any, a2: Any) -> list[Tensor]:
    """Empty if one is no array of numbers, and so equals no tensor."""
    try:
        given = [x if isinstance(x, Tensor) else np.asarray(x) for x in map(calls.as_array, (a1, a2))]
    except ValueError:
        return []
    return as_tensors(*given) if all(x.dtype.kind in "biufc" for x in given) else []


def array_equal(a1: Operand, a2: Operand, equal_nan: bool = False) -> bool:
    """Whether the two have the same shape and the same elements. It waits for the answer."""
    if not (pair := _comparable(a1, a2)) or pair[0].shape != pair[1].shape:
        return False
    x, y = pair
    return bool(xp.all((x == y) | (xp.isnan(x) & xp.isnan(y)) if equal_nan else x == y))


def array_equiv(a1: Operand, a2: Operand) -> bool:
    """Whether the two can be broadcast together, and then have the same elements. It waits for the answer."""
    if not (pair := _comparable(a1, a2)):
        return False
    lengths = zip(pair[0].shape[::-1], pair[1].shape[::-1], strict=False)
    return all(m == n or 1 in (m, n) for m, n in lengths) and bool(xp.all(pair[0] == pair[1]))


def iscomplexobj(x: Operand) -> bool:
    """Whether the dtype is complex, whatever the values."""
    return (x.dtype if isinstance(x, Array) else np.dtype(calls.kind_of(calls.as_array(x)))).kind == "c"


def isrealobj(x: Operand) -> bool:
    """Whether the dtype is not complex, whatever the values."""
    return not iscomplexobj(x)


def iscomplex(x: Operand) -> Tensor:
    """Whether the imaginary part is not zero, element by element."""
    return xp.imag(x) != 0


def isreal(x: Operand) -> Tensor:
    """Whether the imaginary part is zero, element by element."""
    return xp.imag(x) == 0


def _is_infinity(name: str, x: Operand, infinity: float, out: Any) -> Tensor:
    if iscomplexobj(x):
        raise TypeError(f"{name} is not defined for complex numbers, which have no sign; take .real or .imag first")
    return xp.equal(as_tensors(x)[0], infinity, out=out)


def isposinf(x: Operand, out: Any = None) -> Tensor:
    """Whether `x` is positive infinity, element by element."""
    return _is_infinity("isposinf", x, math.inf, out)


def isneginf(x: Operand, out: Any = None) -> Tensor:
    """Whether `x` is negative infinity, element by element."""
    return _is_infinity("isneginf", x, -math.inf, out)


def real_if_close(a: Operand, tol: float = 100) -> Tensor:
    """The real part if every imaginary part is below `tol`, and otherwise `a`. It waits, to know the dtype.

    A `tol` above 1 counts machine epsilons.
    """
    [x] = as_tensors(a)
    if x.dtype.kind != "c" or not xp.all(abs(x.imag) < (np.finfo(x.dtype).eps * tol if tol > 1 else tol)):
        return x
    return as_scalar(xp.real(x).copy(), False)


def _lines(name: str, x: Tensor, axis: int | None, bitorder: str) -> tuple[Tensor, int]:
    """With the axis to work along last, and where that came from."""
    if bitorder not in ("big", "little"):
        raise ValueError(f"{name}: the bit order must be 'big' or 'little', not {bitorder!r}")
    x = x.reshape(-1) if axis is None or not x.ndim else x
    axis = one_axis(operator.index(axis or 0), x.ndim)
    return xp.moveaxis(x, axis, -1), axis


def _of_length(bits: Tensor, length: int) -> Tensor:
    """Its last axis cut, or filled up with zeros."""
    if length <= bits.shape[-1]:
        return bits[along(bits.ndim - 1, 0, length)]
    zeros = xp.zeros((*bits.shape[:-1], length - bits.shape[-1]), dtype=bits.dtype, device=bits.device)
    return xp.concat([bits, zeros], axis=-1)


def packbits(a: Operand, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    """Each eight elements along an axis as the bits of one uint8, with zeros to fill the last."""
    [x] = as_tensors(a)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits needs bools or integers, not {x.dtype}")
    lines, axis = _lines("packbits", x.astype(bool, copy=False), axis, bitorder)
    count = -(-lines.shape[-1] // 8)
    bits = _of_length(lines, 8 * count).reshape(*lines.shape[:-1], count, 8)
    return xp.moveaxis(apply(ops.packbits, bits if bits.size > 8 else resplit(bits, None), bitorder=bitorder), -1, axis)


def unpackbits(a: Operand, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Tensor:
    """The bits of each uint8, along an axis. `count` says how many to keep or, if negative, to drop from the end."""
    [x] = as_tensors(a)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits needs uint8, not {x.dtype}")
    lines, axis = _lines("unpackbits", x, axis, bitorder)
    total = 8 * lines.shape[-1]
    count = total if count is None else operator.index(count)
    if count < -total:
        raise ValueError(f"unpackbits cannot drop {-count} of {total} bits")
    bits = apply(ops.unpackbits, lines, bitorder=bitorder).reshape(*lines.shape[:-1], total)
    return xp.moveaxis(_of_length(bits, total + count if count < 0 else count), -1, axis)
