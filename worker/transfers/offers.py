"""Answers a pull, through the transports that the receiver has asked for."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

from farhand.protos import encoding, wire
from farhand.protos.worker_pb2 import PullRequest
from farhand.worker.storage.task import Task
from farhand.worker.transfers import chunks, shared_memory


async def serve(
    items: list[encoding.Item], request: PullRequest, task: Task, write: Callable[[bytes], Awaitable[None]]
) -> None:
    await write(wire.frame(encoding.manifest(items)))
    if request.shared:
        offsets = await shared_memory.offsets(items, task.memory)
        await write(wire.frame(encoding.pack(offsets)))
        items = [item for item, offset in zip(items, offsets, strict=True) if offset is None]
    for message in chunks.messages(items, request):
        await write(message)
        del message
        task.faults.stop_transfer()
    task.faults.stop_transfer()  # Shared memory is taken only once the call has ended.
