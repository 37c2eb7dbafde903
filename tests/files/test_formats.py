"""Files load as the libraries that wrote them load them, and those read what is saved."""

import asyncio
import decimal
import os

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr

import farhand as fh

from support import CLIENT

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")
X = np.random.default_rng(0).normal(size=(70, 9)) * 100
WIDE = np.random.default_rng(1).normal(size=(3, 90, 1000)).round(1)  # Split along its second axis.
ARRAYS = [X, X.astype(">f4"), X.astype(">i2"), X > 0, X + 1j, X.astype("f2"), np.array(2.5), X[:0], X[:, :0], WIDE]


@pytest.fixture
def check(places):
    def check(path, expected, **options):
        expected = np.asarray(expected)
        for place in places:
            found = fh.load(path, device=place, **options).numpy()
            np.testing.assert_array_equal(found, expected.astype(expected.dtype.newbyteorder("=")), strict=True)

    return check


def test_npy(data, check):
    for array in [*ARRAYS, np.asfortranarray(WIDE), WIDE.T]:
        np.save(data / "x.npy", array)
        check(data / "x.npy", array)


@pytest.mark.parametrize("version", [2, 3])
def test_zarr(data, check, version):
    group = zarr.open_group(data / "all", mode="w", zarr_format=version)
    for index, array in enumerate(ARRAYS):
        chunks = tuple(max(1, n * 3 // 5) for n in array.shape)
        group.create_array(f"in/{index}", shape=array.shape, dtype=array.dtype, chunks=chunks)[...] = array
        check(data / "all", array, name=f"in/{index}")
    options = {"order": "F", "compressors": None} if version == 2 else {"shards": (32, 8)}
    sparse = group.create_array("sparse", shape=X.shape, dtype="f4", chunks=(8, 4), fill_value=7, **options)
    sparse[10:20, 3:] = X[10:20, 3:]
    check(data / "all/sparse", sparse[...])


def test_hdf5(data, check):
    with h5py.File(path := data / "no suffix", "w", userblock_size=1024) as file:
        for index, array in enumerate(ARRAYS):
            file[f"plain/{index}"] = array
        file.create_dataset("gzip", data=WIDE.astype(">f8"), chunks=(2, 40, 300), compression="gzip", shuffle=True)
        file.create_dataset("by pixel", data=WIDE, chunks=(3, 90, 64), compression="gzip")
        file.create_dataset("lzf", data=X, chunks=(16, 2), compression="lzf", fletcher32=True, maxshape=(None, 9))
        file.create_dataset("packed", data=X.astype(int), scaleoffset=0)
        sparse = file.create_dataset("sparse", WIDE.shape, "f8", chunks=(1, 20, 500), compression=1, fillvalue=-1)
        sparse[1, 30:35] = 4
        file.create_dataset("vectors", (70,), np.dtype("(9,)f8"))[...] = X
        file.create_dataset("enum", data=X > 0, dtype=h5py.enum_dtype({"no": 0, "yes": 1}, "u1"))
        file["plain/soft"] = h5py.SoftLink("0")
        names = [f"plain/{name}" for name in file["plain"]] + [name for name in file if name != "plain"]
        expected = {name: file[name][()] for name in names}
    for name, array in expected.items():
        check(path, array, name=name)


def test_hdf5_that_leads_to_other_files(data, check):
    (data / "sub").mkdir()
    with h5py.File(data / "sub/a.h5", "w") as file:
        file["g/x"], file["flat"] = X, X.ravel()
    X.tofile(data / "raw")
    layout = h5py.VirtualLayout((150, 2, 9), "f4")
    layout[:140:2, 0] = h5py.VirtualSource("sub/a.h5", "g/x", X.shape)
    layout[1:31, 1, :3] = h5py.VirtualSource("sub/a.h5", "g/x", X.shape)[10:70:2, 4:7]
    layout[80:, 1] = h5py.VirtualSource("sub/a.h5", "flat", (X.size,))
    layout[149, 0] = h5py.VirtualSource("absent.h5", "x", (9,))
    with h5py.File(path := data / "top.h5", "w") as file:
        file["link"] = h5py.ExternalLink("sub/a.h5", "/g")
        file.create_virtual_dataset("virtual", layout, fillvalue=-5)
        raw = str(data / "raw")
        file.create_dataset("raw", (69, 9), "f8", external=[(raw, 72, 100), (raw, 172, h5py.h5f.UNLIMITED)])
    with h5py.File(path) as file:
        for name in ("link/x", "virtual", "raw"):
            check(path, file[name][()], name=name)


def test_netcdf(data, check):
    with netCDF4.Dataset(path := data / "x.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("x", 9)
        file.createVariable("long", "f4", ("time", "x"), compression="zlib")[:70] = X
        file.createVariable("short", ">i2", ("time", "x"), fill_value=-9, endian="big")[:20] = X[:20]
        file.createVariable("time", "f8", ("time",))[:3] = 1
        file.createVariable("x", "f8", ("time", "x"), compression="zstd", chunksizes=(35, 9))[:] = X
        file.createGroup("g").createVariable("scalar", "i8")[...] = 3
    with netCDF4.Dataset(path) as file:
        file.set_auto_maskandscale(False)
        for name in ("long", "short", "time", "x", "g/scalar"):
            check(path, file[name][...], name=name)


@pytest.mark.parametrize("version", ["CLASSIC", "64BIT_OFFSET", "64BIT_DATA"])
@pytest.mark.parametrize("names", [["odd"], ["odd", "wide", "time"]])
def test_classic_netcdf(data, check, version, names):
    arrays = {"odd": X.astype("i1"), "wide": X, "time": X[:, 0].astype("i2")}
    with netCDF4.Dataset(path := data / "x.nc", "w", format=f"NETCDF3_{version}") as file:
        file.createDimension("time", None), file.createDimension("x", 9), file.createDimension("y", 70)
        file.createVariable("fixed", "f8", ("x", "y"))[:] = X.T
        for name in names:
            file.createVariable(name, arrays[name].dtype, ("time", "x")[: arrays[name].ndim])[:] = arrays[name]
    check(path, X.T, name="fixed")
    for name in names:
        check(path, arrays[name], name=name)


@pytest.mark.parametrize("options", [{"row_group_size": 16}, {"write_statistics": False, "compression": "zstd"}])
def test_parquet(data, check, options):
    whole = X[:, 1].astype("i4")
    table = pd.DataFrame(
        {
            "float": np.where(X[:, 0] > 0, X[:, 0], np.nan).astype("f4"),
            "int": whole,
            "nullable": pd.array([None if n > 50 else n for n in whole], "Int16"),
            "bool": X[:, 2] > 0,
            "maybe": pd.array([None if n > 50 else bool(n > 0) for n in whole], "boolean"),
            "kinds": pd.Categorical(whole % 3),
        },
        index=pd.Index([f"row {n}" for n in range(70)], name="label"),
    )
    table.to_parquet(path := data / "table", **options)
    numbers = table.astype("f8")
    check(path, numbers.to_numpy())
    check(path, numbers[["nullable", "int", "nullable"]].to_numpy(), columns=["nullable", "int", "nullable"])
    for name in ("float", "int", "bool"):
        check(path, table[[name]].to_numpy(), columns=[name])
    check(path, whole, columns="int")
    table[:0].to_parquet(path)
    check(path, np.empty((0, 1), "i4"), columns=["int"])


@pytest.mark.parametrize("keys", [[], ["year"], ["the site", "year"]])
def test_a_folder_of_parquet_files_is_one_table(data, check, keys):
    rows = np.arange(70)
    table = pa.table({"year": 2008 + rows % 3, "a": X[:, 0], "the site": rows % 4 * 5 - 5, "n": rows})
    pq.write_to_dataset(table, path := data / "table", keys, max_rows_per_file=6, row_group_size=4)
    (path / "_SUCCESS").touch(), (path / ".part.crc").touch()
    wanted = pd.read_parquet(path).astype("f8")
    check(path, wanted.to_numpy())
    check(path, wanted[["year", "a"]].to_numpy(), columns=["year", "a"])
    check([path, path], np.tile(wanted.n.to_numpy("i8"), 2), columns="n")
    check(path, wanted.year.to_numpy("i4" if keys else "i8"), columns="year")


def test_a_parquet_folders_index_and_stray_files(data, check):
    table = pd.DataFrame({"v": [1.5, 2.5]}, pd.Index([3, 4], name="k"))
    table.to_parquet(path := data / "table", partition_cols=["k"])
    check(path, table.to_numpy())
    (path / "notes.txt").write_text("Measured in spring")
    with pytest.raises(ValueError, match=r"notes\.txt' is not a Parquet file.*fh\.glob"):
        fh.load(path, device=CLIENT)


def test_a_parquet_folders_null_keys_text_keys_and_unlike_files(data, check):
    table = pa.table({"k": [1, None], "city": ["a", "b"], "v": [None, 2]})
    pq.write_to_dataset(table, path := data / "table", ["k", "city"])
    check(path, np.array([[1, np.nan], [np.nan, 2]]), columns=["k", "v"])
    with pytest.raises(TypeError, match=r"'city' of .* holds text.*columns=.*'v', 'k'"):
        fh.load(path, device=CLIENT)
    for name in "ab":
        (data / "unlike").mkdir(exist_ok=True)
        pq.write_table(pa.table({"v": [1], name: [2]}), data / "unlike" / f"{name}.parquet")
    check(data / "unlike", np.array([1, 1]), columns="v")
    with pytest.raises(ValueError, match=r"b\.parquet' has the columns 'v', 'b'.*columns="):
        fh.load(data / "unlike", device=CLIENT)


@pytest.mark.parametrize(
    ("kind", "digits"), [(pa.decimal128(9, 2), 9), (pa.decimal128(38, 18), 30), (pa.decimal256(60, 30), 55)]
)
def test_parquets_decimals_become_the_nearest_floats(data, check, kind, digits):
    whole = [(-7) ** n % 10 ** (n % digits + 1) * (-1) ** n for n in range(200)]
    prices = [None, *(decimal.Decimal(f"{n}e-{kind.scale}") for n in whole)]
    pq.write_table(pa.table({"price": pa.array(prices, kind)}), path := data / "x.parquet", row_group_size=64)
    check(path, np.array(prices, float), columns="price")


def test_a_list_is_joined_along_the_first_axis(data, check):
    np.save(data / "a.npy", WIDE[:1].astype("f4"))
    np.save(data / "none.npy", WIDE[:0])
    zarr.create_array(data / "b.zarr", data=WIDE, chunks=(2, 50, 400))
    check([data / "a.npy", data / "none.npy", data / "b.zarr"], np.concatenate([WIDE[:1].astype("f4"), WIDE]))
    pq.write_table(pa.table({"a": np.arange(50), "b": np.arange(50) * 2}), data / "1.parquet", row_group_size=7)
    pq.write_table(pa.table({"b": [None] + [1] * 39, "a": np.arange(40)}), data / "2.parquet")
    paths = fh.glob(data / "*.parquet", device=CLIENT)
    check(paths, pd.concat(map(pd.read_parquet, paths)).to_numpy())


@pytest.mark.parametrize(("name", "read"), [("x.npy", np.load), ("x.zarr", lambda path: zarr.open_array(path)[...])])
def test_what_is_saved_is_read_back(data, places, name, read):
    large = np.arange(9 * 200 * 700.0).reshape(9, 200, 700)  # Several chunks, of which every task has a part.
    for place in places:
        for array in [*ARRAYS, large]:
            x = fh.asarray(array, device=place)
            fh.save(data / name, x)
            np.testing.assert_array_equal(read(data / name), x.numpy(), strict=True)
        fh.save(data / name, x[:, 150:3:-1].mT)
        np.testing.assert_array_equal(read(data / name), large[:, 150:3:-1].mT)
    assert os.listdir(data) == [name]


def test_zarr_works_beside_a_running_event_loop(data):
    async def cell():
        fh.save(data / "x.zarr", fh.asarray(X, device=CLIENT))
        return fh.load(data / "x.zarr", device=CLIENT).numpy()

    np.testing.assert_array_equal(asyncio.run(cell()), X)


def weather():
    holes = np.where(X > 120, np.nan, X)
    dims = "time", "x"
    dataset = xr.Dataset(
        {
            "packed": (dims, holes, {"units": "K", "range": np.array([1, 2], "i2"), "flags": ["a", "b"]}),
            "narrow": (dims, holes),
            "unsigned": (dims, abs(holes) % 250),
            "filled": (dims, holes.round()),
            "missing": (dims, holes.astype("f4")),
            "plain": (dims, X.astype("i4")),
            "mask": (dims, X > 0),
            "scalar": 1.5,
            "label": ("x", [f"é{n}" for n in range(9)]),
            "code": ("x", np.array([b"ab"] * 9)),
            "seen": ("x", pd.to_datetime(["2001-02-03"] * 8 + [None])),
            "lag": ("x", pd.to_timedelta(range(9), "h")),
        },
        {
            "time": pd.date_range("2000-01-01", periods=70),
            "model_time": ("time", xr.date_range("2000-01-01", periods=70, calendar="noleap", use_cftime=True)),
            "x": list("abcdefghi"),
            "height": (dims, X),
        },
        {"title": "weather", "version": 2},
    )
    encoding = {
        "packed": {"dtype": "i2", "scale_factor": 0.013, "add_offset": 3.3, "_FillValue": -32768},
        "narrow": {"dtype": "i2", "scale_factor": np.float32(0.1), "add_offset": np.float32(0.7), "_FillValue": 9999},
        "unsigned": {"dtype": "i1", "_Unsigned": "true", "_FillValue": np.int8(-1)},
        "filled": {"dtype": "i4", "_FillValue": -999},
        "missing": {"missing_value": np.float32(1e20), "_FillValue": None},
    }
    for name, each in encoding.items():
        dataset[name].encoding = each
    return dataset


@pytest.mark.parametrize("writer", ["netcdf4", "h5netcdf", "classic", 2, 3])
def test_a_dataset_equals_xarrays(data, places, writer):
    if isinstance(writer, str):
        dataset = weather()
        if writer == "classic":  # Classic NetCDF has no lists of strings, and no integers wide enough for NaT.
            dataset.packed.attrs["flags"], dataset.seen.encoding["dtype"] = "a", "f8"
        options = {"format": "NETCDF3_64BIT"} if writer == "classic" else {"engine": writer}
        dataset.to_netcdf(path := data / "x.nc", unlimited_dims=["time"], **options)
    else:
        weather().to_zarr(path := data / "x.zarr", zarr_format=writer)
    expected = xr.load_dataset(path)
    for place in places:
        found = fh.open_dataset(path, device=place)
        tensors = {name for name, x in found.variables.items() if isinstance(x.data, fh.Tensor)}
        assert tensors == {"packed", "narrow", "unsigned", "filled", "missing", "plain", "mask", "scalar"}
        assert found.encoding == expected.encoding
        for name, variable in found.variables.items():
            assert variable.dtype == expected[name].dtype
            assert variable.encoding.keys() == expected[name].encoding.keys()
            np.testing.assert_equal(variable.encoding, expected[name].encoding, name)
            if name in tensors:
                variable.data = variable.data.numpy()
        xr.testing.assert_identical(found, expected)


def test_a_data_array_is_saved_without_a_fetch(data, pool):
    x = xr.DataArray(fh.asarray(X, device=pool), dims=("time", "x"))  # This pool would refuse a gather.
    fh.save(data / "x.zarr", x - x.isel(time=0))
    np.testing.assert_array_equal(zarr.load(data / "x.zarr"), X - X[0])


def test_a_save_under_another_formats_suffix_warns(data):
    with pytest.warns(UserWarning, match=r"x\.nc' is written as \.npy, though its name suggests HDF5") as caught:
        fh.save(data / "x.nc", fh.asarray(X, device=CLIENT))
    assert caught[0].filename == __file__
    np.testing.assert_array_equal(fh.load(data / "x.nc", device=CLIENT).numpy(), X)
