"""Trust-region Newton steps on any of `matrices`: thousands of small problems under `vmap`, or one arrowhead.

The radius is ruled as in `newton`, so both take the same path. There is no whitening, and flat or negative curvature
is only damped: a run that ends on it has a small `pivot`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mapml.arrays import Array, Tree, choose, epsilon
from mapml.solvers.newton import FIRST_MOVE, next_radius


class Point(NamedTuple):
    params: Array
    value: Array
    gradient: Array
    curvature: Any
    inverse: Any  # of the curvature plus `floor` times its diagonal
    floor: Array  # zero, unless it took more to make the curvature positive
    unit: Array
    report: Tree

    @property
    def newton_step(self) -> Array:
        return -self.inverse.times(self.gradient)

    @property
    def decrement(self) -> Array:
        return -0.5 * (self.gradient * self.newton_step).sum()

    @property
    def pivot(self) -> Array:
        """The least share of a coordinate's curvature that the others do not explain."""
        return jnp.where(self.floor > 0, 0.0, 1 / (self.inverse.diagonal() * self.curvature.diagonal()).max())

    @property
    def rounding(self) -> Array:
        """The decrement that rounding the parameters could cause."""
        return 16 * epsilon() ** 2 * (self.params**2 * abs(self.curvature.diagonal())).sum()


class PlainState(NamedTuple):
    point: Point
    metric: Array
    radius: Array
    gain: Array  # as predicted for the step on trial
    length: Array
    gap: Array
    stuck: Array

    @property
    def value(self) -> Array:
        return self.point.value


def examine(params: Array, gradient: Array, *, value: Array, curvature: Any, unit: Array, report: Tree) -> Point:
    diagonal = abs(curvature.diagonal())
    diagonal = jnp.where(diagonal > 0, diagonal, 1.0)

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        floor = jnp.where(
            carry[0] < 0, 0.0, jnp.where(carry[0] < 1e-3, jnp.maximum(1e3 * carry[0], 1e-12), 5 * carry[0])
        )
        return floor, *curvature.inverse(floor * diagonal)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(curvature.inverse, diagonal))
    floor, inverse, _ = jax.lax.while_loop(lambda c: ~c[2] & (c[0] < 1e3), attempt, (-jnp.ones_like(value), *blank))
    return Point(params, value, gradient, curvature, inverse, floor, unit, report)


def initial_state(params: Array, curvature: Any, report: Tree) -> PlainState:
    """`curvature` and `report` give the shapes of those arguments."""
    zero, none = jnp.zeros((), params.dtype), jnp.zeros_like(params)
    curvature, inverse = jax.tree.map(
        jnp.zeros_like, (curvature, jax.eval_shape(lambda c: c.inverse(none)[0], curvature))
    )
    point = Point(params, zero + jnp.inf, none, curvature, inverse, zero, zero + 1, report)
    return PlainState(point, none, zero, zero, zero, zero + jnp.inf, jnp.array(False))


def plain_newton(reach: Array, size: Array) -> optax.GradientTransformationExtraArgs:
    """Arguments are those of `newton`. Start from `initial_state`. A coordinate that is held must have no slope."""

    def update(gradient: Array, state: PlainState, params: Array, **measured: Any) -> tuple[Array, PlainState]:
        old, new, first = state.point, examine(params, gradient, **measured), jnp.isinf(state.value)
        finite = jnp.isfinite(new.value + new.decrement)
        gain, haze = old.value - new.value, 1e-3 + 64 * epsilon() * abs(new.value)
        closer = (state.gain < haze) & (gain > -haze) & (new.decrement < 0.5 * old.decrement)
        ratio = jnp.where(finite, jnp.where(closer, 1.0, gain / state.gain), -1.0)
        accepted = finite & (first | (ratio > 1e-4))
        point = choose(accepted, new, old)
        metric = jnp.maximum(state.metric, point.unit * jnp.sqrt(abs(point.curvature.diagonal())))
        typical = FIRST_MOVE * jnp.linalg.norm(size * metric)
        radius = jnp.where(typical > 0, typical, jnp.inf)
        radius = jnp.where(first, radius, next_radius(state.radius, ratio, state.length))
        step = _damped_step(point, metric, radius)
        step *= jnp.minimum(jnp.min(reach / abs(step)), 1.0)
        predicted = -(step * (point.gradient + point.curvature.times(step) / 2)).sum()
        stuck = ~(predicted > jnp.maximum(epsilon() ** 1.25, point.rounding / 100)) | (first & ~finite)
        gap = jnp.where(point.decrement < point.rounding, 0.0, point.decrement)
        state = PlainState(point, metric, radius, predicted, jnp.linalg.norm(metric * step), gap, stuck)
        return (point.params - params) + step, state

    return optax.GradientTransformationExtraArgs(initial_state, update)  # type: ignore[arg-type]


def _damped_step(point: Point, metric: Array, radius: Array) -> Array:
    """The step that gains most within `radius`, by Hebden's iteration on the damping."""
    diagonal = abs(point.curvature.diagonal())
    least = point.floor * jnp.where(diagonal > 0, diagonal, 1.0)

    def is_too_long(carry: tuple[Array, Any, Array, Array]) -> Array:
        return (jnp.linalg.norm(metric * carry[2]) > 1.01 * radius) & (carry[3] < 5)

    def refine(carry: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        damping, inverse, step, count = carry
        length, pulled = jnp.linalg.norm(metric * step), metric**2 * step
        damping += (length / radius - 1) * length**2 / (pulled * inverse.times(pulled)).sum()
        inverse = point.curvature.inverse(least + damping * metric**2)[0]
        return damping, inverse, -inverse.times(point.gradient), count + 1

    return jax.lax.while_loop(is_too_long, refine, (jnp.zeros_like(radius), point.inverse, point.newton_step, 0))[2]
