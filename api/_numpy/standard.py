"""NumPy's parameters for those functions of the standard that need no more than to be handed their arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand import emath
from farhand._namespace._arguments import as_tensors
from farhand._numpy.pointwise.outputs import stored
from farhand.client.arrays.operators import Operators
from farhand.client.arrays.tensor import Tensor

_SAME = """
    astype broadcast_arrays expand_dims imag matrix_transpose moveaxis nonzero real result_type tile unique_all
    unique_counts unique_inverse unique_values unstack where
"""


def _running(plain: Callable[..., Tensor]) -> Callable[..., Any]:
    def call(x: Any, /, *, axis: Any = None, dtype: Any = None, out: Any = None, include_initial: bool = False) -> Any:
        if dtype is None and hasattr(out, "dtype"):  # NumPy accumulates in a dtype that holds both.
            dtype = np.result_type(as_tensors(x)[0].dtype, out.dtype)
        return stored(plain.__name__, plain(x, axis=axis, dtype=dtype, include_initial=include_initial), out)

    return call


def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    return xp.repeat(as_tensors(a, repeats)[0] if isinstance(repeats, Operators) else a, repeats, axis=axis)


def _can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    return np.can_cast(from_.dtype if isinstance(from_, Operators) else from_, to, casting)


def _share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
    if isinstance(a, Operators) and isinstance(b, Operators):
        raise TypeError("NumPy cannot tell whether two tensors share memory, which is not the client's")
    return False


TRANSLATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(xp, name) for name in _SAME.split()},
    **{f"lib.scimath.{name}": getattr(emath, name) for name in emath.__all__},
    "broadcast_to": lambda array, shape, subok=False: xp.broadcast_to(array, shape),
    "can_cast": _can_cast,
    "common_type": lambda *arrays: np.common_type(*[np.empty(0, x.dtype) for x in arrays]),
    "count_nonzero": lambda a, axis=None, *, keepdims=False: xp.count_nonzero(a, axis=axis, keepdims=keepdims),
    "cumulative_prod": _running(xp.cumulative_prod),
    "cumulative_sum": _running(xp.cumulative_sum),
    "diff": lambda a, n=1, axis=-1, prepend=None, append=None: xp.diff(
        a, n=n, axis=axis, prepend=prepend, append=append
    ),
    "flip": lambda m, axis=None: xp.flip(m, axis=axis),
    "may_share_memory": _share_memory,
    "repeat": _repeat,
    "roll": lambda a, shift, axis=None: xp.roll(a, shift, axis=axis),
    "shares_memory": _share_memory,
    "squeeze": lambda a, axis=None: as_tensors(a)[0].squeeze(axis),
    "tensordot": lambda a, b, axes=2: xp.tensordot(a, b, axes=axes),
    "tril": lambda m, k=0: xp.tril(m, k=k),
    "triu": lambda m, k=0: xp.triu(m, k=k),
}
