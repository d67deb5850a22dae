"""Coordinates in which the curvature is the identity.

Forming a Hessian in raw coordinates squares the condition number. Here each Hessian is measured along the
axes that whitened the last one, so it is near the identity, and the whole is as accurate as a QR factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, epsilon, working_dtype

_ALWAYS_ALIGN_UP_TO = 24


class Geometry(NamedTuple):
    basis: Array  # (P, P); each column is an axis, one standard deviation long
    root: Array  # its inverse: root.T @ root is the Hessian, with any negative eigenvalue flipped
    metric: Array  # (P,) the largest sensitivity seen in each coordinate, which makes lengths free of units
    lengths: Array  # (P,) of the axes in that metric; 1 for independent coordinates, huge where flat


def flat_length() -> float:
    """An axis this long has no curvature that rounding could not have made."""
    return epsilon() ** -0.75


def is_flat(geometry: Geometry) -> Array:
    return geometry.lengths > 0.5 * flat_length()


def sensitivities(geometry: Geometry) -> Array:
    """The root of the Hessian's diagonal."""
    return (geometry.root**2).sum(axis=0) ** 0.5


def identity(size: int) -> Geometry:
    eye = np.eye(size, dtype=working_dtype())
    return Geometry(eye, eye, np.zeros(size, eye.dtype), np.zeros(size, eye.dtype))


def forgotten(geometry: Geometry) -> Geometry:
    """The same axes, with a metric that the next measurement will replace."""
    number = working_dtype().type
    return geometry._replace(metric=(geometry.metric > 0).astype(number) * np.finfo(number).tiny)


def refit(old: Geometry, curvature: Array, align: Array) -> tuple[Geometry, Array]:
    """The geometry of a Hessian measured along `old.basis`, and whether one measurement could resolve it.

    With `align` the axes are also orthogonal in the metric, which makes a damped step an exact trust-region
    step. That takes two eigendecompositions, so large problems skip it while Newton steps go well.
    """
    curvature = jnp.where(jnp.isfinite(curvature), curvature, 0.0)
    diagonal = jnp.sqrt(jnp.abs(jnp.diag(curvature)))
    # Nothing is magnified past the point where it would be flat anyway.
    scale = jnp.where(diagonal > 0, jnp.maximum(diagonal, old.lengths / flat_length()), 1.0)
    balanced = curvature / scale / scale[:, None]
    root = (diagonal > 0)[:, None] | (balanced != 0).any(axis=0)[:, None]
    root = root * scale[:, None] * old.root
    if len(scale) <= _ALWAYS_ALIGN_UP_TO:
        return _aligned(balanced, root, old)
    lower = jnp.linalg.cholesky(balanced)
    basis = jax.scipy.linalg.solve_triangular(lower, (old.basis / scale).T, lower=True).T
    new_root = lower.T @ root
    metric = jnp.maximum(old.metric, jnp.linalg.norm(new_root, axis=0))
    quick = Geometry(basis, new_root, metric, jnp.linalg.norm(metric[:, None] * basis, axis=0))
    sound = (jnp.diag(lower).min() > epsilon() ** 0.25) & (quick.lengths.max() < epsilon() ** -0.375)
    return jax.lax.cond(sound & ~align, lambda: (quick, jnp.array(True)), lambda: _aligned(balanced, root, old))


def _aligned(balanced: Array, root: Array, old: Geometry) -> tuple[Geometry, Array]:
    values, vectors = jnp.linalg.eigh(balanced)
    floor = 1000 * epsilon() * jnp.maximum(jnp.abs(values).max(), 1.0)
    root = jnp.sqrt(jnp.maximum(jnp.abs(values), floor))[:, None] * (vectors.T @ root)
    seen = jnp.linalg.norm(root, axis=0)
    # A coordinate that nothing depends on still picks up the token curvature of the flat axes.
    metric = jnp.maximum(
        old.metric, jnp.where((old.metric > 0) | (seen > 10 * old.lengths.max() / flat_length() ** 2), seen, 0)
    )
    usable = jnp.where(metric > 0, metric, 1.0)
    _, singular, axes = jnp.linalg.svd(root / usable)
    singular = jnp.maximum(singular, 1 / flat_length())
    geometry = Geometry(axes.T / singular / usable[:, None], singular[:, None] * axes * usable, metric, 1 / singular)
    return geometry, (jnp.abs(values).min() > floor) & (jnp.abs(balanced).max() < 2)
