"""The gradient table's rows for order statistics, histograms and interpolation."""

import numpy as np
from gradient_rows import ROW, M, rows

import farhand as fh

_Q = np.array([0.3, 0.62])
_POINTS = np.array([-1.013, -0.217, 0.461, 0.953])
_GAPS = np.where(np.arange(M.size).reshape(M.shape) == 1, np.nan, 0)

ROWS = {
    "quantile": [
        (lambda x, q: fh.quantile(x, q), (M, _Q)),
        (lambda x, q: fh.quantile(x, q, axis=1, method="hazen"), (M, _Q)),
        *rows(lambda x: fh.median(x, axis=0, keepdims=True), M),
        *rows(lambda x: fh.nanpercentile(x + _GAPS, [20, 100], axis=(1, 0)), M),
        *rows(lambda x: fh.quantile(x, 0.4, method="inverted_cdf", weights=[3, 1, 2]), ROW),
    ],
    "interp": [
        (fh.interp, (M, _POINTS, np.cos(_POINTS))),
        (lambda x, f: fh.interp(x, _POINTS, f, left=f[1], right=0), (M, np.cos(_POINTS))),
        (lambda x, f: fh.interp(x, _POINTS, f, period=2.03), (M, np.cos(_POINTS))),
    ],
    "bincount": [
        *rows(lambda w: fh.histogramdd(M.T, 2, weights=w)[0], ROW),
        *rows(lambda w: fh.histogram(M, _POINTS, density=True, weights=w * w)[0], M),
    ],
    "partition": [*rows(lambda x: fh.partition(x, 1), M), *rows(lambda x: fh.partition(x, [1, -2], None), M)],
    "average": [(lambda x, w: fh.average(x, 1, w * w, True), (M, ROW))],
    "cov": [(lambda x, w: (fh.cov(x, aweights=w * w), fh.corrcoef(x)), (M, ROW))],
}
