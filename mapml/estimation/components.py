"""The faults peculiar to mixtures: a component that shrinks onto rows it fits exactly, and two that are one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, choose, epsilon, is_traced, to_host
from mapml.estimation.search import Outcome
from mapml.mixtures import GaussianMixture, as_table
from mapml.networks import networks_in
from mapml.objective.density import Objective
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.passes import spread_sample
from mapml.status import Status

_NEAR_THE_FLOOR = 4.0
_NARROW = 0.03  # of the targets' spread
_LEAST_TIED = 10


class Census(NamedTuple):
    """Sums over the rows, for each component."""

    rows: Array  # its share of them
    collapsed: Array  # rows that it holds at a vanishing scale
    narrow: Array  # rows that it holds at a small scale
    tied: Array  # those of them that have the commonest value of a target
    targets: Array  # of the collapsed rows and of the tied ones
    gaps: Array  # (K, K): how far its log density lies from each other's

    @property
    def on_ties(self) -> Array:
        """The rows of each component that is narrow around one repeated value."""
        return self.tied * ((self.tied >= _LEAST_TIED) & (self.tied > 0.9 * self.narrow))

    @property
    def twins(self) -> Array:
        return (self.gaps < epsilon() ** 0.5 * self.rows.sum()) & ~np.eye(len(self.rows), dtype=bool)


def is_mixture(problem: Problem) -> bool:
    return isinstance(problem.model.likelihood, GaussianMixture)


def census(problem: Problem, vector: Array) -> Census:
    return to_host(_census(problem.objective, *cast((vector, _commonest(problem.data.y)))))


def checked(problem: Problem, outcome: Outcome) -> Outcome:
    """The outcome, with a status that allows for the faults of a mixture."""
    if not is_mixture(problem):
        return outcome
    found = census(problem, outcome.vector)
    merged = found.twins.any() & (outcome.status == Status.CONVERGED)
    status = choose(merged, np.int32(Status.NOT_IDENTIFIED), outcome.status)
    # A network or a minibatch run shrinks a scale too slowly to reach the floor.
    is_rough = (outcome.status == Status.EPOCHS_DONE) | bool(networks_in(problem.model))
    collapsed = (found.collapsed.any() | (is_rough & found.on_ties.any())) & (outcome.value < np.inf)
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
    rows = np.maximum(found.collapsed, found.on_ties)
    if not rows.any():
        return (
            "No optimum exists: the fit keeps improving as the mixture's parameters run off to infinity, as when a "
            "component is not needed or x alone decides its weight. Use fewer components, or give the parameters a "
            "prior and use fit_map."
        )
    worst = rows.argmax()
    place = found.targets[worst] / (found.collapsed + found.tied)[worst]
    return (
        f"No optimum exists: component {worst} collapsed onto {rows[worst]:g} row{'s' * int(rows[worst] != 1)} "
        f"around y = {_shown(place, 6)}, and the density grows without limit as its scale shrinks. Only a floor of "
        f"{_shown(likelihood.floor(), 2)}, set by the spread of y, would stop it. Use fewer components, or a prior on "
        "the parameters behind the log scales. If y is rounded, add noise of that size."
    ) + " A network that is stopped early, with epochs, seldom gets this far." * bool(networks_in(problem.model))


def _commonest(y: Array) -> Array:
    table = as_table(y[spread_sample(len(y), 2048)])
    if is_traced(table):
        return np.full(table.shape[1], np.nan)
    tallies = (np.unique(column, return_counts=True) for column in table[spread_sample(len(table), 2048)].T)
    return np.array([values[counts.argmax()] for values, counts in tallies])


def _shown(values: Array, digits: int) -> str:
    text = ", ".join(f"{value:.{digits}g}" for value in values[:4]) + ", ..." * (len(values) > 4)
    return text if len(values) == 1 else f"({text})"


@jax.jit
def _census(objective: Objective, vector: Array, commonest: Array) -> Census:
    decoded, likelihood = objective.space.decode(vector), objective.likelihood

    def of_block(block: Block) -> Census:
        mixture = likelihood(decoded.params, objective.outputs(decoded, block), block.x)
        log_shares, y = mixture.log_shares(block.y), mixture.as_vectors(block.y)[..., None, :]
        shares, own = jax.nn.softmax(log_shares), log_shares - mixture.log_weights
        least = _NEAR_THE_FLOOR * jnp.maximum(likelihood.floor(), 8 * epsilon() * abs(y))
        held, small = shares > 0.5 / likelihood.components, mixture.log_scales < jnp.log(_NARROW * likelihood.spread)
        collapsed = held & (mixture.log_scales < jnp.log(least)).any(axis=-1)
        narrow, tied = held & small.any(axis=-1), held & (small & (y == commonest)).any(axis=-1)
        targets = (1.0 * collapsed + tied)[..., None] * y
        by_row = Census(shares, collapsed, narrow, tied, targets, abs(own[..., None] - own[..., None, :]))
        assert block.weights is not None
        counts = jnp.broadcast_to(block.weights.reshape(-1, *[1] * (shares.ndim - 2)), shares.shape[:-1])
        return jax.tree.map(lambda values: jnp.tensordot(counts, values * 1.0, counts.ndim), by_row)

    return objective.rows.total(of_block)
