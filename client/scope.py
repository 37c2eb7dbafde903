"""What is current: the context, and each thread's or asyncio task's device scope."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING

from farhand.cluster.device import Device, merge

if TYPE_CHECKING:
    from farhand.client.membership import Membership


@dataclasses.dataclass(slots=True)
class Mode:
    """All that a `with` block can change about dispatch, in one object so that the hot path makes one lookup."""

    outer: Mode | None
    device: Device | None
    context: Membership | None
    fits: set[str]  # Devices known to fit the scope. An op whose inputs are all on one of them skips placement.


DEFAULT = Mode(None, None, None, set())
mode: ContextVar[Mode] = ContextVar("farhand_mode", default=DEFAULT)
open_contexts: list[Membership] = []  # Oldest first.
_fits: dict[Device | None, set[str]] = {}


def current() -> Membership | None:
    return mode.get().context or next(iter(open_contexts[-1:]), None)


class Block(contextlib.ContextDecorator):
    """A `with` block that changes the mode. It keeps no state, so threads may share one and it may nest in itself."""

    def __init__(self, change: Callable[[Mode], Mode]) -> None:
        self._change = change

    def __enter__(self) -> None:
        mode.set(self._change(mode.get()))

    def __exit__(self, *exception: object) -> None:
        mode.set(mode.get().outer or DEFAULT)


def derive(outer: Mode, device: Device | None, context: Membership | None) -> Mode:
    if (fits := _fits.get(device)) is None:
        if len(_fits) > 4096:
            _fits.clear()
        fits = _fits[device] = set()
    return Mode(outer, device, context, fits)


def device(name: str | Device | None) -> Block:
    """A `with` block whose ops run on this device. Nested scopes merge field by field, and None lifts the scope."""
    inner = None if name is None else Device(name)

    def change(outer: Mode) -> Mode:
        merged = inner if outer.device is None or inner is None else merge(outer.device, inner)
        return derive(outer, merged, outer.context)

    return Block(change)
