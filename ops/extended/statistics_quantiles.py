"""Exact quantiles. Each is one element of its line in sorted order, or lies between two neighbours there."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops import indexing, sharding
from farhand.ops.base import DType, Result, Shape, define
from farhand.ops.elementwise import BEYOND_THE_STANDARD
from farhand.ops.extended.statistics_tables import TILE
from farhand.ops.rules import Input, as_meta, one, shape_of
from farhand.ops.searching import INDEX, stable_order
from farhand.ops.sharding import Call, Labels, Plan, _blockwise

MEDIAN = "median"  # A method of our own, since NumPy's median rounds and overflows unlike any of its quantiles.
# The plotting positions of the methods that are continuous in q, as Hyndman and Fan number them from 4 to 9.
_CONTINUOUS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "linear": (1, 1),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
_PICKING = ("inverted_cdf", "closest_observation", "lower", "higher", "nearest")
METHODS = (*_CONTINUOUS, *_PICKING, "averaged_inverted_cdf", "midpoint")
_LONG_LINE, _FEW_RANKS = 1 << 12, 16  # For longer lines and fewer ranks, selecting beats sorting.


class Ranks(NamedTuple):
    """The places in sorted order between which quantiles lie, and how far along. None stands for no mixing."""

    below: NDArray[Any]
    above: NDArray[Any]
    share: NDArray[Any] | None


def ranks_of(counts: NDArray[Any], q: NDArray[Any], method: str) -> Ranks:
    """For lines of so many elements. The arithmetic is in q's precision, in which NumPy decides the close cases."""
    last = np.maximum(counts - 1, 0)
    if method == MEDIAN:
        return Ranks(last // 2, counts // 2, None)
    if method == "linear" and q.dtype.kind != "f":
        return Ranks(end := last * q.astype(INDEX), end, None)
    q = q if q.dtype.kind == "f" else q.astype(float)
    place = _place(counts.astype(q.dtype), last.astype(q.dtype), q, method)
    floor = np.floor(place)
    below, above = (np.clip(floor.astype(float) + step, 0, last).astype(INDEX) for step in (0, 1))
    if method in _PICKING:
        return Ranks(below, below, None)
    if method == "averaged_inverted_cdf":
        return Ranks(below, above, np.where(place == floor, 0.5, 1).astype(q.dtype))
    return Ranks(below, above, place - floor)


def _place(count: NDArray[Any], last: NDArray[Any], q: NDArray[Any], method: str) -> Any:
    if method == "linear":
        return last * q
    if method in _CONTINUOUS:
        alpha, beta = _CONTINUOUS[method]
        return count * q + (alpha + q * (1 - alpha - beta)) - 1
    if method == "midpoint":
        return (np.floor(last * q) + np.ceil(last * q)) / 2
    if rounding := {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}.get(method):
        return rounding(last * q)
    place = count * q - 1
    if method == "closest_observation":  # A tie goes to the observation whose number, counted from 1, is even.
        place -= 0.5
        return np.where(place % 2 == 1, place, np.floor(place) + 1)
    return np.ceil(place) if method == "inverted_cdf" else place


def mixed(low: NDArray[Any], high: NDArray[Any], ranks: Ranks, method: str, dtype: DType) -> NDArray[Any]:
    """The quantiles, from the elements at their ranks."""
    if method == MEDIAN:
        one_only, pair = np.asarray(np.mean([low], axis=0)), np.asarray(np.mean([low, high], axis=0))
        return np.where(ranks.below == ranks.above, one_only, pair)
    if ranks.share is None:
        return low.astype(dtype)
    gap, share = (high - low).astype(dtype), ranks.share
    # Going from the nearer end keeps the result between the two.
    between: NDArray[Any] = np.where(
        share < 0.5, low + gap * share.astype(dtype), high - gap * (1 - share).astype(dtype)
    )
    return between


def are_void(counts: Any, length: int, skip_nan: bool) -> Any:
    """Whether the quantiles are NaN, for lines of that length of which so many elements are numbers."""
    return counts < (1 if skip_nan else max(length, 1))


def checked(q: Any) -> NDArray[Any]:
    """As a vector."""
    vector = np.ravel(q)
    if not (is_valid := (vector >= 0) & (vector <= 1)).all():
        wrong = vector[~is_valid][0]
        raise ValueError(f"a quantile must be from 0 to 1, and a percentile from 0 to 100, not {wrong:g} ({wrong:.1%})")
    return vector


def check_weights(has_negative: Any, totals: Any = 1) -> None:
    if has_negative:
        raise ValueError("the weights of a quantile must not be negative")
    if not np.all(np.isfinite(totals) & (totals > 0)):
        raise ValueError("the weights of a quantile must be finite, and not all zero")


def short_of(running: NDArray[Any], totals: Any, q: NDArray[Any]) -> NDArray[Any]:
    """For each row of running sums of weights and each q, how many fall short of it. A sum of 0 always does."""
    shares = (running / totals).astype(q.dtype if q.dtype.kind == "f" else float, copy=False)
    wanted = np.maximum(q.astype(shares.dtype), np.finfo(shares.dtype).smallest_subnormal)
    if len(q) < len(shares):
        found = np.array([np.count_nonzero(shares < each, axis=1) for each in wanted], INDEX)
        return found.reshape(len(q), len(shares)).T
    return np.array([np.searchsorted(row, wanted) for row in shares])


def _tiles(shape: Shape, lines: int) -> Iterator[tuple[Any, ...]]:
    """Keys that cover an array of that shape, about so many elements at a time."""
    if math.prod(shape) <= lines:
        yield ()
    elif (row := math.prod(shape[1:])) <= lines:
        yield from ((slice(at, at + lines // row),) for at in range(0, shape[0], lines // row))
    else:
        yield from ((at, *key) for at in range(shape[0]) for key in _tiles(shape[1:], lines))


def _settle(line: NDArray[Any], ranks: NDArray[Any]) -> None:
    """Puts these ascending ranks in their places. NumPy's selection is only vectorised for one at a time."""
    if len(ranks):
        rank = ranks[middle := len(ranks) // 2]
        line.partition(rank)
        _settle(line[:rank], ranks[:middle])
        _settle(line[rank + 1 :], ranks[middle + 1 :] - rank - 1)


def _unweighted(lines: NDArray[Any], counts: NDArray[Any], q: NDArray[Any], method: str, dtype: DType) -> NDArray[Any]:
    ranks = ranks_of(counts, q, method)
    if lines.shape[1] < _LONG_LINE or 2 * len(q) > _FEW_RANKS:
        lines.sort()
    else:
        for line, wanted in zip(lines, np.hstack(ranks[:2]), strict=True):
            _settle(line, np.unique(wanted))
    return mixed(
        np.take_along_axis(lines, ranks.below, 1), np.take_along_axis(lines, ranks.above, 1), ranks, method, dtype
    )


def _weighted(lines: NDArray[Any], weights: NDArray[Any], q: NDArray[Any], skip_nan: bool) -> NDArray[Any]:
    order, has_negative, is_nan = stable_order(lines), (weights < 0).any(), np.isnan(lines)
    if skip_nan:
        weights = np.where(is_nan, is_nan.all(axis=1, keepdims=True), weights)
    running = np.cumsum(np.take_along_axis(weights, order, 1), axis=1, dtype=float)
    check_weights(has_negative, totals := running[:, -1:])
    return np.take_along_axis(lines, np.take_along_axis(order, short_of(running, totals, q), 1), 1)


def _quantile(xp: Any, x: Any, q: Any, *weights: Any, axes: Shape, method: str, skip_nan: bool) -> Any:
    x, vector = np.asarray(x), checked(q)
    dtype, q_shape = _dtype(x.dtype, _kind_of(q), method), np.shape(q)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    shape, length = tuple([x.shape[axis] for axis in kept]), math.prod([x.shape[axis] for axis in axes])
    result = np.empty((len(vector), *shape), dtype)
    if not x.size:
        return np.full(q_shape + shape, np.nan if result.size else 0, dtype)
    x, *weights = (np.broadcast_to(each, x.shape).transpose(*kept, *axes) for each in (x, *weights))  # type: ignore[assignment]
    for key in _tiles(shape, max(1, TILE // max(length, len(vector)))):
        lines, target = np.array(x[key], order="C").reshape(-1, length), result[:, *key]
        counts = np.full((len(lines), 1), length)
        if (is_nan := np.isnan(lines)).any():
            counts -= np.count_nonzero(is_nan, axis=1, keepdims=True)
        if weights:
            found = _weighted(lines, weights[0][key].reshape(lines.shape), vector, skip_nan)
        else:
            found = _unweighted(lines, counts, vector, method, dtype)
        if (is_void := are_void(counts[:, 0], length, skip_nan)).any():
            found[is_void] = np.nan
        # Which of two zeros comes first is the sort's whim, so only one kind is given.
        target[...] = (found + dtype.type(0)).T.reshape(target.shape)
    return result.reshape(q_shape + shape)


def _kind_of(q: Any) -> Any:
    return getattr(q, "dtype", type(q))


@functools.lru_cache(maxsize=256, typed=True)
def _dtype(given: DType, q: Any, method: str) -> DType:
    """`q` is a dtype, or the type of a Python number."""
    if method == MEDIAN:
        return np.asarray(np.mean(one(given))).dtype
    try:
        found: DType = np.quantile(one(given), q(1) if isinstance(q, type) else one(q), method=method).dtype  # type: ignore[call-overload]
    except TypeError:
        raise TypeError(f"{method} quantiles are not defined for {given}; convert with astype first") from None
    return found


def _rule(x: Input, q: Input, *weights: Input, axes: Shape, method: str, skip_nan: bool) -> Result:
    x, q_shape = as_meta(x), shape_of(q)
    if any(as_meta(each).dtype.kind == "c" for each in (q, *weights)):
        raise TypeError("the q and the weights of a quantile must be real numbers")
    if len(q_shape) > 2:
        raise ValueError(f"q must be a number or a vector, not of shape {q_shape}")
    dtype = _dtype(x.dtype, _kind_of(q), method)
    if method != MEDIAN and any(not x.shape[axis] for axis in axes):
        raise IndexError(f"a quantile needs at least one element, but shape {x.shape} has none along axes {axes}")
    return (*q_shape, *[n for axis, n in enumerate(x.shape) if axis not in axes]), dtype


def _gradient(xp: Any, g: Any, y: Any, x: Any, q: Any, *weights: Any, axes: Shape, method: str, skip_nan: bool) -> Any:
    """The same quantile of the elements' ranks says which two it lies between. Ties count in their given order."""
    if not x.size:
        return xp.zeros_like(x), *[None] * (1 + len(weights))
    last, length = tuple(range(-len(axes), 0)), math.prod([x.shape[axis] for axis in axes])
    moved = [xp.moveaxis(xp.broadcast_to(each, x.shape), axes, last) for each in (x, *weights)]
    lines, *others = (xp.reshape(each, (-1, length)) for each in moved)
    order, rows = xp.argsort(lines), xp.arange(len(lines), device=x.device)
    ranks = xp.where(xp.isnan(lines), math.nan, xp.argsort(order))
    fixed = [xp.stop_gradient(each) if isinstance(each, xp.Tensor) else each for each in (q, *others)]
    places = xp._apply(quantile, ranks, *fixed, axes=(1,), method=method, skip_nan=skip_nan)
    places = xp.reshape(places, (-1, len(lines)))
    g, places = xp.where(is_void := xp.isnan(places), 0, xp.reshape(g, places.shape)), xp.where(is_void, 0, places)
    below = xp.astype(places, INDEX)
    low, high = order[rows, below], order[rows, xp.minimum(below + 1, length - 1)]

    def of_x() -> Any:
        share, key = xp.astype(places - below, g.dtype), (indexing.ARRAY,) * 2
        if isinstance(q, xp.Tensor) and method in _CONTINUOUS:  # It adds zero, and q's part in a second derivative.
            share = share + xp.astype(xp.reshape(q - xp.stop_gradient(q), (-1, 1)) * pace(), g.dtype)
        found = xp._apply(
            indexing.scatter,
            xp.stack([g - g * share, g * share]),
            rows,
            xp.stack([low, high]),
            key=key,
            shape=lines.shape,
        )
        return xp.moveaxis(xp.reshape(found, moved[0].shape), last, axes)

    def pace() -> Any:
        """How many places a quantile moves for a unit of q."""
        counts = xp.count_nonzero(~xp.isnan(lines), axis=1)
        is_free = (places < counts - 1) & ((places > 0) | (method == "linear"))
        return xp.where(is_free, counts + (1.0 - sum(_CONTINUOUS[method])), 0)

    def of_q() -> Any:
        paces = pace()
        gaps = xp.where(paces > 0, lines[rows, high] - lines[rows, low], 0)
        return xp.reshape(xp.sum(g * gaps * paces, axis=1), q.shape)

    return of_x, of_q if method in _CONTINUOUS else None, *[None] * len(weights)


def by_lines(call: Call, axes: Shape, inputs: list[Labels], output: Labels) -> Plan | None:
    """The plan in which tasks take whole lines of the first operand, unless those are cut and too few to share out."""
    if call.is_whole and call.fresh() == (None,):
        return Plan("whole", (None,))
    kept = {axis: n for axis, n in enumerate(shape_of(call.operands[0])) if axis not in axes}
    if not kept or (call.axes[0] in axes and math.prod(kept.values()) < call.options.blocks):
        return None
    found = _blockwise(call, inputs, [output], list(kept))
    return None if found.gathers else found


def _plan(call: Call) -> Plan:
    (x, q, *weights), axes = map(shape_of, call.operands), call.attrs["axes"]
    labels, of_q = list(range(len(x))), [("q", axis) for axis in range(len(q))]
    output = [*of_q, *(axis for axis in labels if axis not in axes)]
    return by_lines(call, axes, [labels, of_q, *[labels] * len(weights)], output) or Plan("quantile", call.fresh())


sharding.PATTERNS["quantile"] = sharding.Pattern(
    _plan,
    "Per line, after an all-to-all if the lines are cut. For a few long lines, samples narrow down the elements "
    "that are moved. With weights, or very many quantiles, those lines take a sample sort",
)
quantile = define("quantile", _quantile, _rule, gradient=_gradient, pattern="quantile")
"""Of `x`, `q` and perhaps weights, which have the axes of `x` and stretch to it. `axes` are counted from the front."""
BEYOND_THE_STANDARD.add(quantile)
