"""The standard's reductions with NumPy's parameters, and NumPy's other names for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_axes, as_dtype, as_tensors
from farhand._numpy.pointwise import methods, outputs
from farhand._numpy.pointwise.methods import ABSENT
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import many_axes


def _totalling(ufunc: np.ufunc, plain: Callable[..., Tensor]) -> Callable[..., Any]:
    def total(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ABSENT,
        where: Any = True,
    ) -> Any:
        if out is None and initial is ABSENT and where is True:
            return plain(a, axis=axis, dtype=dtype, keepdims=keepdims)
        return methods.reduce(ufunc, a, axis, dtype, out, keepdims, initial, where)

    return total


def _extreme(ufunc: np.ufunc, plain: Callable[..., Tensor], name: str, word: str) -> Callable[..., Tensor]:
    def extreme(
        a: Operand,
        axis: Ints | None = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = ABSENT,
        where: Operand = True,
    ) -> Any:
        if out is None and initial is ABSENT and where is True:
            return plain(a, axis=axis, keepdims=keepdims)
        return methods.reduce(ufunc, a, axis, None, out, keepdims, initial, where)

    extreme.__name__ = extreme.__qualname__ = name
    extreme.__doc__ = f"The {word} element, counting `initial` as one. `where` picks some, and needs `initial`."
    return extreme


def _truth(ufunc: np.ufunc, plain: Callable[..., Tensor]) -> Callable[..., Any]:
    def truth(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True) -> Any:
        if out is None and where is True:
            return plain(a, axis=axis, keepdims=keepdims)
        return methods.reduce(ufunc, a, axis, bool, out, keepdims, ABSENT, where)

    return truth


def _place_of(plain: Callable[..., Tensor]) -> Callable[..., Any]:
    def place(a: Any, axis: Any = None, out: Any = None, *, keepdims: bool = False) -> Any:
        return outputs.stored(plain.__name__, plain(a, axis=axis, keepdims=keepdims), out, "same_kind")

    return place


amax = _extreme(np.maximum, xp.max, "amax", "largest")
amin = _extreme(np.minimum, xp.min, "amin", "smallest")


def _running(ufunc: np.ufunc, a: Operand, axis: int | None, dtype: DTypeLike | None, out: Any) -> Tensor:
    [x] = as_tensors(a)
    lines = x.reshape(-1) if x.ndim != 1 and (axis is None or not x.ndim) else x
    result: Tensor = methods.accumulate(ufunc, lines, axis, dtype, out)
    return result


def cumsum(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
    """The running sum along an axis, or along the flattened tensor if `axis` is None."""
    return _running(np.add, a, axis, dtype, out)


def cumprod(a: Operand, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
    """The running product along an axis, or along the flattened tensor if `axis` is None."""
    return _running(np.multiply, a, axis, dtype, out)


def _averaged(x: Tensor, axis: Any, dtype: Any, keepdims: bool, mask: Tensor | None, ddof: float = 0) -> Tensor:
    """The sum in `dtype` over the count less `ddof`, in the sum's dtype."""
    total: Tensor = methods.reduce(np.add, x, axis, dtype, None, keepdims, where=True if mask is None else mask)
    if mask is None:
        count: Any = np.float64(max(math.prod([x.shape[at] for at in many_axes(axis, x.ndim)]) - ddof, 0))
    else:
        count = xp.maximum(xp.count_nonzero(xp.broadcast_to(mask, x.shape), axis=axis, keepdims=keepdims) - ddof, 0)
    quotient: Tensor = total / count
    return quotient.astype(total.dtype, copy=False)


def _masked(name: str, a: Any, where: Any, *others: Any) -> tuple[Tensor, Tensor | None]:
    x = as_tensors(a, *[each for each in (where, *others) if isinstance(each, Tensor)])[0]
    return x, None if where is True else outputs.as_mask(name, where, x)


def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    if dtype is None and out is None and where is True:
        return xp.mean(a, axis=axis, keepdims=keepdims)
    x, mask = _masked("mean", a, where)
    wanted = as_dtype(dtype, x.dtype if x.dtype.kind in "fc" else np.float64)
    if dtype is None and hasattr(out, "dtype"):
        wanted = np.result_type(wanted, out.dtype)
    if mask is None and wanted.kind in "fc":
        return outputs.stored("mean", xp.mean(x.astype(wanted, copy=False), axis=axis, keepdims=keepdims), out)
    wide = np.float32 if wanted == np.float16 else wanted
    return outputs.stored("mean", _averaged(x, as_axes(axis), wide, keepdims, mask).astype(wanted, copy=False), out)


def _variance(x: Tensor, axis: Any, dtype: Any, ddof: float, keepdims: bool, mask: Tensor | None, mean: Any) -> Tensor:
    dtype = np.float64 if dtype is None and x.dtype.kind in "biu" else dtype
    deviations = x - (_averaged(x, axis, dtype, True, mask) if mean is None else mean)
    if mask is not None:  # What is left out must not reach a gradient either.
        deviations = xp.where(mask, deviations, 0)
    squares = deviations.real**2 + deviations.imag**2 if deviations.dtype.kind == "c" else deviations * deviations
    return _averaged(squares, axis, dtype, keepdims, mask, ddof)


def _spread(plain: Callable[..., Tensor]) -> Callable[..., Any]:
    name = plain.__name__

    def spread(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
        mean: Any = None,
        correction: float | None = None,
    ) -> Any:
        if correction is not None and ddof != 0:
            raise ValueError(f"{name} takes ddof= or correction=, not both")
        ddof, (x, mask) = ddof if correction is None else correction, _masked(name, a, where, mean)
        is_widened = dtype is None or (as_dtype(dtype).kind == "f" and np.can_cast(x.dtype, dtype))
        if mask is None and mean is None and is_widened:
            result = plain(
                x if dtype is None else x.astype(dtype, copy=False), axis=axis, correction=ddof, keepdims=keepdims
            )
        else:
            result = _variance(x, as_axes(axis), dtype, ddof, keepdims, mask, mean)
            result = xp.sqrt(result).astype(result.dtype, copy=False) if plain is xp.std else result
        return outputs.stored(name, result, out)

    return spread


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "all": _truth(np.logical_and, xp.all),
    "any": _truth(np.logical_or, xp.any),
    "argmax": _place_of(xp.argmax),
    "argmin": _place_of(xp.argmin),
    "max": amax,
    "mean": _mean,
    "min": amin,
    "prod": _totalling(np.multiply, xp.prod),
    "std": _spread(xp.std),
    "sum": _totalling(np.add, xp.sum),
    "var": _spread(xp.var),
}
