"""The Fisher information of a model too large for a Hessian, in Kronecker factors.

A random gradient of some rows, made with targets that the model itself might have produced, has their Fisher
information as its covariance. Taken as a matrix G for each layer, the sums of G G' and G'G give its two factors. A
second pass measures the curvature along each product of their eigenvectors (as in George et al.'s EKFAC). Nothing
here needs to know the function's layers, so a user's own module is served alike.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from mapml import likelihoods
from mapml.arrays import Array, as_key, cast, to_host
from mapml.devices import uploaded
from mapml.errors import InputError
from mapml.objective.batches import batch_at, in_batches_of, into_batches
from mapml.objective.density import Objective
from mapml.objective.distributions import row_log_densities, sample_like, unwrapped
from mapml.objective.layout import widest_row
from mapml.objective.problem import Problem

MOST_SIDE = 5000  # of a factor; a longer one is kept diagonal
_FEWEST_PROBES, _MOST_PROBES = 256, 1 << 16
_ENOUGH_PROBES, _ENOUGH_PER_ROW = 4096, 8
_PROBES_PER_SIDE = 4
_WORK = 2e10  # multiplications that more probes than the fewest may take
_CELLS_AT_ONCE = 1 << 22
_BY_ONE_SIGN = (likelihoods.Gaussian, likelihoods.Bernoulli, likelihoods.Poisson)
_FLAT = 1e-6  # the share of the data's curvature that stands in for a flat prior's, when choosing units


class Group(NamedTuple):
    """Slots whose entries, one after another, make a matrix: a kernel with its bias as one more row."""

    slots: tuple[int, ...]
    shape: tuple[int, int]

    def matrix(self, pieces: list[Any], xp: Any = np) -> Array:
        return xp.concatenate([pieces[i].reshape(-1, self.shape[1]) for i in self.slots])


class Basis(NamedTuple):
    """Axes for a group: entry (i, j) moves it by `units * outer(left[:, i], right[:, j])`. None is the identity."""

    units: Array  # a column
    left: Array | None
    right: Array | None

    def coordinates(self, gradient: Array) -> Array:
        """A gradient, or a stack of them, along the axes."""
        gradient = gradient * self.units
        if self.left is not None:
            gradient = _rows_through(gradient, self.left)
        return gradient if self.right is None else gradient @ self.right

    def moves(self, steps: Array) -> Array:
        steps = steps if self.left is None else _rows_through(steps, self.left.T)
        return (steps if self.right is None else steps @ self.right.T) * self.units

    def diagonal(self, precision: Array) -> Array:
        """Along each axis, the curvature of a prior that has this `precision` for each entry."""
        return Basis(*(None if part is None else part**2 for part in self)).coordinates(precision)


def measure(
    problem: Problem, pieces: list[Any], groups: tuple[Group, ...], priors: list[Array], key: Any, advance: Any
) -> tuple[list[Basis], list[Array]]:
    """Each group's axes, and the data's curvature along them. `priors` are precisions, which set the units."""
    probes = _Probes(problem, groups, key, advance)
    factors = probes.total(functools.partial(_add_factors, groups, probes.objective, jax.device_put(pieces)))
    bases = [_basis(group, prior, *found) for group, prior, found in zip(groups, priors, factors, strict=True)]
    given = jax.device_put((pieces, cast(bases)))
    return bases, probes.total(functools.partial(_add_squares, groups, probes.objective, *given))


class _Probes:
    """Batches that cover the rows a whole number of times, in numbers enough to fill the factors."""

    def __init__(self, problem: Problem, groups: tuple[Group, ...], key: Any, advance: Callable[[int], object]) -> None:
        rows, size = len(problem.data.y), sum(math.prod(group.shape) for group in groups)
        widest = widest_row(problem.model, problem.parts.function, problem.parts.x)
        sides = [
            (side, math.prod(group.shape) // side) for group in groups for side in group.shape if side <= MOST_SIDE
        ]
        work = sum(side**2 * other for side, other in sides) + 3 * problem.space.size + 300 * widest
        needed = max([_FEWEST_PROBES, *(_PROBES_PER_SIDE * side / other for side, other in sides)])
        self._shuffled = problem.parts.is_rowwise()
        work += (not self._shuffled) * rows * (size + widest)
        wanted = max(needed, min(_WORK / work, _MOST_PROBES, _ENOUGH_PROBES + _ENOUGH_PER_ROW * rows))
        is_single = self._shuffled and all(group.shape[1] == 1 for group in groups)
        batch = 1 if is_single else math.ceil(rows / wanted) if self._shuffled else rows
        self._rows, self._batch, per_pass = rows, batch, -(-rows // batch)
        self._passes = max(round(wanted / per_pass), math.ceil(needed / per_pass))
        if is_single and type(problem.model.likelihood) in _BY_ONE_SIGN and problem.data.y.ndim == 1:
            self._passes = 1  # A single row's random sign squares away, so the sums are exact.
        self._at_once = int(
            np.clip(_CELLS_AT_ONCE / max(size, 4 * batch * widest), 1, min(1024, per_pass * self._passes))
        )
        self._key, self._advance, self.objective = as_key(key), advance, uploaded(in_batches_of(problem, batch))

    def total(self, add: Callable[..., Any]) -> Any:
        """The sums that `add(sums, positions, key)` builds, for one pass."""
        sums = None
        for positions in self._positions():
            self._key, key = jax.random.split(self._key)
            if sums is None:
                sums = jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), jax.eval_shape(add, None, positions, key))
            sums = add(jax.block_until_ready(sums), positions, key)
            self._advance(int((positions >= 0).sum()))
        return jax.tree.map(lambda total: total.astype(float) / self._passes, to_host(sums))

    def _positions(self) -> Iterator[np.ndarray]:
        random, count = np.random.default_rng(0), self._rows
        orders = (random.permutation(count) if self._shuffled else np.arange(count) for _ in range(self._passes))
        lines = itertools.chain.from_iterable(into_batches(order, self._batch) for order in orders)
        while some := list(itertools.islice(lines, self._at_once)):
            yield np.pad(np.stack(some), [(0, self._at_once - len(some)), (0, 0)], constant_values=-1)


def _basis(group: Group, prior: Array, by_rows: Array, by_columns: Array) -> Basis:
    """In these units the prior is about the same along every row, so it stays diagonal when they are mixed."""
    own = by_rows if by_rows.ndim == 1 else np.diag(by_rows)
    precision = np.maximum(prior.mean(axis=1), _FLAT * own / group.shape[1])
    units = np.where(precision > 0, precision, 1.0)[:, None] ** -0.5
    if not (np.isfinite(by_rows).all() and np.isfinite(by_columns).all()):
        raise InputError("The model's gradients are not finite at the fitted parameters, so it has no curvature there.")
    left = np.linalg.eigh(units * by_rows * units.T)[1] if by_rows.ndim == 2 else None
    return Basis(units, left, np.linalg.eigh(by_columns)[1] if by_columns.ndim == 2 else None)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _add_factors(
    groups: tuple[Group, ...], objective: Objective, pieces: list[Any], sums: Any, positions: Array, key: Array
) -> Any:
    def factor(stack: Array) -> Array:
        table = stack.reshape(-1, stack.shape[-1])
        return table.T @ table if 1 < table.shape[1] <= MOST_SIDE else (table**2).sum(axis=0)

    found = [(factor(g.swapaxes(1, 2)), factor(g)) for g in _gradients(groups, objective, pieces, positions, key)]
    return found if sums is None else jax.tree.map(jnp.add, sums, found)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=4)
def _add_squares(
    groups: tuple[Group, ...], objective: Objective, pieces: Any, bases: Any, sums: Any, positions: Array, key: Array
) -> Any:
    pairs = zip(bases, _gradients(groups, objective, pieces, positions, key), strict=True)
    found = [(basis.coordinates(stack) ** 2).sum(axis=0) for basis, stack in pairs]
    return found if sums is None else jax.tree.map(jnp.add, sums, found)


def _gradients(
    groups: tuple[Group, ...], objective: Objective, pieces: Any, positions: Array, key: Array
) -> list[Array]:
    """For each group, a random gradient of each line of rows."""

    def of_block(line: Array, key: Array) -> list[Array]:
        block = batch_at(objective, line)

        def score(pieces: list[Any]) -> Array:
            decoded = objective.space.from_pieces(pieces)
            distribution = objective.likelihood(decoded.params, objective.outputs(decoded, block), block.x)
            by_row, weights = _random_score(distribution, key, block.y.shape), jnp.asarray(block.weights)
            return jnp.sum(by_row * jnp.sqrt(weights if by_row.ndim else weights[0]))

        forward = objective.function is not None and objective.function.program.forward_only
        gradient = (jax.jacfwd if forward else jax.grad)(score)(pieces)
        return [group.matrix(gradient, jnp) for group in groups]

    return jax.vmap(of_block)(positions, jax.random.split(key, len(positions)))


def _random_score(distribution: Any, key: Array, shape: tuple[int, ...]) -> Array:
    """For each row, a number whose gradient has the Fisher information as its second moment.

    The log density of a simulated target always does. Random signs do it with less noise, where a form is known: a
    confident classifier would seldom simulate anything but its own answer.
    """
    inner, held = unwrapped(distribution), jax.lax.stop_gradient
    if isinstance(inner, dist.CategoricalLogits):
        log_probs = jax.nn.log_softmax(inner.logits)
        terms = held(jnp.exp(log_probs / 2)) * log_probs
    elif isinstance(inner, dist.BernoulliLogits):
        terms = (held(0.5 / jnp.cosh(inner.logits / 2)) * inner.logits)[..., None]
    elif type(inner) is dist.Normal:
        terms = jnp.stack(jnp.broadcast_arrays(inner.loc / held(inner.scale), 2**0.5 * jnp.log(inner.scale)), axis=-1)
    elif isinstance(inner, dist.Poisson):
        terms = 2 * jnp.sqrt(inner.rate + 1e-30)[..., None]
    else:
        try:
            return row_log_densities(distribution, held(sample_like(distribution, key, shape)))
        except NotImplementedError:
            raise InputError(
                f"Structured curvature simulates targets, which {type(inner).__name__} cannot. Use sample_posterior."
            ) from None
    signs = jax.random.rademacher(key, (*shape, terms.shape[-1]), terms.dtype)
    return (signs * terms).reshape(shape[0], -1).sum(axis=1)


def _rows_through(stack: Array, matrix: Array) -> Array:
    """`matrix.T @ stack`, as one product however many matrices are stacked."""
    turned = stack.swapaxes(-1, -2)
    return (turned.reshape(-1, turned.shape[-1]) @ matrix).reshape(turned.shape).swapaxes(-1, -2)
