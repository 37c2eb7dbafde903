"""A worker's end of the shared-memory transport: memory that it is given, and bundles that it lets others map."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from farhand.cluster.transport import local_socket, segments
from farhand.cluster.transport.interface import SHARED_MEMORY, Delivery
from farhand.protos import encoding, forms
from farhand.protos.errors import Failure
from farhand.protos.instructions import Map
from farhand.worker.storage.memory import Memory, owner
from farhand.worker.storage.store import Store

_MAX_STAGED = 64  # Per session.
_copying: dict[int, Future[None]] = {}  # By the id of the bundle, for a receiver that asks again meanwhile.


def accept(connection: socket.socket, store: Store, handle: int, descriptors: Sequence[int]) -> None:
    """Keeps the client's memory for the `Map` that follows."""
    if store.staged < _MAX_STAGED:
        segment = segments.Segment(descriptors, writable=False)
        connection.send(b"+")  # It fails if the client has stopped waiting and gone over to another transport.
        store.stage(handle, segment)


def claim(store: Store, upload: Map) -> Delivery:
    array = store.unstage(upload.output).array(
        *encoding.checked(upload.dtype, upload.shape), upload.offset, upload.form
    )
    return Delivery([array], SHARED_MEMORY)


def hand_over(connection: socket.socket, items: list[encoding.Item]) -> int:
    """Sends the descriptors of a bundle's shared arrays, and returns their bytes."""
    shared = [(item, where[0]) for item, where in zip(items, _locations(items), strict=True) if where]
    counts = bytes([0, *(len(stripes) for _, stripes in shared)])
    socket.send_fds(connection, [counts], [stripe for _, stripes in shared for stripe in stripes])
    return encoding.nbytes([item for item, _ in shared])


def _large(items: list[encoding.Item]) -> list[int]:
    """The indices of those that may be shared."""
    sizes = (0 if isinstance(item, Failure) else forms.stored_bytes(item) for item in items)
    return [index for index, size in enumerate(sizes) if size >= segments.MIN_BYTES][: local_socket.MAX_ARRAYS]


def _is_worth_copying(array: Any) -> bool:
    return segments.location(array) is None and forms.stored_bytes(array) <= owner(array).nbytes


def _locations(items: list[encoding.Item]) -> list[segments.Location | None]:
    large = _large(items)
    return [segments.location(item) if index in large else None for index, item in enumerate(items)]


async def offsets(items: list[encoding.Item], memory: Memory) -> list[int | None]:
    """Moves a bundle's large arrays into shared memory where it can, and says where each begins there."""
    # Under a memory limit, a copy would take room that the program may be counting on. Overlapping windows would grow.
    unshared = [index for index in _large(items) if _is_worth_copying(items[index])] if memory.limit is None else []
    if (earlier := _copying.get(id(items))) is not None:
        await asyncio.wrap_future(earlier)
    elif unshared:
        done: Future[None] = Future()
        key = id(items)
        _copying[key] = done
        done.add_done_callback(lambda _: _copying.pop(key))
        done.set_running_or_notify_cancel()

        def copy() -> None:
            outcome: Callable[[], None] = functools.partial(done.set_result, None)
            try:
                for index in unshared:
                    item: Any = items[index]
                    items[index] = segments.share(item)
            except (OSError, MemoryError):
                pass
            except Exception as error:
                outcome = functools.partial(done.set_exception, RuntimeError(f"{type(error).__name__}: {error}"))
            with contextlib.suppress(RuntimeError):  # The server has stopped.
                outcome()

        try:
            threading.Thread(target=copy, name="farhand-share", daemon=True).start()
        except RuntimeError:  # With no room for a thread, they travel in chunks.
            done.set_result(None)
        await asyncio.wrap_future(done)
    return [where and where[1] for where in _locations(items)]
