"""Bad files, bad arguments, and paths inside files that lead out of the data folders."""

import os
import sys

import h5py
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import farhand as fh
from farhand import errors

from support import CLIENT, TASK_0, TASK_1, free_ports

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")
X = np.random.default_rng(0).random((90, 500))


@pytest.fixture(params=["task", "pool"])
def place(request, pool):
    return pool if request.param == "pool" else TASK_0


def overwrite(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 40)


def test_a_damaged_chunk_is_named(data, place):
    fh.save(data / "own.zarr", fh.asarray(X, device=place))
    overwrite(data / "own.zarr/c/0/0", 5000)
    with pytest.raises(errors.DataLossError, match=r"own\.zarr' is damaged in the chunk 'c/0/0'.*checksum.*again"):
        fh.load(data / "own.zarr", device=place)
    zarr.create_array(data / "x.zarr", data=X, chunks=(10, 100), shards=(20, 100))
    (data / "x.zarr/c/3/2").write_bytes(b"")
    with pytest.raises(errors.DataLossError, match=r"'c/3/2', which holds \[60:70, 200:300\]"):
        fh.load(data / "x.zarr", device=place)
    with h5py.File(data / "x.h5", "w") as file:
        chunk = file.create_dataset("t", data=X, chunks=(10, 500), compression="gzip").id.get_chunk_info(7)
    overwrite(data / "x.h5", chunk.byte_offset + 100)
    with pytest.raises(errors.DataLossError, match=r"x\.h5' is damaged in the part \[70:80, 0:500\] of '/t'"):
        fh.load(data / "x.h5", device=place, name="t")
    pd.DataFrame({"a": X[:, 0], "b": X[:, 1]}).to_parquet(data / "x.parquet", row_group_size=30)
    overwrite(data / "x.parquet", 4)
    with pytest.raises(errors.DataLossError, match=r"x\.parquet' is damaged in row group 0 of the column 'a'"):
        fh.load(data / "x.parquet", device=place)


def test_a_datasets_damaged_metadata_is_named(data, pool):
    xr.Dataset({"t": (("a", "b"), X)}).to_zarr(data / "x.zarr")
    (file := data / "x.zarr/t/zarr.json").write_text(file.read_text().replace("chunk_shape", "chunk_shade"))
    with pytest.raises(errors.DataLossError, match=r"x\.zarr' is damaged in its metadata.*chunk_shade"):
        fh.open_dataset(data / "x.zarr", device=pool)


def test_a_truncated_file_is_named(data, place):
    xr.Dataset({"t": (("a", "b"), X)}).to_netcdf(data / "new.nc")
    xr.Dataset({"t": (("a", "b"), X)}).to_netcdf(data / "old.nc", format="NETCDF3_CLASSIC")
    pd.DataFrame(X[:, 0], columns=["t"]).to_parquet(data / "x.parquet")
    for name, options in (("new.nc", {"name": "t"}), ("old.nc", {"name": "t"}), ("x.parquet", {})):
        for length in (os.path.getsize(data / name) - 9, 30, 0):
            os.truncate(data / name, length)
            with pytest.raises(errors.DataLossError, match=rf"{name}' is damaged"):
                fh.load(data / name, device=place, **options)


def test_an_encrypted_table_is_not_called_damaged(data, place):
    pd.DataFrame({"a": [1]}).to_parquet(path := data / "table")
    path.write_bytes(path.read_bytes().replace(b"PAR1", b"PARE"))
    with pytest.raises(errors.UnimplementedError, match=r"table' is encrypted.*decrypted copy"):
        fh.load(path, device=place)


def test_what_is_not_numbers_is_named_with_what_is(data, place):
    pd.DataFrame({"city": ["a"], "size": [1], "day": pd.to_datetime(["2000"])}).to_parquet(table := data / "x.parquet")
    with h5py.File(data / "x.h5", "w") as file:
        file["g/text"], file["g/x"], file["one"] = ["a"], X, 1
    zarr.open_group(data / "x.zarr").create_array("g/x", data=X)
    np.save(data / "x.npy", X), np.save(data / "y.npy", X.T)
    for path, options, kind, message in [
        (table, {}, TypeError, r"'city' of .*x\.parquet' holds text.*columns=.*'size'"),
        (table, {"columns": ["day"]}, TypeError, "'day'.*timestamp"),
        (table, {"columns": ["town"]}, errors.NotFoundError, "no column 'town'. It has 'city', 'size'"),
        (table, {"columns": [0]}, TypeError, "list of names"),
        (table, {"name": "size"}, ValueError, "name= is for"),
        (data / "x.h5", {}, ValueError, "name=.*'g/text', 'g/x', 'one'"),
        (data / "x.h5", {"name": "g"}, ValueError, "'g' in .* is a group"),
        (data / "x.h5", {"name": "one/y"}, errors.NotFoundError, "no array 'one/y'.*'g/x'"),
        (data / "x.h5", {"name": "g/text"}, TypeError, "'g/text' in .* holds text"),
        (data / "x.h5", {"columns": ["a"]}, ValueError, "columns= is for Parquet"),
        ([data / "x.h5"], {"name": "one"}, ValueError, "scalar"),
        (data / "x.zarr", {}, ValueError, "name=.*'g/x'"),
        (data / "x.zarr", {"name": "y"}, errors.NotFoundError, "no array 'y'.*'g/x'"),
        (data / "x.zarr/g/x", {"name": "y"}, ValueError, "Leave name= out"),
        ([data / "x.npy", data / "y.npy"], {}, ValueError, r"y\.npy' has shape \(500, 90\)"),
        ([data / "x.npy", data / "z.npy"], {}, errors.NotFoundError, r"z\.npy"),
        ([], {}, ValueError, "empty list"),
    ]:
        with pytest.raises(kind, match=message):
            fh.load(path, device=place, **options)
    for path, message in [
        (table, "neither"),
        (data / "x.zarr/g/x", "one Zarr array"),
        (data / "x.zarr/g", "dimensions"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=f"{message}.*fh.load"):
            fh.open_dataset(path, device=place)


@pytest.mark.parametrize(("module", "extra"), [("zarr", "zarr"), ("h5py", "hdf5"), ("pyarrow.parquet", "parquet")])
def test_a_missing_extra_is_named(tmp_path, monkeypatch, module, extra):
    zarr.create_array(tmp_path / "zarr", data=X)
    netCDF4.Dataset(tmp_path / "hdf5", "w").close()
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "parquet")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.FailedPreconditionError, match=rf"{extra}' needs.*pip install 'farhand\[{extra}\]'"):
        fh.load(tmp_path / extra, device=CLIENT)


def test_nothing_in_an_hdf5_file_leads_outside(data, tmp_path, place):
    with h5py.File(secret := str(tmp_path / "secret.h5"), "w") as file:
        file["x"] = X
    (data / "link.h5").symlink_to(secret)
    for index, target in enumerate([secret, os.path.relpath(secret, data), "link.h5", str(tmp_path / "absent.h5")]):
        with h5py.File(path := data / f"{index}.h5", "w") as file:
            file["link"], file["soft"] = h5py.ExternalLink(target, "/"), h5py.SoftLink("/link/x")
            file.create_dataset("raw", (100,), "u1", external=[(target, 0, 100)])
            for name, source in (("virtual", (target, "x", X.shape)), ("nested", (".", "raw", (100,)))):
                layout = h5py.VirtualLayout(source[2], "f8")
                layout[...] = h5py.VirtualSource(*source)
                file.create_virtual_dataset(name, layout)
        for name in ("link/x", "soft", "raw", "virtual", "nested"):
            with pytest.raises(errors.PermissionDeniedError, match=rf"in '.*{index}\.h5' is refused.*--data-dir"):
                fh.load(path, device=place, name=name)
        with pytest.raises(errors.PermissionDeniedError):
            fh.open_dataset(path, device=place)


@pytest.mark.parametrize("kind", ["raw", "virtual"])
def test_no_variable_of_a_dataset_leads_outside(data, tmp_path, pool, kind):
    with h5py.File(secret := str(tmp_path / "secret.h5"), "w") as file:
        file["x"] = X[0]
    for name in ("data", "coordinate"):
        with h5py.File(path := data / f"{name}.nc", "w") as file:
            if kind == "raw":
                file.create_dataset("x", (500,), "f8", external=[(secret, 0, 4000)])
            else:
                layout = h5py.VirtualLayout((500,), "f8")
                layout[...] = h5py.VirtualSource(secret, "x", (500,))
                file.create_virtual_dataset("x", layout)
            if name == "coordinate":
                file["x"].make_scale("x")
        with pytest.raises(errors.PermissionDeniedError, match="--data-dir"):
            fh.open_dataset(path, device=pool)


def test_links_in_circles_end(data, place):
    with h5py.File(data / "x.h5", "w") as file:
        file["a"], file["b"] = h5py.SoftLink("/b"), h5py.ExternalLink("x.h5", "a")
    with pytest.raises(errors.InvalidArgumentError, match="circles"):
        fh.load(data / "x.h5", device=place, name="a")


@pytest.mark.parametrize("inner", ["t/c/0/0", "t/c", "t/zarr.json", "t"])
def test_nothing_in_a_zarr_store_leads_outside(data, tmp_path, pool, inner):
    xr.Dataset({"t": (("a", "b"), X)}).to_zarr(store := data / "x.zarr", consolidated=False)
    (store / inner).rename(data / "inside")
    (store / inner).symlink_to(data / "inside")
    np.testing.assert_array_equal(fh.load(store, device=pool, name="t").numpy(), X)
    (data / "inside").rename(tmp_path / "outside")
    (data / "inside").symlink_to(tmp_path / "outside")
    for read in (fh.open_dataset, lambda path, device: fh.load(path, device=device, name="t")):
        with pytest.raises(errors.PermissionDeniedError, match="--data-dir"):
            read(store, device=pool)


def test_a_codec_that_would_unpickle_is_refused(data, place):
    group = zarr.open_group(data / "x.zarr", zarr_format=2)
    array = group.create_array("t", shape=(3,), dtype="f8", filters=[numcodecs.Pickle()], compressors=None)
    array.attrs["_ARRAY_DIMENSIONS"] = ["t"]
    (data / "x.zarr/t/0").write_bytes(f"cos\nmkdir\n(V{data / 'ran'}\ntR.".encode())
    with pytest.raises(errors.InvalidArgumentError, match="pickles are never loaded"):
        fh.load(data / "x.zarr", device=place, name="t")
    with pytest.raises(errors.InvalidArgumentError, match="pickles are never loaded"):
        fh.open_dataset(data / "x.zarr", device=place)
    assert os.listdir(data) == ["x.zarr"]


def test_a_save_replaces_no_folder_but_an_array(data, place):
    zarr.open_group(data / "group.zarr")
    (data / "photos.zarr").mkdir(), (data / "photos.zarr/a.jpg").touch(), (data / "file.zarr").touch()
    (data / "empty.zarr").mkdir(0o750), zarr.create_array(data / "old.zarr", data=X.T, zarr_format=2)
    x, before = fh.asarray(X, device=place), sorted(data.rglob("*"))
    for name, what in (("group", "a Zarr group"), ("photos", "other things"), ("file", "a file")):
        with pytest.raises(errors.FailedPreconditionError, match=f"{what} and not a Zarr array"):
            fh.save(data / f"{name}.zarr", x)
    assert sorted(data.rglob("*")) == before
    for name in ("empty.zarr", "old.zarr/"):
        fh.save(f"{data}/{name}", x)
        assert sorted(os.listdir(data / name)) == ["c", "zarr.json"]
    assert (data / "empty.zarr").stat().st_mode & 0o777 == 0o750


def test_a_task_that_sees_other_files_is_named(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
    np.save(tmp_path / "first/x.npy", X)
    jobs = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    first, second = (
        fh.Server({"cluster": jobs, "task": {"type": "worker", "index": index}}, data_dirs=tmp_path / name)
        for index, name in enumerate(("first", "second"))
    )
    with first, second, fh.connect(jobs) as ctx:
        pool = ctx.pool(split_bytes=0)
        with pytest.raises(errors.NotFoundError, match=r"task:1.*x\.npy.*shared data folder") as caught:
            fh.load("x.npy", device=pool)
        assert caught.value.task == TASK_1
        np.save(tmp_path / "second/x.npy", -X)
        with pytest.raises(errors.DataLossError, match=r"task:1.*x\.npy.*not the same file on every task"):
            fh.load("x.npy", device=pool)
        for name in ("y.npy", "y.zarr"):
            with pytest.raises(errors.NotFoundError, match=rf"task:1.*{name}.*shared data folder"):
                fh.save(name, fh.ones((2000, 1000), device=pool))  # Each task has chunks of its own.
        ctx.sync()
    assert os.listdir(tmp_path / "first") == os.listdir(tmp_path / "second") == ["x.npy"]
