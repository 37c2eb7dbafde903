"""Arrays whose values lie in a file as they do in memory: `.npy`, classic NetCDF, and HDF5's external storage."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.protos import wire
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import Source
from farhand.worker.storage import npy
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.volume import Volume

Extent = tuple[Volume, str, int, int]  # A file, an offset in it, and a count of bytes.


def stretches(shape: Shape, dtype: DType) -> Shape:
    """A grain whose every chunk is one stretch of a file in C order, long enough to be worth a call."""
    return boxes.grown((1,) * len(shape), shape, wire.MIB // dtype.itemsize)


class Flat(Source):
    def __init__(
        self,
        extents: Sequence[Extent],
        shape: Shape,
        dtype: DType,
        *,
        fortran: bool = False,
        row_bytes: int | None = None,
    ) -> None:
        """`row_bytes` is the step from row to row, if other things lie between them."""
        self._extents, self._fortran, self._row_bytes = extents, fortran, row_bytes
        self.shape, self.dtype = shape, dtype
        self.grain = stretches(shape[::-1], dtype)[::-1] if fortran else (1,) * len(shape)
        self.places = [volume.resolve(path) for volume, path, _, _ in extents]

    def read(self, box: Box, out: NDArray[Any]) -> None:
        shape, box, out = (self.shape[::-1], box[::-1], out.T) if self._fortran else (self.shape, box, out)
        stored = out if out.dtype == self.dtype and out.flags.c_contiguous else np.empty(out.shape, self.dtype)
        if self._row_bytes is None:
            length, starts = boxes.runs(box, shape)
            starts = [start * self.dtype.itemsize for start in starts]
        else:
            length, starts = boxes.runs(box[1:], shape[1:])
            starts = [row * self._row_bytes + at * self.dtype.itemsize for row in range(*box[0]) for at in starts]
        rows, first = stored.reshape(len(starts), length).view(np.uint8), 0
        for volume, path, offset, nbytes in self._extents:
            with volume.open(path) as file:
                for start, row in zip(starts, rows, strict=True):
                    at = start - first
                    if len(wanted := row[max(-at, 0) : max(nbytes - at, 0)]):
                        file.seek(offset + max(at, 0))
                        if file.readinto(wanted) < len(wanted):  # type: ignore[attr-defined]
                            raise EOFError(f"{path!r} ends too soon")
            first += nbytes
        if stored is not out:
            out[...] = stored


def open_npy(volume: Volume, path: str) -> Flat:
    with volume.open(path) as file:
        shape, fortran, dtype, offset = npy.describe(file, path)
    return Flat(
        [(volume, path, offset, boxes.size_of(boxes.whole(shape)) * dtype.itemsize)], shape, dtype, fortran=fortran
    )


class NpyDraft:
    """One writer's end of a `.npy` file that several may be writing."""

    def __init__(self, descriptor: int, shape: Shape, dtype: DType, axis: int) -> None:
        self._descriptor, self._shape, self._header = descriptor, shape, npy.header(shape, dtype)
        self.grain = stretches(shape, dtype) if axis else (1,) * len(shape)

    def begin(self) -> None:
        self._write_at(0, memoryview(self._header))

    def write(self, box: Box, values: NDArray[Any]) -> None:
        length, starts = boxes.runs(box, self._shape)
        rows = np.ascontiguousarray(values).reshape(len(starts), length).view(np.uint8)
        for start, row in zip(starts, rows, strict=True):
            self._write_at(len(self._header) + start * values.itemsize, row.data)

    def _write_at(self, offset: int, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, offset)
            offset, data = offset + count, data[count:]


@contextlib.contextmanager
def npy_draft(folders: Folders, draft: str, shape: Shape, dtype: DType, axis: int) -> Iterator[NpyDraft]:
    with folders.updating(draft) as descriptor:
        yield NpyDraft(descriptor, shape, dtype, axis)
