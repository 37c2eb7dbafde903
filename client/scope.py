"""What is current: the context, and each thread's or asyncio task's device scope."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from farhand.cluster.device import Device, merge

if TYPE_CHECKING:
    from farhand.client.membership import Membership


@dataclasses.dataclass(frozen=True, slots=True)
class Mode:
    """All that a `with` block can change about dispatch, in one object so that the hot path makes one lookup."""

    device: Device | None = None
    context: Membership | None = None
    # The names of devices that are known to fit, where an op whose inputs are all there may skip placement.
    fits: set[str] = dataclasses.field(default_factory=set)


DEFAULT = Mode()
mode: ContextVar[Mode] = ContextVar("farhand_mode", default=DEFAULT)
open_contexts: list[Membership] = []  # Oldest first.
_fits: dict[Device | None, set[str]] = {}


def current() -> Membership | None:
    return mode.get().context or next(iter(open_contexts[-1:]), None)


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    outer = mode.get()
    device = changes.get("device", outer.device)
    if len(_fits) > 4096:
        _fits.clear()
    mode.set(Mode(device, changes.get("context", outer.context), _fits.setdefault(device, set())))
    try:
        yield
    finally:
        mode.set(outer)


@contextlib.contextmanager
def _scoped(inner: Device | None) -> Iterator[None]:
    outer = mode.get().device
    with changed(device=inner if outer is None or inner is None else merge(outer, inner)):
        yield


def device(name: str | Device | None) -> contextlib.AbstractContextManager[None]:
    """A `with` block whose ops run on this device. Nested scopes merge field by field, and None lifts the scope."""
    return _scoped(None if name is None else Device(name))
