"""A program's result as plain data, and how two differ."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.tree import Above, branches
from farhand.client.arrays.variable import Variable

Result = dict[str, Any]  # Each node of a nest, by the way to it.


def captured(node: Any, way: str = "result", above: Above = ()) -> Result:
    """Fetches and copies the leaves, so that they outlive their context and no later run can change them."""
    if (found := branches(node, above)) is not None:
        result: Result = {way: f"a {type(node).__name__} of {len(found)}"}
        for key, branch in found.items():
            result |= captured(branch, f"{way}[{key!r}]", (*above, node))
        return result
    if isinstance(node, Tensor | Variable):
        node = node.numpy()
    if isinstance(node, np.ndarray) and node.dtype.hasobject:
        return captured(node.tolist(), way, above)
    return {way: np.array(node) if isinstance(node, np.ndarray | np.generic | float | complex) else node}


def difference(expected: Result, found: Result) -> str | None:
    """The first one, in words."""
    for way, old in expected.items():
        if way not in found:
            return f"{way} is missing"
        new = found[way]
        if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
            if problem := _array_difference(old, new):
                return f"{way} {problem}"
        elif type(old) is not type(new) or old != new:
            return f"{way} is {new!r} instead of {old!r}"
    return None


def _array_difference(old: NDArray[Any], new: NDArray[Any]) -> str | None:
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"is {new.dtype} of shape {new.shape} instead of {old.dtype} of shape {old.shape}"
    before, after = (np.frombuffer(array.tobytes(), np.uint8).reshape(old.size, old.itemsize) for array in (old, new))
    if not (changed := np.flatnonzero((before != after).any(axis=1))).size:
        return None
    index = tuple(map(int, np.unravel_index(changed[0], old.shape)))
    values = f"is {new[index].item()!r} instead of {old[index].item()!r}"
    return f"differs in {changed.size} of {old.size} elements: that at {index} {values}" if index else values
