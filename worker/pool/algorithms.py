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
