"""Ops that work on each slice of some axis alone."""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from farhand.ops.base import Meta
from farhand.ops.layouts import Cuts
from farhand.worker.fusion import kernels, tiling
from farhand.worker.fusion.tiling import RUN_BYTES
from farhand.worker.pool import layout
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, resized

Reader = Callable[[int, int], Any]


def common_cuts(job: Job) -> Cuts:
    """Those of the largest operand that need not be turned."""
    pairs = list(zip(job.operands, job.plan.along, strict=True))
    if ready := [x for x, axis in pairs if type(x) is Part and x.axis == axis]:
        return max(ready, key=lambda x: x.nbytes).cuts
    x, axis = next(pair for pair in pairs if pair[1] is not None)
    return job.team.default_cuts(x.shape[axis])


def aligned(job: Job, cuts: Cuts) -> list[Any]:
    """The operands, cut in step. One that lacks the axis is needed whole."""
    pairs = list(zip(job.operands, job.plan.along, strict=True))
    done: dict[tuple[int, int | None], Any] = {}
    for x, axis in pairs:
        if (id(x), axis) not in done:
            done[id(x), axis] = layout.gather(job.team, x) if axis is None else layout.align(job.team, x, axis, cuts)
    return [done[id(x), axis] for x, axis in pairs]


def reader(x: Any, known: Meta) -> Reader:
    """Gives rows without gaps, in the order of axes that NumPy would have. Sums then do not depend on the pieces."""
    if not isinstance(x, Part | np.ndarray):
        return lambda start, stop: x
    order = tiling.order_of(known)
    back, packed = tiling.inverse(order), functools.partial(tiling.packed, order=order)
    if isinstance(x, np.ndarray):
        whole = packed(x)
        return lambda start, stop: whole
    axis, before = x.axis, (slice(None),) * x.axis
    is_outermost = all(x.shape[other] == 1 for other in order[: back[axis]])
    ready = [packed(a) if is_outermost and a.transpose(order).flags.c_contiguous else None for a in x.arrays]

    def rows(start: int, stop: int) -> Any:
        index = bisect.bisect_right(x.starts, start) - 1
        first, array = x.starts[index], ready[index]
        if array is None or stop - first > array.shape[axis] or (axis and stop - start == 1):
            return packed(x.rows(start, stop))
        return array[(*before, slice(start - first, stop - first))] if axis else array[start - first : stop - first]

    return rows


def readers(job: Job, operands: Sequence[Any]) -> list[Reader]:
    return [reader(x, known) for x, known in zip(operands, job.call.operands, strict=True)]


def assemble(job: Job, cuts: Cuts, compute: Callable[[int, int], Sequence[Any]], read: int = 0) -> list[Part]:
    """The results, from a function that gives each one's rows for a run of blocks. It takes in `read` bytes in all."""
    team, results = job.team, [result for result in job.call.results if result is not None]
    nbytes, pieces = sum([result.nbytes for result in results]), []
    start, stop = team.span(cuts)
    team.store.reserve(nbytes * (stop - start) // max(cuts[-1], 1))
    runs = team.runs(cuts, max(nbytes, read))
    for (start, _), arrays in zip(runs, team.each(compute, runs, alone=job.op.plugin), strict=True):
        pieces.append([(start, team.keep(array)) for array in arrays])
    return [
        Part(result.shape, result.dtype, axis or 0, cuts, [run[index] for run in pieces])
        for index, (result, axis) in enumerate(zip(results, job.plan.natural, strict=True))
    ]


def per_block(job: Job, cuts: Cuts, kernel: Callable[[int, int], Any]) -> list[Part]:
    """The same, from a function that has to see one block at a time."""
    own = job.team.own_blocks(cuts)

    def compute(start: int, stop: int) -> list[Any]:
        blocks = own[bisect.bisect_left(own, (start,)) : bisect.bisect_left(own, (stop,))]
        return _joined(job, [kernel(a, b) for a, b in blocks])

    return assemble(job, cuts, compute, max([x.nbytes for x in job.operands if type(x) is Part], default=0))


def _joined(job: Job, found: list[Any]) -> list[Any]:
    each = zip(*found, strict=True) if isinstance(found[0], tuple | list) else [found]
    pairs = zip(each, job.plan.natural, strict=True)
    return [arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis) for arrays, axis in pairs]


@algorithm("blockwise")
def blockwise(job: Job) -> list[Part]:
    kernel = job.op.bind(np, job.attrs)
    is_elementwise = kernels.ignores_cuts(job.op, job.operands, job.result.dtype)
    for_tiles = stages.elementwise_kernel(job, kernel) if job.may_wait else None
    if is_elementwise and for_tiles is None and (found := _at_once(job, kernel)) is not None:
        return [found]
    cuts = common_cuts(job)
    operands = aligned(job, cuts)
    if for_tiles is not None:
        return [stages.elementwise(job, cuts, operands, *for_tiles)]
    if job.op.pattern in stages.ON_LINES and not job.op.plugin:
        return [stages.on_lines(job, cuts, operands[0], kernel)]
    if is_elementwise:
        for x in operands:
            if type(x) is Part:
                x.compute()
        nbytes = max([x.nbytes for x in operands if type(x) is Part])
        return assemble(job, cuts, lambda start, stop: _elementwise(job, kernel, operands, start, stop), nbytes)
    read = readers(job, operands)
    return per_block(job, cuts, lambda start, stop: kernel(*[rows(start, stop) for rows in read]))


def _plain(job: Job, arrays: list[Any]) -> list[Any]:
    return arrays if kernels.is_exact(job.op, job.result.dtype) else kernels.plain(arrays)


def _at_once(job: Job, kernel: Callable[..., Any]) -> Part | None:
    """The result for small operands that line up, each in one piece. There, the general way costs more than the op."""
    team, result, model, arrays = job.team, job.result, None, []
    for x, axis in zip(job.operands, job.plan.along, strict=True):
        if type(x) is Part:
            if x.axis != axis or len(x.arrays) != 1 or (model is not None and x.cuts != model.cuts):
                return None
            model, x = x, x.arrays[0]
        elif axis is not None:
            return None
        arrays.append(x)
    if model is None or max(result.nbytes, model.nbytes) > RUN_BYTES * team.size:
        return None
    team.store.reserve(result.nbytes * model.arrays[0].shape[model.axis] // model.cuts[-1])
    piece = model.starts[0], team.keep(kernel(*_plain(job, arrays)))
    return Part(result.shape, result.dtype, job.plan.natural[0] or 0, model.cuts, [piece])


def _elementwise(job: Job, kernel: Callable[..., Any], operands: list[Any], start: int, stop: int) -> list[Any]:
    """It goes by the operands' pieces, so that it copies none of them."""
    parts, result = [x for x in operands if type(x) is Part], job.result
    bounds = [start, *sorted({at for x in parts for at in x.starts if start < at < stop}), stop]
    segments = list(itertools.pairwise(bounds))

    def rows(a: int, b: int) -> list[Any]:
        return _plain(job, [x.rows(a, b) if type(x) is Part else x for x in operands])

    if len(segments) == 1 or not isinstance(kernel, np.ufunc):
        return _joined(job, [kernel(*rows(a, b)) for a, b in segments])
    axis = job.plan.natural[0] or 0
    model = max((array for x in parts for array in x.arrays), key=lambda array: array.size)
    order: Any = "K" if all(model.strides) else "C"
    out = np.empty_like(model, result.dtype, order, shape=resized(result.shape, axis, stop - start))
    for a, b in segments:
        kernel(*rows(a, b), out=cut(out, axis, a - start, b - start))
    return [out]
