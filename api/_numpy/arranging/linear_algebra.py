"""`numpy.linalg` and `numpy.fft` on tensors, where NumPy has `out=` or other defaults than the standard."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from farhand import fft, linalg
from farhand._numpy.pointwise.outputs import stored
from farhand.client.arrays.tensor import Tensor

_NOT_GIVEN: Any = object()


def _pinv(a: Tensor, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _NOT_GIVEN) -> Tensor:
    if rtol is _NOT_GIVEN:
        rcond, rtol = 1e-15 if rcond is None else rcond, None
    return linalg.pinv(a, rcond=rcond, hermitian=hermitian, rtol=rtol)


def _matrix_rank(A: Tensor, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    return int(A.any()) if A.ndim < 2 else linalg.matrix_rank(A, tol=tol, hermitian=hermitian, rtol=rtol)


def _along_one(transform: Callable[..., Tensor]) -> Callable[..., Any]:
    def call(a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None) -> Any:
        return stored(transform.__name__, transform(a, n=n, axis=axis, norm=norm), out, "same_kind")

    return call


def _along_several(transform: Callable[..., Tensor], usual: tuple[int, int] | None) -> Callable[..., Any]:
    def call(a: Any, s: Any = None, axes: Any = usual, norm: str | None = None, out: Any = None) -> Any:
        return stored(transform.__name__, transform(a, s=s, axes=axes, norm=norm), out, "same_kind")

    return call


_KINDS = ("fft", "ifft", "rfft", "irfft")
TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **{f"fft.{name}": _along_one(getattr(fft, name)) for name in (*_KINDS, "hfft", "ihfft")},
    **{f"fft.{name}2": _along_several(getattr(fft, f"{name}2"), (-2, -1)) for name in _KINDS},
    **{f"fft.{name}n": _along_several(getattr(fft, f"{name}n"), None) for name in _KINDS},
    **{f"fft.{name}": getattr(fft, name) for name in ("fftshift", "ifftshift")},
    **{f"linalg.{name}": getattr(linalg, name) for name in linalg.__all__},
    "linalg.matrix_rank": _matrix_rank,
    "linalg.multi_dot": lambda arrays, *, out=None: stored("multi_dot", linalg.multi_dot(arrays), out, "no"),
    "linalg.pinv": _pinv,
}
