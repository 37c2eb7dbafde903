"""Order statistics, histograms and sets."""

from collections.abc import Callable
from typing import Any

from farhand._numpy.statistics.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
