"""Turns what the user wrote between brackets into an op's attribute and operands."""

from __future__ import annotations

import operator
import sys
from typing import Any

import numpy as np

from farhand.ops.indexing import Key, KeyPart
from farhand.protos.errors import UnimplementedError


def parse_key(key: Any) -> tuple[Key, tuple[Any, ...]]:
    """The `key` attribute, and the arrays that the key refers to, of which basic indexing has none."""
    return (tuple(map(_part, key)) if isinstance(key, tuple) else (_part(key),)), ()


def _part(part: Any) -> KeyPart:
    if type(part) is int or part is None or part is Ellipsis:
        return part
    if isinstance(part, slice):
        return _bound(part.start), _bound(part.stop), _bound(part.step)
    if isinstance(part, list | tuple | range | bool):
        part = np.asarray(part) if part != [] else np.empty(0, int)
    if hasattr(part, "dtype") and not isinstance(part, np.integer):
        if part.dtype.kind == "b":
            raise UnimplementedError("indexing with a boolean mask is not supported; use farhand.where")
        if part.dtype.kind in "iu":
            raise UnimplementedError("indexing with an integer array is not supported; use slices or int(index)")
        raise IndexError(f"an index must be an integer, a slice, None or ..., not of dtype {part.dtype}")
    try:
        return operator.index(part)
    except TypeError:
        raise IndexError(f"an index must be an integer, a slice, None or ..., not {part!r}") from None


def _bound(bound: Any) -> int | None:
    if bound is None:
        return None
    try:
        # Clamping changes no slice of a real array, and keeps the number within what the wire carries.
        return max(-sys.maxsize, min(operator.index(bound), sys.maxsize))
    except TypeError:
        raise TypeError(f"slice bounds must be integers or None, not {bound!r}") from None
