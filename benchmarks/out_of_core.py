"""Two workers take the anomaly of, transpose and sort an array of four times their combined memory limit.

    python benchmarks/out_of_core.py [--limit MIB] [--dask PYTHON]

The array comes from a file. Farhand runs once undisturbed, once with a worker killed halfway, and once with a sort of
all the elements, which Dask lacks. Dask's limit covers the whole process, so it gets the 200 MiB more that farhand's
workers may take. It runs once held to that, and once let past it. The script exits with 1 if an answer differs, a
process of farhand's takes too much, or Dask is quicker within the limit.
"""

from __future__ import annotations

import argparse
import json
import logging
import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import confine
import numpy as np

MIB = 1 << 20
WORKERS, TIMES, SLACK_MIB, CLIENT_MIB = 2, 4, 200, 150
DASK_CHUNK = 16 * MIB


def peak_mib(pid: int | str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) // 1024


def summary(ordered: Any) -> Any:
    """It depends on every element and its place in the row."""
    return (ordered * np.linspace(1, 2, ordered.shape[1])).sum(axis=1)


def run_farhand(path: Path, limit: int, how: str, kill_after: float) -> dict[str, Any]:
    import farhand as fh

    logging.disable(logging.WARNING)
    options = {"memory_limit": limit * MIB, "spill_dir": path.parent / "spill", "data_dirs": [path.parent]}
    with fh.LocalCluster({"worker": WORKERS}, **options) as cluster, fh.connect(cluster) as ctx:
        pool, began = ctx.pool(), time.perf_counter()
        if how == "killed":
            (timer := threading.Timer(kill_after, cluster.kill, [pool.tasks[-1]])).start()
        x = fh.load(path, device=pool)
        turned = (x - x.mean(axis=0)).T
        del x
        ordered = fh.sort(turned.reshape(-1)).reshape(turned.shape) if how == "flat" else fh.sort(turned, axis=1)
        del turned
        answer, seconds = summary(ordered).numpy(), time.perf_counter() - began
        if how == "killed":
            timer.join()
            if not pool.stats().recoveries:
                sys.exit("the job ended before the kill")
        if how == "flat" and not ((flat := ordered.reshape(-1))[1:] >= flat[:-1]).all():
            sys.exit("the elements are not in order")
        return {"seconds": seconds, "workers": max(map(peak_mib, map(cluster.pid, pool.tasks))), "answer": answer}


def read_rows(path: Path, start: int, stop: int, n: int) -> np.ndarray:
    return np.fromfile(path, count=(stop - start) * n, offset=path.stat().st_size - (n - start) * n * 8).reshape(-1, n)


def run_dask(path: Path, limit: int, patience: float, *, is_held: bool) -> dict[str, Any]:
    import dask
    import dask.array as da
    import distributed

    if not is_held:
        dask.config.set({"distributed.worker.memory.terminate": False, "distributed.worker.memory.pause": False})
    with distributed.Client(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=logging.CRITICAL,
        memory_limit=(limit + SLACK_MIB) * MIB,
    ) as client:
        n, began = len(np.load(path, mmap_mode="r")), time.perf_counter()
        rows = max(1, DASK_CHUNK // (8 * n))
        spans = [(start, min(start + rows, n)) for start in range(0, n, rows)]
        x = da.concatenate(
            [da.from_delayed(dask.delayed(read_rows)(path, a, b, n), (b - a, n), float) for a, b in spans]
        )
        mean = x.mean(axis=0).compute()  # In one graph, it would keep all of x until the mean is known.
        ordered = (x - mean).T.rechunk((rows, -1)).map_blocks(np.sort, axis=1)
        try:
            answer = client.compute(summary(ordered)).result(timeout=patience)
        except (distributed.KilledWorker, TimeoutError, RuntimeError) as error:
            return {"failure": f"{type(error).__name__} after {time.perf_counter() - began:.0f} s"}
        seconds = time.perf_counter() - began
        return {"seconds": seconds, "workers": max(client.run(peak_mib, "self").values()), "answer": answer}


def write_array(path: Path, nbytes: int) -> None:
    n, rng = math.isqrt(nbytes // 8 - 1) + 1, np.random.default_rng(0)
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (n, n)})
        for start in range(0, n, 64):
            rng.random((min(64, n - start), n)).tofile(file)
        os.fsync(file.fileno())


def measure(command: list[str], how: str, path: Path, limit: int, seconds: float = 0) -> dict[str, Any]:
    """Each run has a process of its own, so that its peak is its own. `seconds` pass until the kill, or giving up."""
    words = [*command, __file__, f"--limit={limit}", f"--run={how}", f"--file={path}", f"--seconds={seconds}"]
    environment = os.environ | {"TMPDIR": str(path.parent), "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, stdout=subprocess.PIPE, text=True, env=environment, check=True)
    found = json.loads(done.stdout.splitlines()[-1])
    if "failure" in found:
        print(f"{how:<10}did not finish: {found['failure']}", flush=True)
    else:
        print(f"{how:<10}{found['seconds']:>9.1f}{found['workers']:>14}{found['client']:>14}", flush=True)
    return found


def compare(path: Path, limit: int, dask: str | None) -> list[str]:
    """Returns what falls short."""
    write_array(path, TIMES * WORKERS * limit * MIB)
    print(f"{path.stat().st_size / MIB:.0f} MiB on {WORKERS} workers with a limit of {limit} MiB each\n")
    print(f"{'':<10}{'seconds':>9}{'worker, MiB':>14}{'client, MiB':>14}")
    plain = measure([sys.executable], "farhand", path, limit)
    killed, flat = (measure([sys.executable], how, path, limit, plain["seconds"] / 2) for how in ("killed", "flat"))
    checks = {
        "a kill changed the bits": killed["answer"] == plain["answer"],
        "a worker took too much": max(x["workers"] for x in (plain, killed, flat)) <= limit + SLACK_MIB,
        "the client took too much": max(x["client"] for x in (plain, killed, flat)) < CLIENT_MIB,
    }
    for how in ("dask", "dask-past") if dask is not None else ():
        if "answer" in (peer := measure([*confine.prefix(), str(dask)], how, path, limit, 10 * plain["seconds"])):
            print(f"{'':<10}farhand takes {plain['seconds'] / peer['seconds']:.2f} of that time")
            checks[f"the answer of {how} differs"] = np.allclose(plain["answer"], peer["answer"], rtol=1e-9)
            checks[f"{how} is quicker"] = plain["seconds"] <= peer["seconds"] or how == "dask-past"
    return [problem for problem, is_met in checks.items() if not is_met]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--limit", type=int, default=256, metavar="MIB", help="each worker's memory limit")
    parser.add_argument("--dask", metavar="PYTHON", help="an interpreter that has dask and distributed")
    parser.add_argument("--run", help=argparse.SUPPRESS)
    parser.add_argument("--file", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--seconds", type=float, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        if args.run.startswith("dask"):
            found = run_dask(args.file, args.limit, args.seconds, is_held=args.run == "dask")
        else:
            found = run_farhand(args.file, args.limit, args.run, args.seconds)
        print(json.dumps(found | {"client": peak_mib("self")}, default=np.ndarray.tolist))
        return 0
    with tempfile.TemporaryDirectory(prefix="farhand-") as folder:
        problems = compare(Path(folder, "array.npy"), args.limit, args.dask)
    print("\n".join(problems) or "All targets are met")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
