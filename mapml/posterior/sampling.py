"""`sample_posterior`, and the verdict on its chains."""

import warnings
from typing import Any

import numpy as np

from mapml.arrays import host_random
from mapml.data import check_count
from mapml.errors import FitWarning, listing
from mapml.estimation import offsets
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.naming import entry_names
from mapml.objective.problem import Problem
from mapml.posterior.chains import Chains
from mapml.posterior.diagnostics import Mixing, mixing
from mapml.posterior.frame import check_room, posterior_problem, read_out
from mapml.posterior.launch import find_launch
from mapml.posterior.networks import impropriety, launch_network, row_scores
from mapml.posterior.warmup import settings, warm_up
from mapml.progress import progress_bar
from mapml.results.form import flatten, unflatten
from mapml.results.posterior import Posterior

_DIVERGENT_SHARE = 0.0025
_CURABLE_SHARE = 0.01


def sample_posterior(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    draws: int = 1000,
    chains: int = 4,
    warmup: int | None = None,
) -> Posterior:
    """Draws from the posterior by the No-U-Turn sampler. It needs a proper posterior, not a mode.

    Args:
        draws: for each chain.
        chains: run side by side on all cores. They start dispersed around the mode, or the modes, if any are found.
        warmup: transitions before the draws. By default 50 if the posterior is near Gaussian, and up to 910.

    The other arguments are those of `fit_map`. If the chains did not mix or diverged often, or the posterior is
    improper, the `Posterior` has `converged` false and a `FitWarning` says why. A ready network is judged by its
    predictions, not by its weights.

    >>> from mapml import Model, functions, likelihoods
    >>> model = Model(functions.linear(), likelihoods.gaussian(sigma=1))
    >>> print(sample_posterior(model, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).mean["coef"].round(1))
    [0.8]
    """
    check_count("draws", draws, 8)
    check_count("chains", chains, 1)
    check_count("warmup", warmup or 0, 0)
    with posterior_problem(model, x, y, weights, dtype) as problem:
        check_room(problem, chains * draws, copies=8)
        random, is_network = host_random(key), bool(networks_in(problem.model))
        launch = (launch_network if is_network else find_launch)(problem, chains, random, progress)
        with progress_bar(progress, "warming up", "draws") as advance:
            runner = Chains(problem.objective, launch.positions, random, advance)
            if launch.improper:  # There is nothing to adapt to, so wander cheaply.
                runner.run(settings(launch.frame, False, 3, 0.8), 100)
                tuned = settings(launch.frame, False, 3, None)
            else:
                tuned = warm_up(runner, launch.frame, launch.is_laplace, launch.ceiling, warmup)
        with progress_bar(progress, "sampling", "draws", chains * draws) as runner.advance:
            made = runner.run(tuned, draws)
        if warmup is None and not launch.improper and _DIVERGENT_SHARE / 2 < made.diverged.mean() < _CURABLE_SHARE:
            # A few divergences mean only that the steps are too long for some corner, so those draws become warm-up.
            runner.step /= 2
            with progress_bar(progress, "sampling with shorter steps", "draws", chains * draws) as runner.advance:
                made = runner.run(tuned, draws)
        params, form = read_out(problem, vectors := tuned.frame.vector(made.position))
        measured, divergences = mixing(flatten(params, 2)), int(made.diverged.sum())
        message = "Converged." if not divergences else f"Converged, though {divergences} transitions diverged."
        if is_network:
            scores = mixing(row_scores(problem, vectors))
            fault = impropriety(problem) or _fault(None, scores, divergences, chains, draws)
            message += (
                f" The chains agree on the predictions (R-hat up to {np.nanmax(scores.r_hat, initial=1):.3f}). "
                "A single weight's R-hat, ESS and mean say little, since units can swap places."
            )
        else:
            fault = launch.improper or launch.blurred or _fault(problem, measured, divergences, chains, draws)
    if fault:
        warnings.warn(fault, FitWarning, stacklevel=2)
    return Posterior(
        *offsets.put_back(params, form, problem.level),
        "NUTS",
        converged=not fault,
        message=fault or message,
        undetermined=launch.undetermined,
        divergences=divergences,
        gradients_per_draw=float(made.gradients.mean()),
        sample_stats={"diverging": made.diverged, "n_steps": made.gradients},
        ess=unflatten(measured.ess, params, 2),
        tail_ess=unflatten(measured.tail_ess, params, 2),
        r_hat=unflatten(measured.r_hat, params, 2),
    )


def _fault(problem: Problem | None, measured: Mixing, divergences: int, chains: int, draws: int) -> str | None:
    """With no `problem`, it is a network's predictions that were measured."""
    if divergences > _DIVERGENT_SHARE * chains * draws:
        return (
            f"{divergences} of {chains * draws} transitions diverged, so part of the posterior went unexplored. "
            "Write a hierarchical parameter as mean + scale * z with z ~ Normal(0, 1), state any hard edge of the "
            "density in constraints, or tighten the priors."
        )
    # R-hat of well-mixed chains is itself noisy, the more so when they are short.
    apart = measured.r_hat > 1 + max(0.01, 12 / draws)
    slow = np.fmin(measured.ess, measured.tail_ess) < min(400, chains * draws / 10)
    if np.isnan(measured.ess).all():
        return "The chains never moved. Check that the density is smooth, or set another start in init."
    if not (apart | slow).any():
        return None
    worst = (
        f"R-hat up to {np.nanmax(measured.r_hat):.3f}, ESS down to {np.nanmin([measured.ess, measured.tail_ess]):.0f}"
    )
    if problem is None:
        return (
            f"The chains did not mix in the network's predictions: {worst}. Raise draws and warmup, or use fewer "
            "units or tighter priors. Until then the chains are an ensemble of networks, not the posterior."
        )
    return (
        f"The chains did not mix in {listing(np.array(entry_names(problem))[apart | slow])}: {worst}. Raise draws and "
        "warmup. If that does not help, the posterior has several modes or is improper: order interchangeable parts "
        "with a constraint, or tighten the priors."
    )
