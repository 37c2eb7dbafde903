"""Conversion between dtypes."""

from __future__ import annotations

from typing import Any

from farhand.ops.base import DType
from farhand.ops.rules import on_arrays


def _astype(xp: Any, x: Any, *, dtype: DType) -> Any:
    # Values are immutable, so one that already has the dtype can be shared.
    return xp.astype(xp.asarray(x), dtype, copy=False)


astype = on_arrays("astype", _astype, lambda x, *, dtype: (x.shape, dtype), gradient=lambda xp, g, y, x, dtype: (g,))
