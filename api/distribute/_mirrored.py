"""Variables with one equal copy on each of several devices."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from farhand.client.arrays.apply import as_operand
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.variable import Variable, target_of
from farhand.client.dispatch import scope
from farhand.client.dispatch.run import run_op
from farhand.client.dispatch.transaction import BETWEEN_COMMITS, StaleReads, Update, apply_together
from farhand.client.events import source_lines
from farhand.client.values import signatures
from farhand.client.values.value import Value
from farhand.cluster.specs.device import Device
from farhand.distribute._collectives import broadcast
from farhand.ops.base import Op
from farhand.protos.errors import InvalidArgumentError
from farhand.worker.storage import variables


class Follower(NamedTuple):
    """Makes updates that are not linear in what the replicas give, as Adam's are not in the gradient.

    In a step, an assignment to the variable that it follows is not applied. Once every replica has had its turn, `step`
    gets that variable and the mean of the operands on each device, and its updates are applied instead.
    """

    target: Variable  # The user's variable among those that `step` updates.
    step: Callable[[Variable, Tensor], None]


class MirroredVariable(Variable):
    """It stands for the copy of the replica that is running, and elsewhere for the first."""

    _by_identity = True
    _copies: dict[Device, Variable]
    _follower: Follower | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """`mirrored` has done the work."""

    def _replicas(self) -> list[Variable]:
        return list(self._copies.values())

    def _current(self) -> Variable:
        device = scope.mode.get().replica
        return self._copies[device] if device in self._copies else next(iter(self._copies.values()))

    @property
    def _handle(self) -> Value:  # type: ignore[override]
        return anchor_of(self._current())

    def _target(self) -> Value:
        return _tied(self._current(), self._replicas())

    def _update(self, op: Op, *operands: Any, **attrs: Any) -> None:
        holder, site = scope.mode.get().holder, source_lines.here()
        given = [as_operand(operand) for operand in operands]
        if scope.mode.get().replica is None:
            copies = self._replicas()
            apply_together([Update(op, [_tied(copy, copies), *given], attrs, site) for copy in copies])
        elif isinstance(holder, Replica):
            # Dispatch offers a holder nothing in a trace, and `run` may be inside one.
            update = Update(op, [self._target(), *given], attrs, site)
            signatures.look_up(op, update.operands, attrs)
            holder.keep(self, update)
        else:
            # A step is being traced. The replica is offered this update each time that the trace is replayed.
            run_op(op, [self._target(), *given], attrs, site)

    def _detach(self) -> None:
        with BETWEEN_COMMITS:
            self._copies = {device: copy.__copy__() for device, copy in self._copies.items()}
        _by_id[id(self)] = self

    def destroy(self) -> None:
        """Frees the copy on every device, and waits until that is done."""
        for copy in self._replicas():
            copy.destroy()


def mirrored(devices: Sequence[Device], value: Operand, shared_name: str | None, container: str) -> MirroredVariable:
    if shared_name is not None:
        raise InvalidArgumentError(
            f"the mirrored variable {shared_name!r} cannot be shared, since other clients would not keep its "
            "copies equal. Leave out shared_name, or give it a device to make an ordinary variable"
        )
    variable = object.__new__(MirroredVariable)
    first = Variable(value, device=devices[0], container=container)
    rest = [Variable(x, device=x.device, container=container) for x in broadcast(first, devices)[1:]]
    variable._copies = dict(zip(devices, [first, *rest], strict=True))
    _by_id[id(variable)] = variable
    return variable


def follow(variable: Variable, follower: Follower) -> None:
    assert isinstance(variable, MirroredVariable)
    variable._follower = follower


def follower_of(variable: MirroredVariable) -> Follower | None:
    return variable._follower


class Replica:
    """One device's turn at a step. As the mode's holder, it keeps back the updates of mirrored variables."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.updates: dict[int, tuple[MirroredVariable, list[Update]]] = {}  # By id: variables are not hashable.
        self.stale_reads = StaleReads()
        self._devices, self._outer = set(devices), scope.mode.get().holder
        self._owners: dict[Value, MirroredVariable] | None = None

    def __call__(self, op: Op, operands: Sequence[Any], attrs: dict[str, Any], site: int) -> bool:
        if op is variables.read:
            self.stale_reads.read(operands[0], site)
            return self._outer is not None and self._outer(op, operands, attrs, site)
        if self._owners is None:
            self._owners = {anchor_of(variable): variable for variable in _living()}
        if (variable := self._owners.get(operands[0])) is None:
            return self._outer is not None and self._outer(op, operands, attrs, site)
        self.keep(variable, Update(op, operands, attrs, site))
        return True

    def keep(self, variable: MirroredVariable, update: Update) -> None:
        if variable._copies.keys() != self._devices:
            raise InvalidArgumentError(
                f"the variable that is updated at {source_lines.line(update.site)} is mirrored on other devices "
                "than this strategy's. Make it in this strategy's scope, or update it outside run"
            )
        self.updates.setdefault(id(variable), (variable, []))[1].append(update)
        if variable._follower is not None:
            update = update._replace(operands=[target_of(variable._follower.target)])
        self.stale_reads.update(update)


def _tied(copy: Variable, copies: Sequence[Variable]) -> Value:
    """The copy's handle. Tapes take it as made from the first, so one around `run` gathers every replica's gradient."""
    mode = scope.mode.get()
    # A capture is read through here at each call, since a tape may be open then too.
    handle = (
        anchor_of(copy)
        if mode.trace is None
        else mode.trace.capture(copy, anchor_of(copy), lambda: _tied(copy, copies))
    )
    if copy is not copies[0]:
        for record in mode.records:
            record.tracked.add(first := _tied(copies[0], copies))
            record.add_copy(first, handle, source_lines.here())
    return handle


def _living() -> list[MirroredVariable]:
    # `valuerefs` takes its list in one step, so other threads may make variables meanwhile.
    return [variable for reference in _by_id.valuerefs() if (variable := reference()) is not None]


_by_id: weakref.WeakValueDictionary[int, MirroredVariable] = weakref.WeakValueDictionary()
