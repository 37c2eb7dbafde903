"""A fault that has been armed in a local worker."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from farhand.cluster.launch.control import poll
from farhand.cluster.launch.launcher import WorkerProcess
from farhand.protos.errors import Error, Failure, InvalidArgumentError

_PHASES = ("transfer", "snapshot", "replay")


class Plan(NamedTuple):
    """What lands, and when."""

    fault: str | Failure
    op: str | None = None
    after_ops: int = 0
    during: str | None = None

    @staticmethod
    def checked(fault: object, op: object, after_ops: object, during: object) -> Plan:
        if isinstance(fault, Error):
            fault = Failure.of(fault, None)
        elif not (isinstance(fault, str) and fault in ("kill", "pause")):
            raise InvalidArgumentError(
                f'a fault is "kill", "pause" or an instance of one of fh.errors, such as '
                f'fh.errors.ResourceExhaustedError("no room"), not {fault!r}.'
            )
        if not (op is None or (isinstance(op, str) and op)):
            raise InvalidArgumentError(f'op must be the name of an op, such as "matmul", not {op!r}.')
        if isinstance(after_ops, bool) or not isinstance(after_ops, numbers.Integral) or int(after_ops) < 0:
            raise InvalidArgumentError(f"after_ops must be a whole number from 0 up, not {after_ops!r}.")
        if not (during is None or (isinstance(during, str) and during in _PHASES)):
            raise InvalidArgumentError(f"during must be one of {', '.join(map(repr, _PHASES))}, not {during!r}.")
        if during is not None and (op is not None or after_ops):
            raise InvalidArgumentError(
                f"a fault lands either before an op or during a {during}. Leave out during, or else op and after_ops."
            )
        return Plan(fault, op, int(after_ops), during)


class Injection:
    """What `LocalCluster.inject` gives. The fault lands once, and only in the process that it was armed in."""

    def __init__(self, worker: WorkerProcess, plan: Plan) -> None:
        self._worker, self._plan = worker, plan
        self._number = worker.tell("arm", *plan)

    @property
    def fired(self) -> bool:
        """Whether it has landed. After a kill the process has then ended, and after a pause it has stopped."""
        return self._worker.control.has_fired(self._number)

    def wait(self, timeout: float | None = None) -> bool:
        """Waits until it has landed, its process has ended or `timeout` seconds have passed, and returns `fired`."""
        if timeout is not None and (
            isinstance(timeout, bool) or not (isinstance(timeout, numbers.Real) and float(timeout) >= 0)
        ):
            raise InvalidArgumentError(f"timeout must be a number of seconds from 0 up, or None, not {timeout!r}.")
        poll(lambda: self.fired or self._worker.exit_status(), math.inf if timeout is None else timeout)
        return self.fired

    def __repr__(self) -> str:
        fault = self._plan.fault
        what = fault if isinstance(fault, str) else fault.kind
        return f"<farhand injection: {what} on {self._worker.task}, {'fired' if self.fired else 'not fired'}>"


def disarm(injection: Injection) -> None:
    """Afterwards `fired` no longer changes."""
    injection._worker.tell("disarm", injection._number)
