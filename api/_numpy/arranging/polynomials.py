"""Polynomials as vectors of coefficients, the highest power's first."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

from farhand import _namespace as xp
from farhand import linalg
from farhand._namespace._arguments import as_tensors
from farhand._numpy.arranging.arrays import with_ndim
from farhand._numpy.arranging.signals import convolve
from farhand._numpy.statistics.arguments import on_host
from farhand._numpy.statistics.positions import trim_zeros
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.resplit import resplit
from farhand.client.arrays.tensor import Tensor


def _floating(x: Tensor) -> Tensor:
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def _coefficients(name: str, *given: Operand) -> list[Tensor]:
    vectors = [with_ndim(x, 1) for x in as_tensors(*given)]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError(f"{name} takes vectors of coefficients, not shapes {[x.shape for x in vectors]}")
    return vectors


def _horner(coefficients: Any, x: Tensor) -> Tensor:
    total = xp.zeros_like(x)
    for coefficient in coefficients:
        total = total * x + coefficient
    return total


def polyval(p: Operand, x: Operand) -> Tensor:
    """The polynomial's value at each element of `x`."""
    if on_host(p):
        return _horner(np.asarray(p), as_tensors(x)[0])
    places, coefficients = as_tensors(x, p)
    return _horner(coefficients, places)


def _surface(c: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Unlike the rest, `numpy.polynomial` has the lowest power first."""
    c = xp.flip(_floating(with_ndim(c, 2)), axis=(0, 1))
    return _horner([_horner(row, y) for row in xp.reshape(c, (*c.shape, *[1] * x.ndim))], x)


def polyval2d(x: Operand, y: Operand, c: Operand) -> Tensor:
    first, second, coefficients = as_tensors(x, y, c)
    if first.shape != second.shape:
        raise ValueError(f"polyval2d needs x and y of one shape, not {first.shape} and {second.shape}")
    return _surface(coefficients, first, second)


def polygrid2d(x: Operand, y: Operand, c: Operand) -> Tensor:
    first, second, coefficients = as_tensors(x, y, c)
    return _surface(coefficients, xp.reshape(first, (*first.shape, *[1] * second.ndim)), second)


def _aligned(a1: Operand, a2: Operand) -> list[Tensor]:
    pair = [with_ndim(x, 1) for x in as_tensors(a1, a2)]
    return [xp.pad(x, {0: (max(map(len, pair)) - len(x), 0)}) for x in pair]


def polyadd(a1: Operand, a2: Operand) -> Tensor:
    """The sum of two polynomials."""
    return xp.add(*_aligned(a1, a2))


def polysub(a1: Operand, a2: Operand) -> Tensor:
    """The first polynomial less the second."""
    return xp.subtract(*_aligned(a1, a2))


def _without_leading(p: Tensor, negligible: float = 0.0) -> Tensor:
    """From the first coefficient that counts, or else the last one alone. It waits for the data."""
    if len(p) < 2:
        return p
    counts = xp.concat([~(abs(p[:-1]) <= negligible) if negligible else p[:-1] != 0, np.ones(1, bool)])
    return p[int(counts.argmax()) :]


def polymul(a1: Operand, a2: Operand) -> Tensor:
    """The product of two polynomials. Leading zeros are dropped first, so its length depends on the data."""
    first, second = (_without_leading(p) if len(p) else xp.pad(p, (0, 1)) for p in _coefficients("polymul", a1, a2))
    return convolve(first, second)


def polydiv(u: Operand, v: Operand) -> tuple[Tensor, Tensor]:
    """The quotient and the remainder, whose length depends on the data: it drops leading terms of size up to 1e-8."""
    dividend, divisor = map(_floating, _coefficients("polydiv", u, v))
    if not len(dividend) or not len(divisor):
        raise IndexError(f"polydiv needs at least one coefficient in each, not {len(dividend)} and {len(divisor)}")
    rest, scale, terms = dividend.astype(np.result_type(dividend.dtype, divisor.dtype)), 1.0 / divisor[0], []
    for at in range(len(dividend) - len(divisor) + 1):
        terms.append(scale * rest[at])
        rest[at : at + len(divisor)] -= terms[-1] * divisor
    return xp.asarray(terms) if terms else xp.zeros_like(rest[:1]), _without_leading(rest, 1e-8)


def _order(name: str, m: int) -> range:
    if m < 0:
        raise ValueError(f"{name}: the order must not be negative, but is {m}")
    return range(int(m))


def polyder(p: Operand, m: int = 1) -> Tensor:
    """The polynomial's derivative of order `m`."""
    [x] = _coefficients("polyder", p)
    for _ in _order("polyder", m):
        x = x[:-1] * xp.arange(len(x) - 1, 0, -1, device=x.device)
    return x


def polyint(p: Operand, m: int = 1, k: Operand | None = None) -> Tensor:
    """The polynomial integrated `m` times. `k` is the constant to add each time, or one for each time."""
    x, constants = _coefficients("polyint", p, 0.0 if k is None else k)
    if len(constants) != 1 and len(constants) < m:
        raise ValueError(f"polyint takes one constant, or one for each of the {m} integrals, not {len(constants)}")
    for count in _order("polyint", m):
        at = count % len(constants)
        x = xp.concat([x / xp.arange(len(x), 0, -1, device=x.device), constants[at : at + 1]])
    return x


def poly(seq_of_zeros: Operand) -> Tensor:
    """The polynomial that has these roots and a first coefficient of 1, or a square matrix's characteristic one.

    It is real if complex roots come in conjugate pairs, and it waits to find that out.
    """
    zeros = with_ndim(as_tensors(seq_of_zeros)[0], 1)
    if zeros.ndim == 2 and zeros.shape[0] == zeros.shape[1] > 0:
        zeros = linalg.eigvals(zeros)
    if zeros.ndim != 1:
        raise ValueError(f"poly takes a vector of roots or a square matrix, not shape {zeros.shape}")
    if not len(zeros):
        return xp.ones((), device=zeros.device)
    zeros = zeros.astype(np.float64) if zeros.dtype == np.float16 else _floating(zeros)
    factors = xp.stack([xp.ones_like(zeros), -zeros], axis=1)
    product: Tensor = functools.reduce(convolve, factors, xp.ones_like(zeros[:1]))
    if zeros.dtype.kind == "c" and xp.all(xp.sort(zeros) == xp.sort(xp.conj(zeros))):
        return product.real.copy()
    return product


def roots(p: Operand) -> Tensor:
    """Where the polynomial is zero. It waits, since the data decide how many there are, and whether they are real."""
    [x] = _coefficients("roots", p)
    x = _floating(trim_zeros(x, "f"))
    core = trim_zeros(x, "b")
    if len(core) < 2:
        return xp.zeros(len(x) - len(core), device=x.device)
    below = xp.eye(len(core) - 2, len(core) - 1, dtype=x.dtype, device=x.device)
    found = linalg.eigvals(xp.concat([(-core[1:] / core[0])[None], below]))
    found = found.real if x.dtype.kind == "f" and not found.imag.any() else found
    return xp.pad(found, (0, len(x) - len(core)))


def vander(x: Operand, N: int | None = None, increasing: bool = False) -> Tensor:
    """A matrix whose columns are the powers of the vector `x` below `N`, the highest first unless `increasing`."""
    [base] = as_tensors(x)
    if base.ndim != 1:
        raise ValueError(f"vander takes a vector, not shape {base.shape}")
    shape, dtype = (len(base), len(base) if N is None else N), np.promote_types(base.dtype, np.int64)
    if shape[1] < 2:
        return xp.ones(shape, dtype=dtype, device=base.device)
    factors = xp.broadcast_to(base[:, None], (shape[0], shape[1] - 1))
    powers = xp.cumulative_prod(factors, axis=1, dtype=dtype, include_initial=True)
    return powers if increasing else powers[:, ::-1].copy()


def _check_samples(x: Tensor, y: Tensor, *weights: Tensor) -> None:
    if x.ndim != 1 or not len(x):
        raise TypeError(f"polyfit: x must be a vector that is not empty, but has shape {x.shape}")
    if y.ndim not in (1, 2) or len(y) != len(x):
        raise TypeError(f"polyfit: y must be a vector or a matrix with {len(x)} rows, but has shape {y.shape}")
    if any(w.shape != x.shape for w in weights):
        raise TypeError(f"polyfit: w must have one weight for each of {len(x)} points, not shape {weights[0].shape}")


def polyfit(
    x: Operand,
    y: Operand,
    deg: int,
    rcond: float | None = None,
    full: bool = False,
    w: Operand | None = None,
    cov: bool | Literal["unscaled"] = False,
) -> Any:
    """The polynomial of degree `deg` with the least sum of squares of `w * (p(x) - y)`, for each column of `y`.

    With `full` there follow the residuals, the rank, the singular values and `rcond`. Otherwise, with `cov`, the
    coefficients' covariance does. Unlike NumPy it gives no `RankWarning`, which would take a wait: see the rank.
    """
    count = len(_order("polyfit", deg)) + 1
    places, targets, *weights = map(_floating, as_tensors(x, y, *[] if w is None else [w]))
    _check_samples(places, targets, *weights)
    spare, is_scaled = len(places) - count, cov != "unscaled"
    if cov and is_scaled and not full and spare < 1:
        raise ValueError(f"polyfit needs over {count} points to scale the covariance; pass cov='unscaled'")
    cutoff: Any = len(places) * np.finfo(places.dtype).eps if rcond is None else rcond
    design, per_column = vander(places, count), (..., *[None] * (targets.ndim - 1))
    for weight in weights:
        design, targets = design * weight[:, None], targets * weight[per_column]
    scales = xp.sqrt((design * design).sum(0))  # Powers differ widely in size, which would cost digits.
    design = design / scales
    scaled, residuals, rank, values = linalg.lstsq(design, targets, float(cutoff))
    fit = scaled / scales[per_column]
    if full or not cov:
        return (fit, residuals, rank, values, cutoff) if full else fit
    covariance = (linalg.inv(resplit(design.T @ design, None)) / (scales[:, None] * scales))[per_column]
    if is_scaled:  # The shape of `residuals` would take a wait.
        covariance = covariance * ((abs(design @ scaled - targets) ** 2).sum(0) / spare)
    return fit, covariance
