"""The steps of a generator's `choice` and `multivariate_normal`, which are made of other ops."""

from __future__ import annotations

import math
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

from farhand import _namespace as xp
from farhand import linalg
from farhand._guards import guarded
from farhand.client.arrays.resplit import resplit
from farhand.client.arrays.tensor import Tensor

if TYPE_CHECKING:
    from farhand.random import Generator

_UNITS = 2.0**62  # In a probability of 1. Sums of integers are the same however a pool cuts them.


def probabilities(p: Any, length: int, least: int) -> Any:
    """`p` as float64, if it has one for each element and at least so many are positive."""
    if p.shape != (length,):
        raise ValueError(f"choice needs a probability for each of {length} elements, but p has shape {p.shape}")
    if p.dtype.kind == "c":
        raise TypeError("choice takes real probabilities, not complex ones")
    slack = math.sqrt(np.finfo(p.dtype if p.dtype.kind == "f" else np.float64).eps)
    p = p.astype(np.float64, copy=False)
    p = guarded(p, (p >= 0).all() & (abs(p.sum() - 1) <= slack), "choice: p must not be negative, and must sum to 1")
    problem = f"choice: fewer than {least} elements have a probability above 0, so it needs replace=True"
    return guarded(p, (p > 0).sum() >= least, problem) if least else p


def weighted(source: Generator, p: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Indices with these probabilities."""
    ends = xp.cumulative_sum((p * _UNITS).astype(np.int64))
    return xp.searchsorted(ends, source.integers(ends[-1], size=shape), side="right")


def weighted_and_distinct(source: Generator, p: Tensor, count: int) -> Tensor:
    """The winners of a race in which each index takes an exponential time, at the rate of its probability."""
    return xp.argsort(xp.log(source.standard_exponential(p.shape)) - xp.log(p))[:count]


def distinct(source: Generator, length: int, count: int) -> Tensor:
    """So many different indices below `length`, with work that goes by `count`."""
    if 4 * count > length:
        return source.permutation(length)[:count]
    # The first of each value in a longer series. The chance that there are too few is below 1e-30, and is an error.
    series = source.integers(length, size=count + count // 2 + 100)
    order = xp.argsort(series)
    is_repeat = xp.diff(xp.take(series, order), prepend=-1) == 0
    return xp.take(series, xp.sort(xp.where(is_repeat, len(series), order))[:count])


def square_root(cov: Any, method: str, check_valid: str, tol: float) -> Any:
    """A matrix `a` for which `a @ a.T` is the covariance. For a host array, NumPy finds it."""
    if method not in ("svd", "eigh", "cholesky"):
        raise ValueError(f"multivariate_normal: the method must be 'svd', 'eigh' or 'cholesky', not {method!r}")
    if check_valid not in ("warn", "raise", "ignore"):
        raise ValueError(f"multivariate_normal: check_valid must be 'warn', 'raise' or 'ignore', not {check_valid!r}")
    cov, library = (resplit(cov, None), linalg) if isinstance(cov, Tensor) else (cov, np.linalg)
    if method == "cholesky":
        return library.cholesky(cov)
    values, vectors = library.eigh(cov)
    root = vectors * abs(values) ** 0.5
    if check_valid == "ignore":
        return root
    holds = (abs(root @ root.T - cov) <= tol + tol * abs(cov)).all()
    problem = "multivariate_normal: the covariance is not symmetric positive-semidefinite; see check_valid='ignore'"
    if check_valid == "raise" or isinstance(holds, Tensor):
        return guarded(root, holds, problem)
    if not holds:
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
    return root
