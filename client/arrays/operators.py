"""Python's operators and conversions for tensors and variables, in terms of ops."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, Union

import numpy as np

from farhand.client.arrays import apply, interop, nesting
from farhand.client.arrays.indexing import parse_key
from farhand.client.arrays.pointer import Pointer
from farhand.ops import elementwise, indexing, linalg, manipulation, reductions
from farhand.ops.base import DType, Op, Scalar, Shape

if TYPE_CHECKING:
    from farhand.client.arrays.tensor import Tensor

Operand: TypeAlias = Union["Operators", Scalar, np.ndarray[Any, Any], list[Any], tuple[Any, ...]]

# NumPy hands these to a tensor only if that is their `like=`, and leaves it out of their arguments.
_MAKERS = frozenset(
    {np.arange, np.array, np.asanyarray, np.asarray, np.ascontiguousarray, np.asfortranarray, np.empty}
    | {np.eye, np.fromfunction, np.full, np.identity, np.ones, np.tri, np.zeros}
)
_API_VERSIONS = (None, "2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_M = TypeVar("_M", bound="Mutation")
_Method = TypeVar("_Method", bound=Callable[..., Any])

# For each op, the stem of its special methods' names, and its operator.
_SPELLINGS = {
    elementwise.abs.name: ("abs", "abs"),
    elementwise.bitwise_invert.name: ("invert", "~"),
    elementwise.negative.name: ("neg", "-"),
    elementwise.positive.name: ("pos", "+"),
    elementwise.add.name: ("add", "+"),
    elementwise.subtract.name: ("sub", "-"),
    elementwise.multiply.name: ("mul", "*"),
    elementwise.divide.name: ("truediv", "/"),
    elementwise.floor_divide.name: ("floordiv", "//"),
    elementwise.remainder.name: ("mod", "%"),
    elementwise.pow.name: ("pow", "**"),
    elementwise.bitwise_and.name: ("and", "&"),
    elementwise.bitwise_or.name: ("or", "|"),
    elementwise.bitwise_xor.name: ("xor", "^"),
    elementwise.bitwise_left_shift.name: ("lshift", "<<"),
    elementwise.bitwise_right_shift.name: ("rshift", ">>"),
    linalg.matmul.name: ("matmul", "@"),
    elementwise.less.name: ("lt", "<"),
    elementwise.less_equal.name: ("le", "<="),
    elementwise.greater.name: ("gt", ">"),
    elementwise.greater_equal.name: ("ge", ">="),
    elementwise.equal.name: ("eq", "=="),
    elementwise.not_equal.name: ("ne", "!="),
}


def as_operator(method: _Method, op: Op, qualname: str, doc: str) -> _Method:
    """Names and documents a special method. The templates may use `{stem}`, `{symbol}` and `{op}`."""
    stem, symbol = _SPELLINGS[op.name]
    method.__qualname__ = qualname.format(stem=stem)
    method.__name__ = method.__qualname__.rpartition(".")[2]
    method.__doc__ = doc.format(symbol=symbol, op=op.name)
    return method


# These are the hot path, so each method calls `apply` itself.
def _unary(op: Op) -> Callable[[Operators], Tensor]:
    def method(self: Operators, /) -> Tensor:
        return apply.apply(op, self)

    return as_operator(method, op, "Operators.__{stem}__", "`{symbol}(self)`, which is `fh.{op}`.")


def _binary(op: Op) -> Callable[[Operators, Operand], Tensor]:
    def method(self: Operators, other: Operand, /) -> Any:
        return apply.apply_pair(op, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    return as_operator(method, op, "Operators.__{stem}__", "`self {symbol} other`, which is `fh.{op}`.")


def _reflected(op: Op) -> Callable[[Operators, Operand], Tensor]:
    def method(self: Operators, other: Operand, /) -> Any:
        return apply.apply_pair(op, other, self) if isinstance(other, _OPERANDS) else NotImplemented

    return as_operator(method, op, "Operators.__r{stem}__", "`other {symbol} self`, which is `fh.{op}`.")


def _in_place(op: Op) -> Callable[[_M, Operand], _M]:
    def method(self: Mutation, other: Operand, /) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return self._overwrite(op, other)

    return as_operator(method, op, "Mutation.__i{stem}__", "`self {symbol}= other`, which keeps the shape and dtype.")


class Operators(Pointer):
    """What tensors and variables can do without being changed."""

    __slots__ = ()

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def item(self) -> Any: ...

    __abs__ = _unary(elementwise.abs)
    __invert__ = _unary(elementwise.bitwise_invert)
    __neg__ = _unary(elementwise.negative)
    __pos__ = _unary(elementwise.positive)

    __add__ = _binary(elementwise.add)
    __sub__ = _binary(elementwise.subtract)
    __mul__ = _binary(elementwise.multiply)
    __truediv__ = _binary(elementwise.divide)
    __floordiv__ = _binary(elementwise.floor_divide)
    __mod__ = _binary(elementwise.remainder)
    __pow__ = _binary(elementwise.pow)
    __and__ = _binary(elementwise.bitwise_and)
    __or__ = _binary(elementwise.bitwise_or)
    __xor__ = _binary(elementwise.bitwise_xor)
    __lshift__ = _binary(elementwise.bitwise_left_shift)
    __rshift__ = _binary(elementwise.bitwise_right_shift)
    __matmul__ = _binary(linalg.matmul)

    __radd__ = _reflected(elementwise.add)
    __rsub__ = _reflected(elementwise.subtract)
    __rmul__ = _reflected(elementwise.multiply)
    __rtruediv__ = _reflected(elementwise.divide)
    __rfloordiv__ = _reflected(elementwise.floor_divide)
    __rmod__ = _reflected(elementwise.remainder)
    __rpow__ = _reflected(elementwise.pow)
    __rand__ = _reflected(elementwise.bitwise_and)
    __ror__ = _reflected(elementwise.bitwise_or)
    __rxor__ = _reflected(elementwise.bitwise_xor)
    __rlshift__ = _reflected(elementwise.bitwise_left_shift)
    __rrshift__ = _reflected(elementwise.bitwise_right_shift)
    __rmatmul__ = _reflected(linalg.matmul)

    __lt__ = _binary(elementwise.less)
    __le__ = _binary(elementwise.less_equal)
    __gt__ = _binary(elementwise.greater)
    __ge__ = _binary(elementwise.greater_equal)
    __eq__ = _binary(elementwise.equal)  # type: ignore[assignment]
    __ne__ = _binary(elementwise.not_equal)  # type: ignore[assignment]
    __hash__ = None  # type: ignore[assignment]

    def __divmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        """`(self // other, self % other)`."""
        return self // other, self % other

    def __rdivmod__(self, other: Operand, /) -> tuple[Tensor, Tensor]:
        """`(other // self, other % self)`."""
        return other // self, other % self

    @property
    def T(self) -> Tensor:
        """A view with the axes reversed."""
        return apply.apply(manipulation.permute_dims, self, axes=None)

    @property
    def mT(self) -> Tensor:
        """A view with the last two axes swapped."""
        return apply.apply(manipulation.matrix_transpose, self)

    def __getitem__(self, key: Any, /) -> Tensor:
        """`self[key]`. Slices give a view and arrays a copy, whose bad indices are reported when it is read."""
        parts, arrays = parse_key(key)
        return self._index(parts, arrays) if arrays else apply.apply_index(self, parts)

    def _index(self, key: indexing.Key, arrays: Sequence[Any]) -> Tensor:
        return apply.apply(indexing.gather, self, *arrays, key=key)

    def __len__(self) -> int:
        """The length of the first axis."""
        if not self.shape:
            raise TypeError("a 0-d tensor has no length and cannot be iterated over")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        """The slices along the first axis, at one op each."""
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Operand, /) -> bool:
        """Whether some element equals `value`. It waits for the answer."""
        if not isinstance(value, _OPERANDS):
            return False
        return bool(apply.apply(reductions.any, self == value, axis=None, keepdims=False))

    def __bool__(self) -> bool:
        """Waits for the only element, and tells whether it is true."""
        if any(length != 1 for length in self.shape):
            raise ValueError(
                f"the truth of a tensor of shape {self.shape} is ambiguous; use farhand.any or farhand.all"
            )
        return bool(self.item())

    def __int__(self) -> int:
        """Waits for a real 0-d value, and returns it as an int."""
        return int(self._scalar("an int", "biuf"))

    def __float__(self) -> float:
        """Waits for a real 0-d value, and returns it as a float."""
        return float(self._scalar("a float", "biuf"))

    def __complex__(self) -> complex:
        """Waits for a 0-d value, and returns it as a complex number."""
        return complex(self._scalar("a complex number", "biufc"))

    def __index__(self) -> int:
        """Waits for a 0-d integer, so that it can serve as a length or as an index into a list."""
        return int(self._scalar("an index", "iu"))

    def __round__(self, ndigits: int | None = None, /) -> Any:
        """Waits for a real 0-d value, and rounds it as a Python number."""
        return round(self._scalar("a rounded number", "biuf"), ndigits)

    def _scalar(self, wanted: str, kinds: str) -> Any:
        if self.shape:
            raise TypeError(f"only a 0-d tensor converts to {wanted}, but this one has shape {self.shape}")
        if self.dtype.kind not in kinds:
            raise TypeError(f"a tensor of dtype {self.dtype} does not convert to {wanted}")
        return self.item()

    def __array_namespace__(self, /, *, api_version: str | None = None) -> ModuleType:
        """The `farhand` module, which is how libraries that follow the Array API standard find its functions."""
        if api_version not in _API_VERSIONS:
            raise ValueError(f"Array API version {api_version!r} is not supported; the latest is {_API_VERSIONS[-1]}")
        return sys.modules["farhand"]  # Every method asks, and this module is part of it.

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        """Runs a ufunc as the matching op. NumPy's own operators arrive here too, so its operands follow the tensor."""
        operands = inputs[::2] if method in ("at", "reduceat") else inputs  # Their second is an index.
        if not all(isinstance(x, _OPERANDS) for x in operands):
            return NotImplemented
        return interop.call_ufunc(self.__array_namespace__(), ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], arguments: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        """Runs a NumPy function such as `np.sum` as farhand's."""
        if not all(issubclass(kind, Operators | np.ndarray) for kind in types):
            return NotImplemented
        if function in _MAKERS:
            options = {**options, "device": self.device}
        return interop.call_function(self.__array_namespace__(), function, arguments, options)


class Mutation:
    """Item assignment and the in-place operators."""

    __slots__ = ()

    @property
    @abstractmethod
    def dtype(self) -> DType: ...

    @abstractmethod
    def _assign(self, value: Any, key: indexing.Key, arrays: Sequence[Any]) -> None: ...

    @abstractmethod
    def _overwrite(self, op: Op, other: Any) -> Tensor:
        """Gives what the name that held this tensor should hold after `op` in place."""

    def __setitem__(self, key: Any, value: Operand, /) -> None:
        """`self[key] = value`. Views see the write, while copies and ops that were issued earlier do not."""
        parts, arrays = parse_key(key)
        # Going through the default dtype would wrap integers that are out of range and round large ones.
        given = nesting.as_array(value, self.dtype) if isinstance(value, list | tuple) else value
        self._assign(given, parts, arrays)

    __iadd__ = _in_place(elementwise.add)
    __isub__ = _in_place(elementwise.subtract)
    __imul__ = _in_place(elementwise.multiply)
    __itruediv__ = _in_place(elementwise.divide)
    __ifloordiv__ = _in_place(elementwise.floor_divide)
    __imod__ = _in_place(elementwise.remainder)
    __ipow__ = _in_place(elementwise.pow)
    __iand__ = _in_place(elementwise.bitwise_and)
    __ior__ = _in_place(elementwise.bitwise_or)
    __ixor__ = _in_place(elementwise.bitwise_xor)
    __ilshift__ = _in_place(elementwise.bitwise_left_shift)
    __irshift__ = _in_place(elementwise.bitwise_right_shift)
    __imatmul__ = _in_place(linalg.matmul)


_OPERANDS = (Operators, float, int, np.ndarray, np.number, np.bool, complex, list, tuple)
