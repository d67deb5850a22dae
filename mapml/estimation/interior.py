"""An interior-point path to a mode on kinks of any kind: of the noise, or of priors that tie parameters together.

The kinks are rounded off, and then sharpened tenfold at a time. The solutions come to lie on a straight line, whose
end at no rounding is the exact optimum. Every stage is the ordinary Newton solver, so this also runs under `jit`.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mapml.arrays import Array, cast, choose, epsilon, may_hold, namespace, to_host, under_trace
from mapml.compiling import compiled
from mapml.estimation import dense, diagnosis
from mapml.estimation.search import Outcome, Search
from mapml.objective.corners import corners_at
from mapml.objective.curvature import Order
from mapml.objective.problem import Problem
from mapml.objective.regions import Region
from mapml.solvers.geometry import Geometry, flat_length, identity, is_flat, sensitivities
from mapml.solvers.newton import Point
from mapml.status import Status

_SHRINK = 0.1
_STEPS_PER_STAGE = 150
_MOST_ROUNDING = 0.1  # in a stage's own standard deviations
_TILT = 1e-8  # nats that the rounding of a copied column can make of a lasso's tie
_SLACK = 1e-6  # of a kink's slope
_CENTRED = 1e-6  # the decrement at which a stage ends, in units of the width


class _Stage(NamedTuple):
    point: Point
    vector: Array  # the solution at `width`
    rate: Array  # its derivative by the width
    width: Array


class _Path(NamedTuple):
    latest: _Stage
    best: _Stage
    value: Array  # of the true objective where the line through `best` ends
    steps: Array
    count: Array
    done: Array


def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """The rounded problem tells whether there is a mode at all. `search.problem` must have no boxes but fences."""
    problem = search.problem
    with search.on(problem.softened(noise=1.0, prior=1.0, barrier=problem.is_boxed)) as rounded:
        first = dense.solve(rounded, start, None)
    if problem.is_density and problem.kinks.slots:  # The rounded mode is the better guide for a sampler.
        return first._replace(value=search.beside(problem.softened()).at(first.vector).value)
    has_mode = (first.status == Status.CONVERGED) | (first.status == Status.NOT_IDENTIFIED)
    first = first._replace(held=np.zeros(len(start), bool))
    if not may_hold(has_mode | (first.status == Status.EXACT_FIT)):
        return first
    path = _follow(search, first)
    outcome = _conclude(search, path)
    # Sharper kinks add no curvature, so only a corner can settle what the rounded problem left open.
    is_open = (first.status == Status.NOT_IDENTIFIED) & ~(outcome.held.any() | outcome.pinned.any())
    still_open = first._replace(vector=outcome.vector, value=outcome.value, report=outcome.report)
    outcome = choose(is_open & (outcome.status == Status.CONVERGED), still_open, outcome)
    improved = (first.status == Status.EXACT_FIT) & (outcome.status == Status.EXACT_FIT)
    return choose(has_mode | improved, outcome, first)


def _follow(search: Search, first: Outcome) -> _Path:
    problem, xp = search.problem, namespace(first)
    exact, blunt = (search.beside(problem.softened(noise=w, prior=w)).at(first.vector) for w in (0.0, 1 / epsilon()))
    count = problem.kinks.noise * problem.data.y.size + sum(problem.space.slots[i].size for i in problem.kinks.slots)
    # Kinks rounded that widely cost nothing, so the difference is the total distance from them.
    typical = xp.clip(xp.nan_to_num((exact.value - blunt.value) / count), epsilon() ** 0.75, 1 / epsilon())
    typical = cast(1) if problem.is_boxed else typical
    # A heavy row counts towards `typical` that many times, and so does whatever it is short of its kink.
    weights, unit = problem.data.weights, typical
    if problem.kinks.noise and weights is not None:
        unit = typical / xp.maximum(weights.sum() / len(weights), 1) ** 2
    origin = _Stage(exact._replace(geometry=first.geometry), first.vector, 0 * first.vector, typical / _SHRINK)

    def sharpen(path: _Path) -> _Path:
        last, width = path.latest, path.latest.width * _SHRINK
        inner = dataclasses.replace(search, problem=problem.softened(noise=width, prior=width, barrier=width))
        inner.steps, inner.history = path.steps, []
        guess = last.vector + (width - last.width) * last.rate
        if problem.is_boxed:
            guess = choose((np.clip(guess, *fences(problem)) == guess).all(), guess, last.vector)
        point = inner.newton(guess, problem.free, Order.EXACT, _CENTRED, last.point.geometry, most=_STEPS_PER_STAGE)
        centred = (point.decrement < xp.maximum(0.01, 50 * point.rounding)) & xp.isfinite(point.value)
        centred &= inner.steps - path.steps < _STEPS_PER_STAGE  # Along a bent valley the decrement says too little.
        # An axis that turns flat this soon is no tie, but more than the precision can resolve.
        centred &= ~is_flat(point.geometry).any() | first.weak.any() | (width < unit * epsilon() ** 0.25)
        vector = point.params + problem.free * point.newton_step * centred
        stage = _Stage(point, vector, (path.count > 0) * (last.vector - vector) / (last.width - width), width)
        value = search.beside(problem.softened()).at(_end(problem, stage)).value
        if not under_trace():
            search.history.append(np.full(inner.steps - path.steps, value))
        # Along a tie the objective is level, and later stages only add rounding to the position.
        is_early = (width > unit * epsilon() ** 0.4) & (point.decrement < xp.maximum(0.01, 4 * point.rounding**2))
        least_gain = 32 * epsilon() * abs(path.value) + _TILT * (not problem.kinks.noise)
        better = centred & (is_early | (value < path.value - least_gain))
        best, lowest = choose(better, (stage, value), (path.best, path.value))
        is_lost = point.rounding > xp.where(width > unit * epsilon() ** 0.4, _MOST_ROUNDING, epsilon() ** 0.25)
        done = ~centred | is_lost | (width < 100 * epsilon() * typical) | inner.exhausted
        return _Path(stage, best, lowest, inner.steps, path.count + 1, done)

    path = _Path(origin, origin, exact.value, search.steps, np.int32(0), np.False_)
    if under_trace():
        path = jax.lax.while_loop(lambda path: ~path.done, sharpen, path._replace(steps=xp.int32(search.steps)))
    while not (under_trace() or path.done):
        path = sharpen(path)
    search.steps = path.steps
    at_rounding = path.best.point.rounding > _MOST_ROUNDING * _SHRINK**2
    at_rounding &= ~is_flat(path.latest.point.geometry).any() | first.weak.any()  # Else the curvature gave out first.
    return path._replace(done=(path.best.width <= unit * epsilon() ** 0.3) | at_rounding)


def _end(problem: Problem, stage: _Stage) -> Array:
    end = stage.vector - stage.width * stage.rate
    return cast(np.clip(end, *fences(problem)) if problem.is_boxed else end)


def fences(problem: Problem) -> tuple[Array, ...]:
    lower, upper = zip(*((place if place.fenced else Region()).limits() for place in problem.regions), strict=True)
    return tuple(
        np.where(problem.free, problem.space.join(list(ends)), far) for ends, far in ((lower, -np.inf), (upper, np.inf))
    )


def _conclude(search: Search, path: _Path) -> Outcome:
    """Set on its corner whatever was heading there in proportion to the width, and judge the rest."""
    problem, best, xp = search.problem, path.best, namespace(path)
    end, travel = _end(problem, best), -best.width * best.rate
    knot, slope = to_host(_corners(problem.softened().objective, end, problem.kinks.aligned))[:2]
    # Deep inside a rounded kink, the way that a coordinate heads is only noise.
    reach = xp.minimum(best.width / slope, xp.linalg.norm(best.point.geometry.basis, axis=1))
    held = problem.free & (slope > 0) & (abs(end - knot) <= xp.maximum(0.9 * abs(best.vector - knot), reach))
    # The log of the distance to a bound falls by 2.3 a stage, or by half that where the slope is zero there.
    pinned = xp.where((travel < -0.1) & (problem.edges > 0), -1, (travel > 0.1) & (problem.edges > 1))
    pinned = pinned * (problem.free & ~problem.is_noise & ~held)
    for fence in fences(problem) if problem.is_boxed else ():
        is_there = (end - fence) / (best.vector - fence) <= 0.9
        held, knot = held | is_there, np.where(is_there, fence, knot)
    vector = _placed(problem, best, end - pinned * np.log(epsilon()), held, knot)
    if problem.kinks.noise and not under_trace():  # If rounding ended the path early, its line may cross a kink.
        short = _placed(problem, best, best.vector - pinned * np.log(epsilon()), held, knot)
        exact = search.beside(problem.softened())
        vector = short if exact.at(short).value < exact.at(vector).value - _TILT else vector
    rest = problem.holding(held | (pinned != 0))
    if problem.kinks.noise or problem.kinks.slots != problem.kinks.aligned:
        outcome = _judge_on_kinks(search, rest, vector, best)
    else:
        with search.on(rest.softened()) as smooth:
            outcome = dense.finish(smooth, (vector, None), None)
        if not under_trace() and outcome.status == Status.CONVERGED:
            outcome, held = _released(search, outcome, best, held, knot, slope)
        # The rounded problem had a mode, so a way that seems level up to a kink does not lead to infinity.
        is_ridge = (outcome.status == Status.NO_OPTIMUM) & ~outcome.suspects.any()
        outcome = outcome._replace(status=choose(is_ridge, np.int32(Status.NOT_IDENTIFIED), outcome.status))
    unfinished = diagnosis.status_of(arrived=False, exhausted=search.exhausted)
    falling = diagnosis.falls_to_bound(problem, path.latest.vector) & (pinned == 0) & ~path.done
    status = choose(path.done | (outcome.status == Status.NO_OPTIMUM), outcome.status, unfinished)
    status = choose(falling.any(), np.int32(Status.NO_OPTIMUM), status)
    gap = outcome.gap + problem.kinks.noise * best.width  # Rounding may have stopped the kinks from getting sharper.
    suspects, pinned = outcome.suspects | falling, outcome.pinned + pinned
    return outcome._replace(status=status, gap=gap, suspects=suspects, pinned=pinned, held=held)


def _released(
    search: Search, outcome: Outcome, best: _Stage, held: Array, knot: Array, slope: Array
) -> tuple[Outcome, Array]:
    """A coordinate whose optimum is barely off its kink looks, along the path, like one that is on it."""
    problem = search.problem.softened()
    if not (on_kink := held & (slope > 0) & (problem.edges == 0)).any() or problem.is_boxed:
        return outcome, held
    push = abs(diagnosis.remaining_slope(search.beside(problem), outcome.vector, Order.EXACT, outcome.axes)[0])
    if not (loose := on_kink & (push > slope * (1 + _SLACK))).any():
        return outcome, held
    with search.on(problem.holding(held & ~loose)) as smooth:
        freed = dense.finish(smooth, (_placed(problem, best, best.vector, held & ~loose, knot), None), None)
    is_better = freed.status <= Status.NOT_IDENTIFIED and freed.value < outcome.value + diagnosis.CERTIFIED
    return (freed, held & ~loose) if is_better else (outcome, held)


def _placed(problem: Problem, stage: _Stage, vector: Array, held: Array, knot: Array) -> Array:
    """With the held coordinates on their corners. The others make up for that move, which a narrow valley needs."""
    if not under_trace() and held.any() and np.isfinite(axes := stage.point.geometry.basis).all():
        sizes = np.linalg.norm(axes[held], axis=1)
        move = np.linalg.lstsq(axes[held] / sizes[:, None], (knot - vector)[held] / sizes)[0]
        vector = vector + problem.free * (axes @ move)
    return cast(namespace(vector, held).where(held, knot, vector))


_corners = compiled(2)(corners_at)


def _unbent(expected: Search, vector: Array, geometry: Geometry) -> tuple[Geometry, Array]:
    """Less the curvature that the map to a bound makes of the prior's slope, which expected noise does not offset.

    With it come the axes along which a heavy-tailed prior curves down more than the noise curves up.
    """
    problem, xp = expected.problem, namespace(vector, geometry)
    slope, curvature = expected.look(vector, problem.free, Order.GAUSS_NEWTON, geometry)[1]
    bend = xp.where(problem.edges > 1, -xp.tanh(vector / 2), problem.edges) * (problem.free & ~problem.is_noise)
    extra = ~problem.free * sensitivities(geometry) ** 2 - bend * (slope @ geometry.root)
    values, vectors = xp.linalg.eigh(xp.nan_to_num(curvature + geometry.basis.T * extra @ geometry.basis))
    roots = abs(values) ** 0.5
    basis, root = geometry.basis @ vectors / roots, roots[:, None] * vectors.T @ geometry.root
    return geometry._replace(basis=basis, root=root), values < 0


def _judge_on_kinks(search: Search, problem: Problem, vector: Array, best: _Stage) -> Outcome:
    """Noise on a kink has no curvature, so its expected curvature stands in. A prior's kink ties what is on it."""
    tie = best.width * (problem.kinks.slots != problem.kinks.aligned)
    expected, geometry = search.beside(problem.softened(prior=tie, expected=1.0)), identity(len(vector))
    for _ in range(3):  # Each look resolves half of the digits that the last one could not.
        geometry = expected.look(vector, problem.free, Order.GAUSS_NEWTON, geometry)[0].geometry
    weak = geometry.lengths > flat_length() / 100  # Nothing else tests whether so long an axis can be trusted.
    if problem.kinks.noise and problem.objective.priors:
        geometry, weak = choose(weak.any(), (geometry, weak), _unbent(expected, vector, geometry))
    point = search.beside(problem.softened()).at(vector)
    point = point._replace(geometry=geometry, slope=0 * point.slope)
    collapsed = diagnosis.has_collapsed(problem, point.report, 0.0)
    no_answer = diagnosis.is_degenerate(problem, point.report, problem.free, weak)
    status = diagnosis.status_of(endless=collapsed & no_answer, flat=weak.any(), exact=collapsed)
    # However sharp the kinks, the barrier stays loose along a stretch where the objective is level.
    loose, errors = ((axes.basis**2).sum(axis=1) for axes in (best.point.geometry, geometry))
    tied = problem.free & (loose > 100 * best.width * errors) & (status == Status.CONVERGED)
    suspects = tied | (collapsed & problem.is_noise)
    return diagnosis.accept(point, problem.free, status)._replace(weak=weak, suspects=suspects)
