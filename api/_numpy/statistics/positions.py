"""Where elements are, and between flat indices and coordinates."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand._guards import guarded
from farhand._namespace._arguments import Ints, as_ints
from farhand._namespace.manipulation import concat, stack
from farhand._namespace.searching import nonzero
from farhand._numpy.statistics.arguments import axes_of, tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import new_shape
from farhand.ops.searching import INDEX


def flatnonzero(a: Operand) -> Tensor:
    """The flat indices of the elements that are not zero."""
    return nonzero(tensors(a)[0].reshape(-1))[0]


def argwhere(a: Operand) -> Tensor:
    """A row of coordinates for each element that is not zero."""
    [x] = tensors(a)
    return stack(nonzero(x), axis=1) if x.ndim else flatnonzero(x)[:, None][:, :0]


def trim_zeros(filt: Operand, trim: str = "fb", axis: Ints | None = None) -> Tensor:
    """A view without the slices of zeros at the front (`"f"`) and the back (`"b"`). It waits to learn its shape."""
    [x], sides = tensors(filt), trim.lower()
    if sides not in ("f", "b", "fb", "bf"):
        raise ValueError(f"trim_zeros: trim must be 'f', 'b' or 'fb', not {trim!r}")
    axes, key = axes_of(x, axis), [slice(None)] * x.ndim
    for each in axes:
        is_used = x.any(tuple([other for other in range(x.ndim) if other != each]))
        ends = [is_used.any(), is_used.argmax(), len(is_used) - is_used[::-1].argmax()] if x.size else None
        has_any, start, stop = stack(ends).tolist() if ends else (False, 0, 0)
        key[each] = slice(start if "f" in sides else None, stop if "b" in sides else None) if has_any else slice(0)
    result: Tensor = x[tuple(key)] if axes else x
    return result


def ediff1d(ary: Operand, to_end: Operand | None = None, to_begin: Operand | None = None) -> Tensor:
    """The differences between neighbours in the flattened tensor, with `to_begin` before them and `to_end` after."""
    x, first, last = tensors(ary, to_begin, to_end)
    for name, extra in (("to_begin", first), ("to_end", last)):
        if extra is not None and not np.can_cast(extra.dtype, x.dtype, "same_kind"):
            raise TypeError(f"ediff1d: {name} is {extra.dtype}, which {x.dtype} cannot hold; convert with astype first")
    flat = x.reshape(-1)
    parts = [part.astype(x.dtype, copy=False) for part in (first, flat[1:] - flat[:-1], last) if part is not None]
    result: Tensor = concat(parts, axis=None) if len(parts) > 1 else parts[0]
    return result


def _integers(name: str, x: Tensor) -> Tensor:
    if x.dtype.kind not in "biu":
        raise TypeError(f"{name} needs integer indices, not {x.dtype}")
    return x.astype(INDEX, copy=False)


def _slowest_first(name: str, ndim: int, order: Any) -> range:
    if order not in ("C", "F", None):
        raise ValueError(f"{name}: order must be 'C' or 'F', not {order!r}")
    return range(ndim)[:: -1 if order == "F" else 1]


def unravel_index(indices: Operand, shape: Ints, order: str = "C") -> tuple[Tensor, ...]:
    """The coordinates, one tensor per axis, of flat indices into that shape."""
    lengths, rest = new_shape(as_ints(shape)), _integers("unravel_index", tensors(indices)[0])
    if not lengths and rest.ndim:
        raise ValueError("unravel_index takes only one index into the shape ()")
    problem = f"unravel_index: an index is out of bounds for the shape {lengths}"
    rest, found = guarded(rest, (rest >= 0) & (rest < math.prod(lengths)), problem), {}
    for axis in reversed(_slowest_first("unravel_index", len(lengths), order)):
        rest, found[axis] = divmod(rest, lengths[axis] or 1)
    return tuple([found[axis] for axis in range(len(lengths))])


def ravel_multi_index(
    multi_index: Operand | Sequence[Operand], dims: Ints, mode: str | Sequence[str] = "raise", order: str = "C"
) -> Tensor:
    """The flat indices of coordinates in that shape. A `mode` of `"wrap"` or `"clip"` takes those outside it too."""
    name, lengths = "ravel_multi_index", new_shape(as_ints(dims))
    given = tensors(*multi_index) if isinstance(multi_index, Sequence) else list(tensors(multi_index)[0])
    modes = [mode] * len(lengths) if isinstance(mode, str) else list(mode)
    if not 0 < len(lengths) == len(given) == len(modes):
        raise ValueError(f"{name}: the shape {lengths} does not go with {len(given)} indices and {len(modes)} modes")
    if not set(modes) <= {"raise", "wrap", "clip"}:
        raise ValueError(f"{name}: a mode is 'raise', 'wrap' or 'clip', not {mode!r}")
    flat: Any = 0
    for axis in _slowest_first(name, len(lengths), order):
        x, length = _integers(name, given[axis]), lengths[axis]
        if modes[axis] == "raise":
            x = guarded(x, (x >= 0) & (x < length), f"{name}: an index is out of bounds for axis {axis} of {lengths}")
        else:
            x = x % (length or 1) if modes[axis] == "wrap" else x.clip(0, length - 1)
        flat = flat * length + x
    if 0 in lengths and flat.size:
        raise ValueError(f"{name}: the shape {lengths} has no elements to index")
    result: Tensor = flat
    return result
