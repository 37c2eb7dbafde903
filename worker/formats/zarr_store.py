"""Gives zarr a folder through the data folders' checks, and runs its coroutines on the caller's thread.

Importing this imports zarr.
"""

from __future__ import annotations

import asyncio
import json
import posixpath
import stat
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store, SuffixByteRequest
from zarr.core.buffer import Buffer, BufferPrototype

from farhand.protos.errors import DataLossError, InvalidArgumentError
from farhand.worker.storage.buckets import AT_ONCE, UNFINISHED
from farhand.worker.storage.volume import Volume

T = TypeVar("T")
_DESCRIPTIONS = ("zarr.json", ".zarray", ".zmetadata")
_requests = ContextVar[ThreadPoolExecutor]("requests")  # So that a tile's chunks share an object store's latency.


class _Inline(ThreadPoolExecutor):
    """Zarr hands each codec's work to its loop's executor. The task's `threads` would not bound that."""

    def submit(self, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        try:
            future.set_result(function(*arguments, **keywords))
        except Exception as error:
            future.set_exception(error)
        return future


def run(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # The client's device, in a notebook.
        with ThreadPoolExecutor(1) as other:
            return other.submit(lambda: run(work)).result()
    loop, token = asyncio.new_event_loop(), _requests.set(requests := ThreadPoolExecutor(AT_ONCE, "farhand-store"))
    try:
        loop.set_default_executor(_Inline())
        return loop.run_until_complete(work)
    finally:
        if others := asyncio.all_tasks(loop):  # One chunk has failed.
            for task in others:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*others, return_exceptions=True))
        requests.shutdown(cancel_futures=True)
        _requests.reset(token)
        loop.close()


def checked(path: str, description: bytes) -> bytes:
    """Refuses metadata that would have zarr unpickle."""

    def check(entry: dict[str, Any]) -> dict[str, Any]:
        if entry.get("id") == "pickle" or entry.get("name") == "numcodecs.pickle":
            raise InvalidArgumentError(f"{path!r} names the pickle codec, and pickles are never loaded. Store numbers")
        return entry

    if description.startswith(UNFINISHED):
        raise DataLossError(f"{path!r} belongs to a save that has not finished. Wait for it, or save the array again")
    json.loads(description, object_hook=check)
    return description


class FolderStore(Store):
    """It writes only to a draft."""

    supports_writes = supports_deletes = supports_listing = True

    def __init__(self, volume: Volume, folder: str, *, read_only: bool = True) -> None:
        super().__init__(read_only=read_only)
        self._volume, self._folder = volume, folder

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return self._folder

    async def get(self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None) -> Buffer | None:
        path, span = posixpath.join(self._folder, key), tuple[int, int | None]((0, None))
        match byte_range:
            case RangeByteRequest():
                span = byte_range.start, byte_range.end
            case OffsetByteRequest():
                span = byte_range.offset, None
            case SuffixByteRequest():
                span = -byte_range.suffix, None
        try:
            if self._volume.is_disk:
                data = self._volume.read(path, *span)
            else:
                data = await asyncio.wrap_future(_requests.get().submit(self._volume.read, path, *span))
        except (FileNotFoundError, NotADirectoryError):
            return None
        if not data and span[0] != span[1]:  # Zarr would take a shard that has been cut short for a missing one.
            raise EOFError(f"{key!r} is empty or cut short")
        return prototype.buffer.from_bytes(checked(path, data) if posixpath.basename(key) in _DESCRIPTIONS else data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, byte_range) for key, byte_range in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._volume.kind(posixpath.join(self._folder, key)) == stat.S_IFREG

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()
        self._volume.put(self._folder, key, value.as_numpy_array().data)

    async def delete(self, key: str) -> None:
        raise NotImplementedError("a draft's files are written once")

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name, _ in self._volume.entries(posixpath.join(self._folder, prefix)):
            yield name

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key, *_ in self._volume.versions(posixpath.join(self._folder, prefix)):
            yield posixpath.join(prefix, key.lstrip("/"))

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")
