"""The prior scale that maximises the evidence, for models too large to refit at many scales."""

from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import precision
from mapml.data import prepare
from mapml.errors import InputError, listing, suggestion
from mapml.estimation.modes import Options
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.distributions import unwrapped
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.matching import is_hierarchical
from mapml.objective.parameters import gather
from mapml.posterior.frame import posterior_problem
from mapml.posterior.laplace import centre_of, check_smooth
from mapml.posterior.structured import Gaussian, all_layers, curvature_for

_MOST_ROUNDS, _MOST_NETWORK_ROUNDS = 10, 3
_SETTLED = 0.02  # in the log of the scale
_MOST_CHANGE = np.log(30)  # in one round; further off, the curvature is no guide


def is_structured(model: Model, x: Any, y: Any) -> bool:
    """Whether it is a network, or has too many parameters for a Hessian."""
    with precision():
        model, data = prepare(model, x, y)
        return bool(networks_in(model)) or sum(leaf.start.size for leaf in gather(model, data)[1]) > DENSE_UP_TO


def best_prior_scale(
    model: Model,
    x: Any,
    y: Any,
    name: str,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    curvature: str | None = None,
    fit: Any = None,
    optimizer: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
) -> Model:
    """The model, with every Normal prior on `name` scaled by the factor that maximises the evidence.

    One mode and its curvature give the evidence at every scale, with the likelihood taken as quadratic. The mode
    is then found again, a few times, unless it came from `fit` or minibatches. Other priors may be flat. The other
    arguments are those of `fit_laplace`.
    """
    options, start = Options(progress, key, optimizer=optimizer, batch_size=batch_size, epochs=epochs), None
    most = 1 if fit is not None or options.in_batches else _MOST_NETWORK_ROUNDS if networks_in(model) else _MOST_ROUNDS
    for _ in range(most):
        restarted = model if start is None else model.replace(init=start)
        with posterior_problem(restarted, x, y, weights, dtype, options.in_batches or fit is not None) as problem:
            check_smooth(problem)
            slots = _normal_slots(problem, name)
            start = centre_of(problem, options, fit).params
            kind = curvature_for(problem, curvature or all_layers(problem))
            change = _best_log_factor(Gaussian(problem, start, kind, key, progress), slots, name)
        model = _scaled(model, name, float(np.exp(change)))
        if abs(change) < _SETTLED:
            break
    return model


def _scaled(model: Model, name: str, factor: float) -> Model:
    def scaled(node: Any) -> Any:
        return dist.Normal(node.loc, np.asarray(node.scale) * factor) if type(node) is dist.Normal else node

    prior = jax.tree.map(scaled, model.prior[name], is_leaf=lambda node: type(node) is dist.Normal)
    return model.replace(prior={**model.prior, name: prior})


def _normal_slots(problem: Any, name: str) -> list[int]:
    priors = problem.model.prior
    if name not in priors:
        raise InputError(f"The model has no prior on {name!r}; it has {listing(priors)}.{suggestion(name, priors)}")
    slots = [i for i, s in enumerate(problem.space.slots) if s.path[0] == name and problem.priors[i] is not None]
    is_normal = (type(unwrapped(problem.priors[i])) is dist.Normal and problem.regions[i].everywhere for i in slots)
    if is_hierarchical(priors[name]) or not all(is_normal):
        raise InputError(f'At this size the evidence can tune only a plain Normal prior on {name!r}. Use by="cv".')
    return slots


def _best_log_factor(gaussian: Gaussian, slots: list[int], name: str) -> float:
    from scipy.optimize import minimize_scalar  # slow to import

    problem, slots = gaussian.problem, [i for i in slots if i in gaussian.slots]
    if not slots:
        raise InputError(f"No entry of {name!r} varies in this approximation, so its prior cannot be tuned.")
    own, offsets = ([None if p is None else np.zeros(p.shape) for p in gaussian.pieces] for _ in range(2))
    free = problem.space.split(problem.free)
    for i in slots:
        prior = unwrapped(problem.priors[i])
        own[i], offsets[i] = free[i] / np.asarray(prior.scale, float) ** 2, gaussian.pieces[i] - np.asarray(prior.loc)
    matrices = [(b, g.matrix(own), g.matrix(offsets)) for g, b in zip(gaussian.groups, gaussian.bases, strict=True)]
    total = np.concatenate([precision.ravel() for precision in gaussian.precisions])
    share = np.concatenate([basis.diagonal(weights).ravel() for basis, weights, _ in matrices])[total < np.inf]
    pull = np.concatenate([basis.coordinates(w * offset).ravel() for basis, w, offset in matrices])[total < np.inf]
    squares, total = sum((w * offset**2).sum() for _, w, offset in matrices), total[total < np.inf]
    count = sum(np.count_nonzero(weights) for _, weights, _ in matrices)

    def cost(log_factor: float) -> float:
        """Twice the negative log evidence, up to a constant. The last term is what the mode gains by moving."""
        tighter = np.expm1(-2 * log_factor)
        curvature = total + tighter * share
        return (
            2 * count * log_factor + tighter * squares + np.sum(np.log(curvature) - (tighter * pull) ** 2 / curvature)
        )

    return float(minimize_scalar(cost, bounds=(-_MOST_CHANGE, _MOST_CHANGE), options={"xatol": 1e-3}).x)
