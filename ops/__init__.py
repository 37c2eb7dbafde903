"""What each op means: its kernel, result rule and gradient. Private, and free of I/O."""

# Importing a chapter registers its ops, and a worker must know them all.
from farhand.ops import (
    creation,
    decompositions,
    display,
    dtypes,
    einsum,
    elementwise,
    fft,
    in_place,
    indexing,
    linalg,
    manipulation,
    nn,
    random,
    reductions,
    searching,
    special,
)
from farhand.ops.extended import arranging, missing, pointwise, statistics  # noqa: F401

__all__ = [
    "creation",
    "decompositions",
    "display",
    "dtypes",
    "einsum",
    "elementwise",
    "fft",
    "in_place",
    "indexing",
    "linalg",
    "manipulation",
    "nn",
    "random",
    "reductions",
    "searching",
    "special",
]
