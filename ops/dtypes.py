"""Copies, and conversion between dtypes."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Result
from farhand.ops.rules import on_arrays
from farhand.protos import forms


def _astype(xp: Any, x: Any, *, dtype: DType) -> Any:
    # Values are immutable, so one that already has the dtype can be shared.
    return detached(xp.astype(xp.asarray(x), dtype, copy=False))


def detached(x: Any) -> Any:
    """The array itself, unless it would keep a larger buffer alive."""
    is_part = type(x) is np.ndarray and type(x.base) is np.ndarray and forms.stored_bytes(x) < x.base.nbytes
    return forms.copied(x) if is_part else x


def _copy(xp: Any, x: Any, *, order: str) -> Any:
    return detached(np.asarray(x, order="C") if order == "C" else x) if xp is np else x


astype = on_arrays(
    "astype",
    _astype,
    lambda x, *, dtype: (x.shape, dtype),
    gradient=lambda xp, g, y, x, dtype: (g,),
    pattern="elementwise",
)
copy = on_arrays(
    "copy",
    _copy,
    lambda x, *, order: (x.shape, x.dtype),
    gradient=lambda xp, g, y, x, order: (g,),
    gives_scalars=False,
    pattern="elementwise",
)
"""With `order` "C", or "K" for the order that `x` has."""


def _view(xp: Any, x: Any, *, dtype: DType) -> Any:
    return np.array(x).view(dtype)


def _view_joined(xp: Any, x: Any, *, dtype: DType) -> Any:
    return np.array(x, order="C").view(dtype).reshape(x.shape[:-1])


def _view_parted(xp: Any, x: Any, *, dtype: DType) -> Any:
    return np.array(x, order="C")[..., None].view(dtype)


def _view_rule(x: Meta, *, dtype: DType) -> Result:
    return x.shape, dtype


def _joined_rule(x: Meta, *, dtype: DType) -> Result:
    return x.shape[:-1], dtype


def _parted_rule(x: Meta, *, dtype: DType) -> Result:
    return (*x.shape, x.dtype.itemsize // dtype.itemsize), dtype


# Copies of the bytes as another dtype. The parts of a wider element lie along a last axis of their own.
view = on_arrays("view", _view, _view_rule, gradient=NOT_DIFFERENTIABLE, pattern="elementwise")
view_joined = on_arrays(
    "view_joined", _view_joined, _joined_rule, gradient=NOT_DIFFERENTIABLE, pattern="(parts)->()", label="view"
)
view_parted = on_arrays(
    "view_parted", _view_parted, _parted_rule, gradient=NOT_DIFFERENTIABLE, pattern="()->(parts)", label="view"
)
