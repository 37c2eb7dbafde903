"""Training across workers."""

from farhand.distribute._coordinator import Coordinator

__all__ = ["Coordinator"]
