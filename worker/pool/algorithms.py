"""Importing this registers the algorithms that work on arrays alone."""

from farhand.worker.pool import (
    blockwise,
    creation,
    factors,
    fourier,
    products,
    reductions,
    selection,
    shapes,
    softmax,
    sorting,
    writes,
)
from farhand.worker.pool.extended import arranging, missing, pointwise, statistics  # noqa: F401

__all__ = [
    "blockwise",
    "creation",
    "factors",
    "fourier",
    "products",
    "reductions",
    "selection",
    "shapes",
    "softmax",
    "sorting",
    "writes",
]
