"""Each likelihood and prior twice: as mapml takes it, and as a cost in NumPy that accepts complex numbers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy.special import loggamma

from mapml import likelihoods

HALF_LOG_TAU = np.log(2 * np.pi) / 2
KNOWN_SIGMA = "gaussian, known sigma"


class Family(NamedTuple):
    """Outputs have their own last axis, and `own` holds the likelihood's positive parameters."""

    likelihood: Any
    draw: Callable  # (random, outputs, noise) -> y
    cost: Callable  # (outputs, y, **own) -> each row's negative log density, apart from any kink
    own: tuple[str, ...] = ()
    width: int = 1
    has_units: bool = False  # the first output is y's location, and `cost` gets the residual in its place
    gains: Callable | None = None  # y -> for each row, directions of its outputs that can never hurt it


def log_sum_exp(terms):
    """Over the last axis, with every digit of the derivative far into the tails."""
    top = np.take_along_axis(terms, terms.real.argmax(axis=-1)[..., None], axis=-1)
    return top[..., 0] + np.log(np.exp(terms - top).sum(axis=-1))


def softplus(z):
    return log_sum_exp(np.stack([0 * z, z], axis=-1))


def normal(residual, sigma):
    return (residual / sigma) ** 2 / 2 + np.log(sigma) + HALF_LOG_TAU


def student(residual, sigma, df):
    constant = loggamma(df / 2) - loggamma((df + 1) / 2) + np.log(np.pi * df) / 2 + np.log(sigma)
    return constant + (df + 1) / 2 * np.log(1 + (residual / sigma) ** 2 / df)


def softmax(f, y):
    return log_sum_exp(f - f[..., np.arange(len(y)), y.astype(int), None])


def gamma(f, y, shape):
    return loggamma(shape) + shape * (f[..., 0] - np.log(shape) + y * np.exp(-f[..., 0])) - (shape - 1) * np.log(y)


def negative_binomial(f, y, shape):
    odds = f[..., 0] - np.log(shape)
    return loggamma(shape) + loggamma(y + 1) - loggamma(y + shape) + shape * softplus(odds) + y * softplus(-odds)


def additive(noise):
    return lambda random, f, size: f[:, 0] + size * noise(random, len(f))


def class_gains(y):
    return [[np.eye(3)[label] - other for other in np.eye(3)] for label in y.astype(int)]


def count_gains(y):
    return [[[-1], [1 if count else -1]] for count in y]


bell = additive(lambda random, n: random.normal(size=n))
wild = additive(lambda random, n: random.standard_t(random.choice([1, 3, 10]), n))

FAMILIES = {
    "gaussian": Family(likelihoods.gaussian(), bell, lambda r, y, sigma: normal(r[..., 0], sigma), ("sigma",), 1, True),
    KNOWN_SIGMA: Family(None, bell, lambda r, y, sigma: normal(r[..., 0], sigma), (), 1, True),
    "student_t": Family(
        likelihoods.student_t(), wild, lambda r, y, sigma: student(r[..., 0], sigma, 4), ("sigma",), 1, True
    ),
    "student_t, free df": Family(
        likelihoods.student_t(None), wild, lambda r, y, **own: student(r[..., 0], **own), ("sigma", "df"), 1, True
    ),
    "laplace": Family(likelihoods.laplace(), wild, lambda r, y, sigma: np.log(2 * sigma) + 0 * y, ("sigma",), 1, True),
    "heteroscedastic": Family(
        likelihoods.heteroscedastic(),
        lambda random, f, size: random.normal(f[:, 0], np.exp(f[:, 1])),
        lambda r, y: (r[..., 0] * np.exp(-r[..., 1])) ** 2 / 2 + r[..., 1] + HALF_LOG_TAU,
        width=2,
        has_units=True,
    ),
    "bernoulli": Family(
        likelihoods.bernoulli(),
        lambda random, f, size: 1.0 * (f[:, 0] + random.logistic(size=len(f)) > 0),
        lambda f, y: softplus((1 - 2 * y) * f[..., 0]),
        gains=lambda y: (2 * y - 1)[:, None, None],
    ),
    "categorical": Family(
        likelihoods.categorical([0, 1, 2]),
        lambda random, f, size: (f + random.gumbel(size=f.shape)).argmax(axis=1),
        softmax,
        width=3,
        gains=class_gains,
    ),
    "poisson": Family(
        likelihoods.poisson(),
        lambda random, f, size: 1.0 * random.poisson(np.exp(f[:, 0])),
        lambda f, y: np.exp(f[..., 0]) - y * f[..., 0] + loggamma(y + 1),
        gains=count_gains,
    ),
    "custom Normal": Family(
        lambda p, f, x: dist.Normal(f, p["sigma"]),
        bell,
        lambda r, y, sigma: normal(r[..., 0], sigma),
        ("sigma",),
        1,
        True,
    ),
    "custom Gamma": Family(
        lambda p, f, x: dist.Gamma(p["shape"], p["shape"] * jnp.exp(-f)),
        lambda random, f, size: random.gamma(3, np.exp(f[:, 0]) / 3),
        gamma,
        ("shape",),
    ),
    "custom negative binomial": Family(
        lambda p, f, x: dist.NegativeBinomial2(jnp.exp(f), p["shape"]),
        lambda random, f, size: 1.0 * random.poisson(random.gamma(3, np.exp(f[:, 0]) / 3)),
        negative_binomial,
        ("shape",),
        gains=count_gains,
    ),
}


class Prior(NamedTuple):
    distribution: Callable | None  # (loc, scale)
    cost: Callable  # of (value - loc) / scale, apart from any kink or constant
    support: tuple[float, float] = (-np.inf, np.inf)  # in the same units


PRIORS = {
    "flat": Prior(None, lambda z: 0 * z),
    "Normal": Prior(dist.Normal, lambda z: z**2 / 2),
    "Laplace": Prior(dist.Laplace, lambda z: 0 * z),
    "Cauchy": Prior(dist.Cauchy, lambda z: np.log(1 + z**2)),
    "Uniform": Prior(lambda loc, scale: dist.Uniform(loc - scale, loc + scale), lambda z: 0 * z, (-1, 1)),
    "HalfNormal": Prior(lambda loc, scale: dist.HalfNormal(scale), lambda z: z**2 / 2, (0, np.inf)),
}
