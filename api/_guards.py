"""Checks of values that may not have been computed yet."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._namespace.elementwise import where
from farhand.client.arrays.apply import apply
from farhand.client.arrays.tensor import Tensor, as_scalar, is_scalar
from farhand.ops.extended.statistics import require


def guarded(x: Any, holds: Any, message: str, error: type[Exception] = ValueError) -> Any:
    """`x`, if all of `holds` is true. Where that is a tensor, the error comes when the result is read."""
    if not isinstance(holds, Tensor):
        if not np.all(holds):
            raise error(message)
        return x
    result = where(apply(require, holds.all(), error=error.__name__, message=message), x, x)
    return as_scalar(result, is_scalar(x))
