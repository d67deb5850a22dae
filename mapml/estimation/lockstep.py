"""Many small fits that differ only in their targets or weights, stepped together under `vmap`.

Only a plain, well-conditioned mode is certified here. Any other member is for the ordinary solver to fit alone.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, epsilon, to_host
from mapml.compiling import compiled
from mapml.estimation import dense, diagnosis
from mapml.estimation.components import is_mixture
from mapml.estimation.search import MOST_LOG_STEP, Outcome, blank_report
from mapml.networks import networks_in
from mapml.objective.curvature import Order, Report, Request, measure
from mapml.objective.density import Objective
from mapml.objective.problem import Problem, resolution_of
from mapml.passes import take
from mapml.solvers import loop
from mapml.solvers.matrices import Dense
from mapml.solvers.plain_newton import examine, initial_state, plain_newton

_MOST_PARAMETERS = 32
_CELLS_AT_ONCE = 1 << 16
_MOST_CELLS = 1 << 18  # of one member
_GROUPS = 12  # of members abreast, which one call of the program takes in turn
_MOST_STEPS = 40  # so that one slow member holds the others up only briefly


class _Stage(NamedTuple):
    moved: tuple[int, ...]  # coordinates
    order: Order
    tolerance: float
    profile: bool = False


class _Plan(NamedTuple):
    stages: tuple[_Stage, ...]
    last_order: Order  # of the curvature that the errors come from
    logs: tuple[int, ...]  # coordinates that are the logs of the noise's scales
    bounded: tuple[bool, ...]
    is_linear: bool


class End(NamedTuple):
    vector: Array
    value: Array
    report: Report
    has_arrived: Array
    axes: Array


class Lockstep:
    """`size` members at a time, of which up to `abreast` wait for each other."""

    def __init__(self, problem: Problem, abreast: int = 16) -> None:
        self.problem, self._plan = problem, _plan(problem)
        self._abreast = int(np.clip(_CELLS_AT_ONCE // _cells(problem), 2, abreast))
        self.size = _GROUPS * self._abreast
        self._objective = problem.in_one_block()

    @staticmethod
    def suits(problem: Problem) -> bool:
        is_small = problem.space.size <= _MOST_PARAMETERS and _cells(problem) <= _MOST_CELLS
        needs_random_starts = networks_in(problem.model) or is_mixture(problem)
        return is_small and not (problem.has_corners or needs_random_starts)

    def solve(
        self, starts: Array, varied: dict[str, Any], prior_weight: float = 1.0, most: int = _MOST_STEPS
    ) -> tuple[Outcome, Array]:
        """Outcomes and step counts for up to `size` members. `varied` holds their own `x`, `y` or `weights`.

        Each stage takes `most` steps at most.
        """
        count = len(starts)
        groups = take((starts, varied), np.minimum(np.arange(self.size), count - 1).reshape(-1, self._abreast))
        used = np.int32(-(-count // self._abreast))
        found = to_host(_solve(self._plan, self._objective, *cast((groups, prior_weight)), used, np.int32(most)))
        end, steps = jax.tree.map(lambda values: values.reshape(self.size, *values.shape[2:])[:count], found)
        is_sound = end.has_arrived & ~diagnosis.has_collapsed(self.problem, end.report, 0.0)
        return Outcome.of_batch(end.vector, end.value, end.report, is_sound, end.axes), steps


def _cells(problem: Problem) -> int:
    outputs = sum(leaf.size for leaf in jax.tree.leaves(problem.parts.outputs))
    return max(outputs, problem.data.y.size) * problem.space.size


def _plan(problem: Problem) -> _Plan:
    """The stages of `dense.solve`."""
    free, signal, noise = (
        tuple(np.flatnonzero(problem.free & chosen).tolist()) for chosen in (True, ~problem.is_noise, problem.is_noise)
    )
    is_profiled = problem.noise.least_squares and dense.scale_is_a_logarithm(problem)
    steering = [_Stage(signal, Order.GAUSS_NEWTON, 1e-4, True)] if problem.noise.least_squares else []
    if noise and not (is_profiled and len(noise) == 1):
        steering.append(_Stage(noise, Order.GAUSS_NEWTON, 1e-4))
    if not (problem.noise.least_squares or problem.is_linear):
        steering.append(_Stage(free, Order.GAUSS_NEWTON, 1e-4))
    stages = (*(stage for stage in steering if stage.moved), _Stage(free, Order.EXACT, epsilon() ** 0.4))
    last = Order.GAUSS_NEWTON if problem.is_regression else Order.EXACT
    return _Plan(stages, last, noise if is_profiled else (), tuple((problem.edges > 0).tolist()), problem.is_linear)


@compiled(0)
def _solve(plan: _Plan, objective: Objective, groups: Any, prior_weight: Array, used: Array, most: Array) -> Any:
    """The ends of the first `used` groups of starts and varied rows."""

    @jax.jit  # so that it is traced once, for its shapes and for the loop
    def of_group(starts: Array, varied: Any) -> Any:
        return jax.vmap(lambda start, own: _member(plan, _with_rows(objective, own), start, prior_weight, most))(
            starts, varied
        )

    def step(index: Array, ends: Any) -> Any:
        found = of_group(*jax.tree.map(lambda values: values[index], groups))
        return jax.tree.map(lambda stack, values: stack.at[index].set(values), ends, found)

    shapes = jax.eval_shape(of_group, *jax.tree.map(lambda values: values[0], groups))
    blank = jax.tree.map(lambda leaf: jnp.zeros((len(groups[0]), *leaf.shape), leaf.dtype), shapes)
    return jax.lax.fori_loop(0, used, step, blank)


def _with_rows(objective: Objective, own: dict[str, Array]) -> Objective:
    columns = objective.rows.columns._replace(**own)
    resolution = None if objective.resolution is None else resolution_of(columns.y, columns.weights)
    rows = dataclasses.replace(objective.rows, columns=columns)
    return dataclasses.replace(objective, rows=rows, resolution=resolution)


def _member(plan: _Plan, objective: Objective, vector: Array, prior_weight: Array, most: Array) -> tuple[End, Array]:
    def measured(stage: _Stage, at: Array, state: Any = None) -> tuple[Array, dict[str, Any]]:
        request = Request(np.int32(stage.order), np.bool_(stage.profile), prior_weight)
        gradient, extras = measure(objective, moved_to(at, stage), eye[stage.moved, :], request)
        return gradient, {name: extras[name] for name in ("value", "unit", "report")} | {
            "curvature": Dense(extras["curvature"])
        }

    def moved_to(at: Array, stage: _Stage) -> Array:
        return vector.at[np.array(stage.moved)].set(at)

    eye, steps = np.eye(len(vector), dtype=vector.dtype), 0
    for stage in plan.stages:
        start, bounded = vector[np.array(stage.moved)], np.array(plan.bounded)[list(stage.moved)]
        size = jnp.where(bounded, 1, abs(start)) * (not plan.is_linear)
        solver = plain_newton(cast(np.where(bounded, MOST_LOG_STEP, np.inf)), size)
        run = loop.begin(start, initial_state(start, Dense(jnp.diag(start)), blank_report()))._replace(history=None)
        run = loop.advance(solver, functools.partial(measured, stage), run, stage.tolerance, most)
        near, steps = run.state.point, steps + run.steps
        at = near.params + near.newton_step * ((near.decrement < 0.5) & (run.state.gain > 0.99 * near.decrement))
        vector = moved_to(at, stage)
        if stage.profile:
            vector += jnp.log(near.unit) * eye[plan.logs, :].sum(axis=0)
    gradient, extras = measured(stage._replace(order=plan.last_order), at)
    point, last = examine(at, gradient, **extras), near._replace(gradient=gradient)
    # On the way to infinity or to a bound, a Newton step cuts the decrement only threefold.
    rounding = 100 * epsilon() ** 2 * objective.rows.count + near.rounding
    is_sharp = last.decrement <= jnp.minimum(0.01 * near.decrement + rounding, 10 * diagnosis.polished())
    is_sound = is_sharp & (jnp.minimum(near.pivot, point.pivot) > epsilon() ** 0.4) & jnp.isfinite(point.value)
    axes = eye[:, stage.moved] @ jnp.linalg.cholesky(point.inverse.matrix) @ eye[stage.moved, :]
    vector = moved_to(at + jnp.where(is_sound, last.newton_step, 0), stage)
    return End(vector, point.value - last.decrement * is_sound, point.report, is_sound, axes), steps + 1
