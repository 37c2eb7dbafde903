"""What a session's values look like, for somebody who watches while its ops run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from farhand.ops.devices import Resident
from farhand.protos.monitor_pb2 import Layout, LayoutList
from farhand.worker.pool.part import Part
from farhand.worker.storage.store import Store
from farhand.worker.storage.variables import Handle


def layouts_in(store: Store, handles: Iterable[int]) -> LayoutList:
    """For any thread."""
    alike = defaultdict(list)
    for handle in handles:
        if (look := _look(store.resident.get(handle))) is not None:
            alike[look].append(handle)
    return LayoutList(
        layouts=[
            Layout(handles=found, shape=shape, dtype=dtype.name, axis=axis, cuts=cuts)
            for (shape, dtype, axis, cuts), found in alike.items()
        ]
    )


def _look(value: Any) -> tuple[Any, ...] | None:
    """Nothing here outlives the call, since one more reference to an array makes a write copy it."""
    if type(value) is Handle:
        value = next(iter(value.cell.box), None)
    if type(value) is Part:
        return value.shape, value.dtype, value.axis, tuple(value.cuts)
    return (tuple(value.shape), value.dtype, 0, ()) if isinstance(value, np.ndarray | Resident) else None
