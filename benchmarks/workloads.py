"""The work that every system is timed on. Each answer is checked, so a system cannot gain by skipping any."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from systems import Handle, System

Figures = dict[str, float]
MIXED_OPS_PER_STEP = 9


class Sizes(NamedTuple):
    repeats: int = 3
    round_trips: int = 150
    short_chain: int = 500
    long_chain: int = 10_000
    hops: int = 100
    mebibytes: int = 256
    train_steps: int = 200


SMOKE = Sizes(repeats=1, round_trips=5, short_chain=30, long_chain=300, hops=6, mebibytes=4, train_steps=5)


def typical_seconds(work: Callable[[], object], repeats: int) -> float:
    def once() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return statistics.median(once() for _ in range(repeats))


def expect(found: Any, wanted: Any) -> None:
    if found != wanted:
        raise AssertionError(f"The system computed {found} where {wanted} is right.")


def first_results(system: System) -> list[Handle]:
    """Has both workers answer, and returns the small array of ones that each then holds."""
    ones = [system.upload(np.ones(4, np.float32), worker) for worker in range(2)]
    for worker, one in enumerate(ones):
        expect(system.download(system.add(one, one, worker, 1))[0], 2)
    return ones


def small_ops(system: System, ones: list[Handle], sizes: Sizes) -> Figures:
    def chain(length: int) -> None:
        expect(system.download(system.add(ones[0], ones[0], 0, length))[0], length + 1)

    def alternate() -> None:
        total = ones[0]
        for hop in range(1, sizes.hops + 1):
            total = system.add(total, ones[hop % 2], hop % 2, 1)
        expect(system.download(total)[0], sizes.hops + 1)

    for _ in range(20):
        chain(1)
    round_trip = typical_seconds(lambda: chain(1), sizes.round_trips)
    # A quick system needs a long chain to be timed at all, and a slow one would take minutes over it.
    probe = min(200, sizes.short_chain)
    is_quick = probe / typical_seconds(lambda: chain(probe), 1) >= 4_000
    length = sizes.long_chain if is_quick else sizes.short_chain
    return {
        "round_trip_us": round_trip * 1e6,
        "chain_ops_s": length / typical_seconds(lambda: chain(length), sizes.repeats),
        "hops_s": sizes.hops / typical_seconds(alternate, sizes.repeats),
    }


def mixed_chain(xp: ModuleType, base: Any, steps: range) -> Any:
    """Every step reaches the total, and no two steps have the same scalars."""
    carried = total = base[0]
    for step in steps:
        width = 2 + step % (base.shape[0] - 3)
        row = xp.tanh(base[:width] * (0.5 + step * 1e-4) + carried)
        column = xp.reshape(row, (width, 1)) - step * 1e-5
        carried = xp.sum(column) / width
        total = total + carried
    return total


def mixed_ops(system: System, namespace: ModuleType, sizes: Sizes) -> Figures:
    base, count = np.linspace(-1, 1, 64), sizes.long_chain // MIXED_OPS_PER_STEP
    remote, rates = system.upload(base, 0), []
    for repeat in range(sizes.repeats):
        steps = range(repeat * count, (repeat + 1) * count)
        started = time.perf_counter()
        total = system.download(mixed_chain(namespace, remote, steps))
        rates.append(count * MIXED_OPS_PER_STEP / (time.perf_counter() - started))
        np.testing.assert_allclose(total, mixed_chain(np, base, steps), rtol=1e-9)
    return {"mixed_ops_s": statistics.median(rates)}


def bulk(system: System, sizes: Sizes) -> Figures:
    array = np.arange(sizes.mebibytes << 18, dtype=np.int32)
    one_per_page = slice(None, None, 4096 // array.itemsize)
    checksum = array[one_per_page].sum()

    def trip() -> Figures:
        started = time.perf_counter()
        handle = system.upload(array, 0)
        expect(system.tail(handle, 0)[0], array[-1])
        put = time.perf_counter()
        expect(system.tail(handle, 1)[0], array[-1])
        copied = time.perf_counter()
        returned = system.download(handle)
        expect(returned[one_per_page].sum(), checksum)  # A mapping costs nothing until its pages are read.
        ended = time.perf_counter()
        legs = {"put": put - started, "copy": copied - put, "get": ended - copied, "trip": ended - started}
        return {f"{leg}_gb_s": array.nbytes / 1e9 / seconds for leg, seconds in legs.items()}

    trips = [trip() for _ in range(sizes.repeats)]
    return {name: statistics.median(each[name] for each in trips) for name in trips[0]}


def training(system: Any, sizes: Sizes) -> Figures:
    generator = np.random.default_rng(0)
    shapes = (64, 64), (64,), (64, 10), (10,)
    weights = [generator.normal(scale=0.1, size=shape).astype(np.float32) for shape in shapes]
    inputs = generator.normal(size=(64, 64)).astype(np.float32)
    train = system.training(weights, inputs, generator.integers(10, size=64))
    loss = train(20)
    seconds = typical_seconds(lambda: train(sizes.train_steps), sizes.repeats)
    return {"loss_at_20": loss, "train_steps_s": sizes.train_steps / seconds}
