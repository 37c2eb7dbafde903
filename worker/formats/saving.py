"""What a save does the same way on one task and on many."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple, Protocol

from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.worker.formats import boxes, flat, zarr_arrays
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import each_tile
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.task import Task


class Draft(Protocol):
    grain: Shape  # Each such chunk must have one writer.

    def begin(self) -> None:
        """Writes what describes the array. One of the writers calls it."""

    def write(self, box: Box, values: NDArray[Any]) -> None:
        """Several threads may, at once."""


class Paced(NamedTuple):
    """A stream into which an array goes from start to end, perhaps from a spill file."""

    file: BinaryIO
    task: Task

    def write(self, data: bytes | memoryview) -> None:
        self.file.write(data)
        self.task.memory.pace()


def is_zarr(path: str) -> bool:
    return path.rstrip("/").lower().endswith(".zarr")


def drafting(folders: Folders, path: str, ticket: str) -> contextlib.AbstractContextManager[str]:
    """Gives the token that `draft` takes. The draft replaces the path when the block ends without an error."""
    volume = folders.holding(path)
    return volume.drafting(path, ticket, lambda: zarr_arrays.replaceable(volume, path) if is_zarr(path) else None)


@contextlib.contextmanager
def draft(folders: Folders, path: str, token: str, shape: Shape, dtype: DType, axis: int = 0) -> Iterator[Draft]:
    """`axis` is the one along which the writers' shares are cut."""
    volume = folders.holding(path)
    if is_zarr(path):
        yield zarr_arrays.ZarrDraft(volume, volume.draft(path, token), shape, dtype)
    else:
        with flat.npy_draft(folders, volume.draft(path, token), shape, dtype, axis) as opened:
            yield opened


def write_all(target: Draft, task: Task, array: NDArray[Any]) -> None:
    whole = boxes.whole(array.shape)
    tiles = boxes.tiles(whole, target.grain, boxes.TILE_BYTES // array.itemsize)
    each_tile(task, target.write, [(tile, array[boxes.within(tile, whole)]) for tile in tiles])
