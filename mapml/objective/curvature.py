"""The objective's value, and its slope and curvature along given directions, in one pass over the rows."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mapml.arrays import Array, Tree
from mapml.objective.density import Objective, Sums
from mapml.objective.rows import Block


class Order(IntEnum):
    """How much curvature to measure."""

    NONE = 0  # honoured only where it saves a Gram matrix
    GAUSS_NEWTON = 1  # that of the objective with the function linearised
    EXACT = 2


class Request(NamedTuple):
    """What to measure. These are run-time values, so that every stage of a fit shares one compiled program."""

    order: Array
    profile: Array  # give Gaussian noise its best overall scale, whatever the parameters say
    prior_weight: Array


class Report(NamedTuple):
    sums: Sums
    log_prior: Array


class Quadratic(NamedTuple):
    value: Array
    slope: Array
    curvature: Array


def measure(objective: Objective, vector: Array, directions: Array, request: Request) -> tuple[Array, dict[str, Any]]:
    """The slope along each row of `directions`, and the other arguments of a Newton update."""
    general = objective.noise_names is None
    data, sums = (_by_jacobian if general else _by_gram)(objective, vector, directions, request.order)
    unit = jnp.ones_like(data.value)
    if objective.resolution is not None:
        variance = sums.squares / sums.targets + jnp.sqrt(sums.wall / sums.targets)
        profiled = Quadratic(sums.targets / 2 * jnp.log(variance), data.slope / variance, data.curvature / variance)
        data = jax.tree.map(lambda a, b: jnp.where(request.profile, a, b), profiled, data)
        unit = jnp.where(request.profile, jnp.sqrt(variance), unit)
    log_prior = jnp.zeros_like(unit)
    if objective.priors:
        prior = _along(lambda v: objective.log_prior(objective.space.decode(v)), vector, directions)
        data, log_prior = jax.tree.map(lambda a, b: a - request.prior_weight * b, data, prior), prior.value
    fresh = general | (request.order > Order.NONE)
    extras = {"value": data.value, "curvature": data.curvature, "fresh": fresh, "unit": unit}
    return data.slope, extras | {"report": Report(sums, log_prior)}


def pushed(function: Callable[..., Any], primals: tuple[Any, ...], *tangents: Tree) -> tuple[Any, Any]:
    """`function` at `primals`, and its derivative along each of a stack of tangents."""
    return jax.vmap(lambda *t: jax.jvp(function, primals, t), out_axes=(None, 0))(*tangents)


def _along(function: Callable[[Array], Array], vector: Array, directions: Array) -> Quadratic:
    (value, gradient), (_, products) = pushed(jax.value_and_grad(function), (vector,), directions)
    return Quadratic(value, directions @ gradient, products @ directions.T)


def _by_jacobian(objective: Objective, vector: Array, directions: Array, order: Array) -> tuple[Quadratic, Sums]:
    """Any function and likelihood."""
    decode = objective.space.decode

    def of_block(block: Block) -> tuple[Quadratic, Sums]:
        def outputs_of(at: Array) -> Tree:
            return objective.outputs(decode(at), block)

        def loss(at: Array, outputs: Tree) -> tuple[Array, Sums]:
            return objective.loss(decode(at).params, outputs, block)

        outputs, jacobian = pushed(outputs_of, (vector,), directions)
        gradient_of = jax.value_and_grad(loss, (0, 1), has_aux=True)
        ((value, sums), gradient), (_, products) = pushed(gradient_of, (vector, outputs), directions, jacobian)

        def weighted_outputs(at: Array) -> Array:
            return sum(map(jnp.vdot, jax.tree.leaves(gradient[1]), jax.tree.leaves(outputs_of(at))), 0 * value)

        def bending() -> Array:
            if objective.function is not None and objective.function.program.forward_only:
                slopes = lambda at: pushed(weighted_outputs, (at,), directions)[1]  # noqa: E731
                return pushed(slopes, (vector,), directions)[1]
            return _along(weighted_outputs, vector, directions).curvature

        tangents = [t.reshape(len(t), -1) for t in jax.tree.leaves((directions, jacobian))]
        slope = sum(t @ g.reshape(-1) for t, g in zip(tangents, jax.tree.leaves(gradient), strict=True))
        curvature = sum(t @ p.reshape(t.shape).T for t, p in zip(tangents, jax.tree.leaves(products), strict=True))
        curvature += jax.lax.cond(order == Order.EXACT, bending, lambda: jnp.zeros_like(curvature))
        return Quadratic(value, slope, curvature), sums

    return objective.rows.total(of_block)


def _by_gram(objective: Objective, vector: Array, directions: Array, order: Array) -> tuple[Quadratic, Sums]:
    """A linear function under a ready likelihood: sum in its coefficients and noise, then change coordinates."""
    design, names = objective.space.design, objective.noise_names
    assert design is not None and names is not None

    def natural(at: Array) -> tuple[Array, Array, dict[str, Array]]:
        decoded = objective.space.decode(at)
        return *design.stored_affine(decoded.working), {name: decoded.params[name] for name in names}

    slopes, level, noise = natural(vector)
    flat_noise, to_noise = ravel_pytree(noise)
    flat_noise = flat_noise.astype(vector.dtype)
    size = slopes.size + level.size + flat_noise.size

    def of_block(block: Block) -> tuple[Quadratic, Sums]:
        table = block.features
        outputs = (table @ slopes + level).reshape(len(table), -1)

        def derivatives(shift: Array, scales: Array) -> Any:
            def loss(f: Array, s: Array) -> tuple[Array, Sums]:
                return objective.loss(to_noise(s) if names else {}, f.reshape(len(f), *level.shape), block)

            (value, sums), gradient = jax.value_and_grad(loss, (0, 1), has_aux=True)(outputs + shift, scales)
            return gradient, (value, sums, gradient)

        def carried_back(per_row: Array) -> Array:
            """From something per output of each row, to the same per slope and level."""
            flat = per_row.reshape(len(table), -1)
            joined = jnp.concatenate([(flat.T @ table).T, flat.sum(axis=0, keepdims=True)])
            return joined.reshape(slopes.size + level.size, *per_row.shape[2:])

        def hessian() -> Array:
            second, _ = jax.jacfwd(derivatives, (0, 1), has_aux=True)(still, flat_noise)
            (by_outputs, cross), (_, by_noise) = second
            weighted = (by_outputs[:, :, None, :] * table[:, None, :, None]).reshape(*outputs.shape, slopes.size)
            by_slopes, by_level, cross = carried_back(weighted), carried_back(by_outputs), carried_back(cross)
            return jnp.block([[by_slopes, by_level, cross], [cross.T, by_noise]])

        still = jnp.zeros(level.size, vector.dtype)
        value, sums, (per_output, per_noise) = derivatives(still, flat_noise)[1]
        curvature = jax.lax.cond(order > Order.NONE, hessian, lambda: jnp.zeros((size, size), vector.dtype))
        return Quadratic(value, jnp.concatenate([carried_back(per_output), per_noise]), curvature), sums

    total, sums = objective.rows.total(of_block)
    tangents = pushed(lambda at: ravel_pytree(natural(at))[0], (vector,), directions)[1]
    chain = _along(lambda at: total.slope @ ravel_pytree(natural(at))[0], vector, directions)
    return Quadratic(total.value, chain.slope, tangents @ total.curvature @ tangents.T + chain.curvature), sums
