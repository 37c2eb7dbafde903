"""HDF5 and NetCDF-4.

The library gets open files and never a path. Whatever in a file leads to another, be it a link, external storage or a
virtual dataset's source, is followed here, through the data folders.
"""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Shape
from farhand.protos.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError, UnimplementedError
from farhand.worker.formats import boxes, flat, hdf5_chunks
from farhand.worker.formats.boxes import Box
from farhand.worker.formats.hdf5_virtual import Virtual
from farhand.worker.formats.source import Source, library, no_array, parsing
from farhand.worker.storage.folders import Folders

SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ONLY_A_DIMENSION = "This is a netCDF dimension but not a netCDF variable"
_RENAMED = "_nc4_non_coord_"  # NetCDF's prefix for a variable that has the name of a dimension that it is not.
_MAX_HOPS = 16


class Files:
    """The files that one array needs. They stay open as long as `stack`."""

    def __init__(self, folders: Folders, path: str, stack: contextlib.ExitStack) -> None:
        self._folders, self._path, self._stack = folders, path, stack
        self._h5py = library("h5py", "hdf5", path)
        self._open: dict[str, Any] = {}

    def file(self, path: str) -> Any:
        volume = self._folders.holding(path)
        if (real := volume.resolve(path)) not in self._open:
            stream = self._stack.enter_context(volume.open(path))
            with parsing(path, "its HDF5 header"):
                self._open[real] = self._stack.enter_context(self._h5py.File(stream, "r", rdcc_nbytes=0))
        return self._open[real]

    def array(self, name: str | None) -> Source:
        with parsing(self._path, f"the description of {name!r}"):
            found, path = self.find(self._path, name or "")
            if name and (found is None or _is_only_a_dimension(found)):
                folder, last = posixpath.split(name)
                found, path = self.find(self._path, posixpath.join(folder, _RENAMED + last))
            if not isinstance(found, self._h5py.Dataset):
                names = self._names(self.file(self._path), "", set())
                raise no_array(self._path, name, names, is_group=isinstance(found, self._h5py.Group))
            source = self._source(found, path, 0)
        source.places = sorted({*source.places, *self._open})
        return source

    def find(self, path: str, name: str) -> tuple[Any, str]:
        """The object with this name, or None, and the file that has it."""
        found, steps, hops = self.file(path), name.split("/"), 0
        while steps:
            if (step := steps.pop(0)) in ("", "."):
                continue
            if not isinstance(found, self._h5py.Group) or (link := found.get(step, getlink=True)) is None:
                return None, path
            if isinstance(link, self._h5py.HardLink):
                found = found[step]
                continue
            if (hops := hops + 1) > _MAX_HOPS:
                raise InvalidArgumentError(f"the links to {name!r} in {self._path!r} go in circles. Write it again")
            if isinstance(link, self._h5py.ExternalLink):
                if (other := self._beside(path, link.filename, f"the link {step!r}")) is None:
                    raise self._missing(link.filename, f"the link {step!r}")
                path = other
            if isinstance(link, self._h5py.ExternalLink) or link.path.startswith("/"):
                found = self.file(path)
            steps[:0] = link.path.split("/")
        return found, path

    def _beside(self, path: str, other: str, part: str) -> str | None:
        """The file that another names, if it exists. A relative name starts at that one's folder, or the first."""
        folder = posixpath.dirname(self._folders.holding(path).resolve(path))
        candidates = [posixpath.join(folder, other), other, posixpath.join(folder, posixpath.basename(other))]
        try:
            self._folders.holding(candidates[0]).resolve(candidates[0], shown=other)
        except PermissionDeniedError as error:
            raise PermissionDeniedError(f"{part} in {path!r} is refused: {error}") from None
        return next((x for x in candidates if self._folders.holding(x).kind(x) is not None), None)

    def _missing(self, other: str, part: str) -> NotFoundError:
        return NotFoundError(f"{part} in {self._path!r} leads to {other!r}, which does not exist. Put it beside it")

    def _source(self, dataset: Any, path: str, depth: int) -> Source:
        name = dataset.name
        if dataset.is_virtual:
            if depth >= _MAX_HOPS:
                raise InvalidArgumentError(f"the sources of {name!r} in {path!r} go in circles. Write it again")
            return Virtual(dataset, lambda other, inner: self._mapped(path, name, other, inner, depth))
        if dataset.shape is None:
            raise InvalidArgumentError(f"{name!r} in {path!r} has no values and no shape. Name another array")
        if dataset.external:
            extents = []
            for other, offset, nbytes in dataset.external:
                if (found := self._beside(path, other, part := f"the external storage of {name!r}")) is None:
                    raise self._missing(other, part)
                extents.append((self._folders.holding(found), found, offset, nbytes))
            if dataset.dtype.hasobject or sum(extent[3] for extent in extents) < dataset.nbytes:
                raise ValueError("its external storage cannot hold it")
            return flat.Flat(extents, dataset.shape, dataset.dtype)
        hdf5_chunks.require_filters(dataset, path)
        return Stored(dataset)

    def _mapped(self, path: str, name: str, other: str, inner: str, depth: int) -> Source | None:
        """One source of a virtual dataset. As in HDF5, one that is absent leaves the fill value."""
        if "%b" in (other + inner).replace("%%", ""):
            raise UnimplementedError(f"{name!r} in {path!r} names its sources by a pattern. Load them as a list")
        other, inner = other.replace("%%", "%"), inner.replace("%%", "%")
        if (found := path if other == "." else self._beside(path, other, f"a source of {name!r}")) is None:
            return None
        dataset, found = self.find(found, inner)
        return self._source(dataset, found, depth + 1) if isinstance(dataset, self._h5py.Dataset) else None

    def _names(self, group: Any, prefix: str, seen: set[Any]) -> Iterator[str]:
        seen.add(group.id)
        for name in group:
            if not isinstance(group.get(name, getlink=True), self._h5py.HardLink):
                yield prefix + name
            elif isinstance(found := group[name], self._h5py.Dataset) and not _is_only_a_dimension(found):
                yield prefix + name.removeprefix(_RENAMED)
            elif isinstance(found, self._h5py.Group) and found.id not in seen:
                yield from self._names(found, f"{prefix}{name}/", seen)


class Stored(Source):
    """A dataset whose values are in its own file."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._stored, self._name = dataset, dataset.shape, dataset.name
        self._inner = dataset.dtype.shape  # An element may itself be an array.
        self.shape, self.dtype, self.places = _netcdf_shape(dataset) + self._inner, dataset.dtype.base, []
        self.grain = (dataset.chunks or (1,) * len(self._stored)) + self._inner
        self._inflater = hdf5_chunks.inflater(dataset)

    def read(self, box: Box, out: NDArray[Any]) -> None:
        held = boxes.common(box, boxes.whole(self._stored + self._inner))
        if held != box:
            out[...] = self._dataset.fillvalue
        if held is None:
            return
        out, outer = out[boxes.within(held, box)], len(self._stored)
        if self._inflater is not None:
            self._inflater.read(held, out)
        elif out.dtype == self.dtype and self.dtype.kind in "iuf" and out.flags.c_contiguous and not self._inner:
            self._dataset.read_direct(out, boxes.slices(held))
        elif self._inner:
            out[...] = self._dataset[boxes.slices(held[:outer])][(..., *boxes.slices(held[outer:]))]
        else:
            out[...] = self._dataset[(*boxes.slices(held), ...)]

    def part(self, box: Box) -> str:
        return f"the part {boxes.text(box)} of {self._name!r}"


def _is_only_a_dimension(found: Any) -> bool:
    return _ONLY_A_DIMENSION in str(found.attrs.get("NAME", ""))


def _netcdf_shape(dataset: Any) -> Shape:
    """An unlimited dimension is as long as its longest variable. The others end in their fill values."""
    shape = list(dataset.shape)
    for axis in [axis for axis, most in enumerate(dataset.maxshape or ()) if most is None]:
        scales = [dataset] if dataset.is_scale and not axis else dataset.dims[axis].values()
        if scales and "_Netcdf4Dimid" in scales[0].attrs and scales[0].maxshape[:1] == (None,):
            users = scales[0].attrs.get("REFERENCE_LIST", np.empty(0))
            lengths = [dataset.file[reference].shape[index] for reference, index in users]
            shape[axis] = max(shape[axis], scales[0].shape[0], *lengths)
    return tuple(shape)
