"""Measures what an op, a task and a byte cost a pool, and estimates from that where its limits lie up to 1,000 tasks.

    python benchmarks/costs.py

The costs are processor times, so tasks that share cores do not distort them much. Shared memory is off, as between
hosts. It needs Linux.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from statistics import median
from typing import Any, NamedTuple

from report import number, table
from scaling import MIB

import farhand as fh

FEW, MANY = 4, 16
SMALL, LARGE = 8192, 32 * MIB  # Elements.
ESTIMATED = (10, 100, 1000)
LINK_BYTES_S = 10e9 / 8
GIB = 1024 * MIB


class Cost(NamedTuple):
    """Processor seconds, on all threads."""

    client: float
    task: float  # The mean.


class Costs(NamedTuple):
    """Seconds."""

    client_op: float
    client_op_task: float  # What each task adds to it.
    task_op: float
    task_sum: float  # On MANY tasks.
    sum_power: float  # Of the number of tasks, with which that grows.
    computed_byte: float
    moved_byte: float

    def client(self, tasks: int) -> float:
        return self.client_op + self.client_op_task * tasks


def processor_seconds(pid: int) -> float:
    return time.clock_gettime(~pid << 3 | 2)  # Linux's clock for that process. /proc counts only in hundredths.


def cost(ctx: fh.Context, pids: list[int], step: Callable[[], Any], count: int) -> Cost:
    def once() -> Cost:
        before = Cost(time.process_time(), sum(map(processor_seconds, pids)))
        for _ in range(count):
            held = step()  # Alive until it has been made, so that no task can skip it.
            if count < 100:
                ctx.sync()
        ctx.sync()
        del held
        client, tasks = time.process_time() - before.client, sum(map(processor_seconds, pids)) - before.task
        return Cost(client / count, tasks / len(pids) / count)

    once()
    return Cost(*map(median, zip(*[once() for _ in range(3)], strict=True)))


def small_ops(tasks: int) -> tuple[Cost, Cost]:
    """An elementwise op, and a sum over all the tasks."""
    with fh.LocalCluster({"worker": tasks}, threads=1) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(split_bytes=0)
        x, pids = fh.ones(SMALL, device=pool), list(map(cluster.pid, pool.tasks))
        return cost(ctx, pids, lambda: x + 1.0, 1000), cost(ctx, pids, x.sum, 100)


def large_ops() -> tuple[float, float]:
    """A task's seconds for each byte that it adds to, and for each that it both sends and receives."""
    with fh.LocalCluster({"worker": 2}, threads=1) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(tolerate=0)
        x, pids = fh.ones((math.isqrt(LARGE),) * 2, device=pool), list(map(cluster.pid, pool.tasks))
        added, turned = cost(ctx, pids, lambda: x + 1.0, 2), cost(ctx, pids, lambda: fh.resplit(x, 1), 2)
        return added.task / (x.nbytes / 2), turned.task / (x.nbytes / 4)


def measure() -> Costs:
    (few_op, few_sum), (many_op, many_sum) = small_ops(FEW), small_ops(MANY)
    per_task = (many_op.client - few_op.client) / (MANY - FEW)
    power = math.log(many_sum.task / few_sum.task, MANY / FEW)
    return Costs(few_op.client - FEW * per_task, per_task, many_op.task, many_sum.task, power, *large_ops())


def markdown(costs: Costs) -> str:
    measured = {
        "The client, for an op": f"{number(costs.client_op * 1e6)} µs",
        "The client, for an op and a task": f"{number(costs.client_op_task * 1e6)} µs",
        "A task, for a small op": f"{number(costs.task_op * 1e6)} µs",
        f"A task, for a small sum over {MANY} tasks": f"{number(costs.task_sum * 1e6)} µs",
        f"The power of the number of tasks with which that grows, from {FEW} to {MANY}": f"{costs.sum_power:.2f}",
        "A task, for a byte of an elementwise op": f"{number(costs.computed_byte * 1e9)} ns",
        "A task, for a byte out and a byte in of an all-to-all": f"{number(costs.moved_byte * 1e9)} ns",
    }

    def exchange(tasks: int, seconds_a_byte: float) -> float:
        return GIB * (1 - 1 / tasks) * seconds_a_byte

    estimated: dict[str, Callable[[int], float]] = {
        "Ops a second that the client can issue": lambda n: 1 / costs.client(n),
        "MiB a task, below which the client is the limit": lambda n: (
            max(costs.client(n) - costs.task_op, 0) / costs.computed_byte / MIB
        ),
        "Milliseconds for a small sum, besides latency": lambda n: costs.task_sum * (n / MANY) ** costs.sum_power * 1e3,
        "Seconds of a core for an all-to-all of 1 GiB a task": lambda n: exchange(n, costs.moved_byte),
        "Seconds of a 10 Gbit/s link for it": lambda n: exchange(n, 1 / LINK_BYTES_S),
        "Elementwise ops between all-to-alls, below which moving is the limit": lambda n: (
            exchange(n, max(costs.moved_byte, 1 / LINK_BYTES_S)) / (GIB * costs.computed_byte)
        ),
    }
    rows = [[title, *(number(estimate(tasks)) for tasks in ESTIMATED)] for title, estimate in estimated.items()]
    return "\n\n".join(
        [
            table(["Processor time of", "Measured"], list(map(list, measured.items()))),
            table(["Estimate", *(f"{tasks:,} tasks" for tasks in ESTIMATED)], rows),
        ]
    )


if __name__ == "__main__":
    os.environ["FARHAND_SHARED_MEMORY"] = "0"
    print(markdown(measure()))
