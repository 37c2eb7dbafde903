"""A snapshot of a context's devices. It never changes, so threads read it without a lock."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from farhand.client.value import CLIENT, Place
from farhand.cluster.device import Device, matches
from farhand.protos.errors import InvalidArgumentError


class Topology:
    def __init__(self, places: Iterable[Place], filters: Mapping[str, tuple[Device, ...]]) -> None:
        self.places = sorted(places, key=lambda place: (place.device.job, place.device.task))
        self._filters = filters
        self._matching: dict[Device, list[Place]] = {}

    def matching(self, pattern: Device) -> list[Place]:
        found = self._matching.get(pattern)
        if found is None:
            found = [place for place in self.places if matches(pattern, place.device)]
            if found:
                self._matching[pattern] = found
        return found

    def find(self, pattern: Device) -> list[Place]:
        """The matching places, of which there is at least one."""
        if found := self.matching(pattern):
            return found
        if matches(pattern, CLIENT.device):
            return [CLIENT]  # Tensors from before a ServerDef renamed the client still give this name.
        known = ", ".join(place.name for place in self.places)
        hint = "" if len(self.places) > 1 else ". Open a context with fh.connect to reach a cluster"
        raise InvalidArgumentError(f"unknown device {pattern}. The known devices are {known}{hint}")

    def check_filters(self, source: Place, target: Place) -> None:
        for own, other in ((source, target), (target, source)):
            filters = self._filters.get(own.task)
            if filters and not any(matches(pattern, other.device) for pattern in filters):
                raise InvalidArgumentError(
                    f"cannot copy from {source.name} to {target.name}: the device filters of {own.task} let it see "
                    f"only {', '.join(map(str, filters))}. Go through a task that both can see"
                )


ALONE = Topology([CLIENT], {})
