"""Fits of one problem under a run of priors, each started from the last."""

from collections.abc import Iterable, Iterator

from mapml.estimation.assembly import assemble
from mapml.estimation.fitting import fit_problem
from mapml.estimation.methods import solver_for
from mapml.estimation.modes import MAX_STEPS, Options, find_mode
from mapml.estimation.search import Outcome, Search
from mapml.objective.problem import Problem
from mapml.results.fit import Fit
from mapml.status import Status


def fits_in_turn(problems: Iterable[Problem], std_errors: bool) -> Iterator[Fit]:
    """Warm starts are used only where they cannot change which mode is found."""
    last: Outcome | None = None
    for problem in problems:
        search = Search(problem, MAX_STEPS)
        if last is None or not problem.is_log_concave:
            (outcome, search.steps, _), _ = find_mode(problem, Options(progress=False))
        else:
            outcome = solver_for(problem)(search, last.vector, None)
        if outcome.status == Status.CONVERGED:
            last = None if outcome.pinned.any() else outcome
            yield assemble(problem, outcome if std_errors else outcome._replace(axes=None), search.steps, std_errors)[0]
        else:
            last = None
            yield fit_problem(problem, Options(progress=False), std_errors)[0]
