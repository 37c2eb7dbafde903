"""A generator's methods for the distributions of `ops.random.DISTRIBUTIONS`, with NumPy's parameters."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from farhand._namespace._arguments import Ints, as_dtype
from farhand.client.arrays.operators import Operand
from farhand.client.arrays.tensor import Tensor


class Distributions:
    """The parameters broadcast together and, without `size`, give the shape."""

    def _sample(self, name: str, size: Ints | None, /, *parameters: Operand, out: Any = None, **options: Any) -> Tensor:
        raise NotImplementedError

    def beta(self, a: Operand, b: Operand, size: Ints | None = None) -> Tensor:
        """The beta distribution on `(0, 1)`."""
        return self._sample("beta", size, a, b)

    def binomial(self, n: Operand, p: Operand, size: Ints | None = None) -> Tensor:
        """How many of `n` trials succeed, each with probability `p`."""
        return self._sample("binomial", size, n, p)

    def chisquare(self, df: Operand, size: Ints | None = None) -> Tensor:
        """The chi-squared distribution with `df` degrees of freedom."""
        return self._sample("chisquare", size, df)

    def dirichlet(self, alpha: Operand, size: Ints | None = None) -> Tensor:
        """Vectors that sum to 1, from the Dirichlet distribution. They lie along a last axis."""
        return self._sample("dirichlet", size, alpha)

    def exponential(self, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The exponential distribution, whose mean is `scale`."""
        return self._sample("exponential", size, scale)

    def f(self, dfnum: Operand, dfden: Operand, size: Ints | None = None) -> Tensor:
        """Fisher's F distribution, with these degrees of freedom."""
        return self._sample("f", size, dfnum, dfden)

    def gamma(self, shape: Operand, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The gamma distribution, whose mean is `shape * scale`."""
        return self._sample("gamma", size, shape, scale)

    def geometric(self, p: Operand, size: Ints | None = None) -> Tensor:
        """How many trials it takes until one succeeds, each with probability `p`."""
        return self._sample("geometric", size, p)

    def gumbel(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The Gumbel distribution of maxima, whose mode is `loc`."""
        return self._sample("gumbel", size, loc, scale)

    def hypergeometric(self, ngood: Operand, nbad: Operand, nsample: Operand, size: Ints | None = None) -> Tensor:
        """How many are good, of `nsample` that are taken without replacement."""
        return self._sample("hypergeometric", size, ngood, nbad, nsample)

    def laplace(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The Laplace distribution, which falls off exponentially on both sides of `loc`."""
        return self._sample("laplace", size, loc, scale)

    def logistic(self, loc: Operand = 0.0, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The logistic distribution around `loc`."""
        return self._sample("logistic", size, loc, scale)

    def lognormal(self, mean: Operand = 0.0, sigma: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """Numbers whose logarithm is normal, with that mean and standard deviation."""
        return self._sample("lognormal", size, mean, sigma)

    def logseries(self, p: Operand, size: Ints | None = None) -> Tensor:
        """Positive integers `k`, with probabilities in proportion to `p ** k / k`."""
        return self._sample("logseries", size, p)

    def multinomial(self, n: Operand, pvals: Operand, size: Ints | None = None) -> Tensor:
        """How often each outcome occurs in `n` trials. Outcomes lie along a last axis, in `pvals` too."""
        return self._sample("multinomial", size, n, pvals)

    def multivariate_hypergeometric(
        self, colors: Operand, nsample: Operand, size: Ints | None = None, method: str = "marginals"
    ) -> Tensor:
        """How many of each colour there are, along a last axis, among `nsample` that are taken without replacement."""
        return self._sample("multivariate_hypergeometric", size, colors, nsample, method=method)

    def negative_binomial(self, n: Operand, p: Operand, size: Ints | None = None) -> Tensor:
        """How many trials fail before `n` have succeeded, each with probability `p`."""
        return self._sample("negative_binomial", size, n, p)

    def noncentral_chisquare(self, df: Operand, nonc: Operand, size: Ints | None = None) -> Tensor:
        """The noncentral chi-squared distribution."""
        return self._sample("noncentral_chisquare", size, df, nonc)

    def noncentral_f(self, dfnum: Operand, dfden: Operand, nonc: Operand, size: Ints | None = None) -> Tensor:
        """The noncentral F distribution."""
        return self._sample("noncentral_f", size, dfnum, dfden, nonc)

    def pareto(self, a: Operand, size: Ints | None = None) -> Tensor:
        """The Lomax distribution: Pareto's with a minimum of 1, less 1."""
        return self._sample("pareto", size, a)

    def poisson(self, lam: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """Counts from the Poisson distribution, whose mean is `lam`."""
        return self._sample("poisson", size, lam)

    def power(self, a: Operand, size: Ints | None = None) -> Tensor:
        """Numbers from 0 to 1, with density `a * x ** (a - 1)`."""
        return self._sample("power", size, a)

    def rayleigh(self, scale: Operand = 1.0, size: Ints | None = None) -> Tensor:
        """The Rayleigh distribution, whose mode is `scale`."""
        return self._sample("rayleigh", size, scale)

    def standard_cauchy(self, size: Ints | None = None) -> Tensor:
        """The Cauchy distribution with median 0 and scale 1."""
        return self._sample("standard_cauchy", size)

    def standard_exponential(
        self, size: Ints | None = None, dtype: DTypeLike = np.float64, method: str = "zig", out: Any = None
    ) -> Tensor:
        """The exponential distribution with mean 1, as float64 or float32."""
        return self._sample("standard_exponential", size, out=out, dtype=as_dtype(dtype), method=method)

    def standard_gamma(
        self, shape: Operand, size: Ints | None = None, dtype: DTypeLike = np.float64, out: Any = None
    ) -> Tensor:
        """The gamma distribution with scale 1, as float64 or float32."""
        return self._sample("standard_gamma", size, shape, out=out, dtype=as_dtype(dtype))

    def standard_normal(self, size: Ints | None = None, dtype: DTypeLike = np.float64, out: Any = None) -> Tensor:
        """The normal distribution with mean 0 and standard deviation 1, as float64 or float32."""
        return self._sample("standard_normal", size, out=out, dtype=as_dtype(dtype))

    def standard_t(self, df: Operand, size: Ints | None = None) -> Tensor:
        """Student's t distribution with `df` degrees of freedom."""
        return self._sample("standard_t", size, df)

    def triangular(self, left: Operand, mode: Operand, right: Operand, size: Ints | None = None) -> Tensor:
        """Numbers from `left` to `right`, with a density that peaks at `mode`."""
        return self._sample("triangular", size, left, mode, right)

    def vonmises(self, mu: Operand, kappa: Operand, size: Ints | None = None) -> Tensor:
        """Angles from `-pi` to `pi` that gather around `mu`, the more closely the larger `kappa` is."""
        return self._sample("vonmises", size, mu, kappa)

    def wald(self, mean: Operand, scale: Operand, size: Ints | None = None) -> Tensor:
        """The inverse Gaussian distribution."""
        return self._sample("wald", size, mean, scale)

    def weibull(self, a: Operand, size: Ints | None = None) -> Tensor:
        """The Weibull distribution with shape `a` and scale 1."""
        return self._sample("weibull", size, a)

    def zipf(self, a: Operand, size: Ints | None = None) -> Tensor:
        """Positive integers `k`, with probabilities in proportion to `k ** -a`."""
        return self._sample("zipf", size, a)
