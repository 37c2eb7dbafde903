"""torch.distributed.rpc over TensorPipe, with remote references as handles."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
from types import ModuleType

import numpy as np

from systems import Handle, unused_ports

RANKS = {"client": 0, "worker0": 1, "worker1": 2}
WORKERS = "worker0", "worker1"
# Each pending addition blocks one of a worker's 16 threads, and the worker deadlocks if they are all taken.
MOST_PENDING = 12


def join(name: str) -> ModuleType:
    import torch
    import torch.distributed.rpc

    torch.distributed.rpc.init_rpc(name, rank=RANKS[name], world_size=len(RANKS))
    return torch


def keep(tensor: Handle) -> Handle:
    return tensor


def add_references(total: Handle, addend: Handle) -> Handle:
    return total.to_here() + addend.local_value()


def last_element(reference: Handle) -> Handle:
    return reference.to_here()[-1:].clone()  # A view would be sent with all of its storage.


class Cluster:
    def __init__(self) -> None:
        os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "127.0.0.1", str(unused_ports(1)[0])
        # Otherwise both transports resolve the host's name to choose an interface.
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["TP_SOCKET_IFNAME"] = "lo"
        self.servers = [subprocess.Popen([sys.executable, "-m", __name__, name]) for name in WORKERS]
        self.torch = join("client")
        self.rpc, self.version = self.torch.distributed.rpc, str(self.torch.__version__)
        self.pending = 0

    def upload(self, array: np.ndarray, worker: int) -> Handle:
        return self.rpc.remote(WORKERS[worker], keep, args=(self.torch.from_numpy(array),))

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        for _ in range(times):
            total = self.rpc.remote(WORKERS[worker], add_references, args=(total, addend))
            self.pending += 1
            if self.pending == MOST_PENDING:
                total._get_future().wait()
                self.pending = 0
        return total

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        return self.rpc.rpc_sync(WORKERS[worker], last_element, args=(handle,)).numpy()

    def download(self, handle: Handle) -> np.ndarray:
        return handle.to_here().numpy()


if __name__ == "__main__":
    join(sys.argv[1])
    while True:
        signal.pause()
