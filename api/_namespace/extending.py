"""Functions that repeat and shift a tensor. They are composed from views and joins, and all give copies."""

from __future__ import annotations

import operator

import numpy as np

from farhand._namespace._arguments import Ints, along, as_ints, as_tensors
from farhand._namespace._assembly import Tile, assembled, replaced
from farhand._namespace.manipulation import expand_dims, reshape
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor
from farhand.ops import manipulation as ops
from farhand.ops.rules import new_shape, one_axis

_MAX_TILES = 16  # Each axis of a roll doubles their number.


def repeat(x: Operand, repeats: Operand, /, *, axis: int | None = None) -> Tensor:
    """Each slice along an axis repeated, or each element of the flattened `x` if `axis` is None.

    If `repeats` is a tensor, the result's shape depends on the data.
    """
    [x] = as_tensors(x)
    if axis is None or x.ndim == 0:
        x = reshape(x, -1)
    axis = one_axis(0 if axis is None else operator.index(axis), x.ndim)
    if isinstance(repeats, Operators):
        return apply(ops.repeat, x, repeats, axis=axis, total=None)
    counts = np.asarray(repeats, None if isinstance(repeats, np.ndarray) else np.int64)
    if x.shape[axis] and np.any(counts < 0):
        raise ValueError(f"repeat: a count must not be negative, but one is {counts.min()}")
    total = int(counts.sum()) * (x.shape[axis] if counts.size == 1 else 1)
    return apply(ops.repeat, x, counts if counts.ndim else counts[()], axis=axis, total=total)


def tile(x: Operand, repetitions: Ints, /) -> Tensor:
    """The whole of `x` repeated along each axis. The shorter of its shape and `repetitions` is filled up with ones."""
    [x] = as_tensors(x)
    counts = new_shape(as_ints(repetitions))
    ndim = max(x.ndim, len(counts))
    counts, lengths = ((1,) * (ndim - len(given)) + given for given in (counts, x.shape))
    if not ndim:
        return reshape(x, (), copy=True)
    x = reshape(x, lengths)
    # The last axis goes first, so that the later and larger copies move long runs.
    for axis in reversed(range(ndim)):
        if counts[axis] != 1 or axis == 0:
            x = apply(ops.repeat, expand_dims(x, axis), counts[axis], axis=axis, total=counts[axis])
            x = reshape(x, (*x.shape[:axis], counts[axis] * lengths[axis], *x.shape[axis + 2 :]))
    return x


def roll(x: Operand, /, shift: Ints, *, axis: Ints | None = None) -> Tensor:
    """`x` shifted along the given axes, or flattened if `axis` is None. What leaves one end enters at the other."""
    [x] = as_tensors(x)
    if axis is None:
        return reshape(roll(reshape(x, -1), shift, axis=0), x.shape)
    shifts, axes = as_ints(shift), [one_axis(one, x.ndim) for one in as_ints(axis)]
    if len(shifts) == 1:
        shifts *= len(axes)
    elif len(axes) == 1:
        axes *= len(shifts)
    if len(shifts) != len(axes):
        raise ValueError(f"roll: the shifts {shift} and the axes {axis} differ in length")
    totals = dict.fromkeys(axes, 0)
    for places, one in zip(shifts, axes, strict=True):
        totals[one] = (totals[one] + places) % (x.shape[one] or 1)
    tiles = [Tile((0,) * x.ndim, x)]
    for one, places in totals.items():
        if len(tiles) == _MAX_TILES:
            tiles = [Tile((0,) * x.ndim, assembled(tiles, x.shape, x))]
        if places:
            moves = (0, along(one, -places, None)), (places, along(one, None, -places))
            tiles = [Tile(replaced(corner, one, at), part[key]) for corner, part in tiles for at, key in moves]
    return assembled(tiles, x.shape, x) if x.ndim else reshape(x, x.shape, copy=True)
