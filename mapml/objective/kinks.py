"""Densities with a kink, such as the Laplace, and how a solver may round the kink off."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from mapml.arrays import Array
from mapml.objective.distributions import is_distribution, is_kinked, unwrapped


class Softening(NamedTuple):
    """All zeros leave the objective as it is. Widths are in nats: distances from the kink, times its slope."""

    noise: Array = 0.0  # the width of the likelihood's kinks
    prior: Array = 0.0
    barrier: Array = 0.0  # the weight of a log barrier at every bound
    expected: Array = 0.0  # 1 gives the likelihood its expected curvature, and no slope


class Kink(NamedTuple):
    loc: Array
    left: Array  # the scale of the exponential tail on that side
    right: Array

    @property
    def slope(self) -> Array:
        """Half the jump in the slope of the log density."""
        return (1 / self.left + 1 / self.right) / 2


def kink_of(distribution: Any) -> Kink:
    inner = unwrapped(distribution)
    if isinstance(inner, dist.Laplace):
        return Kink(inner.loc, inner.scale, inner.scale)
    if isinstance(inner, dist.AsymmetricLaplaceQuantile):
        return Kink(inner.loc, inner.scale / (1 - inner.quantile), inner.scale / inner.quantile)
    return Kink(inner.loc, inner.scale * inner.asymmetry, inner.scale / inner.asymmetry)


def softened(distribution: Any, width: Array, expected: Array = 0.0) -> Any:
    if not is_kinked(distribution):
        return distribution
    inner = unwrapped(distribution)
    soft = _Softened(kink_of(inner), width, expected, inner.batch_shape)
    return jax.tree.map(lambda _: soft, distribution, is_leaf=lambda node: is_distribution(node) and node is inner)


class _Softened(dist.Distribution):
    support = dist.constraints.real

    def __init__(self, kink: Kink, width: Array, expected: Array, batch_shape: tuple[int, ...]) -> None:
        self.kink, self.width, self.expected = kink, width, expected
        super().__init__(batch_shape, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        loc, left, right = self.kink
        offset = value - loc
        cost = _rounded_abs(offset * self.kink.slope, self.width) + offset * (1 / right - 1 / left) / 2
        cost += jnp.log(left + right)
        return -jnp.where(self.expected > 0, jax.lax.stop_gradient(cost) + _divergence(self.kink), cost)


def _rounded_abs(z: Array, width: Array) -> Array:
    """What an interior-point method makes of |z|: within `width` of the optimum each, and easy on Newton's method.

    With no width it is |z|, with a slope of zero on the kink, where JAX's own `abs` has one.
    """
    safe = jnp.where(width > 0, width, 1.0)
    rise = z**2 / (safe + jnp.sqrt(safe**2 + z**2))
    return jnp.where(width > 0, rise - safe * jnp.log1p(rise / (2 * safe)), jnp.sign(z) * z)


def _divergence(kink: Kink) -> Array:
    """Zero, with zero slope, and the Fisher information for its curvature."""
    loc, left, right = here = jax.lax.stop_gradient(kink)
    shift, a, b = kink.loc - loc, kink.left / left - 1, kink.right / right - 1
    share = here.left / (left + right)
    by_scales = share * (2 - share) * a**2 + (1 - share**2) * b**2 - 2 * share * (1 - share) * a * b
    return (shift**2 / (left * right) + 2 * shift * (b - a) / (left + right) + by_scales) / 2
