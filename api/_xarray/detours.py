"""The places at which xarray is sent to farhand's functions.

xarray turns aside there for Dask, and has no way for another library to ask for the same. So this module, alone in
farhand, wraps functions of another library, and private ones at that. A wrapper changes nothing unless the data is
farhand's. What it does not know, be it an option or the parameters of another release, it leaves to xarray.
"""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np
from xarray import apply_ufunc
from xarray.core import indexing

from farhand import _namespace as xp
from farhand._xarray import fitting, gaps, grouping, interpolation, weighting, writing
from farhand.client.arrays.apply import apply
from farhand.client.arrays.array import Array
from farhand.client.dispatch import scope
from farhand.client.pool.pool import Pool
from farhand.ops.extended import missing_windows

Function = Callable[..., Any]


def _indexable(array: Any) -> Any:
    """By the Array API's rules xarray would refuse to select points, and a write to two lists would pair them off."""
    return indexing.NdArrayLikeIndexingAdapter(array)  # type: ignore[no-untyped-call]


def _rolled(
    rolling: Any,
    /,
    *,
    array_agg_func: Function | None,
    rolling_agg_func: Function | None,
    keep_attrs: bool,
    ddof: float = 0,
    **rest: Any,
) -> Any:
    """One op, where xarray would fill, pad, reduce, count and mask, each into an array of its own."""
    x, name = rolling.obj.data, getattr(rolling_agg_func or array_agg_func, "__name__", "").removeprefix("_")
    idle = {"bottleneck_move_func", "numbagg_move_func", "fillna", "sliding_window_view_kwargs"}
    if name not in ("sum", "mean", "min", "max", "var", "std") or rest.keys() - idle or rolling.ndim != 1:
        return NotImplemented
    # A named task's sums have NumPy's bits, and a tape needs ops that have gradients.
    if x.dtype not in (np.float32, np.float64) or not x.size or not isinstance(x.device, Pool):
        return NotImplemented
    if scope.mode.get().watched or (ddof and name not in ("var", "std")):
        return NotImplemented
    length, axis = int(rolling.window[0]), rolling.obj.get_axis_num(rolling.dim[0])
    result = apply(
        missing_windows.rolling,
        x,
        name=f"nan{name}",
        window=(length,),
        axes=(axis,),
        before=length // 2 if rolling.center[0] else length - 1,
        least=int(rolling.min_periods),
        correction=float(ddof),
    )
    attrs = rolling.obj.attrs if keep_attrs else None
    return type(rolling.obj)(result, rolling.obj.coords, rolling.obj.dims, rolling.obj.name, attrs)


def _label(*, array: Any, func: Function, dim: Any, skipna: bool | None, fill_value: Any, keep_attrs: Any) -> Any:
    """For `idxmin` and `idxmax`. Dates and names cannot be tensors, so their indices come to the client."""
    dim = array.dims[0] if dim is None and array.ndim == 1 else dim
    if dim not in array.dims or dim not in array.coords:
        return NotImplemented
    skips = array.dtype.kind in "fc" if skipna is None else skipna
    is_known = array.notnull().any(dim) if skips else None
    index = func(array.where(is_known, 0) if skips else array, dim=dim, keep_attrs=keep_attrs, skipna=skipna)
    if (labels := array[dim].values).dtype.kind in "biufc":
        labels = xp.asarray(labels, device=array.data.device)
    else:
        index, is_known = (x if x is None else x.copy(data=x.data.numpy()) for x in (index, is_known))
    found = index.copy(data=labels[index.data.reshape(-1)].reshape(index.shape)).rename(dim)
    return (found.where(is_known, fill_value) if skips else found).assign_attrs(index.attrs)


def _detoured(theirs: Function, ours: Function, data: Function) -> Function:
    """`data` finds the array among the arguments. `ours` may decline, with `NotImplemented`."""
    signature = inspect.signature(ours)

    @functools.wraps(theirs)
    def call(*arguments: Any, **options: Any) -> Any:
        try:
            is_ours = isinstance(data(*arguments, **options), Array) and signature.bind(*arguments, **options)
        except (AttributeError, TypeError):
            is_ours = False
        result = ours(*arguments, **options) if is_ours else NotImplemented
        return theirs(*arguments, **options) if result is NotImplemented else result

    return call


def _first(x: Any, /, *_: Any, **__: Any) -> Any:
    return x


def _second(first: Any, x: Any, /, *_: Any, **__: Any) -> Any:
    return x


def _within(wrapper: Any) -> Any:
    """Not by `.data`, which would load a file's variable that xarray has left lazy."""
    return getattr(wrapper, "variable", wrapper)._data


def _filling(function: Any, x: Any, index: Any, /, **options: Any) -> Any:
    """`interpolate_na` would call `function` for each line."""
    if getattr(getattr(function, "func", None), "__name__", "") != "func_interpolate_na":
        return NotImplemented
    if function.keywords != {"method": "linear"} or x.dtype.kind == "c":
        return NotImplemented
    options["vectorize"] = False
    return apply_ufunc(gaps.bridged, x, index, **options)


def _weighing(function: Any, x: Any, weights: Any, /, **options: Any) -> Any:
    """A weighted `quantile` would call `function` for each line."""
    if getattr(function, "__name__", "") != "_weighted_quantile_1d" or x.dtype.kind == "c" or not x.size:
        return NotImplemented
    given, ndim = options.get("kwargs", {}), len(options["input_core_dims"][0])
    if given.keys() != {"q", "skipna"} or not ndim:
        return NotImplemented
    options |= {"vectorize": False, "kwargs": given | {"ndim": ndim}}
    return apply_ufunc(weighting.quantiles, x, weights, **options)


def _on_a_grid(chooser: Function) -> Function:
    """xarray imports SciPy's `interpn` anew for each use, and SciPy is better left as it is."""

    @functools.wraps(chooser)
    def choose(*arguments: Any, **options: Any) -> Any:
        function, *rest = chooser(*arguments, **options)
        return _detoured(function, interpolation.at_points, _second), *rest

    return choose


def _read_only(theirs: property) -> property:
    """`x.values[key] = y` would change a fetched copy, and be lost without a word."""
    get: Any = theirs.fget

    @functools.wraps(get)
    def values(x: Any) -> Any:
        found = get(x)
        if isinstance(getattr(x.variable, "_data", None), Array):
            found.flags.writeable = False
        return found

    return theirs.getter(values)


def _to(ours: Function, data: Function = _first) -> Function:
    return lambda theirs: _detoured(theirs, ours, data)


DETOURS: dict[tuple[str, str], Function] = {
    ("xarray.backends.common:ArrayWriter", "add"): _to(writing.in_slabs, _second),
    ("xarray.computation.computation", "_calc_idxminmax"): _to(_label, lambda array, **_: _within(array)),
    ("xarray.computation.rolling:DataArrayRolling", "_array_reduce"): _to(_rolled, lambda self, **_: _within(self.obj)),
    ("xarray.computation.weighted", "apply_ufunc"): _to(_weighing, lambda _, x, *__, **___: _within(x)),
    ("xarray.core.dataarray:DataArray", "values"): _read_only,
    ("xarray.core.groupby:DataArrayGroupByBase", "map"): _to(grouping.mapped, grouping.largest),
    ("xarray.core.groupby:DatasetGroupByBase", "map"): _to(grouping.mapped, grouping.largest),
    ("xarray.core.indexing", "as_indexable"): _to(_indexable),
    ("xarray.core.resample:DatasetResample", "map"): _to(grouping.resampled, grouping.largest),
    ("xarray.core.variable", "as_indexable"): _to(_indexable),
    ("xarray.core.missing", "_get_interpolator_nd"): _on_a_grid,
    ("xarray.core.missing", "_interp1d"): _to(interpolation.along_last, lambda x, *_: _within(x)),
    ("xarray.core.missing", "apply_ufunc"): _to(_filling, lambda _, x, *__, **___: _within(x)),
    ("xarray.core.missing", "push"): _to(gaps.pushed),
    ("xarray.core.nputils", "least_squares"): _to(fitting.least_squares, _second),
    ("xarray.core.nputils", "nanfirst"): _to(gaps.first),
    ("xarray.core.nputils", "nanlast"): _to(gaps.last),
}


def install() -> None:
    for (home, name), wrap in DETOURS.items():
        try:
            owner = pkgutil.resolve_name(home)
            setattr(owner, name, wrap(getattr(owner, name)))
        except (AttributeError, ImportError):
            continue
