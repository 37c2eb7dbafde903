"""Makes an optimiser's variables, where and as the variable that they serve lies."""

from __future__ import annotations

import numpy as np

from farhand._namespace import where
from farhand._namespace.creation import asarray
from farhand.client.arrays.apply import apply_on
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.resplit import resplit
from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.variable import Variable, replicas_of
from farhand.distribute._mirrored import MirroredVariable, mirrored
from farhand.ops import creation
from farhand.ops.base import DType


def working_dtype(variable: Variable) -> DType:
    """In float16, the square of a usual gradient is 0, and so is Adam's epsilon."""
    return np.promote_types(variable.dtype, np.float32)


def like(variable: Variable) -> Variable:
    """Zeros of its shape."""
    # Only the tasks know where a split variable is cut, and an elementwise result has the same cuts.
    zeros = asarray(where(False, variable, 0), dtype=working_dtype(variable))
    axis = anchor_of(variable).axis
    return _beside(variable, zeros if anchor_of(zeros).axis == axis else resplit(zeros, axis))


def scalar_beside(variable: Variable) -> Variable:
    """One zero."""
    return _beside(variable, apply_on(None, creation.zeros, like=variable, shape=(), dtype=working_dtype(variable)))


def _beside(variable: Variable, value: Tensor) -> Variable:
    if isinstance(variable, MirroredVariable):
        return mirrored([copy.device for copy in replicas_of(variable)], value, None, "")
    return Variable(value, device=variable.device)
