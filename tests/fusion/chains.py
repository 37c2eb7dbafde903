"""Random chains of row-wise ops, written once for NumPy and for farhand."""

import random

import numpy as np

UNARY = ["abs", "negative", "square", "tanh", "sin", "floor", "sign"]
BINARY = ["add", "subtract", "multiply", "maximum", "minimum", "hypot"]


def inputs(rows, dtype):
    rng = np.random.default_rng(rows)
    shapes = {"x": (rows, 12), "y": (rows, 12), "v": (rows,), "row": (12,), "w": (12, 12), "narrow": (12, 5)}
    found = {name: rng.normal(size=shape).astype(dtype) for name, shape in shapes.items()}
    found["x"][::7, 3], found["y"][::5, 3] = 0.0, -0.0
    return found


def run(xp, seed, given, after_each=lambda: None):
    """Gives results of which some are chained to others, and some are names that were merely still in use."""
    choose = random.Random(seed)
    x, y, v, row, w, narrow = given.values()
    live, results = [x, y], []

    def step():
        a, b = choose.choice(live[-3:]), choose.choice(live)
        return choose.choice(
            [
                lambda: getattr(xp, choose.choice(UNARY))(a),
                lambda: getattr(xp, choose.choice(BINARY))(a, b),
                lambda: xp.exp(-xp.abs(a)) * 0.5 - b,
                lambda: xp.where(a > b, a, choose.choice([b, 2, -0.0, row])),
                lambda: (a > 0).astype(a.dtype) * row + b,
                lambda: a * v[:, None] / 3,
                lambda: a + ((v > 0).astype(v.dtype) + (v * 2).astype(np.int8))[:, None],
                lambda: xp.clip(a, -1, 1),
                lambda: (a.T * 0.5 + b.T).T,
                lambda: a[:, ::-1] - b,
                lambda: xp.tanh(a[:, ::-1]),
                lambda: xp.concat([a[1:] - b[:-1], a[:1]]),
                lambda: a @ w / 4,
                lambda: xp.tanh(a @ row)[:, None] * b,
                lambda: a - xp.mean(a, axis=1, keepdims=True),
                lambda: a - xp.mean(a, axis=0),
            ]
        )()

    def sink(a):
        return choose.choice(
            [
                lambda: xp.sum(a * a),
                lambda: xp.mean(a, axis=0),
                lambda: xp.std(a, axis=0),
                lambda: xp.max(a, axis=0),
                lambda: a.T @ xp.tanh(v),
                lambda: a.T @ (a @ narrow),
                lambda: xp.sum(a[2:] - a[:-2], axis=1),
                lambda: xp.argmax(x + xp.zeros_like(a), axis=choose.choice([0, 1])),
            ]
        )()

    for _ in range(choose.randint(3, 14)):
        live.append(step())
        after_each()
        if choose.random() < 0.3:
            results.append(sink(live[-1]))
            after_each()
        if len(live) > 3 and choose.random() < 0.15:
            live[choose.randrange(2, len(live))][5:-5:3] *= 0.5
        if len(live) > 3 and choose.random() < 0.7:
            del live[choose.randrange(2, len(live) - 1)]
    return [*results, sink(live[-1]), *live[2:]]
