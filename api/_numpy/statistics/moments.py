"""Ranges, weighted means, covariances and correlations."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand._guards import guarded
from farhand._namespace._arguments import Ints, as_dtype
from farhand._namespace.creation import full, zeros
from farhand._namespace.manipulation import broadcast_to, concat
from farhand._numpy.pointwise.outputs import stored
from farhand._numpy.statistics.arguments import as_known, axes_of, lined_up, tensors
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.ops import elementwise


def ptp(a: Operand, axis: Ints | None = None, out: Any = None, keepdims: bool = False) -> Tensor:
    """The largest element less the smallest, in their own dtype."""
    [x] = tensors(a)
    return stored("ptp", x.max(axis, keepdims=keepdims) - x.min(axis, keepdims=keepdims), out, "same_kind")


def average(
    a: Operand,
    axis: Ints | None = None,
    weights: Operand | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and with `returned` the sum of the weights too.

    `weights` has the shape of `a`, or that of its given axes. If they sum to 0, reading raises `ZeroDivisionError`.
    """
    x, given = tensors(a, weights)
    axes = axes_of(x, axis)
    if given is None:
        mean = x.mean(axes, keepdims=keepdims)
        if not returned:
            return mean
        count = np.prod([x.shape[each] for each in axes])
        return mean, as_scalar(full(mean.shape, count, dtype=mean.dtype, device=mean.device))
    dtype = np.result_type(x.dtype, given.dtype, *[np.float64] * (x.dtype.kind in "biu"))
    given = lined_up("average", given, x, axis).astype(dtype, copy=False)
    total = given.sum(axes, keepdims=keepdims)
    total = guarded(total, total != 0, "average: the weights sum to zero, so they give no mean", ZeroDivisionError)
    mean = (x * given).sum(axes, keepdims=keepdims) / total
    if not returned:
        return mean
    return mean, total if total.shape == mean.shape else broadcast_to(total, mean.shape).copy()


def _observation_weights(name: str, given: Any, count: int) -> Any:
    weights = as_known(given).astype(np.float64)
    if name == "fweights":
        weights = guarded(weights, weights == weights.round(), "cov: fweights must be whole numbers", TypeError)
    if weights.shape != (count,):
        raise RuntimeError(f"cov: {name} has shape {weights.shape}, but needs one for each of {count} observations")
    return guarded(weights, ~(weights < 0), f"cov: {name} must not be negative")


def cov(
    m: Operand,
    y: Operand | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand | None = None,
    aweights: Operand | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """The covariances of the rows of `m` and `y`, or of their columns if `rowvar` is false.

    `fweights` count how often each observation was made, and `aweights` say how much it matters.
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError(f"cov: ddof must be a whole number, not {ddof}")
    ddof = int(not bias) if ddof is None else int(ddof)
    given = [each for each in tensors(m, y, fweights, aweights)[:2] if each is not None]
    if any(each.ndim > 2 for each in given):
        raise ValueError(f"cov takes vectors or matrices, not shapes {[each.shape for each in given]}")
    wanted = as_dtype(dtype, np.result_type(np.float64, *[each.dtype for each in given]))
    x, *more = (each.astype(wanted, copy=False)[(None,) * (2 - each.ndim)] for each in given)
    if not rowvar:
        x, more = x if given[0].ndim == 1 else x.T, [each if len(each) == 1 else each.T for each in more]
    if not len(x):
        return zeros((0, 0), device=x.device)
    x = concat([x, *more]) if more else x
    named = {"fweights": fweights, "aweights": aweights}
    checked = [None if each is None else _observation_weights(name, each, x.shape[1]) for name, each in named.items()]
    _, often, much = tensors(x, *checked)
    weights = much if often is None else often if much is None else often * much
    deviations = (x - average(x, 1, weights, keepdims=True)).astype(wanted, copy=False)
    if weights is None:
        weighted, scale = deviations, np.float64(1 / (x.shape[1] - ddof) if x.shape[1] > ddof else np.inf)
    else:
        total = weights.sum()
        freedom = total - (ddof if much is None else ddof * (weights * much).sum() / total)
        weighted, scale = deviations * weights, 1 / freedom.clip(0)
    products = deviations @ (weighted.conj() if wanted.kind == "c" else weighted).T
    result: Tensor = (products * scale).astype(products.dtype, copy=False)
    return result[0, 0, ...] if len(result) == 1 else result


def corrcoef(x: Operand, y: Operand | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None) -> Tensor:
    """Pearson's correlations of the rows of `x` and `y`, or of their columns if `rowvar` is false."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    deviations = apply(elementwise.sqrt, c.diagonal().real)
    c = c / deviations[:, None] / deviations
    # Rounding may leave one just outside.
    return c.real.clip(-1, 1) + 1j * c.imag.clip(-1, 1) if c.dtype.kind == "c" else c.clip(-1, 1)
