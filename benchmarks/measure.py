"""One round of one system, which compare.py runs under that system's interpreter."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
import time
import traceback
from pathlib import Path

import confine
import workloads
from systems import PEERS


def measure(name: str, sizes: workloads.Sizes) -> dict[str, object]:
    started = time.perf_counter()
    system = importlib.import_module(f"systems.{name}").Cluster()
    ones = workloads.first_results(system)
    figures = {"start_s": time.perf_counter() - started}
    figures |= workloads.small_ops(system, ones, sizes)
    if hasattr(system, "namespace"):
        figures |= workloads.mixed_ops(system, system.namespace, sizes)
    figures |= workloads.bulk(system, sizes)
    if hasattr(system, "training"):
        figures |= workloads.training(system, sizes)
    return {"version": system.version, "figures": figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", choices=["farhand", *PEERS])
    parser.add_argument("out", type=Path)
    parser.add_argument("--smoke", action="store_true")
    options = parser.parse_args()
    if options.system in PEERS and not confine.is_confined():
        sys.exit(f"{options.system} runs only inside the namespaces that compare.py makes.")
    # A peer's orderly shutdown can hang, and is not needed: its processes end with the pid namespace.
    try:
        result = measure(options.system, workloads.SMOKE if options.smoke else workloads.Sizes())
        options.out.write_text(json.dumps(result))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    main()
