"""The QR and singular value decompositions of tall matrices, from a tree of small ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.layouts import Span
from farhand.worker.pool import layout, reductions, shapes
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import tiles

_TILE_ASPECT = 32  # A tile is at least so many times as tall as wide, so that joining the tiles' factors costs little.


class _Factor(NamedTuple):
    """A subtree's R, and the way to its Q, which is `q` times those of the children. Another task's has only R."""

    r: NDArray[Any]
    q: NDArray[Any] | None = None
    children: tuple[_Factor, ...] = ()
    rows: Span | None = None  # A tile's.


@algorithm("tall_qr")
def _tall_qr(job: Job) -> Any:
    team, [x], name = job.team, job.operands, job.op.name
    is_wide, wants_q = x.shape[0] < x.shape[1], name != "linalg.svdvals"
    x = layout.align(team, shapes.transposed(x, (1, 0)) if is_wide else x, 0)
    dtype = job.result.dtype if wants_q else np.result_type(job.result.dtype, *[x.dtype] * (x.dtype.kind == "c"))
    width = x.shape[1]
    runs = team.runs(x.cuts, x.nbytes) if wants_q else []
    left = Part(x.shape, dtype, 0, x.cuts, [(a, team.empty((b - a, width), dtype)) for a, b in runs])

    def factored(matrix: NDArray[Any]) -> list[Any]:
        return list(np.linalg.qr(matrix))[::-1] if wants_q else [np.linalg.qr(matrix, mode="r")]

    def tile(start: int, stop: int) -> _Factor:
        r, *q = factored(x.rows(start, stop).astype(dtype, copy=False))
        if q:  # It waits in the result's own rows.
            left.rows(start, stop)[:, : len(r)] = q[0]
        return _Factor(r, rows=(start, stop))

    def joined(*children: _Factor, everywhere: bool = False) -> _Factor:
        tall = np.concatenate([child.r for child in children])
        r, *q = team.agreed(lambda: factored(tall)) if everywhere else factored(tall)
        return _Factor(r, team.keep(q[0]), children) if q else _Factor(r)

    def leaf(start: int, stop: int) -> _Factor:
        found = [tile(*rows) for rows in tiles(start, stop, width * dtype.itemsize, _TILE_ASPECT * width)]
        return joined(*found) if len(found) > 1 else found[0]

    own = reductions.own_nodes(team, x.cuts, leaf, joined)
    nodes = [list(map(_Factor, each)) for each in team.all_gather([node.r for node in own])]
    nodes[team.rank] = own
    top = reductions.root(team, x.cuts, nodes, lambda *pair: joined(*pair, everywhere=True))
    if not wants_q:
        return team.agreed(lambda: np.linalg.svdvals(top.r))
    u, *rest = [np.eye(width, dtype=dtype), top.r] if name == "linalg.qr" else team.agreed(lambda: np.linalg.svd(top.r))
    pending = [(top, u)]
    while pending:
        node, right = pending.pop()
        if node.rows is not None:
            rows = left.rows(*node.rows)
            rows[...] = np.ascontiguousarray(rows[:, : len(right)]) @ right
        elif node.q is not None:
            ends = np.cumsum([len(child.r) for child in node.children[:-1]])
            pending += zip(node.children, np.split(node.q @ right, ends), strict=True)
    return [rest[1].T, rest[0], shapes.transposed(left, (1, 0))] if is_wide else [left, *rest]
