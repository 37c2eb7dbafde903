"""Times a pool of four workers on links of 1 Gbit/s and 1 ms, against its targets. Exits with 1 on a miss.

    python benchmarks/network.py [--tls] [stencil] [descent] [clusters] [transpose] [resplit]

It needs Linux, iproute2, util-linux, the right to make namespaces, and cores with nothing else to do.
"""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from statistics import median
from typing import Any

import confine
import links
import pool_jobs
from libraries import Farhand, NumPy
from scaling import Line

import farhand as fh

WORKERS, ROUNDS, RUNS = 4, 2, 3


def resplit(setting: pool_jobs.Setting) -> pool_jobs.Run:
    """The exchange in `transpose`, without the arithmetic that follows it."""
    x = setting.square(5500)
    return lambda: [setting.xp.resplit(x, 1)[-1] if setting.xp is fh else x[-1]]


TALKING, MOVING = (pool_jobs.stencil, pool_jobs.descent, pool_jobs.clusters), (pool_jobs.transpose, resplit)
JOBS = {job.__name__: job for job in (*TALKING, *MOVING)}


def seconds(run: Callable[[], Any]) -> list[float]:
    """The first run is not timed, since TCP's congestion control must first learn what the links have become."""
    run()
    return timeit.repeat(run, "gc.enable()", repeat=RUNS, number=1, globals={"gc": gc})


def measure(name: str, network: links.Network, pool: fh.Pool) -> Line:
    wanted = pool_jobs.prepared(JOBS[name], pool_jobs.Setting(NumPy()))()
    run = pool_jobs.prepared(JOBS[name], setting := pool_jobs.Setting(Farhand(pool)))
    pool.settle()
    with network.shaped():
        pool_jobs.check(run(), wanted)
    on_plain, on_shaped = [], []
    for _ in range(ROUNDS):
        on_plain += seconds(run)
        with network.shaped():
            on_shaped += seconds(run)
    plain, shaped = median(on_plain), median(on_shaped)
    detail = f"{shaped:.3f} s, {plain:.3f} s"
    if JOBS[name] in TALKING:
        return Line(f"{name}: shaped against unshaped", shaped / plain, 1.25, detail)
    bits = 8 * setting.input_bytes * (WORKERS - 1) / WORKERS**2  # What each worker must send, and receive.
    return Line(f"{name}: share of the link's rate", bits / links.RATE / shaped, 0.7, detail, at_least=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="|".join(JOBS))
    parser.add_argument("--tls", action="store_true", help="give the cluster credentials")
    options = parser.parse_args()
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown jobs: {', '.join(unknown)}")
    if not confine.is_confined():
        try:
            return subprocess.call([*confine.prefix(), sys.executable, *sys.argv])
        except confine.UnavailableError as error:
            sys.exit(f"network.py needs namespaces of its own, which this system refuses: {error}")
    os.environ["FARHAND_SHARED_MEMORY"], met = "0", True
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(links.Network(WORKERS)) as network:
        if options.tls:
            os.environ["FARHAND_CREDENTIALS"] = path = os.path.join(folder, "cluster.pem")
            subprocess.run([sys.executable, "-m", "farhand", "keygen", path], check=True, capture_output=True)
        network.start_workers("--threads=1", *() if options.tls else ["--insecure"])
        with network.shaped():
            means = "netem" if network.has_netem else "delay_line.py, since this kernel has no netem"
            print(f"A round trip between two workers takes {network.round_trip() * 1000:.2f} ms, by {means}.")
        with fh.connect(network.cluster) as context:
            for name in options.jobs or JOBS:
                print(line := measure(name, network, context.pool()), flush=True)
                met &= line.met
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
