"""The steps of a neural network that are faster or more stable as one op than composed from several."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.ops.base import DType, Meta, Op, Result, define, direct
from farhand.ops.rules import Input, broadcast, from_partials, on_arrays, one_axis, probe, shape_of
from farhand.protos.errors import InvalidArgumentError


def _real_rule(x: Meta) -> Result:
    if x.dtype.kind not in "iuf":
        raise TypeError(f"this takes real numbers, not {x.dtype}; convert with astype first")
    return x.shape, x.dtype


def _floating_rule(x: Meta) -> tuple[tuple[int, ...], DType]:
    _real_rule(x)
    return x.shape, x.dtype if x.dtype.kind == "f" else np.dtype(np.float64)


def _floating(xp: Any, x: Any) -> Any:
    x = xp.asarray(x)
    return (
        x if x.dtype in (xp.float32, xp.float64) or xp.isdtype(x.dtype, "real floating") else xp.astype(x, xp.float64)
    )


def _sigmoid(xp: Any, x: Any) -> Any:
    x = _floating(xp, x)
    small = xp.exp(-xp.abs(x))
    # The numerator is `small` below zero and otherwise 1. NumPy's `where` would take most of the time.
    return xp.maximum(small, xp.asarray(x >= 0, dtype=x.dtype)) / (1 + small)


def _shifted(xp: Any, x: Any, axis: int) -> Any:
    """Logits whose largest is zero, so that `exp` cannot overflow."""
    x = _floating(xp, x)
    return x - direct(xp, "max")(x, axis=axis, keepdims=True)


def _softmax(xp: Any, x: Any, *, axis: int) -> Any:
    weights = xp.exp(_shifted(xp, x, axis))
    return weights / direct(xp, "sum")(weights, axis=axis, keepdims=True)


def _softmax_rule(x: Meta, *, axis: int) -> Result:
    if not x.shape[one_axis(axis, x.ndim)]:
        raise ValueError(f"a softmax needs at least one class, but shape {x.shape} has none along axis {axis}")
    return _floating_rule(x)


def _softmax_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: int) -> tuple[Any]:
    return (y * (g - xp.sum(g * y, axis=axis, keepdims=True)),)


def _log_softmax(xp: Any, x: Any, *, axis: int) -> Any:
    shifted = _shifted(xp, x, axis)
    return shifted - xp.log(direct(xp, "sum")(xp.exp(shifted), axis=axis, keepdims=True))


def _log_softmax_gradient(xp: Any, g: Any, y: Any, x: Any, *, axis: int) -> tuple[Any]:
    return (g - xp.exp(y) * xp.sum(g, axis=axis, keepdims=True),)


def _cross_entropy(xp: Any, logits: Any, labels: Any) -> tuple[Any, Any]:
    """The losses, and their slopes for the logits, which cost little more here and save the backward pass a softmax."""
    labels, classes = xp.asarray(labels), logits.shape[-1]
    chosen = labels[..., None] == xp.arange(classes, device=labels.device)
    shifted = _shifted(xp, logits, -1)
    picked = shifted[chosen]
    if picked.shape[0] != math.prod(labels.shape):
        wrong = int(labels[~xp.any(chosen, axis=-1)][0])
        raise InvalidArgumentError(f"label {wrong} is out of range: with {classes} classes, use 0 to {classes - 1}")
    weights = xp.exp(shifted)
    total = direct(xp, "sum")(weights, axis=-1, keepdims=True)
    losses = xp.log(total[..., 0]) - (picked if labels.ndim == 1 else xp.reshape(picked, labels.shape))
    return losses, weights / total - xp.asarray(chosen, dtype=weights.dtype)


def _cross_entropy_rule(logits: Meta, labels: Meta) -> list[Result]:
    shape, dtype = _softmax_rule(logits, axis=-1)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"labels must be integers, the numbers of classes, not {labels.dtype}")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(f"logits of shape {shape} need labels of shape {logits.shape[:-1]}, not {labels.shape}")
    return [(labels.shape, dtype), (shape, dtype)]


def _cross_entropy_gradient(xp: Any, g: Any, results: Any, logits: Any, labels: Any) -> tuple[Any, None]:
    for_losses, for_slopes = g
    total = None if for_losses is None else for_losses[..., None] * results[1]
    if for_slopes is not None:  # Only a higher order uses the slopes.
        [more] = _softmax_gradient(xp, for_slopes, xp.nn.softmax(logits), logits, axis=-1)
        total = more if total is None else total + more
    return total, None


def _div_no_nan_rule(x1: Input, x2: Input) -> Result:
    dtype = probe("div_no_nan", np.divide, x1, x2)
    return broadcast("div_no_nan", shape_of(x1), shape_of(x2)), dtype


def _check_numerics(xp: Any, x: Any, *, message: str) -> Any:
    if not xp.all(xp.isfinite(x)):
        found = [name for name, test in (("NaN", xp.isnan), ("infinity", xp.isinf)) if xp.any(test(x))]
        raise InvalidArgumentError(f"{message} contains {' and '.join(found)}")
    return x


def _define(
    name: str,
    kernel: Callable[..., Any],
    rule: Callable[..., Any],
    gradient: Callable[..., Any],
    pattern: str = "elementwise",
) -> Op:
    return on_arrays(f"nn.{name}", kernel, rule, gradient=gradient, pattern=pattern)


relu = _define("relu", lambda xp, x: xp.maximum(x, 0), _real_rule, lambda xp, g, y, x: (xp.where(y <= 0, 0, g),))
sigmoid = _define("sigmoid", _sigmoid, _floating_rule, lambda xp, g, y, x: (g * y * (1 - y),))
softmax = _define("softmax", _softmax, _softmax_rule, _softmax_gradient, pattern="softmax")
log_softmax = _define("log_softmax", _log_softmax, _softmax_rule, _log_softmax_gradient, pattern="softmax")
cross_entropy = _define(
    "sparse_softmax_cross_entropy",
    _cross_entropy,
    _cross_entropy_rule,
    _cross_entropy_gradient,
    pattern="(c),()->(),(c)",
)
check_numerics = _define(
    "check_numerics",
    _check_numerics,
    lambda x, *, message: (x.shape, x.dtype),
    lambda xp, g, y, x, message: (xp.nn.check_numerics(g, f"the gradient of {message}"),),
)
div_no_nan = define(
    "nn.div_no_nan",
    lambda xp, x1, x2: xp.where(xp.equal(x2, 0), 0, xp.divide(x1, x2)),
    _div_no_nan_rule,
    gradient=from_partials(
        lambda xp, g, y, x1, x2: xp.nn.div_no_nan(g, x2), lambda xp, g, y, x1, x2: xp.nn.div_no_nan(-g * y, x2)
    ),
    pattern="elementwise",
)
