"""A long random program in floating point, whose state lives on one pool. The same seed gives the same program."""

import random

import numpy as np

import farhand as fh


class Program:
    """A step that raises has changed nothing and may be taken again, unless it sets `is_spoilt`."""

    def __init__(self, seed, ctx):
        draw, data = random.Random(seed), np.random.default_rng(seed)
        self.seed, self.count, self.is_spoilt = seed, 0, False
        self.pool = pool = ctx.pool(split_bytes=draw.choice([0, 1 << 16]), blocks=draw.choice([5, None]))
        self.shape = shape = draw.choice([(37, 6), (900, 40), (1500, 300)])
        self.x, self.y = (fh.asarray(data.random(shape), device=pool) for _ in range(2))
        self.w, self.total = fh.Variable(np.zeros(shape[1]), device=pool), fh.Variable(self.x * 0)
        self.adam, self.edge = fh.optim.Adam([self.w], 0.01), self.x[::-2, 1:]
        self.traced = fh.function(self._train)

    def step(self):
        draw = random.Random(f"{self.seed}/{self.count}")
        draw.choice(_STEPS)(self, draw)
        self.count += 1

    def state(self):
        return {"x": self.x, "y": self.y, "w": self.w, "total": self.total, "edge": self.edge}

    def _train(self, x, y):
        with fh.GradientTape() as tape:
            loss = fh.mean((x @ self.w - y[:, 0]) ** 2)
        self.adam.apply(tape.gradient(loss, [self.w]))

    def train(self, draw):
        self.is_spoilt = True
        draw.choice([self._train, self.traced])(self.x, self.y)
        self.is_spoilt = False

    def relax(self, draw):
        x = self.x
        x[1:-1] = (x[:-2] + x[2:] + self.y[1:-1]) / 3

    def mask(self, draw):
        self.y[self.y > self.x.mean() * draw.uniform(0.8, 1.5)] *= 0.9

    def shuffle(self, draw):
        self.y = fh.sin(self.y[fh.argsort(self.x[:, 0])] + self.x.std(axis=0)) ** 2

    def turn(self, draw):
        self.y = fh.resplit(fh.sort(self.y, axis=0), draw.choice([0, 1]))

    def upload(self, draw):
        self.y = (self.y + np.random.default_rng(draw.getrandbits(32)).random(self.shape)) / 2

    def draw(self, draw):
        self.y = (self.y + fh.random.default_rng(draw.getrandbits(32), device=self.pool).random(self.shape)) / 2

    def write_through_view(self, draw):
        self.edge[...] = self.edge * 0.5 + self.y[::-2, 1:] * 0.5

    def accumulate(self, draw):
        self.total.assign_add(self.x - self.y)

    def own_code(self, draw):
        self.y = fh.map_blocks(lambda block: np.sqrt(abs(block)), self.y, pure=draw.random() < 0.5)


_STEPS = [
    *(Program.train, Program.relax, Program.mask, Program.shuffle, Program.turn, Program.upload, Program.draw),
    *(Program.write_through_view, Program.accumulate, Program.accumulate, Program.own_code),
]
