"""From the end of a search to estimates and their covariance in the user's own parameters."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, cast, namespace, to_host
from mapml.compiling import compiled
from mapml.estimation.search import Outcome
from mapml.objective.curvature import pushed
from mapml.objective.density import Objective
from mapml.objective.distributions import is_kinked
from mapml.objective.kinks import kink_of
from mapml.objective.problem import Problem
from mapml.objective.rows import concatenated
from mapml.passes import take
from mapml.results.form import flatten
from mapml.status import Status

_CELLS_AT_ONCE = 1 << 17
AT_THE_BOUND = 1e4  # a coordinate this far out decodes to its bound exactly


class Estimates(NamedTuple):
    params: Params
    affine: tuple[Array, Array] | None
    log_prior: Array
    lower: Array  # flat, like everything below
    upper: Array
    spread: Array | None  # how each entry moves along each axis of the outcome


class Uncertainty(NamedTuple):
    covariance: Array | None  # None if the axes are too few to give it
    variances: Array
    undetermined: Array
    dof: Array  # of t intervals; infinite for Normal ones


def estimates(problem: Problem, outcome: Outcome, priors_vary: bool = False) -> Estimates:
    """Here and below, `outcome` may be a batch. With `priors_vary`, the objective's priors have its leading axis."""
    without_rows = problem.objective.without_rows()
    axes = outcome.axes
    if axes is not None and problem.is_regression:
        xp, inflation = namespace(axes), _regression_terms(problem, outcome)[0]
        axes = axes * xp.where(problem.is_noise, 1, inflation[..., None] ** 0.5)[..., None]
    arguments = cast((outcome.vector, outcome.pinned, outcome.held + 0 * outcome.pinned, axes))
    if outcome.vector.ndim == 1:
        return to_host(_read_out(without_rows, *arguments))
    own = without_rows.priors if priors_vary else None
    count, size = (
        len(outcome.vector),
        int(np.clip(_CELLS_AT_ONCE / np.size(outcome.vector[0] if axes is None else axes[0]), 1, 1024)),
    )
    shared = dataclasses.replace(without_rows, priors=()) if priors_vary else without_rows
    groups = (take((own, *arguments), np.arange(first, first + size) % count) for first in range(0, count, size))
    return take(concatenated([_read_many(shared, *group) for group in groups]), slice(count))


def uncertainty(problem: Problem, outcome: Outcome, found: Estimates) -> Uncertainty:
    xp, spread = namespace(outcome, found), found.spread
    assert spread is not None
    weak, status = outcome.weak[..., None, :], xp.asarray(outcome.status)[..., None]
    sound = xp.where(weak, 0, spread)
    variances = (sound**2).sum(axis=-1)
    # A weak axis is enormously long, so it swamps the error of any parameter that has a share in it.
    undetermined = (xp.where(weak, spread, 0) ** 2).sum(axis=-1) > 100 * variances
    dof = _regression_terms(problem, outcome)[1] if problem.is_regression else cast(np.inf)
    moves = (spread != 0).any(axis=-1)
    free, values = problem.space.free_entries(), flatten(found.params, outcome.vector.ndim - 1)
    on_corner = free & ((values == found.lower) | (values == found.upper) | problem.space.entries(outcome.held))
    collapsed = (status == Status.NO_OPTIMUM) & outcome.suspects.any(axis=-1, keepdims=True)
    at_mode = (status < Status.STALLED) & ~collapsed
    infinite = (undetermined | (moves & (xp.asarray(dof)[..., None] <= 0))) & at_mode
    unknown = infinite | on_corner | (free & ~at_mode)
    variances = xp.where(infinite, np.inf, xp.where(unknown, np.nan, variances))
    if spread.shape[-1] < problem.space.size:
        return Uncertainty(None, variances, undetermined, dof)
    covariance = xp.where(unknown[..., None] | unknown[..., None, :], np.nan, sound @ xp.swapaxes(sound, -1, -2))
    on_diagonal = infinite[..., None] & np.eye(values.shape[-1], dtype=bool)
    return Uncertainty(xp.where(on_diagonal, np.inf, covariance), variances, undetermined, dof)


def _regression_terms(problem: Problem, outcome: Outcome) -> tuple[Array, Array]:
    """N / (N - rank), which turns the ML variance into the unbiased one, and the degrees of freedom."""
    xp, targets = namespace(outcome), outcome.report.sums.targets
    # Compressed rows carry weights that sum to the count only to rounding.
    targets = xp.where(abs(targets - xp.round(targets)) < 1e-6, xp.round(targets), targets)
    used = problem.free & ~problem.is_noise & (outcome.pinned == 0) & ~outcome.held
    spare = targets - used.sum(axis=-1) + outcome.weak.sum(axis=-1)
    return xp.where(spare > 0, targets / spare, 1), spare / problem.is_noise.sum()


@jax.jit
def _read_many(objective: Objective, priors: Any, *members: Array) -> Estimates:
    def one(own: Any, *member: Array) -> Estimates:
        return _read_out(objective if own is None else dataclasses.replace(objective, priors=own), *member)

    return jax.vmap(one)(priors, *members)


@compiled()
def _read_out(objective: Objective, vector: Array, pinned: Array, held: Array, axes: Array | None) -> Estimates:
    space = objective.space

    def flat(leaves: list[Array]) -> Array:
        return jnp.concatenate(
            [jnp.broadcast_to(a, s.shape).reshape(-1) for a, s in zip(leaves, space.slots, strict=True)]
        )

    decoded = space.decode(vector + AT_THE_BOUND * pinned)
    lower, upper = (flat([place.limits()[side] for place in decoded.regions]) for side in (0, 1))
    spread = None
    if axes is not None:
        spread = pushed(lambda at: flat(jax.tree.leaves(space.decode(at).params)), (vector,), axes.T)[1].T
    leaves = jax.tree.leaves(decoded.params)
    for i, prior in objective.distributions(decoded.params).items():
        # The map that keeps to bounds rounds, and would leave a value on a kink a hair off it.
        if is_kinked(prior) and (bounds := decoded.regions[i].bounds) and space.slots[i].free_shape == leaves[i].shape:
            on_kink = jnp.asarray(space.split(held)[i], bool) & (leaves[i] != bounds[0]) & (leaves[i] != bounds[1])
            leaves[i] = jnp.where(on_kink, kink_of(prior).loc, leaves[i])
    return Estimates(
        space.structure.unflatten(leaves),
        space.affine(decoded),
        objective.log_prior(space.decode(vector)),
        lower,
        upper,
        spread,
    )
