"""How rows are cut into tiles. It is all pure functions.

An op that rounds works on *granules*: a power of two of rows, counted from its block's start, and decided by that op's
shapes alone. A tile is made of whole granules of every op in the chain, so the bits are the same in any chain.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Meta
from farhand.ops.layouts import Cuts, Span
from farhand.ops.strides import slowest_first
from farhand.protos import wire

RUN_BYTES = 4 * wire.MIB  # Small blocks are stored and worked on together, up to about this much.
_LINE_BYTES = 16 * wire.KIB  # NumPy's loops are slow on runs of adjacent elements that are much shorter.
_STRIP = 512  # So many cache lines fill a core's first cache.


class Tile(NamedTuple):
    start: int
    stop: int
    lengths: tuple[int, ...]  # Of the small blocks that it joins, or its own if it is part of one block.


def rows_in(nbytes: int, row_bytes: int, least: int = 1) -> int:
    """The largest power of two of rows that fits, but no fewer than `least`, which must be one too."""
    return max(1 << max(nbytes // max(row_bytes, 1), 1).bit_length() - 1, least)


def order_of(known: Meta) -> tuple[int, ...]:
    """The axes as NumPy would have them in memory, outermost first."""
    strides = known.strides
    return tuple(slowest_first(strides) if strides and all(strides) else range(known.ndim))


def least_rows(known: Meta, axis: int) -> int:
    """The fewest rows that are worth taking at a time. It is more than 1 where rows are not contiguous."""
    order = order_of(known)
    at = order.index(axis)
    if all(known.shape[outer] == 1 for outer in order[:at]):
        return 1
    return rows_in(_LINE_BYTES, math.prod([known.shape[inner] for inner in order[at + 1 :]]) * known.dtype.itemsize)


def runs(cuts: Cuts, rows: int) -> list[Span]:
    """Whole blocks, joined until they have so many rows."""
    start, stop, found = cuts[0], cuts[-1], []
    for end in cuts if stop - start > rows else ():
        if end - start >= rows:
            found.append((start, end))
            start = end
    return found + [(start, stop)] * (start < stop)


def tiles(cuts: Cuts, run: Span, rows: int) -> Iterator[Tile]:
    """A run of blocks, in tiles of at most so many rows."""
    start, lengths = run[0], list[int]()
    for first, end in itertools.pairwise(cuts[bisect.bisect_left(cuts, run[0]) : bisect.bisect_right(cuts, run[1])]):
        if lengths and end - start > rows:
            yield Tile(start, first, tuple(lengths))
            start, lengths = first, []
        if end - first > rows:
            for at in range(first, end, rows):
                stop = min(at + rows, end)
                yield Tile(at, stop, (stop - at,))
            start = end
        elif first < end:
            lengths.append(end - first)
    if lengths:
        yield Tile(start, run[1], tuple(lengths))


@functools.lru_cache(maxsize=256)
def granules(lengths: tuple[int, ...], rows: int) -> list[Span]:
    """Those of a tile, counted from its start."""
    blocks = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [(at, min(at + rows, end)) for first, end in blocks for at in range(first, end, rows)]


@functools.lru_cache(maxsize=256)
def stacks(lengths: tuple[int, ...], rows: int) -> list[tuple[int, int, int]]:
    """The same, with neighbours of one length together: their start, their end and their count."""
    groups = [list(group) for _, group in itertools.groupby(granules(lengths, rows), lambda span: span[1] - span[0])]
    return [(group[0][0], group[-1][1], len(group)) for group in groups]


def cut(array: NDArray[Any], axis: int, start: int, stop: int) -> NDArray[Any]:
    return array[(*[slice(None)] * axis, slice(start, stop))] if axis else array[start:stop]


def packed(array: NDArray[Any], order: Sequence[int]) -> NDArray[Any]:
    """Without gaps, and with its axes in that order. Even the stride of an axis of length 1 may decide a product."""
    if len(order) == 1:
        return array.ravel()
    turned = array.transpose(order)
    return turned.ravel().reshape(turned.shape).transpose(inverse(tuple(order)))


def turned(array: NDArray[Any], order: tuple[int, ...]) -> NDArray[Any]:
    """With the last of these axes innermost in memory. NumPy reads across an array thrice as fast in narrow strips."""
    source = array.transpose(order)
    if source.shape[-1] <= _STRIP or abs(source.strides[-1]) <= source.itemsize:
        return array
    copy = np.empty(source.shape, source.dtype)
    for at in range(0, source.shape[-1], _STRIP):
        copy[..., at : at + _STRIP] = source[..., at : at + _STRIP]
    return copy.transpose(inverse(order))


@functools.lru_cache(maxsize=256)
def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))
