"""Elementwise ops on a named task's arrays, as nodes. Their results have NumPy's bits and NumPy's layout."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import layouts
from farhand.ops.base import Op, Shape, meta
from farhand.protos import wire
from farhand.worker.fusion import kernels, tiling
from farhand.worker.fusion.node import Node, Piece, Source

MIN_BYTES = 2 * wire.MIB  # Smaller arrays stay in the cache anyway.
_OPERANDS = (Node, np.ndarray, np.generic, int, float, complex)
_BLOCKS = 64
_OPTIONS = layouts.Options(_BLOCKS, 0, 0)


def node_for(op: Op, kernel: Callable[..., Any], operands: Sequence[Any]) -> Node | None:
    """The operands are nodes, arrays and scalars. None if the op is better run at once, or has to be."""
    arrays: list[Any] = [x for x in operands if type(x) is Node or type(x) is np.ndarray]
    if not all(isinstance(x, _OPERANDS) for x in operands):
        return None
    if not any(type(x) is Node or x.nbytes >= MIN_BYTES for x in arrays) or not all(map(_is_in_c_order, arrays)):
        return None
    try:
        shape = np.broadcast_shapes(*[x.shape for x in arrays])
        dtype = kernel(*[np.empty(0, x.dtype) if hasattr(x, "shape") and x.shape else x for x in operands]).dtype
    except Exception:  # Running it says what is wrong.
        return None
    if min(shape) < 2 or any(type(x) is Node and x.shape != shape for x in arrays):
        return None
    is_dense = all(type(x) is Node or x.flags.c_contiguous for x in arrays)
    if not (is_dense or kernels.is_exact(op, dtype)) or not (found := kernels.for_tiles(op, kernel, operands, dtype)):
        return None
    axis = _OPTIONS.axis_of(shape)
    return Node(
        *found,
        [_input(x, shape, axis) for x in operands],
        layouts.even_cuts(shape[axis], _BLOCKS),
        shape,
        dtype,
        axis,
        tuple(range(len(shape))),
        tiling.least_rows(meta(shape, dtype), axis),
        functools.partial(_wrap, axis),
        is_one_piece=True,
    )


def _is_in_c_order(x: Any) -> bool:
    """Whether NumPy would give a result in C order, for its part."""
    if type(x) is Node or x.flags.c_contiguous:
        return True
    strides = [stride for stride, length in zip(x.strides, x.shape, strict=True) if length > 1]
    return min(strides) > 0 and strides == sorted(strides, reverse=True)


def _input(x: Any, shape: Shape, axis: int) -> Any:
    if type(x) is not np.ndarray or (own := axis - len(shape) + x.ndim) < 0 or x.shape[own] == 1:
        return x
    return _source(x, own)


def _source(x: NDArray[Any], axis: int) -> Source:
    return Source(functools.partial(tiling.cut, x, axis), math.prod(x.shape) // x.shape[axis] * x.itemsize)


def _wrap(axis: int, pieces: list[Piece]) -> tuple[Any, Source]:
    [(_, array)] = pieces
    return array, _source(array, axis)
