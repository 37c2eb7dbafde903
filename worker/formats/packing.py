"""Undoes the CF conventions' packing and fill values, a tile at a time, rounding as xarray does."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Packing(NamedTuple):
    """Whether a number is Python's or NumPy's decides how its step rounds."""

    stored: str  # The dtype to take the stored values for, which may differ from the file's in its sign.
    dtype: str
    missing: tuple[Any, ...]
    scale: Any
    offset: Any

    def undo(self, stored: NDArray[Any], out: NDArray[Any]) -> None:
        out[...] = stored.astype(self.stored, copy=False)
        for value in self.missing:
            np.copyto(out, np.nan, where=out == value)
        if self.scale is not None:
            out *= self.scale
        if self.offset is not None:
            out += self.offset
