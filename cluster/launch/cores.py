"""A worker's CPUs and the size of its BLAS pool. NumPy reads both on import, so this module must not import it."""

from __future__ import annotations

import contextlib
import math
import operator
import os
import re
import sys
from collections.abc import Collection
from typing import Any

from farhand.cluster.launch.cgroups import cpu_quota

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)


def usable_cores() -> int:
    """The cores that this process may run on, within its control groups' CPU quota."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return math.ceil(min(len(os.sched_getaffinity(0)), cpu_quota()))


def is_rationed() -> bool:
    """Whether a quota allows fewer cores than this process can run on. BLAS libraries see only the latter."""
    return sys.platform == "linux" and usable_cores() < len(os.sched_getaffinity(0))


def fair_share(workers: int, cpus: Collection[int] | None = None) -> int | None:
    """The threads for each of `workers` on this machine, or None if the user's environment already says."""
    if any(os.environ.get(variable, "").strip() for variable in THREAD_VARIABLES):
        return None
    cores = min(usable_cores(), len(cpus)) if cpus else usable_cores()
    return max(1, cores // max(1, workers))


def own_threads() -> int:
    """How many this process should keep busy, by its environment or else by its cores."""
    said = [os.environ.get(variable, "").strip() for variable in THREAD_VARIABLES]
    return max(1, next((int(count) for count in said if count.isdecimal()), usable_cores()))


def limit_threads(count: int) -> None:
    """Sizes the pools of the libraries that this process has yet to load."""
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(count)))


def parse_cpus(given: Any) -> list[int]:
    """CPU numbers, or a list in taskset's form. Farhand's errors import NumPy, so this raises ValueError."""
    if sys.platform != "linux":
        raise ValueError("only Linux can keep a process to some CPUs. Leave the option out")
    try:
        spans = [_span(part) for part in (given.split(",") if isinstance(given, str) else given)]
    except (TypeError, ValueError):
        spans = []
    if not (spans and all(spans)):
        raise ValueError(f"{given!r} is not a list of CPUs. Give their numbers, as in '0-3,8', and not a count")
    allowed = os.sched_getaffinity(0)
    if (missing := next((cpu for span in spans for cpu in span if cpu not in allowed), None)) is not None:
        raise ValueError(f"this process may not use CPU {missing}. Choose among {','.join(map(str, sorted(allowed)))}")
    return sorted({cpu for span in spans for cpu in span})


def _span(part: Any) -> range:
    if not isinstance(part, str):
        return range(operator.index(part), operator.index(part) + 1)
    match = re.fullmatch(r"\s*(\d+)(?:\s*-\s*(\d+))?\s*", part)
    return range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)


def pin(cpus: Collection[int]) -> Collection[int]:
    """Keeps every thread of this process, and those that they start, to `cpus`. Returns the CPUs that it had."""
    before = os.sched_getaffinity(0)
    for thread in os.listdir("/proc/self/task"):
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread), cpus)
    return before
