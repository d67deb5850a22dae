"""Trust-region Newton steps made of elementwise operations only, so that `vmap` runs thousands at once.

The radius is ruled as in `newton`, so both take the same path. There is no whitening and no care for flat or
negative curvature: such a problem ends with a small `pivot`, and should be handed to `newton`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from mapml.arrays import Array, Tree, choose, epsilon
from mapml.solvers.newton import FIRST_MOVE, next_radius

_UNROLLED_UP_TO = 8


class Point(NamedTuple):
    params: Array
    value: Array
    gradient: Array
    curvature: Array
    inverse: Array
    pivot: Array  # the least share of a coordinate's curvature that the others do not explain
    unit: Array
    report: Tree

    @property
    def newton_step(self) -> Array:
        return -times(self.inverse, self.gradient)

    @property
    def decrement(self) -> Array:
        return -0.5 * (self.gradient * self.newton_step).sum()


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


def times(matrix: Array, vector: Array) -> Array:
    return (matrix * vector).sum(axis=-1)


def examine(params: Array, gradient: Array, *, value: Array, curvature: Array, unit: Array, report: Tree) -> Point:
    inverse, pivots = _invert(curvature)
    pivot = jnp.where(pivots.min() > 0, 1 / (jnp.diag(inverse) * jnp.diag(curvature)).max(), 0.0)
    return Point(params, value, gradient, curvature, inverse, pivot, unit, report)


def plain_newton(reach: Array, size: Array, report: Tree) -> optax.GradientTransformationExtraArgs:
    """Arguments are those of `newton`, but every coordinate moves. `report` gives that argument's shapes."""

    def init(params: Array) -> PlainState:
        zero, none, eye = jnp.zeros((), params.dtype), jnp.zeros_like(params), jnp.eye(len(params), dtype=params.dtype)
        point = Point(params, zero + jnp.inf, none, eye, eye, zero, zero + 1, report)
        return PlainState(point, none, zero, zero, zero, zero + jnp.inf, jnp.array(False))

    def update(gradient: Array, state: PlainState, params: Array, **measured: Any) -> tuple[Array, PlainState]:
        old, new, first = state.point, examine(params, gradient, **measured), jnp.isinf(state.value)
        finite = jnp.isfinite(new.value + new.decrement)
        gain, haze = old.value - new.value, 1e-3 + 64 * epsilon() * abs(new.value)
        closer = (state.gain < haze) & (gain > -haze) & (new.decrement < 0.5 * old.decrement)
        ratio = jnp.where(finite, jnp.where(closer, 1.0, gain / state.gain), -1.0)
        accepted = finite & (first | (ratio > 1e-4))
        point = choose(accepted, new, old)
        metric = jnp.maximum(state.metric, point.unit * jnp.sqrt(abs(jnp.diag(point.curvature))))
        typical = FIRST_MOVE * jnp.linalg.norm(size * metric)
        radius = jnp.where(typical > 0, typical, jnp.inf)
        radius = jnp.where(first, radius, next_radius(state.radius, ratio, state.length))
        step = _damped_step(point, metric, radius)
        step *= jnp.minimum(jnp.min(reach / abs(step)), 1.0)
        predicted = -(step * (point.gradient + times(point.curvature, step) / 2)).sum()
        stuck = ~(point.pivot > 10 * epsilon()) | ~(predicted > 0) | (first & ~finite)
        state = PlainState(point, metric, radius, predicted, jnp.linalg.norm(metric * step), point.decrement, stuck)
        return (point.params - params) + step, state

    return optax.GradientTransformationExtraArgs(init, update)  # type: ignore[arg-type]


def _damped_step(point: Point, metric: Array, radius: Array) -> Array:
    """The step that gains most within `radius`, by Hebden's iteration on the damping."""

    def refine(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        damping, inverse = carry
        step = times(inverse, point.gradient)
        length, pulled = jnp.linalg.norm(metric * step), metric**2 * step
        shrink_rate = (pulled * times(inverse, pulled)).sum() / length**2
        damping += jnp.where(length > radius, (length / radius - 1) / shrink_rate, 0.0)
        return damping, _invert(point.curvature + jnp.diag(damping * metric**2))[0]

    return -times(jax.lax.fori_loop(0, 3, refine, (jnp.zeros_like(radius), point.inverse))[1], point.gradient)


def _invert(matrix: Array) -> tuple[Array, Array]:
    """The inverse of a positive definite matrix by sweeping, and the pivots. LAPACK would take one call for each."""
    size = len(matrix)

    def sweep(swept: Array, index: Array) -> tuple[Array, Array]:
        here, row = jnp.arange(size) == index, swept[index]
        pivot = row[index]
        line = jnp.where(here, -1.0, row)
        return jnp.where(
            here | here[:, None], line * line[:, None] * -1 / pivot, swept - row * row[:, None] / pivot
        ), pivot

    swept, pivots = jax.lax.scan(sweep, matrix, jnp.arange(size), unroll=size <= _UNROLLED_UP_TO)
    return -swept, pivots
