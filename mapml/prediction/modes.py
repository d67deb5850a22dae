"""The components of a predicted Gaussian mixture, with a posterior's draws pooled into as many."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from mapml.arrays import Array
from mapml.compiling import compiled
from mapml.mixtures import NormalMixture
from mapml.prediction.mixture import Mixture

_ROUNDS = 4


class Modes(NamedTuple):
    """For each row, K components. A vector of D targets adds a last axis to `means` and `scales`."""

    weights: Array  # (rows, K)
    means: Array
    scales: Array  # standard deviations
    covariances: Array  # (rows, K, D, D); None unless the likelihood correlates targets


@compiled()
def modes(mixture: Mixture) -> Modes:
    first = mixture.component(0)
    found = _of_draw(first)
    if mixture.count > 1:
        found = jax.lax.fori_loop(0, _ROUNDS, lambda _, old: _pooled(mixture, old), found)
    rows = mixture.shape[: len(mixture.shape) - first.event_dim]
    found = jax.tree.map(lambda a: jnp.broadcast_to(a, (*rows, *a.shape[len(first.batch_shape) :])), found)
    return found._replace(means=first.as_targets(found.means), scales=first.as_targets(found.scales))


def _of_draw(draw: NormalMixture) -> Modes:
    return Modes(draw.weights, draw.means, jnp.sqrt(draw.variances), None if draw.shears is None else draw.covariances)


def _pooled(mixture: Mixture, old: Modes) -> Modes:
    """Each draw's components join the nearest of `old`, for draws may number them differently.

    Moments are matched, so the pooled mixture has the mean and variance of the prediction.
    """

    def moments(draw: Array) -> Modes:
        own = _of_draw(mixture.component(draw))
        offsets = own.means[..., None, :] - old.means[..., None, :, :]  # its components, then the pooled ones
        squares, scales = own.scales[..., None, :] ** 2 + offsets**2, old.scales[..., None, :, :]
        nearest = (squares / scales**2 / 2 + jnp.log(scales)).sum(axis=-1).argmin(axis=-1)  # in KL divergence
        shares = (nearest[..., None] == jnp.arange(old.weights.shape[-1])) * own.weights[..., None]
        products = None
        if own.covariances is not None:
            products = own.covariances[..., None, :, :] + offsets[..., None] * offsets[..., None, :]
            products = (shares[..., None, None] * products).sum(axis=-4)
        offsets, squares = ((shares[..., None] * values).sum(axis=-3) for values in (offsets, squares))
        return Modes(shares.sum(axis=-2), offsets, squares, products)

    weights, offsets, squares, products = mixture.average(moments)
    joined, total = weights[..., None] > 0, jnp.where(weights > 0, weights, 1)[..., None]
    shifts = offsets / total
    if products is not None:
        products = products / total[..., None] - shifts[..., None] * shifts[..., None, :]
        products = jnp.where(joined[..., None], products, old.covariances)
    scales = jnp.where(joined, jnp.sqrt(squares / total - shifts**2), old.scales)
    return Modes(weights, old.means + shifts, scales, products)
