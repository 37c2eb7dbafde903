"""Checks that farhand's costs scale, printing each ratio beside its target. Exits with 1 if one is missed.

    python benchmarks/scaling.py [matmul] [growth] [workers] [idle] [--repeats 3]

Both sides of a ratio are measured in turn in the same run. It needs Linux, and two cores with nothing else to do.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
import psutil
from threadpoolctl import threadpool_limits

import farhand as fh

T = TypeVar("T")
MIB = 1 << 20
FEW, MANY = 2, 32
IDLE_WINDOW_S = 2
# Allocators and thread stacks move a process by this much, so a smaller growth cannot be the base of a ratio.
MEMORY_FLOOR = 4 * MIB
# A virtual machine may give its idle pages back to the host, and then takes ten times as long to touch one. Only the
# larger size would meet such pages, so every trial first touches and frees more than it needs.
TOUCHED_BYTES = 1200 * MIB


class Line(NamedTuple):
    title: str
    value: float
    target: float
    detail: str
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.value >= self.target if self.at_least else self.value <= self.target

    def __str__(self) -> str:
        target = f"{'>=' if self.at_least else '<='} {self.target:g}"
        return f"{self.title:<38}{self.value:7.2f}  {target:<8} {'ok' if self.met else 'MISSED':<7}{self.detail}"


def task(index: int) -> str:
    return f"/job:worker/task:{index}"


@contextmanager
def running(count: int) -> Iterator[tuple[fh.Context, list[int]]]:
    """Gives a context whose single-threaded workers have all answered, and their process ids."""
    with fh.LocalCluster({"worker": count}, threads=1) as cluster, fh.connect(cluster) as ctx:
        fh.fetch([fh.ones(4, device=task(index)) + 1 for index in range(count)])
        yield ctx, [cluster.pid(task(index)) for index in range(count)]


def seconds(work: Callable[..., object], *args: object) -> float:
    started = time.perf_counter()
    work(*args)
    return time.perf_counter() - started


def in_new_process(trial: Callable[..., T], *args: object) -> T:
    """Keeps one trial from reusing the memory, caches and threads that another left behind."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(trial, *args).result()


def matmul(repeats: int) -> Iterator[Line]:
    matrix = np.random.default_rng(0).normal(size=(2048, 2048))
    with running(2) as (ctx, _), threadpool_limits(1):
        first, second = (fh.asarray(matrix, device=task(index)) for index in range(2))

        def square(*tensors: fh.Tensor) -> list[fh.Tensor]:
            products = [tensor @ tensor for tensor in tensors]
            ctx.sync()
            return products

        np.testing.assert_allclose(square(first, second)[0].numpy(), matrix @ matrix, atol=1e-9)
        works = (np.matmul, matrix, matrix), (square, first), (square, first, first), (square, first, second)
        rounds = [[seconds(*work) for work in works] for _ in range(3 * repeats)]
    local, remote, on_one, on_two = map(median, zip(*rounds, strict=True))
    yield Line("matmul, remote / local time", remote / local, 1.05, f"{remote:.3f} s / {local:.3f} s")
    yield Line("two matmuls, one worker / two", on_one / on_two, 1.8, f"{on_one:.3f} s / {on_two:.3f} s", at_least=True)


def add_ones(x: fh.Tensor, count: int) -> fh.Tensor:
    for _ in range(count):
        x = x + 1.0
    return x


def run_ops(count: int) -> None:
    assert add_ones(fh.zeros(4, device=task(0)), count).numpy()[0] == count


def hold_handles(count: int) -> None:
    zeros = fh.zeros(4, device=task(0))
    held = [zeros + 1.0 for _ in range(count)]
    assert held[-1].numpy()[0] == 1


def move_bytes(count: int) -> None:
    returned = fh.asarray(np.ones(count, np.uint8), device=task(0)).numpy()
    assert returned[::4096].all()


def trace_graph(count: int) -> None:
    assert fh.function(add_ones)(fh.zeros(4, device=task(0)), count).numpy()[0] == count


GROWTH = {
    "ops": (run_ops, 10_000),
    "live handles": (hold_handles, 10_000),
    # Above 32 MiB glibc maps every block afresh, so that both sizes pay for their pages.
    "bytes": (move_bytes, 40 * MIB),
    "graph size": (trace_graph, 1_000),
}


def peak_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def growth_trial(work: Callable[[int], None], size: int) -> tuple[float, int]:
    """Returns the time, and how far the client's and the worker's peak resident sizes rose between them."""
    with running(1) as (_, workers):
        work(100)
        np.ones(TOUCHED_BYTES, np.uint8)
        pids = [os.getpid(), *workers]
        for pid in pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")  # The peak starts again from the present size.
        before = sum(map(peak_bytes, pids))
        return seconds(work, size), sum(map(peak_bytes, pids)) - before


def growth(repeats: int) -> Iterator[Line]:
    for name, (work, size) in GROWTH.items():
        rounds = [
            (*in_new_process(growth_trial, work, size), *in_new_process(growth_trial, work, 10 * size))
            for _ in range(repeats)
        ]
        small_s, small_bytes, large_s, large_bytes = map(median, zip(*rounds, strict=True))
        yield Line(f"10x {name}, time", large_s / small_s, 12, f"{large_s:.3f} s / {small_s:.3f} s")
        detail = f"{large_bytes / MIB:.1f} MiB / {small_bytes / MIB:.1f} MiB"
        if small_bytes < MEMORY_FLOOR:
            detail += f", counted as {MEMORY_FLOOR // MIB}"
        yield Line(f"10x {name}, memory", large_bytes / max(small_bytes, MEMORY_FLOOR), 12, detail)


def op_costs(count: int) -> tuple[float, float]:
    """Returns the microseconds for an op in a chain, and for an op that is fetched, among that many workers."""
    with running(count):
        zeros, length = fh.zeros(4, device=task(0)), 10_000
        chained = median(seconds(run_ops, length) for _ in range(5)) / length
        fetched = median(seconds(lambda: (zeros + 1.0).numpy()) for _ in range(1_000))
    return chained * 1e6, fetched * 1e6


def workers(repeats: int) -> Iterator[Line]:
    rounds = [(*in_new_process(op_costs, FEW), *in_new_process(op_costs, MANY)) for _ in range(repeats)]
    costs = [median(column) for column in zip(*rounds, strict=True)]
    for name, few, many in zip(("chained op", "round trip"), costs[:2], costs[2:], strict=True):
        yield Line(f"{name}, {MANY} workers / {FEW}", many / few, 1.2, f"{many:.1f} us / {few:.1f} us")


def idle(repeats: int) -> Iterator[Line]:
    with running(MANY) as (_, pids):
        processes = [psutil.Process(pid) for pid in (os.getpid(), *pids)]

        def cpu_seconds() -> float:
            return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

        time.sleep(1)
        # One long window, since the median of short ones would miss work that comes every few seconds.
        before = cpu_seconds()
        window = seconds(time.sleep, IDLE_WINDOW_S * repeats)
        share = (cpu_seconds() - before) / window
        resident = max(process.memory_info().rss for process in processes[1:])
    yield Line("idle cluster, % of one core", 100 * share, 10, f"{MANY} workers and the client, over {window:.0f} s")
    yield Line("idle worker, resident MiB", resident / MIB, 60, f"the largest of {MANY}")


SECTIONS = {section.__name__: section for section in (matmul, growth, workers, idle)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(SECTIONS)}")
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    all_met = True
    for name in options.sections or SECTIONS:
        for line in SECTIONS[name](options.repeats):
            print(line, flush=True)
            all_met &= line.met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
