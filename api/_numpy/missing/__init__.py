"""Reductions that skip NaNs, and sliding windows."""

from collections.abc import Callable
from typing import Any

__all__: list[str] = []
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
