"""A flat gradient is not an optimum. These are the tests behind each `Status`.

They are written without branches on values, so that they also run under the caller's `jit` and `vmap`.
"""

import math
from collections.abc import Callable

import jax
import numpy as np

from mapml.arrays import Array, choose, epsilon, may_hold, namespace, under_trace
from mapml.estimation.search import Outcome, Search
from mapml.likelihoods import Heteroscedastic
from mapml.objective.curvature import Report
from mapml.objective.density import Sums
from mapml.objective.problem import Problem
from mapml.solvers.geometry import is_flat
from mapml.solvers.newton import Point
from mapml.status import Status

CERTIFIED = 5e-5  # nats per parameter: 0.01 standard deviations
SAME_VALUE = 1e-3  # nats
RISEN = 5.0  # how far the log of a positive parameter climbs before it may be heading for infinity
_AT_ROUNDING = 1e-3  # standard deviations
_PRESSED = 1e-8  # nats per standard deviation, below which a slope against a bound may be rounding
_STABLE = 0.05  # the change in curvature that a mode tolerates within a few Newton steps of itself
_RUNAWAY = 25.0  # how far the log of a distance to a bound falls before it counts as a collapse


def polished() -> float:
    """A Newton step from this close, in nats, lands within rounding of the mode."""
    return 1e-11 if epsilon() < 1e-10 else 1e-6


def judge(
    search: Search, point: Point, free: Array, order: Array, pinned: Array, collapsed: Array, nats: float
) -> Outcome:
    """The verdict on the point at which Newton steps ended."""
    problem, xp = search.problem, namespace(point, free)
    arrived = (point.decrement <= xp.maximum(nats, 4 * point.rounding**2)) & xp.isfinite(point.value)
    axes, weak, saddle = _test_curvature(search, point, free, order, arrived)
    weak = weak & arrived
    runaway = xp.asarray(False)
    if may_hold(weak & ~collapsed):  # After a collapse, any long move costs nats in rounding alone.
        runaway = _runs_along_weak_axes(search, point, free, axes * weak) & weak.any() & ~collapsed
    # A funnel away from zero seems to end where its scale meets the rounding of the values that it pulls together.
    at_rounding = (point.rounding > _AT_ROUNDING) & ~problem.is_noise
    falling = falls_to_bound(problem, point.params) & free & (~arrived | at_rounding)
    astray, pulled_in = _test_bounds(search, point, pinned * ~collapsed, order, axes * ~weak)
    is_mode = arrived & ~saddle.any() & ~pulled_in
    no_answer = ~is_exact_fit(problem, point.report) | (is_mode & only_interpolates(problem, free, weak))
    status = status_of(
        endless=(collapsed & no_answer) | falling.any() | runaway,
        arrived=is_mode,
        exhausted=search.exhausted & ~arrived,
        flat=weak.any() | astray.any(),
        exact=collapsed,
    )
    trusted = xp.where(arrived, _slope_along(point, axes * (~weak & ~saddle)), 0)
    outcome = accept(point._replace(slope=trusted), free, status)._replace(gap=point.decrement)
    # Beside a weak axis even a tiny slope can make the last step a leap. It knows nothing of corners either.
    if may_hold(may_leap := (weak.any() | problem.has_corners) & ~collapsed):
        has_leapt = ~(search.at(outcome.vector).value < point.value + SAME_VALUE) & may_leap
        outcome = outcome._replace(vector=xp.where(has_leapt, point.params, outcome.vector))
    suspects = falling | astray | (collapsed & problem.is_noise)
    return outcome._replace(axes=axes, weak=weak | saddle, suspects=suspects, pinned=pinned * ~astray)


def accept(point: Point, free: Array, status: Array) -> Outcome:
    """The outcome after one last Newton step, which needs no pass over the rows."""
    none, axes = np.zeros(len(free), bool), point.geometry.basis * free[:, None]
    vector, value = point.params + free * point.newton_step, point.value - point.decrement
    return Outcome(vector, value, point.report, status, point.decrement, point.geometry, axes, none, none, 0 * none)


def has_short_axes(point: Point) -> Array:
    return point.geometry.lengths.max() < epsilon() ** -0.125


def improves(new: Outcome, old: Outcome) -> Array:
    """Lower wins; but an interior mode beats a runaway, and of two equals the sounder one wins."""
    lower = (new.value < old.value - SAME_VALUE) | ((new.value < old.value + SAME_VALUE) & (new.status < old.status))
    rescues = (old.status == Status.NO_OPTIMUM) & (new.status <= Status.EXACT_FIT)
    spoils = (new.status == Status.NO_OPTIMUM) & (old.status <= Status.EXACT_FIT)
    return rescues | (lower & ~spoils)


def on_bounds(problem: Problem, point: Point) -> Array:
    """-1 or 1 for each coordinate that has all but reached a bound, and would go on towards it.

    Near an optimum on a bound the objective is exponential in the coordinate, so Newton steps stay long while
    their gain vanishes.
    """
    xp, step = namespace(point, problem.edges), point.newton_step
    settled = point.decrement < xp.clip(4 * point.rounding**2, epsilon() ** 0.6, 1e-4)
    # Steps are as long on the way back from the other end.
    is_low = xp.where(problem.edges > 1, point.params < 0, point.params < problem.start + 2 * RISEN)
    heading = xp.where((step < -0.2) & (problem.edges > 0) & is_low, -1, (step > 0.2) & (problem.edges > 1) & ~is_low)
    if not under_trace():  # So near a bound, the axis may count as flat and have no step at all.
        is_there = falls_to_bound(problem, point.params) & (point.rounding < _AT_ROUNDING) & ~problem.is_noise
        heading = np.where(is_there & (heading == 0), np.where(is_low, -1, 1), heading)
    return heading * (settled & problem.free & ~has_collapsed(problem, point.report, point.rounding))


def has_collapsed(problem: Problem, report: Report, rounding: Array) -> Array:
    """Whether the noise scale is within about a hundred roundings of the targets or of the outputs."""
    sums = report.sums
    if not problem.noise.may_collapse:
        return np.False_
    # Terms that cancel round more coarsely than y does, but a scale in the first half of y's digits is real noise.
    is_tiny = sums.wall > sums.targets * (8 * epsilon() ** 0.5) ** 4
    at_wall = sums.wall > 8.0**-4 * namespace(sums).minimum(sums.targets, 1e3)
    # Very heavy tails pull a scale down so weakly that the rounding of a few interpolated rows holds it short of that.
    on_few_rows = (sums.wall > 128.0**-4 * sums.targets) & (sums.squares > 1e12 * sums.targets)
    return at_wall | on_few_rows | (is_tiny & ((rounding**2 > sums.targets / 100**2) | _is_lopsided(problem, sums)))


def _is_lopsided(problem: Problem, sums: Sums) -> Array:
    """Whether a line's least noise is so far below its typical one that a prior has merely halted a collapse."""
    if not (problem.is_linear and type(problem.model.likelihood) is Heteroscedastic):
        return np.False_
    xp = namespace(sums, problem.objective.resolution)
    log_typical = -(sums.log_likelihood + sums.squares / 2) / sums.targets - math.log(2 * math.pi) / 2
    log_least = xp.log(problem.objective.resolution).mean() - xp.log(sums.wall / sums.targets) / 4
    return log_typical - log_least > math.log(1e5)


def status_of(
    *,
    endless: Array = False,
    arrived: Array = True,
    exhausted: Array = False,
    flat: Array = False,
    exact: Array = False,
) -> Array:
    """The gravest of a solver's findings. `exhausted` tells only why it has not `arrived`."""
    status = choose(exact, np.int32(Status.EXACT_FIT), np.int32(Status.CONVERGED))
    status = choose(flat, np.int32(Status.NOT_IDENTIFIED), status)
    status = choose(arrived, status, choose(exhausted, np.int32(Status.MAX_STEPS), np.int32(Status.STALLED)))
    return choose(endless, np.int32(Status.NO_OPTIMUM), status)


def signal_rank(problem: Problem, free: Array, weak: Array) -> Array:
    """How many independent parameters, apart from the noise's, the fit used."""
    return (free & ~problem.is_noise).sum() - weak.sum()


def spare_targets(problem: Problem, free: Array, weak: Array) -> Array:
    """Distinct targets beyond those that the parameters could interpolate."""
    return problem.rows_counted * math.prod(problem.data.y.shape[1:]) - signal_rank(problem, free, weak)


def only_interpolates(problem: Problem, free: Array, weak: Array) -> Array:
    """Under a prior, an exact fit with no rows to spare is the scale collapsing, and no answer."""
    return (spare_targets(problem, free, weak) <= 0) & problem.with_prior


def is_degenerate(problem: Problem, report: Report, free: Array, weak: Array | None = None) -> Array:
    """Whether a collapse of the noise's scale is no answer, rather than an exact fit."""
    return ~is_exact_fit(problem, report) | only_interpolates(
        problem, free, np.zeros(0, bool) if weak is None else weak
    )


def _slope_along(point: Point, axes: Array) -> Array:
    """The part of the slope that lies along some orthonormal axes."""
    whitened = point.geometry.root @ axes
    return whitened @ (point.slope @ whitened)


def remaining_slope(search: Search, vector: Array, order: Array, axes: Array) -> tuple[Array, Array]:
    """Each coordinate's slope once the fit has adjusted along `axes`, and how much a move along them changes it."""
    slope, curvature = search.look(vector, search.problem.free, order, None)[1]
    shared = curvature @ axes
    return slope - shared @ (slope @ axes), np.linalg.norm(shared, axis=1)


def _test_bounds(search: Search, point: Point, pinned: Array, order: Array, axes: Array) -> tuple[Array, Array]:
    """Pinned coordinates that nothing presses against their bounds, and whether any is even pulled away."""
    astray = pinned != 0
    if not may_hold(astray):
        return astray, np.False_
    # Along a ridge, steps are long and gain nothing even far from any bound.
    is_far = search.at(point.params + _RUNAWAY * pinned).value > point.value + SAME_VALUE
    if under_trace() or is_far:
        return astray & is_far, np.False_
    slope, coupling = remaining_slope(search, point.params, order, axes)
    push, least = -pinned * slope, _PRESSED * coupling
    return astray & (push <= least), (push < -least).any()


def _test_curvature(
    search: Search, point: Point, free: Array, order: Array, arrived: Array
) -> tuple[Array, Array, Array]:
    """Axes of the curvature, those that are flat or unstable, and those that curve down.

    At a true mode the Hessian is all but constant across the last Newton step (Kantorovich's condition).
    On the way to separation, or along a ridge whose curvature is rounding, it changes by its own size.
    """
    geometry, xp = point.geometry, namespace(point, free)
    flat, axes = is_flat(geometry), geometry.basis * free[:, None]
    # If every axis is short, the step that led here may have shown as much.
    if not may_hold(arrived & ~((point.drift < _STABLE / 5) & has_short_axes(point))):
        return axes, flat, xp.zeros_like(flat)
    beyond = 3 * point.newton_step * (point.decrement > 4 * point.rounding**2)
    stride = xp.clip((1e4 if epsilon() < 1e-10 else 30) * epsilon() * geometry.lengths, epsilon() ** 0.5, 0.01) * ~flat
    nearby = point.params + free * beyond + axes @ xp.where(point.slope > 0, -stride, stride)  # so as not to cancel
    slope, curvature = search.look(nearby, free, order, geometry)[1]
    # A Hessian's rounding can be steady and pass for curvature along a very long axis. The slope is not fooled.
    moved, suspect = geometry.root @ (nearby - point.params), geometry.lengths > epsilon() ** -0.35
    flat = flat | (suspect & (abs(slope - point.slope) < 0.1 * abs(moved)) & (abs(moved) > stride / 2))
    # Both curvatures are zero along held coordinates, and the identity along the rest.
    expected = (geometry.root @ axes) * ~flat
    change = (curvature - expected.T @ expected) * (~flat & ~flat[:, None])
    change = xp.clip(xp.nan_to_num(change, nan=1e6), -1e6, 1e6)
    if not may_hold(flat.any() | (xp.linalg.norm(change) > _STABLE)):
        return axes, flat, flat
    values, rotation = xp.linalg.eigh(change + xp.diag(-1e7 * flat))
    saddle = (abs(values + 2) < _STABLE) & arrived
    return axes @ rotation, (abs(values) > _STABLE) & ~saddle, saddle


def runs_away(value_of: Callable[[Array], Array], vector: Array, value: Array, way: Array) -> Array:
    """Whether the objective is level ahead along `way`, and climbs somewhere behind."""
    onward, back = (value_of(vector + stride * way) - value for stride in (1, -4))
    return (onward < CERTIFIED + 64 * epsilon() * abs(value)) & (back > 0.1)


def _runs_along_weak_axes(search: Search, point: Point, free: Array, weak_axes: Array) -> Array:
    xp, metric = namespace(point, weak_axes), point.geometry.metric
    metric = xp.where(metric > 0, metric, 1.0)
    scaled = metric[:, None] * weak_axes
    scaled = scaled / xp.maximum(xp.linalg.norm(scaled, axis=0), epsilon())
    projection = scaled @ xp.linalg.pinv(scaled)
    travelled = point.params - search.problem.start
    # On the way to separation each Newton step adds about one logit, and the last one points the way.
    stride = point._replace(slope=_slope_along(point, weak_axes)).newton_step
    ways = [20 * stride, projection @ (metric * travelled) / metric, travelled]
    if search.problem.is_linear:  # It may have been started far out already.
        ways.append(projection @ (metric * point.params) / metric)

    def along(way: Array) -> Array:
        return runs_away(lambda vector: search.at(vector).value, point.params, point.value, free * way)

    return jax.lax.map(along, xp.stack(ways)).any() if under_trace() else np.bool_(any(map(along, ways)))


def falls_to_bound(problem: Problem, vector: Array) -> Array:
    travelled = vector - problem.start
    return ((problem.edges > 0) & (travelled < -_RUNAWAY)) | ((problem.edges > 1) & (travelled > _RUNAWAY))


def is_exact_fit(problem: Problem, report: Report) -> Array:
    """A scale that comes from the function's outputs collapses on some rows only, which is no exact fit."""
    return (report.sums.squares < 100 * report.sums.targets) & bool(problem.noise.names)
