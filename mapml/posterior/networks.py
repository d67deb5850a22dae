"""NUTS on a small network. Swapping two units changes no prediction, so chains can agree only on predictions."""

import jax
import numpy as np

from mapml.arrays import Array, cast
from mapml.errors import listing
from mapml.estimation.modes import Options, find_mode
from mapml.networks import networks_in
from mapml.objective.batches import batch_at, in_batches_of
from mapml.objective.density import Objective
from mapml.objective.distributions import row_log_densities
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.objective.scaling import Scales
from mapml.passes import spread_sample
from mapml.posterior.frame import Frame
from mapml.posterior.launch import Launch

_STEPS_TO_START = 300
_ROWS_TO_JUDGE = 32
_SPREAD = 0.1  # of the first frame, in the units of `Scaling`


def launch_network(problem: Problem, chains: int, random: np.random.Generator, progress: bool | None) -> Launch:
    """Each chain starts from a network trained afresh, so that their agreement means something."""
    keys, space, free = random.integers(2**31, size=chains), problem.space, problem.free
    ends = np.stack(
        [find_mode(problem, Options(progress, k, max_steps=_STEPS_TO_START))[0].outcome.vector for k in keys]
    )
    scaling = Scales(problem.model, problem.data, True).scaling(space.slots)
    if space.size <= DENSE_UP_TO:
        axes = _SPREAD * np.stack([space.join(scaling(space.split(step))) for step in np.eye(space.size)[free]], axis=1)
        positions = np.linalg.solve(axes[free], (ends - ends[0])[:, free].T).T
    else:
        axes = _SPREAD * space.join(scaling.units)
        positions = (ends - ends[0]) / axes
    return Launch(cast(Frame(ends[0], axes)), positions, False, np.inf, None, np.False_)


def impropriety(problem: Problem) -> str | None:
    """A hidden unit that saturates or dies costs only so much likelihood, however far its weights go."""
    flat = []
    for path in networks_in(problem.model):
        own = [(s, prior) for s, prior in zip(problem.space.slots, problem.priors, strict=True) if s.path[:-2] == path]
        last_bias = ("biases", sum(slot.path[-2:-1] == ("kernels",) for slot, _ in own) - 1)
        layers = [(slot, prior) for slot, prior in own if slot.path[-2:-1] in (("kernels",), ("biases",))]
        flat += [slot.label for slot, prior in layers if slot.size and prior is None and slot.path[-2:] != last_bias]
    if not flat:
        return None
    return (
        f"The posterior is improper: with no prior on {listing(flat)}, units can drift off for ever. Give both kernels "
        "and biases a prior, such as dist.Normal(0, 1)."
    )


def row_scores(problem: Problem, vectors: Array) -> np.ndarray:
    """By chain and draw, the log density of some rows, which no symmetry of the network changes."""
    count = len(problem.data.y)
    rows = spread_sample(count, _ROWS_TO_JUDGE if problem.parts.is_rowwise() else count)
    objective = in_batches_of(problem, len(rows))
    scores = np.stack([_scores(objective, rows, chain) for chain in cast(vectors)])
    return scores.reshape(*vectors.shape[:2], -1)[..., :_ROWS_TO_JUDGE]


@jax.jit
def _scores(objective: Objective, rows: Array, vectors: Array) -> Array:
    block = batch_at(objective, rows)

    def of_draw(vector: Array) -> Array:
        decoded = objective.space.decode(vector)
        distribution = objective.likelihood(decoded.params, objective.outputs(decoded, block), block.x)
        return row_log_densities(distribution, block.y)

    return jax.lax.map(of_draw, vectors)
