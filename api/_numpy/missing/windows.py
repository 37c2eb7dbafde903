"""Sliding windows."""

from __future__ import annotations

from farhand._namespace._arguments import Ints, as_ints, as_tensors
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops.extended import missing_windows as ops
from farhand.ops.rules import one_axis


def sliding_window_view(
    x: Operand, window_shape: Ints, axis: Ints | None = None, *, subok: bool = False, writeable: bool = False
) -> Tensor:
    """A read-only view with every window of that shape along the given axes, or along all. The window's axes come last.

    Elementwise ops on it, and sums, means, spreads and extremes of each window, take about the memory of `x`.
    """
    if writeable:
        raise ValueError("sliding_window_view: writeable=True is not supported. Write to x, which the windows follow")
    [x] = as_tensors(x)
    window = as_ints(window_shape)
    axes = tuple(range(x.ndim)) if axis is None else tuple([one_axis(one, x.ndim) for one in as_ints(axis)])
    if len(window) != len(axes):
        raise ValueError(f"sliding_window_view needs one length for each of the axes {axes}, but got {window}")
    return apply(ops.sliding_window_view, x, window=window, axes=axes)
