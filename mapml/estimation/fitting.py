"""`fit_ml` and `fit_map`."""

import functools
import numbers
import warnings
from typing import Any

import numpy as np
import optax

from mapml.arrays import namespace, precision, under_trace
from mapml.data import check_count, prepare
from mapml.errors import FitWarning, InputError
from mapml.estimation import dense, given, large, messages, uncertainty
from mapml.estimation.search import Search
from mapml.estimation.starts import Attempt, best_attempt
from mapml.model import Model
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.naming import form_of
from mapml.objective.problem import Problem, pose
from mapml.progress import progress_bar
from mapml.results.fit import Fit
from mapml.status import Status

MAX_STEPS = 10_000


def fit_ml(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    restarts: int = 0,
    tolerance: float | None = None,
    max_steps: int = MAX_STEPS,
    std_errors: bool = True,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """The parameters that maximise the likelihood. The prior's density is dropped and its support kept.

    The arguments and failures are those of `fit_map`. Under Normal noise with a free scale, standard errors
    and intervals are those of regression packages: from `RSS / (N - rank)` and Student's t.

    >>> from mapml import Model, functions, likelihoods
    >>> fit = fit_ml(Model(functions.linear(), likelihoods.gaussian()), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
    >>> print(fit.params["coef"].round(3), fit.std_errors["coef"].round(3))
    [0.8] [0.346]
    """
    return _fit(
        False, model, x, y, weights, key, dtype, progress, restarts, tolerance, max_steps, std_errors, optimizer
    )


def fit_map(
    model: Model,
    x: Any,
    y: Any,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
    restarts: int = 0,
    tolerance: float | None = None,
    max_steps: int = MAX_STEPS,
    std_errors: bool = True,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """The mode of the posterior, in the model's own parameters.

    Args:
        x: rows first: an array, a dict of arrays, a data frame, or None.
        y: targets, rows first.
        weights: a count for each row; 2 repeats it and 0 drops it.
        key: an integer or a JAX key, which places the restarts.
        dtype: float64 (the default) or float32. Under `jit` or `vmap` the caller's precision is used.
        progress: whether to show a bar. By default, only on long work at a terminal or in a notebook.
        restarts: further starts, spread over the prior, else around `init`. The best mode is returned.
        tolerance: nats per parameter that may remain. By default small problems are polished to rounding.
        max_steps: for each start.
        std_errors: False leaves out the standard errors and the covariance.
        optimizer: an Optax optimiser to use instead of the library's choice. It sees a dict of unconstrained
            parameters, and the objective divided by the number of rows.

    Raises `InputError` on bad input. If there is no unique optimum, or it was not reached, the `Fit` has
    `converged` false and a `FitWarning` says why.

    >>> import numpyro.distributions as dist
    >>> from mapml import Model
    >>> counts = Model(lambda p, x: p["rate"], lambda p, rate, x: dist.Poisson(rate), {"rate": dist.Gamma(2, 1)})
    >>> print(fit_map(counts, None, [0, 1, 1]).params["rate"].round(6))
    0.75
    """
    return _fit(True, model, x, y, weights, key, dtype, progress, restarts, tolerance, max_steps, std_errors, optimizer)


def search_modes(
    problem: Problem,
    progress: bool | None = False,
    key: Any = 0,
    restarts: int = 0,
    tolerance: float | None = None,
    max_steps: int = MAX_STEPS,
    optimizer: optax.GradientTransformation | None = None,
) -> tuple[Attempt, Any]:
    """The best attempt at a problem by the solver that suits it, and how many starts agreed with it."""
    is_dense = problem.space.size <= DENSE_UP_TO
    solve = functools.partial(given.solve, optimizer) if optimizer else dense.solve if is_dense else large.solve
    with progress_bar(progress, "fitting", "steps") as advance:

        def attempt(start: Any) -> Attempt:
            search = Search(problem, max_steps, advance)
            outcome = solve(search, start, tolerance)
            return Attempt(
                outcome, search.steps, None if under_trace() else np.fmin.accumulate(np.concatenate(search.history))
            )

        best, agreeing = best_attempt(
            problem, attempt, restarts, key, nudge=is_dense and not (optimizer or problem.is_linear)
        )
    if best.history is not None and not np.isfinite(best.history).any():
        raise messages.bad_start(problem)
    return best, agreeing


def _fit(
    with_prior: bool,
    model: Model,
    x: Any,
    y: Any,
    weights: Any,
    key: Any,
    dtype: Any,
    progress: bool | None,
    restarts: int,
    tolerance: float | None,
    max_steps: int,
    std_errors: bool,
    optimizer: optax.GradientTransformation | None,
) -> Fit:
    check_count("restarts", restarts, 0)
    check_count("max_steps", max_steps, 1)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < np.inf):
        raise InputError(f"tolerance must be a positive number of nats per parameter, not {tolerance!r}.")
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(f"optimizer must be an Optax optimiser, such as optax.adam(0.01), not {optimizer!r}.")
    with precision(dtype):
        problem = pose(*prepare(model, x, y, weights), with_prior=with_prior, plain=optimizer is not None)
        best, agreeing = search_modes(problem, progress, key, restarts, tolerance, max_steps, optimizer)
        outcome = best.outcome
        found = uncertainty.estimates(problem, outcome)
        errors = None if outcome.axes is None else uncertainty.uncertainty(problem, outcome, found)
        status, steps, note, warn = outcome.status, best.steps, None, False
        if not under_trace():
            status, steps = Status(int(status)), int(steps)
            note, warn = messages.describe(
                problem, outcome, steps, errors and errors.undetermined, optimizer is not None
            )
            if agreeing <= restarts:
                note += f" The starts disagreed: {agreeing} of {restarts + 1} reached this optimum, the best found."
        fit = Fit(
            params=found.params,
            covariance=errors.covariance if errors is not None and std_errors else None,
            log_likelihood=outcome.report.sums.wall / 4 - outcome.value - found.log_prior,
            log_prior=found.log_prior,
            steps=steps,
            status=status,
            dof=namespace(found).asarray(np.inf) if errors is None else errors.dof,
            bounds=(found.lower, found.upper),
            form=form_of(problem, found.affine),
            method="MAP" if with_prior else "ML",
            note=note,
            history=best.history,
        )
    if warn:
        warnings.warn(fit.message, FitWarning, stacklevel=3)
    return fit
