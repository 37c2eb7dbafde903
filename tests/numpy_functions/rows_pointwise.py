"""The op table's rows for the chapter `pointwise`. `op_rows` has one for each ufunc that is one op."""

import numpy as np

from op_calls import array, call, calls
from op_rows import BINARY, SHAPED, SQUARES, TYPED, UNARY

_ALIASES = "absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_not conjugate invert left_shift mod"
_ALIASES += " power right_shift true_divide"
_FEW = [array(2, 3), TYPED[3] % 5]
_PRODUCTS = [*calls(SHAPED, SHAPED), *calls(SQUARES, TYPED[::2]), *calls(TYPED[::2], SQUARES), call(2, array(3))]


def divmod(x1, x2):
    """The quotient of an infinity is the standard's."""
    quotient, remainder = np.divmod(x1, x2)
    if quotient.dtype.kind == "f":
        x1, x2 = np.asarray(x1, quotient.dtype), np.asarray(x2, quotient.dtype)
        quotient = np.where(np.isfinite(x1) & np.isfinite(x2), quotient, x1 / x2)[()]
    return quotient, remainder


TABLE = {
    **{name: calls(*[_FEW] * getattr(np, name).nin) for name in _ALIASES.split()},
    "divmod": BINARY,
    "frexp": UNARY,
    "modf": UNARY,
    "matvec": _PRODUCTS,
    "vecmat": _PRODUCTS,
}
REFERENCES = {"divmod": divmod}
STRICTER = {"power": "negative integer powers"}
ROUNDED = {"matvec", "vecmat"}
LATE = ()
