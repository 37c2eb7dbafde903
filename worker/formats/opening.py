"""Tells a file's format, by its content where it can, and opens the array that a load asks for."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Iterator, Sequence
from typing import BinaryIO

from farhand.protos.errors import InvalidArgumentError
from farhand.worker.formats import flat, hdf5, netcdf3, parquet, parquet_folders, zarr_arrays
from farhand.worker.formats.source import Source, attempt
from farhand.worker.storage import npy
from farhand.worker.storage.folders import Folders

NPY, ZARR, HDF5, NETCDF3, PARQUET = ".npy", "Zarr", "HDF5", "classic NetCDF", "Parquet"
_SIGNATURES = {NPY: (npy.MAGIC,), HDF5: (hdf5.SIGNATURE,), NETCDF3: netcdf3.SIGNATURES, PARQUET: parquet.SIGNATURES}
_SUFFIXES = dict.fromkeys([".h5", ".hdf5", ".he5", ".nc", ".nc4"], HDF5) | dict.fromkeys([".parquet", ".pq"], PARQUET)


def format_of(folders: Folders, path: str) -> str:
    volume = folders.holding(path)
    if volume.kind(path) == stat.S_IFDIR:
        if zarr_arrays.node(volume, path) is not None:
            return ZARR
        first = min(parquet_folders.files_in(volume, path), default=None)
        if first and volume.kind(first) == stat.S_IFREG and format_of(folders, first) == PARQUET:
            return PARQUET
        raise InvalidArgumentError(
            f"{path!r} is a folder, and has no Zarr metadata, nor only Parquet files. "
            "Name a plain file, or a list of them from fh.glob"
        )
    with volume.open(path) as file:
        return format_in(file, path)


def format_in(file: BinaryIO, path: str) -> str:
    """The suffix says only whose error an unknown file gets."""
    start = file.read(len(hdf5.SIGNATURE))
    for found, signatures in _SIGNATURES.items():
        if start.startswith(signatures):
            return found
    size, offset = file.seek(0, os.SEEK_END), 512
    while offset < size:  # HDF5 may follow a block of the writer's own, as in MATLAB's files.
        file.seek(offset)
        if file.read(len(hdf5.SIGNATURE)) == hdf5.SIGNATURE:
            return HDF5
        offset *= 2
    return named_as(path)


def named_as(path: str) -> str:
    return _SUFFIXES.get(os.path.splitext(path)[1].lower(), NPY)


@contextlib.contextmanager
def opened(folders: Folders, path: str, name: str | None, columns: str | Sequence[str] | None) -> Iterator[Source]:
    with attempt("load", path), contextlib.ExitStack() as stack:
        volume, found = folders.holding(path), format_of(folders, path)
        if name is not None and found in (NPY, PARQUET):
            raise InvalidArgumentError(f"{path!r} is a {found} file, and name= is for groups of arrays. Leave it out")
        if columns is not None and found != PARQUET:
            raise InvalidArgumentError(f"{path!r} is in {found} format, and columns= is for Parquet. Leave it out")
        if found == ZARR:
            yield zarr_arrays.ZarrArray(volume, path, name)
        elif found == HDF5:
            yield hdf5.Files(folders, path, stack).array(name)
        elif found == NETCDF3:
            yield netcdf3.Header(volume, path).array(name)
        elif found == PARQUET and volume.kind(path) == stat.S_IFDIR:
            yield parquet_folders.Dataset(volume, path, columns)
        else:
            yield parquet.Table(volume, path, columns) if found == PARQUET else flat.open_npy(volume, path)
