"""Turns what the user wrote between brackets into an op's attribute and operands."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from farhand.client.arrays import nesting
from farhand.client.dispatch import reading
from farhand.client.values import signatures
from farhand.client.values.client_place import CLIENT
from farhand.client.values.value import Value
from farhand.ops import indexing
from farhand.ops.base import Meta, Op, Shape
from farhand.ops.indexing import ARRAY, Key, KeyPart


class Indexing(NamedTuple):
    """What basic keys that differ only in their integers have in common."""

    op: Op
    lengths: list[int]  # Of the axes that the integers pick from.
    signature: signatures.Signature


def indexing_of(known: Meta, form: Key) -> Indexing | None:
    """`form` is a lifted key. None if no key of that form suits the array."""
    found: Indexing | None = signatures.indexings.get((known, form))
    if found is None:
        key = indexing.at_zero(form)
        op = indexing.element if indexing.picks_element(key, known.ndim) else indexing.index
        try:
            signature = signatures.look_up(op, [Value(CLIENT, known), *[0] * form.count(ARRAY)], {"key": form})
        except (IndexError, ValueError):
            return None
        parts = [part for part in indexing.spelled_out(key, known.ndim) if part is not None]
        lengths = [n for n, part in zip(known.shape, parts, strict=True) if type(part) is int]
        found = signatures.indexings[known, form] = Indexing(op, lengths, signature)
    return found


def lifted_within(known: Meta, key: Key) -> tuple[Key, list[int]]:
    """`indexing.lifted`, unless the key has arrays or is wrong for the array, which a result rule must then see."""
    form, integers = indexing.lifted(key)
    if not integers or ARRAY in key or (found := indexing_of(known, form)) is None:
        return key, []
    return (form, integers) if all(-n <= i < n for i, n in zip(integers, found.lengths, strict=True)) else (key, [])


def parse_key(key: Any) -> tuple[Key, tuple[Any, ...]]:
    """The `key` attribute, and the masks and integer arrays that it refers to, of which basic indexing has none."""
    if type(key) is int:
        return (key,), ()
    arrays: list[Any] = []
    parts = tuple([_part(part, arrays) for part in key]) if isinstance(key, tuple) else (_part(key, arrays),)
    return parts, tuple(arrays)


def _part(part: Any, arrays: list[Any]) -> KeyPart:
    if type(part) is int or part is None or part is Ellipsis:
        return part
    if isinstance(part, slice):
        return _bound(part.start), _bound(part.stop), _bound(part.step)
    if isinstance(part, list | tuple | range | bool | np.bool):
        part = nesting.as_array(part)
        part = part if isinstance(part, Value) or part.size else part.astype(int)
    if isinstance(part, Value) or (hasattr(part, "dtype") and not isinstance(part, np.integer)):
        dtype = reading.resolve(part).dtype if isinstance(part, Value) else part.dtype
        if dtype.kind not in "biu":
            raise IndexError(f"an array that is used as an index must hold integers or booleans, not {dtype}")
        arrays.append(part)
        return ARRAY
    try:
        return operator.index(part)
    except TypeError:
        raise IndexError(f"an index must be an integer, a slice, an array, None or ..., not {part!r}") from None


def _bound(bound: Any) -> int | None:
    if bound is None or (type(bound) is int and -sys.maxsize <= bound <= sys.maxsize):
        return bound
    try:
        # Clamping changes no slice of a real array, and keeps the number within what the wire carries.
        return max(-sys.maxsize, min(operator.index(bound), sys.maxsize))
    except TypeError:
        raise TypeError(f"slice bounds must be integers or None, not {bound!r}") from None


def mesh_lines(key: Key, arrays: Sequence[Any], shape: Shape) -> list[Any] | None:
    """A slice or a list for each axis, if the key picks every combination of those, as one from `np.ix_` does."""
    if not 1 < len(key) == len(arrays) == len(shape) or any(x.dtype.kind == "b" or not x.size for x in arrays):
        return None
    long = [[axis - x.ndim for axis, n in enumerate(x.shape) if n > 1] for x in arrays]
    order = [axis for axes in long for axis in axes]
    if any(len(axes) > 1 for axes in long) or len(order) < 2 or order != sorted(set(order)):
        return None
    return [_as_run(x.reshape(-1), n) for x, n in zip(arrays, shape, strict=True)]


def _as_run(line: Any, length: int) -> Any:
    if isinstance(line, np.ndarray) and 0 <= (first := int(line[0])) <= length - len(line):
        return slice(first, first + len(line)) if np.array_equal(line, np.arange(first, first + len(line))) else line
    return line
