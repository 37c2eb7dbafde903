"""One bundle on its way in, over however many calls and connections that takes."""

from __future__ import annotations

from typing import Any

from farhand.cluster.transport.interface import GRPC, Delivery, RouteUnavailableError
from farhand.protos import encoding
from farhand.protos.errors import Failure
from farhand.protos.worker_pb2 import PullRequest


class Download:
    """With `shared`, the sender gives an offset for each array that it shares, and only the others' bytes travel."""

    def __init__(self, pin: int, allocate: encoding.Allocator, *, shared: bool = False) -> None:
        self.pin, self.shared, self._allocate = pin, shared, allocate
        self._assembly: encoding.Assembly | None = None
        self.described: Any = ()
        self.offsets: Any = None
        self.by_tcp = 0

    @property
    def received(self) -> int:
        return 0 if self._assembly is None else self._assembly.received

    def request(self) -> PullRequest:
        return PullRequest(pin=self.pin, skip=self.received, shared=self.shared)

    def begin(self, head: memoryview) -> encoding.Assembly:
        """Takes what each answer starts with, and gives the arrays that its bytes go on filling."""
        described, offsets = encoding.unpack(head)
        # A pool's letter may give way to its writer's failure, which has no bytes that could have been skipped.
        if self._assembly is None or all(isinstance(item, Failure) for item in described):
            unshared = [item for item, at in zip(described, offsets, strict=True) if at is None]
            self.described, self.offsets, self.by_tcp = described, offsets, 0
            self._assembly = encoding.Assembly(unshared, self._allocate)
        elif offsets != self.offsets:
            raise RouteUnavailableError  # The bytes that were counted are no longer the first.
        return self._assembly

    def delivery(self) -> Delivery:
        """What has travelled, once it all has."""
        assert self._assembly is not None
        return Delivery(self._assembly.items, GRPC, self.received - self.by_tcp, self.by_tcp)
