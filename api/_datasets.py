"""`fh.open_dataset`. Its module imports no xarray until it is called."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from farhand.client.arrays import files
from farhand.client.dispatch import placement
from farhand.cluster.specs.device import Device
from farhand.worker.formats.source import library

if TYPE_CHECKING:
    import xarray


def open_dataset(path: files.PathLike, *, device: str | Device) -> xarray.Dataset:
    """The `xarray.Dataset` in a NetCDF file or a Zarr group inside that device's data folders, as xarray decodes it.

    Numeric data variables are tensors on that device, where each task of a pool reads its own part. Coordinates, text
    and times come to the client, which need not see the files.
    """
    encoded = files.checked("open_dataset", path)
    library("xarray", "xarray", os.fsdecode(encoded))
    from farhand._xarray_store import dataset

    return dataset(encoded, placement.choose([], Device(device), placement.context_of([])))
