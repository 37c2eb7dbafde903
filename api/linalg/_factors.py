"""Factorizations, determinants and inverses."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, overload

from farhand.client.arrays.apply import apply, apply_many
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.linalg._parts import from_lower
from farhand.ops import decompositions
from farhand.ops import linalg as ops


class EigResult(NamedTuple):
    """Column `i` of `eigenvectors` belongs to `eigenvalues[..., i]`."""

    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    """`Q` has orthonormal columns and `R` is upper triangular."""

    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    """The determinant is `sign * exp(logabsdet)`."""

    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    """`U` has orthonormal columns, `Vh` has orthonormal rows, and `S` descends."""

    U: Tensor
    S: Tensor
    Vh: Tensor


def cholesky(x: Operand, /, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` for which `L @ conj(L).mT == x`, or with `upper` its conjugate transpose."""
    return apply(decompositions.cholesky, x, upper=bool(upper))


def det(x: Operand, /) -> Tensor:
    """The determinant."""
    return apply(ops.det, x)


def slogdet(x: Operand, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its size, which does not overflow as `det` can."""
    return SlogdetResult(*apply_many(ops.slogdet, x))


def eig(x: Operand, /) -> EigResult:
    """The eigenvalues and eigenvectors. Unlike NumPy's, they are complex even if every imaginary part is zero."""
    return EigResult(*apply_many(decompositions.eig, x))


def eigvals(x: Operand, /) -> Tensor:
    """The eigenvalues, which are always complex."""
    return apply(decompositions.eigvals, x)


def _triangle(name: str, letter: str) -> dict[str, str]:
    if str(letter).upper() not in ("L", "U"):
        raise ValueError(f"{name}: UPLO must be 'L' or 'U', not {letter!r}")
    return {"UPLO": "U"} if letter.upper() == "U" else {}  # A device that keeps to the standard has no such option.


def eigh(x: Operand, /, UPLO: str = "L") -> EigResult:
    """The ascending eigenvalues, and the eigenvectors, of a Hermitian matrix. Only the triangle `UPLO` is read."""
    return EigResult(*apply_many(decompositions.eigh, x, **_triangle("eigh", UPLO)))


def eigvalsh(x: Operand, /, UPLO: str = "L") -> Tensor:
    """The ascending eigenvalues of a Hermitian matrix. Only its lower triangle is read, or with "U" its upper."""
    return apply(decompositions.eigvalsh, x, **_triangle("eigvalsh", UPLO))


def inv(x: Operand, /) -> Tensor:
    """The inverse of a square matrix."""
    return apply(ops.inv, x)


@overload
def qr(x: Operand, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult: ...
@overload
def qr(x: Operand, /, mode: Literal["r"]) -> Tensor: ...
def qr(x: Operand, /, mode: Literal["reduced", "complete", "r"] = "reduced") -> QRResult | Tensor:
    """Factors `x` as `Q @ R`. With `mode="complete"`, `Q` is square, and with `mode="r"` there is only `R`."""
    return qr(x).R if mode == "r" else QRResult(*apply_many(decompositions.qr, x, mode=mode))


def solve(x1: Operand, x2: Operand, /) -> Tensor:
    """The `x` for which `x1 @ x == x2`. `x2` is a vector if it is 1-d, and otherwise a stack of matrices."""
    return apply(ops.solve, x1, x2)


@overload
def svd(
    x: Operand, /, full_matrices: bool = True, compute_uv: Literal[True] = True, hermitian: bool = False
) -> SVDResult: ...
@overload
def svd(x: Operand, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any: ...
def svd(x: Operand, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False) -> Any:
    """Factors `x` as `U @ diag(S) @ Vh`. With `full_matrices`, `U` and `Vh` are square.

    Without `compute_uv` there is only `S`. With `hermitian`, only the lower triangle is read.
    """
    x = from_lower(x) if hermitian else x
    return (
        SVDResult(*apply_many(decompositions.svd, x, full_matrices=bool(full_matrices))) if compute_uv else svdvals(x)
    )


def svdvals(x: Operand, /) -> Tensor:
    """The singular values, largest first."""
    return apply(decompositions.svdvals, x)
