"""Least squares over .npy shards that lie on the workers' disks, by one QR per shard.

    python examples/sharded_qr.py [--megabytes N] [--workers N] [--columns N] [--folder DIR]

A shard is some rows of [A | b]. Its R factor says all that the fit needs to know about those rows, so only small
triangles travel, and the client's memory does not grow with the problem.
"""

import argparse
import math
import resource
import sys
import tempfile
import time

import numpy as np

import farhand as fh

SHARD_BYTES = 32_000_000


def write_shards(devices, megabytes, columns):
    """Draws the data on the workers. Each names its files after itself, since here they share one disk."""
    count = len(devices) * math.ceil(megabytes * 1e6 / SHARD_BYTES / len(devices))
    rows = max(columns + 1, math.ceil(megabytes * 1e6 / count / (8 * (columns + 1))))
    truth = np.linspace(-1, 1, columns)
    for index in range(count):
        device = devices[index % len(devices)]
        shard = fh.random.default_rng(index, device=device).normal(size=(rows, columns + 1))
        shard[:, -1] += shard[:, :-1] @ truth
        fh.save(f"task{device.task}-{index:05}.npy", shard)
    return count * rows


def solve(shards):
    # Loading waits for the work queued before it, so all shards are mapped first. The QRs then run side by side.
    mapped = [fh.load(path, device=device, mmap=True) for device, path in shards]
    triangles = [fh.linalg.qr(shard).R for shard in mapped]
    r = fh.linalg.qr(fh.concat(triangles)).R
    return fh.linalg.solve(r[:-1, :-1], r[:-1, -1]).numpy()


def solve_with_numpy(folder, paths):
    """The reference: NumPy's own lstsq on the whole problem. It runs on a worker, since it needs all of the data."""
    table = np.concatenate([np.load(f"{folder}/{path}", mmap_mode="r") for path in paths])
    return np.linalg.lstsq(table[:, :-1], table[:, -1])[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=8, help="the size of the problem")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--columns", type=int, default=31)
    parser.add_argument("--folder", help="where to put the shards, which are removed afterwards")
    options = parser.parse_args()
    if min(options.megabytes, options.workers, options.columns) <= 0:
        parser.error("the size, the workers and the columns must all be positive")

    with (
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
        fh.LocalCluster({"worker": options.workers}, data_dirs=[folder]) as cluster,
        fh.connect(cluster) as ctx,
    ):
        devices = ctx.devices("/job:worker")
        rows = write_shards(devices, options.megabytes, options.columns)
        start = time.perf_counter()
        shards = [(device, path) for device in devices for path in fh.glob(f"task{device.task}-*.npy", device=device)]
        fit = solve(shards)
        seconds = time.perf_counter() - start
        reference = fh.call(solve_with_numpy, folder, [path for _, path in shards], device=devices[0]).numpy()

    np.testing.assert_allclose(fit, reference, atol=1e-9)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{rows:,} rows in {len(shards)} shards, solved in {seconds:.1f} s with a client peak of {peak:.0f} MiB")
    print(f"The largest difference from numpy.linalg.lstsq is {np.abs(fit - reference).max():.1e}")


if __name__ == "__main__":
    main()
