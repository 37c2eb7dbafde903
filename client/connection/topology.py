"""A snapshot of a context's devices. It never changes, so threads read it without a lock."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

from farhand.client.values.client_place import CLIENT, ClientPlace
from farhand.client.values.place import Place
from farhand.cluster.specs.device import POOL, Device, matches
from farhand.ops.devices import ACCELERATORS
from farhand.protos.errors import InvalidArgumentError, UnavailableError


class Topology:
    def __init__(
        self,
        client: Place,
        remote: Iterable[Place],
        filters: Mapping[str, tuple[Device, ...]],
        awaited: Iterable[Device] = (),
    ) -> None:
        """`awaited` are the cluster's tasks that have not answered yet."""
        self._client, self._remote, self._filters, self._awaited = client, list(remote), filters, list(awaited)
        self.has_filters = any(filters.values())
        self._matching: dict[Device, list[Place]] = {}

    @property
    def places(self) -> list[Place]:
        """The client's accelerators are looked up each time, since it may load a plugin whenever it likes."""
        own = [_accelerator(self._client.task, name) for name in list(ACCELERATORS)]
        return sorted([self._client, *own, *self._remote], key=lambda place: (place.device.job, place.device.task))

    def matching(self, pattern: Device) -> list[Place]:
        return [place for place in self.places if matches(pattern, place.device)]

    def find(self, pattern: Device) -> list[Place]:
        """The matching places, of which there is at least one."""
        if (found := self._matching.get(pattern)) is None:
            # Tensors from before a ServerDef renamed the client still give its old name.
            found = self.matching(pattern) or ALONE.matching(pattern)
            task = Device(str(pattern).partition("/device:")[0]) if self._awaited and pattern.job else None
            if not found and task is not None and (late := [str(x) for x in self._awaited if matches(task, x)]):
                raise UnavailableError(f"{late[0]} has not answered yet. Wait for it, or raise min_tasks", task=late[0])
            if not found:
                known = ", ".join(place.name for place in self.places)
                hint = "" if self._remote else ". Open a context with fh.connect to reach a cluster"
                raise InvalidArgumentError(f"unknown device {pattern}. The known devices are {known}{hint}")
            self._matching[pattern] = found
        return found

    def has(self, device: Device) -> bool:
        if device.type == POOL:
            return True
        try:
            return bool(self.find(device))
        except (InvalidArgumentError, UnavailableError):
            return False

    def check_filters(self, source: Place, target: Place) -> None:
        for own, other in ((source, target), (target, source)):
            filters = self._filters.get(own.task)
            if filters and not any(matches(pattern, other.device) for pattern in filters):
                raise InvalidArgumentError(
                    f"cannot copy from {source.name} to {target.name}: the device filters of {own.task} let it see "
                    f"only {', '.join(map(str, filters))}. Go through a task that both can see"
                )


@functools.cache
def _accelerator(task: str, name: str) -> Place:
    return ClientPlace(Device(f"{task}/device:{name}"))


ALONE = Topology(CLIENT, [], {})
