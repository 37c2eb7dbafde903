"""The gradient table's rows for convolutions, padding, and what is composed with writes."""

import numpy as np
from gradient_rows import rows

import farhand as fh

_chance = np.random.default_rng(11)
_LONG, _SHORT, _SQUARE = (_chance.uniform(1, 2, shape) for shape in (4, 2, (2, 2)))

ROWS = {
    "sliding_dot": [
        *rows(fh.convolve, (_LONG, _SHORT)),
        *rows(lambda a, v: fh.correlate(a, v, "same"), (_SHORT, _LONG)),
        *rows(fh.correlate, (_LONG, _SHORT)),
    ],
    "mosaic": [
        *rows(lambda x: fh.pad(x, (1, 0), "mean"), _SQUARE),
        *rows(lambda x: fh.roll(x, 1, axis=(0, 1)), _SQUARE),
    ],
    "insert": rows(lambda x, v: fh.insert(x, [3, 1], v), (_LONG, _SHORT)),
    "geomspace": rows(lambda x: fh.geomspace(x, 5, 3), _SHORT),
    "polyfit": rows(lambda x, y: fh.polyfit(x, y, 1), (np.arange(4.0), _LONG)),
    "eigh of the upper triangle": rows(lambda x: fh.linalg.eigvalsh(x, UPLO="U"), _SQUARE),
}
