"""Ufuncs, other functions of each element, and functions that write in place."""

from collections.abc import Callable
from typing import Any

__all__: list[str] = []
TRANSLATIONS: dict[str, Callable[..., Any]] = {}
