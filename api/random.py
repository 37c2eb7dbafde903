"""Random numbers, drawn on the device that will hold them.

A generator is a seed and a count of its draws, both kept on the client, so it outlives any worker. A seed gives the
same numbers on any task, and one other series on any pool. They are not the numbers that NumPy gives for that seed.
The plain functions, such as `fh.random.normal`, share one generator, and draw wherever a new tensor would go.
"""

from __future__ import annotations

import contextlib
import importlib
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand import _sampling
from farhand._distributions import Distributions
from farhand._namespace._arguments import DeviceLike, Ints, as_dtype, as_ints, as_tensors
from farhand.client.arrays import nesting
from farhand.client.arrays.apply import apply_on, per_call
from farhand.client.arrays.array import Array
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.client.arrays.variable import Variable
from farhand.client.dispatch import placement, scope
from farhand.cluster.specs.device import Device
from farhand.ops import elementwise
from farhand.ops import random as ops
from farhand.ops.base import Op
from farhand.ops.rules import new_shape, one_axis
from farhand.protos.errors import InvalidArgumentError

__all__ = [
    "Generator",
    "RandomState",
    "beta",
    "binomial",
    "chisquare",
    "choice",
    "default_rng",
    "dirichlet",
    "exponential",
    "f",
    "gamma",
    "geometric",
    "gumbel",
    "hypergeometric",
    "laplace",
    "logistic",
    "lognormal",
    "logseries",
    "multinomial",
    "multivariate_normal",
    "negative_binomial",
    "noncentral_chisquare",
    "noncentral_f",
    "normal",
    "pareto",
    "permutation",
    "poisson",
    "power",
    "rand",
    "randint",
    "randn",
    "random",
    "random_integers",
    "random_sample",
    "rayleigh",
    "seed",
    "shuffle",
    "standard_cauchy",
    "standard_exponential",
    "standard_gamma",
    "standard_normal",
    "standard_t",
    "triangular",
    "uniform",
    "vonmises",
    "wald",
    "weibull",
    "zipf",
]

Seed: TypeAlias = int | Sequence[int] | np.random.SeedSequence | None

_CHECKER = np.random.default_rng(0)


class Generator(Distributions):
    """A source of random tensors, which threads may share. Make one with `default_rng`."""

    def __init__(self, seed: Seed = None, device: DeviceLike | None = None) -> None:
        self._device = None if device is None else Device(device)
        self._set_state((_as_key(seed), 0))
        self._made_in = None if seed is None else scope.mode.get().trace

    def _next_counter(self) -> np.uint64:
        # A range's iterator advances in one step of the interpreter, so no two threads get the same number.
        return np.uint64(next(self._counters))

    def _get_state(self) -> tuple[int, int]:
        return int(self._key), sys.maxsize - operator.length_hint(self._counters)

    def _set_state(self, state: Sequence[int]) -> None:
        seed, counter = state
        self._key, self._counters = np.uint64(seed), iter(range(counter, sys.maxsize))

    def _draw(self, op: Op, /, *parameters: Operand, **attrs: Any) -> Tensor:
        key = per_call(lambda: self._key, self._key, made_in=self._made_in)
        counter = per_call(self._next_counter, self._key, made_in=self._made_in)
        return apply_on(self._device, op, key, counter, *parameters, **attrs)

    def _stretch(self, draw: Tensor, scale: Operand, shift: Operand) -> Tensor:
        return apply_on(self._device, elementwise.add, apply_on(self._device, elementwise.multiply, draw, scale), shift)

    def _sample(self, name: str, size: Ints | None, /, *parameters: Operand, out: Any = None, **options: Any) -> Tensor:
        given = [x if isinstance(x, Array | int | float) else _as_array(x) for x in parameters]
        attrs: dict[str, Any] = {"name": name, "options": tuple(options.items())}
        if not any(isinstance(x, Array) for x in given):  # NumPy checks them, when it is asked for no numbers.
            ops.sample(_CHECKER, given, (0, *ops.batch_shape(name, list(map(np.shape, given)), None)), **attrs)
        return self._into(out, ops.draw, *given, size=size, **attrs)

    def _into(self, out: Any, op: Op, /, *parameters: Operand, size: Ints | None, **attrs: Any) -> Tensor:
        if out is None:
            return self._draw(op, *parameters, size=_as_size(size), **attrs)
        _outputs().check_target("a draw", out)
        like, size = out if isinstance(out, Array) else None, out.shape if size is None else as_ints(size)
        result: Tensor = _outputs().stored(
            "the draw", self._draw(op, *parameters, size=size, like=like, **attrs), out, "no"
        )
        return result

    def _beside(self, *operands: Any) -> contextlib.AbstractContextManager[Any]:
        """The scope for a draw of several ops, which is where a draw of one would be placed."""
        anchors = [anchor_of(x) for x in operands if isinstance(x, Tensor)]
        return scope.device(placement.choose(anchors, self._device, placement.context_of(anchors)).device)

    def random(self, size: Ints | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
        """Floats from 0 up to but not including 1, as float64 or float32."""
        return self._into(out, ops.unit, size=size, dtype=as_dtype(dtype))

    def uniform(self, low: Operand = 0.0, high: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """Floats spread evenly from `low` to `high`. Without `size`, those two give the shape."""
        if isinstance(low, int | float) and isinstance(high, int | float) and high < low:
            raise ValueError(f"uniform: high must not be less than low, but they are {high} and {low}")
        low, high = _as_float64(low), _as_float64(high)
        draw = self._draw(ops.unit, low, high, size=_as_size(size), dtype=as_dtype(np.float64))
        if isinstance(low, Array) or isinstance(high, Array):
            return self._stretch(draw, apply_on(self._device, elementwise.subtract, high, low), low)
        return self._stretch(draw, np.subtract(high, low), low)

    def normal(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """Normally distributed floats, with mean `loc` and standard deviation `scale`."""
        if isinstance(scale, int | float) and scale < 0:
            raise ValueError(f"normal: the scale must not be negative, but is {scale}")
        loc, scale = _as_float64(loc), _as_float64(scale)
        return self._stretch(self._draw(ops.standard_normal, loc, scale, size=_as_size(size)), scale, loc)

    def integers(
        self,
        low: Operand,
        high: Operand | None = None,
        size: Ints | None = None,
        dtype: DTypeLike | None = None,
        endpoint: bool = False,
    ) -> Tensor:
        """Integers from `low` to `high`, or from 0 to `low`. The upper end is left out unless `endpoint` is true."""
        low, high = (0, low) if high is None else (low, high)
        wanted, shape = as_dtype(dtype, np.int64), _as_size(size)
        if isinstance(low, int) and isinstance(high, int) and wanted.kind in "iu" and 0 not in (shape or ()):
            limits, last = np.iinfo(wanted), high if endpoint else high - 1
            if not limits.min <= low <= last <= limits.max:
                raise ValueError(f"integers: the range from {low} to {high} is empty, or does not fit {wanted}")
        return self._draw(ops.integers, low, high, size=shape, dtype=wanted, endpoint=bool(endpoint))

    def permutation(self, x: Operand, axis: int = 0) -> Tensor:
        """A copy of `x` shuffled along an axis. An integer stands for `arange(x)`."""
        if isinstance(x, int | np.integer):
            return self._draw(ops.permutation, n=max(int(x), 0))
        source = x if isinstance(x, Tensor | Variable) else np.asarray(x)
        axis = one_axis(operator.index(axis), source.ndim)
        order = self._draw(ops.permutation, n=source.shape[axis], like=x if isinstance(x, Array) else None)
        with scope.device(order.device):  # The generator's device outranks the caller's scope.
            return xp.take(source, order, axis=axis)

    def permuted(self, x: Operand, *, axis: int | None = None, out: Any = None) -> Tensor:
        """A copy of `x` with each line along an axis shuffled by itself, or with all elements shuffled."""
        source = _as_array(x)
        with self._beside(source):
            if axis is None:
                result = self.permutation(source.reshape(-1)).reshape(source.shape)
            else:
                axis = one_axis(operator.index(axis), source.ndim)
                keys = self.integers(2**64, size=source.shape, dtype=np.uint64)
                result = xp.take_along_axis(source, xp.argsort(keys, axis=axis), axis=axis)
        found: Tensor = _outputs().stored("permuted", result, out, "safe")
        return found

    def shuffle(self, x: Any, axis: int = 0) -> None:
        """Shuffles `x` in place along an axis."""
        _outputs().check_target("shuffle", x)
        if not x.ndim:
            raise TypeError("shuffle needs an array with at least one axis")
        _outputs().stored("shuffle", self.permutation(x, axis), x)

    def choice(
        self,
        a: Operand,
        size: Ints | None = None,
        replace: bool = True,
        p: Operand | None = None,
        axis: int = 0,
        shuffle: bool = True,
    ) -> Tensor:
        """Slices of `a` along an axis, evenly or with the probabilities `p`. An integer stands for `arange(a)`.

        Without `replace`, none is taken twice. They are always in random order, whatever `shuffle` says.
        """
        source, weights, shape = _as_array(a), None if p is None else _as_array(p), _as_size(size) or ()
        if not source.ndim and source.dtype.kind not in "iu":
            raise ValueError(f"choice takes an array or an integer, not one {source.dtype}")
        axis = one_axis(operator.index(axis), source.ndim) if source.ndim else 0
        length, count = source.shape[axis] if source.ndim else operator.index(source), math.prod(new_shape(shape))
        if count and (length < 1 or (count > length and not replace)):
            raise ValueError(f"choice cannot take {count} of {length} elements" + " with replace=False" * (length > 0))
        with self._beside(source, weights):
            if weights is not None:
                weights = xp.asarray(_sampling.probabilities(weights, length, 0 if replace else count))
            if weights is None and (replace or not count):
                chosen = self.integers(max(length, 1), size=shape)
            elif weights is None:
                chosen = _sampling.distinct(self, length, count).reshape(shape).copy()
            elif replace:
                chosen = _sampling.weighted(self, weights, shape)
            else:
                chosen = _sampling.weighted_and_distinct(self, weights, count).reshape(shape).copy()
            return as_scalar(xp.take(source, chosen, axis=axis) if source.ndim else chosen, size is None)

    def multivariate_normal(
        self,
        mean: Operand,
        cov: Operand,
        size: Ints | None = None,
        check_valid: str = "warn",
        tol: float = 1e-08,
        *,
        method: str = "svd",
    ) -> Tensor:
        """Normal vectors with that mean and covariance, along a last axis.

        If `cov` is a tensor and no covariance, reading the draw raises, unless `check_valid` is "ignore".
        """
        centre, spread = _as_array(mean), _as_array(cov)
        if "c" in (centre.dtype.kind, spread.dtype.kind):
            raise TypeError("multivariate_normal takes real parameters, not complex ones")
        if centre.ndim != 1 or spread.shape != centre.shape * 2:
            raise ValueError(
                f"multivariate_normal: a mean of shape {centre.shape} does not suit a cov of {spread.shape}"
            )
        with self._beside(centre, spread):
            root = _sampling.square_root(spread.astype(np.float64), method, check_valid, tol)
            drawn: Tensor = self.standard_normal((*(_as_size(size) or ()), len(centre))) @ root.T + centre
            return drawn

    def spawn(self, n_children: int) -> list[Self]:
        """New generators on the same device, independent of this one and of each other. Each counts as a draw."""
        _check_untraced(self, "spawn")
        seeds = [[int(self._key), int(self._next_counter()), 1] for _ in range(n_children)]
        return [type(self)(seed, self._device) for seed in seeds]

    def __repr__(self) -> str:
        seed, draws = self._get_state()
        return f"<{type(self).__name__} seed={seed} draws={draws} device={self._device}>"


class RandomState(Generator):
    """A generator that also has NumPy's older names. The functions of `fh.random` are the methods of a shared one."""

    def seed(self, seed: Seed = None) -> None:
        """Starts again from this seed, or from the operating system's if it is None."""
        _check_untraced(self, "seed")
        self._set_state((_as_key(seed), 0))

    def rand(self, *shape: int) -> Tensor:
        """Floats from 0 up to but not including 1, with these lengths of the axes."""
        return self.random(shape or None)

    def randn(self, *shape: int) -> Tensor:
        """Standard normal floats, with these lengths of the axes."""
        return self.standard_normal(shape or None)

    def randint(
        self, low: Operand, high: Operand | None = None, size: Ints | None = None, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Integers from `low` up to but not including `high`, or from 0 up to `low`."""
        return self.integers(low, high, size, dtype)

    def random_integers(self, low: Operand, high: Operand | None = None, size: Ints | None = None) -> Tensor:
        """Integers from `low` to `high`, or from 1 to `low`, with both ends."""
        return self.integers(*((1, low) if high is None else (low, high)), size, endpoint=True)

    def random_sample(self, size: Ints | None = None) -> Tensor:
        """Floats from 0 up to but not including 1."""
        return self.random(size)


def default_rng(seed: Seed | Generator = None, device: DeviceLike | None = None) -> Generator:
    """A new generator, seeded by the operating system if `seed` is None.

    It draws on `device`. Without one, each draw is placed as any other op is. A generator given as `seed` is
    returned as it is.
    """
    if not isinstance(seed, Generator):
        return Generator(seed, device)
    if device is not None:
        raise TypeError("default_rng takes a generator or a device, not both, since a generator has its own")
    return seed


def state_of(generator: Generator) -> tuple[int, int]:
    """The seed, and the counter of the next draw."""
    return generator._get_state()


def set_state(generator: Generator, state: Sequence[int]) -> None:
    generator._set_state(state)


def _check_untraced(generator: Generator, method: str) -> None:
    if scope.mode.get().trace not in (None, generator._made_in):
        raise InvalidArgumentError(
            f"{method} would run only while this function is traced, and not at each call. Call it outside the function"
        )


def _as_key(seed: Seed) -> int:
    if isinstance(seed, int | np.integer) and 0 <= int(seed) < 2**64:
        return int(seed)
    sequence = seed if isinstance(seed, np.random.SeedSequence) else np.random.SeedSequence(seed)
    return int(sequence.generate_state(1, np.uint64)[0])


def _as_size(size: SupportsIndex | Sequence[SupportsIndex] | None) -> tuple[int, ...] | None:
    return None if size is None else as_ints(size)


def _outputs() -> Any:
    """It comes with all of NumPy's further functions, which a plain draw need not load."""
    return importlib.import_module("farhand._numpy.pointwise.outputs")


def _as_array(x: Operand) -> Any:
    """A tensor, or a NumPy array for host data, which can be checked at once."""
    return as_tensors(x)[0] if isinstance(x, Array) or nesting.holds_tensors(x) else np.asarray(x)


def _as_float64(x: Operand) -> Any:
    """A parameter that cannot overflow in `high - low`, nor change between the draw's check and its use."""
    if isinstance(x, Tensor | Variable):
        return xp.asarray(x, dtype=xp.result_type(x.dtype, xp.float64))
    if isinstance(x, int | float):  # Second, since a traced float is both, and `float` would tie the trace to it.
        return float(x)
    return np.asarray(x).astype(np.float64, casting="same_kind")


_shared = RandomState()
beta = _shared.beta
binomial = _shared.binomial
chisquare = _shared.chisquare
choice = _shared.choice
dirichlet = _shared.dirichlet
exponential = _shared.exponential
f = _shared.f
gamma = _shared.gamma
geometric = _shared.geometric
gumbel = _shared.gumbel
hypergeometric = _shared.hypergeometric
laplace = _shared.laplace
logistic = _shared.logistic
lognormal = _shared.lognormal
logseries = _shared.logseries
multinomial = _shared.multinomial
multivariate_normal = _shared.multivariate_normal
negative_binomial = _shared.negative_binomial
noncentral_chisquare = _shared.noncentral_chisquare
noncentral_f = _shared.noncentral_f
normal = _shared.normal
pareto = _shared.pareto
permutation = _shared.permutation
poisson = _shared.poisson
power = _shared.power
rand = _shared.rand
randint = _shared.randint
randn = _shared.randn
random = _shared.random
random_integers = _shared.random_integers
random_sample = _shared.random_sample
rayleigh = _shared.rayleigh
seed = _shared.seed
shuffle = _shared.shuffle
standard_cauchy = _shared.standard_cauchy
standard_exponential = _shared.standard_exponential
standard_gamma = _shared.standard_gamma
standard_normal = _shared.standard_normal
standard_t = _shared.standard_t
triangular = _shared.triangular
uniform = _shared.uniform
vonmises = _shared.vonmises
wald = _shared.wald
weibull = _shared.weibull
zipf = _shared.zipf
