"""Reductions of many small groups. Those of one size are stacked, so that they take a few ops between them.

xarray's groups have no public way to be put together again, so this uses their private fields.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import NDArray
from xarray.core import duck_array_ops

from farhand.client.arrays.array import Array
from farhand.client.pool.pool import Pool

_NAMES = "array_all array_any count first last max mean median min prod std sum var"
_REDUCTIONS = [getattr(duck_array_ops, name, None) for name in _NAMES.split()]
_FIELDS = ("_group_dim", "_maybe_reindex", "_maybe_unstack", "_restore_dim_order", "encoded")
_LARGE_BYTES = 4 << 20  # For such a group, the ops cost less than moving it to its stack would.
_FEW = 8  # So many groups for each stack are as quick one by one.


def _variables(data: Any) -> dict[Hashable, Any]:
    return dict(data.data_vars.variables) if isinstance(data, xr.Dataset) else {data.name: data.variable}


def largest(groups: Any, /, *_: Any, **__: Any) -> Any:
    """The largest of the grouped arrays."""
    return max(_variables(groups._obj).values(), key=lambda x: x.nbytes, default=None)._data  # type: ignore[union-attr]


def _reduces(func: Callable[..., Any], options: dict[str, Any], dim: Hashable) -> bool:
    """Whether it is one of xarray's own reductions, along `dim` and only such others as it names."""
    if getattr(func, "__qualname__", "").endswith(("<locals>.reduce_array", "<locals>.reduce_dataset")):
        options = dict(inspect.getclosurevars(func).nonlocals)
        if not any(options.get("func") is known for known in _REDUCTIONS) or options.get("axis") is not None:
            return False
    elif func not in (xr.DataArray.quantile, xr.Dataset.quantile):
        return False
    given = options.get("dim")
    return dim in given if isinstance(given, list | tuple) else dim == given


def _stacked(data: Any, dim: Hashable, new: Hashable, rows: NDArray[Any]) -> Any:
    """With a row of indices along `dim` for each place along `new`."""

    def stack(x: Any) -> Any:
        if dim not in x.dims:
            return x
        at, picked = x.get_axis_num(dim), x.isel({dim: rows.ravel()}).data
        shape = (*x.shape[:at], *rows.shape, *x.shape[at + 1 :])
        return xr.Variable((*x.dims[:at], new, *x.dims[at:]), picked.reshape(shape), x.attrs)

    coords = data.drop_vars([name for name, x in data.coords.items() if dim in x.dims]).coords
    if isinstance(data, xr.Dataset):
        return xr.Dataset({name: stack(x) for name, x in _variables(data).items()}, coords, data.attrs)
    return xr.DataArray(stack(data.variable), coords, name=data.name)


def mapped(groups: Any, /, func: Callable[..., Any], args: Any = (), shortcut: Any = None, **options: Any) -> Any:
    if not all(hasattr(groups, name) for name in _FIELDS):  # Another release of xarray.
        return NotImplemented
    data, dim, encoded = groups._obj, groups._group_dim, groups.encoded
    if args or not _reduces(func, options, dim) or (new := encoded.unique_coord.dims[0]) in data.dims:
        return NotImplemented
    if new in _variables(data) or (new in data.coords and dim not in data.coords[new].dims):
        return NotImplemented
    # A named task's sums have NumPy's bits, and a mean of dates rounds by the others in its array.
    arrays = [x._data for x in _variables(data).values() if dim in x.dims]
    if not arrays or not all(isinstance(x, Array) and isinstance(x.device, Pool) and x.size for x in arrays):
        return NotImplemented
    places = np.arange(data.sizes[dim])
    members = [places[indices] for indices in encoded.group_indices if indices]
    sizes = np.array([len(each) for each in members])
    stacks = [np.flatnonzero(sizes == size) for size in dict.fromkeys(sizes.tolist())]
    if len(members) <= _FEW * len(stacks) or largest(groups).nbytes >= _LARGE_BYTES * len(members):
        return NotImplemented
    parts = [func(_stacked(data, dim, new, np.stack([members[at] for at in each])), **options) for each in stacks]
    found = xr.concat(parts, new, data_vars="all", coords="minimal", compat="override", join="exact")
    if np.any(np.diff(order := np.argsort(np.concatenate(stacks))) < 0):
        found = found.isel({new: order})
    found = found.transpose(new, ...)
    found = found if isinstance(found, xr.Dataset) else groups._restore_dim_order(found)
    return groups._maybe_reindex(groups._maybe_unstack(found.assign_coords(encoded.coords)))


def resampled(groups: Any, /, *arguments: Any, **options: Any) -> Any:
    """A dataset's `resample` has a `map` of its own, which gives the groups' dimension the old one's name."""
    found = mapped(groups, *arguments, **options) if hasattr(groups, "_dim") else NotImplemented
    return found if found is NotImplemented else found.rename({groups.encoded.unique_coord.dims[0]: groups._dim})
