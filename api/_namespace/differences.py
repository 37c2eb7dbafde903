"""Differences between neighbouring elements."""

from __future__ import annotations

import operator

from farhand._namespace._arguments import along, as_tensors
from farhand._namespace.manipulation import broadcast_to, concat, reshape
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import one_axis


def diff(
    x: Operand, /, n: int = 1, axis: int = -1, *, prepend: Operand | None = None, append: Operand | None = None
) -> Tensor:
    """Each element less the one before it, `n` times over, after joining `prepend` and `append` to the ends.

    `n` and `axis` may be given by position, as in NumPy, because scikit-learn does so.
    """
    if operator.index(n) < 0:
        raise ValueError(f"diff: n must not be negative, but is {n}")
    parts = as_tensors(*[part for part in (prepend, x, append) if part is not None])
    x = parts[prepend is not None]
    if n == 0:  # NumPy then joins nothing to the ends.
        return reshape(x, x.shape, copy=True)
    if x.ndim == 0:
        raise ValueError("diff needs at least one dimension")
    axis = one_axis(operator.index(axis), x.ndim)
    if len(parts) > 1:
        edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(min(n, x.shape[axis] + 1)):
        later, earlier = x[along(axis, 1, None)], x[along(axis, None, -1)]
        x = later != earlier if x.dtype.kind == "b" else later - earlier
    return x
