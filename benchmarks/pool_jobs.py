"""Nine whole-array programs, written once for every library in libraries.py.

Each puts its inputs in place, and returns the function to be timed. That gives small results, which are then fetched.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from libraries import NumPy

Run = Callable[[], Sequence[Any]]
DIGITS = 7  # To which answers must agree.


class Setting:
    """A library, and the same inputs for each. `data` and `steps` scale their size and the number of iterations."""

    def __init__(self, library: NumPy, data: float = 1, steps: float = 1) -> None:
        self.library, self.xp, self._data, self._steps = library, library.xp, data, steps
        self._random = np.random.default_rng(0)
        self.input_bytes = 0

    def rows(self, count: int, *rest: int, low: float = -1, high: float = 1) -> Any:
        return self._spread((max(round(count * self._data), 100), *rest), low, high)

    def square(self, side: int) -> Any:
        return self._spread((round(side * math.sqrt(self._data)),) * 2, 0, 1)

    def small(self, *shape: int) -> Any:
        return self.library.whole(self._random.uniform(-1, 1, shape))

    def steps(self, count: int) -> range:
        return range(max(round(count * self._steps), 1))

    def _spread(self, shape: tuple[int, ...], low: float, high: float) -> Any:
        array = self._random.uniform(low, high, shape)
        self.input_bytes += array.nbytes
        return self.library.spread(array)


Job = Callable[[Setting], Run]


def formula(setting: Setting) -> Run:
    """The mean equivalent potential temperature of air parcels: about 40 elementwise ops."""
    xp, ranges = setting.xp, ((240, 310), (0.05, 1), (500, 1030))
    kelvin, humidity, pressure = (setting.rows(10_000_000, low=low, high=high) for low, high in ranges)

    def run() -> list[Any]:
        celsius = kelvin - 273.15
        over_water, over_ice = 17.67 * celsius / (celsius + 243.5), 22.46 * celsius / (celsius + 272.62)
        vapour = 6.112 * humidity * xp.exp(xp.where(celsius > 0, over_water, over_ice))
        mixing = 0.622 * vapour / (pressure - vapour)
        condensing = 2840 / (3.5 * xp.log(kelvin) - xp.log(vapour) - 4.805) + 55
        dry = kelvin * xp.exp(0.2854 * (1 - 0.28 * mixing) * xp.log(1000 / pressure))
        return [xp.mean(dry * xp.exp((3376 / condensing - 2.54) * mixing * (1 + 0.81 * mixing)))]

    return run


def stencil(setting: Setting) -> Run:
    """Heat spreads through a plate."""
    plate, steps = setting.square(3600), setting.steps(16)
    return lambda: [setting.xp.std(setting.library.diffused(plate + 0.0, steps))]


def _fit(setting: Setting, rows: int, steps: int) -> Run:
    xp, x, y, guess = setting.xp, setting.rows(rows, 32), setting.rows(rows), setting.small(32)

    def run() -> list[Any]:
        weights = guess
        for _ in setting.steps(steps):
            slope = x.T @ (xp.tanh(x @ weights) - y)
            weights = setting.library.carried(weights - slope * (0.1 / x.shape[0]))
        return [weights]

    return run


def descent(setting: Setting) -> Run:
    """Gradient descent for one neuron."""
    return _fit(setting, 1_500_000, 15)


def small_steps(setting: Setting) -> Run:
    """The same, in steps so short that each op's overhead shows."""
    return _fit(setting, 40_000, 100)


def clusters(setting: Setting) -> Run:
    """Lloyd's algorithm."""
    xp, points, guess = setting.xp, setting.rows(800_000, 20), setting.small(10, 20)
    numbers = setting.library.whole(np.arange(10).reshape(1, 10))

    def run() -> list[Any]:
        means = guess
        for _ in setting.steps(6):
            closest = xp.argmax(points @ means.T - 0.5 * xp.sum(means**2, axis=1), axis=1)
            belongs = (closest[:, None] == numbers).astype(points.dtype)
            means = setting.library.carried(belongs.T @ points / (xp.sum(belongs, axis=0)[:, None] + 1))
        return [means]

    return run


def correlation(setting: Setting) -> Run:
    """Between two time series, at each of many places."""
    xp, first, second = setting.xp, setting.rows(3000, 10_000), setting.rows(3000, 10_000)

    def run() -> list[Any]:
        a, b = (series - xp.mean(series, axis=0) for series in (first, second))
        return [xp.sum(a * b, axis=0) / xp.sqrt(xp.sum(a * a, axis=0) * xp.sum(b * b, axis=0))]

    return run


def svd(setting: Setting) -> Run:
    """Of a tall matrix whose columns are correlated, with its left vectors."""
    x = setting.rows(400_000, 40, low=0)

    def run() -> list[Any]:
        left, values = setting.library.thin_svd(x)
        return [values, setting.xp.sum(setting.xp.abs(left), axis=0)]

    return run


def transpose(setting: Setting) -> Run:
    """How far each row of a matrix is from its column."""
    x = setting.square(5500)
    return lambda: [setting.xp.mean(setting.xp.abs(x - setting.library.transposed(x)), axis=1)]


def sort(setting: Setting) -> Run:
    """The percentiles of a vector."""
    x = setting.rows(15_000_000)
    return lambda: [setting.xp.sort(x)[:: x.shape[0] // 100]]


JOBS: list[Job] = [formula, stencil, descent, small_steps, clusters, correlation, svd, transpose, sort]
ITERATIVE: list[Job] = [stencil, descent, small_steps, clusters]


def prepared(job: Job, setting: Setting) -> Callable[[], np.ndarray]:
    """A function that runs the job and gives all its results in one vector."""
    run = job(setting)
    return lambda: np.concatenate([np.ravel(result) for result in setting.library.fetch(run())])


def check(found: Any, wanted: Any, digits: int = DIGITS) -> None:
    np.testing.assert_allclose(found, wanted, rtol=10**-digits, atol=10**-digits / 100, equal_nan=False)
