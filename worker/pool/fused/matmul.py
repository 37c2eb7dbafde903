"""Products of matrices and vectors that go row by row, a stack of equal granules at a time.

NumPy makes the same call to BLAS for each matrix of a stack, so the bits are those of one granule at a time. For small
blocks, a call from Python for each would take longer than the work.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.layouts import Cuts
from farhand.protos import wire
from farhand.worker.fusion import tiling
from farhand.worker.fusion.node import Kind, Node
from farhand.worker.fusion.tiling import RUN_BYTES, Tile
from farhand.worker.pool import arithmetic, reductions
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, Owed
from farhand.worker.pool.part import Part

# Changing any of these changes how products round.
_GRANULE_BYTES = 512 * wire.KIB
_SMALL_BYTES = 16 * wire.KIB  # BLAS repacks a larger matrix for each call, so it then gets at least `_MANY_ROWS`.
_FEW_ROWS, _MANY_ROWS = 8, 1024


def applies(job: Job, cuts: Cuts) -> bool:
    """It goes by nothing that depends on the tasks or the pieces."""
    known, along, result = job.call.operands, job.plan.along, job.result
    for x, axis in zip(known, along, strict=True):
        if x.ndim > 2 or (x.ndim == 2 and axis is not None and (x.strides or (0, 1))[1 - axis] != 1):
            return False
    if job.plan.natural[0] is not None:
        return along[1] is None and known[1].nbytes <= RUN_BYTES
    may_mirror = result.ndim == 2 and result.shape[0] == result.shape[1]
    is_small = result.nbytes * job.team.options.blocks <= RUN_BYTES
    return not may_mirror and is_small and None not in along and len(set(cuts)) == len(cuts)


def product(job: Job, cuts: Cuts, operands: Sequence[Any]) -> Part | Owed:
    """The operands are cut in step."""
    is_rowwise = job.plan.natural[0] is not None
    fixed = job.call.operands[1] if is_rowwise else job.result
    least = _MANY_ROWS if fixed.nbytes > _SMALL_BYTES and fixed.ndim > 1 else _FEW_ROWS
    split = [x for x in operands if type(x) is Part]
    widths = [x.nbytes // x.shape[x.axis] for x in split] + [job.result.nbytes // cuts[-1]] * is_rowwise
    rows = tiling.rows_in(_GRANULE_BYTES, max(widths), least)
    return _by_rows(job, cuts, operands, rows) if is_rowwise else _summed(job, cuts, rows, stages.inputs(operands))


def _by_rows(job: Job, cuts: Cuts, operands: Sequence[Any], rows: int) -> Part:
    inner, width = len(operands[1]), operands[1].size // len(operands[1])

    def kernel(tile: Tile, left: NDArray[Any], right: NDArray[Any], *, out: NDArray[Any]) -> NDArray[Any]:
        # The copy shares no memory with the blocks, which would change NumPy's way.
        matrix = np.array(right, order="C").reshape(inner, width)
        for a, b, count in tiling.stacks(tile.lengths, rows):
            np.matmul(left[a:b].ravel().reshape(count, -1, inner), matrix, out[a:b].reshape(count, -1, width))
        return out

    traits = {"granule": rows, "is_dear": operands[1].nbytes > _SMALL_BYTES, "setting": arithmetic.OneBlasThread}
    return stages.deferred(job, cuts, operands, Kind.TILED, kernel, **traits)


class _Terms:
    """The fold of a summed product. It has each block's term."""

    def __init__(self, own: Cuts, rows: int) -> None:
        self._counts = _granule_counts(own, rows)
        self._is_plain = max(self._counts, default=1) == 1
        self.restart()

    def restart(self) -> None:
        self.blocks: list[NDArray[Any]] = []
        self._next = 0

    def add(self, found: list[Any]) -> None:
        terms, starts, at = np.concatenate(found), [], 0
        if self._is_plain:
            return self.blocks.append(terms)
        while at < len(terms):
            starts.append(at)
            at += self._counts[self._next]
            self._next += 1
        self.blocks.append(np.add.reduceat(terms, starts, 0, terms.dtype))


@functools.lru_cache(maxsize=64)
def _granule_counts(cuts: Cuts, rows: int) -> list[int]:
    return [-(-(stop - start) // rows) for start, stop in itertools.pairwise(cuts)]


def _summed(job: Job, cuts: Cuts, rows: int, inputs: list[Any]) -> Owed:
    team, shape, is_turned = job.team, job.result.shape, job.plan.along

    def kernel(tile: Tile, found: list[Any], left: NDArray[Any], right: NDArray[Any]) -> None:
        left, right = left.T if is_turned[0] else left, right.T if is_turned[1] else right
        for a, b, count in tiling.stacks(tile.lengths, rows):
            form = count, (b - a) // count, -1
            found.append(np.matmul(left[a:b].ravel().reshape(form).mT, right[a:b].ravel().reshape(form)))

    def finish() -> Any:
        nodes = reductions.summed_nodes(team, np.concatenate(fold.blocks).reshape(-1, *shape)) if fold.blocks else []
        return reductions.from_nodes(job, cuts, nodes, reductions.pairwise(np.add), np.asarray)

    fold = _Terms(own := team.own_cuts(cuts), rows)
    setting = arithmetic.OneBlasThread
    sink = Node(Kind.SINK, kernel, inputs, own, granule=rows, setting=setting, row_bytes=0, fold=fold)
    return Owed(sink, finish, functools.partial(_summed, job, cuts, rows), cuts)
