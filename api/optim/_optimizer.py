"""The optimisers that users hold, and where their steps run."""

from __future__ import annotations

import functools
from typing import Any

from farhand._namespace.creation import asarray
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.variable import Variable
from farhand.client.connection.task_place import TaskPlace
from farhand.client.dispatch import placement, scope
from farhand.cluster.specs.device import Device
from farhand.distribute._mirrored import Follower, MirroredVariable, follow
from farhand.optim._nests import Nest
from farhand.optim._rate import Rate, number
from farhand.optim._rules import Descent, Moments, Rule, State
from farhand.protos.errors import InvalidArgumentError


class Optimizer:
    __slots__ = ("__weakref__", "_nest", "_rule", "_states")  # So that `opt.lr = 0.1` raises.

    def __init__(self, variables: Any, rule: Rule) -> None:
        if scope.mode.get().trace is not None:
            raise InvalidArgumentError(
                "a traced function creates an optimiser, which would happen once and not at each call. "
                "Create it outside, and use it inside"
            )
        self._nest, self._rule = Nest(variables), rule
        with scope.overriding(device=None, records=()):
            self._states = {path: rule.start(variable) for path, variable in self._nest.variables.items()}
        for path, state in self._states.items():
            if state and isinstance(variable := self._nest.variables[path], MirroredVariable):
                (name, first), *rest = state.items()
                follow(first, Follower(variable, functools.partial(_step_on_mean, rule, variable, name, dict(rest))))

    @property
    def learning_rate(self) -> Any:
        """A number, or a tensor or variable with no axes. Set it between steps, and traced functions follow.

        Where it is a variable, setting it assigns to that variable, which a traced function may do too.
        """
        return self._rule.rate.get()

    @learning_rate.setter
    def learning_rate(self, rate: float | Array) -> None:
        self._rule.rate.set(rate)

    def apply(self, gradients: Any) -> None:
        """Takes one step, without waiting for it. `gradients` is nested as the variables are.

        A variable whose gradient is None stays as it is, and so does its state.
        """
        mode, variables = scope.mode.get(), self._nest.variables
        with scope.overriding(records=()):
            given = self._nest.gradients(gradients)
            # A task that is known to be lost raises here, before any variable has moved.
            arrays = [*given.values(), *(variables[path] for path in given), self._rule.rate.given]
            context = placement.context_of([anchor_of(x) for x in arrays if isinstance(x, Array)])
            for path, gradient in given.items():
                variable, state = variables[path], self._states[path]
                with scope.overriding(context=context, device=_workplace(variable, gradient, mode.device)):
                    if state and mode.replica is not None and isinstance(variable, MirroredVariable):
                        next(iter(state.values())).assign(gradient)  # Its follower gets the replicas' mean.
                    else:
                        self._rule.step(variable, state, asarray(gradient))

    def __repr__(self) -> str:
        return f"<farhand.optim.{type(self).__name__} of {len(self._states)} variables>"


class SGD(Optimizer):
    """Gradient descent: `velocity = momentum * velocity + gradient`, then `variable -= learning_rate * velocity`.

    `variables` is one variable, or several in lists, tuples, dicts and dataclasses. Without momentum there is no state,
    and a gradient of a few rows touches only those rows.
    """

    __slots__ = ()

    def __init__(self, variables: Any, learning_rate: float | Array, *, momentum: float = 0.0) -> None:
        super().__init__(variables, Descent(Rate(learning_rate), number("momentum", momentum, 1)))


class Adam(Optimizer):
    """Adam, as in Algorithm 1 of Kingma and Ba (2015).

    `variables` is one variable, or several in lists, tuples, dicts and dataclasses. `beta1` and `beta2` are the decay
    rates of the gradient's mean and of its mean square.
    """

    __slots__ = ()

    def __init__(
        self,
        variables: Any,
        learning_rate: float | Array,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
    ) -> None:
        options = number("beta1", beta1, 1), number("beta2", beta2, 1), number("epsilon", epsilon)
        super().__init__(variables, Moments(Rate(learning_rate), *options))


def state_of(optimizer: Optimizer) -> dict[str, Any]:
    """What a checkpoint holds of it. A restore sets each leaf in place."""
    rate = optimizer._rule.rate
    states = {f"variables{path}": state for path, state in optimizer._states.items() if state}
    return {"learning_rate": rate.given if isinstance(rate.given, Variable) else rate, **states}


def _workplace(variable: Variable, gradient: Any, in_scope: Device | None) -> Device:
    """With the variable, so that only the gradient travels.

    A coordinator's step stays on its worker, though: a ps task that waits for a gradient holds up every other step.
    """
    on_tasks = all(isinstance(x, Array) and isinstance(anchor_of(x).place, TaskPlace) for x in (variable, gradient))
    return gradient.device if on_tasks and in_scope is not None else variable.device


def _step_on_mean(rule: Rule, variable: Variable, name: str, rest: State, first: Variable, gradient: Tensor) -> None:
    """`first` is given at each call, since it holds this function and a cycle would delay freeing it."""
    rule.step(variable, {name: first, **rest}, gradient)
