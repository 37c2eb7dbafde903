"""Checks that 1,000 one-row writes into a 100 MB remote tensor are quicker than 20 copies of it. Exits with 1 if not.

    python benchmarks/row_writes.py

A copy is `x * 1.0` on the worker, since `asarray(x, copy=True)` shares the value until one side is written to.
Each time is the median of several rounds, and includes waiting for the worker to finish.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np

import farhand as fh

SHAPE = (12_500, 1_000)  # 100 MB of float64.
WRITES, COPIES, ROUNDS = 1_000, 20, 5
STRIDE = SHAPE[0] // WRITES


def seconds(ctx: fh.Context, work: Callable[[], None]) -> float:
    ctx.sync()
    started = time.perf_counter()
    work()
    ctx.sync()
    return time.perf_counter() - started


def main() -> int:
    with fh.LocalCluster({"worker": 1}) as cluster, fh.connect(cluster) as ctx:
        x = fh.ones(SHAPE, device="/job:worker/task:0")

        def write() -> None:
            for number in range(WRITES):
                x[number * STRIDE] = np.full(SHAPE[1], float(number))

        def copy() -> None:
            for _ in range(COPIES):
                kept = x * 1.0  # A result that is dropped before it is computed is never stored.
                ctx.sync()
                del kept

        rounds = [(seconds(ctx, write), seconds(ctx, copy)) for _ in range(ROUNDS)]
        expected = np.ones(SHAPE[0])
        expected[: WRITES * STRIDE : STRIDE] = np.arange(WRITES)
        if not np.array_equal(fh.mean(x, axis=1).numpy(), expected):
            sys.exit("the writes gave a wrong value")

    writes, copies = map(statistics.median, zip(*rounds, strict=True))
    print(f"{WRITES:,} one-row writes: {writes * 1e3:.0f} ms")
    print(f"{COPIES} copies: {copies * 1e3:.0f} ms")
    print(f"Ratio: {writes / copies:.2f}, {'under' if writes < copies else 'NOT under'} the limit of 1")
    return 0 if writes < copies else 1


if __name__ == "__main__":
    sys.exit(main())
