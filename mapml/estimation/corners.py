"""Modes on kinks and in boxes: which method goes first, and what follows if it cannot certify its answer."""

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, epsilon, to_host, under_trace
from mapml.estimation import dense, diagnosis, homotopy, interior, large, proximal
from mapml.estimation.search import Outcome, Search, evaluate
from mapml.estimation.uncertainty import AT_THE_BOUND
from mapml.networks import networks_in
from mapml.objective.corners import SMALL_UP_TO
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.status import Status


def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    problem, is_large = search.problem, len(start) > DENSE_UP_TO
    if is_large and not under_trace() and (problem.is_density or (problem.kinks.noise and _has_own_corners(problem))):
        return _in_stages(search, start, tolerance)
    if under_trace() or problem.is_density or problem.kinks.noise or not _has_own_corners(problem):
        outcome = interior.solve(search, start, tolerance)
        return outcome._replace(axes=None, geometry=None) if is_large else outcome
    if not problem.is_linear and not problem.is_boxed and len(start) <= SMALL_UP_TO and not networks_in(problem.model):
        outcome = interior.solve(search, start, tolerance)
        # Rounding a lasso's kinks can let it interpolate, where the lasso itself would not.
        rival = _proximal(search, start, tolerance) if outcome.status > Status.NOT_IDENTIFIED else outcome
        return rival if rival.status == Status.CONVERGED else outcome
    if is_large and not (problem.is_linear or problem.kinks.slots):
        # L-BFGS needs no Hessian, and is the whole answer unless it was heading for a bound.
        outcome = _without_boxes(search, start, tolerance)
        exact = _proximal(search, outcome.vector, tolerance) if np.any(outcome.held) else outcome
        return exact if exact.status == Status.CONVERGED else outcome._replace(held=np.False_)
    if (lasso := homotopy.solve(search)) is not None:
        return lasso
    outcome = _proximal(search, start, tolerance)
    sunk = problem.is_noise & (outcome.vector < problem.start + 1)
    collapsed = outcome.status == Status.NO_OPTIMUM and (outcome.suspects & sunk).any()
    is_final = collapsed or outcome.status in (Status.CONVERGED, Status.MAX_STEPS) or not np.isfinite(outcome.value)
    if is_final or (is_large and problem.kinks.slots) or networks_in(problem.model):
        return outcome
    slower = _without_boxes(search, start, tolerance)
    is_tie = outcome.status == Status.NOT_IDENTIFIED and abs(slower.value - outcome.value) < diagnosis.SAME_VALUE
    if is_tie and slower.status != Status.CONVERGED and np.any(outcome.weak):
        return outcome  # The map to a bound bends the ridge, so the slower way stops beside it.
    if is_tie and slower.status == Status.STALLED and slower.geometry is not None:  # Rounding tilts it.
        return slower._replace(status=outcome.status, weak=slower.geometry.lengths > epsilon() ** -0.45)
    return slower


def _has_own_corners(problem: Problem) -> bool:
    """Whether each prior's kink stands at a value of one coordinate."""
    places = [problem.regions[i] for i in problem.kinks.slots]
    return problem.kinks.slots == problem.kinks.aligned and all(p.everywhere or p.boxed for p in places)


def _proximal(search: Search, start: Array, tolerance: float | None) -> Outcome:
    problem = search.problem
    with search.on(problem.softened()) as exact:
        outcome = proximal.solve(exact, start, tolerance)
        noise = problem.is_noise & problem.free & (problem.edges > 0)
        if dense.noise_can_hide_signal(problem) and noise.any() and outcome.status == Status.CONVERGED:
            # A tight prior can hold the fit at a mode that calls the signal noise, so look again from below.
            is_tall, fall = problem.data.y.size > len(start), (problem.start - outcome.vector)[noise].max()
            if is_tall or fall < 0.35:
                rival = proximal.solve(exact, outcome.vector - noise * (6 if is_tall else 1.5), tolerance)
                outcome = rival if diagnosis.improves(rival, outcome) else outcome
    if problem.is_regression and not problem.is_linear and outcome.axes is not None:
        with search.on(problem.holding(outcome.held)) as smooth:
            outcome = dense.finish(smooth, (outcome.vector, None), tolerance)._replace(held=outcome.held)
    return outcome


def _without_boxes(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """The slower way, which keeps its digits however badly the problem is conditioned, and can tell why it fails."""
    problem = search.problem
    if not problem.is_boxed:
        return interior.solve(search, start, tolerance)
    mapped, boxed = problem.without_boxes(), problem.space.join([place.boxed for place in problem.regions])
    with search.on(mapped) as inner:
        method = interior if mapped.has_corners else dense if len(start) <= DENSE_UP_TO else large
        found = method.solve(inner, mapped.start, tolerance)

    def in_boxes(vector: Array) -> Array:
        pairs = zip(mapped.space.decode(vector).working, problem.regions, strict=True)
        return jnp.where(boxed, problem.space.join([value if place.boxed else 0 for value, place in pairs]), vector)

    at = cast(found.vector + AT_THE_BOUND * found.pinned * boxed)
    vector, slopes = to_host(jax.jvp(in_boxes, (at,), (np.ones_like(at),)))
    if found.axes is None:  # L-BFGS only nears a bound.
        return found._replace(
            vector=vector, held=boxed & (abs(found.vector - mapped.start) > 3) & (not problem.is_linear)
        )
    held = found.held | (boxed & (found.pinned != 0))
    return found._replace(vector=vector, axes=slopes[:, None] * found.axes, pinned=found.pinned * ~boxed, held=held)


def _in_stages(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """Many parameters and kinked noise: sharpen until the width times the number of kinks is within tolerance."""
    problem = search.problem
    if problem.is_density:
        with search.on(problem.softened(noise=1.0, prior=1.0)) as rounded:
            return large.solve(rounded, start, tolerance)
    method = proximal if problem.kinks.slots or problem.is_boxed or len(start) <= 3 * DENSE_UP_TO else large
    width, allowed = 1.0, 1e-3 * (tolerance or diagnosis.CERTIFIED) * len(start) / problem.data.y.size
    while True:
        with search.on(problem.softened(noise=width)) as rounded:
            outcome = method.solve(rounded, start, width * 1e-3 / len(start))
        if outcome.status != Status.CONVERGED or width <= allowed:
            return outcome._replace(value=evaluate(problem.objective, outcome.vector)[0])
        start, width = outcome.vector, width / 4
