"""Trains a 64-64-10 network on scikit-learn's digits, with the variables on a ps task and two workers taking turns."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farhand as fh

STEPS, BATCH, RATE = 2000, 64, 0.3


def load():
    images, labels = load_digits(return_X_y=True)
    return train_test_split((images / 8 - 1).astype(np.float32), labels, test_size=0.2, random_state=0, stratify=labels)


def new_weights(device):
    rng = np.random.default_rng(0)
    values = [rng.normal(0, 0.15, (64, 64)), np.zeros(64), rng.normal(0, 0.15, (64, 10)), np.zeros(10)]
    return [fh.Variable(value.astype(np.float32), device=device) for value in values]


def predict(weights, images):
    w1, b1, w2, b2 = weights
    return fh.nn.relu(images @ w1 + b1) @ w2 + b2


@fh.function
def step(weights, images, labels, rng):
    batch = rng.integers(0, labels.shape[0], BATCH)
    with fh.GradientTape() as tape:
        loss = fh.mean(fh.nn.sparse_softmax_cross_entropy(predict(weights, images[batch]), labels[batch]))
    for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(RATE * gradient)
    return loss


def accuracy(weights, images, labels):
    return float(fh.mean(fh.argmax(predict(weights, images), axis=1) == labels))


def train(ps, workers):
    """Returns the accuracy on the images that were held out."""
    images, test_images, labels, test_labels = load()
    weights, rng = new_weights(ps), fh.random.default_rng(0)
    shards = [
        (worker, *(fh.asarray(data[index :: len(workers)], device=worker) for data in (images, labels)))
        for index, worker in enumerate(workers)
    ]
    for number in range(1, STEPS + 1):
        worker, *shard = shards[number % len(shards)]
        with fh.device(worker):
            loss = step(weights, *shard, rng)
        if number % 400 == 0:
            print(f"step {number:4}  loss {loss:.3f}")
    return accuracy(weights, test_images, test_labels)


if __name__ == "__main__":
    with fh.LocalCluster({"ps": 1, "worker": 2}) as cluster, fh.connect(cluster) as ctx:
        result = train("/job:ps", ctx.devices("/job:worker"))
    print(f"test accuracy {result:.1%}")
    assert result >= 0.97
