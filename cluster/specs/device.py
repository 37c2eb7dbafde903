"""Device names, full and partial."""

from __future__ import annotations

import functools
import re
from typing import Any, NoReturn, TypeVar

from farhand.protos.errors import InvalidArgumentError

JOB_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]*")
POOL = "POOL"  # The type in a pool's name, which has no job or task.

_NUMBER = r"[0-9]{1,10}|\*"
_COMPONENTS = [
    re.compile(rf"job:(?P<job>{JOB_NAME.pattern}|\*)"),
    re.compile(rf"replica:(?P<replica>{_NUMBER})"),
    re.compile(rf"task:(?P<task>{_NUMBER})"),
    re.compile(rf"device:(?P<type>[A-Za-z][A-Za-z0-9_]*|\*)(?::(?P<index>{_NUMBER}))?"),
    # The short forms are narrow, so that a slip such as "worker:0" is not taken for a device type.
    re.compile(rf"(?P<type>(?i:cpu|gpu))(?::(?P<index>{_NUMBER}))?"),
    re.compile(rf"(?P<type>(?!JOB:|REPLICA:|TASK:|DEVICE:)[A-Z][A-Z0-9_]*):(?P<index>{_NUMBER})"),
]

D = TypeVar("D", bound="Device")
_Fields = tuple[str | None, int | None, int | None, str | None, int | None]


class Device:
    """A full or partial device name, such as "/job:worker/task:1" or "CPU:0".

    A field is None where the name leaves it out or gives `*`. The type is kept in upper case.
    """

    __slots__ = ("_fields", "_hash", "_name", "index", "job", "replica", "task", "type")

    job: str | None
    replica: int | None
    task: int | None
    type: str | None
    index: int | None
    _fields: _Fields
    _name: str
    _hash: int

    def __new__(cls, name: str | Device) -> Device:
        if isinstance(name, Device):
            return name
        if not isinstance(name, str):
            raise _not_a_device(name, f"it is of type {type(name).__name__}")
        return _parse(name)

    def __str__(self) -> str:
        return self._name

    def __repr__(self) -> str:
        return f"Device({self._name!r})"

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        """Whether both have the same name once it is parsed. `other` may be a string."""
        if isinstance(other, Device):
            return self._name == other._name
        if not isinstance(other, str):
            return NotImplemented
        try:
            return self._name == _parse(other)._name
        except InvalidArgumentError:
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self._name,)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Device cannot be changed; make a new one")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("a Device cannot be changed; make a new one")


def _not_a_device(name: object, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{name!r} is not a device name: {cause}. "
        "Write one such as '/job:worker/task:1' or '/job:worker/replica:0/task:1/device:CPU:0'."
    )


@functools.lru_cache(maxsize=4096)
def _parse(name: str) -> Device:
    found: dict[str, str | None] = {}
    for part in filter(None, name.strip().split("/")):
        match = next(filter(None, (component.fullmatch(part) for component in _COMPONENTS)), None)
        if match is None:
            raise _not_a_device(name, f"{part!r} is not job:NAME, replica:N, task:N or device:TYPE:N")
        for field, text in match.groupdict().items():
            if field in found:
                raise _not_a_device(name, f"it gives the {field} twice")
            found[field] = None if text == "*" else text
    replica, task, index = (int(text) if (text := found.get(field)) else None for field in ("replica", "task", "index"))
    kind = found.get("type")
    return _build((found.get("job"), replica, task, kind and kind.upper(), index))


@functools.lru_cache(maxsize=4096)
def _build(fields: _Fields) -> Device:
    job, replica, task, kind, index = fields
    members: dict[str, object] = {"job": job, "replica": replica, "task": task}
    name = "".join(f"/{field}:{value}" for field, value in members.items() if value is not None)
    if kind is not None or index is not None:
        name += f"/device:{kind or '*'}:{'*' if index is None else index}"
    # Hashing as the name does lets a device and its own str() find each other in a dict.
    members.update(type=kind, index=index, _fields=fields, _name=name, _hash=hash(name))
    device = object.__new__(Device)
    for member, value in members.items():
        object.__setattr__(device, member, value)
    return device


def subclassed(kind: type[D], device: Device) -> D:
    """The same name as an instance of a subclass."""
    twin = object.__new__(kind)
    for member in Device.__slots__:
        object.__setattr__(twin, member, getattr(device, member))
    return twin


def merge(outer: Device, inner: Device) -> Device:
    """`inner`, with the fields that it leaves out taken from `outer`. A pool has no fields to give or take."""
    if POOL in (outer.type, inner.type):
        return inner if str(inner) else outer
    return _build(tuple(a if b is None else b for a, b in zip(outer._fields, inner._fields, strict=True)))


def matches(pattern: Device, full: Device) -> bool:
    """Whether `full` agrees with every field that `pattern` gives."""
    return _agree(pattern._fields, full._fields)


@functools.lru_cache(maxsize=4096)
def _agree(pattern: _Fields, full: _Fields) -> bool:
    return all(a is None or a == b for a, b in zip(pattern, full, strict=True))


def task_name(job: str, index: int) -> str:
    """A task's full name."""
    return f"/job:{job}/replica:0/task:{index}"


def parse_task(name: str | Device) -> tuple[str, int]:
    """The job and index of the task that `name` names or lies on."""
    device = Device(name)
    if device.job is None or device.task is None:
        raise InvalidArgumentError(
            f"{str(name)!r} does not name one task. Give both a job and an index, as in '/job:worker/task:1'."
        )
    if device.replica:
        raise InvalidArgumentError(f"{str(name)!r} names replica {device.replica}, but every task is in replica 0.")
    return device.job, device.task
