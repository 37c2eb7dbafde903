"""Reading and writing part of an array.

A key is a tuple of integers, None, Ellipsis and `(start, stop, step)` triples. The triples stand for slices, which
Python 3.11 cannot hash.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from farhand.ops.base import REGISTRY, Meta, Result, Shape, define, meta
from farhand.ops.rules import Input, check_fits, on_arrays, shape_of, stretches

KeyPart = int | EllipsisType | tuple[int | None, int | None, int | None] | None
Key = tuple[KeyPart, ...]
Path = tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]
"""The way from an array to one of its views: each step is a view op's name and attributes."""


def picks_element(key: Key, ndim: int) -> bool:
    """Whether the key is one integer for each axis, for which NumPy gives a scalar and not a view."""
    return len(key) == ndim and all(type(part) is int for part in key)


@functools.lru_cache(maxsize=1024)
def _with_slices(key: Key) -> tuple[Any, ...]:
    return tuple([slice(*part) if isinstance(part, tuple) else part for part in key])


def _indexed_shape(shape: Shape, key: Key) -> Shape:
    ellipses = key.count(...)
    if ellipses > 1:
        raise IndexError(f"an index may hold one ellipsis (...), but this one holds {ellipses}")
    used = len(key) - ellipses - key.count(None)
    if used > len(shape):
        raise IndexError(f"too many indices: {used} for an array of shape {shape}")
    result: list[int] = []
    axis = 0
    for part in key:
        if part is None:
            result.append(1)
        elif isinstance(part, EllipsisType):
            end = axis + len(shape) - used
            result += shape[axis:end]
            axis = end
        else:
            if isinstance(part, tuple):
                result.append(len(range(shape[axis])[slice(*part)]))
            elif not -shape[axis] <= part < shape[axis]:
                raise IndexError(f"index {part} is out of bounds for axis {axis} of shape {shape}")
            axis += 1
    return (*result, *shape[axis:])


def _index(xp: Any, x: Any, *, key: Key) -> Any:
    return x[_with_slices(key)]


def _index_rule(x: Meta, *, key: Key) -> Result:
    return _indexed_shape(x.shape, key), x.dtype


# How to turn a view's content back into its parent's, for the view ops whose kernels may copy: reshape does when the
# layout is in the way, and flip does in libraries without negative strides.
_UNDO: dict[str, Callable[..., Any]] = {
    "reshape": lambda xp, view, parent, *, shape: xp.reshape(view, parent.shape),
    "flip": lambda xp, view, parent, *, axis: xp.flip(view, axis=axis),
}


def _assign(xp: Any, array: Any, value: Any, *, path: Path, key: Key) -> Any:
    if not path:
        array[_with_slices(key)] = value
        return array
    name, attrs = path[0][0], dict(path[0][1])
    view = _assign(xp, REGISTRY[name].bind(xp, attrs)(array), value, path=path[1:], key=key)
    if name in _UNDO and not (isinstance(view, np.ndarray) and np.may_share_memory(view, array)):
        array[...] = _UNDO[name](xp, view, array, **attrs)
    return array


def _assign_rule(root: Meta, value: Input, *, path: Path, key: Key) -> Result:
    view = root
    for name, attrs in path:
        rule: Any = REGISTRY[name].infer
        view = meta(*rule(view, **dict(attrs)))
    target, given = _indexed_shape(view.shape, key), shape_of(value)
    # NumPy lets a value have extra leading axes of length 1, unless it is for a single element.
    extra = 0 if picks_element(key, view.ndim) else len(given) - len(target)
    if not stretches(given, (1,) * extra + target):
        raise ValueError(f"cannot assign a value of shape {given} to a selection of shape {target}")
    check_fits(value, root.dtype)
    return root.shape, root.dtype


index = on_arrays("index", _index, _index_rule, view=True)
element = on_arrays("element", _index, _index_rule, at_home=True)
assign = define("assign", _assign, _assign_rule, in_place=True)
