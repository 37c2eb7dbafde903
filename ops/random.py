"""Random draws, as pure functions of a key and a counter, which are each op's first two operands.

NumPy makes the numbers whatever the device, so that every device draws the same ones.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Result, Shape, define
from farhand.ops.rules import Input, as_meta, broadcast, new_shape, shape_of, stretches, unbroadcast
from farhand.protos.errors import UnimplementedError


def stream(key: Any, counter: Any, *run: int) -> np.random.Generator:
    """A pool has one for each `run` of a draw."""
    # PCG64 by name, since NumPy may change which algorithm is its default.
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(int(key), spawn_key=(int(counter), *run))))


def _shape(name: str, size: Shape | None, parameters: tuple[Input, ...]) -> Shape:
    if any(as_meta(x).dtype.kind == "c" for x in parameters if not isinstance(x, int)):
        raise TypeError(f"{name} takes real parameters, not complex ones")
    return _fitted(name, broadcast(name, *map(shape_of, parameters)), size)


def _fitted(name: str, shape: Shape, size: Shape | None) -> Shape:
    if size is not None and not stretches(shape, new_shape(size)):
        raise ValueError(f"{name}: parameters of shape {shape} cannot be broadcast to the size {size}")
    return shape if size is None else size


def _size(size: Shape | None, parameters: tuple[Any, ...]) -> Shape:
    return np.broadcast_shapes(*map(np.shape, parameters)) if size is None else size


def _unit(xp: Any, key: Any, counter: Any, *ends: Any, size: Shape | None, dtype: DType) -> Any:
    if ends:
        width = np.subtract(ends[1], ends[0], dtype=np.float64)
        if not np.all(np.isfinite(width)):
            raise OverflowError("uniform: high - low must be finite")
        if np.any(width < 0):
            raise ValueError("uniform: high must not be less than low")
    return xp.asarray(stream(key, counter).random(_size(size, ends), dtype))


def _unit_rule(key: Input, counter: Input, *ends: Input, size: Shape | None, dtype: DType) -> Result:
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"random draws float32 or float64, not {dtype}")
    return _shape("uniform", size, ends), dtype


def _standard_normal(xp: Any, key: Any, counter: Any, loc: Any, scale: Any, *, size: Shape | None) -> Any:
    if np.any(scale < 0):
        raise ValueError("normal: the scale must not be negative")
    return xp.asarray(stream(key, counter).standard_normal(_size(size, (loc, scale))))


def _standard_normal_rule(key: Input, counter: Input, *parameters: Input, size: Shape | None) -> Result:
    return _shape("normal", size, parameters), np.dtype(np.float64)


def _integers(xp: Any, key: Any, counter: Any, low: Any, high: Any, **options: Any) -> Any:
    return xp.asarray(stream(key, counter).integers(low, high, **options), dtype=options["dtype"])


def _integers_rule(
    key: Input, counter: Input, *ends: Input, size: Shape | None, dtype: DType, endpoint: bool
) -> Result:
    if dtype.kind not in "biu":
        raise TypeError(f"integers draws an integer dtype or bool, not {dtype}")
    return _shape("integers", size, ends), dtype


def _permutation(xp: Any, key: Any, counter: Any, *, n: int) -> Any:
    return xp.asarray(stream(key, counter).permutation(n), dtype=xp.int64)


# A distribution's parameters place, shape and check these two draws, but do not change their values. The caller shifts
# and scales with ordinary ops, through which gradients can pass.
unit = define("random.unit", _unit, _unit_rule, gradient=NOT_DIFFERENTIABLE, pattern="random")
standard_normal = define(
    "random.standard_normal", _standard_normal, _standard_normal_rule, gradient=NOT_DIFFERENTIABLE, pattern="random"
)

integers = define("random.integers", _integers, _integers_rule, gradient=NOT_DIFFERENTIABLE, pattern="random")
permutation = define(
    "random.permutation",
    _permutation,
    lambda key, counter, *, n: (new_shape((n,)), np.dtype(np.int64)),
    gradient=NOT_DIFFERENTIABLE,
    pattern="random",
)


class Distribution(NamedTuple):
    """One of the methods of NumPy's generator, whose parameters are an op's operands."""

    parameters: list[str]
    dtype: DType
    counts: list[str]  # The parameters that are integers.
    vector: str | None  # The one whose last axis is also that of each draw.


def _distribution(
    parameters: str, dtype: type = np.float64, *, counts: str = "", vector: str | None = None
) -> Distribution:
    return Distribution(parameters.split(), np.dtype(dtype), counts.split(), vector)


DISTRIBUTIONS = {
    "beta": _distribution("a b"),
    "binomial": _distribution("n p", np.int64, counts="n"),
    "chisquare": _distribution("df"),
    "dirichlet": _distribution("alpha", vector="alpha"),
    "exponential": _distribution("scale"),
    "f": _distribution("dfnum dfden"),
    "gamma": _distribution("shape scale"),
    "geometric": _distribution("p", np.int64),
    "gumbel": _distribution("loc scale"),
    "hypergeometric": _distribution("ngood nbad nsample", np.int64, counts="ngood nbad nsample"),
    "laplace": _distribution("loc scale"),
    "logistic": _distribution("loc scale"),
    "lognormal": _distribution("mean sigma"),
    "logseries": _distribution("p", np.int64),
    "multinomial": _distribution("n pvals", np.int64, counts="n", vector="pvals"),
    "multivariate_hypergeometric": _distribution("colors nsample", np.int64, counts="colors nsample", vector="colors"),
    "negative_binomial": _distribution("n p", np.int64),
    "noncentral_chisquare": _distribution("df nonc"),
    "noncentral_f": _distribution("dfnum dfden nonc"),
    "pareto": _distribution("a"),
    "poisson": _distribution("lam", np.int64),
    "power": _distribution("a"),
    "rayleigh": _distribution("scale"),
    "standard_cauchy": _distribution(""),
    "standard_exponential": _distribution(""),
    "standard_gamma": _distribution("shape"),
    "standard_normal": _distribution(""),
    "standard_t": _distribution("df"),
    "triangular": _distribution("left mode right"),
    "vonmises": _distribution("mu kappa"),
    "wald": _distribution("mean scale"),
    "weibull": _distribution("a"),
    "zipf": _distribution("a", np.int64),
}
_UNBATCHED = ("dirichlet", "multivariate_hypergeometric")  # NumPy takes one set of parameters for these.


def core_axes(name: str | None) -> list[int]:
    """For each parameter, how many of its last axes belong to a single draw. The ops of their own have no `name`."""
    if name is None:
        return [0, 0]
    return [int(each == DISTRIBUTIONS[name].vector) for each in DISTRIBUTIONS[name].parameters]


def batch_shape(name: str, shapes: list[Shape], size: Shape | None) -> Shape:
    """The shape in which the draws are laid out."""
    pairs = list(zip(shapes, core_axes(name), strict=True))
    if any(len(shape) < core or (len(shape) > core and name in _UNBATCHED) for shape, core in pairs):
        raise ValueError(
            f"{name} needs a vector for {DISTRIBUTIONS[name].vector}, but its parameters have shapes {shapes}"
        )
    return _fitted(name, broadcast(name, *[shape[: len(shape) - core] for shape, core in pairs]), size)


def sample(source: np.random.Generator, parameters: Any, size: Shape, *, name: str, options: Any) -> Any:
    # NumPy's checks of some parameters refuse an array with no axes.
    given = [x.item() if isinstance(x, np.ndarray | np.generic) and not x.ndim else x for x in parameters]
    return getattr(source, name)(*given, size=size, **dict(options))


def _draw(xp: Any, key: Any, counter: Any, *parameters: Any, name: str, size: Shape | None, options: Any) -> Any:
    size = batch_shape(name, list(map(np.shape, parameters)), size)
    return xp.asarray(sample(stream(key, counter), parameters, size, name=name, options=options))


def _draw_rule(key: Input, counter: Input, *parameters: Input, name: str, size: Shape | None, options: Any) -> Result:
    known, dtype = DISTRIBUTIONS[name], dict(options).get("dtype")
    if dtype is not None and dtype not in (np.float32, np.float64):
        raise TypeError(f"{name} draws float32 or float64, not {dtype}")
    last: Shape = ()
    for which, x in zip(known.parameters, map(as_meta, parameters), strict=True):
        if x.dtype.kind == "c" or (which in known.counts and x.dtype.kind == "f" and x.ndim):
            raise TypeError(
                f"{name} takes {'integers' if which in known.counts else 'real numbers'} for {which}, not {x.dtype}"
            )
        last = x.shape[-1:] if which == known.vector else last
    return batch_shape(name, list(map(shape_of, parameters)), size) + last, known.dtype if dtype is None else dtype


def _draw_gradient(xp: Any, g: Any, y: Any, key: Any, counter: Any, *parameters: Any, name: str, **_: Any) -> list[Any]:
    """For a parameter that only shifts or stretches the draw."""
    given = dict(zip(DISTRIBUTIONS[name].parameters, parameters, strict=True))

    def partial(which: str) -> Any:
        if name == "lognormal":
            found = g * y if which == "mean" else xp.nn.div_no_nan(g * y * (xp.log(y) - given["mean"]), given["sigma"])
        elif which == "loc" or (which == "scale" and name != "wald"):
            found = g if which == "loc" else xp.nn.div_no_nan(g * (y - given.get("loc", 0)), given["scale"])
        else:
            raise UnimplementedError(f"{name} has no gradient for {which}; wrap that in fh.stop_gradient")
        return unbroadcast(xp, found, given[which])

    return [None, None, *(functools.partial(partial, which) for which in given)]


draw = define("random.draw", _draw, _draw_rule, gradient=_draw_gradient, pattern="random")
"""From one of `DISTRIBUTIONS`. `options` are pairs of NumPy's further keywords and their values."""
