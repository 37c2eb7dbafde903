"""Answers a pull, whichever transport it has come by."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence

from farhand.protos import encoding
from farhand.protos.errors import Failure
from farhand.protos.worker_pb2 import PullRequest
from farhand.worker.storage.task import Task
from farhand.worker.transfers import shared_memory


async def serve(
    items: list[encoding.Item],
    request: PullRequest,
    task: Task,
    send_head: Callable[[bytes], Awaitable[None]],
    send: Callable[[memoryview], Awaitable[None]],
) -> None:
    offsets = await shared_memory.offsets(items, task.memory) if request.shared else [None] * len(items)
    await send_head(encoding.pack((encoding.listed(items), offsets)))
    if request.wait_only:
        return
    for chunk in _chunks([item for item, at in zip(items, offsets, strict=True) if at is None], request.skip):
        if task.faults.armed and (half := len(chunk) // 2):
            await send(chunk[:half])
            task.faults.stop_transfer()
            chunk = chunk[half:]
        await send(chunk)
        del chunk
    task.faults.stop_transfer()  # Shared memory is taken only after this.


def _chunks(items: Sequence[encoding.Item], skip: int) -> Iterator[memoryview]:
    for piece in (piece for item in items if not isinstance(item, Failure) for piece in encoding.pieces(item)):
        if skip < piece.nbytes:
            yield encoding.raw(piece)[skip:]
        skip = max(0, skip - piece.nbytes)
