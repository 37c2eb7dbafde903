"""Trains a 64-64-10 network on scikit-learn's digits with Adam, on a pool that loses a worker on the way.

The images are split and the weights are whole on each worker, so a step exchanges only sums of gradients. There is no
strategy, coordinator or checkpoint: the pool rebuilds what the worker held.
"""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import farhand as fh

STEPS, RATE = 60, 0.015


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
def step(weights, optimizer, images, labels):
    with fh.GradientTape() as tape:
        loss = fh.mean(fh.nn.sparse_softmax_cross_entropy(predict(weights, images), labels))
    optimizer.apply(tape.gradient(loss, weights))
    return loss


def accuracy(weights, images, labels):
    return float(fh.mean(fh.argmax(predict(weights, images), axis=1) == labels))


def train(device, halfway=lambda: None):
    """Returns the accuracy on the images that were held out, and the weights."""
    images, test_images, labels, test_labels = (fh.asarray(array, device=device) for array in load())
    weights = new_weights(device)
    optimizer = fh.optim.Adam(weights, RATE)
    for number in range(1, STEPS + 1):
        loss = step(weights, optimizer, images, labels)
        if number % 10 == 0:
            print(f"step {number:2}  loss {loss:.3f}")
        if number == STEPS // 2:
            halfway()
    return accuracy(weights, test_images, test_labels), [weight.numpy() for weight in weights]


def kill(cluster, task):
    print(f"killing {task}")
    cluster.kill(task)


if __name__ == "__main__":
    with fh.LocalCluster({"worker": 3}) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(blocks=6, split_bytes=64 << 10)  # By default, a data set this small would be kept whole.
        result, weights = train(pool, halfway=lambda: kill(cluster, "/job:worker/task:1"))
        stats = pool.stats()
        print(f"test accuracy {result:.1%}, with {stats.ops_replayed} ops replayed\n\nagain, undisturbed")
        _, undisturbed = train(pool)
    assert result >= 0.97
    assert stats.recoveries == 1
    assert [weight.tobytes() for weight in weights] == [weight.tobytes() for weight in undisturbed]
    print("both runs' weights have the same bits")
