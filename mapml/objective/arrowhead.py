"""The curvature of a grouped model, in as many directions as one group has, however many groups there are.

No row reads two groups, so one direction can move the same coordinate of every group at once.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, is_distant, is_traced, record
from mapml.errors import InputError
from mapml.groups import Grouped
from mapml.objective.curvature import Order, Quadratic, Report, profiled, pushed
from mapml.objective.density import Objective
from mapml.objective.distributions import unwrapped
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.objective.tracing import Traced

_MOST_DIRECTIONS = 200


@record
class Grouping:
    shared: Array  # (S,) coordinates
    local: Array  # (G, L)
    tiles: Array  # rows, in equal runs that each keep to one group; the number of rows marks a gap
    owners: Array  # the group of each tile

    @property
    def order(self) -> Array:
        """The coordinates as an arrowhead has them."""
        return jnp.concatenate([self.shared, self.local.reshape(-1)])


def is_grouped(problem: Problem) -> bool:
    """Whether the function is `grouped`, and nothing else in the model ties its groups together."""
    function, objective = problem.model.function, problem.objective
    if not isinstance(function, Grouped) or is_traced(problem.data) or is_distant(problem.data) or problem.space.moving:
        return False
    own = [i for i, slot in enumerate(problem.space.slots) if slot.path[0] in function.local and slot.size]
    reads = set(objective.likelihood_reads).union(*(p.reads() for p in objective.priors if isinstance(p, Traced)))
    slots, priors = problem.space.slots, problem.priors
    apart = all(
        problem.regions[i].joint is None
        and not slots[i].centred
        and (priors[i] is None or unwrapped(priors[i]).event_dim < len(slots[i].shape))
        for i in own
    )
    directions = sum(slot.size // (slot.shape[0] if i in own else 1) for i, slot in enumerate(slots))
    plain_rows = not isinstance(objective.likelihood, Traced) or problem.parts.is_rowwise()
    return bool(own) and apart and not reads & set(function.local) and directions <= _MOST_DIRECTIONS and plain_rows


def grouping_of(problem: Problem) -> Grouping:
    function, space = problem.model.function, problem.space
    assert isinstance(function, Grouped)
    pieces = zip(space.slots, space.split(np.arange(space.size)), strict=True)
    local = np.hstack([a.reshape(len(a), -1) for s, a in pieces if a is not None and s.path[0] in function.local])
    group = problem.data.x[function.by]
    if group.ndim != 1 or (wrong := (group < 0) | (group >= len(local)) | (group % 1 != 0)).any():
        row = int(wrong.argmax()) if group.ndim == 1 else 0
        raise InputError(
            f"x[{function.by!r}] has {group[row]} at row {row}, but the groups are numbered 0 to {len(local) - 1}."
        )
    counts = np.bincount(group := group.astype(int), minlength=len(local))
    length = int(counts.max()) if counts.max() * len(local) <= 1.5 * len(group) else -(-len(group) // len(local))
    tiles_each, rows = -(-counts // length), np.argsort(group, kind="stable")
    shift = length * (np.cumsum(tiles_each) - tiles_each) - (np.cumsum(counts) - counts)
    tiles = np.full(tiles_each.sum() * length, len(group))
    tiles[np.arange(len(group)) + shift[group[rows]]] = rows
    shared = np.setdiff1d(np.arange(space.size), local, assume_unique=True)
    return Grouping(shared, local, tiles.reshape(-1, length), np.repeat(np.arange(len(local)), tiles_each))


def measure(
    objective: Objective, grouping: Grouping, vector: Array, order: Order, profile: Array
) -> tuple[Array, tuple[Array, Array, Array], dict[str, Any]]:
    """The gradient; the shared, cross and local blocks of the curvature; the other arguments of a Newton update."""
    count, width = len(grouping.shared), grouping.local.shape[1]
    directions = jnp.zeros((count + width, len(vector)), vector.dtype)
    directions = (
        directions.at[np.arange(count), grouping.shared].set(1).at[count + np.arange(width), grouping.local].set(1)
    )

    def of_rows(block: Block) -> tuple[Quadratic, Any]:
        def outputs_of(at: Array) -> Any:
            return objective.outputs(objective.space.decode(at), block)

        def loss(outputs: Any, at: Array) -> tuple[Array, Any]:
            return objective.loss(objective.space.decode(at).params, outputs, block)

        if order == Order.EXACT:
            whole = jax.value_and_grad(lambda at: loss(outputs_of(at), at), has_aux=True)
            ((value, sums), gradient), (_, products) = pushed(whole, (vector,), directions)
            return Quadratic(value, gradient, products), sums
        outputs, jacobian = pushed(outputs_of, (vector,), directions)
        slopes = jax.value_and_grad(loss, (0, 1), has_aux=True)
        ((value, sums), (by_outputs, direct)), (_, changes) = pushed(slopes, (outputs, vector), jacobian, directions)
        stack = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), by_outputs, changes[0])
        carried: Array = sum(jax.tree.leaves(jax.tree.map(lambda j, s: _carried_back(grouping, j, s), jacobian, stack)))
        return Quadratic(value, carried[0] + direct, carried[1:] + changes[1]), sums

    data, sums = objective.rows.total(of_rows)
    data, unit = profiled(objective, data, sums, profile)
    log_prior = jnp.zeros_like(unit)
    if objective.jacobian is not None:
        prior = jax.value_and_grad(lambda at: objective.log_prior(objective.space.decode(at)))
        (log_prior, slope), (_, products) = pushed(prior, (vector,), directions)
        data = jax.tree.map(jnp.subtract, data, Quadratic(log_prior, slope, products))
    by_group = data.curvature[:, grouping.local].transpose(1, 2, 0)
    blocks = data.curvature[:count, grouping.shared], by_group[..., :count], by_group[..., count:]
    return data.slope, blocks, {"value": data.value, "unit": unit, "report": Report(sums, log_prior)}


def _carried_back(grouping: Grouping, jacobian: Array, stack: Array) -> Array:
    """From a stack of values for each output of each row, to a stack for each coordinate."""
    count, tiles = len(grouping.shared), len(grouping.tiles)

    def tiled(values: Array) -> Array:
        return jnp.take(values, grouping.tiles, axis=1, mode="fill", fill_value=0).reshape(len(values), tiles, -1)

    products = jnp.einsum("atr,btr->tab", tiled(stack), tiled(jacobian))
    by_group = jax.ops.segment_sum(products[..., count:], grouping.owners, len(grouping.local), True)
    carried = jnp.hstack([products[..., :count].sum(axis=0), by_group.transpose(1, 0, 2).reshape(len(stack), -1)])
    return jnp.zeros_like(carried).at[:, grouping.order].set(carried, unique_indices=True)
