"""HDF5's filters. The library runs one call at a time in a process, so the usual ones are undone outside it."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.protos import wire
from farhand.protos.errors import UnimplementedError
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import library

_DEFLATE, _SHUFFLE = 1, 2
_LEAST_BYTES = 32 * wire.KIB  # Over smaller chunks the library's own loop is quicker.


def _filters(dataset: Any) -> list[tuple[Any, ...]]:
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(index) for index in range(creation.get_nfilters())]


def require_filters(dataset: Any, path: str) -> None:
    from h5py import h5z

    for number, _, _, name in _filters(dataset):
        if not h5z.filter_avail(number):
            library("hdf5plugin", "hdf5", path)
        if not h5z.filter_avail(number):
            raise UnimplementedError(
                f"{dataset.name!r} in {path!r} needs HDF5's filter {number} ({name.decode(errors='replace')}), which "
                "is not installed here. Put its plugin on HDF5_PLUGIN_PATH, or write the file with gzip"
            )


class Inflater:
    def __init__(self, dataset: Any, is_shuffled: bool) -> None:
        self._dataset, self._is_shuffled = dataset, is_shuffled
        self._shape: Shape = dataset.chunks
        self._dtype: DType = dataset.dtype
        self._nbytes = boxes.size_of(boxes.whole(self._shape)) * self._dtype.itemsize

    def read(self, box: Box, out: NDArray[Any]) -> None:
        steps = self._shape
        padded = tuple((a - a % step, b + -b % step) for (a, b), step in zip(box, steps, strict=True))
        for chunk in boxes.cells(padded, steps):
            wanted = boxes.common(chunk, box)
            assert wanted is not None
            if (values := self._chunk(tuple(start for start, _ in chunk))) is None:
                out[boxes.within(wanted, box)] = self._dataset[boxes.slices(wanted)]
            else:
                out[boxes.within(wanted, box)] = values[boxes.within(wanted, chunk)]

    def _chunk(self, corner: tuple[int, ...]) -> NDArray[Any] | None:
        """None for what is left to the library: a chunk that is absent, unfiltered or damaged."""
        try:
            skipped, packed = self._dataset.id.read_direct_chunk(corner)
            data = b"" if skipped else zlib.decompress(packed, bufsize=self._nbytes)
        except (OSError, RuntimeError, ValueError, MemoryError, zlib.error):
            return None
        if len(data) != self._nbytes:
            return None
        values: NDArray[Any] = np.frombuffer(data, np.uint8)
        if self._is_shuffled:
            planes, values = values.reshape(self._dtype.itemsize, -1), np.empty_like(values)
            for index, plane in enumerate(planes):
                values[index :: len(planes)] = plane
        return values.view(self._dtype).reshape(self._shape)


def inflater(dataset: Any) -> Inflater | None:
    from h5py import h5t

    numbers, dtype = [number for number, *_ in _filters(dataset)], dataset.dtype
    if numbers not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or dtype.kind not in "iuf":
        return None
    is_large = boxes.size_of(boxes.whole(dataset.chunks)) * dtype.itemsize >= _LEAST_BYTES
    is_numpys = dataset.id.get_type() == h5t.py_create(dtype)  # It may have, say, only 12 of its bits.
    return Inflater(dataset, _SHUFFLE in numbers) if is_large and is_numpys else None
