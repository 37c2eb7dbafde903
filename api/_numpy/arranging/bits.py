"""Bits packed into bytes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import along, as_tensors
from farhand._namespace._assembly import replaced
from farhand._numpy.arranging.arrays import with_ndim
from farhand._numpy.arranging.editing import flat_or_along
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor


def _worth(name: str, bitorder: str) -> Any:
    """What each of a byte's bits is worth."""
    if bitorder not in ("big", "little"):
        raise ValueError(f"{name}: bitorder must be 'big' or 'little', not {bitorder!r}")
    worth = 1 << np.arange(8, dtype=np.uint8)
    return worth[::-1] if bitorder == "big" else worth


def packbits(a: Operand, /, axis: int | None = None, bitorder: str = "big") -> Tensor:
    """Each eight elements along an axis, or of all, as the bits of a `uint8`. Zeros fill up the last."""
    [x] = as_tensors(a)
    if x.dtype.kind not in "biu":
        raise TypeError(f"packbits takes bools or integers, not {x.dtype}")
    x, axis = flat_or_along(with_ndim(x, 1), axis)
    bits = xp.pad(x.astype(np.bool, copy=False), {axis: (0, -x.shape[axis] % 8)})
    worth = _worth("packbits", bitorder)
    eighths = [bits[(*[slice(None)] * axis, slice(at, None, 8))] * worth[at] for at in range(8)]
    return functools.reduce(xp.bitwise_or, eighths)


def unpackbits(a: Operand, /, axis: int | None = None, count: int | None = None, bitorder: str = "big") -> Tensor:
    """The bits of `uint8` elements along an axis, or of all. `count` says how many, or if negative how many fewer."""
    [x] = as_tensors(a)
    if x.dtype != np.uint8:
        raise TypeError(f"unpackbits takes uint8, not {x.dtype}")
    x, axis = flat_or_along(with_ndim(x, 1), axis)
    length = 8 * x.shape[axis]
    if count is not None and count < -length:
        raise ValueError(f"unpackbits cannot leave out {-count} of {length} bits")
    bits = xp.stack([(x & worth) != 0 for worth in _worth("unpackbits", bitorder)], axis=axis + 1)
    bits = xp.reshape(bits, replaced(x.shape, axis, length))[along(axis, None, count)].astype(np.uint8)
    return xp.pad(bits, {axis: (0, count - length)}) if count is not None and count > length else bits
