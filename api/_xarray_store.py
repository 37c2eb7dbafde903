"""Has xarray decode a dataset that a task has described, and then puts tensors in place of its numeric data.

Importing this imports xarray.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.backends import AbstractDataStore, BackendArray, ZarrStore
from xarray.core import indexing

from farhand.client.arrays import files
from farhand.client.values.place import Place
from farhand.protos import encoding
from farhand.protos.errors import DataLossError, InvalidArgumentError
from farhand.worker.execution.files import look_into
from farhand.worker.formats import plain
from farhand.worker.formats.loading import Request
from farhand.worker.formats.packing import Packing
from farhand.worker.formats.source import library, parsing


class _Remote(BackendArray):
    """A variable as it is stored, which is fetched whole if xarray looks at any of it."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any], fetch: Callable[[], NDArray[Any]]) -> None:
        self.shape, self.dtype, self._fetch = shape, dtype, functools.cache(fetch)

    def __getitem__(self, key: Any) -> Any:
        def take(basic: tuple[Any, ...]) -> NDArray[Any]:
            return self._fetch()[(*basic, ...)].astype(self.dtype, copy=False)

        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, take)


class _Store(AbstractDataStore):
    def __init__(self, path: str, described: dict[str, Any], fetch: Callable[[str], NDArray[Any]]) -> None:
        self._encoding = {"source": described["source"]}
        if "zarr" in described:
            with parsing(path, "its metadata, or needs a codec or data type that zarr lacks on the client"):
                variables, self._attrs = _zarr_variables(path, described["zarr"])
        else:
            variables, self._attrs = described["variables"], described["attrs"]
            self._encoding["unlimited_dims"] = described["unlimited"]
        self.variables = {}
        for name, (dims, shape, dtype, attrs, stored) in variables.items():
            if "zarr" not in described:
                stored |= {"source": described["source"], "original_shape": shape}
                if "least_significant_digit" in attrs:
                    stored["least_significant_digit"] = attrs.pop("least_significant_digit")
                dtype = np.dtype(object, metadata={"element_type": str}) if stored["dtype"] is str else dtype
            data = indexing.LazilyIndexedArray(_Remote(shape, dtype, functools.partial(fetch, name)))
            self.variables[name] = xr.Variable(dims, data, attrs, stored)

    def get_variables(self) -> dict[str, xr.Variable]:
        return self.variables

    def get_attrs(self) -> Any:
        return self._attrs

    def get_encoding(self) -> dict[str, Any]:
        return self._encoding


def _zarr_variables(path: str, metadata: dict[str, bytes]) -> tuple[dict[str, tuple[Any, ...]], Any]:
    """Xarray reads a store that has the metadata alone, so no codec ever runs on the client."""
    zarr = library("zarr", "xarray", path)
    from zarr.buffer.cpu import Buffer

    documents = {key: Buffer.from_bytes(data) for key, data in metadata.items()}
    group = zarr.open_group(zarr.storage.MemoryStore(documents, read_only=True), mode="r", use_consolidated=False)
    try:
        variables, attrs = ZarrStore(group, "r", use_zarr_fill_value_as_mask=group.metadata.zarr_format == 2).load()  # type: ignore[no-untyped-call]
    except KeyError as error:
        raise InvalidArgumentError(
            f"an array in {path!r} does not name its dimensions ({error!s:.200}). Read it with fh.load and name="
        ) from None
    return {name: (x.dims, x.shape, x.dtype, x.attrs, x.encoding) for name, x in sorted(variables.items())}, attrs


def dataset(path: bytes, place: Place) -> xr.Dataset:
    def ask(name: str | None) -> bytes:
        return files.ask(look_into, {"path": path, "name": name}, place)

    def restored(answer: bytes) -> Any:
        return plain.restore(encoding.unpack(answer))

    store = _Store(os.fsdecode(path), restored(description := ask(None)), lambda name: restored(ask(name)))
    found = xr.open_dataset(store, engine="store")
    for name, variable in found.variables.items():
        if name in found.data_vars and variable.dtype.name in encoding.DTYPES:
            packing = _packing(store.variables[str(name)].dtype, variable)
            variable.data = files.loaded(Request([path], str(name), None, packing), place)
        else:
            variable.load()
    if ask(None) != description:
        raise DataLossError(f"{os.fsdecode(path)!r} changed while it was being opened. Open it again")
    found.set_close(None)
    return found


def _packing(stored: np.dtype[Any], decoded: xr.Variable) -> Packing | None:
    """What xarray would do to the values, from the attributes that it has moved to the encoding."""
    given, stored = decoded.encoding, stored.newbyteorder("=")
    signs = {("i", "true"): "u", ("u", "false"): "i"}
    taken_as = np.dtype(f"{signs.get((stored.kind, str(given.get('_Unsigned'))), stored.kind)}{stored.itemsize}")
    missing = list(np.ravel(given.get("missing_value", ())))
    if (fill := given.get("_FillValue")) is not None:
        missing += list(np.ravel(fill) if taken_as == stored else np.ravel(fill).astype(stored).view(taken_as))
    missing = [value for value in missing if isinstance(value, np.number) and not np.isnan(value)]
    factors: list[Any] = [given.get("scale_factor"), given.get("add_offset")]
    scale, offset = (np.asarray(x).item() if np.ndim(x) else x for x in factors)
    if not missing and scale is None and offset is None and decoded.dtype == stored:
        return None
    return Packing(
        taken_as.name, decoded.dtype.name, tuple(missing if decoded.dtype.kind in "fc" else ()), scale, offset
    )
