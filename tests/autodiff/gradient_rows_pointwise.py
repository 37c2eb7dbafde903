"""The gradient table's rows for NumPy's ufuncs beyond the standard, and for their methods."""

import numpy as np
from gradient_rows import POSITIVE, ROW, M, binary, rows

import farhand as fh

_UNARY = ["cbrt", "deg2rad", "degrees", "exp2", "fabs", "rad2deg", "radians", "rint", "spacing"]
_GAPS = np.array([np.nan, 0.3, np.nan])

ROWS = {
    **{name: rows(getattr(fh, name), ROW) for name in _UNARY},
    **{name: binary(getattr(fh, name))[:3] for name in ["fmod", "logaddexp2"]},
    **{
        name: [*binary(f)[:2], (lambda x, f=f: (f(x, _GAPS), f(_GAPS, x)), (M,))]
        for name, f in [("fmax", fh.fmax), ("fmin", fh.fmin)]
    },
    "float_power": binary(fh.float_power, POSITIVE)[:3],
    "heaviside": [(fh.heaviside, (M, ROW)), (lambda x: fh.heaviside(np.array([-1, 0, 2]), x), (M,))],
    "ldexp": rows(fh.ldexp, (M, np.array([-1, 0, 2]))),
    "frexp.0": rows(fh.frexp, ROW),
    "modf.0": rows(lambda x: fh.modf(x)[0], ROW),
    "modf.1": rows(lambda x: fh.modf(x)[1], ROW),
}
