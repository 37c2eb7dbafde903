"""One round of the whole programs on one library, which compare.py runs under that library's interpreter."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import sys
import time
import traceback
from pathlib import Path

import confine
from libraries import LIBRARIES, NumPy
from pool_jobs import JOBS, Job, Setting, check, prepared
from systems import ARRAY_PEERS

REPEATS = 3
SMOKE_DATA, SMOKE_STEPS = 0.01, 0.05


def measure(job: Job, library: NumPy, *, smoke: bool) -> tuple[float, list[float]]:
    """The median seconds, and the answer. Every run must give that of the first, which is not timed."""
    run = prepared(job, Setting(library, SMOKE_DATA, SMOKE_STEPS) if smoke else Setting(library))
    answer, times = run(), []
    for _ in range(1 if smoke else REPEATS):
        started = time.perf_counter()
        again = run()
        times.append(time.perf_counter() - started)
        check(again, answer)
    return statistics.median(times), answer.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("out", type=Path)
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if options.library in ARRAY_PEERS and not confine.is_confined():
        sys.exit(f"{options.library} runs only inside the namespaces that compare.py makes.")
    try:
        library, figures, answers = LIBRARIES[options.library](), {}, {}
        for job in JOBS:
            if (name := job.__name__) not in library.lacks:
                figures[name], answers[name] = measure(job, library, smoke=options.smoke)
        if library.reports:
            options.out.write_text(json.dumps({"version": library.version, "figures": figures, "answers": answers}))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    if options.library != "heat":  # As in measure.py, but MPI takes a rank that does not sign off for a crash.
        os._exit(0)


if __name__ == "__main__":
    main()
