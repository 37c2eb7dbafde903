"""`fh.call` and `fh.map_blocks`: the user's own function, on a worker.

A function is pickled at each call, so its closure is never stale. Its compiled code is left out of the pickle and kept
on the worker, and so is a large pickle for as long as it stays the same.
"""

from __future__ import annotations

import contextvars
import functools
import io
import marshal
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any, Literal, NoReturn, overload

import numpy as np

from farhand.client.arrays.array import Array, being_sent
from farhand.client.arrays.pointer import operand_of
from farhand.client.arrays.tensor import Tensor, wrap
from farhand.client.dispatch import placement, scope
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.values.client_place import host_value
from farhand.client.values.place import Place
from farhand.client.values.value import Value
from farhand.cluster.specs.device import POOL, Device
from farhand.protos.errors import Failure, InvalidArgumentError
from farhand.worker.execution import user_code

_WORTH_KEEPING = 512
# For each code object and function: what is stored at each place, with its digest and the place's `copy_epoch`.
_stored: weakref.WeakKeyDictionary[Any, dict[Place, tuple[tuple[bytes, int], Value]]] = weakref.WeakKeyDictionary()


class RemoteObject:
    """A handle to an object that stays on a worker. Later calls there accept it, and dropping it frees the object."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def device(self) -> Device:
        """The device whose task keeps the object."""
        return self._value.place.device

    def __repr__(self) -> str:
        return f"<object from {source_lines.line(self._value.site)}, kept on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a handle to a remote object cannot be pickled; pass it to fh.call")


def handle_of(kept: RemoteObject) -> Value:
    return kept._value


@overload
def call(fn: Callable[..., Any], /, *args: Any, device: str | Device, keep: Literal[False] = False) -> Tensor: ...
@overload
def call(fn: Callable[..., Any], /, *args: Any, device: str | Device, keep: Literal[True]) -> RemoteObject: ...
def call(fn: Callable[..., Any], /, *args: Any, device: str | Device, keep: bool = False) -> Tensor | RemoteObject:
    """Runs `fn(*args)` on a worker that allows code, without waiting.

    Tensors arrive as read-only NumPy arrays, and handles as their objects, wherever they are in the arguments or the
    closure. The result is one tensor, or with `keep=True` a handle to whatever the function returned.
    """
    if not callable(fn):
        raise InvalidArgumentError(f"fh.call takes a function first, not {fn!r}")
    parts: list[Any] = []
    function, arguments = _pickled(fn, parts, "the function"), _pickled(args, parts, "the arguments")
    site = source_lines.here()
    place, head, operands = _sent(fn, function, parts, [], Device(device), site)
    attrs = {"python": user_code.PYTHON, "keep": bool(keep)}
    [result] = run_op(user_code.call, [head, _as_array(arguments), *operands], attrs, site, place)
    return RemoteObject(result) if keep else wrap(result)


def map_blocks(fn: Callable[..., Any], /, *tensors: Any, halo: int = 0, pure: bool = False) -> Tensor:
    """Runs `fn` on each block of rows of the tensors, as read-only NumPy arrays, on workers that allow code.

    Each block comes with up to `halo` rows of its neighbours on either side, which are trimmed from the result. `fn`
    must keep the number of rows, and never gets an empty block. A tensor that is not split is one block. `pure` says
    that `fn` may be run again to get the same result.
    """
    if not callable(fn) or not tensors:
        raise InvalidArgumentError(f"fh.map_blocks takes a function and at least one tensor, but got {fn!r} first")
    if isinstance(halo, bool) or not hasattr(halo, "__index__") or not 0 <= halo < 2**63:
        raise InvalidArgumentError(f"halo must be a whole number of rows from 0 up, not {halo!r}")
    arrays = [x if isinstance(x, Array) else np.asarray(x) for x in tensors]
    user_code.common_length(arrays)
    parts: list[Any] = []
    function, site = _pickled(fn, parts, "the function"), source_lines.here()
    blocks = [operand_of(x) if isinstance(x, Array) else host_value(x) for x in arrays]
    place, head, operands = _sent(fn, function, parts, blocks, None, site)
    if place.device.type == POOL and any(isinstance(part, RemoteObject) for part in parts):
        raise InvalidArgumentError("a remote object stays on one task, so map_blocks cannot use it on a pool")
    attrs = {"python": user_code.PYTHON, "count": len(blocks), "halo": int(halo), "pure": bool(pure)}
    return wrap(run_op(user_code.map_blocks, [head, *operands, *blocks], attrs, site, place)[0])


def _sent(
    fn: Callable[..., Any], pickle: bytes, parts: list[Any], others: list[Value], device: Device | None, site: int
) -> tuple[Place, Value, list[Value]]:
    """Where a function runs, its pickle, and the operands that the pickles refer to."""
    values = [operand_of(part) if isinstance(part, Array) else getattr(part, "_value", None) for part in parts]
    inputs = [value for value in (*others, *values) if isinstance(value, Value)]
    place = placement.choose(inputs, device, placement.context_of(inputs))
    for part in parts:
        if isinstance(part, RemoteObject) and part._value.place.name != place.name:
            raise InvalidArgumentError(f"{part} cannot leave that device, so the call cannot run on {place.name}")
    operands = [
        value or _kept(part, marshal.dumps(part), place, site) for part, value in zip(parts, values, strict=True)
    ]
    return place, _kept(fn, pickle, place, site) if len(pickle) > _WORTH_KEEPING else _as_array(pickle), operands


@functools.cache
def _pickler() -> Any:
    """A class is freed only by the garbage collector, so this one is made once and holds no call's tensors."""
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def __init__(self, file: io.BytesIO, parts: list[Any]) -> None:
            super().__init__(file, 5)
            self._parts = parts

        def persistent_id(self, part: Any) -> tuple[bool, int] | None:
            if not isinstance(part, Array | RemoteObject | CodeType):
                return None
            self._parts.append(part)
            return isinstance(part, CodeType), len(self._parts) - 1

    return Pickler


def _pickled(thing: Any, parts: list[Any], what: str) -> bytes:
    """Tensors, handles and code go to `parts`, and the pickle refers to them."""
    sending = contextvars.copy_context()
    sending.run(being_sent.set, True)
    with io.BytesIO() as file:
        try:
            sending.run(_pickler()(file, parts).dump, thing)
        except Exception as error:
            problem = f"{what} cannot be sent: {error}. Make such an object on the worker, with keep=True"
            raise Failure("InvalidArgumentError", problem, builtin="TypeError").error() from error
        return file.getvalue()


def _as_array(data: bytes) -> Value:
    value = host_value(np.frombuffer(data, np.uint8))
    value.is_code = True
    return value


def _kept(owner: Any, data: bytes, place: Place, site: int) -> Value:
    """`data` at `place`, where it stays for as long as `owner` lives."""
    import hashlib

    if not place.remote or scope.mode.get().trace is not None:
        return _as_array(data)
    try:
        known = _stored.get(owner, {})
    except TypeError:  # It cannot be hashed, or referred to weakly.
        return _as_array(data)
    version = hashlib.blake2b(data).digest(), place.copy_epoch
    if place in known and known[place][0] == version:
        return known[place][1]
    [value] = run_op(user_code.store, [_as_array(data)], {}, site, place)
    value.is_code = True
    living = {other: entry for other, entry in known.items() if not other.ended}
    _stored[owner] = {**living, place: (version, value)}
    return value
