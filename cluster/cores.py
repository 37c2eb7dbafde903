"""How many threads a worker's BLAS pool gets. NumPy reads the answer on import, so this module must not import it."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    cores = len(os.sched_getaffinity(0))
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1.
        try:
            quota, period = (int(word) for name in files for word in Path("/sys/fs/cgroup", name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


def fair_share(workers: int) -> int | None:
    """The threads for each of `workers` on this machine, or None if the user's environment already says."""
    if any(os.environ.get(variable, "").strip() for variable in THREAD_VARIABLES):
        return None
    return max(1, usable_cores() // max(1, workers))


def limit_threads(count: int) -> None:
    """Sizes the pools of the libraries that this process has yet to load."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))
