"""Fits of one problem under a run of priors, each started from the last."""

from collections.abc import Iterable, Iterator

import numpy as np

from mapml.estimation import diagnosis
from mapml.estimation.assembly import assemble
from mapml.estimation.fitting import fit_problem
from mapml.estimation.methods import solver_for
from mapml.estimation.modes import MAX_STEPS, Options, find_mode
from mapml.estimation.search import Outcome, Search
from mapml.objective.curvature import Order
from mapml.objective.problem import Problem
from mapml.results.fit import Fit
from mapml.status import Status

_ROUNDS = 8


def fits_in_turn(problems: Iterable[Problem], std_errors: bool) -> Iterator[Fit]:
    """Warm starts are used only where they cannot change which mode is found."""
    last: Outcome | None = None
    for problem in problems:
        search = Search(problem, MAX_STEPS)
        if last is None or not problem.is_log_concave:
            (outcome, search.steps, _), _ = find_mode(problem, Options(progress=False))
        else:
            quick = None if std_errors else _on_old_curvature(search, last)
            outcome = quick or solver_for(problem)(search, last.vector, None)
        if outcome.status == Status.CONVERGED:
            last = None if outcome.pinned.any() else outcome
            yield assemble(problem, outcome if std_errors else outcome._replace(axes=None), search.steps, std_errors)[0]
        else:
            last = None
            yield fit_problem(problem, Options(progress=False), std_errors)[0]


def _on_old_curvature(search: Search, last: Outcome) -> Outcome | None:
    """If a convex problem has a mode at one scale it has one at all, so a vanishing decrement is proof enough.

    The Hessian is measured again only when steps on the old one make slow progress.
    """
    problem = search.problem
    if problem.has_corners or problem.noise.names or problem.edges.any() or last.geometry is None:
        return None
    vector, geometry, nats = last.vector, last.geometry, 100 * diagnosis.polished()
    for _ in range(_ROUNDS):
        for order, most in ((Order.NONE, 3), (Order.EXACT, 1)):
            point = search.newton(vector, problem.free, order, nats, geometry, most=most)
            if not np.isfinite(point.value):
                return None
            if point.decrement <= nats:
                return diagnosis.accept(point, problem.free, np.int32(Status.CONVERGED))
            vector, geometry = (
                point.params + problem.free * point.newton_step * (point.decrement < 1 or most == 1),
                point.geometry,
            )
    return None
