"""The gradient table's rows for NumPy's ufuncs beyond the standard, and for their methods."""

import numpy as np
from gradient_rows import COLUMN, CUBE, MASK, ONE, POSITIVE, ROW, M, N, binary, rows, varied

import farhand as fh

_UNARY = ["cbrt", "deg2rad", "degrees", "exp2", "fabs", "rad2deg", "radians", "rint", "spacing"]
_GAPS = np.array([np.nan, 0.3, np.nan])


def changed(change):
    def write(x, *others):
        change(x := x * 1, *others)
        return x

    return write


def drawn(name):
    return lambda *given, **options: getattr(fh.random.default_rng(0), name)(*given, size=(2, 3), **options)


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
    "i0": rows(fh.i0, ROW),
    "sinc": rows(fh.sinc, ROW, np.array([0, 1e-9, 0.002, 0.004])),
    "nan_to_num": rows(lambda x, y: fh.nan_to_num(x + np.array([np.nan, 0, np.inf]), nan=y, posinf=2 * y), (M, ONE)),
    "choose": rows(lambda x, y: fh.choose([0, 2, 1], [x, y, 3.0]), (M, COLUMN)),
    "ufunc.reduce": [
        *varied(fh.logaddexp.reduce, CUBE, {"axis": (0, 2)}, {"axis": 1, "keepdims": True}),
        *varied(fh.divide.reduce, POSITIVE, {"axis": 1}, {"initial": 2}),
        *varied(fh.hypot.reduce, COLUMN, {"axis": 1}),
        (lambda x: (np.sum(x, where=MASK), np.var(x, 1, where=MASK[0]), np.max(x, 0, where=MASK, initial=-9)), (M,)),
    ],
    "ufunc.accumulate": [*varied(fh.subtract.accumulate, M, {"axis": 1}), *rows(fh.maximum.accumulate, M.ravel())],
    "ufunc.reduceat": rows(lambda x: fh.add.reduceat(x, [0, 2, 2, 1, 0], axis=2), CUBE),
    "ufunc.at": [
        (changed(lambda x, y: fh.add.at(x, [1, 1, 0], y)), (M, ROW)),
        (changed(lambda x, y: fh.subtract.at(x.T, [2, 2], y)), (M, ONE)),
        (changed(lambda x, y: fh.sqrt(y, out=x, where=y > 0)), (M, N)),
        (changed(lambda x, y: fh.put(x, [5, 0, 5, 1], y)), (M, ROW)),
    ],
    "random.draw": [
        *[(drawn(name), (ROW, POSITIVE)) for name in ("gumbel", "laplace", "logistic", "lognormal")],
        *[(drawn(name), (POSITIVE,)) for name in ("exponential", "rayleigh")],
        (lambda x: drawn("gamma")(2, x), (POSITIVE,)),
        (lambda x: drawn("multivariate_normal")(x[0], x.T @ x + np.eye(3), method="cholesky"), (M,)),
    ],
}
