"""`fit_laplace`: a Gaussian around the mode, and a check on how far it can be trusted."""

import math
import warnings
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist
import scipy.special

from mapml.arrays import Array, cast, host_random, precision
from mapml.data import check_count
from mapml.errors import FitWarning, InputError, listing
from mapml.estimation import messages, uncertainty
from mapml.estimation.modes import Options, find_mode
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.density import Objective
from mapml.objective.distributions import is_kinked, unwrapped
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.matching import is_hierarchical
from mapml.objective.problem import Problem
from mapml.posterior.diagnostics import pareto_k
from mapml.posterior.frame import Frame, at_mode, posterior_problem, read_out
from mapml.progress import progress_bar
from mapml.results.posterior import POOR_ABOVE, Posterior
from mapml.status import Status

_CELLS_PER_BATCH = 1 << 20


def fit_laplace(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    draws: int = 1000,
) -> Posterior:
    """A Gaussian approximation to the posterior, in unconstrained coordinates with the Jacobian included.

    The other arguments are those of `fit_map`. The draws are quasi-random, with exactly the Gaussian's mean
    and covariance, so they give its summaries far more closely than independent ones would.

    A `FitWarning` says if there is no mode (`converged` is then false), or if the approximation is poor
    (`pareto_k` above 0.7). Raises `InputError` for a prior with a kink, or over 1,000 parameters.

    >>> from mapml import Model, functions, likelihoods
    >>> model = Model(functions.linear(), likelihoods.gaussian(sigma=1))
    >>> print(fit_laplace(model, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).std["coef"].round(4))
    [0.3162]
    """
    check_count("draws", draws, 1)
    with precision(dtype):
        random, problem = host_random(key), posterior_problem(model, x, y, weights)
        _check_suitable(problem)
        attempt = find_mode(problem, Options(progress))[0]
        mode, converged = attempt.outcome, bool(attempt.outcome.status <= Status.EXACT_FIT)
        frame = at_mode(problem, mode)
        positions = _standard_normal(draws, frame.dimensions, random)
        vectors = cast(frame.vector(positions))
        undetermined, k, evidence = np.False_, math.nan, None
        if mode.status == Status.CONVERGED:
            k = pareto_k((positions**2).sum(axis=1) / 2 - _objective_at(problem, vectors, progress))
            evidence = _log_evidence(problem, mode, frame)
        else:
            undetermined = uncertainty.uncertainty(problem, mode, uncertainty.estimates(problem, mode)).undetermined
        message, warn = messages.describe(problem, mode, attempt.steps, undetermined, False)
        params, form = read_out(problem, vectors[None])
    if k > POOR_ABOVE:
        message, warn = f"The posterior is far from Gaussian (Pareto k {k:.2f}), so use sample_posterior.", True
    if warn:
        warnings.warn(message, FitWarning, stacklevel=2)
    return Posterior(
        params, form, "Laplace (dense)", converged, message, undetermined, pareto_k=k, log_evidence=evidence
    )


def _check_suitable(problem: Problem) -> None:
    slots = problem.space.slots
    if kinked := [
        slot.label for slot, prior in zip(slots, problem.priors, strict=True) if slot.size and is_kinked(prior)
    ]:
        raise InputError(
            f"The prior on {listing(kinked)} has a kink, where there is no curvature for a Gaussian to match. "
            "Use sample_posterior (NUTS)."
        )
    if problem.space.size > DENSE_UP_TO:
        raise InputError(
            f"fit_laplace takes up to {DENSE_UP_TO:,} parameters, and this model has {problem.space.size:,}. "
            "Use sample_posterior, or fix some of them."
        )


def _standard_normal(count: int, dimensions: int, random: np.random.Generator) -> np.ndarray:
    from scipy.stats import qmc  # slow to import

    points = qmc.Sobol(dimensions, bits=52, seed=random).random_base2(math.ceil(math.log2(count)))[:count]
    positions = random.permutation(scipy.special.ndtri(points))
    if count < 4 * dimensions:
        return positions
    positions -= positions.mean(axis=0)
    values, vectors = np.linalg.eigh(positions.T @ positions / count)
    return positions @ (vectors / np.sqrt(values)) @ vectors.T


def _objective_at(problem: Problem, vectors: Array, progress: bool | None) -> np.ndarray:
    size = int(np.clip(_CELLS_PER_BATCH // (problem.objective.rows.block * problem.data.y[0].size), 1, 250))
    batches = np.resize(vectors, (-(-len(vectors) // size), size, vectors.shape[1]))
    values = []
    with progress_bar(progress, "checking", "draws", batches.shape[0] * size) as advance:
        for batch in batches:
            values.append(np.asarray(_values(problem.objective, batch)))
            advance(size)
    return np.concatenate(values)[: len(vectors)]


@jax.jit
def _values(objective: Objective, vectors: Array) -> Array:
    return jax.vmap(lambda vector: objective(vector)[0])(vectors)


def _log_evidence(problem: Problem, mode: Outcome, frame: Frame) -> float | None:
    """The log of the Gaussian's volume times the density at its peak. None unless every prior integrates to 1."""
    space, held = problem.space, 0.0
    for slot, prior, fixed, value in zip(
        space.slots, problem.priors, space.fixed, jax.tree.leaves(problem.params), strict=True
    ):
        if slot.size and (prior is None or isinstance(unwrapped(prior), dist.ImproperUniform)):
            return None
        if prior is not None and fixed is not None and not is_hierarchical(problem.model.prior[slot.path[0]]):
            # A value that is held is not integrated over, so its prior density does not belong.
            densities = np.asarray(cast(prior).log_prob(value))
            held += (
                densities[~np.isnan(fixed)].sum()
                if densities.shape == fixed.shape
                else densities.sum() * (not slot.size)
            )
    log_volume = frame.log_volume(problem.free)
    if space.design is not None:
        log_volume += space.design.log_volume() * math.prod(space.slots[space.design.coefs[0]].shape[1:])
    return float(frame.dimensions / 2 * np.log(2 * np.pi) + log_volume - mode.value - held)
