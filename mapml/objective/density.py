"""The negative log posterior, as a function of one unconstrained vector."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Params, Tree, record, static, under_trace
from mapml.objective.distributions import (
    from_names,
    is_location_scale,
    log_density,
    row_log_densities,
    unwrapped,
    weighted_sum,
)
from mapml.objective.kinks import Softening, softened
from mapml.objective.rows import Block, Rows
from mapml.objective.space import Decoded, Space
from mapml.objective.tracing import Traced
from mapml.threads import in_threads

_LONG_PASS = 1 << 23  # rows times parameters


class Sums(NamedTuple):
    """Totals over the rows. All but the first are zero unless a location-scale noise has a free scale."""

    log_likelihood: Array
    targets: Array  # their weighted count
    squares: Array  # of the residuals, in units of the scale
    wall: Array  # of (rounding of y / scale) ** 4


@record
class Objective:
    space: Space
    function: Traced | None  # None for a linear function, which the space's design evaluates
    likelihood: Any
    priors: tuple[dict[int, Any] | Traced, ...]  # each gives distributions by slot
    jacobian: Array | None  # 1 for a density over the vector, 0 for one over the parameters, None with no prior
    rows: Rows
    resolution: Array | None  # the rounding of y, if a free noise scale could fall that far
    likelihood_reads: tuple[str, ...] = static()
    softening: Softening | None = None  # only while a solver works on kinks

    @property
    def by_gram(self) -> bool:
        """Whether the curvature is a weighted Gram matrix of the features."""
        return self.function is None and not isinstance(self.likelihood, Traced)

    def without_rows(self) -> Objective:
        """For programs that only decode parameters or weigh priors, and so serve any data."""
        return dataclasses.replace(self, rows=None, function=None, likelihood=None)  # type: ignore[arg-type]

    def awaited[T](self, program: Callable[..., T], *args: Any) -> T:
        """`program(*args)`. JAX's own waiting is deaf to Ctrl-C, so another thread runs long passes."""
        if self.rows.count * self.space.size <= _LONG_PASS or under_trace():
            return program(*args)
        return in_threads([args], lambda given: jax.block_until_ready(program(*given)), 1)[0]

    def outputs(self, decoded: Decoded, block: Block) -> Tree:
        if self.function is not None:
            return self.function(decoded.params, jax.tree.map(jnp.asarray, block.x))
        assert self.space.design is not None
        slopes, level = self.space.design.stored_affine(decoded.working)
        return block.times(slopes) + level

    def loss(self, params: Params, outputs: Tree, block: Block) -> tuple[Array, Sums]:
        """The negative log likelihood of a block.

        A wall stops a free scale at the rounding of y, so that an exact fit ends like any other. It adds under
        1e-12 nats a row once the noise is a thousand times that rounding.
        """
        distribution, y, unit = _in_own_units(self.likelihood(params, outputs, block.x), block.y)
        soft = self.softening
        scored = distribution if soft is None else softened(distribution, soft.noise, soft.expected)
        log_likelihood = weighted_sum(row_log_densities(scored, y), block.weights)
        if unit is not None:
            log_likelihood -= _total(jnp.broadcast_to(jnp.log(unit), y.shape), block.weights)
        targets = squares = wall = jnp.zeros_like(log_likelihood)
        if self.resolution is not None:
            noise = unwrapped(distribution)
            assert block.weights is not None
            targets = block.weights.sum() * block.y[0].size
            scaled = (y - noise.loc) / noise.scale
            squares = _total(scaled**2, block.weights)
            wall = targets * jnp.mean((self.resolution / (noise.scale if unit is None else unit * noise.scale)) ** 4)
        return wall / 4 - log_likelihood, Sums(log_likelihood, targets, squares, wall)

    def distributions(self, params: Params) -> dict[int, Any]:
        """The prior of each slot that has one."""
        groups = [group(params) if isinstance(group, Traced) else from_names(group) for group in self.priors]
        return {slot: prior for group in groups for slot, prior in group.items()}

    def log_prior(self, decoded: Decoded) -> Array:
        leaves, priors = jax.tree.leaves(decoded.params), self.distributions(decoded.params)
        if self.softening is not None:
            priors = {i: softened(prior, self.softening.prior) for i, prior in priors.items()}
        # The map from unconstrained coordinates already keeps to every support but a second, joint one.
        terms = [
            log_density(prior, leaves[i], check_support=decoded.regions[i].joint is not None).sum()
            for i, prior in priors.items()
        ]
        return sum(terms, jnp.zeros(()) if self.jacobian is None else self.jacobian * decoded.log_jacobian)

    def __call__(self, vector: Array) -> tuple[Array, tuple[Sums, Array]]:
        """The objective, then its sums and log prior."""
        return self._total(vector, lambda function: function(vector))

    def value_and_gradient(
        self, vector: Array, altered: Callable[[Block], Block] = Block._make
    ) -> tuple[tuple[Array, tuple[Sums, Array]], Array]:
        """As `jax.value_and_grad`, but a block at a time: one pass, and nothing stored per row."""

        def with_gradient(function: Callable[..., Any]) -> Any:
            if self.function is not None and self.function.program.forward_only:
                return function(vector), jax.jacfwd(lambda at: function(at)[0])(vector)
            return jax.value_and_grad(function, has_aux=True)(vector)

        return self._total(vector, with_gradient, altered)

    def hessian_times(self, vector: Array, direction: Array) -> Array:
        return jax.jvp(lambda at: self.value_and_gradient(at)[1], (vector,), (direction,))[1]

    def _total(self, vector: Array, evaluate: Callable[..., Any], altered: Callable[..., Block] = Block._make) -> Any:
        zero = jnp.zeros((), vector.dtype)

        def of_block(block: Block, at: Array) -> tuple[Array, tuple[Sums, Array]]:
            decoded = self.space.decode(at)
            loss, sums = self.loss(decoded.params, self.outputs(decoded, block), block)
            return loss, (sums, zero)

        def of_prior(at: Array) -> tuple[Array, tuple[Sums, Array]]:
            log_prior = self.log_prior(self.space.decode(at))
            return -log_prior, (Sums(zero, zero, zero, zero), log_prior)

        data = self.rows.total(lambda block: evaluate(functools.partial(of_block, altered(block))))
        return jax.tree.map(jnp.add, data, evaluate(of_prior))


def _total(cells: Array, weights: Array | None) -> Array:
    return weighted_sum(cells.reshape(len(cells), -1).sum(axis=1), weights)


def _in_own_units(noise: Any, y: Array) -> tuple[Any, Array, Array | None]:
    """Residuals in units of their scale, in single precision, where its third power would overflow in a derivative."""
    if y.dtype != np.float32 or unwrapped(noise) is not noise or not is_location_scale(noise):
        return noise, y, None
    unit, scaled = jax.lax.stop_gradient(jnp.asarray(noise.scale)), copy.copy(noise)
    scaled.loc, scaled.scale = (noise.loc - y) / unit, noise.scale / unit
    return scaled, jnp.zeros_like(y), unit


@jax.custom_jvp
def value_at(objective: Objective, vector: Array) -> Array:
    """The objective alone, for libraries that take its gradient themselves and so get the one-pass one."""
    return objective(vector)[0]


@value_at.defjvp
def _value_at_jvp(primals: tuple[Objective, Array], tangents: tuple[Any, Array]) -> tuple[Array, Array]:
    (value, _), gradient = primals[0].value_and_gradient(primals[1])
    return value, gradient @ tangents[1]
