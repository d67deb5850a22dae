"""`fit_ml` and `fit_map`."""

import dataclasses
import warnings
from typing import Any

import optax

from mapml.arrays import under_trace
from mapml.devices import with_automatic_sharding
from mapml.errors import FitWarning
from mapml.estimation import offsets, rounding
from mapml.estimation.assembly import assemble
from mapml.estimation.modes import MAX_STEPS, Options, describe, find_mode
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.posing import pose
from mapml.objective.problem import Problem
from mapml.objective.scaling import prepared
from mapml.results.fit import Fit
from mapml.status import Status
from mapml.threads import one_blas_thread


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
    batch_size: int | None = None,
    epochs: int | None = None,
) -> Fit:
    """The parameters that maximise the likelihood. The prior's density is dropped and its support kept.

    The arguments and failures are those of `fit_map`. Under Normal noise with a free scale, standard errors
    and intervals are those of regression packages: from `RSS / (N - rank)` and Student's t.

    >>> from mapml import Model, functions, likelihoods
    >>> fit = fit_ml(Model(functions.linear(), likelihoods.gaussian()), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
    >>> print(fit.params["coef"].round(3), fit.std_errors["coef"].round(3))
    [0.8] [0.346]
    """
    options = Options(progress, key, restarts, tolerance, max_steps, optimizer, batch_size, epochs)
    return _fit(model, (x, y, weights), options, dtype, std_errors, with_prior=False)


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
    batch_size: int | None = None,
    epochs: int | None = None,
) -> Fit:
    """The mode of the posterior, in the model's own parameters.

    Args:
        x: rows first: an array, a dict of arrays, a data frame, or None.
        y: targets, rows first.
        weights: a count for each row; 2 repeats it and 0 drops it.
        key: an integer or a JAX key, which draws a network's start, the minibatches and the restarts.
        dtype: float64, or float32 as networks are by default. Under `jit` or `vmap`, the caller's precision.
        progress: whether to show a bar. By default, only on long work at a terminal or in a notebook.
        restarts: further starts, spread over the prior, else around `init`. The best mode is returned.
        tolerance: nats per parameter that may remain. By default small problems are polished to rounding.
        max_steps: for each start.
        std_errors: False leaves out the standard errors and the covariance.
        optimizer: an Optax optimiser to use instead of the library's choice. It sees a dict of unconstrained
            parameters, and the objective divided by the number of rows.
        batch_size, epochs: either asks for minibatch training, by Adam unless `optimizer` is given. It ends as
            `EPOCHS_DONE`, with no warning. By default 128 rows, and 10 epochs or 2,000 steps, whichever is more.

    Raises `InputError` on bad input. If there is no unique optimum, or it was not reached, the `Fit` has
    `converged` false and a `FitWarning` says why.

    >>> import numpyro.distributions as dist
    >>> from mapml import Model
    >>> counts = Model(lambda p, x: p["rate"], lambda p, rate, x: dist.Poisson(rate), {"rate": dist.Gamma(2, 1)})
    >>> print(fit_map(counts, None, [0, 1, 1]).params["rate"].round(6))
    0.75
    """
    options = Options(progress, key, restarts, tolerance, max_steps, optimizer, batch_size, epochs)
    return _fit(model, (x, y, weights), options, dtype, std_errors, with_prior=True)


def _fit(model: Model, data: tuple[Any, ...], options: Options, dtype: Any, std_errors: bool, with_prior: bool) -> Fit:
    fit, warn = with_automatic_sharding(lambda rows: _fitted(model, rows, options, dtype, std_errors, with_prior), data)
    if warn is True:
        warnings.warn(fit.message, FitWarning, stacklevel=3)
    return fit


def _fitted(
    model: Model, data: Any, options: Options, dtype: Any, std_errors: bool, with_prior: bool
) -> tuple[Fit, bool]:
    with one_blas_thread(), prepared(model, data, dtype, options.in_batches) as (model, rows):
        own_optimizer = options.optimizer is not None
        boxed = not (own_optimizer or options.in_batches or networks_in(model))
        rows, level = offsets.taken_out(model, rows)
        problem = pose(model, rows, with_prior=with_prior, plain=own_optimizer, boxed=boxed)
        fit, warn = fit_problem(problem, options, std_errors)
    params, form = offsets.put_back(fit.params, fit.form, level)
    return dataclasses.replace(fit, params=params, form=form), bool(warn)


def fit_problem(problem: Problem, options: Options, std_errors: bool) -> tuple[Fit, bool]:
    """The fit, and whether it calls for a warning."""
    attempt, agreeing = find_mode(problem, options)
    outcome, steps, history = attempt
    fit, undetermined = assemble(problem, outcome, steps, std_errors)
    if under_trace():
        return fit, False
    note, warn = describe(problem, attempt, undetermined, options)
    if not options.in_batches and (fault := rounding.fault(problem, outcome, options.tolerance is not None)):
        status = Status.STALLED if outcome.status == Status.CONVERGED else outcome.status
        fit, note, warn = dataclasses.replace(fit, status=status), fault, True
    if agreeing <= options.restarts:
        note += f" The starts disagreed: {agreeing} of {options.restarts + 1} reached this, the best found."
    return dataclasses.replace(fit, status=Status(int(fit.status)), steps=int(steps), note=note, history=history), warn
