"""`x.flat`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from farhand.client.arrays.tensor import Tensor


class Flat:
    """A tensor's or a variable's elements in C order. Reading gives copies, and writing repeats values as needed."""

    __slots__ = ("base",)

    def __init__(self, base: Any) -> None:
        self.base = base

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.base, dtype, copy=copy).reshape(-1)

    def __eq__(self, other: object) -> Any:
        return self.copy() == other

    def __ne__(self, other: object) -> Any:
        return self.copy() != other

    def copy(self) -> Tensor:
        """The elements, as a vector."""
        return self[:]

    def __getitem__(self, key: Any) -> Tensor:
        found: Tensor = self.base.reshape(-1)[_one_index(key)].copy()
        return found

    def __setitem__(self, key: Any, values: Any) -> None:
        xp, device, key = self.base.__array_namespace__(), self.base.device, _one_index(key)
        if key is ... or isinstance(key, slice):
            places = xp.arange(*(slice(None) if key is ... else key).indices(len(self)), device=device)
        elif isinstance(key, int | np.integer):
            if not -len(self) <= key < len(self):
                raise IndexError(f"index {key} is out of bounds for size {len(self)}")
            places = key
        elif (places := xp.asarray(key, device=device)).dtype.kind == "b":
            if places.shape != (len(self),):
                raise IndexError(f"flat needs a mask of shape ({len(self)},), not {places.shape}")
            xp.place(self.base, places, xp.asarray(values, dtype=self.base.dtype, device=device))
            return
        if getattr(places, "size", 1):
            xp.put(self.base, places, values)


def _one_index(key: Any) -> Any:
    if isinstance(key, tuple) and len(key) != 1:
        raise IndexError(f"flat takes one index, not {len(key)}")
    return key[0] if isinstance(key, tuple) else key
