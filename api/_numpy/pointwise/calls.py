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


def as_indices(name: str, indices: Any) -> Any:
    """As int64. NumPy takes bools as 0 and 1 here, and converts any of Python's own numbers."""
    given = as_array(indices)
    if isinstance(indices, Array | np.ndarray) and given.dtype.kind not in "biu":
        raise TypeError(f"{name} needs integer indices, not {given.dtype}")
    return given.astype(np.int64, copy=False) if isinstance(given, Tensor) else np.asarray(given, np.int64)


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
    ufunc: np.ufunc, /, *inputs: Any, out: Any = None, dtype: Any = None, signature: Any = None, **options: Any
) -> Any:
    name, operands = ufunc.__name__, list(inputs)
    core = {key: options.pop(key) for key in ("axes", "axis", "keepdims") if key in options and ufunc in _PRODUCTS}
    if dtype is not None or signature is not None or "casting" in options:
        operands = _in_loop(ufunc, operands, dtype, signature, options.get("casting", "same_kind"))
    if (where := options.get("where", True)) is not True:
        if ufunc in _PRODUCTS:
            raise TypeError(f"{name} takes no where=")
        like = next((x for x in (*operands, outputs.only(out)) if isinstance(x, Array)), where)
        options["where"] = outputs.as_mask(name, where, like)
        operands = _harmless(ufunc, operands, options["where"])
    return finish(name, [_on_core_axes(ufunc, operands, **core)] if core else _results(ufunc, operands), out, **options)


def finish(name: str, results: list[Tensor], out: Any, **options: Any) -> Any:
    """What a call returns, after storing its results. Without `out`, the elements that `where` leaves out are zero."""
    if unknown := options.keys() - {"where", "casting", "order", "subok"}:  # No value depends on the last two.
        raise TypeError(f"{name} takes no {min(unknown)}=")
    targets = out if isinstance(out, tuple) else (out,) * (len(results) if out is None or out is ... else 1)
    if len(targets) != len(results):
        kind = ValueError if isinstance(out, tuple) else TypeError
        raise kind(f"{name} has {len(results)} results, so out= must be a tuple of as many")
    mask = None if (where := options.get("where", True)) is True else outputs.as_mask(name, where, results[0])
    given = [(result, x) for result, x in zip(results, targets, strict=True) if x is not None and x is not ...]
    for result, target in given:
        outputs.check_room(name, result, target, options.get("casting", "same_kind"), stretch=True)
        if mask is not None and not stretches(mask.shape, target.shape):
            raise ValueError(f"{name}: where= has shape {mask.shape}, but the target has shape {target.shape}")
        if target.shape != given[0][1].shape:
            raise ValueError(f"{name}: the targets have different shapes, {given[0][1].shape} and {target.shape}")

    def returned(result: Tensor, target: Any) -> Any:
        if target is not None and target is not ...:
            return target
        if mask is not None:
            result = as_scalar(xp.where(mask, result, result.dtype.type(0)))
        if given and result.shape != given[0][1].shape:
            result = xp.broadcast_to(result, given[0][1].shape).copy()
        return result if target is None else result[...]

    found = tuple(map(returned, results, targets))
    mask = mask.copy() if mask is not None and len(given) > 1 else mask  # It may look into the first target.
    for result, target in given:
        outputs.write(target, result, mask)
    return found if len(found) > 1 else found[0]
