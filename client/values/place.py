"""Where values live. All work is submitted to a place, whatever stands behind it."""

from __future__ import annotations

import weakref
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.client.threads.waiting import Future
from farhand.client.values.signatures import Signature
from farhand.client.values.value import Remembered, Value
from farhand.cluster.specs.device import POOL, Device, parse_task, task_name
from farhand.protos.errors import Error, Failure
from farhand.protos.instructions import Question


class Place:
    """A device of the client or of one incarnation of a task, or a pool. The defaults suit one that is always there."""

    __slots__ = ("context", "device", "direct", "home", "kind", "name", "task")
    remote = False
    repeats = False  # Whether `repeat` is worth trying.

    def __init__(self, device: Device, context: Any = None, home: object = None) -> None:
        self.device, self.name, self.kind = device, str(device), f"{device.type}:{device.index}"
        self.task = self.name if device.type == POOL else task_name(*parse_task(device))
        self.context = context  # The state of the context that it belongs to. The client's belong to none.
        self.home = home  # Places with the same one exchange values without a transfer.
        self.direct: Any = None  # The session on which the hot path may queue ops for it.

    @abstractmethod
    def submit(
        self, signature: Signature, operands: Sequence[Any], site: int, context: Any = None, last_use: int = 0
    ) -> list[Value]:
        """Issues an op on values that are all here. `last_use` is as in `instructions.RunOp`."""

    def repeat(self, signature: Signature, inputs: Sequence[Value], given: list[Any], site: int) -> Value | None:
        """A quicker `submit` of an unchecked call with one result, or None. `given` are handles and scalars."""
        return None

    @abstractmethod
    def bring(self, values: Sequence[Value], site: int) -> list[Value]:
        """Copies to this home of values that share another."""

    @abstractmethod
    def read(self, question: Question, value: Value) -> Future:
        """Asks for a value's content or its description. The caller then flushes."""

    def give(self, values: Sequence[Value], target: Place, site: int) -> list[Value]:
        """Copies of values that are here, at another home."""
        return target.bring(values, site)

    def allow_gather(self, values: Sequence[Value], what: str) -> None:
        """Raises unless `what` may bring these split values to one place unasked."""

    def blocks(self, value: Value) -> list[tuple[str, int, int]]:
        """The task and the rows of each block of a split value."""
        return []

    def download(self, value: Value, site: int) -> Future:
        """The content of a copy on the client, which nobody waits for yet."""
        raise NotImplementedError

    def stage(self, array: NDArray[Any]) -> NDArray[Any] | None:
        """A private copy of a large array that is bound for here, if this place has a say in where it is made."""
        return None

    def fits(self, nbytes: int) -> bool:
        """Whether it is expected to have room for what is queued, and so many bytes more."""
        return True

    def note_use(self, entry: Remembered) -> None:
        """A copy here has been remembered, or used again."""

    def flush(self) -> None:
        """Sends what has been submitted, without waiting for a batch to fill."""

    def abandon(self, future: Future) -> None:
        """Nobody waits for this answer any more."""

    def check(self, value: Value | None = None) -> None:
        """Raises unless it can take work. `value` is what the caller wanted to use."""

    def revive(self) -> None:
        """Returns once its device takes work again, perhaps as a new place, or raises."""

    def wait_for_room(self, deadline: float | None = None) -> None:
        """Waits until it can take another op."""

    def loss(self, failure: Failure, value: Value, *, told: bool) -> Error | None:
        """The error to raise in place of an answer's failure, if the place itself is at fault."""
        return None

    @property
    def sessions(self) -> Sequence[Any]:
        """Those that answer for its values."""
        return ()

    @property
    def up(self) -> bool:
        return True

    @property
    def ended(self) -> bool:
        """Whether its values are gone for good."""
        return False

    @property
    def copy_epoch(self) -> int:
        """Rises whenever a copy to this place may have failed, after which no earlier one is reused."""
        return 0

    def doubt(self) -> int:
        """Zero if what has been submitted should fit, or else a stamp to give `has_settled`."""
        return 0

    def has_settled(self, doubt: int) -> bool:
        """Whether `copy_epoch` accounts for every copy up to that stamp."""
        return True

    @property
    def obstacle(self) -> str:
        """A word for why a few more ops would have to wait or fail, if they would."""
        return ""


pools: weakref.WeakValueDictionary[int | None, Place] = weakref.WeakValueDictionary()  # By their devices' indices.
