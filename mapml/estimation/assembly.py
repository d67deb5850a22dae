"""From the end of a search to the `Fit` that the user gets."""

import numpy as np

from mapml.arrays import Array, namespace
from mapml.estimation import uncertainty
from mapml.estimation.search import Outcome
from mapml.objective.naming import form_of
from mapml.objective.problem import Problem
from mapml.results.fit import Fit


def assemble(
    problem: Problem, outcome: Outcome, steps: Array, std_errors: bool, priors_vary: bool = False
) -> tuple[Fit, Array | None]:
    """The fit, without its message and history, and which of its entries the data leave undetermined.

    `outcome` may be a batch. Then only what differs between its members gets the leading axis.
    """
    found = uncertainty.estimates(problem, outcome, priors_vary)
    errors = None if outcome.axes is None else uncertainty.uncertainty(problem, outcome, found)
    fit = Fit(
        params=found.params,
        covariance=errors.covariance if errors is not None and std_errors else None,
        variances=errors.variances if errors is not None and std_errors else None,
        log_likelihood=outcome.report.sums.wall / 4 - outcome.value - found.log_prior,
        log_prior=found.log_prior,
        steps=steps,
        status=outcome.status,
        dof=namespace(found).asarray(np.inf) if errors is None else errors.dof,
        rank=problem.free.sum() - outcome.weak.sum(axis=-1),
        rows=len(problem.data.y) if problem.data.weights is None else problem.data.weights.sum(),
        bounds=(found.lower, found.upper),
        form=form_of(problem, found.affine),
        method="MAP" if problem.with_prior else "ML",
    )
    return fit, None if errors is None else errors.undetermined
