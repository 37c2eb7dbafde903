"""Putting an array together from rectangular pieces."""

from __future__ import annotations

import numpy as np

from farhand.worker.pool import layout, shapes
from farhand.worker.pool.extended import arranging_signals  # noqa: F401 - it registers an algorithm
from farhand.worker.pool.jobs import Job, algorithm
from farhand.worker.pool.part import Part, cut, resized


@algorithm("mosaic")
def _mosaic(job: Job) -> Part:
    team, result, split = job.team, job.result, job.plan.results[0] or 0
    cuts = shapes.cuts_for(team, job.operands, result.shape, split)
    start, stop = team.span(cuts)
    team.store.reserve(result.nbytes * (stop - start) // max(cuts[-1], 1))
    runs = team.runs(cuts, result.nbytes)
    blanks = [(a, team.keep(np.zeros(resized(result.shape, split, b - a), result.dtype))) for a, b in runs]
    whole = Part(result.shape, result.dtype, split, cuts, blanks)
    for corner, x in zip(job.attrs["corners"], job.operands, strict=True):
        first, box = corner[split], [slice(at, at + n) for at, n in zip(corner, x.shape, strict=True)]
        box[split] = slice(None)
        own = tuple([min(max(at - first, 0), x.shape[split]) for at in cuts])
        for row, array in layout.align(team, x, split, own).pieces:
            row += first
            for at, target in whole.within(row, row + array.shape[split]):
                target[tuple(box)] = cut(array, split, at - row, at - row + target.shape[split])
    return whole
