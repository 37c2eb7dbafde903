"""The ops behind NumPy's order statistics, histograms and interpolation."""

from farhand.ops.extended import statistics_quantiles

__all__ = ["statistics_quantiles"]
