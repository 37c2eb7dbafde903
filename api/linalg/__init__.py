"""Linear algebra. The last two axes are the matrix, and any before them are a batch.

A bad shape raises at once. A singular matrix raises `numpy.linalg.LinAlgError` where the result is read.
"""

from farhand._namespace import matmul, matrix_transpose, tensordot, vecdot
from farhand.linalg._factors import EigResult as EigResult
from farhand.linalg._factors import QRResult as QRResult
from farhand.linalg._factors import SlogdetResult as SlogdetResult
from farhand.linalg._factors import SVDResult as SVDResult
from farhand.linalg._factors import cholesky, det, eig, eigh, eigvals, eigvalsh, inv, qr, slogdet, solve, svd, svdvals
from farhand.linalg._norms import cond, matrix_norm, norm, vector_norm
from farhand.linalg._products import cross, diagonal, matrix_power, multi_dot, outer, trace
from farhand.linalg._solving import lstsq, matrix_rank, pinv, tensorinv, tensorsolve

__all__ = [
    "cholesky",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "multi_dot",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "tensorinv",
    "tensorsolve",
    "trace",
    "vecdot",
    "vector_norm",
]
