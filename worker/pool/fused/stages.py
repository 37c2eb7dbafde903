"""Row-wise ops on split arrays, as nodes that can be fused."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import Meta
from farhand.ops.layouts import Cuts
from farhand.protos import wire
from farhand.worker.fusion import kernels, tiling
from farhand.worker.fusion.backlog import Demand
from farhand.worker.fusion.node import Kind, Node, Source
from farhand.worker.fusion.tiling import Tile, cut
from farhand.worker.pool.jobs import Job
from farhand.worker.pool.part import Part, Wrap

ON_LINES = ("reduce", "scan", "softmax")
GRANULE_BYTES = 256 * wire.KIB  # Changing it changes how sums round.
_ACROSS_ROWS, _MOST_ACROSS_ROWS = 16, 64  # So many rows of a transposed operand use what the first brings to the cache.


def inputs(operands: Sequence[Any]) -> list[Any]:
    return [x.operand if type(x) is Part else x for x in operands]


def granule(known: Meta, axis: int, least: int = 1) -> int:
    """For an op that rounds, from the operand that it reads."""
    return tiling.rows_in(
        GRANULE_BYTES, known.nbytes // max(known.shape[axis], 1), max(least, tiling.least_rows(known, axis))
    )


def deferred(
    job: Job, cuts: Cuts, operands: Sequence[Any], kind: Kind, kernel: Callable[..., Any], **traits: Any
) -> Part:
    """The op's one result, from operands that are cut in step."""
    result, axis = job.result, job.plan.natural[0] or 0
    node = Node(
        kind,
        kernel,
        inputs(operands),
        job.team.own_cuts(cuts),
        result.shape,
        result.dtype,
        axis,
        tiling.order_of(result),
        wrap=Wrap(result.shape, result.dtype, axis, cuts),
        **traits,
    )
    node.is_dear |= any(
        type(own) is Part and x is not own and getattr(x, "axis", None) != own.axis
        for own, x in zip(job.operands, operands, strict=True)
    )
    return Part.deferred(Demand(job.team.backlog, node), cuts)


def elementwise(job: Job, cuts: Cuts, operands: Sequence[Any], kind: Kind, kernel: Callable[..., Any]) -> Part:
    """`deferred`, for what `elementwise_kernel` gives."""
    result, axis, given = job.result, job.plan.natural[0] or 0, list(zip(operands, job.call.operands, strict=True))
    rows, order = tiling.least_rows(result, axis), tiling.order_of(result)
    if any(type(x) is Part and tiling.least_rows(known, x.axis) > 1 for x, known in given):
        fitting = tiling.rows_in(tiling.RUN_BYTES, result.nbytes // result.shape[axis], _ACROSS_ROWS)
        rows = max(rows, min(fitting, _MOST_ACROSS_ROWS))
    part = deferred(job, cuts, operands, kind, kernel, granule=rows)
    if kernels.is_exact(job.op, result.dtype) and result.nbytes > tiling.RUN_BYTES:
        node: Any = part.operand
        for at, (x, known) in enumerate(given):
            source = node.inputs[at]
            if type(source) is Source and x.shape == result.shape and tiling.order_of(known)[-1] != order[-1]:
                node.inputs[at] = source._replace(rows=functools.partial(_turned, source, order))
    return part


def _turned(source: Source, order: tuple[int, ...], start: int, stop: int) -> NDArray[Any]:
    return tiling.turned(source.rows(start, stop), order)


def made(job: Job, axis: int, cuts: Cuts, kernel: Callable[..., Any], granule: int = 1, is_dear: bool = False) -> Part:
    """The op's one result, from a `kernel(tile, out=)` that has at hand whatever it reads."""
    result, team = job.result, job.team
    traits = result.shape, result.dtype, axis, tiling.order_of(result), max(granule, tiling.least_rows(result, axis))
    wrap = Wrap(result.shape, result.dtype, axis, cuts)
    node = Node(Kind.TILED, kernel, [], team.own_cuts(cuts), *traits, wrap=wrap, is_dear=is_dear)
    return Part.deferred(Demand(team.backlog, node), cuts)


def elementwise_kernel(job: Job, kernel: Callable[..., Any]) -> tuple[Kind, Callable[..., Any]] | None:
    """None if the op cannot be fused."""
    result = job.result
    if not kernels.may_fuse(job.op) or not result.size or result.stored != result.nbytes:
        return None
    return kernels.for_tiles(job.op, kernel, job.operands, result.dtype)


def on_lines(job: Job, cuts: Cuts, x: Part, kernel: Callable[..., Any]) -> Part:
    """For an op along other axes than the one on which `x` is cut."""
    known, axis, natural = job.call.operands[0], x.axis, job.plan.natural[0] or 0
    order, rows = tiling.order_of(known), granule(known, axis)

    def lines(tile: Tile, array: NDArray[Any], *, out: NDArray[Any]) -> NDArray[Any]:
        for start, stop in tiling.granules(tile.lengths, rows):
            np.copyto(cut(out, natural, start, stop), kernel(tiling.packed(cut(array, axis, start, stop), order)))
        return out

    return deferred(job, cuts, [x], Kind.TILED, lines, granule=rows)
