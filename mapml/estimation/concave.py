"""What a linear model with a log-concave density lets a search leave out."""

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, epsilon, under_trace
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome
from mapml.objective.distributions import unwrapped
from mapml.objective.problem import Problem
from mapml.solvers.newton import Point
from mapml.status import Status

_FEW = 64  # rows, on which least squares is quicker than a compiled step


def shows_its_faults(problem: Problem, start: Array) -> bool:
    """Whether any fault would leave an axis very long. From zero slopes, separation drains a known curvature."""
    if under_trace() or not problem.is_log_concave or problem.has_corners or "intercept" in problem.model.init:
        return False
    assert problem.space.design is not None
    pieces, is_plain = problem.space.split(start), problem.noise.least_squares or problem.data.weights is None
    places = zip(problem.regions, problem.space.slots, strict=True)
    return (
        is_plain
        and all(place.positive if slot.path[0] in problem.noise.names else place.everywhere for place, slot in places)
        and not any(np.any(pieces[i]) for i in problem.space.design.coefs)
    )


def is_plain_mode(problem: Problem, point: Point, nats: float) -> bool:
    """Whether Newton steps arrived, with no long axis and no collapse."""
    is_sound = np.isfinite(point.value) and point.geometry.lengths.max() < epsilon() ** -0.125
    return is_sound and point.decrement <= nats and not diagnosis.has_collapsed(problem, point.report, point.rounding)


def has_no_quieter_mode(problem: Problem, outcome: Outcome) -> bool:
    """Under Normal priors, the squared residuals grow more slowly than the noise's variance until they are twice the
    least that they can be. So up to there the two agree only once."""
    rows, slots = problem.objective.rows, zip(problem.priors, problem.space.slots, strict=True)
    priors = {type(unwrapped(p)) for p, slot in slots if p is not None and slot.path[0] not in problem.noise.names}
    _, table, y, weights = rows.columns
    is_known = priors == {dist.Normal} and problem.noise.least_squares and outcome.status == Status.CONVERGED
    if not is_known or rows.count > _FEW or y.ndim > 1:
        return False
    roots = np.sqrt(np.asarray(weights))
    columns = np.column_stack([np.asarray(table), np.ones(len(y))]) * roots[:, None]
    least = np.sum((roots * y - columns @ np.linalg.lstsq(columns, roots * y, rcond=0)[0]) ** 2)
    return outcome.report.sums.squares * np.exp(2 * outcome.vector[problem.is_noise].sum()) < 2 * least
