"""An interior-point path to a mode on kinks of any kind: of the noise, or of priors that tie parameters together.

The kinks are rounded off, and then sharpened tenfold at a time. The solutions come to lie on a straight line, whose
end at no rounding is the exact optimum. Every stage is the ordinary Newton solver, so this also runs under `jit`.
"""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from mapml.arrays import Array, cast, choose, epsilon, may_hold, namespace, to_host, under_trace
from mapml.estimation import dense, diagnosis
from mapml.estimation.search import Outcome, Search
from mapml.objective.corners import corners_at
from mapml.objective.curvature import Order
from mapml.objective.problem import Problem
from mapml.solvers.geometry import identity, is_flat
from mapml.solvers.newton import Point
from mapml.status import Status

_SHRINK = 0.1
_STEPS_PER_STAGE = 150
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
    """The rounded problem tells whether there is a mode at all. `search.problem` must have no boxes."""
    problem = search.problem
    with search.on(problem.softened(noise=1.0, prior=1.0)) as rounded:
        first = dense.solve(rounded, start, None)
    if problem.is_density and problem.kinks.slots:  # The rounded mode is the better guide for a sampler.
        return first._replace(value=search.beside(problem.softened()).at(first.vector).value)
    has_mode = (first.status == Status.CONVERGED) | (first.status == Status.NOT_IDENTIFIED)
    first = first._replace(held=np.zeros(len(start), bool))
    if not may_hold(has_mode | (first.status == Status.EXACT_FIT)):
        return first
    path = _follow(search, first)
    outcome = _conclude(search, path)
    improved = (first.status == Status.EXACT_FIT) & (outcome.status == Status.EXACT_FIT)
    return choose(has_mode | improved, outcome, first)


def _follow(search: Search, first: Outcome) -> _Path:
    problem, xp = search.problem, namespace(first)
    exact, blunt = (search.beside(problem.softened(noise=w, prior=w)).at(first.vector) for w in (0.0, 1 / epsilon()))
    count = problem.kinks.noise * problem.data.y.size + sum(problem.space.slots[i].size for i in problem.kinks.slots)
    # Kinks rounded that widely cost nothing, so the difference is the total distance from them.
    typical = xp.clip(xp.nan_to_num((exact.value - blunt.value) / count), epsilon() ** 0.75, 1 / epsilon())
    origin = _Stage(exact._replace(geometry=first.geometry), first.vector, 0 * first.vector, typical / _SHRINK)

    def sharpen(path: _Path) -> _Path:
        last, width = path.latest, path.latest.width * _SHRINK
        inner = dataclasses.replace(search, problem=problem.softened(noise=width, prior=width, barrier=width))
        inner.steps, inner.history = path.steps, []
        guess = last.vector + (width - last.width) * last.rate
        point = inner.newton(guess, problem.free, Order.EXACT, _CENTRED, last.point.geometry, most=_STEPS_PER_STAGE)
        centred = (point.decrement < xp.maximum(1e-3, 4 * point.rounding**2)) & xp.isfinite(point.value)
        vector = point.params + problem.free * point.newton_step * centred
        stage = _Stage(point, vector, (path.count > 0) * (last.vector - vector) / (last.width - width), width)
        value = search.beside(problem.softened()).at(_end(stage)).value
        if not under_trace():
            search.history.append(np.full(inner.steps - path.steps, value))
        # Along a tie the objective is level, and later stages only add rounding to the position.
        is_early = width > typical * epsilon() ** 0.4
        better = centred & (is_early | (value < path.value - 32 * epsilon() * abs(path.value)))
        best, lowest = choose(better, (stage, value), (path.best, path.value))
        done = ~centred | (point.rounding > epsilon() ** 0.25) | (width < 100 * epsilon() * typical) | inner.exhausted
        return _Path(stage, best, lowest, inner.steps, path.count + 1, done)

    path = _Path(origin, origin, exact.value, search.steps, np.int32(0), np.False_)
    if under_trace():
        path = jax.lax.while_loop(lambda path: ~path.done, sharpen, path._replace(steps=xp.int32(search.steps)))
    while not (under_trace() or path.done):
        path = sharpen(path)
    search.steps = path.steps
    at_rounding = path.best.point.rounding > epsilon() ** 0.25 * _SHRINK
    return path._replace(done=(path.best.width <= typical * epsilon() ** 0.3) | at_rounding)


def _end(stage: _Stage) -> Array:
    return cast(stage.vector - stage.width * stage.rate)


def _conclude(search: Search, path: _Path) -> Outcome:
    """Set on its corner whatever was heading there in proportion to the width, and judge the rest."""
    problem, best, xp = search.problem, path.best, namespace(path)
    end, travel = _end(best), -best.width * best.rate
    knot, slope = to_host(_corners(problem.softened().objective, end, problem.kinks.aligned))[:2]
    held = problem.free & (slope > 0) & (abs(end - knot) <= 0.9 * abs(best.vector - knot))
    # The log of the distance to a bound falls by 2.3 a stage, or by half that where the slope is zero there.
    pinned = xp.where((travel < -0.1) & (problem.edges > 0), -1, (travel > 0.1) & (problem.edges > 1))
    pinned = pinned * (problem.free & ~problem.is_noise & ~held)
    vector = cast(xp.where(held, knot, end - pinned * np.log(epsilon())))
    rest = problem.holding(held | (pinned != 0))
    if problem.kinks.noise or problem.kinks.slots != problem.kinks.aligned:
        outcome = _judge_on_kinks(search, rest, vector, best)
    else:
        with search.on(rest.softened()) as smooth:
            outcome = dense.finish(smooth, (vector, None), None)
        # The rounded problem had a mode, so a way that seems level up to a kink does not lead to infinity.
        is_ridge = (outcome.status == Status.NO_OPTIMUM) & ~outcome.suspects.any()
        outcome = outcome._replace(status=choose(is_ridge, np.int32(Status.NOT_IDENTIFIED), outcome.status))
    unfinished = diagnosis.first_that_holds((search.exhausted, Status.MAX_STEPS), (True, Status.STALLED))
    falling = diagnosis.falls_to_bound(problem, path.latest.vector) & (pinned == 0) & ~path.done
    status = choose(path.done | (outcome.status == Status.NO_OPTIMUM), outcome.status, unfinished)
    status = choose(falling.any(), np.int32(Status.NO_OPTIMUM), status)
    return outcome._replace(
        status=status, suspects=outcome.suspects | falling, pinned=outcome.pinned + pinned, held=held
    )


_corners = jax.jit(corners_at, static_argnums=2)


def _judge_on_kinks(search: Search, problem: Problem, vector: Array, best: _Stage) -> Outcome:
    """Noise on a kink has no curvature, so its expected curvature stands in. A prior's kink ties what is on it."""
    expected = search.beside(problem.softened(prior=best.width, expected=1.0))
    geometry = identity(len(vector))
    for _ in range(3):  # Each look resolves half of the digits that the last one could not.
        geometry = expected.look(vector, problem.free, Order.GAUSS_NEWTON, geometry)[0].geometry
    point = search.beside(problem.softened()).at(vector)
    point = point._replace(geometry=geometry, slope=0 * point.slope)
    weak, collapsed = is_flat(point.geometry), diagnosis.has_collapsed(problem, point.report, 0.0)
    no_answer = diagnosis.is_degenerate(problem, point.report, problem.free, weak)
    status = diagnosis.first_that_holds(
        (collapsed & no_answer, Status.NO_OPTIMUM), (weak.any(), Status.NOT_IDENTIFIED), (collapsed, Status.EXACT_FIT)
    )
    # However sharp the kinks, the barrier stays loose along a stretch where the objective is level.
    loose, errors = ((axes.basis**2).sum(axis=1) for axes in (best.point.geometry, geometry))
    tied = problem.free & (loose > 100 * best.width * errors) & (status == Status.CONVERGED)
    suspects = tied | (collapsed & problem.is_noise)
    return diagnosis.accept(point, problem.free, status)._replace(weak=weak, suspects=suspects)
