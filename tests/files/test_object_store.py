"""A prefix in a local S3 server as a data folder."""

import io
import os
import signal
import subprocess
import sys
import threading

import boto3
import fsspec
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import farhand as fh
from farhand import errors

from support import TASK_0, TASK_1

pytestmark = pytest.mark.filterwarnings("ignore:::zarr")
X = np.random.default_rng(0).random((700, 1000))
SERVER = """
import sys
from moto.server import ThreadedMotoServer
(server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
print(server.get_host_and_port()[1], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def s3():
    """Sets the environment that the workers inherit, in which no real account or metadata address can be found."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
            patch.delenv(name)
        for name, value in {
            "ACCESS_KEY_ID": "dummy",
            "SECRET_ACCESS_KEY": "dummy",
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }.items():
            patch.setenv(f"AWS_{name}", value)
        patch.setenv("no_proxy", "127.0.0.1")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as server:
            endpoint = f"http://127.0.0.1:{int(server.stdout.readline())}"
            patch.setenv("AWS_ENDPOINT_URL", endpoint)
            patch.setenv("FSSPEC_S3_ENDPOINT_URL", endpoint)
            client = boto3.session.Session().client("s3", endpoint_url=endpoint)
            client.create_bucket(Bucket="lab")
            yield client
            client.close()


@pytest.fixture(scope="module")
def shared_cluster(s3, root):
    with fh.LocalCluster({"worker": 2}, data_dirs=["s3://lab/data/", root]) as cluster:
        yield cluster


def keys(s3, prefix):
    return [x["Key"] for x in s3.list_objects_v2(Bucket="lab", Prefix=prefix).get("Contents", ())]


def get(s3, key):
    return s3.get_object(Bucket="lab", Key=key)["Body"].read()


def test_every_format_loads(s3, pool, tmp_path):
    small = X[:90, :20]
    dataset = xr.Dataset({"t": (("time", "x"), small)}, {"time": pd.date_range("2000", periods=90)})
    dataset.to_netcdf(tmp_path / "x.nc", encoding={"t": {"zlib": True}})
    dataset.to_zarr(tmp_path / "x.zarr", encoding={"t": {"chunks": (25, 20), "shards": (50, 20)}})
    pd.DataFrame(small).rename(columns=str).to_parquet(tmp_path / "x.parquet", row_group_size=40)
    np.save(tmp_path / "x.npy", small)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["t"] = h5py.ExternalLink("x.nc", "t")
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        s3.put_object(Bucket="lab", Key=f"data/in/{path.relative_to(tmp_path)}", Body=path.read_bytes())
    for path, name in [("x.npy", None), ("x.parquet", None), ("x.nc", "t"), ("x.h5", "t"), ("x.zarr", "t")]:
        np.testing.assert_array_equal(fh.load(f"s3://lab/data/in/{path}", device=pool, name=name).numpy(), small)
    np.testing.assert_array_equal(fh.load("in/x.npy", device=TASK_1, mmap=True).numpy(), small)
    for path in ("in/x.nc", "in/x.zarr"):
        found = fh.open_dataset(path, device=pool)
        xr.testing.assert_identical(found.copy(data={"t": found.t.data.numpy()}), dataset)
    assert fh.glob("in/*.n*", device=pool) == ["in/x.nc", "in/x.npy"]
    assert fh.glob("s3://lab/data/in/x.[pz]*", device=TASK_0) == [
        "s3://lab/data/in/x.parquet",
        "s3://lab/data/in/x.zarr",
    ]


def test_saves_replace_what_was_there(s3, pool, tmp_path):
    s3.put_object(Bucket="lab", Key="data/out/x.zarr.farhand-drafts/killed/c/0/0", Body=b"litter")
    for place, array, chunks in [(pool, X, ["c/0/0", "c/1/0"]), (TASK_1, X[:2], ["c/0/0"])]:
        fh.save("out/x.npy", x := fh.asarray(array, device=place))
        np.testing.assert_array_equal(np.load(io.BytesIO(get(s3, "data/out/x.npy"))), array)
        fh.save("out/x.zarr", x)
        assert keys(s3, "data/out/x.z") == [f"data/out/x.zarr/{key}" for key in (*chunks, "zarr.json")]
        for key in keys(s3, "data/out/x.z"):
            (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / key).write_bytes(get(s3, key))
        np.testing.assert_array_equal(zarr.open_array(tmp_path / "data/out/x.zarr")[...], array)


def test_a_save_that_stops_half_way_leaves_no_mixture(s3, pool):
    def fail_the_second_copy():
        def cp_file(source, target):
            if target.endswith("c/1/0"):
                store.cp_file = copy
                raise ConnectionError("the link broke")
            return copy(source, target)

        store = fsspec.filesystem("s3", use_listings_cache=False)
        copy, store.cp_file = store.cp_file, cp_file

    fh.save("half.zarr", x := fh.asarray(X, device=TASK_0))
    fh.call(fail_the_second_copy, device=TASK_0)
    with pytest.raises(errors.FailedPreconditionError, match=r"half\.zarr.*the link broke.*endpoint"):
        fh.save("half.zarr", -x)
    with pytest.raises(errors.DataLossError, match="a save that has not finished"):
        fh.load("half.zarr", device=pool)
    fh.save("half.zarr", -x)
    np.testing.assert_array_equal(fh.load("half.zarr", device=pool).numpy(), -X)


def test_a_pool_that_loses_tasks_finishes_its_save_and_reads_again(s3):
    def die_in_mid_copy():
        def cp_file(source, target):
            copy(source, target)
            os.kill(os.getpid(), signal.SIGKILL)

        store = fsspec.filesystem("s3", use_listings_cache=False)
        copy, store.cp_file = store.cp_file, cp_file

    with fh.LocalCluster({"worker": 3}, data_dirs=["s3://lab/data"]) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool()
        fh.save("lost.zarr", fh.asarray(X, device=pool))
        fh.save("changed.npy", old := fh.load("lost.zarr", device=pool))
        fh.call(die_in_mid_copy, device=TASK_0)
        fh.save("lost.zarr", -old)
        new, changed = fh.load("lost.zarr", device=pool), fh.load("changed.npy", device=pool)
        assert TASK_0 not in pool.tasks and not keys(s3, "data/lost.zarr.")
        s3.put_object(Bucket="lab", Key="data/changed.npy", Body=get(s3, "data/changed.npy")[:-8] + bytes(8))
        pool.settle()
        cluster.kill(TASK_1)
        np.testing.assert_array_equal(old.numpy(), X)
        np.testing.assert_array_equal(new.numpy(), -X)
        with pytest.raises(errors.DataLossError, match=r"changed\.npy' has changed since"):
            changed.numpy()


def test_small_chunks_are_asked_for_together(s3, pool, tmp_path):
    def hold_each_until_all_are_asked():
        def cat_file(url, **span):
            if "/many.zarr/c/" in url:
                gate.wait(20)
            return cat(url, **span)

        store, gate = fsspec.filesystem("s3", use_listings_cache=False), threading.Barrier(4)
        cat, store.cat_file = store.cat_file, cat_file

    zarr.create_array(tmp_path / "many.zarr", data=X[:8], chunks=(2, 1000))
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        s3.put_object(Bucket="lab", Key=f"data/{path.relative_to(tmp_path)}", Body=path.read_bytes())
    fh.call(hold_each_until_all_are_asked, device=TASK_1)
    np.testing.assert_array_equal(fh.load("many.zarr", device=TASK_1).numpy(), X[:8])


def test_the_prefix_bounds_every_path(s3, pool, data):
    s3.put_object(Bucket="lab", Key="data-more/x.npy", Body=b"secret")
    for path in ("s3://lab/data-more/x.npy", "../data-more/x.npy", "s3://lab/data/../x", "s3://other/x", "memory://x"):
        for use in (fh.load, fh.glob, lambda path, device: fh.save(path, fh.ones(3, device=device))):
            with pytest.raises(errors.PermissionDeniedError, match=r"s3://lab/data.*--data-dir"):
                use(path, device=pool)
    with pytest.raises(errors.NotFoundError, match=r"absent\.npy"):
        fh.load("absent.npy", device=pool)
    fh.save(data / "x.npy", fh.ones(3, device=pool))
    assert np.load(data / "x.npy").tolist() == [1, 1, 1]
