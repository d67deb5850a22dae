"""The path for a grouped model, in time linear in the number of groups."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, epsilon, to_host
from mapml.compiling import compiled
from mapml.estimation import dense, diagnosis
from mapml.estimation.search import MOST_LOG_STEP, Outcome, Search, blank_report, objective_at
from mapml.objective import arrowhead
from mapml.objective.arrowhead import Grouping
from mapml.objective.curvature import Order
from mapml.objective.density import Objective
from mapml.objective.layout import DENSE_UP_TO
from mapml.solvers import loop
from mapml.solvers.geometry import Geometry
from mapml.solvers.matrices import Arrowhead
from mapml.solvers.plain_newton import PlainState, initial_state, plain_newton
from mapml.status import Status

_NOISE_STEPS = 50


def solve(search: Search, start: Array, tolerance: float | None, in_full: bool = False) -> Outcome:
    """The stages of `dense.solve`, which also takes over a small problem that does not end at a plain mode.

    `in_full` asks for every axis of the covariance even above the dense limit.
    """
    problem, grouping = search.problem, arrowhead.grouping_of(search.problem)
    objective, noise = problem.in_one_block(), problem.free & problem.is_noise
    order, nats = np.append(grouping.shared, grouping.local), (tolerance or diagnosis.polished()) * len(start)

    def run(vector: Array, free: Array, level: Order, nats: float, profile: bool = False, most: int = 0) -> PlainState:
        def leg(run: loop.Run, tolerance: Array, limit: Array) -> loop.Run:
            return _leg(
                level, objective, grouping, *cast((free[order], problem.edges[order])), profile, run, tolerance, limit
            )

        first = loop.begin(at := cast(vector[order]), _start(at, grouping))
        return search.complete(leg, to_host(first), nats, most or search.limit).state

    def stepped(state: PlainState) -> Array:
        step, decrement = to_host(_step(state))
        return (state.point.params + step * (decrement < 1e-7))[np.argsort(order)]

    if problem.noise.least_squares and dense.scale_is_a_logarithm(problem):
        state = run(start, problem.free & ~noise, Order.GAUSS_NEWTON, 1e3 * nats, profile=True)
        start = stepped(state) + noise * np.log(state.point.unit)
    elif noise.any():
        start = stepped(run(start, noise, Order.GAUSS_NEWTON, 1e-2, most=_NOISE_STEPS))
    state = run(start, problem.free, Order.GAUSS_NEWTON, nats if problem.is_regression else max(nats, 1e-3))
    if not problem.is_regression:
        state = run(stepped(state), problem.free, Order.EXACT, nats)
    outcome = _verdict(search, state, stepped(state), order, nats, in_full or len(start) <= DENSE_UP_TO)
    if len(start) > DENSE_UP_TO:
        return outcome._replace(axes=None) if problem.is_density and not in_full else outcome
    if outcome.status in (Status.CONVERGED, Status.MAX_STEPS) or not np.isfinite(outcome.value):
        return outcome
    return dense.finish(search, (outcome.vector, None), None)


@compiled()
def _start(vector: Array, grouping: Grouping) -> PlainState:
    count, (groups, width) = len(grouping.shared), grouping.local.shape
    shapes = (count, count), (groups, width, count), (groups, width, width)
    return initial_state(vector, Arrowhead(*(jnp.zeros(shape, vector.dtype) for shape in shapes)), blank_report())


@compiled()
def _step(state: PlainState) -> tuple[Array, Array]:
    return state.point.newton_step, state.point.decrement


@compiled(0)
def _leg(
    level: Order,
    objective: Objective,
    grouping: Grouping,
    free: Array,
    edges: Array,
    profile: Array,
    run: loop.Run,
    tolerance: Array,
    limit: Array,
) -> loop.Run:
    count, order = len(grouping.shared), grouping.order
    head, rest = free[:count], free[count:].reshape(grouping.local.shape)

    def masked(block: Array, kept: Array) -> Array:
        return block * kept[..., None] * kept[..., None, :] + (1 - kept[..., None]) * jnp.eye(kept.shape[-1])

    def measured(at: Array, state: Any) -> tuple[Array, dict[str, Any]]:
        vector = jnp.zeros_like(at).at[order].set(at)
        gradient, (shared, cross, local), extras = arrowhead.measure(objective, grouping, vector, level, profile)
        curvature = Arrowhead(masked(shared, head), cross * rest[..., None] * head, masked(local, rest))
        return gradient[order] * free, extras | {"curvature": curvature}

    solver = plain_newton(jnp.where(edges > 0, MOST_LOG_STEP, jnp.inf), free * jnp.where(edges > 0, 1, abs(run.params)))
    return loop.advance(solver, measured, run, tolerance, limit, lambda state: objective_at(state.point, profile))


def _verdict(search: Search, state: PlainState, vector: Array, order: Array, nats: float, in_full: bool) -> Outcome:
    problem, point, back = search.problem, state.point, np.argsort(order)
    gap, free = float(_step(state)[1]), problem.free
    if not np.isfinite(point.value):
        return Outcome.without_axes(vector, np.inf, point.report, np.int32(Status.STALLED), np.inf)
    axes, weak, curves_down, diagonal = _axes(point.curvature, in_full)
    arrived = state.gap <= max(nats, 1e-6 * state.stuck) and not curves_down
    # On the way to infinity or to a bound, the curvature fades with the slope.
    faded = (diagonal < 1e-7 * state.metric**2)[back] & free
    collapsed = bool(diagnosis.has_collapsed(problem, point.report, 0.0))
    degenerate, flat = diagnosis.is_degenerate(problem, point.report, free), weak.any() and not curves_down
    status = diagnosis.status_of(
        endless=degenerate if collapsed else faded.any() and (arrived or search.exhausted),
        arrived=arrived or (collapsed and not weak.any()) or (flat and not search.exhausted),
        exhausted=search.exhausted,
        flat=flat,
        exact=collapsed,
    )
    outcome = Outcome.without_axes(vector, point.value - gap * arrived, point.report, status, gap)
    suspects = faded | (collapsed & problem.is_noise)
    if problem.is_density and len(vector) <= DENSE_UP_TO:  # A sampler measures distances between modes with it.
        metric = np.sqrt(abs(diagonal))[back]
        lengths = np.linalg.norm(metric[:, None] * axes[back], axis=0)
        outcome = outcome._replace(geometry=cast(Geometry(axes[back], np.linalg.inv(axes[back]), metric, lengths)))
    return outcome._replace(axes=cast(axes[back] * free[:, None]), weak=weak, suspects=suspects)


def _axes(curvature: Arrowhead, in_full: bool) -> tuple[Array, Array, bool, Array]:
    """Columns whose outer products sum to the inverse; which are flat; whether any curves down; the diagonal.

    Unless `in_full`, all groups share their columns, which is right for everything but covariances between groups.
    """
    shared, cross, local = (np.asarray(block, float) for block in curvature)
    (groups, width, count), diagonals = cross.shape, np.diagonal(local, axis1=1, axis2=2)
    local_axes, local_values = _roots(local, diagonals)
    pulled = local_axes @ (local_axes.mT @ cross)
    shared_axes, shared_values = _roots(shared - np.tensordot(cross, pulled, ((0, 1), (0, 1))), shared.diagonal())
    own = (np.eye(groups)[:, None, :, None] * local_axes[:, :, None] if in_full else local_axes).reshape(
        groups * width, -1
    )
    axes = np.block(
        [[shared_axes, np.zeros((count, own.shape[1]))], [-(pulled @ shared_axes).reshape(len(own), count), own]]
    )
    values = np.append(shared_values, local_values if in_full else local_values.min(axis=0))
    return axes, values < _flat(), bool((values < -(epsilon() ** 0.5)).any()), np.append(shared.diagonal(), diagonals)


def _roots(matrices: Array, diagonals: Array) -> tuple[Array, Array]:
    scale = np.sqrt(np.where(diagonals != 0, abs(diagonals), 1.0))
    values, vectors = np.linalg.eigh(matrices / scale[..., None] / scale[..., None, :])
    return vectors / scale[..., None] / np.sqrt(np.maximum(abs(values), _flat() / 10))[..., None, :], values


def _flat() -> float:
    return 1000 * epsilon()
