"""The op that puts an array together from rectangular pieces."""

from __future__ import annotations

import functools
from typing import Any

from farhand.ops import sharding
from farhand.ops.base import Meta, Result, Shape
from farhand.ops.extended import arranging_signals  # noqa: F401 - it registers an op
from farhand.ops.rules import new_shape, on_arrays


def _box(corner: Shape, piece: Any) -> tuple[slice, ...]:
    return tuple([slice(start, start + n) for start, n in zip(corner, piece.shape, strict=True)])


def _mosaic(xp: Any, *pieces: Any, corners: tuple[Shape, ...], shape: Shape) -> Any:
    result = xp.zeros(shape, dtype=pieces[0].dtype)  # Pieces that leave a gap must not show another client's data.
    for corner, piece in zip(corners, pieces, strict=True):
        result[_box(corner, piece)] = piece
    return result


def _mosaic_rule(*pieces: Meta, corners: tuple[Shape, ...], shape: Shape) -> Result:
    return new_shape(shape), pieces[0].dtype


def _mosaic_gradient(xp: Any, g: Any, y: Any, *pieces: Any, corners: tuple[Shape, ...], shape: Shape) -> list[Any]:
    return [functools.partial(g.__getitem__, _box(*pair)) for pair in zip(corners, pieces, strict=True)]


def _mosaic_plan(call: sharding.Call) -> sharding.Plan:
    results = call.fresh() if call.is_whole else (call.axes[call.split_by_size()[0]],)
    return sharding.Plan("whole" if results == (None,) else "mosaic", results)


sharding.PATTERNS["mosaic"] = sharding.Pattern(
    _mosaic_plan, "Each task fills its own blocks. Along the split axis, rows move to even them out"
)
mosaic = on_arrays("mosaic", _mosaic, _mosaic_rule, gradient=_mosaic_gradient, pattern="mosaic")
"""Pieces of one dtype, which do not overlap, each with its first element at its corner. It is zero elsewhere."""
