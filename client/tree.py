"""Nested lists, tuples and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable
from typing import Any

from farhand.protos.errors import InvalidArgumentError

MAX_DEPTH = 100


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """The same nesting, in containers of the same types, with `function` applied to all else."""
    if not isinstance(tree, list | tuple | dict):
        return function(tree)
    if depth >= MAX_DEPTH:
        raise InvalidArgumentError(f"the structure is nested more than {MAX_DEPTH} deep, or contains itself")
    if isinstance(tree, dict):
        result = copy.copy(tree)
        for key, branch in tree.items():
            result[key] = map_leaves(function, branch, depth + 1)
        return result
    branches = [map_leaves(function, branch, depth + 1) for branch in tree]
    return type(tree)(*branches) if hasattr(tree, "_fields") else type(tree)(branches)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def with_leaves(tree: Any, new: Iterable[Any]) -> Any:
    remaining = iter(new)
    return map_leaves(lambda _: next(remaining), tree)
