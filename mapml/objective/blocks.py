"""The pieces of a linear function's Hessian along a few directions among its outputs.

Along one such direction the data's part is a weighted Gram matrix of the features. The directions are the
single outputs and, for a softmax, also groups of classes: shoes may be far easier to tell from shirts than from
each other, and then moving all the shoes together meets far less curvature than moving any one.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, epsilon
from mapml.likelihoods import Categorical, OneOutputPerTarget
from mapml.objective import table
from mapml.objective.density import Objective
from mapml.objective.rows import Block, Rows
from mapml.objective.space import Space
from mapml.passes import spread_sample

_ROWS_FOR_GROUPS = 4096
_CELLS_PER_CHUNK = 1 << 21
_CAPPING_ROUNDS = 16
_GOLDEN = (5**0.5 - 1) / 2


def count(objective: Objective) -> int:
    """How many directions there are."""
    outputs = table.shape(objective.space)[0]
    return 2 * outputs - 1 if isinstance(objective.likelihood, Categorical) else outputs


def groups(objective: Objective, vector: Array) -> Array | None:
    """For a softmax, the classes in each direction: each alone, then merged in order of confusion, up to all."""
    if not isinstance(objective.likelihood, Categorical):
        return None
    sample = objective.rows.at(spread_sample(objective.rows.count, _ROWS_FOR_GROUPS))
    probs = jax.nn.softmax(objective.outputs(objective.space.decode(vector), sample))
    eye = jnp.eye(probs.shape[1], dtype=probs.dtype)

    def merge(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        members, links = state
        links, totals, present = links * (1 - eye), (links * (1 - eye)).sum(axis=1), members.any(axis=1)
        closeness = jnp.nan_to_num(links / jnp.maximum(totals, totals[:, None]))
        kept, gone = jnp.divmod(jnp.where(present & present[:, None] & (eye == 0), closeness, -1).argmax(), len(eye))

        def joined(rows: Array) -> Array:
            return rows.at[kept].add(rows[gone]).at[gone].set(0)

        return (joined(members), joined(joined(links).T)), members[kept] + members[gone]

    links = (probs.T * jnp.asarray(sample.weights)) @ probs
    return jnp.vstack([eye, jax.lax.scan(merge, (eye, links), length=len(eye) - 1)[1]])


def least_weight() -> float:
    """Of a row under a softmax, whose derivatives drown in rounding once a probability is this near to one."""
    return epsilon() ** 0.75


def row_weights(objective: Objective, vector: Array, members: Array | None, block: Block) -> Array:
    """The size of the curvature of each row's loss in each direction."""
    decoded = objective.space.decode(vector)
    outputs = objective.outputs(decoded, block)
    if members is not None:
        probs = jax.nn.softmax(outputs)
        floor = least_weight() * ~members.all(axis=1)
        return ((probs @ members.T) * (probs @ (1 - members.T)) + floor) * jnp.asarray(block.weights)[:, None]
    change = jax.linearize(jax.grad(lambda at: objective.loss(decoded.params, at, block)[0]), outputs)[1]

    def along(direction: Array) -> Array:
        return change(jnp.broadcast_to(direction.reshape(outputs.shape[1:]), outputs.shape)).reshape(len(outputs), -1)

    if isinstance(objective.likelihood, OneOutputPerTarget):  # the outputs do not interact
        return abs(along(jnp.ones_like(outputs[0])))
    return abs(jax.lax.map(lambda one: along(one) @ one, jnp.eye(outputs[0].size, dtype=outputs.dtype)).T)


def gram(objective: Objective, weights: Array, sizes: Array | None, draws: Array, scale: Array, dtype: Any) -> Array:
    """The weighted Gram matrix of the scaled features.

    With `sizes`, the rows' squared lengths, it is estimated from about `draws` rows, each taken in proportion to
    its share in the trace. So a row that holds a rare feature is never missed.
    """

    def of_share(rows: Rows, weights: Array, sizes: Array | None) -> tuple[Array, None]:
        return _gram(objective.space, rows, weights, sizes, -(-draws // objective.rows.shares), scale, dtype), None

    return objective.rows.by_share(of_share, weights, sizes)[0]


def _gram(
    space: Space, rows: Rows, weights: Array, sizes: Array | None, draws: Array, scale: Array, dtype: Any
) -> Array:
    width = len(scale)
    length = -(-rows.count // -(-rows.count // max(_CELLS_PER_CHUNK // width, 1024)))
    if sizes is None:
        chunks: Array = -(-rows.count // length)

        def chosen(numbers: Array) -> tuple[Array, Array]:
            return numbers % rows.count, weights[numbers % rows.count] * (numbers < rows.count)
    else:
        length = min(length, max(width, 256))
        chunks = -(-jnp.minimum(draws, rows.count) // length)
        # A row that would be drawn many times is drawn once, which leaves more draws for the others.
        shares = jax.lax.fori_loop(
            0, _CAPPING_ROUNDS, lambda _, s: jnp.minimum(s, s.sum() / (chunks * length)), weights * sizes
        )
        running = jnp.cumsum(shares)
        stride = running[-1] / (chunks * length)

        def chosen(numbers: Array) -> tuple[Array, Array]:
            # Marks at even steps could fall in with a period in the rows, so each stretch of them is shifted.
            marks = (numbers + (numbers // 16 * _GOLDEN + 0.5) % 1) * stride
            positions = jnp.minimum(jnp.searchsorted(running, marks), rows.count - 1)
            return positions, jnp.where(shares[positions] > 0, weights[positions] * (stride / shares[positions]), 0)

    def add(chunk: Array, total: Array) -> Array:
        positions, counts = chosen(chunk * length + np.arange(length))
        scaled = (table.features(space, rows.at(positions)) * scale * jnp.sqrt(counts)[:, None]).astype(dtype)
        return total + scaled.T @ scaled

    return jax.lax.fori_loop(0, chunks, add, jnp.zeros((width, width), dtype))


def prior_curvature(objective: Objective, vector: Array) -> tuple[Array, Array]:
    """The prior's Hessian over the features, as a correlation that all outputs share and a diagonal for each."""
    space, shape = objective.space, table.shape(objective.space)
    slope = jax.grad(lambda change: -objective.log_prior(space.decode(vector + table.to_step(space, change))))
    bend = jax.linearize(slope, jnp.zeros(shape, vector.dtype))[1]

    def column(position: Array) -> tuple[Array, Array]:
        bent = bend(jnp.broadcast_to(jnp.arange(shape[1]) == position, shape).astype(vector.dtype))
        return bent.mean(axis=0), abs(bent[:, position])

    batch = int(np.clip((1 << 17) // len(vector), 1, shape[1]))
    positions = np.arange(-(-shape[1] // batch) * batch).reshape(-1, batch) % shape[1]
    mean, diagonal = (part.reshape(positions.size, -1)[: shape[1]] for part in jax.lax.map(jax.vmap(column), positions))
    scale = inverse_sqrt(diagonal.mean(axis=1))
    return jnp.where(jnp.eye(len(mean), dtype=bool), 1, scale[:, None] * mean * scale), diagonal.T


def inverse_sqrt(curvature: Array) -> Array:
    """One where there is no curvature."""
    return jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1))
