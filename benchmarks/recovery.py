"""Checks what a pool's recovery costs, printing each figure beside its target. Exits with 1 on a miss.

    python benchmarks/recovery.py [jobs] [stencil] [kill] [loop]

It needs Linux, two cores with nothing else to do, and about a quarter of an hour.
"""

from __future__ import annotations

import itertools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any
from unittest import mock

import numpy as np
from pool_jobs import JOBS
from pools import FEW, on, report, seconds
from scaling import Line, task

import farhand as fh

SIDE = 4000


def status_mib(pid: int, figure: str) -> float:
    status = dict(line.split(":") for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status[figure].split()[0]) / 1024


def relax(grid: Any) -> None:
    grid[1:-1, 1:-1] = (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2]) / 4


def plate(pool: fh.Pool) -> Any:
    return fh.asarray(np.random.default_rng(0).random((SIDE, SIDE)), device=pool)


def jobs() -> Iterator[Line]:
    ratios = []
    with fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        for job in JOBS:
            runs = on(ctx.pool(tolerate=0), job), on(ctx.pool(), job)
            bare, protected = map(median, zip(*[list(map(seconds, runs)) for _ in range(5)], strict=True))
            ratios.append(protected / bare)
        yield Line(
            "jobs: tolerate=1 against 0", geometric_mean(ratios), 1.1, f"{ctx.pool().stats().snapshots} snapshots"
        )


def stencil() -> Iterator[Line]:
    """The two take turns, on clusters of their own, so that the machine's drift falls on both."""
    with (
        mock.patch.dict(os.environ, FARHAND_SHARED_MEMORY="0"),
        fh.LocalCluster({"worker": FEW}, threads=1) as first,
        fh.LocalCluster({"worker": FEW}, threads=1) as second,
        fh.connect(first) as bare,
        fh.connect(second) as protected,
    ):
        pools, spent = [bare.pool(tolerate=0), protected.pool()], [0.0, 0.0]
        grids = list(map(plate, pools))
        while spent[1] < 60:
            for index, (pool, grid) in enumerate(zip(pools, grids, strict=True)):
                pool.settle()
                began = time.perf_counter()
                for _ in range(50):
                    relax(grid)
                pool.settle()
                spent[index] += time.perf_counter() - began
        peaks = [max(status_mib(x.pid(task(index)), "VmHWM") for index in range(FEW)) for x in (first, second)]
        detail = f"{pools[1].stats().snapshots} snapshots; a worker's peak {peaks[1]:.0f} MiB against {peaks[0]:.0f}"
    yield Line("60 s stencil without shared memory: tolerate=1 against 0", spent[1] / spent[0], 1.25, detail)


def kill() -> Iterator[Line]:
    for length in (30, 300):
        with fh.LocalCluster({"worker": 3}, threads=1) as cluster, fh.connect(cluster) as ctx:
            grid, end = plate(pool := ctx.pool()), time.monotonic() + length
            while time.monotonic() < end:
                relax(grid)
                before = grid[SIDE // 2, 9].item()
            began = time.perf_counter()
            cluster.kill(task(1))
            assert grid[SIDE // 2, 9].item() == before
            took, detail = time.perf_counter() - began, f"{pool.stats().ops_replayed} ops replayed"
        yield Line(f"seconds to be back after a kill, {length} s into a stencil", took, 10, detail)


def loop() -> Iterator[Line]:
    with fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        x, sizes = fh.zeros(256, device=(pool := ctx.pool(split_bytes=0))), []
        pids = [os.getpid(), *(cluster.pid(task(index)) for index in range(FEW))]
        for _ in range(10):
            for _ in itertools.repeat(None, 100_000):
                x = x + 1.0
            assert x[0].item() == 100_000 * (len(sizes) + 1)
            sizes.append([status_mib(pid, "VmRSS") for pid in pids])
        early, late = np.max(sizes[:4], axis=0), np.max(sizes[6:], axis=0)
        detail = f"client {late[0]:.0f} MiB, workers {max(late[1:]):.0f}; {pool.stats().snapshots} snapshots"
    yield Line("memory late against early in a million ops", max(late / early), 1.1, detail)


if __name__ == "__main__":
    logging.getLogger("farhand.client").setLevel(logging.ERROR)
    report(__doc__, jobs, stencil, kill, loop)
