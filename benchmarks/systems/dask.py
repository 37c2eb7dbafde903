"""Dask's futures on two single-threaded worker processes. Data skips the scheduler, and nothing is hashed."""

from __future__ import annotations

import logging
import operator

import numpy as np

from systems import Handle


def last_element(array: np.ndarray) -> np.ndarray:
    return array[-1:].copy()


class Cluster:
    def __init__(self) -> None:
        import distributed

        self.version = distributed.__version__
        self.client = distributed.Client(
            host="127.0.0.1",  # Given no host, Dask finds its own address by routing towards a public one.
            dashboard_address=None,
            n_workers=2,
            threads_per_worker=1,
            silence_logs=logging.CRITICAL,
        )
        self.only = [[address] for address in sorted(self.client.scheduler_info()["workers"])]

    def upload(self, array: np.ndarray, worker: int) -> Handle:
        (future,) = self.client.scatter([array], workers=self.only[worker], hash=False, direct=True)
        return future

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        for _ in range(times):
            total = self.client.submit(operator.add, total, addend, pure=False, workers=self.only[worker])
        return total

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        return self.client.submit(last_element, handle, pure=False, workers=self.only[worker]).result()

    def download(self, handle: Handle) -> np.ndarray:
        return self.client.gather(handle, direct=True)
