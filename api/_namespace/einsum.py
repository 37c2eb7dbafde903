"""`einsum`, which NumPy has and the standard lacks."""

from __future__ import annotations

import operator
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.ops import einsum as ops

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # In the order in which an implicit result has its axes.


def _term(labels: Sequence[Any]) -> str:
    if any(label is not ... and not 0 <= operator.index(label) < len(_LETTERS) for label in labels):
        raise ValueError(f"einsum: axes are numbered from 0 to {len(_LETTERS) - 1}, but these are {list(labels)}")
    return "".join("..." if label is ... else _LETTERS[label] for label in labels)


def with_subscripts(arguments: Sequence[Any]) -> tuple[str, Sequence[Operand]]:
    """The subscripts and the operands, also of a call in which a list of axis numbers follows each operand."""
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]
    output = "->" + _term(arguments[-1]) if len(arguments) % 2 else ""
    return ",".join(map(_term, arguments[1::2])) + output, arguments[:-1:2]


def contraction_path(subscripts: str, operands: Sequence[Operand], optimize: Any) -> tuple[list[Any], str]:
    """What `numpy.einsum_path` gives, for which only the shapes count."""
    return np.einsum_path(subscripts, *[np.broadcast_to(False, np.shape(x)) for x in operands], optimize=optimize)


def einsum(subscripts: Any, /, *operands: Operand, optimize: bool | str | Sequence[Any] = False) -> Tensor:
    """A sum of products, such as `einsum("ij,jk->ik", a, b)` or `einsum(a, [0, 1], b, [1, 2])`. It is never a view.

    With `optimize`, the worker contracts two operands at a time, in a cheap order and with BLAS. It may be true,
    "greedy", "optimal", or a path from `numpy.einsum_path`.
    """
    subscripts, arrays = with_subscripts((subscripts, *operands))
    order: Any = optimize if isinstance(optimize, str) else bool(optimize)
    if isinstance(optimize, str) and optimize not in ("greedy", "optimal"):
        raise ValueError(f"einsum: optimize must be a bool, 'greedy', 'optimal' or a path, not {optimize!r}")
    if optimize not in (None, False, True, "greedy", "optimal"):
        name, *steps = contraction_path(subscripts, arrays, optimize)[0]
        order = name, *[tuple(map(int, step)) for step in steps]
    return apply(ops.einsum, *arrays, subscripts=subscripts, optimize=order)
