"""The QR and singular value decompositions of tall matrices, from a tree of small ones."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.layouts import Span
from farhand.worker.fusion.tiling import RUN_BYTES
from farhand.worker.pool import layout, reductions, shapes
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part
from farhand.worker.pool.team import tiles

_TILE_ASPECT = 32  # A tile is at least so many times as tall as wide, so that joining the tiles' factors costs little.
_GRAM_ASPECT = 4  # From here on, a tile's factors are quicker to get from its Gram matrix.
_MAX_GROWTH = 16  # How much the Gram matrix may magnify rounding errors.
_LENGTHS = 1e-100, 1e100  # Columns whose squares neither overflow nor lose digits.


class _Factor(NamedTuple):
    """A subtree's R, and the way to its Q, which is `q` times those of the children. Another task's has only R."""

    r: NDArray[Any]
    q: NDArray[Any] | None = None
    children: tuple[_Factor, ...] = ()
    rows: Span | None = None  # A tile's.
    basis: Part | None = None  # Its Q is those rows of this, times `q` if it has one.


def _by_cholesky(a: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]] | None:
    """R, and two matrices whose product is Q. None unless they are sure to be about as exact as Householder's.

    It is all matrix products, which makes it several times quicker. Columns that are far from orthogonal leave a Q that
    is only nearly so, and a second round mends that.
    """
    r = None
    for _ in range(2):
        gram = a.conj().T @ a
        lengths = np.sqrt(gram.diagonal().real)
        if not (_LENGTHS[0] < lengths.min() and lengths.max() < _LENGTHS[1]):
            return None
        try:
            factor = np.linalg.cholesky(gram, upper=True)
            # Solving row by row keeps `inverse @ factor` close to the identity.
            inverse = np.ascontiguousarray(np.linalg.inv(factor.T[::-1, ::-1])[::-1, ::-1].T)
        except np.linalg.LinAlgError:
            return None
        scaled = lengths[:, None] * np.abs(inverse)
        # The first bounds the error in each column of Q @ R, and the second that in Q's orthogonality.
        if not (scaled.sum(0) @ np.abs(factor) <= _MAX_GROWTH * np.sqrt(len(gram)) * lengths).all():
            return None
        r = factor if r is None else factor @ r
        if scaled.sum(0).max() * scaled.sum(1).max() <= _MAX_GROWTH:
            return r, a, inverse
        a = a @ inverse
    return None


@algorithm("tall_qr")
def _tall_qr(job: Job) -> Any:
    team, [x], name = job.team, job.operands, job.op.name
    is_wide, wants_q = x.shape[0] < x.shape[1], name != "linalg.svdvals"
    x = layout.align(team, shapes.transposed(x, (1, 0)) if is_wide else x, 0)
    dtype = job.result.dtype if wants_q else np.result_type(job.result.dtype, *[x.dtype] * (x.dtype.kind == "c"))
    width, double = x.shape[1], np.promote_types(dtype, np.float64)  # NumPy factors in double precision too.
    runs = team.runs(x.cuts, x.nbytes) if wants_q else []
    left = Part(x.shape, dtype, 0, x.cuts, [(a, team.empty((b - a, width), dtype)) for a, b in runs])

    def factored(matrix: NDArray[Any]) -> list[Any]:
        return list(np.linalg.qr(matrix))[::-1] if wants_q else [np.linalg.qr(matrix, mode="r")]

    def tile(start: int, stop: int) -> _Factor:
        rows = np.ascontiguousarray(x.rows(start, stop), double)
        found = _by_cholesky(rows) if len(rows) >= _GRAM_ASPECT * width else None
        r, *q = found or factored(rows)
        if not wants_q:
            return _Factor(r.astype(dtype))
        if q[0] is not rows:  # It waits in the result's own rows.
            left.rows(start, stop)[:, : len(r)] = q[0]
        mix = team.keep(q[1]) if found else None
        return _Factor(r.astype(dtype), mix, (), (start, stop), x if q[0] is rows else left)

    def joined(*children: _Factor, everywhere: bool = False) -> _Factor:
        tall = np.concatenate([child.r for child in children])
        r, *q = team.agreed(lambda: factored(tall)) if everywhere else factored(tall)
        return _Factor(r, team.keep(q[0]), children) if q else _Factor(r)

    def leaf(start: int, stop: int) -> _Factor:
        found = [tile(*rows) for rows in tiles(start, stop, width * dtype.itemsize, _TILE_ASPECT * width)]
        return joined(*found) if len(found) > 1 else found[0]

    own = reductions.own_nodes(team, x.cuts, leaf, joined, x.nbytes)
    nodes = [list(map(_Factor, each)) for each in team.all_gather([node.r for node in own])]
    nodes[team.rank] = own
    top = reductions.root(team, x.cuts, nodes, lambda *pair: joined(*pair, everywhere=True))
    if not wants_q:
        return team.agreed(lambda: np.linalg.svdvals(top.r))
    u, *rest = [np.eye(width, dtype=dtype), top.r] if name == "linalg.qr" else team.agreed(lambda: np.linalg.svd(top.r))

    def descend(node: _Factor, right: NDArray[Any]) -> list[tuple[_Factor, NDArray[Any]]]:
        """Writes a tile's rows of Q, or else gives the subtree's children with what multiplies theirs."""
        if node.rows is not None and node.basis is not None:
            right = right if node.q is None else node.q @ right
            basis = np.array(node.basis.rows(*node.rows)[:, : len(right)], right.dtype, order="C")
            np.matmul(basis, right, out=left.rows(*node.rows))
        elif node.q is not None:
            ends = np.cumsum([len(child.r) for child in node.children[:-1]])
            return list(zip(node.children, np.split(node.q @ right, ends), strict=True))
        return []

    level = [(top, u)]
    while level:
        level = [pair for pairs in team.each(descend, level, alone=x.nbytes < RUN_BYTES) for pair in pairs]
    return [rest[1].T, rest[0], shapes.transposed(left, (1, 0))] if is_wide else [left, *rest]
