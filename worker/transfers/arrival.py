"""One large or late transfer on its way in."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

from farhand.cluster.transport.interface import Delivery
from farhand.protos import encoding

CLIENT = -1  # In place of a peer's serial.
LATE = 0  # In place of a batch's number, for a copy that no batch announced.


class Arrival:
    """`ended` is set once there is an outcome: the arrays, or why they did not come."""

    def __init__(self, batch: int, site: int, outputs: Sequence[int], sender: int, number: int, nbytes: int) -> None:
        self.batch, self.site, self.outputs, self.sender, self.nbytes = batch, site, outputs, sender, nbytes
        self.number = number  # What both ends know it by.
        self.outcome: Delivery | Exception | None = None
        self.ended = threading.Event()
        self.is_due = False  # The program has reached its point.
        self.decided = threading.Event()  # It is due, or has ended before that.
        self.room: Any = None  # Holds its place under a memory limit, until it lands.
        self.following: Sequence[int] = ()  # The numbers of the next few in its lane, when its turn came.

    @property
    def lane(self) -> tuple[int, bool]:
        """Late copies have their own, since a large one that started early may depend on them."""
        return self.sender, self.batch == LATE

    def bring(self, allocate: encoding.Allocator) -> Delivery:
        raise NotImplementedError
