"""Zarr 2 and 3."""

from __future__ import annotations

import contextlib
import json
import posixpath
import stat
from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.protos.errors import FailedPreconditionError, InvalidArgumentError
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.source import Source, library, no_array, parsing
from farhand.worker.storage.buckets import UNFINISHED
from farhand.worker.storage.volume import Volume

ARRAY, GROUP = "array", "group"
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_DEEPEST = 3  # How far into a group an error looks for names to suggest.


def node(volume: Volume, path: str) -> str | None:
    """Whether a folder is an array or a group, if it is either."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), parsing(path, "its zarr.json"):
        description = volume.read(posixpath.join(path, "zarr.json"))
        return ARRAY if description.startswith(UNFINISHED) else str(json.loads(description)["node_type"])
    for name, kind in ((".zarray", ARRAY), (".zgroup", GROUP)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            volume.read(posixpath.join(path, name))
            return kind
    return None


def _stores(path: str) -> Any:
    library("zarr", "zarr", path)
    from farhand.worker.formats import zarr_store

    return zarr_store


def _arrays(volume: Volume, path: str, depth: int) -> Iterator[str]:
    for name, _ in sorted(volume.entries(path)):
        if (kind := node(volume, inner := posixpath.join(path, name))) == ARRAY:
            yield name
        elif kind == GROUP and depth:
            yield from (f"{name}/{rest}" for rest in _arrays(volume, inner, depth - 1))


class ZarrArray(Source):
    def __init__(self, volume: Volume, path: str, name: str | None) -> None:
        folder, stores = posixpath.join(path, name.strip("/")) if name else path, _stores(path)
        if (kind := node(volume, folder)) != ARRAY:
            if node(volume, path) == ARRAY:
                raise InvalidArgumentError(f"{path!r} is one Zarr array, so it has no {name!r}. Leave name= out")
            raise no_array(path, name, _arrays(volume, path, _DEEPEST), is_group=kind == GROUP)
        from zarr import AsyncArray

        version: Any = 3 if volume.kind(posixpath.join(folder, "zarr.json")) else 2
        with parsing(folder, "its metadata, or needs a codec or data type that zarr lacks here"):
            self._array = array = stores.run(AsyncArray.open(stores.FolderStore(volume, folder), zarr_format=version))
            self.shape, self.dtype, self.grain = array.shape, array.dtype, tuple(max(n, 1) for n in array.chunks)
        self.places, self._run = [volume.resolve(folder)], stores.run

    def read(self, box: Box, out: NDArray[Any]) -> None:
        from zarr.buffer.cpu import NDBuffer

        self._run(self._array.get_orthogonal_selection(boxes.slices(box), out=NDBuffer(out)))  # type: ignore[arg-type]

    def part(self, box: Box) -> str:
        steps = self._array.shards or self.grain
        key = self._array.metadata.encode_chunk_key(tuple(at // n for (at, _), n in zip(box, steps, strict=True)))
        return f"the chunk {key!r}, which holds {boxes.text(box)}"


def describe_group(volume: Volume, path: str) -> dict[str, bytes]:
    """The metadata of a group and its arrays, by key."""
    if node(volume, path) != GROUP:
        raise InvalidArgumentError(f"{path!r} is one Zarr array, not a dataset. Read it with fh.load")
    found, stores = {}, _stores(path)
    for folder in ("", *_arrays(volume, path, 0)):
        for key in (posixpath.join(folder, name) for name in _METADATA):
            with contextlib.suppress(FileNotFoundError), parsing(path, repr(key)):
                found[key] = stores.checked(file := posixpath.join(path, key), volume.read(file))
    return found


def replaceable(volume: Volume, path: str) -> str:
    """Raises unless an array may be saved here, and gives the name of its metadata."""
    _stores(path)
    is_taken = (kind := volume.kind(path)) is not None and (kind != stat.S_IFDIR or volume.entries(path))
    if is_taken and (found := node(volume, path)) != ARRAY:
        what = "a Zarr group" if found else "a folder of other things" if kind == stat.S_IFDIR else "a file"
        raise FailedPreconditionError(
            f"{path!r} is {what} and not a Zarr array, so it is not replaced. Remove it, or choose another path"
        )
    return "zarr.json"


class ZarrDraft:
    """One writer's end of an array that several may be writing. Its chunks depend on its shape and dtype alone."""

    def __init__(self, volume: Volume, draft: str, shape: Shape, dtype: DType) -> None:
        stores = _stores(draft)
        from zarr import AsyncArray, codecs
        from zarr.api.asynchronous import create_array
        from zarr.storage import MemoryStore, StorePath

        largest = boxes.grown((1,) * len(shape), shape, boxes.TILE_BYTES // dtype.itemsize)
        # Evened out, since the last chunk along an axis is stored whole.
        self.grain = tuple(-(-n // -(-n // step)) if n else 1 for n, step in zip(shape, largest, strict=True))
        # LZ4 is many times quicker than zarr's default. Neither would notice a flipped bit without the checksum.
        compressors = [codecs.BloscCodec(cname="lz4", shuffle="shuffle", typesize=dtype.itemsize), codecs.Crc32cCodec()]
        files: dict[str, Any] = {}
        making = create_array(
            MemoryStore(files), shape=shape, dtype=dtype, chunks=self.grain, compressors=compressors, zarr_format=3
        )
        store = StorePath(stores.FolderStore(volume, draft, read_only=False))
        self._array = AsyncArray(stores.run(making).metadata, store, {"write_empty_chunks": True})
        self._volume, self._draft, self._description, self._run = volume, draft, files["zarr.json"], stores.run

    def begin(self) -> None:
        self._volume.put(self._draft, "zarr.json", self._description.to_bytes())

    def write(self, box: Box, values: NDArray[Any]) -> None:
        """The box is made of whole chunks."""
        self._run(self._array.setitem(boxes.slices(box), values))
