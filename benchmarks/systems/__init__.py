"""One module for each system that is compared, each with a class `Cluster` of two local workers.

A module imports its library inside `Cluster()`, so that the import is timed and can overlap the workers' own.
These modules run under each peer's interpreter, which need have nothing but that peer and NumPy.
"""

from __future__ import annotations

import socket
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

PEERS = {"tensorflow": "TensorFlow", "torch": "torch RPC", "ray": "Ray", "dask": "Dask"}
ARRAY_PEERS = {"dask": "Dask", "heat": "Heat"}  # Those that run the whole programs of pool_jobs.py.
OWN = {"farhand": "farhand", "farhand-grpc": "farhand, no shared memory"}
LEARNING_RATE = 0.1

Handle = Any
Train = Callable[[int], float]


class System(Protocol):
    """What the workloads need. A system with traced functions also has `training(weights, inputs, labels) -> Train`."""

    version: str

    def upload(self, array: np.ndarray, worker: int) -> Handle: ...

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        """Issues dependent additions on `worker`, which holds `addend`; `total` may be on the other."""

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        """Brings the whole array to `worker`, and only its last element to the client."""

    def download(self, handle: Handle) -> np.ndarray: ...


def unused_ports(count: int) -> list[int]:
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in listeners]
    for listener in listeners:
        listener.close()
    return ports
