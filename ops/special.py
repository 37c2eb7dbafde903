"""SciPy's special functions, element by element. Only a kernel imports SciPy, and only when it first runs."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from farhand.ops.base import DType, Op, Result, define
from farhand.ops.rules import Input, broadcast, shape_of
from farhand.protos.errors import FailedPreconditionError


def _from_scipy(name: str) -> Any:
    try:
        return getattr(importlib.import_module("scipy.special"), name)
    except ImportError as error:
        raise FailedPreconditionError(
            f"special.{name} needs SciPy, which this task cannot import ({error}). "
            "Install it there with: pip install 'farhand[special]'"
        ) from None


def _dtype(inputs: tuple[Any, ...]) -> DType:
    """NumPy's promotion, then up to a dtype that SciPy computes in. Its own choice varies by function and version."""
    dtype = np.result_type(*[x.dtype if hasattr(x, "dtype") else type(x)(1) for x in inputs])
    return np.promote_types(dtype, np.float32 if dtype.kind in "fc" else np.float64)


def _special(name: str, *, takes_complex: bool = False) -> Op:
    def kernel(xp: Any, *operands: Any) -> Any:
        dtype = _dtype(operands)
        return xp.asarray(_from_scipy(name)(*[np.asarray(x, dtype) for x in operands]), dtype=dtype)

    def rule(*inputs: Input) -> Result:
        dtype = _dtype(inputs)
        if dtype.kind == "c" and not takes_complex:
            raise TypeError(f"{name} is defined for real numbers only, not for {dtype}")
        return broadcast(name, *map(shape_of, inputs)), dtype

    # Unbounded, since the first call imports SciPy.
    return define(f"special.{name}", kernel, rule, bounded=False)


erf = _special("erf", takes_complex=True)
erfc = _special("erfc", takes_complex=True)
erfcx = _special("erfcx", takes_complex=True)
erfinv = _special("erfinv")
erfcinv = _special("erfcinv")
ndtr = _special("ndtr", takes_complex=True)
log_ndtr = _special("log_ndtr", takes_complex=True)
ndtri = _special("ndtri")
expit = _special("expit")
log_expit = _special("log_expit")
logit = _special("logit")
exprel = _special("exprel")
exp1 = _special("exp1", takes_complex=True)
expi = _special("expi", takes_complex=True)
entr = _special("entr")
gamma = _special("gamma", takes_complex=True)
gammaln = _special("gammaln")
gammasgn = _special("gammasgn")
loggamma = _special("loggamma", takes_complex=True)
rgamma = _special("rgamma", takes_complex=True)
digamma = _special("digamma", takes_complex=True)
i0 = _special("i0")
i0e = _special("i0e")
i1 = _special("i1")
i1e = _special("i1e")
j0 = _special("j0")
j1 = _special("j1")
y0 = _special("y0")
y1 = _special("y1")
k0 = _special("k0")
k1 = _special("k1")

xlogy = _special("xlogy", takes_complex=True)
xlog1py = _special("xlog1py", takes_complex=True)
rel_entr = _special("rel_entr")
kl_div = _special("kl_div")
beta = _special("beta")
betaln = _special("betaln")
binom = _special("binom")
polygamma = _special("polygamma")
gammainc = _special("gammainc")
gammaincc = _special("gammaincc")
chdtr = _special("chdtr")
chdtrc = _special("chdtrc")
stdtr = _special("stdtr")
stdtrit = _special("stdtrit")

betainc = _special("betainc")
betaincc = _special("betaincc")
fdtr = _special("fdtr")
fdtrc = _special("fdtrc")
