"""The algorithms, for one variable and its gradient.

A step may hold its updates back, so no rule reads what it has updated. Steps may also overlap, so every update is
relative to what its variable holds when it lands, and none overwrites another step's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from farhand._namespace.creation import asarray
from farhand.client.arrays.apply import apply
from farhand.client.arrays.tensor import Tensor, row_parts
from farhand.client.arrays.variable import Variable, decay_and_add
from farhand.ops import elementwise
from farhand.optim._rate import Rate
from farhand.optim._state import like, scalar_beside, working_dtype

State = dict[str, Variable]  # Checkpoints hold these names.


class Rule(Protocol):
    @property
    def rate(self) -> Rate: ...

    def start(self, variable: Variable) -> State:
        """The first, if there are any, has the variable's shape."""

    def step(self, variable: Variable, state: State, gradient: Tensor) -> None: ...


@dataclass(frozen=True)
class Descent:
    rate: Rate
    momentum: float

    def start(self, variable: Variable) -> State:
        return {"velocity": like(variable)} if self.momentum else {}

    def step(self, variable: Variable, state: State, gradient: Tensor) -> None:
        if state or not row_parts(gradient):  # A conversion would fill in a gradient of a few rows.
            gradient = asarray(gradient, dtype=working_dtype(variable))
        direction = _advance(state["velocity"], self.momentum, gradient) if state else gradient
        variable.assign_sub(direction * self.rate.operand(direction.dtype))


@dataclass(frozen=True)
class Moments:
    """Algorithm 1 of Kingma and Ba (2015).

    Its bias corrections, 1 - beta ** t, are kept as the same moving averages of 1. Unlike a power, those have the same
    bits on all hardware, so a mirrored variable's copies stay equal.
    """

    rate: Rate
    beta1: float
    beta2: float
    epsilon: float

    def start(self, variable: Variable) -> State:
        return {
            "mean": like(variable),
            "square": like(variable),
            "mean_correction": scalar_beside(variable),
            "square_correction": scalar_beside(variable),
        }

    def step(self, variable: Variable, state: State, gradient: Tensor) -> None:
        gradient = asarray(gradient, dtype=working_dtype(variable))
        mean = _advance(state["mean"], self.beta1, gradient * (1 - self.beta1))
        square = _advance(state["square"], self.beta2, gradient * (1 - self.beta2) * gradient)
        mean_correction = _advance(state["mean_correction"], self.beta1, 1 - self.beta1)
        square_correction = _advance(state["square_correction"], self.beta2, 1 - self.beta2)
        size = self.rate.operand(gradient.dtype) / mean_correction
        variable.assign_sub(mean * size / (apply(elementwise.sqrt, square / square_correction) + self.epsilon))


def _advance(total: Variable, decay: float, addition: Tensor | float) -> Tensor:
    """Makes it `total * decay + addition`, and returns that."""
    new = total * decay + addition
    decay_and_add(total, decay, addition)
    return new
