"""What the functions of this chapter do alike with their arguments."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand._namespace._arguments import Ints, as_axes, as_tensors
from farhand.client.arrays.array import Array
from farhand.client.arrays.nesting import holds_tensors
from farhand.client.arrays.tensor import Tensor
from farhand.ops.rules import many_axes


def tensors(*operands: Any) -> list[Any]:
    """`as_tensors`, which leaves None as it is."""
    given = iter(as_tensors(*[x for x in operands if x is not None]))
    return [None if x is None else next(given) for x in operands]


def axes_of(x: Tensor, axis: Ints | None) -> tuple[int, ...]:
    return many_axes(as_axes(axis), x.ndim)


def lined_up(name: str, weights: Tensor, x: Tensor, axis: Ints | None) -> Tensor:
    """Weights that have the shape of `x`, or that of its given axes, so that they stretch to it."""
    if weights.shape == x.shape:
        return weights
    if axis is None:
        raise TypeError(f"{name} needs an axis, since the weights have shape {weights.shape} and the data {x.shape}")
    axes = axes_of(x, axis)
    if weights.shape != tuple([x.shape[each] for each in axes]):
        raise ValueError(f"{name}: weights of shape {weights.shape} do not fit the axes {axes} of shape {x.shape}")
    in_order = weights.transpose([axes.index(each) for each in sorted(axes)])
    return in_order.reshape([n if each in axes else 1 for each, n in enumerate(x.shape)])


def on_host(x: Any) -> bool:
    """Whether its values are known without asking a worker."""
    return not (isinstance(x, Array) or holds_tensors(x))


def as_known(x: Any) -> Any:
    """Host data as an array, so that what is wrong with it is found at once, or else a tensor."""
    return np.asarray(x) if on_host(x) else as_tensors(x)[0]
