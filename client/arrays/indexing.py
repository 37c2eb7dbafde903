"""Turns what the user wrote between brackets into an op's attribute and operands."""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from types import FrameType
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


def is_outer_write(caller: FrameType) -> bool:
    """xarray means every combination of the lists in a key, but hands the key to the Array API's arrays as it is.

    NumPy's rule would pair the lists off, and so write to other elements without a word.
    """
    return caller.f_code.co_name == "_oindex_set" and caller.f_globals.get("__name__") == "xarray.core.indexing"


def crossed(key: Key, arrays: Sequence[Any], shape: Shape) -> tuple[Key, Sequence[Any]]:
    """The key that picks every combination of the lists in this one, and leaves each axis in its place."""
    if ... in key or None in key or any(x.ndim != 1 or x.dtype.kind == "b" for x in arrays):
        return key, arrays
    places = [at for at, part in enumerate(key) if not isinstance(part, tuple)]
    first, end, given = places[0], places[-1] + 1, iter(arrays)
    lists = [
        np.arange(n)[slice(*part)] if isinstance(part, tuple) else next(given)
        for part, n in zip(key[first:end], shape[first:], strict=False)
        if not isinstance(part, int)
    ]
    between = [part if isinstance(part, int) else ARRAY for part in key[first:end]]
    grids = [x.reshape((len(x),) + (1,) * (len(lists) - 1 - at)) for at, x in enumerate(lists)]
    return (*key[:first], *between, *key[end:]), grids
