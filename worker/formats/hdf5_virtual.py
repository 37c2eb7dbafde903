"""HDF5's virtual datasets, put together from sources that have been opened through the data folders."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Shape
from farhand.protos.errors import UnimplementedError
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import Source

Picks = list[NDArray[np.intp]]  # For each axis, ascending indices. Elements pair up with another's in C order.


class Virtual(Source):
    def __init__(self, dataset: Any, source_of: Callable[[str, str], Source | None]) -> None:
        """It never asks the dataset for its shape, for which the library might open the sources by itself."""
        self.dtype, self._fill, self.places = dataset.dtype, dataset.fillvalue, []
        self._maps: list[tuple[Picks, Source, Picks]] = []
        mappings = dataset.virtual_sources()
        shape = list(mappings[0].vspace.shape if mappings else dataset.shape)
        for space, path, name, theirs in mappings:
            if (source := source_of(path, name)) is None:
                continue
            taken = _picks(theirs, source.shape, None, name)
            given = _picks(space, space.shape, math.prod(map(len, taken)), name)
            is_cut_short = any(len(x) and x[-1] >= n for x, n in zip(taken, source.shape, strict=True))
            if is_cut_short or math.prod(map(len, given)) != math.prod(map(len, taken)):
                raise ValueError(f"its source {name!r} in {path!r} does not have the shape that it had")
            if all(map(len, given)):
                self._maps.append((given, source, taken))
                self.places += source.places
                shape = [max(n, int(x[-1]) + 1) for n, x in zip(shape, given, strict=True)]
        self.shape, self.grain = tuple(shape), (1,) * len(shape)

    def read(self, box: Box, out: NDArray[Any]) -> None:
        out[...] = self._fill
        for given, source, taken in self._maps:
            wanted = [slice(*np.searchsorted(x, span)) for x, span in zip(given, box, strict=True)]
            places = [x[part] - start for x, part, (start, _) in zip(given, wanted, box, strict=True)]
            if not all(map(len, places)):
                continue
            if [len(x) for x in given if len(x) > 1] == [len(x) for x in taken if len(x) > 1]:
                parts = iter([part for x, part in zip(given, wanted, strict=True) if len(x) > 1])
                values = _take(source, [x[next(parts)] if len(x) > 1 else x for x in taken])
            else:
                values = _take(source, taken).reshape([len(x) for x in given])[tuple(wanted)]
            out[_key(places)] = values.reshape([len(x) for x in places])


def _picks(space: Any, shape: Shape, size: int | None, name: str) -> Picks:
    """An endless selection goes on until it has `size` elements, or else to the end of `shape`."""
    from h5py import h5s

    if space.get_select_type() == h5s.SEL_ALL:
        return [np.arange(length) for length in shape]
    if space.get_select_type() != h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        raise UnimplementedError(f"a virtual dataset takes an irregular part of {name!r}. Copy it to a plain one")
    axes, picks = list(zip(*space.get_regular_hyperslab(), strict=True)), []
    others = math.prod(count * block for _, _, count, block in axes if h5s.UNLIMITED not in (count, block))
    for (start, stride, count, block), length in zip(axes, shape, strict=True):
        is_endless = h5s.UNLIMITED in (count, block)
        stride, block = (1, 1) if block == h5s.UNLIMITED else (stride, block)
        order = np.arange(count * block if not is_endless else length if size is None else size // others)
        indices = start + order // block * stride + order % block
        picks.append(indices[indices < length] if is_endless and size is None else indices)
    return picks


def _key(picks: Picks) -> Any:
    if all(x[-1] - x[0] + 1 == len(x) for x in picks):
        return *(slice(x[0], x[-1] + 1) for x in picks), ...
    return np.ix_(*picks)


def _take(source: Source, picks: Picks) -> NDArray[Any]:
    box = tuple((int(x[0]), int(x[-1]) + 1) for x in picks)
    source.read(box, values := np.empty(boxes.shape_of(box), source.dtype))
    taken: NDArray[Any] = values[_key([x - x[0] for x in picks])]
    return taken
