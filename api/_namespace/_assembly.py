"""Private parts from which functions that pad, shift and space are built."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from farhand._namespace.creation import arange
from farhand._namespace.elementwise import where
from farhand._namespace.manipulation import permute_dims, reshape
from farhand.client.arrays.apply import apply
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import Shape
from farhand.ops.extended.arranging import mosaic
from farhand.ops.strides import slowest_first


class Tile(NamedTuple):
    """A piece of a larger array, and the index there of its first element."""

    corner: Shape
    content: Tensor


def replaced(shape: Shape, axis: int, value: int) -> Shape:
    return *shape[:axis], value, *shape[axis + 1 :]


def assembled(tiles: Sequence[Tile], shape: Shape, like: Tensor | None = None) -> Tensor:
    """A new tensor from tiles of one dtype, in one pass, with zeros between them.

    Its axes lie in memory as those of `like` do. That decides whether NumPy would copy for a later reshape.
    """
    strides = like is not None and (known := anchor_of(like).meta) is not None and known.strides
    if strides and (order := slowest_first(strides)) != sorted(order):
        turned = [Tile(tuple([corner[axis] for axis in order]), permute_dims(x, order)) for corner, x in tiles]
        back = [order.index(axis) for axis in range(len(shape))]
        return permute_dims(assembled(turned, tuple([shape[axis] for axis in order])), back)
    corners, pieces = zip(*tiles, strict=True)
    return apply(mosaic, *pieces, corners=corners, shape=shape)


def ramp(start: Tensor, stop: Tensor, count: int, steps: int) -> Tensor:
    """Along a new first axis, the first `count` points of the way in `steps` steps between two floating tensors."""
    rise = stop - start
    places = reshape(arange(count, dtype=rise.dtype, device=rise.device), (-1, *[1] * rise.ndim))
    if steps < 1:
        return places * rise + start
    # NumPy divides in the other order if any step is zero. The last bit shows once points are floored to integers.
    step = rise / steps
    is_flat = (step == 0).any()
    return where(is_flat, places / steps, places) * where(is_flat, rise, step) + start
