"""Times a pool's loads and saves beside the formats' own libraries in one process, on the same files."""

import argparse
import os
import tempfile
import time

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr

import farhand as fh


def quickest(work, repeats):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][...]


def read_parquet(path):
    return np.column_stack([column.to_numpy() for column in pq.read_table(path).columns])


def save_and_sync(path, array):
    with open(path, "wb") as file:
        np.save(file, array)
        file.flush()
        os.fsync(file.fileno())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=512, help="each takes 256 KiB")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    array = np.random.default_rng(0).normal(280, 5, (options.days, 256, 256)).round(1).astype("f4")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        np.save("x.npy", array)
        zarr.create_array("days.zarr", data=array, chunks=(10, 256, 256))
        zarr.create_array("pixels.zarr", data=array, chunks=(options.days, 32, 32))
        with h5py.File("x.h5", "w") as file:
            file.create_dataset("x", data=array, chunks=(10, 128, 128), compression=1, shuffle=True)
        pq.write_table(pa.table({str(k): x for k, x in enumerate(array.reshape(16, -1))}), "x.parquet", 1 << 18)
        with fh.LocalCluster({"worker": options.workers}, data_dirs=[folder]) as cluster, fh.connect(cluster) as ctx:
            pool = ctx.pool()
            x = fh.load("x.npy", device=pool)
            cases = {
                "load .npy": (lambda: fh.load("x.npy", device=pool), lambda: np.load("x.npy")),
                "load Zarr, chunks of days": (
                    lambda: fh.load("days.zarr", device=pool),
                    lambda: zarr.load("days.zarr"),
                ),
                "load Zarr, chunks of pixels": (
                    lambda: fh.load("pixels.zarr", device=pool),
                    lambda: zarr.load("pixels.zarr"),
                ),
                "load HDF5, gzip": (lambda: fh.load("x.h5", device=pool, name="x"), lambda: read_hdf5("x.h5")),
                "load Parquet": (lambda: fh.load("x.parquet", device=pool), lambda: read_parquet("x.parquet")),
                "save .npy": (lambda: fh.save("a.npy", x), lambda: save_and_sync("b.npy", array)),
                "save Zarr": (
                    lambda: fh.save("a.zarr", x),
                    lambda: zarr.create_array("b.zarr", data=array, overwrite=True),
                ),
            }
            print(f"{array.nbytes >> 20} MiB on {options.workers} workers")
            for name, works in cases.items():
                ours, theirs = (quickest(work, options.repeats) for work in works)
                print(f"{name:28} {ours:6.3f} s, the library {theirs:6.3f} s: {theirs / ours:.1f}x")


if __name__ == "__main__":
    main()
