"""Fits of one problem under a run of priors, each started from the last."""

import dataclasses
from collections.abc import Iterable, Iterator

from mapml.estimation.assembly import assemble
from mapml.estimation.methods import solver_for
from mapml.estimation.modes import MAX_STEPS, Options, describe, find_mode
from mapml.estimation.search import Outcome, Search
from mapml.estimation.starts import Attempt
from mapml.objective.problem import Problem
from mapml.results.fit import Fit
from mapml.status import Status


def fits_in_turn(problems: Iterable[Problem], std_errors: bool) -> Iterator[Fit]:
    """Warm starts are used only where they cannot change which mode is found."""
    last: Outcome | None = None
    options = Options(progress=False)
    for problem in problems:
        attempt = None
        if last is not None and problem.is_log_concave:
            search = Search(problem, MAX_STEPS)
            attempt = Attempt(solver_for(problem)(search, last.vector, None), search.steps, None)
        if attempt is None or attempt.outcome.status != Status.CONVERGED:
            attempt = find_mode(problem, options)[0]
        outcome = attempt.outcome
        last = outcome if outcome.status == Status.CONVERGED and not outcome.pinned.any() else None
        needs_axes = std_errors or outcome.status != Status.CONVERGED
        fit, undetermined = assemble(
            problem, outcome if needs_axes else outcome._replace(axes=None), attempt.steps, std_errors
        )
        yield dataclasses.replace(
            fit, note=describe(problem, attempt, undetermined, options)[0] if not fit.converged else None
        )
