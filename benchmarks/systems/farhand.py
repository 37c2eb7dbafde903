"""farhand on a LocalCluster, whose workers end with this process."""

from __future__ import annotations

import numpy as np

from systems import LEARNING_RATE, Handle, Train

TASKS = "/job:worker/task:0", "/job:worker/task:1"


class Cluster:
    def __init__(self) -> None:
        import farhand as fh

        self.namespace, self.version = fh, fh.__version__
        self.processes = fh.LocalCluster({"worker": len(TASKS)}, threads=1)
        self.context = fh.connect(self.processes)

    def upload(self, array: np.ndarray, worker: int) -> Handle:
        return self.namespace.asarray(array, device=TASKS[worker])

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        with self.namespace.device(TASKS[worker]):
            for _ in range(times):
                total = total + addend
        return total

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        return handle.to_device(TASKS[worker])[-1:].numpy()

    def download(self, handle: Handle) -> np.ndarray:
        return handle.numpy()

    def training(self, weights: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray) -> Train:
        fh = self.namespace
        state = [fh.Variable(weight, device=TASKS[0]) for weight in weights]
        batch = self.upload(inputs, 1), self.upload(labels, 1)

        @fh.function
        def descend(inputs: Handle, labels: Handle) -> Handle:
            with fh.GradientTape() as tape:
                hidden = fh.nn.relu(inputs @ state[0] + state[1])
                loss = fh.mean(fh.nn.sparse_softmax_cross_entropy(hidden @ state[2] + state[3], labels))
            for variable, slope in zip(state, tape.gradient(loss, state), strict=True):
                variable.assign_sub(LEARNING_RATE * slope)
            return loss

        def train(steps: int) -> float:
            with fh.device(TASKS[1]):
                losses = [descend(*batch) for _ in range(steps)]
            return float(losses[-1].numpy())

        return train
