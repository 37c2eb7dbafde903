"""NumPy's own functions, called on tensors. Each runs where the tensor lives, or is refused by name.

Left alone, NumPy would fetch the tensor and compute on the client, which is slow in a way that nobody sees.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from farhand.client.arrays import nesting
from farhand.client.arrays.pointer import Pointer
from farhand.ops import elementwise, linalg

CURE = "use a farhand function, or fetch with .numpy() first"
_UFUNCS = {**elementwise.UFUNCS, np.matmul: linalg.matmul}


def call_ufunc(xp: ModuleType, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if method == "__call__" and not options and ufunc in _UFUNCS:
        return xp._apply(_UFUNCS[ufunc], *inputs)
    if method not in xp._numpy.UFUNC_METHODS:
        raise TypeError(f"the NumPy ufunc {ufunc.__name__}.{method} does not run on tensors; {CURE}")
    return xp._numpy.UFUNC_METHODS[method](ufunc, *inputs, **options)


def call_function(xp: ModuleType, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    short = name.removeprefix("numpy.")
    translation = xp._numpy.TRANSLATIONS.get(short) or _translations(xp).get(short)
    if translation is None:
        raise TypeError(f"{name} does not run on tensors; {CURE}")
    options = {key: value for key, value in options.items() if not (key in _IDLE and _IDLE[key](value))}
    for required in _required(function)[len(arguments) :]:  # The standard has other names for these, or none.
        if required not in options:
            break
        arguments = (*arguments, options.pop(required))
    try:
        _signature(translation).bind(*arguments, **options)
    except TypeError as error:
        raise TypeError(f"{name} does not run on tensors with these arguments ({error}); {CURE}") from None
    return translation(*arguments, **options)


@functools.cache
def _required(function: Any) -> list[str]:
    """The names of a NumPy function's leading parameters that have no default."""
    if not inspect.isfunction(inspect.unwrap(function)):
        return _REQUIRED_IN_C.get(function.__name__, [])
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


# NumPy 2.3 has no signatures for these.
_REQUIRED_IN_C = {"can_cast": ["from_", "to"], "dot": ["a", "b"], "empty_like": ["prototype"]}
# Options that ask for nothing when they have these values.
_IDLE: dict[str, Callable[[Any], bool]] = {
    "out": lambda value: value is None,
    "order": lambda value: value is None or value == "C",
    "subok": lambda value: True,
}
_signature = functools.cache(inspect.signature)

# NumPy's function takes the array and then the arguments of its method.
_METHODS = "astype copy diagonal dot nonzero ravel repeat searchsorted squeeze swapaxes trace"
# These mean the same in both libraries. Where NumPy's take more, the rest is refused.
_SAME = (
    "broadcast_arrays broadcast_to can_cast cumulative_prod cumulative_sum einsum empty_like expand_dims full_like "
    "imag matrix_transpose meshgrid moveaxis ones_like pad real result_type tile unique_all "
    "unique_counts unique_inverse unique_values unstack zeros_like"
)
_SAME_LINALG = (
    "cholesky cross det diagonal eig eigh eigvals eigvalsh inv lstsq matmul matrix_norm matrix_power matrix_transpose "
    "outer pinv qr slogdet solve svd svdvals tensordot trace vecdot vector_norm"
)
_SAME_FFT = "fft fftn fftshift hfft ifft ifftn ifftshift ihfft irfft irfftn rfft rfftn"


def _loosened(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, taking its arguments by position or by name as NumPy's does, where the standard allows one way."""
    strict = inspect.signature(function)
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in strict.parameters.values()):
        return function
    loose = strict.replace(parameters=[p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in strict.parameters.values()])
    leading = [name for name, p in strict.parameters.items() if p.kind is p.POSITIONAL_ONLY]

    def call(*arguments: Any, **options: Any) -> Any:
        given = loose.bind(*arguments, **options).arguments
        return function(*[given.pop(name) for name in leading if name in given], **given)

    call.__signature__ = loose  # type: ignore[attr-defined]
    return call


@functools.cache
def _translations(xp: Any) -> dict[str, Callable[..., Any]]:
    """By NumPy's name, a function with the parameters of NumPy's that are supported."""

    def array(x: Any) -> Any:
        """Host data stays as it is, so that it follows the tensor that it meets."""
        if isinstance(x, Pointer):
            return x
        return xp.asarray(x) if nesting.holds_tensors(x) else np.asarray(x)

    def method(name: str) -> Callable[..., Any]:
        unbound = getattr(xp.Tensor, name)

        @functools.wraps(unbound)
        def call(a: Any, /, *arguments: Any, **options: Any) -> Any:
            if not isinstance(a, Pointer):
                tensors = [x for x in (*arguments, *options.values()) if isinstance(x, Pointer)]
                a = xp.asarray(a, device=tensors[0].device)
            return unbound(a, *arguments, **options)

        return call

    def at_least(ndim: int, x: Any) -> Any:
        x = array(x)
        return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)

    def each_at_least(ndim: int, *arrays: Any) -> Any:
        results = tuple(at_least(ndim, x) for x in arrays)
        return results[0] if len(results) == 1 else results

    def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
        if weights is None:
            return xp.mean(a, axis=axis, keepdims=keepdims)
        a, weights = array(a), array(weights)
        if weights.shape != a.shape:
            if not isinstance(axis, int) or weights.shape != (a.shape[axis],):
                raise TypeError(
                    f"numpy.average needs weights of shape {a.shape}, or one weight for each along one axis"
                )
            weights = weights.reshape([-1 if index == axis % a.ndim else 1 for index in range(a.ndim)])
        weights = weights.astype(np.result_type(a.dtype, weights.dtype, 1.0 if a.dtype.kind in "fc" else float))
        return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)

    def hstack(tup: Any) -> Any:
        parts = [at_least(1, x) for x in tup]
        return xp.concat(parts, axis=0 if parts[0].ndim == 1 else 1)

    def unique(
        ar: Any,
        return_index: bool = False,
        return_inverse: bool = False,
        return_counts: bool = False,
        *,
        equal_nan: bool = True,
    ) -> Any:
        values, index, inverse, counts = xp.unique_all(ar)
        if equal_nan and values.dtype.kind in "fc" and (nans := int(xp.count_nonzero(xp.isnan(values)))) > 1:
            # The standard keeps every NaN, at the end, and NumPy only the first.
            last = len(values) - nans
            values, index, counts = values[: last + 1], index[: last + 1], counts[: last + 1]
            inverse, counts[last] = xp.minimum(inverse, last), nans
        wanted = [index] * bool(return_index) + [inverse] * bool(return_inverse) + [counts] * bool(return_counts)
        return (values, *wanted) if wanted else values

    def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
        if axis is None and ord is not None:
            axis = tuple(range(x.ndim))
        if not isinstance(axis, tuple) or len(axis) == 1:
            return xp.linalg.vector_norm(x, axis=axis, keepdims=keepdims, ord=2 if ord is None else ord)
        if len(axis) != 2:
            raise ValueError(f"numpy.linalg.norm takes vectors or matrices, not {len(axis)} axes")
        result = xp.linalg.matrix_norm(xp.moveaxis(x, axis, (-2, -1)), ord=ord)
        return xp.expand_dims(result, axis) if keepdims else result

    def share_memory(a: Any, b: Any, max_work: Any = None) -> bool:
        if isinstance(a, Pointer) and isinstance(b, Pointer):
            raise TypeError("NumPy cannot tell whether two tensors share memory, which is not the client's")
        return False

    table: dict[str, Callable[..., Any]] = {name: method(name) for name in _METHODS.split()}
    for prefix, module, names in (("", xp, _SAME), ("linalg.", xp.linalg, _SAME_LINALG), ("fft.", xp.fft, _SAME_FFT)):
        table |= {prefix + name: _loosened(getattr(module, name)) for name in names.split()}
    return table | {
        "append": lambda arr, values, axis=None: xp.concat([array(arr), array(values)], axis=axis),
        "argsort": lambda a, axis=-1, kind=None, *, stable=None: a.argsort(axis),
        "atleast_1d": functools.partial(each_at_least, 1),
        "atleast_2d": functools.partial(each_at_least, 2),
        "average": average,
        "column_stack": lambda tup: xp.concat([x if x.ndim > 1 else x.reshape(-1, 1) for x in map(array, tup)], axis=1),
        "concatenate": lambda arrays, axis=0: xp.concat(arrays, axis=axis),
        "count_nonzero": lambda a, axis=None, *, keepdims=False: xp.count_nonzero(a, axis=axis, keepdims=keepdims),
        "diff": lambda a, n=1, axis=-1, prepend=None, append=None: xp.diff(
            a, n=n, axis=axis, prepend=prepend, append=append
        ),
        "flatnonzero": lambda a: xp.nonzero(a.ravel())[0],
        "flip": lambda m, axis=None: xp.flip(m, axis=axis),
        "hstack": hstack,
        "isin": lambda element, test_elements, assume_unique=False, invert=False: xp.isin(
            element, test_elements, invert=invert
        ),
        "linalg.matrix_rank": lambda A, *, rtol=None: xp.linalg.matrix_rank(A, rtol=rtol),
        "linalg.norm": norm,
        "linspace": lambda start, stop, num=50, endpoint=True, *, dtype=None: xp.linspace(
            start, stop, num, endpoint=endpoint, dtype=dtype
        ),
        "may_share_memory": share_memory,
        "ndim": lambda a: a.ndim,
        "outer": lambda a, b: xp.multiply(array(a).reshape(-1, 1), array(b).reshape(1, -1)),
        "reshape": lambda a, shape, *, copy=None: xp.reshape(a, shape, copy=copy),
        "roll": lambda a, shift, axis=None: xp.roll(a, shift, axis=axis),
        "shape": lambda a: a.shape,
        "shares_memory": share_memory,
        "size": lambda a, axis=None: a.size if axis is None else math.prod(a.shape[i] for i in np.atleast_1d(axis)),
        "sort": lambda a, axis=-1, kind=None, *, stable=None: (
            xp.sort(a.ravel()) if axis is None else xp.sort(a, axis=axis)
        ),
        "stack": lambda arrays, axis=0: xp.stack(arrays, axis=axis),
        "take_along_axis": lambda arr, indices, axis=-1: xp.take_along_axis(arr, indices, axis=axis),
        "tensordot": lambda a, b, axes=2: xp.tensordot(a, b, axes=axes),
        "transpose": lambda a, axes=None: a.transpose(axes),
        "tril": lambda m, k=0: xp.tril(m, k=k),
        "triu": lambda m, k=0: xp.triu(m, k=k),
        "unique": unique,
        "vstack": lambda tup: xp.concat([at_least(2, x) for x in tup]),
        "where": xp.where,
    }
