"""Joining tensors. Each function gives a copy."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import as_dtype, as_tensors
from farhand._numpy.arranging.arrays import with_ndim
from farhand._numpy.arranging.views import with_depth
from farhand._numpy.pointwise.outputs import stored
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import one_axis

_WIDTH = 1024  # An op takes a bounded number of operands.


def _parts(name: str, arrays: Any) -> list[Tensor]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError(f"{name} takes a list or tuple of arrays, not a {type(arrays).__name__}")
    if not (parts := as_tensors(*arrays)):
        raise ValueError(f"{name} needs at least one array")
    return parts


def _converted(name: str, parts: list[Tensor], dtype: DTypeLike | None, casting: Any, out: Any = None) -> list[Tensor]:
    if out is not None and dtype is not None:
        raise TypeError(f"{name} takes out or dtype, but not both")
    given = {x.dtype for x in parts}
    wanted = as_dtype(dtype, np.result_type(*given) if out is None else out.dtype)
    for own in given:
        if not np.can_cast(own, wanted, casting):
            raise TypeError(f"{name} cannot convert {own} to {wanted} with casting={casting!r}")
    is_left_to_the_join = dtype is None and out is None and len(parts) <= _WIDTH
    return parts if is_left_to_the_join else [x.astype(wanted, copy=False) for x in parts]


def _join(parts: list[Tensor], axis: int | None, first: Callable[..., Tensor] = xp.concat) -> Tensor:
    groups = [first(parts[start : start + _WIDTH], axis=axis) for start in range(0, len(parts), _WIDTH)]
    return groups[0] if len(groups) == 1 else _join(groups, axis)


def _rows_end_to_end(x: Tensor, axis: int | None) -> Tensor:
    """What joining the rows of `x` gives, without an op for each."""
    if axis is None:
        return x.flatten()
    axis = one_axis(operator.index(axis), x.ndim - 1)
    count, *row = x.shape
    row[axis] *= count
    return xp.reshape(xp.moveaxis(x, 0, axis), row, copy=True)


def concatenate(
    arrays: Sequence[Operand] | Operators,
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
) -> Any:
    """The arrays joined along an axis that they have. With `axis=None` they are flattened first."""
    if isinstance(arrays, Operators) and len(arrays.shape) > 1 and arrays.shape[0]:
        [x] = _converted("concatenate", as_tensors(arrays), dtype, casting, out)
        return stored("concatenate", _rows_end_to_end(x, axis), out)
    given: Any = arrays
    parts = _parts("concatenate", given)
    if axis is None and dtype is None and out is None:  # Python's numbers promote weakly.
        kinds = [x if type(x) in (int, float, complex) else part.dtype for x, part in zip(given, parts, strict=True)]
        dtype, casting = (np.result_type(*kinds), "unsafe") if casting == "same_kind" else (None, casting)
    return stored("concatenate", _join(_converted("concatenate", parts, dtype, casting, out), axis), out)


def stack(
    arrays: Sequence[Operand],
    axis: int = 0,
    out: Any = None,
    *,
    dtype: DTypeLike | None = None,
    casting: str = "same_kind",
) -> Any:
    return stored(
        "stack", _join(_converted("stack", _parts("stack", arrays), dtype, casting, out), axis, xp.stack), out
    )


def hstack(tup: Sequence[Operand], *, dtype: DTypeLike | None = None, casting: str = "same_kind") -> Tensor:
    """The arrays side by side: along their second axis, or end to end if they are vectors."""
    parts = [with_ndim(x, 1) for x in _parts("hstack", tup)]
    return _join(_converted("hstack", parts, dtype, casting), min(parts[0].ndim - 1, 1))


def vstack(tup: Sequence[Operand], *, dtype: DTypeLike | None = None, casting: str = "same_kind") -> Tensor:
    """The arrays one below the other. A vector is one row."""
    return _join(_converted("vstack", [with_ndim(x, 2) for x in _parts("vstack", tup)], dtype, casting), 0)


def dstack(tup: Sequence[Operand]) -> Tensor:
    """The arrays joined along their third axis, after `atleast_3d`."""
    return _join([with_depth(x) for x in _parts("dstack", tup)], 2)


def column_stack(tup: Sequence[Operand]) -> Tensor:
    """The arrays side by side. A vector is one column."""
    return _join([x if x.ndim > 1 else x.reshape(-1, 1) for x in _parts("column_stack", tup)], 1)


def append(arr: Operand, values: Operand, axis: int | None = None) -> Tensor:
    """`arr` followed by `values` along an axis. With `axis=None` both are flattened first."""
    return _join(as_tensors(arr, values), axis)


def _leaves(nest: Any, depth: int = 0) -> Iterator[tuple[int, Any]]:
    if isinstance(nest, tuple):
        raise TypeError("block takes nested lists, and a tuple could be meant as either a list or an array")
    if not isinstance(nest, list):
        yield depth, nest
    elif not nest:
        raise ValueError("block cannot join an empty list")
    else:
        yield from itertools.chain.from_iterable(_leaves(item, depth + 1) for item in nest)


def block(arrays: Any) -> Tensor:
    """One tensor from nested lists of blocks. The innermost are joined along the last axis, and so on outwards."""
    depths, leaves = zip(*_leaves(arrays), strict=True)
    if min(depths) != max(depths):
        raise ValueError(
            f"block needs all arrays at one depth of lists, but some are at {min(depths)} and {max(depths)}"
        )
    parts = as_tensors(*leaves)
    ndim, dtype = max(depths[0], *[x.ndim for x in parts]), np.result_type(*{x.dtype for x in parts})
    pending = iter(parts)

    def joined(nest: Any, axis: int) -> Tensor:
        if axis == 0:
            return with_ndim(next(pending).astype(dtype, copy=False), ndim)
        return _join([joined(item, axis + 1) for item in nest], axis)

    return joined(arrays, -depths[0]) if depths[0] else xp.asarray(parts[0], copy=True)
