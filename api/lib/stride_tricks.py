"""Views whose elements overlap."""

from farhand._numpy.missing.windows import sliding_window_view

__all__ = ["sliding_window_view"]
