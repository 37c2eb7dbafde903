"""Reading and writing part of an array.

A key is a tuple of integers, None, Ellipsis and `(start, stop, step)` triples. The triples stand for slices, which
Python 3.11 cannot hash. ARRAY stands for the next of the op's remaining operands: a mask, an integer array, or an
integer that has been `lifted` out of the key.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any, NamedTuple

import numpy as np

from farhand.ops.base import REGISTRY, Meta, Op, Result, Shape, define, meta
from farhand.ops.rules import Input, broadcast, check_fits, on_arrays, shape_of, stretches, unbroadcast

ARRAY = "array"
KeyPart = int | str | EllipsisType | tuple[int | None, int | None, int | None] | None
Key = tuple[KeyPart, ...]
Path = tuple[tuple[str, tuple[tuple[str, Any], ...]], ...]
"""The way from an array to one of its views: each step is a view op's name and attributes.

The operands that its keys refer to come before those of a write's own key.
"""


def picks_element(key: Key, ndim: int) -> bool:
    """Whether the key is one integer for each axis, for which NumPy gives a scalar and not a view."""
    return len(key) == ndim and all(type(part) is int for part in key)


def lifted(key: Key) -> tuple[Key, list[int]]:
    """A basic key with its integers as operands, so that one call serves for any index. No rule checks their bounds."""
    return tuple([ARRAY if type(part) is int else part for part in key]), [part for part in key if type(part) is int]


def at_zero(key: Key) -> Key:
    """A lifted key with integers again, which gives the same shape."""
    return tuple([0 if part == ARRAY else part for part in key])


@functools.lru_cache(maxsize=1024)
def _with_slices(key: Key) -> tuple[Any, ...]:
    return tuple([slice(*part) if isinstance(part, tuple) else part for part in key])


def indexed_shape(shape: Shape, key: Key) -> Shape:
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
            assert not isinstance(part, str)
            if isinstance(part, tuple):
                result.append(len(range(shape[axis])[slice(*part)]))
            elif not -shape[axis] <= part < shape[axis]:
                raise IndexError(f"index {part} is out of bounds for axis {axis} of shape {shape}")
            axis += 1
    return (*result, *shape[axis:])


def _gathered_shape(shape: Shape, key: Key, arrays: Sequence[Meta]) -> Shape | None:
    """NumPy's rule for keys with arrays. With a mask, the shape depends on the data."""
    given = iter(arrays)
    parts = [next(given) if part == ARRAY else part for part in key]
    # With a full slice for each axis that an array covers, the basic rule checks the rest and gives the lengths.
    spans = [(p.ndim if p.dtype.kind == "b" else 1) if isinstance(p, Meta) else int(type(p) is not int) for p in parts]
    plain = [[(None, None, None)] * n if isinstance(p, Meta) else [p] for p, n in zip(parts, spans, strict=True)]
    lengths = indexed_shape(shape, tuple(part for group in plain for part in group))
    kept: list[int] = []
    axis, first = 0, None
    for part, span in zip(parts, spans, strict=True):
        span += len(lengths) - sum(spans) if part is ... else 0
        covered, axis = lengths[axis : axis + span], axis + span
        if not isinstance(part, Meta | int):
            kept += covered
        elif first is None:
            first = len(kept)
        mask = part.shape if isinstance(part, Meta) and part.dtype.kind == "b" else covered
        if any(length not in (0, wanted) for length, wanted in zip(mask, covered, strict=True)):
            raise IndexError(f"a mask of shape {mask} does not match axes of lengths {covered}")
    kept += lengths[axis:]
    if any(array.dtype.kind == "b" for array in arrays):
        return None
    try:
        picked = broadcast("index", *(array.shape for array in arrays))
    except ValueError:
        raise IndexError(f"index arrays of shapes {[a.shape for a in arrays]} cannot be broadcast together") from None
    places = [position for position, part in enumerate(parts) if isinstance(part, Meta | int)]
    at = first if first and places[-1] - places[0] == len(places) - 1 else 0
    return (*kept[:at], *picked, *kept[at:])


class Selection(NamedTuple):
    """Where the axes of an array come to be when a key with arrays selects from it."""

    kept: dict[int, int]  # The result's axis for each one that is sliced.
    at: int  # Where the axes of the indices begin.
    ndim: int  # How many those are.

    @staticmethod
    def of(key: Key, ndim: int, arrays: Sequence[Any]) -> Selection:
        """`arrays` need only have `ndim` and `dtype`."""
        count = max([1 if x.dtype.kind == "b" else x.ndim for x in arrays], default=0)
        places = [place for place, part in enumerate(key) if part == ARRAY or type(part) is int]
        sliced: list[int | None] = []
        axis, at, given = 0, None, iter(arrays)
        for part in spelled_out(key, ndim, arrays):
            if part is None or isinstance(part, tuple):
                sliced.append(None if part is None else axis)
                axis += part is not None
            else:
                at = len(sliced) if at is None else at
                axis += _covered(next(given)) if part == ARRAY else 1
        at = at if at and places[-1] - places[0] == len(places) - 1 else 0
        kept = {own: place + count * (place >= at) for place, own in enumerate(sliced) if own is not None}
        return Selection(kept, at, count)


def _covered(array: Any) -> int:
    return int(array.ndim) if array.dtype.kind == "b" else 1


def spelled_out(key: Key, ndim: int, arrays: Sequence[Any] = ()) -> Key:
    """The key with a full slice for each axis that it leaves out."""
    used = sum(map(_covered, arrays)) + sum(part not in (None, ..., ARRAY) for part in key)
    at = key.index(...) if ... in key else len(key)
    return *key[:at], *[(None, None, None)] * (ndim - used), *key[at + 1 :]


def filled(key: Key, arrays: Sequence[Any]) -> tuple[Any, ...]:
    """The key as NumPy takes it."""
    given = iter(arrays)
    return (
        tuple([next(given) if part == ARRAY else part for part in _with_slices(key)]) if arrays else _with_slices(key)
    )


def stretched_for(array: Any, key: Any, values: Any) -> Any:
    """The values for `ufunc.at`. For a vector, NumPy does not broadcast them, and reads past their end instead."""
    index = key[0] if isinstance(key, tuple) and len(key) == 1 else key
    if type(array) is type(index) is np.ndarray and array.ndim == 1 and index.dtype.kind != "b" and np.ndim(values):
        return np.broadcast_to(values, index.shape)
    return values


def _gather(xp: Any, x: Any, *arrays: Any, key: Key) -> Any:
    # For short rows `take` is many times quicker, and in these cases it lays out its result alike.
    has_rows = key == (ARRAY,) and type(x) is type(arrays[0]) is np.ndarray and x.ndim and x.size
    if has_rows and x.flags.c_contiguous and arrays[0].ndim == 1 and arrays[0].dtype.kind == "i":
        return x.take(arrays[0], 0)
    return x[filled(key, arrays)]


def _gather_rule(x: Meta, *arrays: Meta, key: Key) -> Result:
    return _gathered_shape(x.shape, key, arrays), x.dtype


def _scatter(xp: Any, values: Any, *arrays: Any, key: Key, shape: Shape) -> Any:
    result = xp.zeros(shape, dtype=values.dtype, device=values.device)
    if arrays:
        xp.add.at(result, filled(key, arrays), values)
    else:
        result[_with_slices(key)] = values
    return result


def _index(xp: Any, x: Any, *integers: int, key: Key) -> Any:
    return x[integers if len(integers) == len(key) else filled(key, integers)]


def _pick(xp: Any, x: Any, *integers: Any, key: Key) -> Any:
    return x[filled(key, list(map(int, integers)))]


def _index_rule(x: Meta, *integers: Meta, key: Key) -> Result:
    return indexed_shape(x.shape, at_zero(key)), x.dtype


# How to turn a view's content back into its parent's, for the view ops whose kernels may copy: reshape does when the
# layout is in the way, and flip does in libraries without negative strides.
_UNDO: dict[str, Callable[..., Any]] = {
    "reshape": lambda xp, view, parent, *, shape: xp.reshape(view, parent.shape),
    "flip": lambda xp, view, parent, *, axis: xp.flip(view, axis=axis),
}


def steps(path: Path, arrays: Sequence[Any]) -> list[tuple[Op, list[Any], dict[str, Any]]]:
    """Each step's op, its further operands and its attributes. `arrays` begins with those operands."""
    given, result = iter(arrays), []
    for name, items in path:
        attrs = dict(items)
        result.append((REGISTRY[name], [next(given) for part in attrs.get("key", ()) if part == ARRAY], attrs))
    return result


def key_arrays(key: Key, arrays: Sequence[Any]) -> Sequence[Any]:
    """A write's last operands, which are its key's."""
    return arrays[len(arrays) - key.count(ARRAY) :]


def write_through(xp: Any, array: Any, path: Path, arrays: Sequence[Any], write: Callable[[Any], None]) -> Any:
    """Has `write` change the view at the end of `path`, and so `array`, which it returns."""
    way, views = steps(path, arrays), [array]
    for op, operands, attrs in way:
        views.append(op.bind(xp, attrs)(views[-1], *operands))
    write(views[-1])
    for op, _, attrs in reversed(way):
        view = views.pop()
        if op.name in _UNDO and not (isinstance(view, np.ndarray) and np.may_share_memory(view, views[-1])):
            views[-1][...] = _UNDO[op.name](xp, view, views[-1], **attrs)
    return array


def viewed(root: Meta, path: Path, arrays: Sequence[Meta]) -> Meta:
    for op, operands, attrs in steps(path, arrays):
        rule: Any = op.infer
        root = meta(*rule(root, *operands, **attrs))
    return root


def _assign(xp: Any, array: Any, value: Any, *arrays: Any, path: Path, key: Key) -> Any:
    index = filled(key, key_arrays(key, arrays))
    if not path:
        array[index] = value
        return array
    return write_through(xp, array, path, arrays, lambda view: view.__setitem__(index, value))


def _assign_rule(root: Meta, value: Input, *operands: Any, path: Path, key: Key) -> Result:
    view, arrays = viewed(root, path, operands), key_arrays(key, operands)
    if arrays and type(arrays[0]) is int:
        key, arrays = at_zero(key), ()
    check_fits(value, root.dtype)
    target = _gathered_shape(view.shape, key, arrays) if arrays else indexed_shape(view.shape, key)
    if target is None:
        return root.shape, root.dtype
    given = shape_of(value)
    # NumPy lets a value have extra leading axes of length 1, unless it is for a single element.
    extra = 0 if picks_element(key, view.ndim) else len(given) - len(target)
    if not stretches(given, (1,) * extra + target):
        raise ValueError(f"cannot assign a value of shape {given} to a selection of shape {target}")
    return root.shape, root.dtype


def _read_gradient(xp: Any, g: Any, y: Any, x: Any, *arrays: Any, key: Key) -> tuple[Any, ...]:
    return xp._apply(scatter, g, *arrays, key=key, shape=x.shape), *[None] * len(arrays)


def _scatter_gradient(xp: Any, g: Any, y: Any, values: Any, *arrays: Any, key: Key, shape: Shape) -> tuple[Any, ...]:
    return unbroadcast(xp, xp._apply(gather if arrays else index, g, *arrays, key=key), values), *[None] * len(arrays)


def _assign_gradient(xp: Any, g: Any, y: Any, root: Any, value: Any, *arrays: Any, path: Path, key: Key) -> Any:
    def write(array: Any, content: Any) -> Any:
        return xp._apply(assign, array, content, *arrays, path=path, key=key)

    def through_views() -> Any:
        view = g
        for op, operands, attrs in steps(path, arrays):
            view = xp._apply(op, view, *operands, **attrs)
        view = xp._apply(index, view, key=key)
        return unbroadcast(xp, view[(None,) * (value.ndim - view.ndim)] if value.ndim > view.ndim else view, value)

    def through_arrays() -> Any:
        # The same write, of each element's number, shows which of them won at a repeated index. It also keeps every
        # shape independent of a mask's content. What was not written gathers in a spare last place.
        numbers = xp.reshape(xp.arange(value.size), value.shape)
        winners = write(xp.full(g.shape, value.size), numbers)
        return xp.reshape(xp._apply(scatter, g, winners, key=(ARRAY,), shape=(value.size + 1,))[:-1], value.shape)

    return lambda: write(g, 0), through_arrays if ARRAY in key else through_views, *[None] * len(arrays)


index = on_arrays("index", _index, _index_rule, gradient=_read_gradient, view=True, pattern="view")
pick = on_arrays("pick", _pick, _gather_rule, gradient=_read_gradient, view=True, label="gather", pattern="view")
"""`index`, for a key with integers that are tensors."""
element = on_arrays("element", _index, _index_rule, gradient=_read_gradient, at_home=True, pattern="view")
gather = on_arrays("gather", _gather, _gather_rule, gradient=_read_gradient, at_home=True, pattern="select")
# A function, so it is placed as other functions are.
take = on_arrays("take", _gather, _gather_rule, gradient=_read_gradient, pattern="select")
scatter = define(
    "scatter",
    _scatter,
    lambda values, *arrays, key, shape: (shape, values.dtype),
    gradient=_scatter_gradient,
    pattern="scatter",
)
"""Zeros, with `values` added at `key`: the transpose of indexing."""
assign = define("assign", _assign, _assign_rule, gradient=_assign_gradient, in_place=True, pattern="write")
