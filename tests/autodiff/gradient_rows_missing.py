"""The gradient table's rows for the reductions that skip NaNs, and for sliding windows."""

import numpy as np
from gradient_rows import M

import farhand as fh

_GAPS = np.arange(M.size).reshape(M.shape) == 1


def _skipping(name, *choices):
    """The NaNs are put in by the function, since a difference at one would be NaN too."""
    f = getattr(fh, name)
    return [(lambda x, options=options: f(fh.where(_GAPS, np.nan, x), **options), (M,)) for options in choices]


ROWS = {
    **{
        name: _skipping(name, {"axis": 1}, {"keepdims": True})
        for name in ("nansum", "nanprod", "nanmean", "nanmin", "nanmax")
    },
    **{name: _skipping(name, {"axis": 1}, {"ddof": 1}) for name in ("nanvar", "nanstd")},
    **{name: _skipping(name, {"axis": 1}) for name in ("nancumsum", "nancumprod")},
    "sliding_window_view": [
        (lambda x: fh.sliding_window_view(x, (2, 2)), (M,)),
        (lambda x: fh.sliding_window_view(x.ravel(), (4, 2), (0, 0)).mean(axis=(1, 2)), (M,)),
    ],
}
