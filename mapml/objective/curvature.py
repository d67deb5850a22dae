"""The objective's value, and its slope and curvature along given directions, in one pass over the rows."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from mapml.arrays import Array, Params, Tree
from mapml.objective.density import Objective, Sums
from mapml.objective.rows import Block

_NARROW = 48  # features; up to here, turning the table round costs more than it saves in the product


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
    data, sums = _data_terms(objective, vector, directions, request.order)
    data, unit = profiled(objective, data, sums, request.profile)
    log_prior = jnp.zeros_like(unit)
    if objective.jacobian is not None:
        prior = _along(lambda v: objective.log_prior(objective.space.decode(v)), vector, directions)
        data, log_prior = jax.tree.map(lambda a, b: a - request.prior_weight * b, data, prior), prior.value
    if objective.softening is not None:
        # Divided by the barrier's weight, a Newton step is as trustworthy at a narrow kink as at a wide one.
        weight = objective.softening.barrier
        barrier = _along(lambda v: objective.space.decode(v).log_jacobian + 0 * v[0], vector, directions)
        data = jax.tree.map(lambda a, b: jnp.where(weight > 0, a / weight - b, a), data, barrier)
    fresh = (request.order > Order.NONE) | (not objective.by_gram)
    extras = {"value": data.value, "curvature": data.curvature, "fresh": fresh, "unit": unit}
    return data.slope, extras | {"report": Report(sums, log_prior)}


def profiled(objective: Objective, data: Quadratic, sums: Sums, wanted: Array) -> tuple[Quadratic, Array]:
    """If `wanted`: the data's terms at the best scale of Gaussian noise, and that scale over the present one."""
    if objective.resolution is None:
        return data, jnp.ones_like(data.value)
    variance = sums.squares / sums.targets + jnp.sqrt(sums.wall / sums.targets)
    best = Quadratic(sums.targets / 2 * jnp.log(variance), data.slope / variance, data.curvature / variance)
    return jax.tree.map(lambda a, b: jnp.where(wanted, a, b), best, data), jnp.where(wanted, jnp.sqrt(variance), 1.0)


def pushed(function: Callable[..., Any], primals: tuple[Any, ...], *tangents: Tree) -> tuple[Any, Any]:
    """`function` at `primals`, and its derivative along each of a stack of tangents."""
    return jax.vmap(lambda *t: jax.jvp(function, primals, t), out_axes=(None, 0))(*tangents)


def _along(function: Callable[[Array], Array], vector: Array, directions: Array) -> Quadratic:
    (value, gradient), (_, products) = pushed(jax.value_and_grad(function), (vector,), directions)
    return Quadratic(value, directions @ gradient, products @ directions.T)


def _data_terms(objective: Objective, vector: Array, directions: Array, order: Array) -> tuple[Quadratic, Sums]:
    """Sum over the rows in whatever the function and the likelihood take directly, then apply the chain rule."""
    design = objective.space.design if objective.by_gram else None

    def taken(at: Array) -> tuple[Tree, Params]:
        decoded = objective.space.decode(at)
        affine = () if design is None else design.stored_affine(decoded.working)
        return affine, {name: decoded.params[name] for name in objective.likelihood_reads}

    def flat(at: Array) -> Array:
        return ravel_pytree(taken(at))[0].astype(vector.dtype)

    def of_block(block: Block) -> tuple[Quadratic, Sums]:
        affine, own = taken(vector)
        if design is not None:
            return _by_gram(objective, affine, own, block, order)
        return _by_jacobian(objective, vector, directions, own, block, order)

    total, sums = objective.rows.total(of_block)
    tangents = pushed(flat, (vector,), directions)[1]
    bending = _along(lambda at: total.slope[len(total.slope) - tangents.shape[1] :] @ flat(at), vector, directions)
    if design is None:
        tangents = jnp.hstack([jnp.eye(len(directions), dtype=vector.dtype), tangents])
    curvature = tangents @ total.curvature @ tangents.T + bending.curvature
    return Quadratic(total.value, tangents @ total.slope, curvature), sums


class _Loss:
    """A block's loss, and its derivatives by the function's outputs and by the likelihood's own parameters."""

    def __init__(self, objective: Objective, outputs: Tree, own: Params, block: Block) -> None:
        flat, unravel = ravel_pytree(own)
        self._outputs, self._own = outputs, flat.astype(block.y.dtype)
        self._evaluate = jax.value_and_grad(
            lambda f, s: objective.loss(unravel(s) if own else {}, f, block), (0, 1), has_aux=True
        )
        (self.value, self.sums), (self.by_outputs, self.by_own) = self._evaluate(outputs, self._own)

    def along_outputs(self, tangents: Tree) -> Tree:
        """How `by_outputs` changes along each of a stack of tangents to the outputs."""
        return pushed(lambda f: self._evaluate(f, self._own)[1][0], (self._outputs,), tangents)[1]

    def along_own(self) -> tuple[Tree, Array]:
        """How `by_outputs` and `by_own` change with each of the likelihood's own parameters."""
        eye = jnp.eye(len(self._own), dtype=self._own.dtype)
        return pushed(lambda s: self._evaluate(self._outputs, s)[1], (self._own,), eye)[1]


def _by_jacobian(
    objective: Objective, vector: Array, directions: Array, own: Params, block: Block, order: Array
) -> tuple[Quadratic, Sums]:
    """Any function and likelihood: in the coordinates of `directions`, then the likelihood's own."""

    def outputs_of(at: Array) -> Tree:
        return objective.outputs(objective.space.decode(at), block)

    def weighted_outputs(at: Array) -> Array:
        pairs = zip(jax.tree.leaves(loss.by_outputs), jax.tree.leaves(outputs_of(at)), strict=True)
        return sum((jnp.vdot(*pair) for pair in pairs), 0 * loss.value)

    def bending() -> Array:
        if objective.function is not None and objective.function.program.forward_only:
            return pushed(lambda at: pushed(weighted_outputs, (at,), directions)[1], (vector,), directions)[1]
        return _along(weighted_outputs, vector, directions).curvature

    def carried_back(stack: Tree, count: int) -> Array:
        pairs = zip(jax.tree.leaves(jacobian), jax.tree.leaves(stack), strict=True)
        products = (jnp.tensordot(a, b, [list(range(1, a.ndim))] * 2) for a, b in pairs)
        return sum(products, jnp.zeros((len(directions), count), vector.dtype))

    outputs, jacobian = pushed(outputs_of, (vector,), directions)
    loss = _Loss(objective, outputs, own, block)
    cross, by_own = loss.along_own()
    cross = carried_back(cross, len(by_own))
    inner = carried_back(loss.along_outputs(jacobian), len(directions))
    inner += jax.lax.cond(order == Order.EXACT, bending, lambda: jnp.zeros_like(inner))
    slope = carried_back(jax.tree.map(lambda g: g[None], loss.by_outputs), 1)[:, 0]
    curvature = jnp.block([[inner, cross], [cross.T, by_own]])
    return Quadratic(loss.value, jnp.concatenate([slope, loss.by_own]), curvature), loss.sums


def _by_gram(
    objective: Objective, affine: tuple[Array, Array], own: Params, block: Block, order: Array
) -> tuple[Quadratic, Sums]:
    """A linear function under a ready likelihood: in its slopes and level, then the likelihood's own."""
    (slopes, level), table = affine, block.features
    assert table is not None
    rows, width, outputs = len(table), level.size, table @ slopes + level
    loss = _Loss(objective, outputs, own, block)

    def carried_back(stack: Array) -> Array:
        """From a stack of values for each output of each row, to a stack for each slope and level."""
        count, by_row = len(stack), stack.reshape(len(stack), rows, width).transpose(0, 2, 1)
        # XLA's product is fastest with the rows last on the left; the barriers stop it from undoing that.
        by_row = jax.lax.optimization_barrier(by_row.reshape(count * width, rows))
        by_slope = jax.lax.optimization_barrier(by_row @ table).reshape(count, width, table.shape[1])
        by_level = by_row.sum(axis=1).reshape(count, width)
        return jnp.hstack([by_slope.transpose(0, 2, 1).reshape(count, slopes.size), by_level])

    def hessian() -> Array:
        # Rows are independent, so one tangent per output finds every row's own curvature.
        each_output = jnp.eye(width, dtype=table.dtype).reshape(width, 1, *level.shape)
        per_row = loss.along_outputs(jnp.broadcast_to(each_output, (width, *outputs.shape)))
        cross, by_own = loss.along_own()
        by_level = carried_back(per_row)
        if width == 1 and slopes.size <= _NARROW:
            gram = jax.lax.optimization_barrier(table * per_row.reshape(rows, 1)).T @ table
            by_slope = jnp.hstack([gram, by_level[:, :-1].T])
        else:
            per_slope = table.T[:, None, :, None] * per_row.reshape(width, rows, width)
            by_slope = carried_back(per_slope.reshape(slopes.size, *outputs.shape))
        left = jnp.vstack([by_slope, by_level, carried_back(cross)])
        return jnp.hstack([left, jnp.vstack([left[slopes.size + width :].T, by_own])])

    slope = jnp.concatenate([carried_back(loss.by_outputs[None])[0], loss.by_own])
    curvature = jax.lax.cond(order > Order.NONE, hessian, lambda: jnp.zeros((len(slope),) * 2, slope.dtype))
    return Quadratic(loss.value, slope, curvature), loss.sums
