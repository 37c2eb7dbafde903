"""Importing this registers the algorithms for order statistics, histograms and interpolation."""

from farhand.worker.pool.extended import statistics_bins, statistics_quantiles

__all__ = ["statistics_bins", "statistics_quantiles"]
