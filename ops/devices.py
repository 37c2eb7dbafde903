"""Devices other than NumPy's, and how any op runs on one with NumPy's rules."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import indexing
from farhand.ops.base import DType, Meta, Op, Shape, define, identity, meta
from farhand.ops.elementwise import BEYOND_THE_STANDARD, UFUNCS
from farhand.protos.encoding import DTYPES

CPU = "CPU:0"
_UFUNC_OF = {op: ufunc for ufunc, op in UFUNCS.items()}
_INDEX = np.dtype(np.int64)
_HOST_CHAPTERS = ("random.", "special.")
_IN_RESULT_DTYPE = frozenset(
    {"clip", "concat", "stack", "nn.div_no_nan", "matmul", "einsum"}
    | {"sum", "prod", "mean", "cumulative_sum", "cumulative_prod"}
    | {f"linalg.{name}" for name in ("solve", "inv", "det", "slogdet", "cholesky", "qr", "svd")}
)
_log = logging.getLogger("farhand.devices")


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
        results = None
        # Only `to_device` can say which device a new array is for.
        if any(isinstance(x, Resident) for x in operands):
            try:
                results = self._natively(op, kernel, operands, attrs, inferred)
            except Exception as error:
                if op.plugin:
                    raise
                # As text, since a record that held the error would hold the arrays in its frames.
                _log.debug("%s falls back to NumPy from %s: %s", op.name, self.name, repr(error))
        if results is None:
            hosted = [np.array(on_host(x)) if isinstance(x, Resident) else x for x in operands]
            results = kernel(np, *hosted, **attrs)
            results = [self.hold(x) for x in (results if isinstance(results, tuple | list) else [results])]
        return results if isinstance(inferred, list) else results[0]

    def _natively(
        self, op: Op, kernel: Callable[..., Any], operands: Sequence[Any], attrs: dict[str, Any], inferred: Any
    ) -> list[Resident]:
        if op in BEYOND_THE_STANDARD or (not op.plugin and op.name.startswith(_HOST_CHAPTERS)):
            raise NotImplementedError("its kernel calls NumPy or SciPy")
        xp = self.xp
        expected = inferred if isinstance(inferred, list) else [inferred or (None, None)]
        dtypes = _operand_dtypes(op, operands, attrs, expected[0][1])
        arrays = [self._operand(x, dtype) for x, dtype in zip(operands, dtypes, strict=True)]
        if op.plugin:  # The standard has no read-only arrays, and a user's kernel may write to what it is given.
            arrays = [xp.asarray(x, copy=True) if hasattr(x, "dtype") else x for x in arrays]
        elif indexing.ARRAY in attrs.get("key", ()):
            self._check_key(op, arrays, attrs)
        if op.in_place:
            arrays[0] = xp.asarray(arrays[0], copy=True)
        own = {key: getattr(xp, value.name) if isinstance(value, np.dtype) else value for key, value in attrs.items()}
        results = kernel(xp, *arrays, **own)
        results = results if isinstance(inferred, list) else [results]
        home = next(getattr(x.array, "device", None) for x in operands if isinstance(x, Resident))
        return [self._adopt(result, home, *known) for result, known in zip(results, expected, strict=True)]

    def _operand(self, x: Any, dtype: DType | None) -> Any:
        if dtype is None:
            return self.hold(x).array if isinstance(x, Resident | np.generic) else x
        return self._as(x.array, dtype) if isinstance(x, Resident) else self.hold(np.asarray(x, dtype)).array

    def _as(self, array: Any, dtype: DType) -> Any:
        own = getattr(self.xp, dtype.name)
        return array if array.dtype == own else self.xp.astype(array, own)

    def _check_key(self, op: Op, arrays: list[Any], attrs: dict[str, Any]) -> None:
        """Refuses the keys with arrays whose meaning the standard leaves open, or that may be out of range."""
        key, xp = attrs["key"], self.xp
        given = indexing.key_arrays(key, arrays)
        places = [place for place, part in enumerate(key) if part == indexing.ARRAY or type(part) is int]
        if len(places) > len(given) and places[-1] - places[0] >= len(places):
            raise NotImplementedError("libraries order the axes differently when a slice parts integers from arrays")
        if all(array.dtype == xp.bool for array in given):
            return
        if op.in_place:
            raise NotImplementedError("only NumPy promises that the last write to a repeated index wins")
        if any(array.dtype == xp.bool for array in given):
            raise NotImplementedError("the key mixes masks with integer arrays")
        shape = attrs.get("shape", arrays[0].shape)
        parts = [part for part in key if part is not None]
        rest = parts.index(...) if ... in parts else len(parts)
        axes = [at if at < rest else at - len(parts) for at, part in enumerate(parts) if part == indexing.ARRAY]
        for array, axis in zip(given, axes, strict=True):
            check_indices(xp, array, shape[axis])

    def _adopt(self, result: Any, home: Any, shape: Shape | None, dtype: DType | None) -> Resident:
        if isinstance(result, np.generic | int | float | complex) or (type(result) is np.ndarray and self.xp is not np):
            result = self.hold(result).array
        elif getattr(result, "device", None) != home:  # The kernel made it on the namespace's default device.
            result = self.hold(self.to_host(result)).array
        if shape is not None and tuple(result.shape) != tuple(shape):
            raise ValueError(f"the kernel gave shape {tuple(result.shape)}, where its result rule said {tuple(shape)}")
        if dtype is None:
            dtype = next(known for name, known in DTYPES.items() if getattr(self.xp, name, None) == result.dtype)
        return Resident(self._as(result, np.dtype(dtype)), self, meta(tuple(result.shape), np.dtype(dtype)))


def check_indices(xp: Any, indices: Any, length: int) -> None:
    """An index that is out of range wraps or is clamped in some libraries, and leaves a CUDA context unusable."""
    if xp.any((indices < -length) | (indices >= length)):
        raise IndexError(f"an index is out of bounds for an axis of length {length}")


def _operand_dtypes(op: Op, operands: Sequence[Any], attrs: dict[str, Any], result: Any) -> Sequence[DType | None]:
    """The dtype in which NumPy would take each operand, or None to leave it. Libraries disagree on promotion."""
    if (ufunc := _UFUNC_OF.get(op)) is not None:
        given = [getattr(x, "dtype", np.dtype(bool) if type(x) is bool else type(x)) for x in operands]
        return ufunc.resolve_dtypes((*given, None))[:-1]
    dtypes: list[DType | None] = [None] * len(operands)
    if op.plugin:
        return dtypes
    if op.name in _IN_RESULT_DTYPE:
        return [result] * len(operands)
    if op.name == "where":
        return [np.dtype(bool), result, result]
    if op.name in ("isin", "searchsorted"):
        pair = [np.dtype(getattr(x, "dtype", type(x))) for x in operands[:2]]
        common = np.result_type(*pair)
        if common.kind == "f" and all(dtype.kind in "iu" for dtype in pair):
            raise NotImplementedError("no dtype holds both uint64 and signed integers exactly")
        dtypes[:2] = common, common
    elif op.name in ("std", "var") or op.name.startswith("fft."):
        dtypes[0] = None if operands[0].dtype.kind == "c" else np.finfo(result).dtype
    elif op.name == "nn.sparse_softmax_cross_entropy":
        dtypes[1] = _INDEX
    elif "key" in attrs:
        if op.in_place:
            dtypes[1] = result
        for at in range(len(operands) - attrs["key"].count(indexing.ARRAY), len(operands)):
            # Some libraries take an array of uint8 as a mask.
            dtypes[at] = None if operands[at].dtype.kind == "b" else _INDEX
    return dtypes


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

move = define(
    "move", lambda xp, x: on_host(x), identity.infer, gradient=identity.gradient, bounded=False, pattern="elementwise"
)
"""Brings an array from anywhere in a task to the device that this op runs on."""
