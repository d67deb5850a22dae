"""`fit_laplace`: a Gaussian around the mode, and a check on how far it can be trusted."""

import dataclasses
import math
import warnings
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import optax

from mapml.arrays import Array, Params, cast, host_random, lengthened, to_host, working_dtype
from mapml.data import check_count
from mapml.errors import FitWarning, InputError, listing
from mapml.estimation import blocks, offsets, rounding, uncertainty
from mapml.estimation.modes import Options, describe, find_mode
from mapml.estimation.search import Search
from mapml.estimation.training import outcome_at
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.arrowhead import is_grouped
from mapml.objective.density import Objective
from mapml.objective.distributions import is_kinked, unwrapped
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.matching import is_hierarchical
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.posterior.diagnostics import pareto_k
from mapml.posterior.frame import Frame, at_mode, check_room, posterior_problem, read_out, standard_normal
from mapml.posterior.structured import TITLES, Gaussian, all_layers, around, curvature_for
from mapml.progress import progress_bar
from mapml.results.fit import Fit
from mapml.results.posterior import POOR_ABOVE, Posterior
from mapml.status import Status

_CELLS_PER_BATCH = 1 << 20
_DRAWS, _FEWEST_DRAWS = 1000, 100
_BYTES_OF_DRAWS = 1 << 28
_FIRST_CHECK = 200  # draws
_ALL_BUT_EXACT, _LIGHT_TAIL = 0.2, 0.5  # the spread of the log ratios, and their Pareto k


def fit_laplace(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    draws: int | None = None,
    curvature: str | None = None,
    fit: Fit | None = None,
    optimizer: optax.GradientTransformation | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
) -> Posterior:
    """A Gaussian approximation to the posterior, in unconstrained coordinates with the Jacobian included.

    Args:
        draws: 1,000 by default, or as many as fit in 256 MB. Up to 1,000 parameters they are quasi-random, with
            exactly the Gaussian's mean and covariance, so they give its summaries far more closely.
        curvature: "dense", "kronecker" or "last_layer". By default dense up to 1,000 parameters, and above that the
            last layer of a ConvNet or a classifying network, and Kronecker factors for all else. A custom function
            stays dense up to 5,000. `method` says which.
        fit: a `Fit` of this function to centre on, instead of finding the mode again.

    The other arguments are those of `fit_map`. Networks and large models take their curvature from the Fisher
    information, and predict through the function linearised at the mode.

    A `FitWarning` says if there is no mode (`converged` is then false), or if the approximation is poor
    (`pareto_k` above 0.7). Raises `InputError` for a prior with a kink.

    >>> from mapml import Model, functions, likelihoods
    >>> model = Model(functions.linear(), likelihoods.gaussian(sigma=1))
    >>> print(fit_laplace(model, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).std["coef"].round(4))
    [0.3162]
    """
    check_count("draws", _DRAWS if draws is None else draws, 1)
    options = Options(progress, key, optimizer=optimizer, batch_size=batch_size, epochs=epochs)
    with posterior_problem(model, x, y, weights, dtype, options.in_batches, fit is not None) as problem:
        check_smooth(problem)
        check_room(problem, draws or _FEWEST_DRAWS, copies=4)
        kind, is_given = curvature_for(problem, curvature), fit is not None or optimizer or options.in_batches
        has_hessian = problem.space.size <= DENSE_UP_TO or is_grouped(problem)
        if kind == "dense" and has_hessian and not (is_given or networks_in(problem.model)):
            posterior, warn = _by_hessian(problem, options, draws or _DRAWS)
        else:
            fitting = np.clip(_BYTES_OF_DRAWS // (problem.space.size * working_dtype().itemsize), _FEWEST_DRAWS, _DRAWS)
            posterior, warn = _by_fisher(problem, options, fit, kind, draws or int(fitting), curvature is None)
    if warn:
        warnings.warn(posterior.message, FitWarning, stacklevel=2)
    params, form = offsets.put_back(posterior.draws, posterior.form, problem.level)
    return dataclasses.replace(posterior, draws=params, form=form)


class Centre(NamedTuple):
    params: Params
    converged: bool
    message: str
    warn: bool
    undetermined: Array = np.False_


def centre_of(problem: Problem, options: Options, fit: Fit | None) -> Centre:
    """The mode, or the user's `fit` in its place."""
    if fit is None:
        if options.optimizer is not None and problem.is_linear:  # It is promised the user's own parameters.
            problem = pose(problem.model, problem.data, with_prior=True, plain=True).over_coordinates()
        attempt = find_mode(problem, options)[0]
        mode = attempt.outcome
        flat = problem.space.entries(mode.suspects) if mode.status == Status.NOT_IDENTIFIED else np.False_
        params = uncertainty.estimates(problem, mode).params
        return Centre(params, bool(mode.status <= Status.EXACT_FIT), *describe(problem, attempt, None, options), flat)
    if options.in_batches or options.optimizer is not None:
        raise InputError("fit is already trained, so optimizer, batch_size and epochs have nothing to do. Give either.")
    if not isinstance(fit, Fit) or jax.tree.map(np.shape, fit.params) != jax.tree.map(np.shape, problem.params):
        raise InputError("fit must be a Fit with this model's parameters, as fit_map(model, x, y) returns.")
    if getattr(fit.model.likelihood, "classes", None) != getattr(problem.model.likelihood, "classes", None):
        raise InputError("fit was made with other classes than y has. Pass fit.model as the model.")
    return Centre(cast(fit.params), bool(fit.converged), fit.message, False)


def _by_hessian(problem: Problem, options: Options, draws: int) -> tuple[Posterior, bool]:
    attempt = find_mode(problem, options)[0]
    if attempt.outcome.axes is None:
        in_full = blocks.solve(Search(problem, options.max_steps), attempt.outcome.vector, None, in_full=True)
        attempt = attempt._replace(outcome=in_full)
    mode, converged = attempt.outcome, bool(attempt.outcome.status <= Status.EXACT_FIT)
    frame = at_mode(problem, mode)
    positions = standard_normal(draws, frame.dimensions, host_random(options.key))
    vectors = cast(frame.vector(positions))
    undetermined, k, evidence = np.False_, math.nan, None
    if mode.status == Status.CONVERGED:
        k = _checked(problem, positions, vectors, options.progress)
        evidence = _log_evidence(problem, _log_volume(problem, frame) - mode.value) if _is_proper(problem) else None
    else:
        undetermined = uncertainty.uncertainty(problem, mode, uncertainty.estimates(problem, mode)).undetermined
    message, warn = describe(problem, attempt, undetermined, options)
    if k > POOR_ABOVE:
        message, warn = f"The posterior is far from Gaussian (Pareto k {k:.2f}), so use sample_posterior.", True
    if fault := rounding.fault(problem, mode):
        message, warn, converged = fault, True, False
    verdict = "Laplace (dense)", converged, message, undetermined
    params, form = read_out(problem, vectors[None])
    return Posterior(params, form, *verdict, pareto_k=k, log_evidence=evidence), warn


def _by_fisher(
    problem: Problem, options: Options, fit: Fit | None, kind: str, draws: int, is_default: bool
) -> tuple[Posterior, bool]:
    centre = centre_of(problem, options, fit)
    vouch, evidence = is_default and centre.converged, None
    gaussian, kind, misfit = around(problem, centre.params, kind, options.key, options.progress, vouch)
    centre = centre._replace(converged=False, message=misfit, warn=True) if misfit else centre
    if not centre.warn and _is_proper(problem):
        whole = gaussian  # The evidence integrates over every layer, whichever ones the predictions do.
        if kind == "last_layer":
            whole = Gaussian(problem, centre.params, all_layers(problem), options.key, options.progress)
        peak = outcome_at(problem, problem.space.encode(centre.params, problem.regions), Status.CONVERGED).value
        evidence = _log_evidence(problem, whole.log_volume() - float(peak))
    verdict = f"Laplace ({TITLES[kind]})", centre.converged, centre.message, centre.undetermined
    params, form = gaussian.drawn(draws)
    return Posterior(params, form, *verdict, pareto_k=math.nan, log_evidence=evidence), centre.warn


def check_smooth(problem: Problem) -> None:
    slots = problem.space.slots
    if kinked := [
        slot.label for slot, prior in zip(slots, problem.priors, strict=True) if slot.size and is_kinked(prior)
    ]:
        raise InputError(
            f"The prior on {listing(kinked)} has a kink, where there is no curvature for a Gaussian to match. "
            "Use sample_posterior (NUTS)."
        )


def _checked(problem: Problem, positions: Array, vectors: Array, progress: bool | None) -> float:
    """Pareto k. Each draw costs a pass over the rows, so the first few decide if they leave no doubt."""
    objective, ratios = problem.objective, np.zeros(0)
    size = int(np.clip(_CELLS_PER_BATCH // (objective.rows.block * problem.data.y[0].size), 1, _FIRST_CHECK))
    with progress_bar(progress, "checking", "draws", len(vectors)) as advance:
        for first in range(0, len(vectors), size):
            some = positions[first : first + size]
            values = to_host(objective.awaited(_values, objective, lengthened(vectors[first : first + size], size)))
            ratios = np.append(ratios, (some**2).sum(axis=1) / 2 - values[: len(some)])
            advance(len(some))
            if first < _FIRST_CHECK <= len(ratios) and ratios.std() < _ALL_BUT_EXACT and pareto_k(ratios) < _LIGHT_TAIL:
                break
    return pareto_k(ratios)


@jax.jit
def _values(objective: Objective, vectors: Array) -> Array:
    return jax.vmap(lambda vector: objective(vector)[0])(vectors)


def _log_volume(problem: Problem, frame: Frame) -> float:
    """Of the Gaussian in the user's coordinates, were its peak 1."""
    space, log_volume = problem.space, frame.log_volume(problem.free)
    if space.design is not None:
        log_volume += space.design.log_volume() * math.prod(space.slots[space.design.coefs[0]].shape[1:])
    return frame.dimensions / 2 * np.log(2 * np.pi) + log_volume


def _is_proper(problem: Problem) -> bool:
    priors = [prior for slot, prior in zip(problem.space.slots, problem.priors, strict=True) if slot.size]
    return not any(prior is None or isinstance(unwrapped(prior), dist.ImproperUniform) for prior in priors)


def _log_evidence(problem: Problem, log_mass: float) -> float:
    """From the log of the Gaussian's volume times the density at its peak."""
    space, held = problem.space, 0.0
    for slot, prior, fixed, value in zip(
        space.slots, problem.priors, space.fixed, jax.tree.leaves(problem.params), strict=True
    ):
        if prior is not None and fixed is not None and not is_hierarchical(problem.model.prior[slot.path[0]]):
            # A value that is held is not integrated over, so its prior density does not belong.
            densities = np.asarray(cast(prior).log_prob(value))
            held += (
                densities[~np.isnan(fixed)].sum()
                if densities.shape == fixed.shape
                else densities.sum() * (not slot.size)
            )
    return float(log_mass - held)
