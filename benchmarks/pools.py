"""Checks what pools promise of speed, memory and scale, printing each figure beside its target. Exits with 1 on a miss.

    python benchmarks/pools.py [large] [speed] [memory] [growth] [wide]

It needs Linux, two cores with nothing else to do, and for `large` 8 GB of memory.
"""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from libraries import Farhand, NumPy
from pool_jobs import ITERATIVE, JOBS, Job, Setting, check, formula, prepared
from scaling import MIB, Line, peak_bytes, task

import farhand as fh

FEW, MANY = 2, 32
ROWS, COLUMNS = 5_000_000, 50  # 2 GB.
LIMIT = 1800 * MIB


def on(device: Any, job: Job, data: float = 1, steps: float = 1) -> Callable[[], Any]:
    """The job on farhand, once its answer has been checked against NumPy's."""
    run, reference = (prepared(job, Setting(library, data, steps)) for library in (Farhand(device), NumPy()))
    check(run(), reference())
    return run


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


def memory() -> Iterator[Line]:
    with fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(tolerate=0)
        on(pool, formula, data=0.02)  # The workers load their code.
        pool.settle()
        pids = list(map(cluster.pid, pool.tasks))
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again from the present size.
        before, setting = sum(map(peak_bytes, pids)), Setting(Farhand(pool))
        check(prepared(formula, setting)(), prepared(formula, Setting(NumPy()))())
        rise = sum(map(peak_bytes, pids)) - before
    detail = f"{rise / MIB:.0f} MiB, {setting.input_bytes / MIB:.0f} MiB"
    yield Line("formula: workers' memory against inputs", rise / setting.input_bytes, 1.3, detail)


def growth() -> Iterator[Line]:
    """The target is NumPy's own growth where that is more, as when the smaller size fits the cache."""
    cases = [(job, "data", (1, 1)) for job in JOBS] + [(job, "steps", (0.1, 10)) for job in ITERATIVE]
    with fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        for job, what, larger in cases:
            runs = [on(ctx.pool(), job, *scale) for scale in ((0.1, 1), larger)]
            runs += [prepared(job, Setting(NumPy(), *scale)) for scale in ((0.1, 1), larger)]
            small, big, numpy_small, numpy_big = (median(seconds(run) for _ in range(3)) for run in runs)
            detail = f"{big:.3f} s, {small:.3f} s; NumPy grows {numpy_big / numpy_small:.1f} times"
            yield Line(
                f"{job.__name__}: 10x the {what}", big / small, max(12, round(numpy_big / numpy_small, 1)), detail
            )


def large() -> Iterator[Line]:
    os.environ["SCIPY_ARRAY_API"] = "1"
    sys.modules["pandas"] = None  # Where it is installed, scikit-learn loads it and pyarrow, which take 58 MiB.
    import sklearn
    from sklearn.decomposition import PCA

    del sys.modules["pandas"]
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
            on(ctx.pool("", split_bytes=1024), job, data=0.005, steps=0.2)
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
    report(__doc__, large, speed, memory, growth, wide)  # The peak of memory must come first.
