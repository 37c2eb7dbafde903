"""Values, which never change, and the places where they live."""

from __future__ import annotations

import enum
import itertools
import weakref
from typing import TYPE_CHECKING, Any

from farhand.cluster.device import Device, parse_task, task_name
from farhand.ops.base import DType, Meta

if TYPE_CHECKING:
    from farhand.client.session import Session

# Handles, pins and requests share one series in the process, so no number ever means two things.
next_id = itertools.count(1).__next__


class Place:
    """A device of one incarnation of a task. Without a session, it is in the client's own process."""

    __slots__ = ("device", "name", "session", "task")

    def __init__(self, device: Device, session: Session | None) -> None:
        self.device, self.session = device, session
        self.name = str(device)
        self.task = task_name(*parse_task(device))


CLIENT = Place(Device("/job:client/replica:0/task:0/device:CPU:0"), None)


class Role(enum.Enum):
    """How an operand counts in placement."""

    TENSOR = enum.auto()
    VARIABLE = enum.auto()
    HOST = enum.auto()  # A NumPy array or a list, which follows the tensors.


class Value:
    """One result. A remote one is freed when this object dies."""

    # Few values need these, so they cost nothing until they are set.
    role = Role.TENSOR
    data: Any = None  # On the client: an array, a variable's handle, a Failure, or a Future of an array or Failure.
    copies: dict[Place, tuple[Value, int]] | None = None  # Each with its session's `copy_epoch` back then.
    original: weakref.ref[Value] | None = None  # The value among whose `copies` this one is.
    dtype: DType | None = None  # While `meta` is unknown.

    def __init__(self, place: Place, meta: Meta | None, id: int = 0, op: str = "", site: int = 0) -> None:
        self.place = place
        self.meta = meta  # None until the worker has told a shape that depends on the data.
        self.id = id
        self.op = op
        self.site = site
