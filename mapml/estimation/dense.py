"""The path for up to a thousand parameters: steer with Gauss-Newton, finish with Newton, then judge."""

from typing import Any

import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, choose, epsilon, may_hold, namespace, under_trace
from mapml.estimation import concave, diagnosis, plateaus
from mapml.estimation.search import Outcome, Search
from mapml.model import ReadyLikelihood
from mapml.objective.curvature import Order
from mapml.objective.design import POLISH_UP_TO_ROWS
from mapml.objective.problem import Problem
from mapml.solvers.geometry import Geometry, identity, is_flat
from mapml.solvers.newton import Point
from mapml.status import Status

_STEERING_TOLERANCE = 1e-7
_NOISE_STEPS, _STEERING_STEPS = 150, 1000
_STEPS_ON_SAMPLED_CURVATURE = 12


def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """Find and judge the mode nearest `start`. `tolerance` is in nats per parameter."""
    problem = search.problem
    if problem.is_quadratic and not under_trace():
        # The closed form: one Newton step. It is exact to rounding unless the problem is badly conditioned.
        point = search.newton(start, problem.free, Order.EXACT, 0.0, most=1)
        if concave.is_plain_mode(problem, point, epsilon() ** -0.5):
            return diagnosis.accept(point, problem.free, np.int32(Status.CONVERGED))
    is_large = problem.objective.rows.count > POLISH_UP_TO_ROWS
    if tolerance is None and is_large:
        tolerance = diagnosis.CERTIFIED
    if problem.sample is not None and tolerance is not None:
        shortcut = _from_sample(search, start, tolerance)
        if shortcut is not None:
            return shortcut
    is_plain = tolerance is None and concave.shows_its_faults(problem, start)
    if is_plain and concave.suits_least_squares(problem):
        shortcut = concave.from_least_squares(search, diagnosis.polished())
        if shortcut is not None:
            return shortcut
    outcome = finish(search, steer(search, start, prior_weight=1.0), tolerance, is_plain)
    if noise_can_hide_signal(problem):
        # From a start that explains nothing, a tight prior can hold the fit at a mode that calls it all noise.
        other = steer(search, steer(search, start, prior_weight=0.0)[0], prior_weight=1.0)
        if may_hold(_differ(other[0], outcome)):
            rival = finish(search, other, tolerance)
            outcome = choose(diagnosis.improves(rival, outcome), rival, outcome)
    return outcome


def steer(search: Search, vector: Array, prior_weight: float) -> tuple[Array, Geometry | None]:
    """Get near a mode. Far from one, Gauss-Newton curvature is a better guide than the Hessian."""
    problem = search.problem
    signal, noise = problem.free & ~problem.is_noise, problem.free & problem.is_noise

    def run(free: Array, geometry: Geometry | None = None, **options: Any) -> Point:
        return search.newton(
            vector, free, Order.GAUSS_NEWTON, _STEERING_TOLERANCE, geometry, prior_weight=prior_weight, **options
        )

    if problem.noise.least_squares:
        # With the scale profiled out this is least squares; for a linear function, its closed form in one step.
        point = run(signal, profile=True)
        vector, geometry = point.params, _rescaled(point)
        if scale_is_a_logarithm(problem):
            vector = vector + noise * namespace(point).log(point.unit)
            if not (problem.objective.priors or may_hold(noise.sum() > 1)):
                return vector, geometry
        return run(noise, geometry, most=_NOISE_STEPS).params, geometry
    if problem.is_linear and prior_weight:
        return vector, None
    if problem.noise.names:
        vector = run(noise, most=_NOISE_STEPS).params
    point = run(problem.free, most=_STEERING_STEPS)
    return point.params, point.geometry


def finish(
    search: Search, near: tuple[Array, Geometry | None], tolerance: float | None, is_plain: bool = False
) -> Outcome:
    """Newton steps to the mode, with coordinates that belong on a bound set there, and the verdict."""
    problem = search.problem
    nats = diagnosis.polished() if tolerance is None else tolerance * problem.space.size
    point = search.newton(near[0], problem.free, Order.EXACT, nats, near[1])
    point = plateaus.escaped(search, point, nats)
    if is_plain and concave.is_plain_mode(problem, point, nats):
        return diagnosis.accept(point, problem.free, np.int32(Status.CONVERGED))
    pinned = diagnosis.on_bounds(problem, point) * (tolerance is None)
    collapsed = diagnosis.has_collapsed(problem, point.report, point.rounding)
    free = problem.free & (pinned == 0) & ~(collapsed & problem.is_noise)
    # Second derivatives are noise in an exact fit, and may not exist where the first do.
    undefined = ~namespace(point).isfinite(point.value)
    order = namespace(collapsed, undefined).where(collapsed | undefined, Order.GAUSS_NEWTON, Order.EXACT)
    # An axis may look flat only beside a stiffness that the search has left behind, so then it starts afresh.
    any_flat = is_flat(point.geometry).any()
    if may_hold((free != problem.free).any() | any_flat | undefined):
        again = search.newton(point.params, free, order, nats, choose(any_flat, identity(len(free)), point.geometry))
        point = choose(again.value < np.inf, again, point)
    outcome = diagnosis.judge(search, point, free, order, pinned, collapsed, max(nats, diagnosis.CERTIFIED * len(free)))
    if tolerance is not None and may_hold(outcome.weak.any() | (outcome.status > Status.EXACT_FIT)):
        # A loose tolerance cannot tell a fault from a mode that is merely far from quadratic.
        return finish(search, (point.params, point.geometry), None)
    if problem.is_regression and not problem.is_linear:
        outcome = _with_regression_axes(search, outcome, free)
    return outcome


def _with_regression_axes(search: Search, outcome: Outcome, free: Array) -> Outcome:
    """Regression packages take their errors from J'J rather than the Hessian."""
    geometry = search.look(outcome.vector, free, Order.GAUSS_NEWTON, outcome.geometry)[0].geometry
    sound = outcome._replace(geometry=geometry, axes=geometry.basis * free[:, None], weak=is_flat(geometry))
    return choose(outcome.weak.any(), outcome, sound)


def _from_sample(search: Search, start: Array, tolerance: float) -> Outcome | None:
    """Solve on a sample of the rows, then correct on all of them. None if the sample cannot stand for them."""
    problem = search.problem
    rough = Search(problem.on_sample(), search.limit)
    guess = solve(rough, start, diagnosis.CERTIFIED)
    if guess.status != Status.CONVERGED or guess.weak.any() or guess.pinned.any():
        return None
    free, nats = problem.free, tolerance * problem.space.size
    order = Order.GAUSS_NEWTON if problem.is_regression else Order.EXACT
    vector, sampled = guess.vector, guess.geometry
    if problem.objective.by_gram:
        point = search.newton(vector, free, Order.NONE, 30 * nats, sampled, most=_STEPS_ON_SAMPLED_CURVATURE)
        vector = point.params + free * point.newton_step
    point = search.newton(vector, free, order, nats, sampled, most=_STEPS_ON_SAMPLED_CURVATURE)
    # The sample showed the mode to be sound. That carries over only if all the rows curve the same way.
    stretch = np.linalg.svdvals(point.geometry.root @ sampled.basis)
    if not (np.isfinite(point.value) and point.decrement <= nats and 0.5 < stretch.min() <= stretch.max() < 2):
        return None
    return diagnosis.accept(point, free, Status.CONVERGED)


def noise_can_hide_signal(problem: Problem) -> bool:
    """Whether a prior can make a mode that explains little: beside a free noise scale, or by its own heavy tails."""
    kinds = set(map(type, problem.signal_priors.values()))
    return bool(kinds and (problem.noise.names or kinds & {dist.Cauchy, dist.StudentT}))


def _differ(vector: Array, outcome: Outcome) -> Array:
    """Whether `vector` is over two standard errors from a sound outcome in some coordinate."""
    errors = (outcome.axes**2).sum(axis=1) ** 0.5
    return (outcome.status > Status.EXACT_FIT) | (abs(vector - outcome.vector) > 2 * errors).any()


def scale_is_a_logarithm(problem: Problem) -> bool:
    places = [r for r, s in zip(problem.regions, problem.space.slots, strict=True) if s.path[0] in problem.noise.names]
    return isinstance(problem.model.likelihood, ReadyLikelihood) and all(r.positive for r in places)


def _rescaled(point: Point) -> Geometry:
    """The geometry in nats, from one measured at a profiled scale."""
    geometry = point.geometry
    return geometry._replace(basis=geometry.basis * point.unit, root=geometry.root / point.unit)
