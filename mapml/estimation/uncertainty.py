"""From the end of a search to estimates and their covariance in the user's own parameters."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, cast, namespace, to_host
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome
from mapml.objective.curvature import pushed
from mapml.objective.density import Objective
from mapml.objective.problem import Problem
from mapml.status import Status

_AT_THE_BOUND = 1e4  # a coordinate this far out decodes to its bound exactly


class Estimates(NamedTuple):
    params: Params
    affine: tuple[Array, Array] | None
    log_prior: Array
    lower: Array  # flat, like everything below
    upper: Array
    spread: Array | None  # how each entry moves along each axis of the outcome


class Uncertainty(NamedTuple):
    covariance: Array
    undetermined: Array
    dof: Array  # of t intervals; infinite for Normal ones


def estimates(problem: Problem, outcome: Outcome) -> Estimates:
    without_rows = dataclasses.replace(problem.objective, rows=None, function=None, likelihood=None)  # type: ignore[arg-type]
    axes = outcome.axes
    if axes is not None and problem.is_regression:
        axes = axes * namespace(axes).where(problem.is_noise, 1, _regression_terms(problem, outcome)[0] ** 0.5)[:, None]
    return to_host(_read_out(without_rows, *cast((outcome.vector, outcome.pinned, axes))))


def uncertainty(problem: Problem, outcome: Outcome, found: Estimates) -> Uncertainty:
    xp, spread = namespace(outcome, found), found.spread
    assert spread is not None
    sound = xp.where(outcome.weak, 0, spread)
    covariance = sound @ sound.T
    # A weak axis is enormously long, so it swamps the error of any parameter that has a share in it.
    undetermined = (xp.where(outcome.weak, spread, 0) ** 2).sum(axis=1) > 100 * xp.diag(covariance)
    dof = _regression_terms(problem, outcome)[1] if problem.is_regression else cast(np.inf)
    moves = (spread != 0).any(axis=1)
    free = problem.space.free_entries()
    values = xp.concatenate([leaf.reshape(-1) for leaf in jax.tree.leaves(found.params)])
    on_bound = free & ((values == found.lower) | (values == found.upper) | problem.space.entries(outcome.held))
    at_mode = (outcome.status < Status.STALLED) & ~((outcome.status == Status.NO_OPTIMUM) & outcome.suspects.any())
    infinite = (undetermined | (moves & (dof <= 0))) & at_mode
    unknown = on_bound | (free & ~at_mode)
    covariance = xp.where((infinite | unknown)[:, None] | infinite | unknown, np.nan, covariance)
    return Uncertainty(xp.where(xp.diag(infinite), np.inf, covariance), undetermined, dof)


def _regression_terms(problem: Problem, outcome: Outcome) -> tuple[Array, Array]:
    """N / (N - rank), which turns the ML variance into the unbiased one, and the degrees of freedom."""
    xp, targets = namespace(outcome), outcome.report.sums.targets
    # Compressed rows carry weights that sum to the count only to rounding.
    targets = xp.where(abs(targets - xp.round(targets)) < 1e-6, xp.round(targets), targets)
    spare = targets - diagnosis.signal_rank(problem, problem.free & (outcome.pinned == 0) & ~outcome.held, outcome.weak)
    return xp.where(spare > 0, targets / spare, 1), spare / problem.is_noise.sum()


@jax.jit
def _read_out(objective: Objective, vector: Array, pinned: Array, axes: Array | None) -> Estimates:
    space = objective.space

    def flat(leaves: list[Array]) -> Array:
        return jnp.concatenate(
            [jnp.broadcast_to(a, s.shape).reshape(-1) for a, s in zip(leaves, space.slots, strict=True)]
        )

    decoded = space.decode(vector + _AT_THE_BOUND * pinned)
    lower, upper = (flat([place.limits()[side] for place in decoded.regions]) for side in (0, 1))
    spread = None
    if axes is not None:
        spread = pushed(lambda at: flat(jax.tree.leaves(space.decode(at).params)), (vector,), axes.T)[1].T
    return Estimates(
        decoded.params, space.affine(decoded), objective.log_prior(space.decode(vector)), lower, upper, spread
    )
