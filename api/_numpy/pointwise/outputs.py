"""`out=`, and the rules for what may be stored where."""

from __future__ import annotations

from typing import Any, cast

import numpy as np

from farhand._namespace._arguments import as_tensors
from farhand._namespace.elementwise import where as choose_between
from farhand._namespace.manipulation import broadcast_to
from farhand.client.arrays.array import Array
from farhand.client.arrays.tensor import Tensor
from farhand.ops.base import DType
from farhand.ops.rules import stretches


def check_cast(name: str, given: DType, wanted: DType, casting: Any) -> None:
    if not np.can_cast(given, wanted, casting):
        raise TypeError(f"{name} gives {given}, which a {wanted} target cannot hold with casting={casting!r}")


def check_target(name: str, out: Any) -> None:
    if not isinstance(out, Array | np.ndarray):
        raise TypeError(f"{name} writes to a tensor, a variable or a NumPy array, not to {type(out).__name__}")


def as_mask(name: str, where: Any, like: Any) -> Tensor:
    """A `where=` argument. As in NumPy, Python's own numbers count by their truth, and an array must be of bools."""
    [_, mask] = as_tensors(like, where)
    if mask.dtype.kind != "b" and isinstance(where, Array | np.ndarray):
        raise TypeError(f"{name}: where= must be of bools, not {mask.dtype}; compare it with 0 first")
    return mask.astype(bool, copy=False)


def write(out: Any, values: Tensor, mask: Tensor | None = None) -> None:
    """`out[...] = values` where `mask` holds. For a NumPy array, which is the client's, they are fetched."""
    if isinstance(out, np.ndarray):
        np.copyto(out, np.asarray(values), "unsafe", True if mask is None else np.asarray(mask))
    elif mask is None:
        out[...] = values
    elif not isinstance(out, Tensor):  # One update of only those elements, since others may be changing the rest.
        mask = broadcast_to(mask, out.shape)
        out[mask] = broadcast_to(values, out.shape)[mask] if values.ndim else values
    else:
        out[...] = choose_between(mask, values.astype(out.dtype, copy=False), out)


def only(out: Any) -> Any:
    """NumPy hands `out` over as a tuple."""
    return out[0] if type(out) is tuple and len(out) == 1 else out


def stored(name: str, result: Tensor, out: Any, casting: Any = "unsafe") -> Tensor:
    """The result or, if there is an `out` of its shape, that with the result in it."""
    if (out := only(out)) is None or out is ...:
        return result if out is None else result[...]
    check_room(name, result, out, casting, stretch=False)
    write(out, result)
    return cast(Tensor, out)


def check_room(name: str, result: Tensor, out: Any, casting: Any, *, stretch: bool) -> None:
    check_target(name, out)
    check_cast(name, result.dtype, out.dtype, casting)
    if not (stretches(result.shape, out.shape) if stretch else result.shape == out.shape):
        raise ValueError(f"{name} gives shape {result.shape}, but the target has shape {out.shape}")
