"""Devices other than NumPy's, and how any op runs on one with NumPy's rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Meta, Op, Shape, define, identity, meta
from farhand.ops.elementwise import UFUNCS
from farhand.protos.encoding import DTYPES

CPU = "CPU:0"
_UFUNC_OF = {op: ufunc for ufunc, op in UFUNCS.items()}


@dataclass(frozen=True, eq=False)
class Accelerator:
    """One registered device."""

    name: str
    index: int
    xp: Any
    to_device: Callable[[NDArray[Any], int], Any]
    to_host: Callable[[Any], Any]

    def hold(self, value: Any) -> Resident:
        """An array from anywhere in this task, on this device."""
        if isinstance(value, Resident) and value.device is self:
            return value
        host = np.array(on_host(value), order="C")  # A copy, since the device may share it or want to write to it.
        return Resident(self.to_device(host, self.index), self, meta(host.shape, host.dtype))

    def run(self, op: Op, kernel: Callable[..., Any], operands: Sequence[Any], attrs: dict[str, Any]) -> Any:
        """Runs `kernel(xp, ...)` here. What the namespace lacks or refuses, NumPy does on this task, or refuses too."""
        operands = [self.hold(x) if isinstance(x, Resident | np.ndarray) else x for x in operands]
        inferred = op.infer and op.infer(*[x.meta if isinstance(x, Resident) else x for x in operands], **attrs)
        try:
            results = self._natively(op, kernel, operands, attrs, inferred)
        except Exception:
            if op.plugin:
                raise
            results = None
        if results is None:
            hosted = [np.array(on_host(x)) if isinstance(x, Resident) else x for x in operands]
            results = kernel(np, *hosted, **attrs)
            results = [self.hold(x) for x in (results if isinstance(results, tuple | list) else [results])]
        return results if isinstance(inferred, list) else results[0]

    def _natively(
        self, op: Op, kernel: Callable[..., Any], operands: Sequence[Any], attrs: dict[str, Any], inferred: Any
    ) -> list[Resident] | None:
        if not any(isinstance(x, Resident) for x in operands):
            return None  # Only `to_device` can say which device a new array is for.
        xp, arrays = self.xp, self._promoted(op, operands)
        if op.in_place:
            arrays[0] = xp.asarray(arrays[0], copy=True)
        own = {key: getattr(xp, value.name) if isinstance(value, np.dtype) else value for key, value in attrs.items()}
        results = kernel(xp, *arrays, **own)
        expected = inferred if isinstance(inferred, list) else [inferred or (None, None)]
        results = results if isinstance(inferred, list) else [results]
        return [self._adopt(result, *known) for result, known in zip(results, expected, strict=True)]

    def _promoted(self, op: Op, operands: Sequence[Any]) -> list[Any]:
        """Libraries disagree on promotion, so a ufunc's operands are first given the dtypes that NumPy would use."""
        arrays = [self.hold(x).array if isinstance(x, Resident | np.generic) else x for x in operands]
        if (ufunc := _UFUNC_OF.get(op)) is None:
            return arrays
        given = [getattr(x, "dtype", np.dtype(bool) if type(x) is bool else type(x)) for x in operands]
        wanted = ufunc.resolve_dtypes((*given, None))
        return [
            self._as(array, dtype) if hasattr(x, "dtype") else self.hold(np.asarray(x, dtype)).array
            for x, array, dtype in zip(operands, arrays, wanted, strict=False)
        ]

    def _as(self, array: Any, dtype: DType) -> Any:
        own = getattr(self.xp, dtype.name)
        return array if array.dtype == own else self.xp.astype(array, own)

    def _adopt(self, result: Any, shape: Shape | None, dtype: DType | None) -> Resident:
        if isinstance(result, np.generic | int | float | complex) or (type(result) is np.ndarray and self.xp is not np):
            result = self.hold(result).array
        if shape is not None and tuple(result.shape) != tuple(shape):
            raise ValueError(f"the kernel gave shape {tuple(result.shape)}, where its result rule said {tuple(shape)}")
        if dtype is None:
            dtype = next(known for name, known in DTYPES.items() if getattr(self.xp, name, None) == result.dtype)
        return Resident(self._as(result, np.dtype(dtype)), self, meta(tuple(result.shape), np.dtype(dtype)))


class Resident:
    """An array on an accelerator, with its shape and dtype in NumPy's terms. It is never changed."""

    __slots__ = ("array", "device", "dtype", "meta", "nbytes", "shape")

    def __init__(self, array: Any, device: Accelerator, known: Meta) -> None:
        self.array, self.device, self.meta = array, device, known
        self.shape, self.dtype, self.nbytes = known.shape, known.dtype, known.nbytes


def on_host(value: Any) -> Any:
    """A NumPy array in place of an accelerator's, which it may share memory with. Anything else is left as it is."""
    return np.asarray(value.device.to_host(value.array)) if type(value) is Resident else value


ACCELERATORS: dict[str, Accelerator] = {}  # By name, such as "GPU:0".

move = define("move", lambda xp, x: on_host(x), identity.infer, gradient=identity.gradient, bounded=False)
"""Brings an array from anywhere in a task to the device that this op runs on."""
