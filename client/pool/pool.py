"""What users see of a pool."""

from __future__ import annotations

import itertools
import numbers
import threading
from dataclasses import dataclass
from typing import Any

from farhand.client.connection.state import SETTLED, ContextState
from farhand.client.connection.task_place import TaskPlace
from farhand.client.pool import tasks
from farhand.client.pool.place import PoolPlace
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import deadline_in, wait_for
from farhand.client.values.place import pools
from farhand.cluster.specs.device import POOL, Device, matches, parse_task, subclassed
from farhand.cluster.specs.spec import CLIENT_JOB
from farhand.ops.devices import CPU
from farhand.ops.layouts import Options
from farhand.protos import wire
from farhand.protos.errors import InvalidArgumentError

DEFAULT_BLOCKS = 64
MAX_BLOCKS = 1 << 16
_next_index = itertools.count().__next__
_making = threading.Lock()


@dataclass(frozen=True)
class PoolStats:
    """What `Pool.stats` gives."""

    gathers: dict[str, int]
    """For each op that has brought split tensors to one place unasked, how often."""
    recoveries: int
    """How often it has gone on after losing a task, or the contact between two."""
    ops_replayed: int
    """How many ops those recoveries ran again."""
    protected: bool
    """Whether its tensors would survive the loss of `tolerate` tasks now."""
    snapshots: int = 0
    """How often it has made second copies of its tensors, so as to cut its log."""
    logged_ops: int = 0
    """The most ops that a recovery would replay now."""


class Pool(Device):
    """A device made of many tasks, from `Context.pool`. They share the blocks of its large tensors."""

    __slots__ = ("_place",)
    _place: PoolPlace

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks that it uses now."""
        driver = self._place.driver
        self._place.context.check_open()
        driver.look()
        return sorted(driver.tasks.names(), key=parse_task)

    def stats(self) -> PoolStats:
        """Its counts so far. It does not wait for its tasks."""
        (driver := self._place.driver).look()
        counts, machine = driver.tasks, driver.tasks.machine
        figures = (
            counts.recoveries,
            counts.ops_replayed,
            counts.is_protected,
            machine.snapshots,
            len(machine.log.steps),
        )
        return PoolStats(dict(self._place.gathers), *figures)

    def settle(self, timeout: float | None = None) -> None:
        """Waits until all that was issued is done, and the blocks are as well spread and protected as they can be."""
        place, deadline = self._place, deadline_in(timeout)
        place.context.check_open()
        place.revive()
        wait_for([barrier := place.barrier(SETTLED)], deadline, bool)
        if barrier.answer is not None and not barrier.answer.update:
            raise barrier.answer.error()

    def __copy__(self) -> Pool:
        """The pool itself."""
        return self

    def __deepcopy__(self, memo: object) -> Pool:
        """The pool itself."""
        return self

    def __repr__(self) -> str:
        return f"<farhand.Pool {self} of {self._place.pattern}, in {self._place.options.blocks} blocks>"


def pool_of(context: ContextState, pattern: str | Device, blocks: Any, split: Any, gather: Any, tolerate: Any) -> Pool:
    context.check_open()
    options = Options(
        DEFAULT_BLOCKS if blocks is None else _count("blocks", blocks, 1, MAX_BLOCKS),
        _count("split_bytes", split),
        _count("gather_bytes", gather),
    )
    key = Device(pattern), options, _count("tolerate", tolerate)
    if key not in context.pools:
        _check_tasks(context, key[0])
        uninterrupted(lambda: _make(context, key))
    pool = context.pools[key].device
    assert isinstance(pool, Pool)
    return pool


def _check_tasks(context: ContextState, pattern: Device) -> None:
    found, awaited = tasks.matching(context, pattern), context.dialled.keys() - context.links.keys()
    is_early = any(matches(pattern, Device(f"{task}/device:{CPU}")) for task in awaited)
    if context.is_open_ended:
        is_early = pattern.job != CLIENT_JOB and pattern.type in (None, "CPU")
    if not (found or is_early):
        known = ", ".join(x.task for x in context.topology.places if isinstance(x, TaskPlace) and x.kind == CPU)
        raise InvalidArgumentError(
            f"the pool's pattern {str(pattern)!r} matches the CPU of no task. The cluster has {known or 'no tasks'}"
        )
    if len(found) > wire.MAX_MEMBERS:
        raise InvalidArgumentError(f"{pattern} matches {len(found):,} tasks, and the limit is {wire.MAX_MEMBERS:,}")
    tasks.check_filters(context, itertools.combinations(found, 2))


def _make(context: ContextState, key: tuple[Device, Options, int]) -> None:
    with _making:
        if key not in context.pools:
            device = subclassed(Pool, Device(f"/device:{POOL}:{_next_index()}"))
            pools[device.index] = place = PoolPlace(context, device, *key)
            object.__setattr__(device, "_place", place)
            place.driver.thread.start()
            context.pools = {**context.pools, key: place}
            place.stir()


def _count(name: str, value: Any, least: int = 0, most: int = 2**63 - 1) -> int:
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or isinstance(value, bool) or not least <= value <= most:
        raise InvalidArgumentError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}")
    return int(value)
