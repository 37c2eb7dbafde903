"""The ops behind NumPy's order statistics, histograms and interpolation, and the one that checks their input."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.ops.base import NOT_DIFFERENTIABLE, define
from farhand.ops.extended import statistics_bins, statistics_partitions, statistics_quantiles, statistics_tables

__all__ = ["require", "statistics_bins", "statistics_partitions", "statistics_quantiles", "statistics_tables"]

_ERRORS = {kind.__name__: kind for kind in (ValueError, TypeError, ZeroDivisionError)}


def _require(xp: Any, holds: Any, *, error: str, message: str) -> Any:
    if not holds:
        raise _ERRORS[error](message)
    return holds


require = define("require", _require, lambda holds, **_: ((), np.dtype(bool)), gradient=NOT_DIFFERENTIABLE)
"""Its one bool, unless that is false. Then it fails, and so does whatever is computed from it."""
