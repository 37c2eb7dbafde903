"""What NumPy keeps in `numpy.lib`, where libraries such as xarray look for it."""

from farhand.lib import stride_tricks

__all__ = ["stride_tricks"]
