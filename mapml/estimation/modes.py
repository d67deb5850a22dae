"""The search for a mode, by whichever solver suits the problem."""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import numpy as np
import optax

from mapml.arrays import Array, as_key, choose, namespace, under_trace
from mapml.data import check_count
from mapml.errors import InputError
from mapml.estimation import components, dense, given, messages, minibatch, rounding, training
from mapml.estimation.diagnosis import SAME_VALUE, improves
from mapml.estimation.methods import solver_for
from mapml.estimation.search import Search
from mapml.estimation.starts import Attempt, apart, best_attempt
from mapml.networks import networks_in
from mapml.objective.problem import Problem
from mapml.objective.scaling import Scales
from mapml.progress import progress_bar
from mapml.status import Status
from mapml.threads import one_blas_thread

MAX_STEPS = 10_000
_RETRIES = 2


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `fit_map`, checked."""

    progress: bool | None = None
    key: Any = 0
    restarts: int = 0
    tolerance: float | None = None
    max_steps: int = MAX_STEPS
    optimizer: optax.GradientTransformation | None = None
    batch_size: int | None = None
    epochs: int | None = None

    @property
    def in_batches(self) -> bool:
        return self.batch_size is not None or self.epochs is not None

    def __post_init__(self) -> None:
        check_count("restarts", self.restarts, 0)
        check_count("max_steps", self.max_steps, 1)
        for name in ("batch_size", "epochs"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), 1)
        tolerance, optimizer = self.tolerance, self.optimizer
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < np.inf):
            raise InputError(f"tolerance must be a positive number of nats per parameter, not {tolerance!r}.")
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(f"optimizer must be an Optax optimiser, such as optax.adam(0.01), not {optimizer!r}.")


def find_mode(problem: Problem, options: Options) -> tuple[Attempt, Array]:
    """The best attempt, and how many starts agreed with it."""
    search = _from_random_starts if options.in_batches or networks_in(problem.model) else _from_the_start
    with one_blas_thread():
        best, agreeing = search(problem, options)
    # A runaway may end where the density overflows. Anything else that does so never left its start.
    if not under_trace() and not np.isfinite(best.outcome.value) and best.outcome.status != Status.NO_OPTIMUM:
        raise InputError(f"{messages.bad_start(problem)}{rounding.doubt(problem)}")
    return best, agreeing


def _from_the_start(problem: Problem, options: Options) -> tuple[Attempt, Array]:
    solve: Any = solver_for(problem)
    if options.optimizer is not None:
        solve = functools.partial(given.solve, options.optimizer)
    with progress_bar(options.progress, "fitting", "steps") as advance:
        attempt = functools.partial(_attempt, problem, options, advance, solve)
        nudge = solve is dense.solve
        return best_attempt(problem, attempt, options.restarts, options.key, nudge)


def _from_random_starts(problem: Problem, options: Options) -> tuple[Attempt, Array]:
    """Networks and minibatches: each restart draws the layers and the order of the rows afresh."""
    scales, space = Scales(problem.model, problem.data, problem.with_prior, problem.terms), problem.space
    scaling, keys = scales.scaling(space.slots), [options.key]
    if options.restarts:
        keys += list(jax.random.split(as_key(options.key), options.restarts))
    limit = None if options.max_steps == MAX_STEPS else options.max_steps  # the default must not cut epochs short
    budget = minibatch.budget_for(len(problem.data.y), options.batch_size, options.epochs, limit)
    total = budget.steps * len(keys) if options.in_batches else None
    with progress_bar(options.progress, "training", "steps", total) as advance:

        def attempt(key: Any) -> Attempt:
            drawn = scales.start(key)
            start = space.encode({name: drawn[name] for name in problem.params}, problem.regions)
            start = namespace(start, problem.free).where(problem.free, start, 0)
            start = start if networks_in(problem.model) else apart(problem, start)
            if options.in_batches:
                found = minibatch.train(problem, budget, options.optimizer, scaling, start, key, advance)
            else:
                solve = functools.partial(training.solve, options.optimizer, scaling)
                found = _attempt(problem, options, advance, solve, start)
            return found._replace(outcome=components.checked(problem, found.outcome))

        attempts = list(map(attempt, keys))
        if components.is_mixture(problem) and not (options.restarts or options.in_batches or under_trace()):
            for key in jax.random.split(as_key(options.key), _RETRIES):  # Another start may avoid a collapse.
                attempts += [attempt(key)] if attempts[-1].outcome.status == Status.NO_OPTIMUM else []
    best = functools.reduce(lambda old, new: choose(improves(new.outcome, old.outcome), new, old), attempts)
    return best, sum(abs(a.outcome.value - best.outcome.value) < SAME_VALUE for a in attempts)


def _attempt(problem: Problem, options: Options, advance: Any, solve: Any, start: Array) -> Attempt:
    search = Search(problem, options.max_steps, advance)
    outcome = solve(search, start, options.tolerance)
    return Attempt(outcome, search.steps, None if under_trace() else np.fmin.accumulate(np.concatenate(search.history)))


def describe(problem: Problem, attempt: Attempt, undetermined: Array | None, options: Options) -> tuple[str, bool]:
    """The message for an attempt, and whether it calls for a warning."""
    outcome, steps, own_optimizer = attempt.outcome, int(attempt.steps), options.optimizer is not None
    if text := components.describe(problem, outcome):
        return text, True
    if options.in_batches:
        return minibatch.describe(attempt, own_optimizer)
    if networks_in(problem.model) and (text := training.describe(problem, outcome, steps, own_optimizer)):
        return text, True
    text, warn = messages.describe(problem, outcome, steps, undetermined, own_optimizer)
    return text + rounding.doubt(problem) * warn, warn
