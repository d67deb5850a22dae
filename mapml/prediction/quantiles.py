"""Quantiles of a predictive mixture, by root-finding on its CDF, which needs no memory per draw."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.special import gammaln, ndtri

from mapml.arrays import Array, epsilon
from mapml.compiling import compiled
from mapml.mixtures import NormalMixture
from mapml.objective.distributions import is_location_scale, typical_value, unwrapped
from mapml.prediction.mixture import SIMULATIONS, Mixture
from mapml.special import normal_cdf

_MOST_STEPS = 200
_FRACTION_TERMS = 40


class Bracket(NamedTuple):
    low: Array
    high: Array
    low_miss: Array  # how far the CDF is from its target, in Normal quantiles
    high_miss: Array
    point: Array
    done: Array
    steps: Array


@compiled(2)
def quantiles(mixture: Mixture, probabilities: Array, noise: bool) -> Array:
    """The least values whose CDF reaches each of `probabilities`, stacked on a new first axis."""
    first = unwrapped(mixture.component(0))
    if mixture.count == 1 and not noise:
        return jax.vmap(lambda _: mixture.expectation(0))(probabilities)
    if mixture.count == 1 and type(first) is dist.Normal:
        return jax.vmap(lambda p: jnp.broadcast_to(first.icdf(p), mixture.shape))(probabilities)
    has_marginals = isinstance(first, NormalMixture)
    has_cdf = noise and (
        has_marginals or (first.event_dim == 0 and mixture.has(lambda d: d.cdf(jnp.zeros(mixture.shape))))
    )
    has_variance = mixture.has(lambda d: d.variance)
    count = max(SIMULATIONS, mixture.count) if noise and not has_cdf else mixture.count

    def value(i: Array) -> Array:
        if not noise:
            return mixture.expectation(i)
        if not has_cdf:
            return mixture.simulated(i, jax.random.key(0)) * 1.0
        return jnp.broadcast_to(jnp.nan_to_num(typical_value(mixture.component(i)), posinf=0), mixture.shape)

    def cdf(i: Array, points: Array) -> Array:
        if not has_cdf:
            return (value(i) <= points) * 1.0
        inner = unwrapped(mixture.component(i))
        if has_marginals:
            return jax.vmap(inner.marginal_cdf)(points)
        if type(inner) is dist.Normal:
            return normal_cdf((points - inner.loc) / inner.scale)
        below = _student_t_cdf(inner, points) if type(inner) is dist.StudentT else jax.vmap(inner.cdf)(points)
        return jnp.where(inner.support(points) & ~jnp.isnan(below), below, points > value(i))

    def squared_width(i: Array) -> Array:
        inner = unwrapped(mixture.component(i))
        own = 0.0
        if has_cdf:
            own = inner.scale**2 if is_location_scale(inner) else inner.variance if has_variance else 1.0
        return (value(i) - centre) ** 2 + jnp.nan_to_num(own, nan=1.0, posinf=1.0)

    centre = mixture.average(value, count)
    width = jnp.sqrt(mixture.average(squared_width, count))
    targets = probabilities.reshape(-1, *[1] * centre.ndim)
    whole = noise and first.support is not None and first.support.is_discrete
    tolerance = epsilon() ** 0.6 if has_cdf else 1e-4
    return _invert(
        lambda points: mixture.average(lambda i: cdf(i, points), count), targets, centre, width, whole, tolerance
    )


def _invert(
    cdf: Callable[[Array], Array], targets: Array, centre: Array, width: Array, whole: bool, tolerance: float
) -> Array:
    """Step out until the answer is bracketed, then interpolate on the Normal scale, where most CDFs are straight."""
    goal = ndtri(targets)
    width = jnp.maximum(width, 1.0 if whole else 8 * epsilon() * jnp.abs(centre))

    def step(old: Bracket) -> Bracket:
        miss = ndtri(jnp.clip(cdf(old.point), 0, 1)) - goal
        above = miss >= 0
        low, low_miss = jnp.where(above, old.low, old.point), jnp.where(above, old.low_miss, miss)
        high, high_miss = jnp.where(above, old.point, old.high), jnp.where(above, miss, old.high_miss)
        share = low_miss / (low_miss - high_miss)
        interpolates = (share > 0) & (share < 1) & (old.steps % 4 != 3)
        share = jnp.where(interpolates, share, 0.5)
        stride = width * jnp.clip(1.5 * jnp.abs(miss), 1.0 if whole else 0.0, 2.0) * 3.0**old.steps
        point = jnp.where(
            jnp.isfinite(high - low), low + share * (high - low), old.point - jnp.where(above, stride, -stride)
        )
        if whole:
            point, done, answer = jnp.clip(jnp.round(point), low + 1, high - 1), high - low <= 1, high
        else:
            # An interpolation is off by about the square of its bracket, so the last needs no pass to check it.
            is_close = interpolates & (jnp.maximum(high_miss - low_miss, (high - low) / width) ** 2 < 10 * tolerance)
            done = is_close | (jnp.abs(miss) < tolerance) | (high - low <= tolerance * width) | (width == 0)
            answer = jnp.where(is_close, point, old.point)
        done, answer = done | old.done | jnp.isnan(miss), jnp.where(old.done, old.point, answer)
        return Bracket(low, high, low_miss, high_miss, jnp.where(done, answer, point), done, old.steps + 1)

    guess = centre + goal * width
    far = jnp.full_like(guess, jnp.inf)
    start = Bracket(
        -far, far, -far, far, jnp.round(guess) if whole else guess, jnp.zeros(guess.shape, bool), jnp.int32(0)
    )
    return jax.lax.while_loop(lambda b: ~b.done.all() & (b.steps < _MOST_STEPS), step, start).point


def _student_t_cdf(noise: dist.StudentT, points: Array) -> Array:
    """The incomplete beta function's continued fraction (DLMF 8.17.22), cut where it is good to about 1e-8.

    At a fixed length it fuses into one loop, many times faster than JAX's `betainc`.
    """
    z, half = (points - noise.loc) / noise.scale, noise.df / 2
    in_tail = z**2 > 3 * noise.df / (noise.df + 2)  # each side of this, one of two forms converges fast
    far, near = noise.df / (noise.df + z**2), 1 / (1 + noise.df / z**2)
    a, b, x = jnp.where(in_tail, half, 0.5), jnp.where(in_tail, 0.5, half), jnp.where(in_tail, far, near)
    above, below = jnp.ones_like(x), jnp.ones_like(x)
    for term in range(_FRACTION_TERMS, 0, -1):
        m = term // 2
        numerator = x * (m * (b - m) if term % 2 == 0 else -(a + m) * (a + b + m))
        above, below = above + below * numerator / ((a + term - 1) * (a + term)), above
    log_beta = gammaln(half) + gammaln(0.5) - gammaln(half + 0.5)
    share = jnp.exp(-half * jnp.log1p(z**2 / noise.df) - log_beta) * jnp.sqrt(near) / a * below / above
    beyond = jnp.where(in_tail, share, 1 - share) / 2
    return jnp.where(z < 0, beyond, 1 - beyond)
