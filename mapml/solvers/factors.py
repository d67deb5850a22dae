"""Whitening for a table of parameters with a row for each output, from small dense factors of its Hessian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mapml.arrays import Array

_POWER_STEPS = 4


class Factors(NamedTuple):
    """The map `scale[k] * ((stretch[k] * step[k]) @ roots[k])` from whitened steps to real ones.

    `roots` has a matrix for each output, or a single one that all share. It may be of lower precision.
    """

    scale: Array
    roots: Array
    stretch: Array

    def __call__(self, step: Array) -> Array:
        grouped = (self.stretch * step).reshape(len(self.roots), -1, step.shape[1]).astype(self.roots.dtype)
        return self.scale * (grouped @ self.roots).reshape(step.shape)


def inverse_root(matrix: Array) -> tuple[Array, Array]:
    """R with R (matrix + ridge) R' = I, and whether that ridge hides some direction's own curvature.

    `matrix` has a diagonal of about one. The ridge is the least that lets it be factorised.
    """
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)

    def unfactorised(state: tuple[Array, Array]) -> Array:
        return ~jnp.isfinite(state[0][-1, -1]) & (state[1] < len(matrix))

    def factorise(state: tuple[Array, Array]) -> tuple[Array, Array]:
        return jax.lax.linalg.cholesky(matrix + 30 * state[1] * eye, symmetrize_input=False), 30 * state[1]

    least = jnp.asarray(jnp.finfo(matrix.dtype).eps ** 0.75 / 30, matrix.dtype)
    lower, ridge = jax.lax.while_loop(unfactorised, factorise, (eye * jnp.nan, least))
    root = jnp.where(jnp.isfinite(lower[-1, -1]), _inverse(lower), eye)

    def amplify(_: int, probe: Array) -> Array:
        return ridge * (root @ (probe / jnp.linalg.norm(probe))) @ root

    probe = jax.lax.fori_loop(0, _POWER_STEPS, amplify, jnp.cos(jnp.arange(len(matrix), dtype=matrix.dtype) ** 2))
    return root, jnp.linalg.norm(probe) > 0.3


def kronecker_root(data: Array, prior: Array, multiples: Array) -> tuple[Array, Array, Array]:
    """A root, and a stretch for each of `multiples`, that together whiten `multiple * data + prior`.

    Both matrices are diagonal along the same axes, so every output is whitened exactly at the cost of one.
    The last result is that of `inverse_root`.
    """
    root, is_blunt = inverse_root(data + prior)
    shares, axes = jnp.linalg.eigh(root @ prior @ root.T)
    shares = jnp.clip(shares, 0, 1)
    curvature = multiples[:, None] * (1 - shares) + shares
    return axes.T @ root, jax.lax.rsqrt(jnp.maximum(curvature, 100 * jnp.finfo(data.dtype).eps)), is_blunt


def _inverse(lower: Array) -> Array:
    """Of a triangular matrix, by halves: one solve against the identity would spend most of its time on zeros."""
    half = len(lower) // 2
    first, second = (
        jax.scipy.linalg.solve_triangular(part, jnp.eye(len(part), dtype=part.dtype), lower=True)
        for part in (lower[:half, :half], lower[half:, half:])
    )
    return jnp.block([[first, jnp.zeros_like(lower[:half, half:])], [-second @ lower[half:, :half] @ first, second]])
