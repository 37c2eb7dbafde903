"""A folder of Parquet files as one table, in Arrow's order. Folders named `key=value` give further columns."""

from __future__ import annotations

import bisect
import itertools
import os
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType
from farhand.protos.errors import DataLossError, InvalidArgumentError
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.parquet import SIGNATURES, Table
from farhand.worker.formats.source import Source, listed, type_error
from farhand.worker.storage.volume import Volume

_NULL = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")


def files_in(volume: Volume, folder: str) -> Iterator[str]:
    """Writers keep their notes under names that begin with a dot or an underscore."""
    for name, is_folder in volume.entries(folder):
        if not name.startswith((".", "_")):
            path = os.path.join(folder, name)
            yield from files_in(volume, path) if is_folder else [path]


class Dataset(Source):
    def __init__(self, volume: Volume, folder: str, columns: str | Sequence[str] | None) -> None:
        self._paths = sorted(files_in(volume, folder))
        self._keys = [_keys_in(path.removeprefix(folder)) for path in self._paths]
        keys = list(dict.fromkeys(itertools.chain(*self._keys)))
        asked = [columns] if isinstance(columns, str) else columns
        stored = None if asked is None else [name for name in asked if name not in keys]
        self._tables = [_table(volume, path, stored) for path in self._paths]
        first = self._tables[0]
        for path, table in zip(self._paths, self._tables, strict=True):
            if sorted(table.columns) != sorted(first.columns):
                raise InvalidArgumentError(
                    f"{path!r} has the columns {listed(table.columns)}, and {self._paths[0]!r} has "
                    f"{listed(first.columns)}. Pass columns= with those that all the files have"
                )
        usual = dict.fromkeys([*first.columns, *(key for key in keys if key not in first.index)])
        self.columns = tuple(usual if asked is None else asked)
        self._key_dtypes = {key: _dtype_of({found.get(key, _NULL) for found in self._keys}) for key in keys}
        dtypes = {table.dtype for table in self._tables if table.columns}
        for name in filter(keys.__contains__, self.columns):
            if (dtype := self._key_dtypes[name]) is None:
                usable = [*first.numeric, *(key for key in keys if self._key_dtypes[key] is not None)]
                raise type_error(
                    f"the partition key {name!r} of {folder!r} holds text, and a tensor holds only numbers. "
                    f"Pass columns= with numeric ones: {listed(usable)}"
                )
            dtypes.add(dtype)
        self.dtype = np.result_type(*dtypes) if dtypes else np.dtype(np.float64)
        self._firsts = [0, *itertools.accumulate(table.shape[0] for table in self._tables)]
        self.groups = 0, *(at + end for at, x in zip(self._firsts, self._tables, strict=False) for end in x.groups[1:])
        self.shape = (self._firsts[-1],) if isinstance(columns, str) else (self._firsts[-1], len(self.columns))
        self.grain = (max(table.grain[0] for table in self._tables), 1)[: len(self.shape)]
        self.places = [place for table in self._tables for place in table.places]

    def read(self, box: Box, out: NDArray[Any]) -> None:
        (start, stop), matrix = box[0], out if out.ndim == 2 else out[:, None]
        for index in range(bisect.bisect_right(self._firsts, start) - 1, bisect.bisect_left(self._firsts, stop)):
            at, stored = self._firsts[index], {}
            first, last = max(at, start), min(self._firsts[index + 1], stop)
            rows = matrix[first - start : last - start]
            for position, name in enumerate(self.columns_in(box)):
                if name in self._key_dtypes:
                    rows[:, position] = _number(self._keys[index].get(name, _NULL))
                else:
                    stored[position] = name
            if stored and first < last:
                self._tables[index].read_columns(first - at, last - at, stored, rows)

    def part(self, box: Box) -> str:
        index = min(bisect.bisect_right(self._firsts, box[0][0]), len(self._paths)) - 1
        return f"the column {listed(self.columns_in(box))} of {self._paths[index]!r}"


def _table(volume: Volume, path: str, columns: Sequence[str] | None) -> Table:
    try:
        return Table(volume, path, columns)
    except DataLossError:
        if path.endswith(".parquet") or volume.read(path, 0, 4) in SIGNATURES:
            raise
        raise InvalidArgumentError(
            f"{path!r} is not a Parquet file, and lies among some. Move it, or pass their list from fh.glob"
        ) from None


def _keys_in(path: str) -> dict[str, str]:
    pairs = [name.split("=", 1) for name in path.split("/")[:-1] if "=" in name]
    return {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}


def _number(text: str) -> float:
    return np.nan if text == _NULL else int(text) if _INTEGER.fullmatch(text) else float(text)


def _dtype_of(values: set[str]) -> DType | None:
    """None for text. Arrow too gives int32 where that will do."""
    if all(map(_INTEGER.fullmatch, values)):
        return np.dtype(np.int32 if all(-(2**31) <= int(value) < 2**31 for value in values) else np.int64)
    return np.dtype(np.float64) if all(map(_NUMBER.fullmatch, values - {_NULL})) else None
