"""Reductions that skip NaNs, and sliding windows."""

from collections.abc import Callable
from typing import Any

from farhand._numpy.missing.reductions import (
    nanargmax,
    nanargmin,
    nancumprod,
    nancumsum,
    nanmax,
    nanmean,
    nanmin,
    nanprod,
    nanstd,
    nansum,
    nanvar,
)
from farhand._numpy.missing.windows import sliding_window_view

__all__ = [
    "nanargmax",
    "nanargmin",
    "nancumprod",
    "nancumsum",
    "nanmax",
    "nanmean",
    "nanmin",
    "nanprod",
    "nanstd",
    "nansum",
    "nanvar",
    "sliding_window_view",
]
TRANSLATIONS: dict[str, Callable[..., Any]] = {"lib.stride_tricks.sliding_window_view": sliding_window_view}
