"""`fit_path`: one model, many scales of a prior."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mapml.arrays import cast
from mapml.data import prepare
from mapml.estimation import abreast, homotopy, warm
from mapml.estimation.assembly import assemble
from mapml.estimation.fitting import fit_map
from mapml.estimation.search import Outcome
from mapml.model import Model
from mapml.objective.matching import is_hierarchical
from mapml.objective.parts import linear_terms
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.results.fit import Fit
from mapml.selection.members import Gathering, crew, wants_errors, warn_of_failures
from mapml.selection.scales import checked_scales, scales_of, with_scale
from mapml.status import Status


def fit_path(
    model: Model,
    x: Any,
    y: Any,
    name: str,
    scales: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    std_errors: bool | None = None,
) -> Fit:
    """The MAP fit with each of `scales`, in any order, replacing the scale of the prior on `name`.

    The result is like that of `fit_batch`, in the order of `scales`.

    >>> import numpyro.distributions as dist
    >>> from mapml import Model, functions, likelihoods
    >>> lasso = Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Laplace(0, 1)})
    >>> fit_path(lasso, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], "coef", [0.1, 0.25, 1]).params["coef"].ravel().round(2)
    array([0. , 0.4, 0.7])
    """
    models = [with_scale(model, name, scale) for scale in checked_scales(scales)]
    found = Gathering(len(models))
    with crew("fit_path", len(models), dtype, progress) as workers:
        bound, data = prepare(models[0], x, y, weights)
        problem = pose(bound, data, with_prior=True, boxed=True)
        errors = wants_errors(std_errors, problem.space.size)

        def alone(index: int) -> None:
            options = {"weights": weights, "key": key, "dtype": dtype, "progress": False, "std_errors": errors}
            found.put(index, fit_map(models[index], data.x, y, **options))

        if can_share_rows(model):
            for where, fit in sweep(problem, models, errors):
                found.put(where, fit)
                workers.advance(np.size(where))
        else:
            workers.map(alone, range(len(models)), counted=True)
    return warn_of_failures(found.fit("scales", {name: _stacked([member.prior[name] for member in models])}))


def can_share_rows(model: Model) -> bool:
    """Whether one posed problem serves every scale, with nothing to trace again and no start that depends on it."""
    return linear_terms(model) is not None and not any(map(is_hierarchical, model.prior.values()))


def sweep(problem: Problem, models: Sequence[Model], std_errors: bool) -> Iterator[tuple[Any, Fit]]:
    """Fits under the priors of models that differ only in scales, each with its index, or a batch with theirs."""
    sizes = [sum(np.log(scale).mean() for scale in scales_of(dict(model.prior))) for model in models]
    order = np.argsort(sizes, kind="stable")
    priors = [problem.priors_of(models[index]) for index in order]
    pending = np.ones(len(order), bool)

    def batch(members: np.ndarray, outcome: Outcome, stacked: dict[int, Any]) -> Fit:
        pending[members] = outcome.status != Status.CONVERGED
        return assemble(problem.with_priors(stacked), outcome, np.ones(len(members), int), std_errors, True)[0]

    if homotopy.suits(problem, _varied(priors)):
        outcome = homotopy.follow(problem, priors, std_errors)
        fits = batch(np.arange(len(order)), outcome, _stacked(priors))
        yield order, dataclasses.replace(fits, log_likelihood=-outcome.value)
    elif abreast.suits(problem) and not std_errors:
        size = -(-len(order) // -(-len(order) // abreast.AT_ONCE))
        for first in range(0, len(order), size):
            members = np.arange(size) + min(first, len(order) - size)
            stacked = cast(_stacked([priors[i] for i in members]))
            yield order[members], batch(members, abreast.solve(problem, (stacked,)), stacked)
    rest = (problem.with_priors(priors[i]) for i in np.flatnonzero(pending))
    yield from zip(order[pending].tolist(), warm.fits_in_turn(rest, std_errors), strict=True)


def _varied(priors: list[dict[int, Any]]) -> set[int]:
    ends = priors[0], priors[-1]
    return {
        slot for slot in ends[0] if not all(map(np.array_equal, *(scales_of(end[slot]) for end in ends), strict=True))
    }


def _stacked(trees: list[Any]) -> Any:
    # Two distributions of one kind may differ in structure by whether they validate their arguments.
    return jax.tree.structure(trees[0]).unflatten(map(np.stack, zip(*map(jax.tree.leaves, trees), strict=True)))
