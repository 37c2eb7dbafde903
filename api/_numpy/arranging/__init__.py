"""Making, joining, splitting and indexing arrays, and products, signals and polynomials."""

from collections.abc import Callable
from typing import Any

from farhand._namespace import pad
from farhand._numpy.arranging import joining, views
from farhand._numpy.arranging.arrays import (
    array,
    asanyarray,
    ascontiguousarray,
    asfortranarray,
    copy,
    ndim,
    shape,
    size,
)
from farhand._numpy.arranging.calculus import gradient, trapezoid, unwrap
from farhand._numpy.arranging.joining import append, block, column_stack, concatenate, dstack, hstack, vstack
from farhand._numpy.arranging.views import (
    atleast_1d,
    atleast_2d,
    atleast_3d,
    fliplr,
    flipud,
    ravel,
    rollaxis,
    rot90,
    swapaxes,
    transpose,
)

__all__ = [
    "append",
    "array",
    "asanyarray",
    "ascontiguousarray",
    "asfortranarray",
    "atleast_1d",
    "atleast_2d",
    "atleast_3d",
    "block",
    "column_stack",
    "concatenate",
    "copy",
    "dstack",
    "fliplr",
    "flipud",
    "gradient",
    "hstack",
    "ndim",
    "ravel",
    "rollaxis",
    "rot90",
    "shape",
    "size",
    "swapaxes",
    "transpose",
    "trapezoid",
    "unwrap",
    "vstack",
]
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "reshape": views.reshape,
    "stack": joining.stack,
    "pad": pad,
}
