"""Functions that take each element from one of several places."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import as_tensors
from farhand._numpy.pointwise import calls, outputs
from farhand.client.arrays.apply import apply
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.client.arrays.variable import Variable
from farhand.ops.extended import pointwise as ops
from farhand.ops.rules import one_axis

_MOST_CHOICES = 63  # NumPy's limit.


def in_range(name: str, indices: Any, length: int, mode: str) -> Any:
    """Indices of int64, wrapped or clipped. For "raise" they stay as they are."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{name}: the mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    if not length and indices.size:
        raise IndexError(f"{name}: no index is in bounds for an axis of length 0")
    if mode == "raise" or not length:
        return indices
    return indices % length if mode == "wrap" else indices.clip(0, length - 1)


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    x, places = as_tensors(a, calls.as_indices("take", indices))
    if mode != "raise":
        length = x.size if axis is None or not x.ndim else x.shape[one_axis(operator.index(axis), x.ndim)]
        places = in_range("take", places, length, mode)
    return outputs.stored("take", xp.take(x, places, axis=axis), out, "same_kind")


def choose(a: Operand, choices: Sequence[Operand] | Operand, out: Any = None, mode: str = "raise") -> Tensor:
    """Each element from the choice whose number `a` has there. All of them broadcast together.

    A number out of range is wrapped or clipped if `mode` says so, and is otherwise reported when the result is read.
    """
    given: Any = choices.read() if isinstance(choices, Variable) else choices
    if not 0 < len(given) <= _MOST_CHOICES:
        raise ValueError(f"choose needs from 1 to {_MOST_CHOICES} choices, not {len(given)}; for more, use take")
    which = in_range("choose", calls.as_indices("choose", a), len(given), mode)
    return outputs.stored("choose", apply(ops.choose, which, *given), out)


def select(condlist: Sequence[Operand], choicelist: Sequence[Operand], default: Operand = 0) -> Tensor:
    """Each element from the first choice whose condition holds there, or else from `default`."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError(
            f"select needs a choice for each of one or more conditions, not {len(choicelist)} for {len(condlist)}"
        )
    *choices, result = given = list(map(calls.as_array, [*choicelist, default]))
    conditions = as_tensors(*condlist, *[x for x in given if isinstance(x, Tensor)])[: len(choices)]
    for number, condition in enumerate(conditions):
        if condition.dtype.kind != "b":
            raise TypeError(f"select: condition {number} must be of bools, not {condition.dtype}")
    dtype = np.result_type(*[getattr(x, "dtype", x) for x in given])
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = xp.where(condition, calls.converted(choice, dtype), calls.converted(result, dtype))
    found: Tensor = result
    return found


def piecewise(
    x: Operand,
    condlist: Sequence[Operand] | Operand,
    funclist: Sequence[Callable[..., Any] | Operand],
    *args: Any,
    **kw: Any,
) -> Tensor:
    """Where each condition holds, a constant or `function(x[condition], *args, **kw)`. Later conditions win.

    One more function than conditions serves the rest, which is otherwise zero. For a function it waits, to learn
    how many elements that gets.
    """
    given: Any = condlist
    is_one = not isinstance(given, list | tuple) and not np.ndim(given)
    if is_one or (np.ndim(calls.as_array(x)) and not isinstance(given[0], list | tuple) and not np.ndim(given[0])):
        given = [given]
    values, *conditions = as_tensors(x, *given)
    conditions = [condition.astype(bool, copy=False) for condition in conditions]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~functools.reduce(operator.or_, conditions))
    if len(funclist) != len(conditions):
        count = len(conditions)
        raise ValueError(
            f"piecewise needs {count} or {count + 1} functions for {count} conditions, not {len(funclist)}"
        )
    result = as_scalar(xp.zeros_like(values), False)
    for condition, piece in zip(conditions, funclist, strict=True):
        if not callable(piece):
            result[condition] = piece
        elif (chosen := values[condition]).size:
            result[condition] = piece(chosen, *args, **kw)
    return result
