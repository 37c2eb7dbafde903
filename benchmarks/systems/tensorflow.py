"""TensorFlow's remote eager execution, on two `tf.distribute.Server` processes."""

from __future__ import annotations

import os
import subprocess
import sys

import numpy as np

from systems import LEARNING_RATE, Handle, Train, unused_ports

DEVICES = [f"/job:worker/replica:0/task:{index}/device:CPU:0" for index in range(2)]


def serve(index: int, addresses: list[str]) -> None:
    import tensorflow as tf

    tf.distribute.Server({"worker": addresses}, job_name="worker", task_index=index, protocol="grpc").join()


class Cluster:
    def __init__(self) -> None:
        os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
        addresses = [f"127.0.0.1:{port}" for port in unused_ports(2)]
        self.servers = [subprocess.Popen([sys.executable, "-m", __name__, index, *addresses]) for index in "01"]
        import tensorflow as tf

        self.tf, self.version = tf, tf.__version__
        spec = tf.train.ClusterSpec({"worker": addresses})
        tf.config.experimental_connect_to_cluster(spec, make_master_device_default=False)
        # Single ops are quicker when the client does not wait for each.
        tf.config.experimental.set_synchronous_execution(False)

    def upload(self, array: np.ndarray, worker: int) -> Handle:
        on_client = self.tf.constant(array)
        with self.tf.device(DEVICES[worker]):
            return self.tf.identity(on_client)

    def add(self, total: Handle, addend: Handle, worker: int, times: int) -> Handle:
        add = self.tf.math.add  # The + operator goes through more Python.
        with self.tf.device(DEVICES[worker]):
            for _ in range(times):
                total = add(total, addend)
        return total

    def tail(self, handle: Handle, worker: int) -> np.ndarray:
        with self.tf.device(DEVICES[worker]):
            return self.tf.identity(handle)[-1:].numpy()

    def download(self, handle: Handle) -> np.ndarray:
        return handle.numpy()

    def training(self, weights: list[np.ndarray], inputs: np.ndarray, labels: np.ndarray) -> Train:
        tf = self.tf
        # A remote tf.function hangs in the asynchronous mode.
        tf.config.experimental.set_synchronous_execution(True)
        with tf.device(DEVICES[0]):
            state = [tf.Variable(weight) for weight in weights]
        batch = self.upload(inputs, 1), self.upload(labels, 1)

        @tf.function
        def descend(inputs: Handle, labels: Handle) -> Handle:
            with tf.GradientTape() as tape:
                hidden = tf.nn.relu(inputs @ state[0] + state[1])
                logits = hidden @ state[2] + state[3]
                loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits))
            slopes = tape.gradient(loss, state)
            for index, variable in enumerate(state):
                variable.assign_sub(LEARNING_RATE * slopes[index])
            return loss

        def train(steps: int) -> float:
            with tf.device(DEVICES[1]):
                losses = [descend(*batch) for _ in range(steps)]
                return float(losses[-1].numpy())

        return train


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:])
