"""Making, joining, splitting and indexing arrays, and products, signals and polynomials."""

from collections.abc import Callable
from typing import Any

__all__: list[str] = []
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
