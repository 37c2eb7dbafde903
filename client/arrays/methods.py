"""NumPy's array methods for tensors and variables, in terms of the namespace."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from farhand.client.arrays import apply, tensor
from farhand.client.arrays.flat import Flat
from farhand.client.arrays.operators import Operand, Operators
from farhand.client.dispatch import scope
from farhand.ops import dtypes
from farhand.protos import encoding

if TYPE_CHECKING:
    from farhand.client.arrays.tensor import Tensor

Axes: TypeAlias = int | Sequence[int]
# In NumPy a write to it would reach the complex array, so one that doesn't must not pass in silence.
_PART = ".{} is a copy, so a write would not reach the tensor that it came from"


def _one_sequence(given: tuple[Any, ...]) -> Any:
    """NumPy takes both `x.reshape(2, 3)` and `x.reshape((2, 3))`."""
    return given[0] if len(given) == 1 else given


class Methods(Operators):
    """Each takes the arguments of the `ndarray` method. `*more` and `**options` are its last ones, such as `where`."""

    __slots__ = ()

    def _call(self, name: str, /, *arguments: Any, **options: Any) -> Tensor:
        result: Tensor = getattr(self.__array_namespace__(), name)(self, *arguments, **options)
        return result

    def _as_numpy(self, name: str, /, *arguments: Any, **options: Any) -> Tensor:
        """`np.name(self, ...)`. The usual calls go round it, so that they need not load NumPy's functions."""
        result: Tensor = getattr(np, name)(self, *arguments, **options)
        return result

    @property
    def flat(self) -> Flat:
        """The elements in C order, to be read and written by their place: `x.flat[::4] = 0`."""
        return Flat(self)

    @flat.setter
    def flat(self, values: Operand) -> None:
        Flat(self)[:] = values

    @property
    def itemsize(self) -> int:
        """The bytes that one element takes."""
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """`size * itemsize`, whether or not it shares memory with another tensor."""
        return math.prod(self.shape) * self.itemsize

    @property
    def real(self) -> Tensor:
        """The real part: a view of real numbers, and a read-only copy from complex ones."""
        return self._part("real") if self.dtype.kind == "c" else self[() if tensor.is_scalar(self) else ...]

    @property
    def imag(self) -> Tensor:
        """The imaginary part, as a read-only copy."""
        if self.dtype.kind != "c" and self.shape and not scope.mode.get().watched:
            # `isinstance` with a protocol, as xarray has it, asks for this property. So it must not touch the data.
            xp = self.__array_namespace__()
            zero = xp.zeros_like(self, shape=())
            return tensor.read_only(xp.broadcast_to(zero, self.shape), _PART.format("imag"))
        return self._part("imag")

    def _part(self, name: str) -> Tensor:
        return self._call(name) if tensor.is_scalar(self) else tensor.read_only(self._call(name), _PART.format(name))

    def astype(
        self, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Tensor:
        """A copy converted to `dtype`. With `copy=False`, a tensor that has that dtype is returned itself."""
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"astype cannot convert {self.dtype} to {np.dtype(dtype)} with casting={casting!r}")
        if order != "K":
            np.empty(0).astype(float, order)  # type: ignore[call-overload]  # Only to refuse a bad letter.
        return self._call("astype", dtype, copy=copy)

    def view(self, dtype: DTypeLike | None = None) -> Tensor:
        """The same bytes as `dtype`, whose size scales the last axis. With another dtype, the view is read-only."""
        if dtype is None or np.dtype(dtype) == self.dtype:
            return self[() if tensor.is_scalar(self) else ...]
        if not (wanted := np.dtype(dtype)).isnative:
            raise ValueError(f"view needs the machine's byte order, not {wanted.str}. fh.load converts a file's")
        own, size = self.itemsize, encoding.supported(wanted).itemsize
        if size == own:
            return tensor.reinterpreted(self, dtypes.view, wanted)
        if not self.shape:
            raise ValueError(
                f"view cannot change the element size of a tensor with no axes. Use x[None].view('{wanted}')"
            )
        *outer, last = self.shape
        if last * own % size:
            raise ValueError(f"view cannot divide a last axis of {last * own} bytes into {wanted} elements of {size}")
        if size > own:
            return tensor.reinterpreted(
                self.reshape(*outer, last * own // size, size // own), dtypes.view_joined, wanted
            )
        return tensor.reinterpreted(self, dtypes.view_parted, wanted).reshape(*outer, last * own // size)

    def copy(self, order: str = "C") -> Tensor:
        """A tensor that can be written to independently, on the same device."""
        if order != "C":
            return self.T.copy().T if order in ("F", "f") else self._as_numpy("copy", order)
        return apply.copy_of(self, self.device, order="C")

    def reshape(self, *shape: Axes, order: str = "C", copy: bool | None = None) -> Tensor:
        """A view with another shape, given as lengths or as one tuple, whatever the layout. `copy=True` copies."""
        if not shape:
            raise TypeError("reshape() needs a shape")
        if order != "C":
            return self._as_numpy("reshape", _one_sequence(shape), order, copy=copy)
        return self._call("reshape", _one_sequence(shape), copy=copy)

    def ravel(self, order: str = "C") -> Tensor:
        """A one-dimensional view."""
        return tensor.as_ravelled(self.reshape(-1)) if order == "C" else self._as_numpy("ravel", order)

    def flatten(self, order: str = "C") -> Tensor:
        """A one-dimensional copy."""
        return self.reshape(-1, order=order, copy=True)

    def transpose(self, *axes: Axes | None) -> Tensor:
        """A view with the axes in the given order, or reversed if none is given."""
        order = _one_sequence(axes) if axes else None
        return self.T if order is None else self._call("permute_dims", order)

    def swapaxes(self, axis1: int, axis2: int, /) -> Tensor:
        """A view in which two axes have changed places."""
        ndim = len(self.shape)
        if axis1 == axis2 or abs(axis1 - axis2) == ndim:
            return self._call("moveaxis", axis1, axis2)
        return self._call("moveaxis", (axis1, axis2), (axis2, axis1))

    def squeeze(self, axis: Axes | None = None) -> Tensor:
        """A view without the given axes of length 1, or without all such axes."""
        return self._call("squeeze", [i for i, n in enumerate(self.shape) if n == 1] if axis is None else axis)

    def repeat(self, repeats: Operand, axis: int | None = None) -> Tensor:
        """Each slice along an axis repeated, or each element if `axis` is None. See `fh.repeat`."""
        return self._call("repeat", repeats, axis=axis)

    def take(self, indices: Operand, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
        """The slices at `indices` along an axis. An index out of bounds is reported when the result is read."""
        if out is None and mode == "raise":
            return self._call("take", indices, axis=axis)
        return self._as_numpy("take", indices, axis, out, mode)

    def put(self, indices: Operand, values: Operand, mode: str = "raise") -> None:
        """Writes `values` to these places of the flattened tensor. See `fh.put`."""
        self._as_numpy("put", indices, values, mode)

    def choose(self, choices: Any, out: Any = None, mode: str = "raise") -> Tensor:
        """Each element from the choice whose number this tensor has there. See `fh.choose`."""
        return self._as_numpy("choose", choices, out, mode)

    def compress(self, condition: Operand, axis: int | None = None, out: Any = None) -> Tensor:
        """The slices along an axis for which `condition` holds. See `fh.compress`."""
        result: Tensor = self.__array_namespace__().compress(condition, self, axis, out)
        return result

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        """A read-only copy of the diagonal."""
        matrices = self._call("moveaxis", (axis1, axis2), (-2, -1))
        result = self.__array_namespace__().linalg.diagonal(matrices, offset=offset)
        return tensor.read_only(result, "a diagonal is a copy, so a write would not reach the tensor that it came from")

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None) -> Tensor:
        """The sum of what `diagonal` gives for the same offset and axes."""
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype)

    def dot(self, other: Operand, /) -> Tensor:
        """Sums products over its last axis and the last but one, or only, axis of `other`. A 0-d operand scales."""
        shape = other.shape if isinstance(other, Operators) else np.shape(other)
        if not self.shape or not shape:
            return self * other
        if len(shape) <= 2:
            return self @ other
        return self._call("tensordot", other, axes=((-1,), (-2,)))

    def conj(self) -> Tensor:
        """The complex conjugate of each element."""
        return self._call("conj")

    conjugate = conj

    def clip(self, min: Operand | None = None, max: Operand | None = None, out: Any = None, **options: Any) -> Tensor:
        """A copy with each element limited to the given bounds."""
        if out is not None or options:
            return self._as_numpy("clip", min, max, out, **options)
        return self._call("clip", min=min, max=max)

    def round(self, decimals: int = 0, out: Any = None) -> Tensor:
        """Each element rounded to `decimals` places, with a tie going to the even digit."""
        return self._as_numpy("round", decimals, out) if decimals or out is not None else self._call("round")

    def sum(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        """The sum over the given axes, or over all. Bools and narrow integers widen unless `dtype` is given."""
        if out is None and not (more or options):
            return self._call("sum", axis=axis, dtype=dtype, keepdims=keepdims)
        return self._as_numpy("sum", axis, dtype, out, keepdims, *more, **options)

    def prod(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        *more: Any,
        **options: Any,
    ) -> Tensor:
        """The product over the given axes, or over all. Bools and narrow integers widen unless `dtype` is given."""
        if out is None and not (more or options):
            return self._call("prod", axis=axis, dtype=dtype, keepdims=keepdims)
        return self._as_numpy("prod", axis, dtype, out, keepdims, *more, **options)

    def mean(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """The mean over the given axes, or over all. With `dtype`, the elements and the result are converted to it."""
        if dtype is None and out is None and not options:
            return self._call("mean", axis=axis, keepdims=keepdims)
        return self._as_numpy("mean", axis, dtype, out, keepdims, **options)

    def std(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """The standard deviation, with the count less `ddof` as the divisor."""
        if dtype is None and out is None and not options:
            return self._call("std", axis=axis, correction=ddof, keepdims=keepdims)
        return self._as_numpy("std", axis, dtype, out, ddof, keepdims, **options)

    def var(
        self,
        axis: Axes | None = None,
        dtype: DTypeLike | None = None,
        out: Any = None,
        ddof: float = 0,
        keepdims: bool = False,
        **options: Any,
    ) -> Tensor:
        """The variance, with the count less `ddof` as the divisor."""
        if dtype is None and out is None and not options:
            return self._call("var", axis=axis, correction=ddof, keepdims=keepdims)
        return self._as_numpy("var", axis, dtype, out, ddof, keepdims, **options)

    def min(
        self, axis: Axes | None = None, out: Any = None, keepdims: bool = False, *more: Any, **options: Any
    ) -> Tensor:
        """The smallest element over the given axes, or over all."""
        if out is None and not (more or options):
            return self._call("min", axis=axis, keepdims=keepdims)
        return self._as_numpy("min", axis, out, keepdims, *more, **options)

    def max(
        self, axis: Axes | None = None, out: Any = None, keepdims: bool = False, *more: Any, **options: Any
    ) -> Tensor:
        """The largest element over the given axes, or over all."""
        if out is None and not (more or options):
            return self._call("max", axis=axis, keepdims=keepdims)
        return self._as_numpy("max", axis, out, keepdims, *more, **options)

    def all(self, axis: Axes | None = None, out: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """Whether every element is true, over the given axes or over all."""
        if out is None and not options:
            return self._call("all", axis=axis, keepdims=keepdims)
        return self._as_numpy("all", axis, out, keepdims, **options)

    def any(self, axis: Axes | None = None, out: Any = None, keepdims: bool = False, **options: Any) -> Tensor:
        """Whether some element is true, over the given axes or over all."""
        if out is None and not options:
            return self._call("any", axis=axis, keepdims=keepdims)
        return self._as_numpy("any", axis, out, keepdims, **options)

    def argmin(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first smallest element, in the flattened tensor if `axis` is None."""
        if out is None:
            return self._call("argmin", axis=axis, keepdims=keepdims)
        return self._as_numpy("argmin", axis, out, keepdims=keepdims)

    def argmax(self, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> Tensor:
        """The index of the first largest element, in the flattened tensor if `axis` is None."""
        if out is None:
            return self._call("argmax", axis=axis, keepdims=keepdims)
        return self._as_numpy("argmax", axis, out, keepdims=keepdims)

    def cumsum(self, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
        """The running sum along an axis, or along the flattened tensor if `axis` is None."""
        if out is None and (len(self.shape) == 1 or (self.shape and axis is not None)):
            return self._call("cumulative_sum", axis=axis, dtype=dtype)
        return self._as_numpy("cumsum", axis, dtype, out)

    def cumprod(self, axis: int | None = None, dtype: DTypeLike | None = None, out: Any = None) -> Tensor:
        """The running product along an axis, or along the flattened tensor if `axis` is None."""
        if out is None and (len(self.shape) == 1 or (self.shape and axis is not None)):
            return self._call("cumulative_prod", axis=axis, dtype=dtype)
        return self._as_numpy("cumprod", axis, dtype, out)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
        """The order that sorts it, which is always stable."""
        return self._call("argsort", axis=axis)

    def partition(self, kth: Axes, axis: int = -1, kind: str = "introselect") -> None:
        """Partitions in place, as NumPy's method does. `fh.partition` gives a copy."""
        self._as_numpy("copyto", self._call("partition", kth, operator.index(axis), kind))

    def argpartition(self, kth: Axes, axis: int | None = -1, kind: str = "introselect") -> Tensor:
        """The order that partitions it. See `fh.argpartition`."""
        return self._call("argpartition", kth, axis, kind)

    def searchsorted(self, v: Operand, side: str = "left", sorter: Operand | None = None) -> Tensor:
        """Where each element of `v` would go in this vector, which is ascending or which `sorter` makes so."""
        return self._call("searchsorted", v, side=side, sorter=sorter)

    def nonzero(self) -> tuple[Tensor, ...]:
        """The indices of the elements that are not zero, one tensor per axis. Their length depends on the data."""
        return tuple(self.__array_namespace__().nonzero(self))
