"""Parquet, as a matrix with a column for each of the table's."""

from __future__ import annotations

import bisect
import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType
from farhand.protos import wire
from farhand.protos.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import Source, library, listed, parsing, type_error
from farhand.worker.storage.volume import Volume

SIGNATURES = (b"PAR1", b"PARE")  # The second has an encrypted footer.
_BATCH_ROWS = 1 << 16


class Table(Source):
    def __init__(self, volume: Volume, path: str, columns: str | Sequence[str] | None) -> None:
        """One name that is not in a list gives a vector."""
        self._volume, self._path, self.places = volume, path, [volume.resolve(path)]
        self._parquet = library("pyarrow.parquet", "parquet", path)
        with volume.open(path) as file, parsing(path, "its Parquet footer"), _unencrypted(path):
            table = self._parquet.ParquetFile(file)
            self._metadata, schema = table.metadata, table.schema_arrow
            self.index = (schema.pandas_metadata or {}).get("index_columns", ())
            groups = [self._metadata.row_group(k) for k in range(self._metadata.num_row_groups)]
        usual = [name for name in schema.names if name not in self.index]
        self.columns = tuple(usual if columns is None else [columns] if isinstance(columns, str) else columns)
        self.groups = 0, *itertools.accumulate(group.num_rows for group in groups)
        self.numeric = [field.name for field in schema if _numeric(field.type) is not None]
        leaves = {self._metadata.schema.column(k).path: k for k in range(self._metadata.num_columns)}
        dtypes = [self._dtype_of(schema, name) for name in self.columns]
        for position, name in enumerate(self.columns):
            if dtypes[position].kind != "f" and schema.field(name).nullable:
                with parsing(path, f"the column {name!r}"):
                    if any(self._has_nulls(k, group.column(leaves[name]), name) for k, group in enumerate(groups)):
                        dtypes[position] = np.dtype(np.float64)
        self.dtype = np.result_type(*set(dtypes)) if dtypes else np.dtype(np.float64)
        self.shape = (self.groups[-1],) if isinstance(columns, str) else (self.groups[-1], len(self.columns))
        self.grain = (max([1, *(group.num_rows for group in groups)]), 1)[: len(self.shape)]

    def read(self, box: Box, out: NDArray[Any]) -> None:
        self.read_columns(*box[0], dict(enumerate(self.columns_in(box))), out if out.ndim == 2 else out[:, None])

    def read_columns(self, start: int, stop: int, names: dict[int, str], matrix: NDArray[Any]) -> None:
        """`names` says which of the table's columns goes into which of the matrix's."""
        for group in range(bisect.bisect_right(self.groups, start) - 1, bisect.bisect_left(self.groups, stop)):
            at, end = self.groups[group], min(stop, self.groups[group + 1])
            for batch in self._batches(group, list(names.values())) if at < end else ():
                first, last = max(at, start), min(at + len(batch), end)
                for position, name in names.items() if first < last else ():
                    values = batch.column(name).slice(first - at, last - first)
                    matrix[first - start : last - start, position] = _numbers(values, self.dtype)
                if (at := at + len(batch)) >= end:
                    break
            if at < end:
                raise EOFError("it has fewer rows than the footer says")

    def part(self, box: Box) -> str:
        group = bisect.bisect_right(self.groups, box[0][0]) - 1
        return f"row group {group} of the column {listed(self.columns_in(box))}, which holds {boxes.text(box)}"

    def _batches(self, group: int, names: Sequence[str]) -> Iterator[Any]:
        with self._volume.open(self._path) as file, _unencrypted(self._path):
            options = {"buffer_size": wire.MIB, "pre_buffer": False, "page_checksum_verification": True}
            table = self._parquet.ParquetFile(file, metadata=self._metadata, **options)
            yield from table.iter_batches(_BATCH_ROWS, [group], list(dict.fromkeys(names)), use_threads=False)

    def _has_nulls(self, group: int, chunk: Any, name: str) -> bool:
        if chunk.is_stats_set and chunk.statistics.has_null_count:
            return bool(chunk.statistics.null_count)
        return any(batch.column(name).null_count for batch in self._batches(group, [name]))

    def _dtype_of(self, schema: Any, name: str) -> DType:
        if name not in schema.names:
            raise NotFoundError(f"{self._path!r} has no column {name!r}. It has {listed(schema.names)}")
        if schema.names.count(name) > 1:
            raise InvalidArgumentError(f"{self._path!r} has several columns named {name!r}. Rename them")
        if (dtype := _numeric(kind := schema.field(name).type)) is None:
            usable = listed(self.numeric)
            what = f"text ({kind})" if "string" in str(kind).partition("<")[0] else f"{kind!s:.100} values"
            raise type_error(
                f"the column {name!r} of {self._path!r} holds {what}, and a tensor holds only numbers. "
                f"Pass columns= with numeric ones: {usable}"
            )
        return dtype


@contextlib.contextmanager
def _unencrypted(path: str) -> Iterator[None]:
    """Arrow raises the same type for damage."""
    try:
        yield
    except OSError as error:
        if error.errno is not None or "crypt" not in str(error):
            raise
        raise UnimplementedError(
            f"{path!r} is encrypted, in whole or in a column that was asked for. Write a decrypted copy with pyarrow"
        ) from None


def _numeric(kind: Any) -> DType | None:
    from pyarrow import types

    if types.is_dictionary(kind):
        return _numeric(kind.value_type)
    if types.is_null(kind) or types.is_decimal(kind):
        return np.dtype(np.float64)
    if types.is_boolean(kind):
        return np.dtype(bool)
    letter = "f" if types.is_floating(kind) else "u" if types.is_unsigned_integer(kind) else "i"
    return np.dtype(f"{letter}{kind.bit_width // 8}") if types.is_floating(kind) or types.is_integer(kind) else None


def _numbers(values: Any, dtype: DType) -> Any:
    """From Arrow's buffers, since its own conversion to NumPy imports pandas."""
    from pyarrow import types

    if hasattr(values, "dictionary_decode"):
        values = values.dictionary_decode()
    if types.is_decimal(values.type):  # Arrow's direct cast can miss the nearest float.
        values = values.cast("string").cast("float64")
    if values.null_count and dtype.kind != "f":
        raise ValueError("it has nulls, though the footer says that it has none")
    if values.null_count == len(values):
        return np.nan
    (validity, data), part = values.buffers(), slice(values.offset, values.offset + len(values))

    def bits(buffer: Any) -> NDArray[np.bool_]:
        return np.unpackbits(np.frombuffer(buffer, np.uint8), count=part.stop, bitorder="little")[part].view(bool)

    stored = _numeric(values.type)
    numbers = bits(data) if stored == np.bool_ else np.frombuffer(data, stored, part.stop)[part]
    return np.where(bits(validity), numbers, np.nan) if values.null_count else numbers
