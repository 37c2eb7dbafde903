"""Linear algebra. The last two axes are the matrix, and any before them are a batch."""

from __future__ import annotations

import numpy as np
from numpy.linalg import LinAlgError

from farhand.ops.base import DType, Meta, Result
from farhand.ops.rules import broadcast, on_arrays


def _need_matrix(name: str, x: Meta, *, square: bool) -> None:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "square matrix" if square else "matrix"
        raise LinAlgError(f"{name} needs a {kind} or a stack of them, but the shape is {x.shape}")


def _lapack_dtype(name: str, *arrays: Meta) -> DType:
    if any(x.dtype == np.float16 for x in arrays):
        raise TypeError(f"{name} does not support float16; convert to float32 first")
    return np.result_type(*[x.dtype if x.dtype.kind in "fc" else np.float64 for x in arrays])


def _matmul_rule(a: Meta, b: Meta) -> Result:
    shapes = f"matmul of shapes {a.shape} and {b.shape}"
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"{shapes}: each needs at least one dimension; use * to scale")
    inner, columns = (b.shape[0], ()) if b.ndim == 1 else (b.shape[-2], b.shape[-1:])
    if a.shape[-1] != inner:
        raise ValueError(f"{shapes}: the inner dimensions, {a.shape[-1]} and {inner}, differ")
    batch = broadcast(shapes, a.shape[:-2], b.shape[:-2])
    return batch + a.shape[-2:-1] + columns, np.promote_types(a.dtype, b.dtype)


def _solve_rule(a: Meta, b: Meta) -> Result:
    _need_matrix("solve", a, square=True)
    dtype = _lapack_dtype("solve", a, b)
    shapes = f"solve of shapes {a.shape} and {b.shape}"
    if b.shape[-2:][:1] != a.shape[-1:]:
        raise ValueError(f"{shapes}: the right-hand side must have {a.shape[-1]} rows")
    return broadcast(shapes, a.shape[:-2], b.shape[:-2]) + b.shape[-2:], dtype


def _inv_rule(x: Meta) -> Result:
    _need_matrix("inv", x, square=True)
    return x.shape, _lapack_dtype("inv", x)


def _qr_rule(x: Meta, *, mode: str) -> list[Result]:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: the mode must be 'reduced' or 'complete', not {mode!r}")
    _need_matrix("qr", x, square=False)
    *batch, rows, columns = x.shape
    inner = rows if mode == "complete" else min(rows, columns)
    dtype = _lapack_dtype("qr", x)
    return [((*batch, rows, inner), dtype), ((*batch, inner, columns), dtype)]


matmul = on_arrays("matmul", None, _matmul_rule)
solve = on_arrays("linalg.solve", None, _solve_rule)
inv = on_arrays("linalg.inv", None, _inv_rule)
qr = on_arrays("linalg.qr", None, _qr_rule)
