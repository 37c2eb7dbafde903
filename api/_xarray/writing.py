"""`to_netcdf` and `to_zarr`, whose files are the client's."""

from __future__ import annotations

from typing import Any

SLAB_BYTES = 64 << 20


def in_slabs(writer: Any, /, source: Any, target: Any, region: tuple[slice, ...] | None = None) -> Any:
    """Some rows at a time, so that the client need not hold the whole."""
    if not source.ndim or not source.size:
        target[region or ...] = source.numpy()
        return None
    first, *others = region or [slice(None)] * source.ndim
    rows, offset = max(SLAB_BYTES // (source.nbytes // len(source)), 1), first.start or 0
    if offset < 0 or first.step not in (None, 1):
        offset, _, step = first.indices(target.shape[0])
        if step != 1:
            return NotImplemented
    if chunks := getattr(target, "shards", None) or getattr(target, "chunks", None):
        rows = rows // chunks[0] * chunks[0] or rows  # Zarr has to read a chunk to write a part of it.
    for start in range(0, len(source), rows):
        slab = source[start : start + rows].numpy()
        target[slice(offset + start, offset + start + len(slab)), *others] = slab
    return None
