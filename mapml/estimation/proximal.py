"""Proximal Newton steps, for corners that each belong to one coordinate: the lasso, and boxes.

Each step minimises a quadratic model plus the corners exactly, over the coordinates that are off their corners
and those most eager to leave. The cost follows their number, however many more there are.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from mapml.arrays import Array, cast, epsilon, to_host
from mapml.compiling import compiled
from mapml.errors import InputError
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome, Search
from mapml.likelihoods import Categorical
from mapml.objective.columns import Curvature
from mapml.objective.corners import MOST_ACTIVE, Corners, corners_at
from mapml.objective.curvature import Report
from mapml.objective.density import Objective
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.solvers.active_set import RIDGE, ActiveSet, on_corner, pull
from mapml.status import Status
from mapml.threads import one_blas_thread

WELL_CONDITIONED = 1e-8  # the least pivot at which a Hessian formed in raw coordinates can be trusted
_MOST_STEPS = 300
_MOST_LOG_STEP = 2.0


class _Point(NamedTuple):
    vector: np.ndarray
    value: float
    report: Report
    gradient: np.ndarray  # of the smooth part
    corners: Corners


@dataclasses.dataclass
class _Local:
    """The quadratic model around `origin`."""

    origin: np.ndarray
    slope: np.ndarray
    matrix: np.ndarray
    scale: np.ndarray

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.slope + self.matrix @ (point - self.origin)

    def hessian(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.matrix[columns][:, rows].T


class _Step(NamedTuple):
    target: np.ndarray
    gain: float  # as predicted
    is_complete: bool  # it considered every coordinate that wants to move
    is_convex: bool
    chosen: np.ndarray
    solver: ActiveSet
    corners: Corners


@one_blas_thread()  # NumPy's, SciPy's and XLA's pools would spin against each other.
def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """`search.problem` must be softened, if only by nothing. Anything but a plain optimum is a rough verdict."""
    problem, curvature = search.problem, Curvature(search.problem)
    nats = diagnosis.polished() if tolerance is None else tolerance * len(start)
    point, gains = _point(problem, start), [np.inf]
    if np.isfinite(point.value):
        point = _point(problem, _first_vector(problem, point))
    search.record(point.value)
    if not np.isfinite(point.value + point.gradient.sum()):
        return Outcome.without_axes(start, np.inf, point.report, Status.STALLED, np.inf)
    while True:
        step = _step(problem, curvature, point)
        gains.append(step.gain)
        # Near a true optimum the gain falls quadratically. On the way to infinity it falls by a constant factor.
        is_sharp = step.gain <= max(0.01 * gains[-2], _rounding(point, step))
        arrived = step.is_complete and step.gain <= max(nats if is_sharp else min(nats, 1e-9), _rounding(point, step))
        if arrived and problem.is_boxed and len(step.chosen) < len(start) <= DENSE_UP_TO:
            step = _step(problem, curvature, point, in_full=True)  # to see any tie that ends on a bound
        if arrived or search.exhausted or len(gains) > _MOST_STEPS or _is_saturated(problem, point):
            break
        if (lower := _line_search(problem, point, step)) is None:
            break
        point = lower
        search.record(point.value)
    return _verdict(search, point, step, arrived, is_sharp)


def _first_vector(problem: Problem, point: _Point) -> np.ndarray:
    """Inside the box. A linear function starts on its corners if it would have more slopes than there are rows."""
    knot, slope, lower, upper = point.corners
    cornered = (slope > 0) | np.isfinite(lower) | np.isfinite(upper)
    crowded = problem.is_linear and (cornered & ~on_corner(point.vector, point.corners)).sum() > problem.data.y.size
    return np.clip(np.where(cornered & crowded, knot, point.vector), lower, upper)


def _point(problem: Problem, vector: Array) -> _Point:
    vector = cast(vector)
    value, report, gradient, corners = to_host(_evaluate(problem.objective, vector, problem.kinks.aligned))
    knot, slope, lower, upper = (np.asarray(values, float) for values in corners)
    vector = np.asarray(vector, float)
    corners = Corners(knot, slope, np.where(problem.free, lower, vector), np.where(problem.free, upper, vector))
    return _Point(vector, float(value), report, gradient - slope * np.sign(vector - knot), corners)


@compiled(2)
def _evaluate(objective: Objective, vector: Array, aligned: frozenset[int]) -> tuple[Any, ...]:
    (value, report), gradient = objective.value_and_gradient(vector)
    return value, Report(*report), gradient, corners_at(objective, vector, aligned)


def _step(problem: Problem, curvature: Curvature, point: _Point, in_full: bool = False) -> _Step:
    chosen, is_complete = (np.flatnonzero(problem.free), True) if in_full else _working_set(problem, point)
    origin, is_log = point.vector[chosen], problem.edges[chosen] > 0
    matrix, scale, is_convex = _convex(curvature.block(point.vector, chosen), is_log | problem.is_noise[chosen])
    knot, slope, lower, upper = (values[chosen] for values in point.corners)
    reach = np.where(is_log, _MOST_LOG_STEP, np.inf)
    corners = Corners(knot, slope, np.maximum(lower, origin - reach), np.minimum(upper, origin + reach))
    local = _Local(origin, point.gradient[chosen], matrix, scale)
    # Freeing a few coordinates from their corners is far cheaper than putting many back.
    crowded = (~on_corner(origin, corners)).sum() > problem.data.y.size
    cornered = (slope > 0) | np.isfinite(lower)
    solver = ActiveSet(local, np.where(crowded & cornered, np.clip(knot, corners.lower, corners.upper), origin))
    is_complete &= solver.minimise(corners)
    move, target = solver.point - origin, point.vector.copy()
    target[chosen] = solver.point
    gain = slope @ (abs(origin - knot) - abs(solver.point - knot)) - move @ (local.slope + matrix @ move / 2)
    return _Step(_unshifted(problem, target, point.corners), gain, is_complete, is_convex, chosen, solver, corners)


def _unshifted(problem: Problem, vector: np.ndarray, corners: Corners) -> np.ndarray:
    """Softmax ignores a shift across classes, and so does a lasso whose signs balance. That is settled on a kink."""
    if not (problem.is_linear and isinstance(problem.model.likelihood, Categorical)):
        return vector
    pieces, knots = problem.space.split(vector), problem.space.split(corners.knot)
    for i in problem.kinks.slots:
        if (values := pieces[i]) is not None and problem.regions[i].everywhere and problem.space.fixed[i] is None:
            offsets = values - knots[i]
            nearest = np.take_along_axis(offsets, abs(offsets).argmin(axis=-1, keepdims=True), axis=-1)
            pieces[i] = np.where(nearest == 0, values, offsets - nearest + knots[i])
    return problem.space.join(pieces)


def _working_set(problem: Problem, point: _Point) -> tuple[np.ndarray, bool]:
    inside, slope = ~on_corner(point.vector, point.corners), point.corners.slope
    if inside.sum() > MOST_ACTIVE:
        raise InputError(
            f"An exact fit with kinks or bounds takes up to {MOST_ACTIVE:,} parameters that are not on one, and this "
            f"has {inside.sum():,}. Tighten the Laplace prior, start from zeros, or use a Normal prior."
        )
    eagerness = np.maximum(*pull(point.vector, point.gradient, point.corners)) / np.where(slope > 0, slope, 1)
    eager = np.flatnonzero(~inside & (eagerness > -1e-3 * (slope > 0)))
    room = max(64, int(inside.sum()))
    inside[eager[np.argsort(-eagerness[eager])[:room]]] = True
    inside[np.argmax(problem.free)] |= not inside.any()
    return np.flatnonzero(inside), bool((eagerness[eager] > 1e-9).sum() <= room)


def _convex(hessian: np.ndarray, is_scale: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """A Hessian that nowhere curves down, the root of its diagonal, and whether that took no change."""
    hessian = np.nan_to_num(hessian, nan=0.0, posinf=0.0, neginf=0.0)
    scale = np.sqrt(abs(hessian.diagonal()))
    scale = np.where(scale > 0, scale, 1.0)
    balanced, leeway = hessian / scale / scale[:, None], epsilon() ** 0.7 * np.eye(len(scale))
    if not lapack.dpotrf(balanced + leeway)[1]:
        return hessian, scale, True
    # Taking turns with the scales cannot jump over a mode towards their collapse, as a joint step could.
    balanced = np.where(is_scale | is_scale[:, None], np.diag(abs(balanced.diagonal())), balanced)
    if lapack.dpotrf(balanced + leeway)[1]:
        values, vectors = np.linalg.eigh(balanced)
        balanced = (vectors * abs(values)) @ vectors.T
    return balanced * scale * scale[:, None], scale, False


def _rounding(point: _Point, step: _Step) -> float:
    """The gain that rounding the parameters could hide."""
    return 16 * float(
        np.sum((epsilon() * point.vector[step.chosen] * step.solver.bowl.scale) ** 2)
    ) + epsilon() * float(step.corners.slope @ abs(point.vector[step.chosen]))


def _line_search(problem: Problem, point: _Point, step: _Step) -> _Point | None:
    haze = 64 * epsilon() * abs(point.value) + _rounding(point, step) ** 0.5
    for share in 0.3 ** np.arange(30 if step.gain > 0 else 0):
        trial = _point(problem, step.target + (share - 1) * (step.target - point.vector))
        if trial.value <= point.value - 1e-4 * share * step.gain + haze and np.isfinite(trial.gradient).all():
            return trial if (trial.vector != point.vector).any() else None
    return None


def _is_saturated(problem: Problem, point: _Point) -> bool:
    """Whether the fit has a parameter for every target, and its noise scale is on the way to zero."""
    used = (~on_corner(point.vector, point.corners) & ~problem.is_noise).sum()
    fallen = ((point.vector - problem.start)[problem.is_noise & (problem.edges > 0)] < -7).any()
    return bool(fallen and used >= problem.data.y.size and not _has_noise_prior(problem))


def _has_noise_prior(problem: Problem) -> bool:
    return any(name in problem.model.prior for name in problem.noise.names)


def _verdict(search: Search, point: _Point, step: _Step, arrived: bool, is_sharp: bool) -> Outcome:
    problem, size = search.problem, len(point.vector)
    pivots = np.ones(size)
    # Softmax ignores a shift across classes, which a box or a lasso on an even number can leave open. That is no fault.
    likelihood = problem.model.likelihood
    may_shift = isinstance(likelihood, Categorical) and (problem.is_boxed or len(likelihood.classes or ()) % 2 == 0)
    pivots[step.chosen] = step.solver.pivots(ties=not may_shift)
    flat, move = pivots < (WELL_CONDITIONED if size <= DENSE_UP_TO else 100 * RIDGE), abs(step.target - point.vector)
    collapsed = bool(diagnosis.has_collapsed(problem, point.report, 0.0))
    falling = diagnosis.falls_to_bound(problem, point.vector) | (problem.is_noise & _is_saturated(problem, point))
    held = on_corner(step.target if arrived else point.vector, point.corners) & problem.free
    has_no_end = (problem.edges == 0) | ((problem.edges == 1) & (step.target > point.vector))
    runaway = (move > 0.1 * move.max()) & has_no_end & (arrived and not is_sharp and not collapsed)
    degenerate = diagnosis.is_degenerate(problem, point.report, problem.free & ~held)
    status = diagnosis.status_of(
        endless=degenerate if collapsed else falling.any() or runaway.any(),
        arrived=collapsed or (arrived and step.is_convex),
        exhausted=search.exhausted and not arrived,
        flat=flat.any() and not collapsed,
        exact=collapsed,
    )
    vector, value = (step.target, point.value - step.gain) if arrived else (point.vector, point.value)
    outcome = Outcome.without_axes(cast(vector), cast(value), point.report, status, step.gain)
    suspects = falling | runaway | (collapsed & problem.is_noise) | (flat & (status == Status.NOT_IDENTIFIED))
    if size > DENSE_UP_TO:
        return outcome._replace(suspects=suspects, held=held)
    axes = np.zeros((size, size))
    axes[step.chosen, : len(step.chosen)] = step.solver.axes()
    # Only copies of a column are flat beyond doubt. Whether anything less is, the slower way must tell.
    active, weak = step.chosen[step.solver.active], np.zeros(size, bool)
    if problem.is_linear and flat.sum() == (pivots[active] < 100 * RIDGE).sum():
        weak[: len(active)] = flat[active] & (status == Status.NOT_IDENTIFIED)
    return outcome._replace(axes=cast(axes), weak=weak, suspects=suspects, held=held)
