"""Makes the public function for one of NumPy's ufuncs, with its options and methods.

They are plain functions, since an object with `__call__` would slow every call. Whatever goes beyond the standard is
the business of `farhand._numpy`, which loads when that is first asked for.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from farhand.client.arrays.apply import apply, apply_pair
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import Op


class _Methods(Protocol):
    reduce: Callable[..., Tensor]
    accumulate: Callable[..., Tensor]
    reduceat: Callable[..., Tensor]
    outer: Callable[..., Any]
    at: Callable[..., None]


class Unary(_Methods, Protocol):
    def __call__(self, x: Operand, /, **options: Any) -> Tensor: ...


class Binary(_Methods, Protocol):
    def __call__(self, x1: Operand, x2: Operand, /, **options: Any) -> Tensor: ...


def run(ufunc: np.ufunc, method: str, /, *arguments: Any, **options: Any) -> Any:
    """`getattr(ufunc, method)(*arguments, **options)`, on tensors."""
    return importlib.import_module("farhand._numpy").UFUNC_METHODS[method](ufunc, *arguments, **options)


def as_ufunc(function: Any, name: str, doc: str) -> Any:
    """Names and documents the function, and gives it the methods of NumPy's ufunc of that name."""
    function.__module__, function.__name__, function.__qualname__, function.__doc__ = "farhand", name, name, doc
    for method in _Methods.__annotations__:
        setattr(function, method, functools.partial(run, getattr(np, name), method))
    return function


def unary(op: Op, summary: str) -> Unary:
    def function(x: Operand, /, **options: Any) -> Any:
        return run(getattr(np, op.name), "__call__", x, **options) if options else apply(op, x)

    made: Unary = as_ufunc(function, op.name, f"{summary}, element by element.")
    return made


def binary(op: Op, summary: str) -> Binary:
    def function(x1: Operand, x2: Operand, /, **options: Any) -> Any:
        return run(getattr(np, op.name), "__call__", x1, x2, **options) if options else apply_pair(op, x1, x2)

    made: Binary = as_ufunc(function, op.name, f"{summary}, element by element.")
    return made
