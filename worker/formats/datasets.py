"""What the client needs of a NetCDF file or a Zarr group to build a dataset. A worker needs no xarray for it."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos.errors import InvalidArgumentError
from farhand.worker.formats import boxes, hdf5, loading, netcdf3, opening, zarr_arrays
from farhand.worker.formats.source import attempt, library, parsing
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.task import Task


def describe(folders: Folders, path: str) -> dict[str, Any]:
    with attempt("open", path), contextlib.ExitStack() as stack:
        volume, found = folders.holding(path), opening.format_of(folders, path)
        if found == opening.ZARR:
            return {"source": volume.resolve(path), "zarr": zarr_arrays.describe_group(volume, path)}
        if found not in (opening.HDF5, opening.NETCDF3):
            raise InvalidArgumentError(f"{path!r} is neither NetCDF nor Zarr. Read .npy and Parquet with fh.load")
        known = {"source": (source := volume.resolve(path)), "stamp": loading.stamp(folders, [source])}
        if found == opening.HDF5:
            return known | _modern(hdf5.Files(folders, path, stack), path, stack)
        header = netcdf3.Header(volume, path)
        variables = {}
        for name, x in header.variables.items():
            variables[name] = x.dims, x.shape, (dtype := x.dtype.newbyteorder("=")), x.attrs, {"dtype": dtype}
        return known | {"attrs": header.attrs, "unlimited": header.unlimited, "variables": variables}


def _modern(files: hdf5.Files, path: str, stack: contextlib.ExitStack) -> dict[str, Any]:
    h5netcdf = library("h5netcdf", "xarray", path)
    with parsing(path, "its description of dimensions and variables"):
        for name in (file := files.file(path)):
            if files.find(path, name)[1] != path:
                raise InvalidArgumentError(
                    f"{name!r} in {path!r} is a link to another file, which NetCDF has not. Read it with fh.load"
                )
        root = stack.enter_context(h5netcdf.File(file, "r", phony_dims="sort", decode_vlen_strings=True))
        return {
            "attrs": _attributes(root),
            "unlimited": {name for name, dimension in root.dimensions.items() if dimension.isunlimited()},
            "variables": {name: _variable(variable) for name, variable in root.variables.items()},
        }


def _attributes(holder: Any) -> dict[str, Any]:
    def text(name: str, value: Any) -> Any:
        is_text = isinstance(value, bytes) and name not in ("_FillValue", "missing_value")
        return value.decode(errors="replace") if is_text else value

    return {name: text(name, value) for name, value in holder.attrs.items()}


def _variable(variable: Any) -> tuple[Any, ...]:
    import h5py

    dims, attrs, dtype, chunks = variable.dimensions, _attributes(variable), np.dtype(variable.dtype), variable.chunks
    encoding = {
        "dtype": str if h5py.check_vlen_dtype(dtype) is str else dtype,
        "complevel": 0,
        **(variable.filters() or {}),
    }
    if members := getattr(variable.datatype, "enum_dict", None):
        encoding["dtype"] = np.dtype(dtype.str, metadata={"enum": members, "enum_name": variable.datatype.name})
    encoding |= {"contiguous": not chunks, "chunksizes": chunks}
    if chunks:
        encoding["preferred_chunks"] = dict(zip(dims, chunks, strict=True))
    return dims, variable.shape, dtype, attrs, encoding


def values(task: Task, path: str, name: str) -> NDArray[Any]:
    """One variable as it is stored, of any dtype."""
    with opening.opened(task.folders, path, name, None) as source:
        task.memory.check(boxes.size_of(box := boxes.whole(source.shape)) * source.dtype.itemsize)
        if (array := np.empty(source.shape, source.dtype)).size:
            loading.OpenFile(source, path, 0, None, task).fill([(box, array)])
    if (metadata := array.dtype.metadata) and metadata.get("vlen") in (str, bytes):
        array.flat[:] = [x.decode(errors="replace") for x in array.flat]
    return array
