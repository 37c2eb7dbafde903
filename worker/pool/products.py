"""Matrix products and einsum."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import sharding
from farhand.ops.rules import shape_of
from farhand.ops.sharding import Labels
from farhand.worker.pool import blockwise, jobs, layout, reductions, shapes
from farhand.worker.pool.fused import matmul
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut
from farhand.worker.pool.team import ROUND_BYTES


def _terms(job: Job) -> tuple[Sequence[Labels], Labels]:
    return sharding.terms(job.op, list(map(shape_of, job.call.operands)), job.attrs)


@algorithm("product")
def _product(job: Job) -> Any:
    if not job.result.size or any(not getattr(x, "size", 1) for x in job.operands):
        return jobs.run(job.team, "zeros", shape=job.result.shape, dtype=job.result.dtype)
    for index, (x, along) in enumerate(zip(job.operands, job.plan.along, strict=True)):
        if type(x) is Part and along is None and x.nbytes > ROUND_BYTES and x.shape[x.axis] > 1:
            return _in_slices(job, index)
    cuts = blockwise.common_cuts(job)
    operands = blockwise.aligned(job, cuts)
    if job.op.name == "matmul" and matmul.applies(job, cuts):
        return matmul.product(job, cuts, operands)
    read, kernel = blockwise.readers(job, operands), job.op.bind(np, job.attrs)
    for index, (labels, along) in enumerate(zip(_terms(job)[0], job.plan.along, strict=True)):
        for axis, label in enumerate(labels if along is not None else ()):
            if axis != along and label == labels[along]:  # type: ignore[index]
                read[index] = _diagonal(read[index], axis)

    def block(start: int, stop: int) -> Any:
        arrays = [rows(start, stop) for rows in read]
        return _mirrored_product(*arrays) if job.op.name == "matmul" else kernel(*_apart(arrays))

    if job.plan.natural[0] is not None:
        return blockwise.per_block(job, cuts, block)
    return reductions.combined(job, cuts, lambda a, b: (block(a, b),), reductions.pairwise(np.add), np.asarray)


def _mirrored_product(a: NDArray[Any], b: NDArray[Any]) -> Any:
    """NumPy has a quicker way for a matrix times its transpose, which rounds otherwise and goes by their addresses.

    Those depend on the pieces, so this goes by the elements.
    """
    if a.ndim == b.ndim > 1 and a.dtype == b.dtype and (a.shape, a.strides) == (b.mT.shape, b.mT.strides):
        bits = np.dtype(f"u{a.itemsize}" if a.itemsize <= 8 else "V16")
        if a.ctypes.data != b.ctypes.data and np.array_equal(a.view(bits), b.mT.view(bits)):
            b = a.mT
    return np.matmul(a, b)


def _apart(arrays: list[Any]) -> list[Any]:
    """With no memory in common, for the same reason."""
    for index, x in enumerate(arrays):
        if any(np.may_share_memory(x, earlier) for earlier in arrays[:index]):
            arrays[index] = x.copy("K")
    return arrays


def _diagonal(rows: blockwise.Reader, axis: int) -> blockwise.Reader:
    return lambda start, stop: cut(rows(start, stop), axis, start, stop)


def _in_slices(job: Job, index: int) -> Any:
    """Every task needs all of the operand at `index`, which is large, so it passes by in slices."""
    team, large, (inputs, output) = job.team, job.operands[index], _terms(job)
    label, length = inputs[index][large.axis], large.shape[large.axis]
    step, results = max(1, ROUND_BYTES * length // large.nbytes), []
    for start in range(0, length, step):
        operands: list[Any] = []
        for x, labels in zip(job.operands, inputs, strict=True):
            key = [
                (start, start + step, 1) if own == label and n == length else shapes.ALL
                for own, n in zip(labels, getattr(x, "shape", ()), strict=True)
            ]
            part = shapes.sliced(team, x, tuple(key)) if labels else x
            operands.append(layout.gather(team, part) if len(operands) == index else part)
        results.append(jobs.run(team, job.op.name, *operands, **job.attrs))
        if label not in output and len(results) == 2:
            results = [jobs.run(team, "add", *results)]
    if label not in output:
        return results[0]
    return shapes.joined(team, results, list(output).index(label), job.plan.results[0] or 0, job.result.dtype)
