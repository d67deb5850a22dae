"""Coordinates in which a problem with many parameters curves about equally in every direction.

A linear function gets a dense factor for each block of `objective.blocks`. Where those would not fit in memory the
blocks share one, as a Kronecker factor. Any other problem gets a randomised sketch.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, cast, may_hold, under_trace, working_dtype
from mapml.objective import blocks, table
from mapml.objective.blocks import inverse_sqrt
from mapml.objective.density import Objective
from mapml.objective.problem import Problem
from mapml.objective.rows import Block
from mapml.objective.space import Space
from mapml.solvers.factors import Factors, inverse_root, kronecker_root
from mapml.solvers.preconditioner import Preconditioner, sketch
from mapml.threads import one_blas_thread

_MOST_CELLS = 1 << 24  # in the factors, and in the weights of the rows
_ROWS_PER_FEATURE = 3  # in the first sample behind a block; each later one has that many more
_MOST_ROWS_PER_FEATURE = 15


class Structured(NamedTuple):
    """The map from whitened steps to real ones, for a linear function. Several steps may map to the same one."""

    space: Space
    factors: Factors
    members: Array | None  # see `blocks.groups`
    scale: Array  # of each coordinate alone, which is all the whitening that those outside the table get
    dead: Array  # free coordinates with no curvature at all

    @property
    def size(self) -> int:
        return self.factors.scale.size + len(table.outside(self.space))

    def __call__(self, step: Array) -> Array:
        inside, outside = jnp.split(step, [self.factors.scale.size])
        change, others = self.factors(inside.reshape(self.factors.scale.shape)), table.outside(self.space)
        moved = table.to_step(self.space, change if self.members is None else self.members.T @ change)
        return moved.at[others].set(self.scale[others] * outside) * (self.scale > 0)

    def transpose(self, gradient: Array) -> Array:
        return jax.vjp(self.__call__, jnp.zeros(self.size, gradient.dtype))[1](gradient)[0]


type Whitening = Preconditioner | Structured


class Whitener:
    """Whitens one problem again and again, with more care each time: a fit that needs many rounds is a hard one."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._rounds, self.is_structured = problem, 0, _is_structured(problem)
        # Float32 factors take half the time, and serve until they blur some direction, as they may without a prior.
        self._dtype = np.dtype(np.float32) if problem.with_prior and not under_trace() else working_dtype()

    def __call__(self, vector: Array) -> Whitening:
        objective, free = self._problem.objective, cast(self._problem.free)
        self._rounds += 1
        if not self.is_structured:
            return sketched(objective, vector, free)
        with one_blas_thread():
            measure = functools.partial(
                objective.awaited, _structured, objective, vector, free, np.int32(self._draws())
            )
            whiten, is_blunt = measure(self._dtype)
            if self._dtype != working_dtype() and is_blunt:
                self._dtype = working_dtype()
                whiten = measure(self._dtype)[0]
            return jax.block_until_ready(whiten)

    def steps(self) -> int:
        """How many steps to take under the latest whitening: about as many as cost what it did."""
        if not self.is_structured:
            return 10 * 3 ** min(self._rounds, 16)
        objective = self._problem.objective
        (outputs, width), rows = table.shape(objective.space), objective.rows.count
        gram = min(rows, self._draws())
        work = gram + 15 * width if _is_shared(objective) else blocks.count(objective) * (gram + width)
        # A pass with few outputs waits on memory, where a Gram matrix runs at full speed.
        passes = work * width * self._dtype.itemsize / 4 / ((rows + width) * (60 + 2 * outputs))
        return int(np.clip(passes, 8 + 2 * self._rounds, 50 + 5 * self._rounds))

    def _draws(self) -> int:
        per_feature = min(_ROWS_PER_FEATURE * self._rounds, _MOST_ROWS_PER_FEATURE)
        return per_feature * table.shape(self._problem.space)[1]


@jax.jit
def sketched(objective: Objective, vector: Array, free: Array) -> Preconditioner:
    return sketch(jax.vmap(lambda v: objective.hessian_times(vector, v)), free, jax.random.key(0))


def _is_structured(problem: Problem) -> bool:
    space = problem.space
    if not problem.objective.by_gram or space.design is None or space.design.unmix is not None or space.moving:
        return False
    if not problem.with_prior and problem.objective.rows.count < table.shape(space)[1]:
        return False  # No answer is unique, and a full whitening would favour one that leans on the noise.
    if _is_shared(problem.objective) and may_hold(~problem.free):  # held coordinates need a block of their own
        return False
    return table.shape(space)[1] ** 2 <= _MOST_CELLS and all(problem.regions[i].everywhere for i in table.slots(space))


def _is_shared(objective: Objective) -> bool:
    count = blocks.count(objective)
    return count > 1 and count * max(table.shape(objective.space)[1] ** 2, objective.rows.count) > _MOST_CELLS


@functools.partial(jax.jit, static_argnums=4)
def _structured(objective: Objective, vector: Array, free: Array, draws: Array, dtype: Any) -> tuple[Structured, Array]:
    """The whitening, and whether `dtype` was too coarse for it."""
    space, members = objective.space, blocks.groups(objective, vector)
    weights_of = functools.partial(blocks.row_weights, objective, vector, members)

    def totals(block: Block) -> tuple[Array, Array]:
        weights = jax.lax.optimization_barrier(jnp.vstack([weights_of(block).T, jnp.asarray(block.weights)]))
        return weights @ table.features(space, block) ** 2, weights.sum(axis=1)

    sums, amounts = objective.rows.total(totals)
    data, squares, amounts = sums[:-1], sums[-1], amounts[:-1]
    correlation, prior = blocks.prior_curvature(objective, vector)
    diagonal = _diagonal(objective, vector, data[: len(prior)] + prior)
    movable = table.from_step(space, free * (2 + np.cos(np.arange(len(free))))) != 0  # no contrast cancels these
    dead = data[: len(prior)] + prior == 0
    if members is not None:
        prior = members @ prior
        dead = members[:-1].T @ (data + prior <= 2 * blocks.least_weight() * squares)[:-1] > 0
        is_group = np.arange(len(members))[:, None] >= len(movable)
        movable = (members @ ~movable == 0) & ~(is_group & (data + prior == 0))

    def by_row(mix: Callable[[Array], Array], scale: Array) -> tuple[Array, Array | None]:
        """Each row's weights, mixed, and unless the rows are few its squared length at each `scale`."""

        def of_block(block: Block) -> tuple[None, tuple[Array, Array | None]]:
            squares = block._replace(features=table.features(space, block) ** 2)
            is_sampled = objective.rows.count > _ROWS_PER_FEATURE * scale.shape[1]
            return None, (mix(weights_of(block)), squares.times(scale.T**2) if is_sampled else None)

        return jax.tree.map(jnp.transpose, objective.rows.total_and_each(of_block)[1])

    def matrices(weights: Array, sizes: Array | None, scale: Array, prior: Array) -> tuple[Array, Array]:
        """The data's part of one block, and the prior's."""
        gram = blocks.gram(objective, weights, sizes, draws, scale, dtype)
        spread = (scale * jnp.sqrt(prior)).astype(dtype)
        # What is held, or has no curvature at all, gets a row of the identity.
        return gram + jnp.diag(jnp.diag(gram) + spread**2 == 0), spread[:, None] * correlation.astype(dtype) * spread

    if _is_shared(objective):
        # Each block is taken in units that give it the same prior, or failing that the same data.
        units = inverse_sqrt(jnp.where(prior.any(), prior, data).mean(axis=1))
        mean = units**2 / len(units)
        scale = movable.any(axis=0) * inverse_sqrt(mean @ (data + prior))
        weights, sizes = jax.tree.map(jnp.ravel, by_row(lambda weights: weights @ mean, scale[None]))
        multiples = units**2 * amounts * inverse_sqrt(mean @ amounts) ** 2
        root, stretch, is_blunt = kronecker_root(*matrices(weights, sizes, scale, mean @ prior), multiples)
        factors = Factors(movable * units[:, None] * scale, root[None], stretch)
    else:
        scale = movable * inverse_sqrt(data + prior)
        each = *by_row(lambda weights: weights, scale), scale, prior
        roots, is_blunt = jax.lax.map(lambda one: inverse_root(jnp.add(*matrices(*one))), each)
        factors = Factors(scale, roots, jnp.ones_like(scale))
    dead = free * table.by_coordinate(space, dead.astype(free.dtype)) > 0
    return Structured(space, factors, members, free * inverse_sqrt(diagonal), dead), is_blunt.any()


def _diagonal(objective: Objective, vector: Array, in_table: Array) -> Array:
    """Roughly the Hessian's diagonal, given its part in the table."""
    diagonal, others = table.by_coordinate(objective.space, in_table), table.outside(objective.space)
    if not len(others):
        return diagonal
    # These are noise scales and the like, which barely interact.
    probe = jnp.zeros_like(vector).at[others].set(1)
    return diagonal.at[others].set(abs(objective.hessian_times(vector, probe)[others]))
