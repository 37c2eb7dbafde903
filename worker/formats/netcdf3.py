"""Classic NetCDF, with 32-bit or 64-bit offsets and data. Its libraries want a path or read a file whole, and the
format is only a header before flat arrays.
"""

from __future__ import annotations

import math
import os
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from farhand.ops.base import DType, Shape
from farhand.worker.formats.flat import Flat
from farhand.worker.formats.source import no_array, parsing
from farhand.worker.storage.volume import Volume

SIGNATURES = (b"CDF\1", b"CDF\2", b"CDF\5")
_TYPES = dict(enumerate(["i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8"], 1))


class Variable(NamedTuple):
    dims: tuple[str, ...]
    shape: Shape
    dtype: DType
    attrs: dict[str, Any]
    offset: int
    is_record: bool  # Whether its rows take turns with those of the other such variables.

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize


class Header:
    def __init__(self, volume: Volume, path: str) -> None:
        self._volume, self._path = volume, path
        with volume.open(path) as file, parsing(path, "its NetCDF header"):
            self._size = file.seek(0, os.SEEK_END)
            file.seek(0)
            self._parse(file)

    def array(self, name: str | None) -> Flat:
        if (found := self.variables.get((name or "").lstrip("/"))) is None:
            raise no_array(self._path, name, self.variables, is_group=not name)
        rows, step = math.prod(found.shape[:1]), self._record_bytes if found.is_record else found.row_bytes
        nbytes = (rows - 1) * step + found.row_bytes if rows else 0
        with parsing(self._path, f"the variable {name!r}"):
            if nbytes and found.offset + nbytes > self._size:
                raise EOFError(f"it ends at byte {found.offset + nbytes:,}, and the file has {self._size:,}")
        extent = self._volume, self._path, found.offset, nbytes
        return Flat([extent], found.shape, found.dtype, row_bytes=step if found.is_record else None)

    def _parse(self, file: BinaryIO) -> None:
        version = file.read(4)[3]

        def take(count: int) -> bytes:
            """Everything in a header is padded to four bytes."""
            if count > self._size or len(data := file.read(count + -count % 4)) < count:
                raise EOFError("it ends too soon")
            return data[:count]

        def number(width: int = 8 if version == 5 else 4) -> int:
            return int.from_bytes(take(width), "big")

        def items() -> range:
            number(4)  # The kind of list, which its place has already told.
            return range(number())

        def name() -> str:
            return take(number()).decode()

        def attribute(key: str) -> tuple[str, Any]:
            dtype = np.dtype(_TYPES[number(4)])
            data = take(number() * dtype.itemsize)
            if dtype.kind == "S":
                return key, data if key == "_FillValue" else data.decode(errors="replace").replace("\0", "")
            values = np.frombuffer(data, dtype).astype(dtype.newbyteorder("="))
            return key, values[0] if len(values) == 1 else values

        def attributes() -> dict[str, Any]:
            return dict(attribute(name()) for _ in items())

        records, dimensions = number(), [(name(), number()) for _ in items()]
        self.unlimited = {key for key, length in dimensions if not length}
        self.attrs, self.variables = attributes(), dict[str, Variable]()
        for _ in items():
            key, own = name(), [dimensions[number()] for _ in range(number())]
            attrs, dtype, _size, offset = (
                attributes(),
                np.dtype(_TYPES[number(4)]),
                number(),
                number(min(4 * version, 8)),
            )
            dims, shape = tuple(dim for dim, _ in own), tuple(length or records for _, length in own)
            self.variables[key] = Variable(dims, shape, dtype, attrs, offset, bool(own) and not own[0][1])
        rows = [x.row_bytes for x in self.variables.values() if x.is_record]
        self._record_bytes = rows[0] if len(rows) == 1 else sum(n + -n % 4 for n in rows)
