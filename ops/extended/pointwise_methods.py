"""The methods of ufuncs. Each op has the ufunc's name as an attribute, and gives the dtype that its operand has."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import elementwise, indexing, sharding
from farhand.ops.base import Meta, Op, Result, define
from farhand.ops.indexing import ARRAY, Key
from farhand.ops.rules import Input, unbroadcast
from farhand.protos.errors import UnimplementedError

IDEMPOTENT = frozenset({np.maximum, np.minimum, np.fmax, np.fmin})
ASSOCIATIVE = IDEMPOTENT | {
    *(np.add, np.multiply, np.gcd, np.hypot, np.logaddexp, np.logaddexp2),
    *(np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_and, np.logical_or, np.logical_xor),
}
# With AVX-512, NumPy's `reduce` and `reduceat` of these use only the first and the last element.
_MISREDUCED = frozenset({np.power, np.arctan2})
_BY_NAME = {ufunc.__name__: ufunc for ufunc in elementwise.UFUNCS}


def numpys(name: str, kernel: Callable[..., Any], rule: Callable[..., Result], **traits: Any) -> Op:
    """Defines an op whose kernel calls NumPy, whatever the device."""
    elementwise.BEYOND_THE_STANDARD.add(op := define(name, kernel, rule, **traits))
    return op


def named(ufunc: str) -> np.ufunc:
    return _BY_NAME[ufunc]


def folded(ufunc: np.ufunc, x: NDArray[Any], axis: Any, keepdims: bool = False) -> Any:
    """`ufunc.reduce` over a tuple of axes."""
    if ufunc in _MISREDUCED and axis:
        return ufunc.accumulate(x, axis[0], x.dtype).take([-1] if keepdims else -1, axis[0])
    return ufunc.reduce(x, axis, x.dtype, keepdims=keepdims)


def bounds(indices: NDArray[Any], length: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Where each of the segments of `reduceat` starts and stops."""
    if indices.size and not 0 <= indices.min() <= indices.max() < length:
        wrong = indices.max() if indices.max() >= length else indices.min()
        raise IndexError(f"reduceat: index {wrong} is out-of-bounds for an axis of length {length}")
    return indices, np.maximum(np.append(indices[1:], length), indices + 1)[: len(indices)]


def segments(ufunc: np.ufunc, x: NDArray[Any], starts: NDArray[Any], stops: NDArray[Any], axis: int) -> Any:
    """Each of these ranges along the axis, reduced. None is empty."""
    before = (slice(None),) * axis
    if not len(starts):
        return x[(*before, slice(0))]
    if np.array_equal(starts[1:], stops[:-1]) and ufunc not in _MISREDUCED:
        return ufunc.reduceat(x[(*before, slice(stops[-1]))], starts, axis, x.dtype)
    if ufunc in ASSOCIATIVE:  # What lies between the ranges is reduced too, and dropped. An index must be an element's.
        padded = np.concatenate([x, x[(*before, slice(1))]], axis)
        return ufunc.reduceat(padded, np.stack([starts, stops], 1).ravel(), axis, x.dtype)[(*before, slice(0, None, 2))]
    each = [folded(ufunc, x[(*before, slice(*span))], (axis,), True) for span in zip(starts, stops, strict=True)]
    return np.concatenate(each, axis)


def change_at(ufunc: np.ufunc, array: NDArray[Any], key: Any, values: Any) -> None:
    """`ufunc.at`. A ufunc of one input ignores `values`."""
    if ufunc.nin == 1:
        return ufunc.at(array, key)
    return ufunc.at(array, key, indexing.stretched_for(array, key, values))


def _reduceat(xp: Any, x: Any, indices: Any, *, ufunc: str, axis: int) -> Any:
    spans = bounds(indices, x.shape[axis])
    if named(ufunc) in _MISREDUCED:
        return segments(named(ufunc), x, *spans, axis)
    return named(ufunc).reduceat(x, indices, axis, x.dtype)


def _at(xp: Any, array: Any, values: Any, *arrays: Any, ufunc: str, path: indexing.Path, key: Key) -> Any:
    change_at(named(ufunc), array, indexing.filled(key, arrays), values)
    return array


def _reduce_rule(x: Meta, *, ufunc: str, axis: tuple[int, ...], keepdims: bool) -> Result:
    return tuple([1 if at in axis else n for at, n in enumerate(x.shape) if keepdims or at not in axis]), x.dtype


def _reduceat_rule(x: Meta, indices: Meta, *, ufunc: str, axis: int) -> Result:
    return (*x.shape[:axis], indices.size, *x.shape[axis + 1 :]), x.dtype


def _at_rule(array: Meta, values: Input, *arrays: Meta, ufunc: str, path: indexing.Path, key: Key) -> Result:
    rule: Any = indexing.assign.infer
    rule(array, values, *arrays, path=path, key=key)
    return array.shape, array.dtype


def _through_steps(xp: Any, ufunc: str, g: Any, y: Any, x: Any) -> Any:
    """The gradient of `y[i] = ufunc(y[i - 1], x[i])` along the last axis, in doubling strides."""
    if x.shape[-1] < 2:
        return g
    rule: Any = elementwise.UFUNCS[named(ufunc)].gradient
    by_last, by_own = (partial() for partial in rule(xp, xp.ones_like(y[..., 1:]), y[..., 1:], y[..., :-1], x[..., 1:]))
    stride = 1
    while stride < x.shape[-1]:
        g = xp.concat([g[..., :-stride] + by_last * g[..., stride:], g[..., -stride:]], axis=-1)
        by_last, stride = by_last[..., :-stride] * by_last[..., stride:], 2 * stride
    return xp.concat([g[..., :1], g[..., 1:] * by_own], axis=-1)


def _accumulate_gradient(xp: Any, g: Any, y: Any, x: Any, *, ufunc: str, axis: int) -> tuple[Any]:
    return (xp.moveaxis(_through_steps(xp, ufunc, *[xp.moveaxis(each, axis, -1) for each in (g, y, x)]), -1, axis),)


def _reduce_gradient(xp: Any, g: Any, y: Any, x: Any, *, ufunc: str, axis: tuple[int, ...], keepdims: bool) -> Any:
    if not x.size:
        return (xp.zeros_like(x),)
    last = tuple(range(-len(axis), 0))
    moved = xp.moveaxis(x, axis, last)
    lines = xp.reshape(moved, (*moved.shape[: x.ndim - len(axis)], -1))
    g, has_identity = xp.reshape(g, (*lines.shape[:-1], 1)), named(ufunc).identity is not None
    if has_identity:
        lines = xp.concat([xp.full_like(g, named(ufunc).identity), lines], axis=-1)
    running = xp._apply(accumulate, lines, ufunc=ufunc, axis=lines.ndim - 1)
    found = _through_steps(xp, ufunc, xp.concat([xp.zeros_like(lines[..., 1:]), g], axis=-1), running, lines)
    return (xp.moveaxis(xp.reshape(found[..., int(has_identity) :], moved.shape), last, axis),)


def _check_linear(method: str, ufunc: str, *allowed: str) -> None:
    if ufunc not in allowed:
        raise UnimplementedError(
            f"{ufunc}.{method} has no gradient. Give the function one with fh.custom_gradient, "
            "or wrap its result in fh.stop_gradient"
        )


def _reduceat_gradient(xp: Any, g: Any, y: Any, x: Any, starts: Any, *, ufunc: str, axis: int) -> tuple[Any, None]:
    """Each segment's gradient begins to count at its start and ends at its stop, in double precision."""
    _check_linear("reduceat", ufunc, "add")
    length, before = x.shape[axis], ((None, None, None),) * axis
    stops = xp.maximum(xp.concat([starts[1:], xp.full_like(starts[:1], length)]), starts + 1)
    shape, g = (*x.shape[:axis], length + 1, *x.shape[axis + 1 :]), xp.astype(g, xp.float64)
    begun, ended = (xp._apply(indexing.scatter, g, at, key=(*before, ARRAY), shape=shape) for at in (starts, stops))
    return xp._apply(indexing.index, xp.cumulative_sum(begun - ended, axis=axis), key=(*before, (0, length, 1))), None


def _at_gradient(
    xp: Any, g: Any, y: Any, array: Any, values: Any, *arrays: Any, ufunc: str, path: Any, key: Key
) -> Any:
    _check_linear("at", ufunc, "add", "subtract")

    def for_values() -> Any:
        found = unbroadcast(xp, xp._apply(indexing.gather, g, *arrays, key=key), values)
        return found if ufunc == "add" else -found

    return g, for_values, *[None] * len(arrays)


def _as_for(pattern: str, algorithm: str, call: sharding.Call) -> sharding.Plan:
    """That pattern's plan, with another algorithm in place of its own."""
    plan = sharding.PATTERNS[pattern].rule(call)
    return plan._replace(algorithm=algorithm) if plan.algorithm == pattern else plan


def _reduceat_plan(call: sharding.Call) -> sharding.Plan:
    split = call.axes[0]
    if call.is_whole:
        return sharding.Plan("whole", call.fresh())
    return sharding.Plan("ufunc.reduceat", call.fresh() if split in (None, call.attrs["axis"]) else (split,))


_IN_ORDER = "Per block. Along the split axis, a ufunc that is not associative takes the tasks in turn"
sharding.PATTERNS |= {
    "fold": sharding.Pattern(functools.partial(_as_for, "reduce", "ufunc.reduce"), _IN_ORDER),
    "running fold": sharding.Pattern(functools.partial(_as_for, "scan", "ufunc.accumulate"), _IN_ORDER),
    "segments": sharding.Pattern(_reduceat_plan, "Per block. Segments that go on are carried from task to task"),
    "combining write": sharding.Pattern(
        functools.partial(_as_for, "write", "ufunc.at"),
        "As a write. Many values for a small target are first combined per block, if their order does not matter",
    ),
}

reduce = numpys(
    "ufunc.reduce",
    lambda xp, x, *, ufunc, axis, keepdims: folded(named(ufunc), x, axis, keepdims),
    _reduce_rule,
    gradient=_reduce_gradient,
    pattern="fold",
)
accumulate = numpys(
    "ufunc.accumulate",
    lambda xp, x, *, ufunc, axis: named(ufunc).accumulate(x, axis, x.dtype),
    lambda x, *, ufunc, axis: (x.shape, x.dtype),
    gradient=_accumulate_gradient,
    pattern="running fold",
)
reduceat = numpys("ufunc.reduceat", _reduceat, _reduceat_rule, gradient=_reduceat_gradient, pattern="segments")
at = numpys("ufunc.at", _at, _at_rule, gradient=_at_gradient, in_place=True, pattern="combining write")
"""For a key with arrays, and an empty path."""
