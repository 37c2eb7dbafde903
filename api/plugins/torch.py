"""PyTorch's devices: `TORCH:0` on the CPU, and `GPU:n` for each that CUDA offers.

The namespace is array-api-compat's, except where that would silently give another answer than NumPy. There it is
corrected, or it raises, which hands the op to NumPy. PyTorch sizes its pool from the variables that `--threads` sets.
"""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from farhand.ops.devices import check_indices
from farhand.ops.plugins import register_device

__all__: list[str] = []

try:
    # By name, so that the type check is the same whether or not they are installed.
    torch: Any = importlib.import_module("torch")
    _compat: Any = importlib.import_module("array_api_compat.torch")
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"the PyTorch devices need {error.name}, which is not installed. Run: pip install 'farhand[torch]'",
        name=error.name,
    ) from error

_xp = SimpleNamespace(**{name: getattr(_compat, name) for name in dir(_compat) if not name.startswith("_")})
_xp.linalg = SimpleNamespace(**{name: getattr(_compat.linalg, name) for name in dir(_compat.linalg)})


def _refuse(names: str, reason: str, applies: Callable[..., Any], space: Any = _xp) -> None:
    """Makes each named function raise for the arguments to which `applies`."""

    def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            if applies(*args, **options):
                raise NotImplementedError(f"PyTorch differs from NumPy {reason}")
            return function(*args, **options)

        return call

    for name in names.split():
        setattr(space, name, guarded(getattr(space, name)))


def _is_integer(x: Any) -> bool:
    return torch.is_tensor(x) and not (x.is_floating_point() or x.is_complex())


def _has_nonfinite(*args: Any, **options: Any) -> bool:
    return any(torch.is_tensor(x) and not _is_integer(x) and not torch.isfinite(x).all() for x in args)


def _is_complex(*args: Any, **options: Any) -> bool:
    return any(torch.is_tensor(x) and x.is_complex() for x in args)


def _is_complex_and_nonfinite(*args: Any, **options: Any) -> bool:
    return _is_complex(*args) and _has_nonfinite(*args)


def _is_half(x: Any, *args: Any, **options: Any) -> bool:
    return bool(x.dtype == torch.float16)


def _holds(x: Any, test: Callable[[Any], Any]) -> bool:
    return bool(torch.as_tensor(test(x)).any())


def _lacks_freedom(x: Any, *, axis: Any = None, correction: float = 0, **options: Any) -> bool:
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return not (axes and x.numel()) or math.prod(x.shape[at] for at in axes) <= correction


def _astype(x: Any, dtype: Any, /, **options: Any) -> Any:
    if x.is_complex() and not dtype.is_complex and dtype != torch.bool:
        x = x.real  # PyTorch would print a warning.
    return _compat.astype(x, dtype, **options)


def _add_at(array: Any, key: Any, values: Any) -> None:
    """NumPy's `add.at`, for integer arrays along the leading axes."""
    key = key if isinstance(key, tuple) else (key,)
    if not all(_is_integer(part) and part.dtype != torch.bool for part in key):
        raise NotImplementedError("PyTorch accumulates only at integer arrays along the leading axes")
    indices = [part.to(torch.int64) for part in key]
    for part, length in zip(indices, array.shape, strict=False):
        check_indices(_xp, part, length)
    array.index_put_(indices, torch.as_tensor(values, dtype=array.dtype, device=array.device), accumulate=True)


def _einsum(subscripts: str, *arrays: Any, optimize: bool | str = False) -> Any:
    return torch.einsum(subscripts, *arrays)


_xp.astype, _xp.einsum = _astype, _einsum
_refuse(
    "acos acosh asin asinh atan atanh cos cosh divide exp expm1 log log10 log1p log2 pow reciprocal sign sin sinh sqrt "
    "tan tanh",
    "at the branch cuts and limits of complex functions",
    _is_complex,
)
_refuse(
    "abs add subtract multiply round square prod cumulative_prod mean matmul tensordot vecdot einsum",
    "at complex infinities",
    _is_complex_and_nonfinite,
)
_refuse("sum prod cumulative_sum cumulative_prod", "in how it rounds a running float16", _is_half)
_refuse("pow", "at negative integer powers", lambda x, y: _is_integer(x) and _holds(y, lambda y: y < 0))
# The processor traps on the smallest integer over -1, which would end the worker.
_refuse(
    "floor_divide remainder",
    "at integer divisors of 0 and -1",
    lambda x, y: _is_integer(x) and _holds(y, lambda y: (y == 0) | (y == -1)),
)
_refuse("floor_divide linspace", "at infinities", _has_nonfinite)
_refuse("remainder", "where the quotient overflows", lambda x, y: not _is_integer(x) and _has_nonfinite(x / y))
_refuse("searchsorted unique_values unique_counts unique_inverse", "in where it puts NaN", _has_nonfinite)
_refuse("std var", "with no degrees of freedom", _lacks_freedom)
_refuse("std var", "at infinities", _has_nonfinite)
_refuse("cholesky eigh eigvalsh svd svdvals", "in when it raises for NaN or infinity", _has_nonfinite, _xp.linalg)
_refuse("det inv qr slogdet solve", "in how NaN and infinity spread", _has_nonfinite, _xp.linalg)
_refuse("eig eigvals", "in the order of eigenvalues", lambda x: True, _xp.linalg)
_xp.add.at = _add_at


def _to_host(array: Any) -> Any:
    return array.numpy(force=True)  # Forcing also applies a pending conjugation.


register_device(
    "TORCH", namespace=_xp, count=1, to_device=lambda array, index: torch.from_numpy(array), to_host=_to_host
)
register_device(
    "GPU",
    namespace=_xp,
    count=torch.cuda.device_count() if torch.cuda.is_available() else 0,
    to_device=lambda array, index: torch.from_numpy(array).to(f"cuda:{index}"),
    to_host=_to_host,
)
