"""Attributes and coordinates of any dtype as plain data, so that the client can rebuild them without a pickle."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib import format as npy


def dump(value: Any) -> Any:
    """What is neither data nor a container of it, such as a reference into a file, becomes its text."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        content = dump(array.reshape(-1).tolist()) if array.dtype.hasobject else array.tobytes()
        return "array" if isinstance(value, np.ndarray) else "scalar", dump(array.dtype), array.shape, content
    if isinstance(value, np.dtype):
        bare = "T" if value.kind == "T" else npy.dtype_to_descr(npy.drop_metadata(value))
        return "dtype", dump(bare), dump({k: v for k, v in (value.metadata or {}).items() if k.startswith("enum")})
    if isinstance(value, dict):
        return "dict", [(dump(key), dump(item)) for key, item in value.items()]
    if isinstance(value, list | tuple | set):
        return type(value).__name__, list(map(dump, value))
    if value is str:
        return ("str",)
    return value if value is None or isinstance(value, bool | int | float | complex | str | bytes) else str(value)


def restore(data: Any) -> Any:
    match data:
        case ("array" | "scalar") as kind, dtype, shape, content:
            dtype = restore(dtype)
            if isinstance(content, bytes):
                array = np.frombuffer(content, dtype).copy()  # It refuses a dtype that has objects.
            else:
                items = restore(content)
                array = np.fromiter(items, object, len(items)) if dtype.kind == "O" else np.array(items, dtype)
            return array.reshape(shape) if kind == "array" else array[0]
        case "dtype", bare, metadata:
            dtype, metadata = npy.descr_to_dtype(restore(bare)), restore(metadata)
            return np.dtype(dtype, metadata=metadata) if metadata else dtype
        case "dict", items:
            return {restore(key): restore(item) for key, item in items}
        case ("list" | "tuple" | "set") as kind, items:
            return {"list": list, "tuple": tuple, "set": set}[kind](map(restore, items))
        case ("str",):
            return str
    return data
