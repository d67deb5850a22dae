"""What a linear model with a log-concave density lets a search leave out."""

import jax
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, under_trace
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome, Search
from mapml.objective.curvature import Order
from mapml.objective.problem import Problem
from mapml.solvers.newton import Point
from mapml.status import Status

_FEW_ROWS = 64  # on which least squares is quicker than a compiled step
_FEW_STEPS = 8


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
    is_sound = np.isfinite(point.value) and diagnosis.has_short_axes(point)
    return is_sound and point.decrement <= nats and not diagnosis.has_collapsed(problem, point.report, point.rounding)


def from_least_squares(search: Search, nats: float) -> Outcome | None:
    """A few Newton steps from the least-squares line. None unless they reach what must be the only mode."""
    problem, design = search.problem, search.problem.space.design
    _, table, y, weights = jax.tree.map(np.asarray, problem.objective.rows.columns)
    assert design is not None and design.unmix is not None
    roots = np.sqrt(weights)
    columns = np.column_stack([table @ design.unmix, np.ones(len(y))]) * roots[:, None]
    units = np.maximum(abs(columns).max(axis=0), np.finfo(y.dtype).tiny)
    *slopes, level = line = np.linalg.lstsq(columns / units, roots * y)[0] / units
    least = np.sum((roots * y - columns @ line) ** 2)
    ends = np.cumsum([problem.space.slots[i].size for i in design.coefs])
    pieces = dict(zip(design.coefs, np.split(np.array(slopes), ends[:-1]), strict=True)) | {design.intercept: level}
    log_scale = np.log(least / weights.sum()) / 2
    start = problem.space.join([pieces.get(i, log_scale) for i in range(len(problem.space.slots))])
    point = search.newton(start, problem.free, Order.EXACT, nats, most=_FEW_STEPS)
    if is_plain_mode(problem, point, nats) and _is_only_mode(problem, point, least):
        return diagnosis.accept(point, problem.free, np.int32(Status.CONVERGED))
    return None


def suits_least_squares(problem: Problem) -> bool:
    """One output with a free Gaussian scale, a free intercept, few stored rows, and Normal or flat priors."""
    rows, design = problem.objective.rows, problem.space.design
    is_line = problem.noise.least_squares and design is not None and design.shifted and problem.data.y.ndim == 1
    is_free = all(fixed is None for fixed in problem.space.fixed)
    is_small = rows.count <= _FEW_ROWS and rows.split is None
    return is_line and is_free and is_small and all(type(p) is dist.Normal for p in problem.signal_priors.values())


def _is_only_mode(problem: Problem, point: Point, least: Array) -> bool:
    """Under Normal priors the squared residuals grow more slowly than the noise's variance until they are twice the
    `least` there can be, so up to there the two balance only once. The priors' cost here bounds them at any other mode.
    """
    assert problem.space.design is not None
    leaves, squares = problem.space.design.to_user(problem.space.split(point.params)), point.report.sums.squares
    cost = sum(
        np.sum(((leaves[i] - np.asarray(p.loc)) / np.asarray(p.scale)) ** 2) for i, p in problem.signal_priors.items()
    )
    residuals = squares * np.exp(2 * point.params[problem.is_noise].sum())
    return residuals * squares < 2 * least * (squares - cost)
