"""Saves and restores a large state, and checks the client's peak memory. Exits with 1 if it passes 700 MiB.

    python benchmarks/checkpoint_memory.py [--gib 4] [--variables 16] [--folder DIR]

The two ps tasks need twice the state's size in memory between them, and the folder needs its size on disk.
"""

from __future__ import annotations

import argparse
import resource
import sys
import tempfile
import time

import farhand as fh

LIMIT_MIB = 700


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gib", type=float, default=4, help="the size of the state")
    parser.add_argument("--variables", type=int, default=16)
    parser.add_argument("--folder", help="where the temporary checkpoint goes")
    options = parser.parse_args()
    length = int(options.gib * 2**30) // options.variables // 8

    def content(index: int) -> fh.Tensor:
        return fh.arange(index, index + length, device=f"/job:ps/task:{index % 2}")

    with (
        fh.LocalCluster({"ps": 2}) as cluster,
        fh.connect(cluster) as ctx,
        tempfile.TemporaryDirectory(dir=options.folder) as folder,
    ):
        state = [fh.Variable(content(index)) for index in range(options.variables)]
        ctx.sync()
        print(f"{options.gib:g} GiB in {len(state)} variables; the client starts at {peak_mib():.0f} MiB")
        for action in (fh.checkpoint.save, fh.checkpoint.restore):
            started = time.perf_counter()
            action(folder, state)
            seconds = time.perf_counter() - started
            print(f"{action.__name__:<8}{seconds:6.1f} s   client's peak {peak_mib():.0f} MiB")
            if action is fh.checkpoint.save:
                for variable in state:
                    variable.assign(0)
                ctx.sync()
        if not all(fh.all(variable == content(index)) for index, variable in enumerate(state)):
            sys.exit("the restored state differs from the saved one")
    return 0 if peak_mib() < LIMIT_MIB else 1


if __name__ == "__main__":
    sys.exit(main())
