"""Times farhand and its peers on the same work, taking turns, and prints the medians and farhand's leads.

    python benchmarks/compare.py [--peer NAME=PYTHON ...] [--only programs|overhead] [--rounds 3] [--out RESULTS.json]

A peer is dask, heat, ray, tensorflow or torch, with the interpreter of an environment that has it. docs/speed.md gives
the method. Exits with 1 if a run fails or the systems' answers differ.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import confine
import pool_jobs
import psutil
import report
from libraries import WORKERS
from systems import ARRAY_PEERS, OWN, PEERS

HERE = Path(__file__).resolve().parent


class Suite(NamedTuple):
    section: str  # Of the results.
    script: str
    limit_s: int
    own: tuple[str, ...]  # Those that run under this interpreter.
    peers: Collection[str]


SUITES = {
    # NumPy goes first, since the others' answers are checked against its own.
    "programs": Suite("programs", "measure_jobs.py", 1200, ("numpy", *OWN), ARRAY_PEERS),
    "overhead": Suite("systems", "measure.py", 240, tuple(OWN), PEERS),
}


class RunError(Exception):
    """A system crashed, hung or gave a wrong answer."""


def peer(text: str) -> tuple[str, str]:
    name, _, python = text.partition("=")
    if name not in PEERS | ARRAY_PEERS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(PEERS | ARRAY_PEERS)}")
    if not (found := shutil.which(os.path.expanduser(python))):
        raise argparse.ArgumentTypeError(f"{python!r} is not an interpreter; write {name}=path/to/bin/python")
    return name, os.path.abspath(found)  # Resolving the link would leave the virtual environment.


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "CPU")
    return (
        f"{model} ({platform.machine()}), {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{platform.system()}, Python {platform.python_version()}"
    )


def launcher(name: str, python: str) -> list[str]:
    """Each of Heat's ranks runs the script, under the MPI of its own environment if that has one."""
    if name != "heat":
        return [python]
    return [shutil.which("mpiexec", path=os.path.dirname(python)) or "mpiexec", "-n", str(WORKERS), python]


def run(suite: Suite, name: str, python: list[str], *, smoke: bool) -> dict[str, Any]:
    threads = str(WORKERS if name == "numpy" else 1)  # So that each system has as many cores.
    with tempfile.TemporaryDirectory(prefix="fh") as scratch:  # A short name, since Ray puts sockets below it.
        out, log = Path(scratch, "result.json"), Path(scratch, "log")
        environment = os.environ | {
            "FARHAND_SHARED_MEMORY": "0" if name == "farhand-grpc" else "1",
            "MKL_NUM_THREADS": threads,
            "OMP_NUM_THREADS": threads,
            "OPENBLAS_NUM_THREADS": threads,
            "PYTHONPATH": str(HERE),
            "TMPDIR": scratch,
        }
        command = [*python, str(HERE / suite.script), "farhand" if name in OWN else name, str(out)]
        with log.open("w") as output:
            try:
                subprocess.run(
                    [*command, "--smoke"] if smoke else command,
                    cwd=scratch,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=suite.limit_s,
                    check=True,
                )
            except (OSError, subprocess.SubprocessError) as error:
                raise RunError(f"{error}\n{log.read_text(errors='replace')[-3000:]}") from error
        return json.loads(out.read_text())


def check_answers(name: str, answers: dict[str, list[float]], wanted: dict[str, list[float]]) -> None:
    digits = pool_jobs.DIGITS - (name == "heat")  # Its means over several ranks have single precision.
    for job, answer in answers.items():
        try:
            pool_jobs.check(answer, wanted[job], digits)
        except (AssertionError, KeyError) as error:
            raise RunError(f"its answer to {job} is not NumPy's: {error}") from error


def losses_agree(results: report.Results) -> bool:
    rounds = [figures for system in results["systems"].values() for figures in system["rounds"]]
    losses = [figures["loss_at_20"] for figures in rounds if "loss_at_20" in figures]
    return all(math.isclose(loss, losses[0], rel_tol=1e-3) for loss in losses)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer", type=peer, action="append", default=[], metavar="NAME=PYTHON")
    parser.add_argument("--only", choices=SUITES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, help="where to write every round's figures, as JSON")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, only to see that everything runs")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    try:
        confinement = confine.prefix()
    except confine.UnavailableError as error:
        if options.peer:
            sys.exit(f"Peers run only in their own network and pid namespaces, which cannot be made here: {error}")
        print(f"Running farhand on this host's loopback, for lack of namespaces: {error}", file=sys.stderr)
        confinement = []

    entrants = [
        (title, suite, name, python)
        for title, suite in SUITES.items()
        for name, python in (dict.fromkeys(suite.own, sys.executable) | dict(options.peer)).items()
        if options.only in (None, title) and (name in suite.own or name in suite.peers)
    ]
    results: report.Results = {"machine": machine(), "smoke": options.smoke, "failures": []}
    results |= {suite.section: {} for suite in SUITES.values()}
    wanted: dict[str, list[float]] = {}
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
    for number in range(1, options.rounds + 1):
        for title, suite, name, python in entrants:
            started = time.monotonic()
            try:
                result = run(suite, name, [*confinement, *launcher(name, python)], smoke=options.smoke)
                wanted = result["answers"] if name == "numpy" else wanted
                check_answers(name, result.get("answers", {}), wanted)
            except RunError as error:
                print(f"round {number}: {title} on {name} failed: {error}", file=sys.stderr)
                results["failures"].append(f"{title} on {name} in round {number}")
            else:
                print(f"round {number}: {title} on {name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
                system = results[suite.section].setdefault(name, {"version": result["version"], "rounds": []})
                system["rounds"].append(result["figures"])
            if options.out:
                options.out.write_text(json.dumps(results, indent=1) + "\n")

    print(report.markdown(results))
    if not losses_agree(results):
        sys.exit("loss_at_20 differs between runs, so they did not do the same training.")
    return 1 if results["failures"] else 0


if __name__ == "__main__":
    sys.exit(main())
