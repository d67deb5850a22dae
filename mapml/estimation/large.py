"""The path for many parameters: preconditioned L-BFGS, certified by conjugate gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, cast, epsilon, may_hold, namespace, to_host, under_trace
from mapml.estimation import diagnosis
from mapml.estimation.search import Outcome, Search
from mapml.objective.curvature import Report
from mapml.objective.density import Objective, value_at
from mapml.objective.problem import Problem
from mapml.solvers import loop
from mapml.solvers.first_order import monitored
from mapml.solvers.preconditioner import Preconditioner, sketch
from mapml.status import Status

_STEPS_IN_FIRST_ROUND = 30
_CONJUGATE_STEPS = 400
_LBFGS = monitored(optax.lbfgs(memory_size=20), window=10, nats_per_unit=1.0)


class Certificate(NamedTuple):
    value: Array
    report: Report
    step: Array  # Newton's
    decrement: Array
    bend: Array  # the curvature along that step, three steps on, over what it is here


def solve(search: Search, start: Array, tolerance: float | None) -> Outcome:
    """Rounds of L-BFGS, each whitened afresh, until the Newton decrement is small and the curvature steady."""
    problem, vector, most = search.problem, start, _STEPS_IN_FIRST_ROUND
    allowed = (diagnosis.CERTIFIED if tolerance is None else tolerance) * len(start)
    # Without a prior a few rows may be separated, which shows only once all else has settled.
    target, finest = allowed * (1e-4 if _has_flat_prior(search) else 1), min(allowed, 1e5 * epsilon())
    previous = np.inf
    while True:
        whiten = _whitening(problem.objective, vector, cast(problem.free))
        vector, settled = _descend(search, vector, whiten, target, search.limit if under_trace() else most)
        if not (under_trace() or settled or search.exhausted):
            most *= 3
            continue
        proof = to_host(_certify(problem.objective, vector, whiten))
        steady = abs(proof.bend - 1) < 0.25
        if under_trace() or search.exhausted or not proof.value < previous - finest / 10:
            break
        if proof.decrement <= target and (steady or target <= finest):
            break
        previous, target = proof.value, max(target / 100, finest) if proof.decrement <= target else target
    return _verdict(search, vector, whiten, proof, allowed)


def judge(search: Search, vector: Array, tolerance: float) -> Outcome:
    """The verdict on a point that some other optimiser found."""
    whiten = _whitening(search.problem.objective, vector, cast(search.problem.free))
    proof = to_host(_certify(search.problem.objective, vector, whiten))
    return _verdict(search, vector, whiten, proof, tolerance * len(vector))


def scales(problem: Problem, vector: Array) -> Array:
    """A rough standard deviation for each coordinate."""
    return np.asarray(_whitening(problem.objective, vector, cast(problem.free)).scale)


def _verdict(search: Search, vector: Array, whiten: Preconditioner, proof: Certificate, nats: float) -> Outcome:
    problem, xp = search.problem, namespace(vector, proof)
    arrived = (proof.decrement >= 0) & (proof.decrement <= nats)
    fading = arrived & ~(proof.bend > 0.25) & (proof.decrement > epsilon())
    travelled = vector - problem.start
    runaway = diagnosis.runs_away(lambda at: to_host(value(problem.objective, at)), vector, proof.value, travelled)
    way, fading = abs(xp.where(runaway, travelled, proof.step)), fading | runaway
    heading = way > 0.1 * way.max()
    collapsed = diagnosis.has_collapsed(problem, proof.report, 0.0)
    falling = diagnosis.falls_to_bound(problem, vector) & ~arrived
    flat = xp.zeros(len(vector), bool)
    if _has_flat_prior(search) and may_hold((arrived | collapsed) & ~fading):
        flat = to_host(_flat_coordinates(problem.objective, vector, whiten)) & problem.free
    no_rows_spare = diagnosis.only_interpolates(problem, problem.free, np.zeros(0, bool))
    status = diagnosis.first_that_holds(
        (collapsed & (no_rows_spare | ~diagnosis.residuals_vanish(proof.report)), Status.NO_OPTIMUM),
        (falling.any() | (fading & (heading & (problem.edges == 0)).any()), Status.NO_OPTIMUM),
        (flat.any(), Status.NOT_IDENTIFIED),
        (collapsed, Status.EXACT_FIT),
        (~arrived & search.exhausted, Status.MAX_STEPS),
        (~arrived, Status.STALLED),
    )
    suspects = falling | flat | (fading & heading) | (collapsed & problem.is_noise)
    lowest = xp.where(xp.isfinite(proof.value), proof.value, np.inf)
    none = np.zeros(len(vector), int)
    return Outcome(vector, lowest, proof.report, status, proof.decrement, None, None, np.zeros(0, bool), suspects, none)


def _has_flat_prior(search: Search) -> bool:
    problem = search.problem
    covered = [problem.with_prior and prior is not None for prior in problem.priors]
    slots = zip(problem.space.slots, covered, strict=True)
    exempt = problem.noise.names | ({"intercept"} if problem.is_linear else set())
    return any(slot.size and not has_prior and slot.path[0] not in exempt for slot, has_prior in slots)


def _descend(search: Search, origin: Array, whiten: Preconditioner, nats: float, most: int) -> tuple[Array, Array]:
    def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
        return _lbfgs_leg(search.problem.objective, origin, whiten, run, tolerance, limit)

    zero = np.zeros(len(origin), origin.dtype)
    state = search.complete(leg, loop.begin(zero, to_host(_lbfgs_start(zero))), 0.1 * nats, most).state
    return origin + to_host(whiten)(state.best), state.stuck | (state.gap <= 0.1 * nats)


_lbfgs_start = jax.jit(_LBFGS.init)
value = jax.jit(value_at)


@jax.jit
def _lbfgs_leg(
    objective: Objective, origin: Array, whiten: Preconditioner, run: loop.Run, tolerance: Array, limit: Array
) -> loop.Run:
    def value_of(step: Array) -> Array:
        return value_at(objective, origin + whiten(step))

    def measured(step: Array, state: Any) -> tuple[Array, dict[str, Any]]:
        value, gradient = optax.value_and_grad_from_state(value_of)(step, state=state.inner)
        return gradient, {"value": value, "value_fn": value_of}

    return loop.advance(_LBFGS, measured, run, tolerance, limit)


@jax.jit
def _whitening(objective: Objective, vector: Array, free: Array) -> Preconditioner:
    return sketch(jax.vmap(lambda v: objective.hessian_times(vector, v)), free, jax.random.key(0))


def _solve_whitened(
    objective: Objective, vector: Array, whiten: Preconditioner, right: Array, tolerance: float
) -> Array:
    def product(v: Array) -> Array:
        return whiten.transpose(objective.hessian_times(vector, whiten(v)))

    return jax.scipy.sparse.linalg.cg(product, whiten.transpose(right), tol=tolerance, maxiter=_CONJUGATE_STEPS)[0]


@jax.jit
def _certify(objective: Objective, vector: Array, whiten: Preconditioner) -> Certificate:
    (value, (sums, log_prior)), gradient = objective.value_and_gradient(vector)
    step = -whiten(_solve_whitened(objective, vector, whiten, gradient, 0.03))
    decrement = -0.5 * gradient @ step
    bend = step @ objective.hessian_times(vector + 3 * step, step) / (2 * decrement)
    return Certificate(value, Report(sums, log_prior), step, decrement, jnp.where(decrement == 0, 1.0, bend))


@jax.jit
def _flat_coordinates(objective: Objective, vector: Array, whiten: Preconditioner) -> Array:
    """Solving H s = H z recovers all of a random z but its part in the Hessian's null space."""
    probe = jax.random.normal(jax.random.key(1), vector.shape, vector.dtype) * (whiten.scale > 0)
    right = objective.hessian_times(vector, whiten(probe))
    lost = probe - _solve_whitened(objective, vector, whiten, right, epsilon() ** 0.5)
    moved = whiten(lost) / jnp.where(whiten.scale > 0, whiten.scale, 1.0)
    curvature = whiten(lost) @ objective.hessian_times(vector, whiten(lost))
    is_flat = (moved @ moved > 1e-4) & (curvature < epsilon() ** 0.5 * (lost @ lost))
    return is_flat & (abs(moved) > 0.01 * abs(moved).max())
