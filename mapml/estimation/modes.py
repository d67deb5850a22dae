"""The search for a mode, by whichever solver suits the problem."""

import dataclasses
import functools
import numbers
from typing import Any

import numpy as np
import optax

from mapml.arrays import Array, under_trace
from mapml.data import check_count
from mapml.errors import InputError
from mapml.estimation import dense, given, messages
from mapml.estimation.methods import solver_for
from mapml.estimation.search import Search
from mapml.estimation.starts import Attempt, best_attempt
from mapml.objective.problem import Problem
from mapml.progress import progress_bar
from mapml.status import Status

MAX_STEPS = 10_000


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `fit_map`, checked."""

    progress: bool | None = None
    key: Any = 0
    restarts: int = 0
    tolerance: float | None = None
    max_steps: int = MAX_STEPS
    optimizer: optax.GradientTransformation | None = None

    def __post_init__(self) -> None:
        check_count("restarts", self.restarts, 0)
        check_count("max_steps", self.max_steps, 1)
        tolerance, optimizer = self.tolerance, self.optimizer
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < np.inf):
            raise InputError(f"tolerance must be a positive number of nats per parameter, not {tolerance!r}.")
        if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
            raise InputError(f"optimizer must be an Optax optimiser, such as optax.adam(0.01), not {optimizer!r}.")


def find_mode(problem: Problem, options: Options) -> tuple[Attempt, Array]:
    """The best attempt, and how many starts agreed with it."""
    solve: Any = solver_for(problem)
    if options.optimizer is not None:
        solve = functools.partial(given.solve, options.optimizer)
    with progress_bar(options.progress, "fitting", "steps") as advance:

        def attempt(start: Array) -> Attempt:
            search = Search(problem, options.max_steps, advance)
            outcome = solve(search, start, options.tolerance)
            history = None if under_trace() else np.fmin.accumulate(np.concatenate(search.history))
            return Attempt(outcome, search.steps, history)

        nudge = solve is dense.solve and not problem.is_linear
        best, agreeing = best_attempt(problem, attempt, options.restarts, options.key, nudge)
    # A runaway may end where the density overflows. Anything else that does so never left its start.
    if not under_trace() and not np.isfinite(best.outcome.value) and best.outcome.status != Status.NO_OPTIMUM:
        raise messages.bad_start(problem)
    return best, agreeing
