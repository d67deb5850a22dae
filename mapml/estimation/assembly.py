"""From the end of a search to the `Fit` that the user gets."""

import numpy as np

from mapml.arrays import Array, namespace
from mapml.estimation import uncertainty
from mapml.estimation.search import Outcome
from mapml.objective.naming import form_of
from mapml.objective.problem import Problem
from mapml.results.fit import Fit


def assemble(problem: Problem, outcome: Outcome, steps: Array, std_errors: bool) -> tuple[Fit, Array | None]:
    """The fit, without its message and history, and which of its entries the data leave undetermined."""
    found = uncertainty.estimates(problem, outcome)
    errors = None if outcome.axes is None else uncertainty.uncertainty(problem, outcome, found)
    fit = Fit(
        params=found.params,
        covariance=errors.covariance if errors is not None and std_errors else None,
        log_likelihood=outcome.report.sums.wall / 4 - outcome.value - found.log_prior,
        log_prior=found.log_prior,
        steps=steps,
        status=outcome.status,
        dof=namespace(found).asarray(np.inf) if errors is None else errors.dof,
        bounds=(found.lower, found.upper),
        form=form_of(problem, found.affine),
        method="MAP" if problem.with_prior else "ML",
    )
    return fit, None if errors is None else errors.undetermined
