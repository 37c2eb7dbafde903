"""Tools for testing your own programs."""

from farhand.cluster.proxy import FaultProxy

__all__ = ["FaultProxy"]
