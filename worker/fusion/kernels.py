"""Which elementwise kernels give the same bits however their operands are cut."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand.ops.base import DType, Op
from farhand.worker.fusion.node import Kind

# On real numbers, these give the same bits whichever of NumPy's loops runs them.
_ARITHMETIC = "abs add ceil divide floor multiply negative positive sqrt square subtract trunc where astype"
_COMPARISONS = "equal greater greater_equal isfinite isinf isnan less less_equal not_equal"
_SHARING = frozenset({"copy", "identity", "imag", "move", "real", "stop_gradient"})  # They need not make an array.
_EXACT = frozenset(_ARITHMETIC.split() + _COMPARISONS.split()) | _SHARING
_COMPLEX_PRODUCTS = frozenset({"divide", "multiply", "sqrt", "square"})


def ignores_cuts(op: Op, operands: Sequence[Any], dtype: DType) -> bool:
    """Whether an element's bits are the same in any company. NumPy picks some loops by the lengths and strides."""
    if op.pattern != "elementwise" or op.plugin:
        return False
    if op.name == "pow" and getattr(operands[1], "shape", None):
        return False
    if op.name == "clip" and len(operands) == 3 and any(getattr(x, "shape", None) for x in operands[1:]):
        return False  # The loop for constant bounds keeps a zero's own sign, and the other takes the bound's.
    if op.name == "astype" and dtype.kind == "u" and dtype.itemsize >= 4 and _kind(operands[0]) in "fc":
        return False  # Vector instructions make something else of a number that does not fit.
    if op.name == "abs" and np.iscomplexobj(operands[0]):
        return False
    return dtype.char not in "eFD" or (op.name in _EXACT and (dtype.char == "e" or op.name not in _COMPLEX_PRODUCTS))


def _kind(x: Any) -> str:
    return np.result_type(getattr(x, "dtype", x)).kind


def is_exact(op: Op, dtype: DType) -> bool:
    """For one that ignores cuts: whether it ignores gaps and reversals too."""
    return op.name in _EXACT or dtype.kind != "f"


def plain(arrays: Sequence[Any]) -> list[Any]:
    """Without the gaps and reversals for which NumPy has loops that round otherwise."""
    return [x.copy("K") if type(x) is np.ndarray and not x.flags.forc else x for x in arrays]


def may_fuse(op: Op) -> bool:
    """A check for bad values describes the whole array, and so must see it."""
    return op.pattern == "elementwise" and not op.plugin and op.name not in _SHARING and op.name != "nn.check_numerics"


def for_tiles(
    op: Op, kernel: Callable[..., Any], operands: Sequence[Any], dtype: DType
) -> tuple[Kind, Callable[..., Any]] | None:
    """How an op that `may_fuse` is called on tiles, if it can be."""
    if not ignores_cuts(op, operands, dtype) or (op.name == "astype" and getattr(operands[0], "dtype", dtype) == dtype):
        return None
    if not is_exact(op, dtype):
        return Kind.FUNCTION, lambda *tiles: kernel(*plain(tiles))
    if op.name == "astype":
        return Kind.TILED, _cast
    if op.name == "where" and dtype.kind in "iuf" and getattr(operands[0], "shape", None) and operands[0].dtype == bool:
        return Kind.TILED, functools.partial(_where, np.dtype(f"i{dtype.itemsize}"))
    return Kind.UFUNC if isinstance(kernel, np.ufunc) else Kind.FUNCTION, kernel


def _cast(_: Any, x: Any, *, out: Any) -> Any:
    np.copyto(out, x, "unsafe")
    return out


def _where(bits: DType, _: Any, condition: Any, first: Any, second: Any, *, out: Any) -> Any:
    """NumPy's branches for each element, which takes several times as long as this where the condition is mixed."""
    first, second = np.asarray(first, out.dtype).view(bits), np.asarray(second, out.dtype).view(bits)
    chosen = np.bitwise_xor(first, second, out=out.view(bits))
    np.multiply(chosen, condition, out=chosen)
    np.bitwise_xor(chosen, second, out=chosen)
    return out
