"""The predictive distribution: an equal mixture of the likelihood over parameter draws, in bounded memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpyro.distributions as dist

from mapml.arrays import Array, Params, Tree, record, static
from mapml.compiling import compiled
from mapml.objective.distributions import row_log_densities, sample_like, unwrapped
from mapml.objective.programs import equations
from mapml.objective.tracing import Traced

_CELLS_PER_CHUNK = 1 << 18
SIMULATIONS = 4000  # stand in for a mean, variance or CDF that NumPyro does not have


@record
class Mixture:
    function: Traced | None  # None if it is linear
    likelihood: Any
    params: Params  # leading axis: draws
    affine: tuple[Array, Array] | None  # slopes and levels by draw, if the function is linear or linearised
    x: Tree
    features: Tree
    shape: tuple[int, ...] = static()  # of the targets
    first_row: Array | None = None  # of a piece among all the rows, so that each gets noise of its own

    @property
    def count(self) -> int:
        return len(jax.tree.leaves((self.affine, self.params))[0])

    def component(self, draw: Array) -> Any:
        def of_draw(values: Array) -> Array:
            return jnp.asarray(values)[draw if len(values) > 1 else 0]

        params, affine = jax.tree.map(of_draw, (self.params, self.affine))
        if self.function is not None and affine is None:
            return self.likelihood(params, self.function(params, self.x), self.x)
        return self.likelihood(params, jax.tree.map(lambda table: table @ affine[0] + affine[1], self.features), self.x)

    def simulated(self, index: Array, key: Array) -> Array:
        key = key if self.first_row is None else jax.random.fold_in(key, self.first_row)
        return sample_like(self.component(index % self.count), jax.random.fold_in(key, index), self.shape)

    def average[T](self, function: Callable[[Array], T], count: int | None = None) -> T:
        """The mean of `function(i)` for i below `count`, by default the number of draws."""
        count = count or self.count
        sums = self._fold(function, count, 0.0, lambda values: values.sum(axis=0), jnp.add)
        return jax.tree.map(lambda total: total / count, sums)

    def log_average(self, function: Callable[[Array], Array]) -> Array:
        """The log of the mean of `exp(function(draw))`."""
        reduce = functools.partial(jax.nn.logsumexp, axis=0)
        return self._fold(function, self.count, -jnp.inf, reduce, jnp.logaddexp) - math.log(self.count)

    def _fold[T](self, function: Callable[[Array], T], count: int, nothing: float, reduce: Any, combine: Any) -> T:
        if count == 1:
            return function(0)
        cells = math.prod(self.shape)
        if self.function is not None and self.affine is None:  # A hidden layer may be far wider than the targets.
            steps = equations(self.function.program.traced)
            cells = max([cells, *(math.prod(v.aval.shape) // 4 for eqn in steps for v in eqn.outvars)])
        chunks = -(-count * cells // _CELLS_PER_CHUNK)
        size = -(-count // min(max(chunks, 1), count))

        def of_chunk(first: Array) -> T:
            indices = first + jnp.arange(size)

            def counted(i: Array) -> T:
                return jax.tree.map(lambda value: jnp.where(i < count, value, nothing), function(i % count))

            return jax.tree.map(reduce, jax.vmap(counted)(indices))

        if size == count:
            return of_chunk(0)
        empty = jax.tree.map(lambda a: jnp.full(a.shape, nothing, a.dtype), jax.eval_shape(of_chunk, 0))
        return jax.lax.fori_loop(
            0, -(-count // size), lambda i, so_far: jax.tree.map(combine, so_far, of_chunk(i * size)), empty
        )

    def expectation(self, draw: Array) -> Array:
        """E[y | x] under one draw; for several classes, their probabilities."""
        inner = unwrapped(self.component(draw))
        if is_categorical(inner):
            return jnp.broadcast_to(inner.probs, (*self.shape, inner.probs.shape[-1]))
        return jnp.broadcast_to(inner.mean, self.shape)

    def has(self, method: Callable[[Any], Any]) -> bool:
        """Whether NumPyro implements `method` for this likelihood."""
        try:
            jax.eval_shape(lambda mixture: method(unwrapped(mixture.component(0))), self)
        except NotImplementedError:
            return False
        return True


def is_categorical(distribution: Any) -> bool:
    return isinstance(distribution, dist.CategoricalLogits | dist.CategoricalProbs)


@compiled()
def mean(mixture: Mixture) -> Array:
    if mixture.has(lambda d: d.mean):
        return mixture.average(mixture.expectation)
    return mixture.average(lambda i: mixture.simulated(i, jax.random.key(0)) * 1.0, SIMULATIONS)


@compiled(2)
def std(mixture: Mixture, centre: Array, noise: bool) -> Array:
    if noise and not mixture.has(lambda d: (d.mean, d.variance)):
        return jnp.sqrt(mixture.average(lambda i: (mixture.simulated(i, jax.random.key(0)) - centre) ** 2, SIMULATIONS))

    def variance(draw: Array) -> Array:
        expected, inner = mixture.expectation(draw), unwrapped(mixture.component(draw))
        within = 0.0 if not noise else expected * (1 - expected) if is_categorical(inner) else inner.variance
        return (expected - centre) ** 2 + within

    return jnp.sqrt(mixture.average(variance))


@compiled()
def log_prob(mixture: Mixture, y: Array) -> Array:
    return mixture.log_average(lambda draw: row_log_densities(mixture.component(draw), y))


@compiled(2, 3)
def sample(mixture: Mixture, key: Array, count: int, noise: bool) -> Array:
    """Each sample takes one draw for all its rows, so it shows how they vary together."""
    pick_key, noise_key = jax.random.split(key)
    picks = jax.random.randint(pick_key, (count,), 0, mixture.count) + mixture.count * jnp.arange(count)
    return jax.vmap(lambda i: mixture.simulated(i, noise_key) if noise else mixture.expectation(i % mixture.count))(
        picks
    )
