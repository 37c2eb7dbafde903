"""Ray, with an actor for each worker, so that calls go straight to it and not through the scheduler."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import numpy as np

from systems import Handle

LARGE_BYTES = 1 << 20


def keep_local() -> None:
    """Stops Ray from reporting usage and from looking for outside addresses. It must come before the import."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # On Linux too, this makes the node's address loopback.
    os.environ["RAY_AUTH_MODE"] = "disabled"
    # Ray asks the cloud providers' metadata services where it is, reports or none, unless it finds this file at home.
    home = Path(tempfile.mkdtemp())
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 2\n")
    os.environ["HOME"] = str(home)


class Actor:
    def keep(self, array: np.ndarray) -> np.ndarray:
        return array

    def add(self, total: np.ndarray, addend: np.ndarray) -> np.ndarray:
        return total + addend

    def tail(self, array: np.ndarray) -> np.ndarray:
        return array[-1:].copy()


class Cluster:
    def __init__(self) -> None:
        keep_local()
        import ray

        self.ray, self.version = ray, ray.__version__
        ray.init(
            address="local", _node_ip_address="127.0.0.1", num_cpus=2, include_dashboard=False, logging_level="ERROR"
        )
        actor = ray.remote(Actor)
        self.actors = [actor.remote() for _ in range(2)]

    def upload(self, array: np.ndarray, worker: int) -> Handle:
        if array.nbytes > LARGE_BYTES:
            return self.ray.put(array)  # One copy, into the store that both actors map.
        return self.actors[worker].keep.remote(array)

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        add = self.actors[worker].add.remote
        for _ in range(times):
            total = add(total, addend)
        return total

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        return self.ray.get(self.actors[worker].tail.remote(handle))

    def download(self, handle: Handle) -> np.ndarray:
        return self.ray.get(handle)
