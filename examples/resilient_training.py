"""Trains a 64-64-10 network on scikit-learn's digits, and goes on while its workers and its ps task are killed."""

import tempfile
import time

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farhand as fh

STEPS, ROUND, BATCH, RATE = 1000, 200, 256, 0.3
PS = "/job:ps/task:0"
FAULTS = {200: "/job:worker/task:0", 400: PS, 600: "/job:worker/task:1"}  # By the round's first step.


def load():
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 8 - 1).astype(np.float32), labels, test_size=0.2, random_state=0, stratify=labels)


def new_state():
    rng = np.random.default_rng(0)
    values = [rng.normal(0, 0.15, (64, 64)), np.zeros(64), rng.normal(0, 0.15, (64, 10)), np.zeros(10)]
    weights = [fh.Variable(value.astype(np.float32), device=PS) for value in values]
    optimizer, steps = fh.optim.SGD(weights, RATE), fh.Variable(0, device=PS)
    return {"weights": weights, "optimizer": optimizer, "steps": steps, "rng": fh.random.default_rng(0)}


def predict(weights, images):
    w1, b1, w2, b2 = weights
    return fh.nn.relu(images @ w1 + b1) @ w2 + b2


@fh.function
def step(state, data):
    (images, labels), weights = data, state["weights"]
    batch = state["rng"].integers(0, labels.shape[0], BATCH)
    with fh.GradientTape() as tape:
        loss = fh.mean(fh.nn.sparse_softmax_cross_entropy(predict(weights, images[batch]), labels[batch]))
    state["optimizer"].apply(tape.gradient(loss, weights))
    state["steps"].assign_add(1)
    return loss


def preempt(cluster, task):
    """Stands in for a scheduler that takes a machine away, and later starts the task again."""
    print(f"killing {task}")
    cluster.kill(task)
    cluster.restart(task)


def recover(checkpoints, state):
    """Returns the step that it has gone back to. The task may still be away, or be lost again meanwhile."""
    while True:
        try:
            checkpoints.restore(state)
            return state["steps"].item()
        except fh.errors.TaskLostError:
            time.sleep(1)


def train(cluster, ctx, folder):
    """Returns the accuracy on the images that were held out."""
    images, test_images, labels, test_labels = load()
    coordinator = fh.distribute.Coordinator(ctx, in_flight=1)  # More would make gradients too old for this rate.
    data = coordinator.per_worker(lambda: (fh.asarray(images), fh.asarray(labels)))
    checkpoints, state, faults = fh.checkpoint.Manager(folder), new_state(), dict(FAULTS)
    checkpoints.save(state)
    done = 0
    while done < STEPS:
        losses = [coordinator.schedule(step, state, data) for _ in range(ROUND)]
        if done in faults:
            losses[ROUND // 4].result()
            preempt(cluster, faults.pop(done))
        try:
            coordinator.join()  # A lost worker never shows here: its steps run again elsewhere.
            checkpoints.save(state)
        except fh.errors.TaskLostError as error:
            print(f"lost {error.task}; back to step {recover(checkpoints, state)}")
        else:
            done += ROUND
            print(f"step {done:4}  loss {np.mean([loss.result() for loss in losses]):.3f}")
    assert state["steps"].item() == STEPS  # No step's updates were lost, or applied twice.
    return float(fh.mean(fh.argmax(predict(state["weights"], test_images), axis=1) == test_labels))


if __name__ == "__main__":
    with (
        fh.LocalCluster({"ps": 1, "worker": 2}) as cluster,
        fh.connect(cluster) as ctx,
        tempfile.TemporaryDirectory() as folder,
    ):
        result = train(cluster, ctx, folder)
    print(f"test accuracy {result:.1%}")
    assert result >= 0.97
