"""`x += y` and its kin, as writes that need no room for a result. Tapes and traces see the plain op and a write."""

from __future__ import annotations

from typing import Any

import numpy as np

from farhand.ops import elementwise, indexing, linalg
from farhand.ops.base import NOT_DIFFERENTIABLE, DType, Meta, Op, Result, Shape, define, direct

_SLAB = 1 << 18  # Elements that a kernel which cannot write in place computes aside at a time.


def check_target(name: str, shape: Shape | None, dtype: DType, target: Meta) -> None:
    """Raises if NumPy would refuse to leave such a result in the target."""
    if shape != target.shape:
        raise ValueError(f"{name} in place gives shape {shape}, but the target has shape {target.shape}")
    if not np.can_cast(dtype, target.dtype, "same_kind"):
        raise TypeError(f"{name} in place gives {dtype}, which a {target.dtype} target cannot hold")


def change(op: Op, view: Any, other: Any) -> None:
    if op.kernel is None and op is not linalg.matmul:
        direct(np, op.name)(view, other, out=view)
    elif op is linalg.matmul or view.size <= _SLAB:
        view[...] = op.compute(np, view, other)
    else:
        rows = max(1, _SLAB * len(view) // view.size)
        for start in range(0, len(view), rows):
            part = slice(start, start + rows)
            own = other[part] if np.ndim(other) == view.ndim and len(other) > 1 else other
            view[part] = op.compute(np, view[part], own)


def _in_place(op: Op) -> Op:
    """The operands are the root, the other operand unless that is the target `itself`, and those of the path."""

    def kernel(xp: Any, root: Any, *operands: Any, path: indexing.Path, itself: bool) -> Any:
        if not path:
            change(op, root, root if itself else operands[0])
            return root

        def write(view: Any) -> None:
            change(op, view, view if itself else operands[0])

        return indexing.write_through(xp, root, path, operands[not itself :], write)

    def rule(root: Meta, *operands: Any, path: indexing.Path, itself: bool) -> Result:
        target = indexing.viewed(root, path, operands[not itself :])
        plain: Any = op.infer
        shape, dtype = plain(target, target if itself else operands[0])
        check_target(op.name, shape, dtype, target)
        return root.shape, root.dtype

    return define(
        f"{op.name}_in_place", kernel, rule, gradient=NOT_DIFFERENTIABLE, in_place=True, label=op.name, pattern="write"
    )


_NAMES = "add subtract multiply divide floor_divide remainder pow bitwise_and bitwise_or bitwise_xor"
_PLAIN = [getattr(elementwise, name) for name in (*_NAMES.split(), "bitwise_left_shift", "bitwise_right_shift")]
IN_PLACE: dict[Op, Op] = {op: _in_place(op) for op in (*_PLAIN, linalg.matmul)}
