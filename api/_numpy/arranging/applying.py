"""A user's function on each line, element or axis of a tensor.

What goes to a worker is a closure, which is pickled by value, so that the worker does not import the client.
"""

from __future__ import annotations

import functools
import math
import operator
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand import _namespace as xp
from farhand._namespace._arguments import Ints, as_dtype, as_ints, as_tensors
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor
from farhand.client.arrays.user_code import map_blocks
from farhand.ops.rules import one_axis
from farhand.protos.errors import UnimplementedError

_AXES = r"\((?:\w+(?:,\w+)*)?\)"


def _row_by_row(function: Callable[..., Any], columns: Sequence[Tensor], dtype: DTypeLike | None = None) -> Tensor:
    """`function` of each row of the tensors, which a worker runs.

    As in NumPy the first result decides the dtype and the shape of all. So every block has to be told them. The
    elements of vectors are NumPy's scalars for that first call, and Python's numbers afterwards.
    """
    shape: tuple[int, ...] = ()
    if dtype is None:
        first = map_blocks(lambda *rows: np.asarray(function(*[x[0] for x in rows]))[None], *[x[:1] for x in columns])
        shape, dtype = first.shape[1:], first.dtype

    def on_block(*blocks: Any) -> Any:
        results = np.zeros((len(blocks[0]), *shape), dtype)
        for at, row in enumerate(zip(*[x.tolist() if x.ndim == 1 else x for x in blocks], strict=True)):
            results[at] = function(*row)
        return results

    return map_blocks(on_block, *columns)


def apply_along_axis(func1d: Callable[..., Any], axis: int, arr: Operand, *args: Any, **kwargs: Any) -> Tensor:
    """`func1d(line, *args, **kwargs)` for each line along `axis`, in whose place its result's axes go.

    It runs on workers that allow code, on read-only NumPy arrays. The first line is run once more beforehand, and that
    result is waited for, since it decides the shape and dtype.
    """
    [x] = as_tensors(arr)
    axis = one_axis(operator.index(axis), x.ndim)
    *others, length = (lines := xp.moveaxis(x, axis, -1)).shape
    if 0 in others:
        raise ValueError(
            f"apply_along_axis: shape {x.shape} has no lines along axis {axis}, so no result's shape is known"
        )
    found = _row_by_row(lambda line: func1d(line, *args, **kwargs), [xp.reshape(lines, (math.prod(others), length))])
    new = range(found.ndim - 1)
    found = xp.reshape(found, (*others, *found.shape[1:]))
    return xp.moveaxis(found, [len(others) + at for at in new], [axis + at for at in new]) if new else found


def apply_over_axes(func: Callable[[Tensor, int], Tensor], a: Operand, axes: Ints) -> Tensor:
    """`func(x, axis)` for each axis in turn, which is put back with length 1 if it is lost. It is called on tensors."""
    [x] = as_tensors(a)
    for axis in [one_axis(one, x.ndim) for one in as_ints(axes)]:
        result = func(x, axis)
        if x.ndim - result.ndim not in (0, 1):
            raise ValueError(f"apply_over_axes: the function made shape {result.shape} of {x.shape}, along axis {axis}")
        x = result if result.ndim == x.ndim else xp.expand_dims(result, axis)
    return x


def _core_axes(signature: str) -> list[list[list[str]]]:
    """The names of the last axes of each argument, and those of each result."""
    sides = "".join(signature.split()).split("->")
    if len(sides) != 2 or not all(re.fullmatch(f"{_AXES}(,{_AXES})*", side) for side in sides):
        raise ValueError(f"vectorize: {signature!r} is not a signature such as '(m,n),(n)->(m)'")
    return [[re.findall(r"\w+", each) for each in re.findall(_AXES, side)] for side in sides]


def _as_rows(operands: list[Tensor], cores: list[list[str]]) -> tuple[tuple[int, ...], list[Tensor], dict[str, int]]:
    """The shape that the leading axes stretch to, the operands with those as one axis, and the named axes' lengths."""
    if len(operands) != len(cores):
        raise TypeError(f"the signature of a vectorized function has {len(cores)} arguments, not {len(operands)}")
    lengths: dict[str, int] = {}
    for x, names in zip(operands, cores, strict=True):
        last = x.shape[x.ndim - len(names) :]
        if x.ndim < len(names) or last != tuple(map(lengths.setdefault, names, last)):
            raise ValueError(f"vectorize: shape {x.shape} does not end in the axes {names}, given {lengths}")
    ends = [tuple([lengths[name] for name in names]) for names in cores]
    shape = xp.broadcast_shapes(*[x.shape[: x.ndim - len(end)] for x, end in zip(operands, ends, strict=True)])
    stretched = [xp.broadcast_to(x, shape + end) for x, end in zip(operands, ends, strict=True)]
    return shape, [xp.reshape(x, (math.prod(shape), *x.shape[len(shape) :])) for x in stretched], lengths


def vectorize(
    pyfunc: Callable[..., Any],
    otypes: str | Sequence[DTypeLike] | None = None,
    doc: str | None = None,
    excluded: Collection[int | str] | None = None,
    cache: bool = False,
    signature: str | None = None,
) -> Callable[..., Tensor]:
    """A function that broadcasts its arguments, and has workers that allow code call `pyfunc` on each element.

    `pyfunc` takes Python's numbers and gives one. With a `signature` such as "(n),(n)->()", it takes and gives arrays
    with those last axes. The arguments at the positions and names in `excluded` are passed whole. Without `otypes`, or
    with a signature, the first call is made once more beforehand, and waited for, to learn the result's dtype.
    """
    inputs, outputs = _core_axes("()->()" if signature is None else signature)
    if len(outputs) != 1 or (otypes is not None and len(otypes) != 1):
        raise UnimplementedError("vectorize supports one result; have the function stack its results, with a signature")
    wanted = None if otypes is None else as_dtype(otypes[0])

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Tensor:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        whole = {key: given.pop(key) for key in excluded or () if key in given}
        keys, count, operands, output = list(given), len(args), as_tensors(*given.values()), outputs[0]
        shape, columns, lengths = _as_rows(operands, [[]] * len(keys) if signature is None else inputs)
        if not operands or (0 in shape and (wanted is None or lengths.keys() < {*lengths, *output})):
            raise ValueError("a vectorized function needs an argument with elements, or otypes and an empty one")
        if 0 in shape:
            return xp.zeros_like(operands[0], dtype=wanted, shape=(*shape, *[lengths[name] for name in output]))

        def on_element(*elements: Any) -> Any:
            named: dict[Any, Any] = whole | dict(zip(keys, elements, strict=True))
            result = pyfunc(*[named.pop(at) for at in range(count)], **named)
            if output:
                found = np.shape(result)
                if len(found) != len(output) or found != tuple(map(lengths.setdefault, output, found)):
                    raise ValueError(f"a vectorized function gave shape {found}, which does not fit {signature!r}")
                return np.asarray(result, wanted)
            if isinstance(result, tuple | list) or getattr(result, "shape", None):
                raise ValueError(f"a vectorized function must give one number, not a {type(result).__name__}")
            return result

        results = _row_by_row(on_element, columns, None if output else wanted)
        return xp.reshape(results, shape + results.shape[1:])

    vectorized.__doc__ = doc or vectorized.__doc__
    return vectorized
