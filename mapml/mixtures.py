"""The Gaussian mixture likelihood, for targets with several modes."""

import math
from dataclasses import replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from mapml.arrays import Array, Params, Tree, as_float, epsilon, is_distant, namespace, record, static
from mapml.data import check_count, fits_within, numbers
from mapml.errors import InputError
from mapml.model import ReadyLikelihood
from mapml.passes import spread_sample, take
from mapml.special import normal_cdf, softplus

MAX_COMPONENTS = 100
MAX_CORRELATED = 32
_MOST_SHEAR = 25.0  # its sinh can still be squared in float32


def gaussian_mixture(components: int, correlated: bool = True) -> GaussianMixture:
    """A weighted sum of Normals, for one target or a vector of them on the last axis of `y`.

    The last axis of the outputs holds, in the units of `y`: the log odds of each later component against the
    first, the means, the log scales, then a shear for each pair of targets unless `correlated` is false. That is
    `3 * components - 1` numbers for one target. Ready functions take this width by themselves.

    >>> gaussian_mixture(2).width(targets=2)
    11
    """
    check_count("components", components, 1)
    if components > MAX_COMPONENTS:
        raise InputError(f"components is {components}; the limit is {MAX_COMPONENTS}.")
    return GaussianMixture(int(components), bool(correlated))


class NormalMixture(dist.Distribution):
    """Within component k, `(I + shears[k]) @ ((y - means[k]) / scales[k])` is standard Normal.

    So each scale is a target's standard deviation given the targets before it, and no density needs a solve.
    """

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012
    pytree_data_fields = ("log_weights", "means", "log_scales", "shears")

    def __init__(self, log_weights: Array, means: Array, log_scales: Array, shears: Array | None, vector: bool) -> None:
        """Shaped (..., K), (..., K, D) twice, and (..., K, D, D) with zeros on and above the diagonal."""
        self.log_weights, self.means, self.log_scales, self.shears = log_weights, means, log_scales, shears
        super().__init__(log_weights.shape[:-1], means.shape[-1:] if vector else (), validate_args=False)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return dist.constraints.real_vector if self.event_shape else dist.constraints.real

    def log_shares(self, value: Array) -> Array:
        """The log of each component's term in the density."""
        return jnp.moveaxis(self._log_shares_first(value), 0, -1)

    def log_prob(self, value: Array) -> Array:  # type: ignore[override]
        return jax.nn.logsumexp(self._log_shares_first(value), axis=0)

    def _log_shares_first(self, value: Array) -> Array:
        """With the rows last, for XLA vectorises badly along an axis of two or three."""
        value = self.as_vectors(value)[..., None, :]
        rank = max(jnp.ndim(value), self.means.ndim) - 2

        def rows_last(values: Array, own: int) -> Array:
            values = jnp.expand_dims(values, tuple(range(rank + own - jnp.ndim(values))))
            return jnp.moveaxis(values, range(rank, rank + own), range(own))

        log_scales = rows_last(self.log_scales, 2)
        standard = (rows_last(value, 2) - rows_last(self.means, 2)) * jnp.exp(-log_scales)
        if self.shears is not None:
            standard += (rows_last(self.shears, 3) * standard[:, None]).sum(axis=2)
        return rows_last(self.log_weights, 1) - (standard**2 / 2 + log_scales + math.log(2 * math.pi) / 2).sum(axis=1)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Array:
        pick_key, noise_key = jax.random.split(key)
        shape, (count, width) = (*sample_shape, *self.batch_shape), self.means.shape[-2:]
        picked = jax.random.categorical(pick_key, self.log_weights, shape=shape)[..., None] == jnp.arange(count)
        noise = self._unsheared(jax.random.normal(noise_key, (*shape, 1, width, 1), self.means.dtype))[..., 0]
        values = jnp.where(picked[..., None], self.means + jnp.exp(self.log_scales) * noise, 0)
        return self.as_targets(values.sum(axis=-2))

    @property
    def weights(self) -> Array:
        return jnp.exp(self.log_weights)

    @property
    def covariances(self) -> Array:
        """Of each component; only their diagonals, (..., K, D), if the targets are uncorrelated."""
        if self.shears is None:
            return jnp.exp(2 * self.log_scales)
        roots = jnp.exp(self.log_scales)[..., None] * self._unsheared(jnp.eye(self.means.shape[-1]))
        return (roots[..., None, :] * roots[..., None, :, :]).sum(axis=-1)

    @property
    def variances(self) -> Array:
        return self.covariances if self.shears is None else jnp.diagonal(self.covariances, axis1=-2, axis2=-1)

    @property
    def mean(self) -> Array:
        return self._averaged(self.means)

    @property
    def variance(self) -> Array:
        return self._averaged(self.variances + (self.means - self.as_vectors(self.mean)[..., None, :]) ** 2)

    def marginal_cdf(self, value: Array) -> Array:
        """Of each target by itself."""
        standard = (self.as_vectors(value)[..., None, :] - self.means) / jnp.sqrt(self.variances)
        return self._averaged(normal_cdf(standard))

    def as_vectors(self, targets: Array) -> Array:
        return targets if self.event_shape else targets[..., None]

    def as_targets(self, vectors: Array) -> Array:
        return vectors if self.event_shape else vectors[..., 0]

    def _averaged(self, values: Array) -> Array:
        return self.as_targets((self.weights[..., None] * values).sum(axis=-2))

    def _unsheared(self, right: Array) -> Array:
        """Forward substitution, unrolled: LAPACK would be called once for each component of each row."""
        if self.shears is None:
            return right
        for j in range(self.means.shape[-1] - 1):
            right = right - self.shears[..., j, None] * right[..., j, None, :]
        return right


@record
class GaussianMixture(ReadyLikelihood):
    components: int = static()
    correlated: bool = static()
    event_shape: tuple[int, ...] | None = static(default=None)
    centre: Array | None = None  # of each target; medians, which a wild or dropped row cannot move
    spread: Array | None = None

    def floor(self) -> Array:
        """Under the scales, to keep a collapse finite: far below the targets' spread, and above their rounding."""
        assert self.centre is not None and self.spread is not None
        return namespace(self).maximum(epsilon() ** 0.6 * self.spread, 64 * epsilon() * abs(self.centre))

    def width(self, targets: int = 1) -> int:
        """How many outputs the function must give for each row."""
        return self.components * (1 + 2 * targets + self._pairs(targets)) - 1

    def __call__(self, params: Params, outputs: Array, x: Tree) -> NormalMixture:
        count, size, batch = self.components, self._targets(jnp.shape(outputs)), jnp.shape(outputs)[:-1]
        ends = np.cumsum([count - 1, count * size, count * size])
        odds, means, log_scales, shears = jnp.split(jnp.moveaxis(outputs, -1, 0), ends)  # rows last, for speed
        if self.spread is not None:
            floor = jnp.tile(jnp.log(self.floor()), count).reshape(-1, *[1] * len(batch))
            log_scales += softplus(4 * (floor - log_scales)) / 4
        log_weights = jax.nn.log_softmax(jnp.concatenate([jnp.zeros_like(means[:1]), odds]), axis=0)
        means, log_scales, shears = (
            jnp.moveaxis(part.reshape(count, len(part) // count, *batch), (0, 1), (-2, -1))
            for part in (means, log_scales, shears)
        )
        matrices, is_vector = _lower(shears, size) if shears.size else None, size > 1 or bool(self.event_shape)
        return NormalMixture(jnp.moveaxis(log_weights, 0, -1), means, log_scales, matrices, is_vector)

    def bind(self, y: Array) -> Self:
        if self.spread is not None:
            return self
        event_shape = y.shape[1:][-1:]
        if self.correlated and math.prod(event_shape) > MAX_CORRELATED:
            raise InputError(
                f"y has {event_shape[0]} targets a row, but at most {MAX_CORRELATED} can be correlated within a "
                "component. Pass gaussian_mixture(..., correlated=False)."
            )
        table = as_table(as_float(_at_hand(numbers("y", y))))
        xp, table = namespace(table), table[:: max(len(table) // 20_000, 1)]
        centre = xp.median(table, axis=0)
        gaps = abs(table - centre)
        spread = xp.where(xp.median(gaps, axis=0) > 0, xp.median(gaps, axis=0), gaps.mean(axis=0))
        spread = xp.where(spread > 0, spread, xp.where(centre != 0, abs(centre), 1.0))
        return replace(self, event_shape=event_shape, centre=centre, spread=spread)

    def baseline(self, y: Array, weights: Array | None) -> Array:
        """Components on clusters of the targets, so that no two start alike."""
        y, weights = _at_hand((y, weights))
        table, xp = as_table(y), namespace(y, weights)
        counts = xp.ones(len(table)) if weights is None else xp.repeat(weights, len(table) // len(y))
        centre = xp.average(table, axis=0, weights=counts)
        spread = xp.sqrt(xp.average((table - centre) ** 2, axis=0, weights=counts))
        spread = xp.where(spread > 0, spread, xp.where(centre != 0, abs(centre), 1.0))
        sizes, means, squares = _clusters((table - centre) / spread, counts / counts.sum(), self.components)
        log_sizes = xp.log(sizes + 0.1 / self.components)
        log_scales = xp.log(spread * xp.sqrt(squares.sum(axis=0) + 1e-4))
        parts = log_sizes[1:] - log_sizes[0], (centre + spread * means).ravel(), xp.tile(log_scales, self.components)
        return xp.concatenate([*parts, np.zeros(self.components * self._pairs(table.shape[1]))])

    def check_outputs(self, outputs: Tree, y_shape: tuple[int, ...]) -> None:
        batch, event = (y_shape, ()) if len(y_shape) == 1 else (y_shape[:-1], y_shape[-1:])
        shape, width = getattr(outputs, "shape", ()), self.width(math.prod(event))
        if shape[-1:] != (width,) or not fits_within(shape[:-1], batch):
            raise InputError(
                f"The function's outputs have shape {shape}, but for y of shape {y_shape} a mixture of "
                f"{self.components} needs one array of shape {(*batch, width)}: {self.components - 1} log odds, "
                "then the means, the log scales and any shears."
            )

    def _pairs(self, targets: int) -> int:
        return math.comb(targets, 2) * self.correlated

    def _targets(self, shape: tuple[int, ...]) -> int:
        for targets in range(1, shape[-1] if shape else 0):
            if self.width(targets) == shape[-1]:
                return targets
        raise InputError(
            f"Outputs of shape {shape} describe no mixture of {self.components}: one target takes {self.width(1)} "
            f"on the last axis, and two take {self.width(2)}."
        )


def _lower(entries: Array, size: int) -> Array:
    """Strictly lower triangles. The sinh makes a collapse onto a line a straight path, as the log does for a scale."""
    places = np.zeros((size, size), int)
    places[np.tril_indices(size, -1)] = np.arange(entries.shape[-1])
    return jnp.sinh(jnp.clip(entries, -_MOST_SHEAR, _MOST_SHEAR))[..., places] * np.tri(size, k=-1, dtype=entries.dtype)


def _at_hand(columns: Tree) -> Tree:
    """All the rows if they are on the host, else enough of them to start from."""
    return take(columns, spread_sample(len(jax.tree.leaves(columns)[0]), 20_000)) if is_distant(columns) else columns


def as_table(y: Array) -> Array:
    return y.reshape(-1, y.shape[-1] if y.ndim > 1 else 1)


def _clusters(points: Array, shares: Array, count: int) -> tuple[Array, Array, Array]:
    """Each cluster's share, mean and weighted squares, by k-means that splits the worst cluster each time."""
    xp = namespace(points, shares)
    sizes, means, squares = xp.ones(1), xp.zeros((1, points.shape[1])), (shares @ points**2)[None]
    for new in range(1, count):
        worst = xp.arange(new) == squares.sum(axis=1).argmax()
        variances = worst @ squares / (worst @ sizes + 1e-12)
        step = (0.8 * xp.sqrt(variances) + 1e-3) * (xp.arange(len(variances)) == (variances + 1e-6).argmax())
        means = xp.concatenate([means - worst[:, None] * step, (worst @ means + step)[None]])
        for _ in range(4):
            nearest = ((means**2).sum(axis=1) - 2 * points @ means.T).argmin(axis=1)
            members = (nearest == xp.arange(new + 1)[:, None]) * shares
            sizes = members.sum(axis=1)
            means = xp.where(sizes[:, None] > 0, members @ points / (sizes[:, None] + 1e-30), means)
        squares = members @ (points - means[nearest]) ** 2
    return sizes, means, squares
