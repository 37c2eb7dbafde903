"""Functions that pick elements by their indices. An index out of bounds is reported when the result is read."""

from __future__ import annotations

import operator

import numpy as np

from farhand._namespace._arguments import as_tensors
from farhand._namespace.creation import arange
from farhand._namespace.dtypes import astype
from farhand._namespace.manipulation import reshape
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import indexing as ops
from farhand.ops.rules import one_axis


def take(x: Operand, indices: Operand, /, *, axis: int | None = None) -> Tensor:
    """The slices of `x` at `indices` along an axis, or the elements of the flattened `x` if `axis` is None."""
    if isinstance(indices, list | tuple) and not indices:
        indices = np.zeros(0, int)
    x, indices = as_tensors(x, indices)
    if x.ndim != 1 and (axis is None or x.ndim == 0):
        x = reshape(x, -1)
    before = one_axis(0 if axis is None else operator.index(axis), x.ndim)
    if indices.dtype.kind not in "biu":
        raise TypeError(f"take needs integer indices, not {indices.dtype}")
    if indices.dtype.kind == "b":
        indices = astype(indices, np.int64)  # NumPy counts them as 0 and 1 here, and not as a mask.
    return apply(ops.take, x, indices, key=(*[(None, None, None)] * before, ops.ARRAY))


def take_along_axis(x: Operand, indices: Operand, /, *, axis: int | None = -1) -> Tensor:
    """From each line of `x` along an axis, the elements at the matching line of `indices`, as `argsort` gives them."""
    x, indices = as_tensors(x, indices)
    if axis is None:
        x, axis = reshape(x, -1), 0
    axis = one_axis(operator.index(axis), x.ndim)
    if indices.dtype.kind not in "iu":
        raise IndexError(f"take_along_axis needs integer indices, not {indices.dtype}")
    if indices.ndim != x.ndim:
        raise ValueError(f"take_along_axis: shapes {x.shape} and {indices.shape} differ in their number of dimensions")
    grids = [
        indices if other == axis else reshape(arange(n, device=x.device), (n,) + (1,) * (x.ndim - 1 - other))
        for other, n in enumerate(x.shape)
    ]
    return apply(ops.take, x, *grids, key=(ops.ARRAY,) * x.ndim)
