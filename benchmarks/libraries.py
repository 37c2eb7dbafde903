"""What the programs of pool_jobs.py need of an array library, beyond its NumPy-like namespace.

Each class imports its library when it is made, so this file runs under any peer's interpreter.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np

WORKERS = 2
DASK_CHUNK_BYTES = 32 << 20


def diffuse(plate: Any) -> Any:
    plate[1:-1, 1:-1] = (plate[2:, 1:-1] + plate[:-2, 1:-1] + plate[1:-1, 2:] + plate[1:-1, :-2]) / 4
    return plate


class NumPy:
    """The others replace only what their users would have to write in another way."""

    xp: Any = np
    version = np.__version__
    lacks: tuple[str, ...] = ()  # The jobs that it cannot run.
    reports = True  # False in all but one of the processes, if each runs the script.

    def spread(self, array: np.ndarray) -> Any:
        """A large input, once it is in the workers' memory."""
        return array

    def whole(self, array: np.ndarray) -> Any:
        return array

    def carried(self, x: Any) -> Any:
        """A small result that the next iteration starts from."""
        return x

    def fetch(self, results: Sequence[Any]) -> Sequence[Any]:
        return results

    def diffused(self, plate: Any, steps: range) -> Any:
        for _ in steps:
            diffuse(plate)
        return plate

    def thin_svd(self, x: Any) -> Sequence[Any]:
        return self.xp.linalg.svd(x, full_matrices=False)[:2]

    def transposed(self, x: Any) -> Any:
        return x.T


class Farhand(NumPy):
    def __init__(self, device: Any = None) -> None:
        """With no device it starts workers, which end with this process, and uses a pool of them."""
        import farhand as fh

        if device is None:
            self._cluster = fh.LocalCluster({"worker": WORKERS}, threads=1)
            self._context = fh.connect(self._cluster)
            device = self._context.pool()
        self.xp, self.version, self._device = fh, fh.__version__, device

    def spread(self, array: np.ndarray) -> Any:
        x = self.whole(array)
        self.xp.sum(x).item()
        return x

    def whole(self, array: np.ndarray) -> Any:
        return self.xp.asarray(array, device=self._device)

    def fetch(self, results: Sequence[Any]) -> Sequence[Any]:
        return self.xp.fetch(results)


class Dask(NumPy):
    lacks = ("sort",)

    def __init__(self) -> None:
        import dask.array
        from systems.dask import Cluster

        self._cluster = Cluster()
        self.xp, self.version, self._compute = dask.array, self._cluster.version, dask.compute

    def spread(self, array: np.ndarray) -> Any:
        import distributed

        chunks = WORKERS * -(-array.nbytes // (WORKERS * DASK_CHUNK_BYTES))
        rows = -(-len(array) // chunks)
        x = self.xp.from_array(array, chunks=(rows, *array.shape[1:]), name=False).persist()
        distributed.wait(x)
        return x

    def carried(self, x: Any) -> Any:
        return x.compute()  # Or the graph would grow with each step.

    def fetch(self, results: Sequence[Any]) -> Sequence[Any]:
        return self._compute(*results)

    def diffused(self, plate: Any, steps: range) -> Any:
        for _ in steps:
            plate = self.xp.map_overlap(lambda rows: diffuse(rows.copy()), plate, depth=(1, 0), meta=np.empty((0, 0)))
        return plate

    def thin_svd(self, x: Any) -> Sequence[Any]:
        return self.xp.linalg.svd(x)[:2]


class Heat(NumPy):
    lacks = ("sort",)  # It has one, which takes minutes across ranks.

    def __init__(self) -> None:
        # Heat imports torchvision for its data sets, which no job uses.
        sys.modules |= {f"torchvision{part}": mock.MagicMock() for part in ("", ".datasets", ".transforms")}
        import heat

        self.xp, self.version, self.reports = heat, heat.__version__, heat.MPI_WORLD.rank == 0

    def spread(self, array: np.ndarray) -> Any:
        return self.xp.array(array, split=0, copy=True)

    def whole(self, array: np.ndarray) -> Any:
        return self.xp.array(array)

    def carried(self, x: Any) -> Any:
        return self.xp.resplit(x, None)

    def fetch(self, results: Sequence[Any]) -> Sequence[Any]:
        return [result.numpy() for result in results]

    def diffused(self, plate: Any, steps: range) -> Any:
        """Shifted slices leave its ranks with unequal shares, so each works on its own rows and their halo."""
        for _ in steps:
            plate.get_halo(1)
            above = int(plate.halo_prev is not None)
            plate.larray.copy_(diffuse(plate.array_with_halos)[above:][: len(plate.larray)])
        return plate

    def transposed(self, x: Any) -> Any:
        return self.xp.resplit(x.T, 0)


LIBRARIES = {"numpy": NumPy, "farhand": Farhand, "dask": Dask, "heat": Heat}
