"""Special functions that keep their digits in both tails, and are several times quicker than JAX's own."""

import jax
import jax.numpy as jnp

from mapml.arrays import Array


def normal_cdf(z: Array) -> Array:
    return jax.lax.erfc(-z * 0.5**0.5) / 2


@jax.custom_jvp
def softplus(z: Array) -> Array:
    return _softplus_and_slope(z)[0]


@softplus.defjvp
def _softplus_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value, slope = _softplus_and_slope(*primals)
    return value, slope * tangents[0]


def _softplus_and_slope(z: Array) -> tuple[Array, Array]:
    small = jnp.exp(jnp.where(z > 0, -z, z))  # one exponential serves both
    return jnp.where(z > 0, z, 0) + jnp.log1p(small), jnp.where(z > 0, 1, small) / (1 + small)
