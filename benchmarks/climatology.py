"""Times examples/climatology.py's analysis, from files to files, on a pool and on Dask. Exits with 1 on a miss.

    python benchmarks/climatology.py [--peer dask=PYTHON] [--years 8] [--degrees 1] [--rounds 3]

Each has two worker processes of one thread, runs the same xarray code on the same Zarr store, and writes with the same
codecs. Dask's interpreter needs xarray and zarr, and uses flox and bottleneck if it has them. The times leave out
starting the workers, and a first run on a small store that loads their code. It needs Linux and 8 GB of memory.
"""

from __future__ import annotations

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import confine
import numpy as np
import xarray as xr
import zarr

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples" / "climatology.py"))
make_record, departures, products = (EXAMPLE[name] for name in ("make_record", "departures", "products"))
RESULTS = ("normal", "smoothed", "global")
DASK_DAYS = 256  # To a chunk.
LIMIT_S = 900


def on_farhand(folder: Path) -> Callable[[str], None]:
    import farhand as fh

    pool = fh.connect(fh.LocalCluster({"worker": 2}, threads=1, data_dirs=[folder])).pool()

    def run(store: str) -> None:
        for name, result in products(*departures(fh.open_dataset(store, device=pool).temperature)).items():
            fh.save(f"farhand-{name}.zarr", result.data)

    return run


def on_dask(folder: Path) -> Callable[[str], None]:
    if not confine.is_confined():
        sys.exit("Dask runs only inside the namespaces that this script makes.")
    from systems.dask import Cluster

    client = Cluster().client
    xr.set_options(use_bottleneck=True)
    codecs = [zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle"), zarr.codecs.Crc32cCodec()]

    def run(store: str) -> None:
        temperature = xr.open_zarr(folder / store, chunks={"time": DASK_DAYS}, consolidated=False).temperature
        (normal, anomaly), writes = departures(temperature), []
        # Group-by leaves chunks of a few days, and the rolling mean would then take a hundred thousand tasks.
        for name, result in products(normal, anomaly.chunk(time=DASK_DAYS)).items():
            data = result.data.rechunk({0: DASK_DAYS})  # Zarr's chunks must be even.
            target = zarr.create_array(
                folder / f"dask-{name}.zarr",
                shape=data.shape,
                dtype=data.dtype,
                chunks=data.chunksize,
                compressors=codecs,
                overwrite=True,
            )
            writes.append(data.store(target, lock=False, compute=False))
        client.compute(writes, sync=True)  # As one graph, so that what they share is computed once.

    return run


def measure(system: str, folder: Path) -> None:
    """One round, in a process of its own."""
    run = {"farhand": on_farhand, "dask": on_dask}[system](folder)
    run("small.zarr")
    began = time.perf_counter()
    run("daily.zarr")
    (folder / "seconds.json").write_text(json.dumps(time.perf_counter() - began))


def seconds(system: str, python: list[str], folder: Path) -> float:
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TMPDIR": str(folder)}
    command = [*python, __file__, "--measure", system, str(folder)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=LIMIT_S)
    if done.returncode:
        sys.exit(f"{system} failed:\n{done.stderr[-3000:]}")
    return json.loads((folder / "seconds.json").read_text())


def check(folder: Path) -> None:
    for name in RESULTS:
        ours, theirs = (zarr.open_array(folder / f"{system}-{name}.zarr") for system in ("farhand", "dask"))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), name
        for rows in (slice(at, at + DASK_DAYS) for at in range(0, ours.shape[0], DASK_DAYS)):
            np.testing.assert_allclose(ours[rows], theirs[rows], atol=1e-6, err_msg=name)


def main() -> None:
    from compare import machine, peer
    from scaling import Line

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=peer, metavar="dask=PYTHON")
    parser.add_argument("--years", type=int, default=8)
    parser.add_argument("--degrees", type=float, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options, systems = parser.parse_args(), {"farhand": [sys.executable]}
    if min(options.years, options.rounds) < 1 or (options.peer and options.peer[0] != "dask"):
        parser.error("there must be at least one year and one round, and the only peer is dask")
    if options.peer:
        try:
            systems["dask"] = [*confine.prefix(), options.peer[1]]
        except confine.UnavailableError as error:
            parser.error(f"Dask runs in namespaces of its own, which this system does not give: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        make_record(folder / "small.zarr", 1, 30)
        make_record(folder / "daily.zarr", options.years, options.degrees)
        stored = sum(path.stat().st_size for path in (folder / "daily.zarr").rglob("*"))
        print(f"{stored / 1e6:.0f} MB of files, on {machine()}", flush=True)
        rounds = [[seconds(*system, folder) for system in systems.items()] for _ in range(options.rounds)]
        times = dict(zip(systems, map(median, zip(*rounds, strict=True)), strict=True))
        detail = ", ".join(f"{system} {took:.2f} s" for system, took in times.items())
        if not options.peer:
            return print(detail)
        check(folder)
    print(line := Line("climatology: times as fast as Dask", times["dask"] / times["farhand"], 1, detail, True))
    sys.exit(not line.met)


if __name__ == "__main__":
    measure(sys.argv[2], Path(sys.argv[3])) if sys.argv[1:2] == ["--measure"] else main()
