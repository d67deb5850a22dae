"""A network's mode, on all rows at once. Its symmetries leave flat directions, so they are not looked for."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, cast, namespace, record, to_host, under_trace
from mapml.estimation import components, diagnosis, given
from mapml.estimation.methods import solver_for
from mapml.estimation.search import Outcome, Search, evaluate
from mapml.likelihoods import Classifier
from mapml.networks import networks_in
from mapml.objective.curvature import Report
from mapml.objective.density import Objective, value_at
from mapml.objective.layout import DENSE_UP_TO
from mapml.objective.problem import Problem
from mapml.objective.scaling import Scaling
from mapml.objective.space import Space
from mapml.solvers import loop
from mapml.solvers.first_order import monitored
from mapml.status import Status

_WINDOW = 100
_LEAST_CURVATURE = 1.0  # along a flat direction, steps stay the size of a natural unit
_MOSTLY_NOISE, _LITTLE_NOISE = 0.4, 0.1  # scales, as shares of the first one, which is the spread of y
_KINK_WIDTH = 0.01  # nats
_LBFGS = monitored(optax.lbfgs(memory_size=20), window=_WINDOW, nats_per_unit=1.0)


@record
class Axes:
    """The coordinates that L-BFGS steps in."""

    scaling: Scaling
    mix: Array | None  # whitens the Hessian, if there are few enough parameters to form it

    def moved(self, space: Space, origin: Array, step: Array) -> Array:
        return origin + space.join(self.scaling(space.split(step if self.mix is None else self.mix @ step)))


def solve(
    optimizer: optax.GradientTransformation | None, scaling: Scaling, search: Search, start: Array, tolerance: Any
) -> Outcome:
    """Converged once L-BFGS, started afresh, gains next to nothing. After a user's optimiser it only judges."""
    problem, size = search.problem, len(start)
    nats = (tolerance or diagnosis.CERTIFIED) * size
    axes = Axes(scaling, cast(np.eye(size)) if size <= DENSE_UP_TO and not under_trace() else None)
    if optimizer is not None:
        vector = given.descend(optimizer, search, start, tolerance)
        gain = _descend(Search(problem, 2 * _WINDOW), axes, vector, nats)[1]
        return _judged(search, vector, gain <= nats)
    if problem.has_corners:
        return _at_corners(search, axes, start, tolerance)
    outcome = _in_rounds(search, axes, start, nats)
    is_scale = [slot.path[0] in problem.noise.names - {"df"} for slot in problem.space.slots]
    scales = problem.space.join(is_scale) & (problem.edges == 1)
    if under_trace() or search.exhausted or not (problem.objective.priors and scales.any()):
        return outcome
    if (outcome.vector - start)[scales].max() < np.log(_MOSTLY_NOISE):
        return outcome
    # From a start that explains nothing, a prior can hold the fit at a mode that calls it all noise.
    units = [unit * (not held) for unit, held in zip(scaling.units, is_scale, strict=True)]
    quiet = Axes(cast(dataclasses.replace(scaling, units=units)), axes.mix)
    near = _descend(search, quiet, cast(start + scales * np.log(_LITTLE_NOISE)), nats, 3 * _WINDOW)[0]
    rival = _in_rounds(search, axes, near, nats)
    return rival if rival.status <= outcome.status and diagnosis.improves(rival, outcome) else outcome


def _in_rounds(search: Search, axes: Axes, start: Array, nats: float) -> Outcome:
    problem = search.problem
    # A Hessian costs about two steps for each parameter, so rounds are no shorter than that.
    # Without one they end only for a mixture, to look for a collapse.
    is_endless = axes.mix is None and (under_trace() or not components.is_mixture(problem))
    most = search.limit if is_endless else max(2 * _WINDOW + 1, 2 * min(len(start), DENSE_UP_TO))
    vector, gain = _descend(search, axes, start, nats / 10, most)
    while not (under_trace() or search.exhausted or _is_runaway(problem, evaluate(problem.objective, vector)[1])):
        if components.is_mixture(problem) and components.census(problem, vector).collapsed.any():
            break
        axes = axes if axes.mix is None else _whitened(problem, axes, vector)
        vector, gain = _descend(search, axes, vector, nats / 10, most)
        if not gain > nats:
            break
    # A last round that the budget cut short proves nothing by gaining little.
    return _judged(search, vector, search.steps < search.limit)


def _judged(search: Search, vector: Array, settled: Array) -> Outcome:
    outcome = outcome_at(search.problem, vector, Status.CONVERGED)
    endless = _is_runaway(search.problem, outcome.report)
    return outcome._replace(status=diagnosis.status_of(endless=endless, arrived=settled, exhausted=search.exhausted))


def outcome_at(problem: Problem, vector: Array, status: Status) -> Outcome:
    """A point measured on all rows, with no curvature."""
    value, report = evaluate(problem.objective, vector)
    value = namespace(value).nan_to_num(value, nan=np.inf, posinf=np.inf)
    return Outcome.without_axes(vector, value, report, np.int32(status), cast(np.inf))


def describe(problem: Problem, outcome: Outcome, steps: int, own_optimizer: bool) -> str | None:
    """What is wrong, where a network calls for advice of its own."""
    remedy = 'a prior on kernels, such as {"kernels": dist.Normal(0, 1)}, with fit_map'
    if outcome.status == Status.NO_OPTIMUM:
        if problem.noise.may_collapse:
            return (
                "No optimum exists: the network passes through every row, so the noise scale collapses to zero. "
                "Fix the scale, or give it a prior that vanishes there, such as dist.LogNormal."
            )
        return f"No optimum exists: the network separates the classes, so kernels run off to infinity. Use {remedy}."
    if outcome.status == Status.MAX_STEPS and not own_optimizer:
        advice = f"Its kernels may grow for ever: use {remedy}" if _has_flat_output(problem) else "Raise max_steps"
        return f"Out of steps after {steps}, with the network still improving. {advice}, or train with batch_size."
    return None


def _at_corners(search: Search, axes: Axes, start: Array, tolerance: Any) -> Outcome:
    """L-BFGS gets near, unless there are bounds that it would cross. The solver for kinks finishes."""
    problem = search.problem
    if not problem.is_boxed:
        with search.on(problem.softened(noise=_KINK_WIDTH, prior=_KINK_WIDTH)) as smooth:
            start = _descend(smooth, axes, start, diagnosis.CERTIFIED * len(start), search.limit // 2)[0]
    found = solver_for(problem)(search, start, tolerance)
    status = namespace(found.status).where(found.status == Status.NOT_IDENTIFIED, Status.CONVERGED, found.status)
    return found._replace(status=status, geometry=None, axes=None)


def _has_flat_output(problem: Problem) -> bool:
    """Whether the last kernel may grow at no cost."""
    slots = {slot.path: (slot, prior) for slot, prior in zip(problem.space.slots, problem.priors, strict=True)}
    for path in networks_in(problem.model):
        slot, prior = [found for known, found in slots.items() if known[:-1] == (*path, "kernels")][-1]
        if slot.size and (prior is None or not problem.with_prior):
            return True
    return False


def _is_runaway(problem: Problem, report: Report) -> Array:
    if isinstance(problem.model.likelihood, Classifier) and _has_flat_output(problem):
        weights = problem.data.weights
        # No row can be on the wrong side if all together cost less than one on the boundary would.
        return -report.sums.log_likelihood < np.log(2) * (1 if weights is None else weights.min())
    return diagnosis.has_collapsed(problem, report, np.inf)


def _descend(search: Search, axes: Axes, origin: Array, nats: float, most: int = 0) -> tuple[Array, Array]:
    """Where L-BFGS stops gaining `nats` in a window of steps, and what it gained in all."""
    objective = search.problem.objective

    def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
        return _leg(objective, axes, origin, run, tolerance, limit)

    zero = np.zeros(len(origin), origin.dtype)
    state = search.complete(leg, loop.begin(zero, to_host(_start(zero))), nats, most or search.limit).state
    end = axes.moved(objective.space, origin, state.best)
    return end, evaluate(objective, origin)[0] - evaluate(objective, end)[0]


def _whitened(problem: Problem, axes: Axes, vector: Array) -> Axes:
    """Precise targets make a network so ill-conditioned that L-BFGS alone runs out of steps."""
    hessian = np.asarray(_hessian(problem.objective, axes.scaling, vector), float)
    if not np.isfinite(hessian).all():
        return axes
    values, vectors = np.linalg.eigh(hessian)
    return Axes(axes.scaling, cast(vectors / np.sqrt(abs(values) + _LEAST_CURVATURE)))


_start = jax.jit(_LBFGS.init)


@jax.jit
def _hessian(objective: Objective, scaling: Scaling, vector: Array) -> Array:
    def product(step: Array) -> Array:
        bend = objective.hessian_times(vector, space.join(scaling(space.split(step))))
        return space.join(scaling.transpose(space.split(bend)))

    space = objective.space
    return jax.lax.map(product, jnp.eye(len(vector), dtype=vector.dtype))


@jax.jit
def _leg(objective: Objective, axes: Axes, origin: Array, run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
    def value_of(step: Array) -> Array:
        return value_at(objective, axes.moved(objective.space, origin, step))

    def measured(step: Array, state: Any) -> tuple[Array, dict[str, Any]]:
        value, gradient = optax.value_and_grad_from_state(value_of)(step, state=state.inner)
        return gradient, {"value": value, "value_fn": value_of}

    return loop.advance(_LBFGS, measured, run, tolerance, limit)
