"""Checks that client and worker memory stay flat over a million mixed ops. Exits with 1 if they do not.

    python benchmarks/flat_memory.py [--ops N]

Shapes and scalars keep changing, so that every cache fills and turns over. The first third of the run is left for that.
A process is flat if its peak resident size in the last third is within a tolerance of its peak in the middle third.
"""

from __future__ import annotations

import argparse
import sys
import time

import numpy as np
import psutil

import farhand as fh

FIRST, SECOND = TASKS = "/job:worker/task:0", "/job:worker/task:1"
MIB = 1 << 20
SAMPLES = 60
TOLERANCE = 4 * MIB  # At a million ops, a leak of 13 bytes an op exceeds it.


def step(number: int, base: fh.Tensor, count: fh.Variable, table: fh.Variable) -> None:
    """Issues a few ops of each kind, and drops their results."""
    rows, columns = 1 + number % 97, 1 + number % 101
    x = fh.full((rows, columns), number * 0.5, device=FIRST)
    x = x * 2.0 + number
    x[0, number % columns] = -1.0
    row = fh.sum(x.T, axis=1) + base[:columns]
    moved = row.to_device(SECOND) - np.full(columns, 1.0)
    table.scatter_add(number % 16, fh.max(moved))
    count.assign_add(1)
    if number % 50 == 0:
        expected = np.full(columns, 2.0 * number * rows) + np.arange(columns) - 1
        expected[number % columns] -= 2 * number + 1
        fetched, steps = fh.fetch((moved, count))
        if not np.array_equal(fetched, expected) or steps != number:
            sys.exit(f"step {number} gave a wrong value")
    if number % 500 == 0:
        # Large enough to travel in chunks: up, across and down.
        large = np.arange(40_000 + number % 1001)
        if not np.array_equal(fh.asarray(large, device=FIRST).to_device(SECOND).numpy(), large):
            sys.exit(f"step {number} gave a wrong copy")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ops", type=int, default=1_000_000, help="how many ops the workers run, at least")
    wanted = parser.parse_args().ops

    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        processes = {"client": psutil.Process(), **{task: psutil.Process(cluster.pid(task)) for task in TASKS}}
        resident: dict[str, list[int]] = {name: [] for name in processes}
        base = fh.arange(101.0, device=FIRST)
        count, table = fh.Variable(0, device=SECOND), fh.Variable(np.zeros(16), device=SECOND)
        held_before = [ctx.stats(task).live_tensors for task in TASKS]
        started, steps, ops = time.perf_counter(), 0, 0
        for sample in range(1, SAMPLES + 1):
            while ops < wanted * sample / SAMPLES:
                for _ in range(200):
                    steps += 1
                    step(steps, base, count, table)
                ops = sum(ctx.stats(task).ops_run for task in TASKS)
            for name, process in processes.items():
                resident[name].append(process.memory_info().rss)
        seconds = time.perf_counter() - started
        held_after = [ctx.stats(task).live_tensors for task in TASKS]

    print(f"{ops:,} ops and {steps:,} copies between workers in {seconds:.0f} s\n")
    print(f"{'Peak RSS, MiB':<20}{'first third':>14}{'middle third':>14}{'last third':>14}{'growth':>10}")
    third, flat = SAMPLES // 3, held_after == held_before
    for name, sizes in resident.items():
        peaks = [max(sizes[start : start + third]) for start in range(0, SAMPLES, third)]
        growth = peaks[2] - peaks[1]
        flat &= growth <= TOLERANCE
        print(f"{name:<20}{''.join(f'{peak / MIB:14.1f}' for peak in peaks)}{growth / MIB:+10.1f}")
    print(f"\nTensors on the workers: {held_before} before, {held_after} after")
    print("Flat" if flat else f"Not flat: tensors were left behind, or growth passed {TOLERANCE // MIB} MiB")
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
