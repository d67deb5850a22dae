"""The faults peculiar to mixtures: a component that shrinks onto rows it fits exactly, and two that are one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, choose, epsilon, to_host
from mapml.estimation.search import Outcome
from mapml.mixtures import GaussianMixture
from mapml.objective.density import Objective
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.status import Status

_NEAR_THE_FLOOR = 10.0


class Census(NamedTuple):
    """Sums over the rows, for each component."""

    rows: Array  # its share of them
    collapsed: Array  # rows that it holds at a vanishing scale
    collapsed_targets: Array
    gaps: Array  # (K, K): how far its log density lies from each other's

    @property
    def twins(self) -> Array:
        return (self.gaps < epsilon() ** 0.5 * self.rows.sum()) & ~np.eye(len(self.rows), dtype=bool)


def is_mixture(problem: Problem) -> bool:
    return isinstance(problem.model.likelihood, GaussianMixture)


def census(problem: Problem, vector: Array) -> Census:
    return to_host(_census(problem.objective, cast(vector)))


def checked(problem: Problem, outcome: Outcome) -> Outcome:
    """The outcome, with a status that allows for the faults of a mixture."""
    if not is_mixture(problem):
        return outcome
    found = census(problem, outcome.vector)
    merged = found.twins.any() & (outcome.status == Status.CONVERGED)
    status = choose(merged, np.int32(Status.NOT_IDENTIFIED), outcome.status)
    collapsed = found.collapsed.any() & (outcome.value < np.inf)
    return outcome._replace(status=choose(collapsed, np.int32(Status.NO_OPTIMUM), status))


def describe(problem: Problem, outcome: Outcome) -> str | None:
    """What went wrong, if it is a fault peculiar to mixtures."""
    likelihood = problem.model.likelihood
    if not isinstance(likelihood, GaussianMixture) or outcome.status not in (Status.NO_OPTIMUM, Status.NOT_IDENTIFIED):
        return None
    found = census(problem, outcome.vector)
    if outcome.status == Status.NOT_IDENTIFIED:
        if not found.twins.any():
            return None
        first, second = np.argwhere(found.twins)[0]
        return f"Components {first} and {second} are identical. Use fewer components, or start them apart with init."
    rows, targets = found.collapsed, found.collapsed_targets
    if not rows.any():
        return (
            "No optimum exists: the fit keeps improving as the mixture's parameters run off to infinity, as when a "
            "component is not needed or x alone decides its weight. Use fewer components, or give the parameters a "
            "prior and use fit_map."
        )
    worst = rows.argmax()
    return (
        f"No optimum exists: component {worst} collapsed onto {rows[worst]:g} row{'s' * int(rows[worst] != 1)} "
        f"around y = {_shown(targets[worst] / rows[worst], 6)}, and the density grows without limit as its scale "
        f"shrinks. Only the floor of {_shown(likelihood.floor, 2)}, set by the spread of y, holds it. Use fewer "
        "components, or a prior on the parameters behind the log scales. If y is rounded, add noise of that size."
    )


def _shown(values: Array, digits: int) -> str:
    text = ", ".join(f"{value:.{digits}g}" for value in values[:4]) + ", ..." * (len(values) > 4)
    return text if len(values) == 1 else f"({text})"


@jax.jit
def _census(objective: Objective, vector: Array) -> Census:
    decoded, likelihood = objective.space.decode(vector), objective.likelihood

    def of_block(block: Block) -> Census:
        mixture = likelihood(decoded.params, objective.outputs(decoded, block), block.x)
        log_shares, y = mixture.log_shares(block.y), mixture.as_vectors(block.y)[..., None, :]
        shares, own = jax.nn.softmax(log_shares), log_shares - mixture.log_weights
        least = _NEAR_THE_FLOOR * jnp.maximum(likelihood.floor, 8 * epsilon() * abs(y))
        collapsed = (mixture.log_scales < jnp.log(least)).any(axis=-1) & (shares > 0.5 / likelihood.components)
        by_row = Census(shares, collapsed, collapsed[..., None] * y, abs(own[..., None] - own[..., None, :]))
        assert block.weights is not None
        counts = jnp.broadcast_to(block.weights.reshape(-1, *[1] * (shares.ndim - 2)), shares.shape[:-1])
        return jax.tree.map(lambda values: jnp.tensordot(counts, values * 1.0, counts.ndim), by_row)

    return objective.rows.total(of_block)
