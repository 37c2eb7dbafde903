"""Checks what pools promise of speed, memory and scale, printing each figure beside its target. Exits with 1 on a miss.

    python benchmarks/pools.py [speed] [large] [wide]

It needs Linux, two cores with nothing else to do, and for `large` 8 GB of memory.
"""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from pool_jobs import JOBS, Make
from scaling import MIB, Line, task

import farhand as fh

FEW, MANY = 2, 32
ROWS, COLUMNS = 5_000_000, 50  # 2 GB.
LIMIT = 1800 * MIB


def maker(place: Callable[[Any], Any], shrink: int = 1) -> Make:
    random = np.random.default_rng(0)
    return lambda rows, *rest: place(random.random((max(rows // shrink, 100), *rest)))


def on(device: Any, job: Any, shrink: int = 1) -> Callable[[], Any]:
    """The job on farhand, once its answer has been checked against NumPy's."""
    run = job(fh, maker(functools.partial(fh.asarray, device=device), shrink))
    np.testing.assert_allclose(run().numpy(), job(np, maker(np.asarray, shrink))(), rtol=1e-7, atol=1e-9)
    return lambda: run().numpy()


def seconds(run: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> float:
    began = clock()
    run()
    return clock() - began


def speed() -> Iterator[Line]:
    with fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        for job in JOBS:
            runs = on(task(0), job), on(ctx.pool(), job)
            one, both = map(median, zip(*[list(map(seconds, runs)) for _ in range(3)], strict=True))
            yield Line(f"{job.__name__}: pool against one task", one / both, 1, f"{both:.3f} s, {one:.3f} s", True)


def large() -> Iterator[Line]:
    os.environ["SCIPY_ARRAY_API"] = "1"
    import sklearn
    from sklearn.decomposition import PCA

    with fh.LocalCluster({"worker": 4}, memory_limit=LIMIT) as cluster, fh.connect(cluster) as ctx:
        pool, began = ctx.pool(gather_bytes=MIB), time.perf_counter()
        scales, weights = np.linspace(1, 3, COLUMNS), np.linspace(-1, 1, COLUMNS)
        x = fh.random.default_rng(0, device=pool).normal(size=(ROWS, COLUMNS)) * scales
        with sklearn.config_context(array_api_dispatch=True):
            variances = PCA(3, svd_solver="full").fit(x).explained_variance_.numpy()
        np.testing.assert_allclose(variances, scales[:-4:-1] ** 2, rtol=0.01)
        x = (x - x.mean(axis=0)) / x.std(axis=0)
        np.testing.assert_allclose(fh.linalg.lstsq(x, x @ weights)[0].numpy(), weights, atol=1e-9)
        u, s, vt = fh.linalg.svd(x, full_matrices=False)
        np.testing.assert_allclose((u[::100_000] * s @ vt).numpy(), x[::100_000].numpy(), atol=1e-9)
        column = fh.sort(x[:, 0])
        assert fh.all(column[1:] >= column[:-1]).item() and abs(column[ROWS // 2].item()) < 0.01
        detail = f"{time.perf_counter() - began:.0f} s in all; gathers of at most 1 MiB: {pool.stats().gathers}"
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    yield Line("client's peak MiB, for a 2 GB matrix", int(status["VmHWM"].split()[0]) / 1024, 150, detail)


def client_cost(ctx: fh.Context, pool: fh.Pool) -> float:
    """The client's processor time for one op, on all its threads, in microseconds."""

    def chain() -> None:
        y = x
        for _ in range(1000):
            y = y + 1.0
        ctx.sync()

    x = fh.ones(8192, device=pool)
    return median(seconds(chain, time.process_time) for _ in range(3)) * 1000


def wide() -> Iterator[Line]:
    with fh.LocalCluster({"few": FEW, "rest": MANY - FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        for job in JOBS:
            on(ctx.pool("", split_bytes=1024), job, shrink=200)
        few, many, fine = (
            client_cost(ctx, ctx.pool(pattern, blocks=blocks, split_bytes=0))
            for pattern, blocks in (("/job:few", 64), ("", 64), ("/job:few", 4096))
        )
    yield Line(f"client's cost: {MANY} tasks against {FEW}", many / few, MANY / FEW, f"{many:.0f} us, {few:.0f} us")
    yield Line("client's cost: 4,096 blocks against 64", fine / few, 1.2, f"{fine:.0f} us, {few:.0f} us")


def report(description: str, *measures: Callable[[], Iterator[Line]]) -> None:
    """Runs those that the command line names."""
    parts = {part.__name__: part for part in measures}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    chosen, met = parser.parse_args().parts or list(parts), True
    if unknown := set(chosen) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for line in (line for name, part in parts.items() if name in chosen for line in part()):
        print(line, flush=True)
        met &= line.met
    sys.exit(not met)


if __name__ == "__main__":
    report(__doc__, large, speed, wide)  # The peak of memory must come first.
