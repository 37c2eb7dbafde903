"""A ufunc's call, with NumPy's options."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand import _namespace as xp
from farhand._namespace._arguments import as_dtype, as_ints, as_tensors
from farhand._numpy.pointwise import outputs
from farhand.client.arrays import nesting
from farhand.client.arrays.apply import apply
from farhand.client.arrays.array import Array
from farhand.client.arrays.interop import CURE
from farhand.client.arrays.tensor import Tensor, as_scalar
from farhand.client.arrays.variable import Variable
from farhand.client.dispatch import scope
from farhand.ops import elementwise
from farhand.ops.base import DType
from farhand.ops.rules import stretches

_WEAK = (int, float, complex)


def _vector_product(name: str, matrix: Tensor, vector: Tensor, axis: int) -> Tensor:
    """Sums over that axis of the matrix, which is -1 or -2."""
    if matrix.ndim < 2 or not vector.ndim or matrix.shape[axis] != vector.shape[-1]:
        raise ValueError(f"{name}: matrices of shape {matrix.shape} do not fit vectors of shape {vector.shape}")
    if vector.ndim == 1:
        return matrix @ vector if axis == -1 else vector @ matrix
    return (matrix @ vector[..., None])[..., 0] if axis == -1 else (vector[..., None, :] @ matrix)[..., 0, :]


def _matvec(x1: Any, x2: Any) -> Tensor:
    matrix, vector = as_tensors(x1, x2)
    return _vector_product("matvec", matrix, vector, -1)


def _vecmat(x1: Any, x2: Any) -> Tensor:
    vector, matrix = as_tensors(x1, x2)
    return _vector_product("vecmat", matrix, vector.conj() if vector.dtype.kind == "c" else vector, -2)


_PRODUCTS: dict[np.ufunc, Callable[[Any, Any], Tensor]] = {
    np.matmul: xp.matmul,
    np.matvec: _matvec,
    np.vecdot: xp.vecdot,
    np.vecmat: _vecmat,
}


def _results(ufunc: np.ufunc, inputs: Sequence[Any]) -> list[Tensor]:
    name = ufunc.__name__
    if ufunc in elementwise.UFUNCS:
        return [apply(elementwise.UFUNCS[ufunc], *inputs)]
    if ufunc in elementwise.PAIRS:
        inputs = [x.read() if isinstance(x, Variable) else x for x in inputs]
        return [apply(op, *inputs) for op in elementwise.PAIRS[ufunc]]
    if ufunc in _PRODUCTS:
        return [_PRODUCTS[ufunc](*inputs)]
    # Only SciPy's own object will do: anyone can make a ufunc of any name.
    is_special = ufunc is getattr(sys.modules.get("scipy.special._ufuncs"), name, None)
    if is_special and (function := getattr(importlib.import_module("farhand.special"), name, None)):
        return [function(*inputs)]
    raise TypeError(f"the NumPy ufunc {name} does not run on tensors; {CURE}")


def as_array(x: Any) -> Any:
    """Host data stays on the host, so that it follows the tensor that it meets, and a Python number stays weak."""
    if isinstance(x, Variable):
        return x.read()
    if isinstance(x, Tensor | np.generic | int | float | complex):
        return x
    return xp.asarray(x) if nesting.holds_tensors(x) else np.asarray(x)


def kind_of(x: Any) -> Any:
    """What `as_array` gave, as `ufunc.resolve_dtypes` takes it."""
    if isinstance(x, bool):
        return np.dtype(bool)
    return (
        x.dtype if isinstance(x, np.generic) else next((kind for kind in _WEAK if isinstance(x, kind)), None) or x.dtype
    )


def converted(x: Any, dtype: DType) -> Any:
    if isinstance(x, Array | np.ndarray | np.generic):
        return x.astype(dtype, copy=False)
    return np.array(x, dtype)[()]


def _in_loop(ufunc: np.ufunc, inputs: Sequence[Any], dtype: Any, signature: Any, casting: Any) -> list[Any]:
    """The inputs in the dtypes of the loop that NumPy would choose."""
    if dtype is not None and signature is not None:
        raise TypeError(f"{ufunc.__name__} takes dtype= or signature=, not both")
    if dtype is not None:
        signature = (None,) * ufunc.nin + (as_dtype(dtype),) * ufunc.nout
    inputs, fixed = list(map(as_array, inputs)), {} if signature is None else {"signature": signature}
    loop = ufunc.resolve_dtypes((*map(kind_of, inputs), *[None] * ufunc.nout), casting=casting, **fixed)
    if signature is None:  # Only `casting` was in question. An op chooses this loop by itself.
        return list(inputs)
    return [converted(x, as_dtype(wanted)) for x, wanted in zip(inputs, loop, strict=False)]


def _on_core_axes(
    ufunc: np.ufunc, inputs: Sequence[Any], axes: Any = None, axis: Any = None, keepdims: bool = False
) -> Tensor:
    """A product, with the options that say where its vectors and matrices lie."""
    name, tensors = ufunc.__name__, as_tensors(*inputs)
    if (axis is not None or keepdims) and ufunc is not np.vecdot:
        raise TypeError(f"{name} takes axes=, but neither axis= nor keepdims=")
    if axis is not None and axes is not None:
        raise TypeError(f"{name} takes axes= or axis=, not both")
    if axes is None:
        axes = [-1 if axis is None else axis] * (2 + keepdims)
    if len(axes) not in ((2, 3) if ufunc is np.vecdot else (3,)):
        raise ValueError(f"{name}: axes= needs an entry for each input and for the result, but has {len(axes)}")
    places = [as_ints(each) for each in axes]
    cores = [len(re.findall(r"\w", core)) for core in re.findall(r"\(.*?\)", ufunc.signature or "")]
    for x, own, count in zip(tensors, places, cores, strict=False):
        if len(own) != min(count, x.ndim):
            raise np.exceptions.AxisError(f"{name}: axes {own} are not as many as it takes of shape {x.shape}")
    [result] = _results(
        ufunc, [xp.moveaxis(x, own, range(-len(own), 0)) for x, own in zip(tensors, places, strict=False)]
    )
    result, last = result[..., None] if keepdims else result, places[2] if len(places) > 2 else ()
    return xp.moveaxis(result, range(-len(last), 0), last) if last else result


def _harmless(ufunc: np.ufunc, inputs: Sequence[Any], where: Any) -> list[Any]:
    """The inputs with ones where nothing is asked for, so that what is there can fail neither the op nor a gradient."""
    inputs = list(map(as_array, inputs))
    if ufunc is np.power and isinstance(inputs[1], int) and inputs[1] < 0:
        inputs[1] = converted(inputs[1], ufunc.resolve_dtypes((*map(kind_of, inputs), None))[1])
    fails = ufunc is np.power and getattr(inputs[1], "dtype", np.dtype(float)).kind == "i"
    if not (fails or scope.mode.get().records):
        return list(inputs)
    return [xp.where(where, x, x.dtype.type(1)) if hasattr(x, "dtype") else x for x in inputs]


def call(
    ufunc: np.ufunc,
    /,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    signature: Any = None,
    casting: Any = "same_kind",
    order: Any = "K",
    subok: bool = True,
    **core: Any,
) -> Any:
    """Without `out`, elements that `where` leaves out are zero. No value depends on `order` or `subok`."""
    name = ufunc.__name__
    unknown = core.keys() - ({"axes", "axis", "keepdims"} if ufunc in _PRODUCTS else set())
    if unknown or (where is not True and ufunc in _PRODUCTS):
        raise TypeError(f"{name} takes no {min(unknown, default='where')}=")
    targets = out if isinstance(out, tuple) else (out,) * (ufunc.nout if out is None or out is ... else 1)
    if len(targets) != ufunc.nout:
        kind = ValueError if isinstance(out, tuple) else TypeError
        raise kind(f"{name} has {ufunc.nout} results, so out= must be a tuple of as many")
    operands, mask = list(inputs), None
    if dtype is not None or signature is not None or casting != "same_kind":
        operands = _in_loop(ufunc, operands, dtype, signature, casting)
    if where is not True:
        tensors = [x for x in (*operands, where, *targets) if isinstance(x, Array)]
        mask = outputs.as_mask(name, where, as_tensors(tensors[0] if tensors else where)[0])
        operands = _harmless(ufunc, operands, mask)
    results = [_on_core_axes(ufunc, operands, **core)] if core else _results(ufunc, operands)
    given = [(result, x) for result, x in zip(results, targets, strict=True) if x is not None and x is not ...]
    for result, target in given:
        outputs.check_room(name, result, target, casting, stretch=True)
        if mask is not None and not stretches(mask.shape, target.shape):
            raise ValueError(f"{name}: where= has shape {mask.shape}, but the target has shape {target.shape}")
        if target.shape != given[0][1].shape:
            raise ValueError(f"{name}: the targets have different shapes, {given[0][1].shape} and {target.shape}")
    if mask is not None and len(given) > 1:
        mask = mask.copy()  # It may look into the first target.
    found = []
    for result, target in zip(results, targets, strict=True):
        if target is None or target is ...:
            if mask is not None:
                result = as_scalar(xp.where(mask, result, result.dtype.type(0)))
            if given and result.shape != given[0][1].shape:
                result = xp.broadcast_to(result, given[0][1].shape).copy()
            found.append(result if target is None else result[...])
        else:
            found.append(target)
    for result, target in given:
        outputs.write(target, result, mask)
    return found[0] if ufunc.nout == 1 else tuple(found)
