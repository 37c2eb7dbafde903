"""What an op is, and the registry in which clients and workers look one up by name.

An op takes operands by position and attributes by keyword.

* An operand is an array or a scalar (bool, int, float, complex, or a NumPy scalar). Scalars travel with each call, so
  anything that changes from call to call should be an operand.
* An attribute is None, Ellipsis, a bool, number, string, bytes, dtype or slice, or a tuple of those. Each distinct set
  of attributes is described to a worker once.

`infer` runs on the client, once per distinct (attributes, operand shapes and dtypes), and its answer is cached. It may
depend on a scalar's type and, for a Python int, on its sign and bit length, but on nothing else about its value.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from farhand.protos.errors import AlreadyExistsError

Shape = tuple[int, ...]
Strides = tuple[int, ...] | None  # In elements. None is C order.
DType = np.dtype[Any]
Scalar = bool | int | float | complex | np.generic
Result = tuple[Shape | None, DType]  # A shape of None depends on the data.


class Meta:
    """An array's shape and dtype. It hashes by identity, so make one with `meta`, which shares equal ones.

    `strides` are those that NumPy would give the array, as far as they are known. No value depends on them.
    """

    __slots__ = ("dtype", "nbytes", "ndim", "shape", "size", "stored", "strides")

    def __init__(self, shape: Shape, dtype: DType, strides: Strides = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.strides = strides
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.nbytes = self.stored = self.size * dtype.itemsize
        if strides is not None:  # A broadcast takes less.
            self.stored = math.prod([n for n, stride in zip(shape, strides, strict=True) if stride]) * dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


_shared = functools.lru_cache(maxsize=8192)(Meta)


def meta(shape: Shape, dtype: DType, strides: Strides = None) -> Meta:
    return _shared(shape, dtype, strides)


def _mean(x: Any, *, axis: Any, keepdims: bool) -> Any:
    if type(x) is not np.ndarray or x.dtype.char not in "fd" or not x.size or not x.ndim:
        return np.mean(x, axis=axis, keepdims=keepdims)
    total = _DIRECT["sum"](x, axis, None, None, keepdims)
    count = x.size // total.size
    # NumPy divides in float64. For a count that float32 holds exactly, the result is the same to the bit.
    return total / count if count <= 1 << 24 else (total / np.intp(count)).astype(x.dtype)


_POWERS: dict[float, np.ufunc] = {2: np.square, 0.5: np.sqrt, -1: np.reciprocal}


def _pow(x: Any, power: Any, out: Any = None) -> Any:
    """The shortcuts of NumPy's `**`. Its `pow` gives the same bits for them, but in a loop that is not vectorised."""
    shortcut = _POWERS.get(power) if type(x) is np.ndarray and type(power) in (int, float) else None
    if shortcut and (x.dtype.char in "fd" or (x.dtype.kind in "iu" and type(power) is int and power == 2)):
        return shortcut(x, out=out)
    return np.pow(x, power, out=out)


# What these NumPy functions come down to. For a small array, their Python wrappers take longer than the work.
_DIRECT: dict[str, Callable[..., Any]] = {
    "sum": np.add.reduce,
    "prod": np.multiply.reduce,
    "max": np.maximum.reduce,
    "min": np.minimum.reduce,
    "mean": _mean,
    "pow": _pow,
    "matrix_transpose": operator.attrgetter("mT"),
}


def direct(xp: Any, name: str) -> Callable[..., Any]:
    """The namespace's function of that name, or a quicker equal."""
    if xp is np and name in _DIRECT:
        return _DIRECT[name]
    function: Callable[..., Any] = operator.attrgetter(name)(xp) if "." in name else getattr(xp, name)
    return function


@dataclass(eq=False, slots=True)
class Op:
    """One operation."""

    name: str
    kernel: Callable[..., Any] | None
    """`kernel(xp, *operands, **attrs)`, where `xp` is the device's namespace. None means `xp`'s function `name`.

    It may return an operand or a view of one, and changes none unless `in_place` is set.
    """
    infer: Callable[..., Result | list[Result]] | None
    """`infer(*operands, **attrs)`, with a Meta for each array. It raises what NumPy would for a bad argument.

    A list means several outputs, which the kernel returns as a sequence. None leaves the one result to the worker.
    """
    gradient: Callable[..., Any] | None = None
    """`gradient(xp, g, result, *operands, **attrs)`, in farhand's own ops, with `xp` the farhand namespace.

    It returns one gradient per operand, in that operand's shape: a tensor, None, or a function that gives the tensor
    and is called only if it is needed. With several outputs, `g` and `result` are tuples, and `g` has None for those
    that were not used. `xp._apply(op, ...)` issues an op that has no public function.
    """
    view: bool = False
    """The result is a view of the first operand."""
    in_place: bool = False
    """The kernel overwrites and returns its first operand, which the executor copies first if anyone else holds it."""
    at_home: bool = False
    """It runs where its first operand lives, whatever the scope. Views and writes always do."""
    stateful: bool = False
    """It reads or changes something besides its operands, so it is never merged, reordered or folded."""
    updates: bool = False
    """Its first operand is a variable that it changes, and it has no output."""
    bounded: bool = True
    """It is quick whenever its operands and results are small, and never blocks."""
    plugin: bool = False
    """A user registered it."""
    gives_scalars: bool = True
    """Where its result has no axes, NumPy gives a scalar and not an array."""
    pattern: str = "gather"
    """How it runs on a pool: a name from `sharding.PATTERNS`, or a signature as of a NumPy gufunc."""
    label: str = ""
    """What errors, metrics and profiles call it, if that is not its name."""

    def __post_init__(self) -> None:
        self.at_home = self.at_home or self.view or self.in_place or self.updates
        self.stateful = self.stateful or self.updates
        self.gives_scalars = self.gives_scalars and not (self.view or self.in_place)
        self.label = self.label or self.name

    def bind(self, xp: Any, attrs: dict[str, Any]) -> Callable[..., Any]:
        """The kernel as a function of the operands alone."""
        if self.kernel is not None:
            return functools.partial(self.kernel, xp, **attrs)
        function = direct(xp, self.name)
        return functools.partial(function, **attrs) if attrs else function

    def compute(self, xp: Any, /, *operands: Any, **attrs: Any) -> Any:
        return self.bind(xp, attrs)(*operands)

    def __repr__(self) -> str:
        return f"<op {self.name}>"


REGISTRY: dict[str, Op] = {}


def define(
    name: str,
    kernel: Callable[..., Any] | None,
    infer: Callable[..., Result | list[Result]] | None,
    **traits: Any,
) -> Op:
    """Makes an op and registers it under its name."""
    if name in REGISTRY:
        raise AlreadyExistsError(f"an op named {name!r} is already registered; choose another name")
    op = REGISTRY[name] = Op(name, kernel, infer, **traits)
    return op


def NOT_DIFFERENTIABLE(*arguments: Any, **attrs: Any) -> None:
    """The `gradient` of an op that tapes ignore, so that its results are constants to them."""


def _same(x: Meta | Scalar) -> Result:
    known = x if isinstance(x, Meta) else np.asarray(x)
    return known.shape, known.dtype


identity = define(
    "identity",
    lambda xp, x: x,
    _same,
    gradient=lambda xp, g, result, x: (g,),
    gives_scalars=False,
    pattern="elementwise",
)
stop_gradient = define("stop_gradient", identity.kernel, _same, gradient=NOT_DIFFERENTIABLE, pattern="elementwise")
