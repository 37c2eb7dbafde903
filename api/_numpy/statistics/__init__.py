"""Order statistics, histograms and sets."""

from collections.abc import Callable
from typing import Any

from farhand._numpy.statistics import ordering, sets
from farhand._numpy.statistics.histograms import (
    bincount,
    digitize,
    histogram,
    histogram2d,
    histogram_bin_edges,
    histogramdd,
)
from farhand._numpy.statistics.interpolation import interp
from farhand._numpy.statistics.moments import average, corrcoef, cov, ptp
from farhand._numpy.statistics.ordering import argpartition, lexsort, partition, sort_complex
from farhand._numpy.statistics.positions import (
    argwhere,
    ediff1d,
    flatnonzero,
    ravel_multi_index,
    trim_zeros,
    unravel_index,
)
from farhand._numpy.statistics.quantiles import median, nanmedian, nanpercentile, nanquantile, percentile, quantile
from farhand._numpy.statistics.sets import intersect1d, setdiff1d, setxor1d, union1d, unique

__all__ = [
    "argpartition",
    "argwhere",
    "average",
    "bincount",
    "corrcoef",
    "cov",
    "digitize",
    "ediff1d",
    "flatnonzero",
    "histogram",
    "histogram2d",
    "histogram_bin_edges",
    "histogramdd",
    "interp",
    "intersect1d",
    "lexsort",
    "median",
    "nanmedian",
    "nanpercentile",
    "nanquantile",
    "partition",
    "percentile",
    "ptp",
    "quantile",
    "ravel_multi_index",
    "setdiff1d",
    "setxor1d",
    "sort_complex",
    "trim_zeros",
    "union1d",
    "unique",
    "unravel_index",
]
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "argsort": ordering.argsort,
    "isin": sets.isin,
    "searchsorted": ordering.searchsorted,
    "sort": ordering.sort,
}
