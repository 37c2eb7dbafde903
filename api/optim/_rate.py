"""A learning rate that may change between the calls of a traced function."""

from __future__ import annotations

import math
import numbers
from typing import Any

import numpy as np

from farhand._namespace.creation import asarray
from farhand.client.arrays.apply import apply, per_call
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tensor import Tensor, read_only, wrap
from farhand.client.arrays.variable import Variable
from farhand.client.dispatch import scope
from farhand.client.values.value import Value
from farhand.ops import creation
from farhand.ops.base import DType
from farhand.protos.errors import InvalidArgumentError


def number(name: str, value: Any, below: float = math.inf) -> float:
    """An option as a Python float, which takes the dtype of any tensor that it meets."""
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        bound = "finite" if below == math.inf else f"less than {below}"
        raise InvalidArgumentError(f"{name} must be a number that is at least 0 and {bound}, not {value!r}")
    return float(value)


def _checked(rate: Any) -> float | Array:
    if not isinstance(rate, Array):
        return number("learning_rate", rate)
    if rate.shape != () or rate.dtype.kind not in "fiu":
        raise InvalidArgumentError(
            f"learning_rate must be one real number, not a {rate.dtype} tensor of shape {rate.shape}"
        )
    return rate


class Rate:
    """Apart from its optimiser, since a trace keeps this alive and must not keep that."""

    def __init__(self, rate: Any) -> None:
        self.given = _checked(rate)

    def set(self, rate: Any) -> None:
        if rate is self.given:
            return
        if isinstance(self.given, Variable):  # Traces read this very variable, so it stays.
            if isinstance(rate, Variable):
                raise InvalidArgumentError("the learning rate is a variable already. Assign to that one")
            self.given.assign(_checked(rate))
        elif scope.mode.get().trace is not None:
            raise InvalidArgumentError(
                "a traced function sets learning_rate, which would happen once and not at each call. Set it between "
                "the calls, or make the optimiser with an fh.Variable as its learning rate"
            )
        else:
            self.given = _checked(rate)

    def get(self) -> float | Array:
        if scope.mode.get().trace is None or isinstance(self.given, Variable):
            return self.given
        return read_only(asarray(self.operand(np.dtype(float))), "it is a learning rate in a traced function")

    def operand(self, dtype: DType) -> float | Tensor:
        """The present rate, as a factor that leaves `dtype` as it is. In a trace, it is that of each call."""
        rate, trace = self.given, scope.mode.get().trace
        if trace is None or isinstance(rate, Variable):
            return asarray(rate, dtype=dtype) if isinstance(rate, Array) else rate
        if not isinstance(rate, Array):
            return apply(creation.full, per_call(lambda: float(self.given), 1.0), shape=(), dtype=dtype)
        device = rate.device

        def read() -> Value:
            with scope.overriding(trace=None, records=(), device=None):
                return value_of(asarray(self.given, dtype=float, device=device))

        return asarray(wrap(trace.capture(self, read(), read)), dtype=dtype)
