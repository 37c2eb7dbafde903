"""Cutting a tensor into views."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np

from farhand._namespace._arguments import along, as_ints, as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import one_axis


def _spans(name: str, length: int, cuts: Any, evenly: bool) -> list[tuple[int | None, int | None]]:
    if np.ndim(cuts):
        return list(itertools.pairwise([None, *as_ints(np.asarray(cuts).tolist()), None]))
    if (count := int(cuts)) < 1:
        raise ValueError(f"{name}: the number of parts must be at least 1, not {cuts}")
    least, longer = divmod(length, count)
    if longer and evenly:
        raise ValueError(f"{name}: a length of {length} does not divide into {count} equal parts; use array_split")
    return list(itertools.pairwise([part * least + min(part, longer) for part in range(count + 1)]))


def _split(name: str, ary: Operand, cuts: Any, axis: int, ndim: int = 0) -> list[Tensor]:
    [x] = as_tensors(ary)
    if x.ndim < ndim:
        raise ValueError(f"{name} needs at least {ndim} axes, but the shape is {x.shape}")
    axis = one_axis(operator.index(axis), x.ndim)
    return [x[along(axis, *span)] for span in _spans(name, x.shape[axis], cuts, name != "array_split")]


def array_split(ary: Operand, indices_or_sections: Operand, axis: int = 0) -> list[Tensor]:
    """Views of so many nearly equal parts along an axis, the longer ones first, or of those between the indices."""
    return _split("array_split", ary, indices_or_sections, axis)


def split(ary: Operand, indices_or_sections: Operand, axis: int = 0) -> list[Tensor]:
    """Views of so many equal parts along an axis, or of the parts between the given indices."""
    return _split("split", ary, indices_or_sections, axis)


def vsplit(ary: Operand, indices_or_sections: Operand) -> list[Tensor]:
    """`split` into groups of rows."""
    return _split("vsplit", ary, indices_or_sections, 0, 2)


def hsplit(ary: Operand, indices_or_sections: Operand) -> list[Tensor]:
    """`split` into groups of columns, or along a vector."""
    [x] = as_tensors(ary)
    return _split("hsplit", x, indices_or_sections, int(x.ndim > 1), 1)


def dsplit(ary: Operand, indices_or_sections: Operand) -> list[Tensor]:
    """`split` along the third axis."""
    return _split("dsplit", ary, indices_or_sections, 2, 3)
