"""The strides that NumPy would give each result, which say whether it would copy for a reshape."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from farhand.ops import indexing, windows
from farhand.ops.base import Meta, Op, Shape, Strides, meta
from farhand.ops.windows import Step, Window, c_strides
from farhand.protos import forms

# With only these attributes, an op does to small samples what it does to its real operands.
_SIZE_FREE = {
    "axis",
    "correction",
    "descending",
    "dtype",
    "include_initial",
    "keepdims",
    "key",
    "order",
    "sides",
    "stable",
}
_MAX_SAMPLE_AXES = 10


def strides_of(array: Any) -> Strides:
    if not isinstance(array, np.ndarray) or array.flags.c_contiguous:
        return None
    return _canonical(array.shape, [stride // array.itemsize for stride in array.strides])


def slowest_first(strides: Sequence[int]) -> list[int]:
    """The axes in their order in memory."""
    return sorted(range(len(strides)), key=lambda axis: -abs(strides[axis]))


def packed(x: Meta) -> Meta:
    """What a copy in the same form is like."""
    return x if x.strides is None else meta(x.shape, x.dtype, _without_gaps(x.shape, x.strides))


def reshape_copies(x: Meta, shape: Shape) -> bool:
    return x.strides is not None and _reshaped(x, shape) is None


def of_result(op: Op, operands: Sequence[Any], attrs: dict[str, Any], shape: Shape) -> Strides:
    """`operands` are as a result rule gets them. Where there is no telling, the answer is C order."""
    if 0 in shape or not operands:
        return None
    first = operands[0]
    if op.view and isinstance(first, Meta):
        return _of_view(first, Step(op.name, attrs), shape)
    if op.name == "nonzero":  # NumPy gives the columns of one matrix.
        return _canonical(shape, [first.ndim])
    if op.in_place and first.strides is not None:
        return _without_gaps(shape, [stride or -(1 << 62) for stride in first.strides], fill=True)
    ordered = all(x.strides is None for x in operands if isinstance(x, Meta)) and op.name not in ("gather", "take")
    if ordered or op.plugin or op.stateful or not op.bounded or op.in_place or not attrs.keys() <= _SIZE_FREE:
        return None
    return _of_sample(op, operands, attrs, shape)


def _canonical(shape: Shape, strides: Sequence[int]) -> Strides:
    plain = c_strides(shape)
    result = tuple([own if n != 1 else usual for n, own, usual in zip(shape, strides, plain, strict=True)])
    return None if result == plain or 0 in shape else result


def _without_gaps(shape: Shape, strides: Sequence[int], *, fill: bool = False) -> Strides:
    result, size = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (abs(strides[axis]), -axis)):
        if strides[axis] or fill:
            result[axis], size = size, size * shape[axis]
    return _canonical(shape, result)


@functools.lru_cache(maxsize=1024)
def _reshaped(x: Meta, shape: Shape) -> tuple[int, ...] | None:
    return windows.reshaped_strides(x.shape, x.strides or c_strides(x.shape), shape)


def _of_view(x: Meta, step: Step, shape: Shape) -> Strides:
    key = step.attrs.get("key")
    if x.strides is None and (step.name == "reshape" or (key is not None and len(key) == 1 and type(key[0]) is int)):
        return None
    own = x.strides or c_strides(x.shape)
    if step.name == "reshape":
        return _canonical(shape, _reshaped(x, shape) or c_strides(shape))
    if step.name == "broadcast_to":
        kept = [0 if n == 1 else stride for n, stride in zip(x.shape, own, strict=True)]
        return _canonical(shape, [0] * (len(shape) - x.ndim) + kept)
    if step.name == "sliding_window_view":
        return _canonical(shape, [*own, *[own[axis] for axis in step.attrs["axes"]]])
    if key is not None:
        if 0 in x.shape:
            return None
        step = Step("index", {"key": indexing.at_zero(key)})
    return _canonical(shape, Window.whole(x.shape).folded(step, shape).strides(own))


def _sample(x: Meta) -> Any:
    """Zeros in the same form, with no axis longer than 2. A mask picks everything."""
    shape = tuple([min(n, 2) for n in x.shape])
    strides = _without_gaps(shape, x.strides or c_strides(x.shape)) or c_strides(shape)
    buffer = np.full(2**x.ndim, x.dtype.kind == "b", x.dtype)
    return np.ndarray(shape, x.dtype, buffer, 0, [n * x.dtype.itemsize for n in strides])


def _of_sample(op: Op, operands: Sequence[Any], attrs: dict[str, Any], shape: Shape) -> Strides:
    metas = [x for x in operands if isinstance(x, Meta)]
    if sum(n > 1 for n in shape) < 2 or len(metas) > 16 or any(x.ndim > _MAX_SAMPLE_AXES for x in metas):
        return None
    if "key" in attrs:
        anywhere = {int: 0, tuple: (None, None, None)}
        attrs = {"key": tuple([anywhere.get(type(part), part) for part in attrs["key"]])}
    samples = [_sample(x) if isinstance(x, Meta) else x for x in operands]
    try:
        with np.errstate(all="ignore"):
            # SciPy's functions lay out their results as any ufunc does, and the client need not import them.
            result = sum(samples) if op.name.startswith("special.") else op.compute(np, *samples, **attrs)
    except Exception:
        return None
    if not isinstance(result, np.ndarray) or result.ndim != len(shape):
        return None
    core, form = forms.split(result)
    strides = forms.arranged(np.empty(core.shape, bool), form).strides
    return _without_gaps(shape, strides)
