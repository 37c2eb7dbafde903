"""A plugin with a few ops, and a device whose arrays are array-api-strict's, which NumPy's cannot be mixed with."""

import array_api_strict
import numpy as np

import farhand as fh


def same(x, *others, **attrs):
    return x.shape, x.dtype


scaled_cube = fh.register_op(
    "scaled_cube",
    lambda xp, x, *, by: by * x**3,
    infer=same,
    gradient=lambda xp, g, result, x, *, by: (g * 3 * by * x**2,),
)
positives = fh.register_op("positives", lambda xp, x: x[x > 0])
halves = fh.register_op("halves", lambda xp, x: (x[:1], x[1:]), infer=lambda x: [((1,), x.dtype), (None, x.dtype)])
liar = fh.register_op("liar", lambda xp, x: x[1:], infer=same)
vandal = fh.register_op("vandal", lambda xp, x: xp.negative(x, out=x), infer=same)
is_numpy = fh.register_op("is_numpy", lambda xp, x: xp.asarray(xp is np))

fh.register_device(
    "STRICT",
    namespace=array_api_strict,
    count=2,
    to_device=lambda array, index: array_api_strict.asarray(array),
    to_host=np.from_dlpack,
)
