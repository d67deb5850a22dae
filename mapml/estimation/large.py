"""The path for many parameters: preconditioned L-BFGS, certified by conjugate gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, cast, epsilon, may_hold, namespace, to_host, under_trace
from mapml.estimation import diagnosis, separation
from mapml.estimation.search import Outcome, Search, evaluate
from mapml.estimation.whitening import Structured, Whitener, Whitening, sketched
from mapml.objective.curvature import Report
from mapml.objective.density import Objective, value_at
from mapml.objective.problem import Problem
from mapml.solvers import loop
from mapml.solvers.first_order import monitored
from mapml.status import Status

_CONJUGATE_STEPS = 400
_MEMORY = 20
_PATIENCE = 80  # steps, after which a fit that provably has no end is given up
_SETTLED = 1e-8  # nats; from here, twenty Newton steps at once still leave the objective level


class Certificate(NamedTuple):
    value: Array
    report: Report
    step: Array  # Newton's
    decrement: Array
    bend: Array  # the curvature along that step, three steps on, over what it is here


def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """Rounds of L-BFGS, each whitened afresh, until the Newton decrement is small and the curvature steady."""
    problem, vector, whitener = search.problem, start, Whitener(search.problem)
    allowed = (diagnosis.CERTIFIED if tolerance is None else tolerance) * len(start)
    # Without a prior a few rows may be separated, which shows only once all else has settled.
    target, finest = allowed * (1e-4 if _has_flat_prior(search) else 1), min(allowed, 1e5 * epsilon())
    exacting = whitener.is_structured and _has_flat_prior(search)
    if exacting:
        target = min(target, max(_SETTLED, finest))
    if under_trace():
        vector, whiten = _traced_rounds(search, whitener, start, target)
        return _verdict(search, vector, whiten, _prove(search, vector, whiten), allowed)
    previous, last_decrement, whiten = np.inf, np.inf, whitener(vector)
    while True:
        vector, settled = _descend(search, vector, whiten, allowed * 1e-4 if exacting else target, whitener.steps())
        if exacting and not settled and search.steps >= _PATIENCE and (loose := separation.unopposed(problem)).any():
            return _abandoned(problem, vector, loose)
        if exacting or not (settled or search.exhausted):  # Under a stale one, faded curvature would pass for none.
            whiten = whitener(vector)
        if not (settled or search.exhausted):
            continue
        proof = _prove(search, vector, whiten)
        steady = abs(proof.bend - 1) < 0.25
        if search.exhausted or not proof.value < previous - finest / 10:
            break
        if proof.decrement <= target and (steady or target <= finest):
            break
        if problem.is_linear and proof.decrement <= 1e-4 * allowed and _runaway(search, vector, whiten, proof).any():
            break
        if exacting and steady and last_decrement / 2 < proof.decrement <= allowed:
            break  # It is only fitting the rounding in a redundant column.
        previous, last_decrement = proof.value, proof.decrement
        target = max(target / 100, finest) if proof.decrement <= target else target
        if evaluate(problem.objective, vector + proof.step)[0] < proof.value:
            vector = vector + proof.step
        if not exacting:
            whiten = whitener(vector)
    return _verdict(search, vector, whiten, proof, allowed)


def _traced_rounds(search: Search, whitener: Whitener, start: Array, nats: float) -> tuple[Array, Whitening]:
    """Rounds of doubling length as one compiled loop, until two in a row have settled."""

    def one_round(state: tuple[Any, ...]) -> tuple[Any, ...]:
        vector, _, steps, most, calm = state
        inner, whiten = Search(search.problem, search.limit, steps=steps), whitener(vector)
        vector, settled = _descend(inner, vector, whiten, nats, most)
        return vector, whiten, inner.steps, jnp.minimum(2 * most, search.limit), settled * (calm + 1)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(whitener, start))
    first = start, blank, jnp.int32(search.steps), jnp.int32(whitener.steps()), jnp.int32(0)
    vector, whiten, search.steps, *_ = jax.lax.while_loop(
        lambda state: (state[4] < 2) & (state[2] < search.limit), one_round, first
    )
    return vector, whiten


def judge(search: Search, vector: Array, tolerance: float) -> Outcome:
    """The verdict on a point that some other optimiser found."""
    whiten = Whitener(search.problem)(vector)
    return _verdict(search, vector, whiten, _prove(search, vector, whiten), tolerance * len(vector))


def scales(problem: Problem, vector: Array) -> Array:
    """A rough standard deviation for each coordinate."""
    return np.asarray(sketched(problem.objective, vector, cast(problem.free)).scale)


def _verdict(search: Search, vector: Array, whiten: Whitening, proof: Certificate, nats: float) -> Outcome:
    problem, xp = search.problem, namespace(vector, proof)
    arrived = (proof.decrement >= 0) & (proof.decrement <= nats)
    fading = arrived & ~(proof.bend > 0.25) & (proof.decrement > epsilon())
    runaway = _runaway(search, vector, whiten, proof)
    way, fading = abs(xp.where(runaway.any(), runaway, proof.step)), fading | runaway.any()
    heading = way > 0.1 * way.max()
    collapsed = diagnosis.has_collapsed(problem, proof.report, 0.0)
    falling = diagnosis.falls_to_bound(problem, vector) & ~arrived
    flat = xp.zeros(len(vector), bool)
    if _has_flat_prior(search) and may_hold((arrived | collapsed) & ~fading):
        flat = to_host(_flat_coordinates(problem.objective, vector, whiten)) & problem.free
        if isinstance(whiten, Structured) and not under_trace() and flat.any() and not collapsed:
            # What is flat for a linear function is so everywhere. If it was not at the start, it has run off.
            fading = not _flat_coordinates(problem.objective, problem.start, Whitener(problem)(problem.start)).any()
            heading = flat
    degenerate = collapsed & diagnosis.is_degenerate(problem, proof.report, problem.free)
    status = diagnosis.status_of(
        endless=degenerate | falling.any() | (fading & (heading & (problem.edges == 0)).any()),
        arrived=arrived | collapsed,
        exhausted=search.exhausted,
        flat=flat.any(),
        exact=collapsed,
    )
    suspects = falling | flat | (fading & heading) | (collapsed & problem.is_noise)
    lowest = xp.where(xp.isfinite(proof.value), proof.value, np.inf)
    return Outcome.without_axes(vector, lowest, proof.report, status, proof.decrement)._replace(suspects=suspects)


def _abandoned(problem: Problem, vector: Array, suspects: Array) -> Outcome:
    lowest, report = evaluate(problem.objective, vector)
    outcome = Outcome.without_axes(vector, lowest, report, np.int32(Status.NO_OPTIMUM), cast(np.inf))
    return outcome._replace(suspects=suspects)


def _prove(search: Search, vector: Array, whiten: Whitening) -> Certificate:
    # A separated direction holds almost none of the slope, so only a close solution gives its part of the step.
    is_close = isinstance(whiten, Structured) and _has_flat_prior(search)
    objective, tolerance = search.problem.objective, cast(epsilon() ** 0.45 if is_close else 0.03)
    return to_host(objective.awaited(_certify, objective, vector, whiten, tolerance))


def _runaway(search: Search, vector: Array, whiten: Whitening, proof: Certificate) -> Array:
    """A way along which the objective never rises again, or zeros."""
    problem, xp = search.problem, namespace(vector, proof)
    ways = [vector - problem.start]
    if isinstance(whiten, Structured) and _has_flat_prior(search):
        # Each Newton step adds about one logit to separated rows, until rounding leaves its sign to chance.
        ways += [20 * proof.step, -20 * proof.step]

    def along(way: Array) -> Array:
        return diagnosis.runs_away(lambda at: evaluate(problem.objective, at)[0], vector, proof.value, way)

    found = jax.lax.map(along, xp.stack(ways)) if under_trace() else np.array([along(way) for way in ways])
    return xp.where(found.any(), xp.stack(ways)[found.argmax()], 0)


def _has_flat_prior(search: Search) -> bool:
    problem = search.problem
    covered = [problem.with_prior and prior is not None for prior in problem.priors]
    slots = zip(problem.space.slots, covered, strict=True)
    exempt = problem.noise.names | ({"intercept"} if problem.is_linear else set())
    return any(slot.size and not has_prior and slot.path[0] not in exempt for slot, has_prior in slots)


def _descend(search: Search, origin: Array, whiten: Whitening, nats: float, most: int) -> tuple[Array, Array]:
    def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
        return _lbfgs_leg(search.problem.objective, origin, whiten, run, tolerance, limit)

    zero = np.zeros(whiten.size, origin.dtype)
    state = search.complete(leg, loop.begin(zero, to_host(_lbfgs_start(zero))), 0.1 * nats, most).state
    return to_host(_moved(origin, whiten, state.best)), state.stuck | (state.gap <= 0.1 * nats)


def _lbfgs(window: int) -> optax.GradientTransformationExtraArgs:
    return monitored(optax.lbfgs(memory_size=_MEMORY), window, nats_per_unit=1.0)


_lbfgs_start = jax.jit(_lbfgs(1).init)


@jax.jit
def _lbfgs_leg(
    objective: Objective, origin: Array, whiten: Whitening, run: loop.Run, tolerance: Array, limit: Array
) -> loop.Run:
    def value_of(step: Array) -> Array:
        return value_at(objective, origin + whiten(step))

    def measured(step: Array, state: Any) -> tuple[Array, dict[str, Any]]:
        value, gradient = optax.value_and_grad_from_state(value_of)(step, state=state.inner)
        return gradient, {"value": value, "value_fn": value_of}

    # Under a close whitening, a few steps that gain nothing are enough to call for the certificate.
    return loop.advance(_lbfgs(3 if isinstance(whiten, Structured) else 10), measured, run, tolerance, limit)


@jax.jit
def _moved(origin: Array, whiten: Whitening, step: Array) -> Array:
    return origin + whiten(step)


def _damping(whiten: Whitening) -> float:
    """A structured whitening stretches a flat direction so far that its rounding would pass for a slope."""
    return epsilon() ** 0.6 * isinstance(whiten, Structured)


def _solve_whitened(objective: Objective, vector: Array, whiten: Whitening, right: Array, tolerance: Array) -> Array:
    def product(v: Array) -> Array:
        return whiten.transpose(objective.hessian_times(vector, whiten(v))) + _damping(whiten) * v

    return jax.scipy.sparse.linalg.cg(product, whiten.transpose(right), tol=tolerance, maxiter=_CONJUGATE_STEPS)[0]


@jax.jit
def _certify(objective: Objective, vector: Array, whiten: Whitening, tolerance: Array) -> Certificate:
    (value, (sums, log_prior)), gradient = objective.value_and_gradient(vector)
    whitened = _solve_whitened(objective, vector, whiten, gradient, tolerance)
    step = -whiten(whitened)
    decrement = -0.5 * gradient @ step
    ahead = step @ objective.hessian_times(vector + 3 * step, step) + _damping(whiten) * whitened @ whitened
    bend = ahead / (2 * decrement)
    return Certificate(value, Report(sums, log_prior), step, decrement, jnp.where(decrement == 0, 1.0, bend))


@jax.jit
def _flat_coordinates(objective: Objective, vector: Array, whiten: Whitening) -> Array:
    """Solving H s = H z recovers all of a random z but its part in the Hessian's null space."""
    probe = jax.random.normal(jax.random.key(1), (whiten.size,), vector.dtype)
    right = objective.hessian_times(vector, whiten(probe))
    lost = probe - _solve_whitened(objective, vector, whiten, right, epsilon() ** 0.5)
    moved = whiten(lost) / jnp.where(whiten.scale > 0, whiten.scale, 1.0)
    curvature = whiten(lost) @ objective.hessian_times(vector, whiten(lost))
    if isinstance(whiten, Structured):  # which stretches a flat direction vastly, unless it is a single coordinate
        return whiten.dead | ((curvature < epsilon() * (moved @ moved)) & (abs(moved) > 0.01 * abs(moved).max()))
    lost *= whiten.scale > 0
    is_flat = (moved @ moved > 1e-4) & (curvature < epsilon() ** 0.5 * (lost @ lost))
    return is_flat & (abs(moved) > 0.01 * abs(moved).max())
