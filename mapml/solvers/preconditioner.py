"""Whitening for a Hessian too large to form, from its products with a few random vectors."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from mapml.arrays import Array

_BALANCING_ROUNDS = 8
_PROBES = 8
_RANK = 96


class Preconditioner(NamedTuple):
    """The map `scale * (I + axes.T @ diag(shrink) @ axes)` from whitened steps to real ones."""

    scale: Array
    axes: Array
    shrink: Array

    @property
    def size(self) -> int:
        return len(self.scale)

    def __call__(self, step: Array) -> Array:
        return self.scale * self._deflate(step)

    def transpose(self, gradient: Array) -> Array:
        return self._deflate(self.scale * gradient)

    def _deflate(self, vector: Array) -> Array:
        return vector + (self.shrink * (self.axes @ vector)) @ self.axes


def sketch(products: Callable[[Array], Array], free: Array, key: Array) -> Preconditioner:
    """Remove the units by balancing the Hessian's rows, then its stiffest directions by a low-rank sketch.

    `products` multiplies each row of its argument by the Hessian.
    """
    noise = jax.random.rademacher(key, (_RANK, len(free)), free.dtype)

    def balance(scale: Array, probes: Array) -> tuple[Array, None]:
        norms = jnp.sqrt(jnp.mean((scale * products(probes * scale)) ** 2, axis=0))
        return jnp.where(norms > 0, scale / jnp.sqrt(norms), scale), None

    scale, _ = jax.lax.scan(balance, free, noise[: _BALANCING_ROUNDS * _PROBES].reshape(-1, _PROBES, len(free)))
    span = jnp.linalg.qr((scale * products(noise * scale)).T)[0].T
    values, rotation = jnp.linalg.eigh((scale * products(span * scale)) @ span.T)
    values = jnp.abs(values)
    bulk = jnp.maximum(values.min(), 1e-6 * values.max())
    shrink = jnp.sqrt(bulk / jnp.maximum(values, bulk)) - 1
    return Preconditioner(scale / jnp.sqrt(bulk), rotation.T @ span, shrink)
