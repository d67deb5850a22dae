"""The same model with another scale for one of its priors."""

from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, to_host
from mapml.data import array, fits_within, numbers
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model
from mapml.objective.distributions import is_distribution

_TRUNCATED = (dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution, dist.TwoSidedTruncatedDistribution)


def checked_scales(scales: Any) -> np.ndarray:
    scales = np.asarray(numbers("scales", array("scales", scales)), float)
    if not (scales > 0).all():
        raise InputError(f"scales must be positive, but one is {scales.min():g}.")
    return scales


def with_scale(model: Model, name: str, scale: Array) -> Model:
    """Every prior on `name` gets `scale`."""
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a mapml.Model, not {type(model).__name__}.")
    if name not in model.prior:
        hint = suggestion(name, model.prior) or f" Give it one, such as prior={{{name!r}: dist.Normal(0, 1)}}."
        raise InputError(f"The model has no prior on {name!r}; it has priors on: {listing(model.prior)}.{hint}")

    def rescaled(prior: Any) -> Any:
        if (found := _rescaled(prior, scale)) is None:
            kind = type(prior).__name__ if is_distribution(prior) else "callable"
            raise InputError(
                f"The prior on {name!r} is a {kind}, which has no scale to replace. Use one that has, such as "
                "dist.Normal or dist.Laplace, or pass a dict of models to cross_validate."
            )
        return found

    return model.replace(
        prior={**model.prior, name: jax.tree.map(rescaled, model.prior[name], is_leaf=is_distribution)}
    )


def scales_of(prior: Any) -> list[Array]:
    """Those of a prior, or of a tree of them."""
    found = (_scale_of(node) for node in jax.tree.leaves(prior, is_leaf=is_distribution))
    return [np.asarray(scale) for scale in found if scale is not None]


def differ_only_in_scales(one: Model, other: Model) -> bool:
    def unscaled(model: Model) -> Any:
        prior = jax.tree.map(lambda p: _rescaled(p, 1.0) or p, dict(model.prior), is_leaf=is_distribution)
        return jax.tree.flatten(model.replace(prior=prior))

    (leaves, structure), (other_leaves, other_structure) = unscaled(one), unscaled(other)
    return structure == other_structure and all(
        np.array_equal(a, b, equal_nan=True) for a, b in zip(leaves, other_leaves, strict=True)
    )


def _scale_of(prior: Any) -> Array | None:
    if isinstance(prior, (dist.Independent, dist.ExpandedDistribution, *_TRUNCATED)):
        return _scale_of(prior.base_dist)
    if isinstance(prior, dist.Exponential):
        return 1 / np.asarray(prior.rate)
    # A Pareto's scale is the edge of its support.
    has_scale = is_distribution(prior) and "scale" in prior.arg_constraints and not isinstance(prior, dist.Pareto)
    return prior.scale if has_scale else None


def _rescaled(prior: Any, scale: Array) -> Any:
    if (old := _scale_of(prior)) is None:
        return None
    if isinstance(prior, dist.Independent):
        return _rescaled(prior.base_dist, scale).to_event(prior.reinterpreted_batch_ndims)
    if isinstance(prior, dist.ExpandedDistribution):
        return _rescaled(prior.base_dist, scale).expand(prior.batch_shape)
    if isinstance(prior, _TRUNCATED):
        ends = {end: getattr(prior, end, None) for end in ("low", "high")}
        return dist.TruncatedDistribution(_rescaled(prior.base_dist, scale), **ends, validate_args=False)
    if fits_within(np.shape(scale), prior.batch_shape):
        scale = np.broadcast_to(scale, np.broadcast_shapes(np.shape(scale), np.shape(old)))
    changed = {"rate": 1 / scale} if isinstance(prior, dist.Exponential) else {"scale": scale}
    return type(prior)(**(to_host(prior.get_args()) | changed), validate_args=False)
