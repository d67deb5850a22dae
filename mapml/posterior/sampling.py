"""`sample_posterior`: where the chains start, and the verdict on them."""

import warnings
from typing import Any

import numpy as np

from mapml.arrays import Array, cast, host_random, precision
from mapml.data import check_count
from mapml.errors import FitWarning, listing
from mapml.estimation import large, uncertainty
from mapml.estimation.fitting import search_modes
from mapml.estimation.search import Outcome, Search
from mapml.model import Model
from mapml.objective.curvature import Order
from mapml.objective.naming import coordinate_names, entry_names
from mapml.objective.problem import Problem
from mapml.posterior.chains import Chains
from mapml.posterior.diagnostics import Mixing, mixing
from mapml.posterior.frame import Frame, at_mode, posterior_problem, read_out
from mapml.posterior.warmup import settings, warm_up
from mapml.progress import progress_bar
from mapml.results.form import flatten, unflatten
from mapml.results.posterior import Posterior
from mapml.solvers.geometry import sensitivities
from mapml.status import Status

_STEPS_TO_MODE = 1000
_DISPERSION = 2.0  # of the starts, in standard deviations
_DIVERGENT_SHARE = 0.0025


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
        chains: run side by side on all cores. They start dispersed around the mode, if there is one.
        warmup: transitions before the draws. By default 50 if the posterior is near Gaussian, and up to 910.

    The other arguments are those of `fit_map`. If the chains did not mix or diverged often, or the posterior is
    improper, the `Posterior` has `converged` false and a `FitWarning` says why.

    >>> from mapml import Model, functions, likelihoods
    >>> model = Model(functions.linear(), likelihoods.gaussian(sigma=1))
    >>> print(sample_posterior(model, [0, 1, 2, 3, 4], [1, 3, 2, 5, 4]).mean["coef"].round(1))
    [0.8]
    """
    check_count("draws", draws, 8)
    check_count("chains", chains, 1)
    check_count("warmup", warmup or 0, 0)
    with precision(dtype):
        random, problem = host_random(key), posterior_problem(model, x, y, weights)
        mode = search_modes(problem, progress, max_steps=_STEPS_TO_MODE)[0].outcome
        has_mode = mode.status == Status.CONVERGED and mode.axes is not None
        frame = at_mode(problem, mode) if has_mode else _rough_frame(problem, mode)
        improper, undetermined = _impropriety(problem, mode)
        starts = (_DISPERSION if has_mode else 1) * random.normal(size=(chains, frame.dimensions))
        # The density falls by about 2 nats a dimension at that dispersion. A start far below that is drawn in.
        ceiling = _value_at_centre(problem, mode, frame) + 20 + 6 * frame.dimensions
        with progress_bar(progress, "warming up", "draws") as advance:
            runner = Chains(problem.objective, starts, random, advance)
            if improper:  # There is nothing to adapt to, so wander cheaply.
                runner.run(settings(frame, False, 3, 0.8), 100)
                tuned = settings(frame, False, 3, None)
            else:
                tuned = warm_up(runner, frame, has_mode, ceiling, warmup)
        with progress_bar(progress, "sampling", "draws", chains * draws) as runner.advance:
            made = runner.run(tuned, draws)
        params, form = read_out(problem, tuned.frame.vector(made.position))
        measured, divergences = mixing(flatten(params, 2)), int(made.diverged.sum())
        fault = improper or _fault(problem, measured, divergences, chains, draws)
    if fault:
        warnings.warn(fault, FitWarning, stacklevel=2)
    return Posterior(
        params,
        form,
        "NUTS",
        converged=not fault,
        message=fault
        or "Converged." + f" {divergences} of the transitions diverged, too few to matter much." * bool(divergences),
        undetermined=undetermined,
        divergences=divergences,
        gradients_per_draw=float(made.gradients.mean()),
        ess=unflatten(measured.ess, params, 2),
        tail_ess=unflatten(measured.tail_ess, params, 2),
        r_hat=unflatten(measured.r_hat, params, 2),
    )


def _rough_frame(problem: Problem, mode: Outcome) -> Frame:
    """Where no Gaussian fits: a scale for each coordinate, enough to take out its units."""
    centre = problem.start if mode.status == Status.NO_OPTIMUM else mode.vector
    if mode.axes is None:
        return Frame(centre, large.scales(problem, centre))
    geometry = Search(problem, 1).look(centre, problem.free, Order.GAUSS_NEWTON, None)[0].geometry
    scale = np.where(geometry.metric > 0, 1 / sensitivities(geometry), np.maximum(abs(centre), 1))
    scale = np.where(problem.edges > 0, np.minimum(scale, 1), scale)
    return Frame(centre, np.diag(scale)[:, problem.free])


def _value_at_centre(problem: Problem, mode: Outcome, frame: Frame) -> Array:
    if mode.status != Status.NO_OPTIMUM:
        return mode.value
    return np.asarray(large.value(problem.objective, frame.centre))


def _impropriety(problem: Problem, mode: Outcome) -> tuple[str | None, Array]:
    """Why the posterior cannot be normalised, if the search for a mode showed that, and the entries at fault."""
    if mode.status == Status.EXACT_FIT:
        return (
            "The posterior is improper: the data fit exactly, so it piles up without limit as the noise goes to "
            "zero. Fix the noise scale, or give it a prior that vanishes at zero, such as dist.LogNormal."
        ), np.False_
    collapse = (mode.suspects & ((problem.edges > 0) | problem.is_noise)).any()
    runaway = mode.status == Status.NO_OPTIMUM and not collapse
    if not (runaway or (mode.status == Status.NOT_IDENTIFIED and _is_level(problem, mode))):
        return None, np.False_
    undetermined, names = np.False_, coordinate_names(problem, mode.suspects)
    if mode.axes is not None:
        undetermined = uncertainty.uncertainty(problem, mode, uncertainty.estimates(problem, mode)).undetermined
        names = list(np.array(entry_names(problem))[undetermined])
    return (
        f"The posterior is improper: it does not fall away along {listing(names)}, so the draws mean nothing there. "
        "Give them a prior, such as dist.Normal(0, 1), or remove a redundant one."
    ), undetermined


def _is_level(problem: Problem, mode: Outcome) -> bool:
    """Whether a weak direction stays level far out. A ring, or a quartic bowl, has no curvature yet is proper."""
    if mode.axes is None:
        return True
    search, size = Search(problem, 1), np.maximum(abs(mode.vector), 1 / np.maximum(mode.geometry.metric, 1e-3))
    ways = [100 * axis / abs(axis / size).max() for axis in mode.axes.T[mode.weak]]
    return any(search.at(cast(mode.vector + sign * way)).value < mode.value + 1 for way in ways[:8] for sign in (1, -1))


def _fault(problem: Problem, measured: Mixing, divergences: int, chains: int, draws: int) -> str | None:
    names, free = np.array(entry_names(problem)), problem.space.free_entries()
    if divergences > _DIVERGENT_SHARE * chains * draws:
        return (
            f"{divergences} of {chains * draws} transitions diverged, so part of the posterior went unexplored. "
            "Write a hierarchical parameter as mean + scale * z with z ~ Normal(0, 1), or tighten the priors."
        )
    # R-hat of well-mixed chains is itself noisy, the more so when they are short.
    apart = measured.r_hat > 1 + max(0.01, 12 / draws)
    slow = np.fmin(measured.ess, measured.tail_ess) < min(400, chains * draws / 10)
    if np.isnan(measured.ess[free]).all():
        return "The chains never moved. Check that the density is smooth, or set another start in init."
    if (apart | slow).any():
        return (
            f"The chains did not mix in {listing(names[apart | slow])}: R-hat up to {np.nanmax(measured.r_hat):.3f}, "
            f"ESS down to {np.nanmin([measured.ess, measured.tail_ess]):.0f}. Raise draws and warmup. If that does "
            "not help, the posterior has several modes or is improper: order interchangeable parts with a "
            "constraint, or tighten the priors."
        )
    return None
