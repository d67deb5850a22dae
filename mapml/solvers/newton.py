"""Newton's method in a trust region. Given Gauss-Newton curvature it is Levenberg-Marquardt."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mapml.arrays import Array, Tree, choose, epsilon, working_dtype
from mapml.solvers.geometry import Geometry, forgotten, identity, is_flat, refit, sensitivities

_MEASUREMENTS_TO_RESOLVE = 3
FIRST_MOVE = 0.3  # of the parameters' own size: larger jumps between basins, smaller crawls along valleys


class Point(NamedTuple):
    """The lowest point so far, and the quadratic model around it."""

    params: Array
    value: Array
    slope: Array  # the gradient along the axes: minus the Newton step, in standard deviations
    geometry: Geometry
    unit: Array  # the curvature in `geometry` is the objective's times `unit ** 2`
    rounding: Array  # how far rounding the parameters moves the point, in standard deviations
    doubts: Array  # measurements in a row that left some curvature unresolved
    drift: Array  # of the curvature, as a share of it, across the Newton step that led here; else infinite
    report: Tree  # whatever the caller measured here

    @property
    def decrement(self) -> Array:
        """The nats that a Newton step would gain."""
        return 0.5 * (self.slope**2).sum()

    @property
    def newton_step(self) -> Array:
        return -self.unit * (self.geometry.basis @ self.slope)


class Trial(NamedTuple):
    gain: Array  # as predicted
    length: Array
    damped: Array


class NewtonState(NamedTuple):
    point: Point
    radius: Array
    trial: Trial
    latest: tuple[Array, Array]  # the slope and curvature last measured, along the axes of that time
    gap: Array
    stuck: Array
    stalled_at: Array  # the decrement when the radius last ran out

    @property
    def value(self) -> Array:
        return self.point.value


def initial_state(params: Array, geometry: Geometry, report: Tree) -> NewtonState:
    """A state that first measures along the axes of `geometry`. `report` gives the shapes of that argument."""
    number, size = working_dtype().type, len(params)
    unknown, slope = number(np.inf), np.zeros(size, number)
    point = Point(params, unknown, slope, forgotten(geometry), number(1), number(0), np.int32(0), unknown, report)
    trial = Trial(number(0), number(0), np.False_)
    return NewtonState(point, number(0), trial, (slope, geometry.basis), unknown, np.False_, unknown)


def newton(reach: Array, size: Array) -> optax.GradientTransformationExtraArgs:
    """Trust-region Newton steps, with negative curvature flipped and flat directions left alone.

    Args:
        reach: the most that one step may move each coordinate. Zero holds it.
        size: a typical move for each coordinate, which sets the first radius. All zeros: a full step.

    `update` takes the gradient along `directions`, then `value`, `curvature` (the Hessian along them), `fresh`
    (false to keep the old curvature instead), `unit` and `report`. It moves to the next trial point, and the
    answer is `state.point`.
    """

    def init(params: Array) -> NewtonState:
        return initial_state(params, identity(len(params)), None)

    def update(
        gradient: Array, state: NewtonState, params: Array, *, value: Array, **measured: Any
    ) -> tuple[Array, NewtonState]:
        old, first = state.point, jnp.isinf(state.value)
        new = _examine(params, value, gradient, reach > 0, old, state.trial.damped, **measured)
        finite = jnp.isfinite(value + new.decrement + new.rounding) & jnp.isfinite(measured["curvature"]).all()
        gain = old.value - value
        # Close in, rounding hides the gain, and the decrement is the better judge.
        noise = 64 * epsilon() * jnp.abs(value) + 4 * old.rounding
        haze = 1e-3 + noise + old.rounding * jnp.sqrt(jnp.abs(value))  # Large residuals magnify that of the outputs.
        hazy = (state.trial.gain < haze) & (gain > -haze)
        closer = hazy & ((new.decrement < 0.5 * old.decrement) | _in_doubt(old))
        ratio = jnp.where(finite, jnp.where(closer, 1.0, gain / state.trial.gain), -1.0)
        accepted = finite & (first | (ratio > 1e-4))
        point = choose(accepted, new, old)

        radius = jnp.where(first, _first_radius(point, size), next_radius(state.radius, ratio, state.trial.length))
        # A radius that stiff axes have shrunk can leave the gain along a long one below the value's rounding.
        is_cramped = finite & ~accepted & (state.trial.gain < jnp.minimum(noise, 1e-3 * point.decrement))
        reopen = is_cramped & state.trial.damped & (point.decrement < 0.5 * state.stalled_at)
        radius = jnp.where(reopen, jnp.inf, radius)
        step, trial = _damped_step(point, radius, reach)

        futile = ~(trial.gain > jnp.maximum(epsilon() ** 1.25, 0.01 * point.rounding**2))
        stuck = ~accepted & (first | futile | (point.params + step == point.params).all())
        gap = jnp.where(point.decrement < point.rounding**2, 0.0, point.decrement)
        gap = jnp.where(_in_doubt(point) | jnp.isinf(point.value), jnp.inf, gap)
        stalled_at = jnp.where(reopen, point.decrement, state.stalled_at)
        state = NewtonState(point, radius, trial, (gradient, measured["curvature"]), gap, stuck, stalled_at)
        return (point.params - params) + step, state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def next_radius(radius: Array, ratio: Array, length: Array) -> Array:
    """After a step of `length` that gained `ratio` times what was predicted."""
    return jnp.where(ratio > 0.75, jnp.maximum(radius, 2 * length), jnp.where(ratio > 0.25, radius, 0.25 * length))


def directions(state: NewtonState, reach: Array) -> Array:
    """The directions, one per row, along which the next curvature must be measured."""
    return state.point.geometry.basis.T * (reach > 0)


def _in_doubt(point: Point) -> Array:
    return (point.doubts > 0) & (point.doubts < _MEASUREMENTS_TO_RESOLVE)


def _examine(
    params: Array,
    value: Array,
    gradient: Array,
    free: Array,
    old: Point,
    damped: Array,
    *,
    curvature: Array,
    fresh: Array,
    unit: Array,
    report: Tree,
) -> Point:
    # Held coordinates get a curvature of their own, so that the axes stay a basis.
    held = (~free * sensitivities(old.geometry))[:, None] * old.geometry.basis
    eye = np.eye(len(params), dtype=value.dtype)
    curvature = jnp.where(fresh, curvature * unit**2 + held.T @ held, eye)
    drift = jnp.where(fresh & ~damped & (old.value < np.inf), jnp.linalg.norm(curvature - eye), np.inf)
    geometry, resolved = refit(old.geometry, curvature, align=damped)
    slope = unit * ((gradient @ old.geometry.root) @ geometry.basis)
    # A flat axis is so long that rounding alone tilts it; a real tilt is far steeper.
    slope = jnp.where(is_flat(geometry) & (jnp.abs(slope) < epsilon() ** -0.375), 0.0, slope)
    rounding = epsilon() * jnp.linalg.norm(free * params * sensitivities(geometry)) / unit
    return Point(params, value, slope, geometry, unit, rounding, jnp.where(resolved, 0, old.doubts + 1), drift, report)


def _first_radius(point: Point, size: Array) -> Array:
    typical = FIRST_MOVE * jnp.linalg.norm(size * point.geometry.metric)
    visible = epsilon() ** 0.5 * point.unit * jnp.linalg.norm(point.slope / point.geometry.lengths)
    return jnp.where(typical > 0, jnp.maximum(typical, visible), jnp.inf)


def _damped_step(point: Point, radius: Array, reach: Array) -> tuple[Array, Trial]:
    """The step that gains most within `radius`, by Hebden's iteration on the damping."""
    stiffness = point.geometry.lengths**-2
    full = point.unit * point.slope * point.geometry.lengths

    def refine(_: int, damping: Array) -> Array:
        moves = full * stiffness / (stiffness + damping)
        length = jnp.linalg.norm(moves)
        shrink_rate = jnp.sum((moves / length) ** 2 / (stiffness + damping))
        return damping + jnp.where(length > radius, (length / radius - 1) / shrink_rate, 0.0)

    damping = jax.lax.fori_loop(0, 10, refine, jnp.zeros_like(radius))
    shares = stiffness / (stiffness + damping)
    step = point._replace(slope=point.slope * shares).newton_step * (reach > 0)
    cut = jnp.min(jnp.where(jnp.abs(step) > reach, reach / jnp.abs(step), 1.0))
    shares, step = cut * shares, cut * step
    gain = jnp.sum(point.slope**2 * shares * (1 - shares / 2))
    return jnp.where(jnp.isfinite(step), step, 0.0), Trial(gain, jnp.linalg.norm(full * shares), damping > 0)
