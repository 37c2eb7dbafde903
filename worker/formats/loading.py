"""A load has two steps. A *survey* says what the files hold and how they stand. Then any task can read any part, at
any later time, and either gets what the files held then or fails.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.protos import encoding
from farhand.protos.errors import DataLossError, InvalidArgumentError
from farhand.worker.formats import boxes, opening
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.packing import Packing
from farhand.worker.formats.source import Source, each_tile, is_damage, listed, parsing, type_error
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.task import Task

Tile = tuple[Box, NDArray[Any]]  # A part of the joined array, and where it goes.


class Request(NamedTuple):
    paths: Sequence[bytes]  # A name need not be valid text.
    name: str | None = None
    columns: str | Sequence[str] | None = None
    packing: Packing | None = None
    is_list: bool = False

    def packed(self) -> bytes:
        """Compressed, so that tens of thousands of paths fit among an op's attributes."""
        return zlib.compress(encoding.pack(self), 1)

    @staticmethod
    def unpacked(data: bytes) -> Request:
        request = Request(*encoding.unpack(zlib.decompress(data)))
        return request._replace(packing=request.packing and Packing(*request.packing))


class File(NamedTuple):
    shape: Shape
    grain: Shape
    groups: tuple[int, ...]
    stamp: bytes
    places: Sequence[str]


class Survey(NamedTuple):
    shape: Shape
    dtype: DType
    columns: str | Sequence[str] | None  # The first table's, which the others may have in another order.
    files: Sequence[File]

    def packed(self) -> bytes:
        return zlib.compress(encoding.pack(self), 1)

    @staticmethod
    def unpacked(data: bytes) -> Survey:
        shape, dtype, columns, files = encoding.unpack(zlib.decompress(data))
        return Survey(shape, dtype, columns, [File(*file) for file in files])

    def regions(self) -> Iterator[list[Box]]:
        """For each file, boxes that cover its share of the joined array, and within which its chunks are even."""
        first = 0
        for file in self.files:
            edges = file.groups or (0, *file.shape[:1])
            rows = [(first + start, first + stop) for start, stop in itertools.pairwise(edges)]
            yield [boxes.along(boxes.whole(file.shape), 0, span) for span in rows] if file.shape else [()]
            first += edges[-1]


def stamp(folders: Folders, places: Sequence[str]) -> bytes:
    versions = [folders.holding(place).versions(place) for place in places]
    return hashlib.blake2b(encoding.pack(versions), digest_size=12).digest()


def survey(folders: Folders, request: Request) -> Survey:
    files, dtypes, paths, names = list[File](), set(), list(map(os.fsdecode, request.paths)), tuple[str, ...]()
    for path in paths:
        with opening.opened(folders, path, request.name, request.columns) as source:
            dtypes.add(_supported(source, path, request.name))
            files.append(File(source.shape, source.grain, source.groups, stamp(folders, source.places), source.places))
        names = source.columns if len(files) == 1 else names
        if sorted(source.columns) != sorted(names):
            raise InvalidArgumentError(
                f"{path!r} has the columns {listed(source.columns)}, and {paths[0]!r} has {listed(names)}. "
                "Pass columns= with those that all the files have"
            )
        if request.is_list and not source.shape:
            raise InvalidArgumentError(f"{path!r} holds a scalar, which has no axis to join along. Load it by itself")
        if source.shape[1:] != files[0].shape[1:]:
            raise InvalidArgumentError(
                f"{path!r} has shape {source.shape} and {paths[0]!r} has {files[0].shape}, so they cannot be joined "
                "along the first axis. Load them one by one"
            )
    shape = (sum(file.shape[0] for file in files), *files[0].shape[1:]) if request.is_list else files[0].shape
    dtype = np.result_type(*dtypes) if request.packing is None else np.dtype(request.packing.dtype)
    return Survey(
        shape, encoding.supported(dtype), (names or None) if request.columns is None else request.columns, files
    )


def _supported(source: Source, path: str, name: str | None) -> DType:
    try:
        return encoding.supported(np.dtype(source.dtype.str) if source.dtype.kind in "biufc" else source.dtype)
    except TypeError:
        what = "text or objects" if source.dtype.kind in "OSTU" else f"{source.dtype!s:.200} values"
        where = repr(path) if name is None else f"{name!r} in {path!r}"
        raise type_error(
            f"{where} holds {what}, and a tensor holds only numbers. Store it as one of {', '.join(encoding.DTYPES)}"
        ) from None


class Reader:
    """Reads parts of what was surveyed. They count only once their file's block has ended without an error."""

    def __init__(self, task: Task, request: Request, found: Survey) -> None:
        self._task, self._request, self._survey = task, request, found
        self._firsts = [0, *itertools.accumulate(file.shape[0] for file in found.files if file.shape)]

    @contextlib.contextmanager
    def file(self, index: int) -> Iterator[OpenFile]:
        request, expected = self._request, self._survey.files[index]
        path = os.fsdecode(request.paths[index])

        def check(source: Source) -> None:
            if source.shape != expected.shape or stamp(self._task.folders, source.places) != expected.stamp:
                raise DataLossError(
                    f"{path!r} has changed since fh.load first looked at it, or is not the same file on every task. "
                    "Load it again. The tasks of a pool need one shared file system or object store"
                )

        with opening.opened(self._task.folders, path, request.name, self._survey.columns) as source:
            if source.shape != expected.shape:
                check(source)
            try:
                yield OpenFile(source, path, self._firsts[index], request.packing, self._task)
            except DataLossError:
                check(source)
                raise
            check(source)


class OpenFile(NamedTuple):
    source: Source
    path: str
    first: int  # Its first row in the joined array.
    packing: Packing | None
    task: Task

    def fill(self, tiles: Sequence[Tile]) -> None:
        each_tile(self.task, self._fill, tiles)

    def _fill(self, box: Box, out: NDArray[Any]) -> None:
        source = self.source
        box = box and boxes.along(box, 0, (box[0][0] - self.first, box[0][1] - self.first))
        stored = out if self.packing is None else np.empty(out.shape, source.dtype.newbyteorder("="))
        try:
            source.read(box, stored)
        except Exception as error:
            for chunk in boxes.cells(box, _chunks(source, box)) if is_damage(error) else ():
                with parsing(self.path, source.part(chunk)):
                    source.read(chunk, stored[boxes.within(chunk, box)])
            with parsing(self.path, source.part(box)):
                raise
        if self.packing is not None:
            self.packing.undo(stored, out)


def _chunks(source: Source, box: Box) -> Shape:
    return source.grain if max(source.grain, default=1) > 1 else boxes.shape_of(box)


def read_all(task: Task, request: Request, found: Survey, out: NDArray[Any]) -> None:
    reader, size = Reader(task, request, found), boxes.TILE_BYTES // out.itemsize
    for index, regions in enumerate(found.regions()):
        tiles = [tile for region in regions for tile in boxes.tiles(region, found.files[index].grain, size)]
        with reader.file(index) as file:
            file.fill([(tile, out[boxes.within(tile, boxes.whole(out.shape))]) for tile in tiles])
