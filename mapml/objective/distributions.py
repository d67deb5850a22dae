"""NumPyro distributions, with their sharp edges covered."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln, xlogy

from mapml.arrays import Array, Tree, record, static, working_dtype
from mapml.data import check_target_shape
from mapml.errors import InputError
from mapml.special import softplus

_LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Laplace, dist.Cauchy, dist.Logistic)


def is_distribution(node: Any) -> bool:
    return isinstance(node, dist.Distribution)


@record
class ByName:
    """A distribution whose leaves have a fixed order. NumPyro's depends on the process's hash seed, and processes
    that share a computation wait for ever unless they compile the same program."""

    fields: dict[str, Any]
    kind: Any = static()
    settings: Any = static()

    @classmethod
    def of(cls, distribution: Any) -> ByName:
        values, settings = distribution.tree_flatten()
        fields = dict(zip(distribution.gather_pytree_data_fields(), by_name(values), strict=True))
        return cls(fields, type(distribution), settings)

    def distribution(self) -> Any:
        values = tuple(self.fields[name] for name in self.kind.gather_pytree_data_fields())
        return self.kind.tree_unflatten(self.settings, from_names(values))


def by_name(tree: Tree) -> Tree:
    return jax.tree.map(lambda d: ByName.of(d) if is_distribution(d) else d, tree, is_leaf=is_distribution)


def from_names(tree: Tree) -> Tree:
    def is_named(node: Any) -> bool:
        return isinstance(node, ByName)

    return jax.tree.map(lambda d: d.distribution() if is_named(d) else d, tree, is_leaf=is_named)


def unwrapped(distribution: Any) -> Any:
    """The distribution inside `.expand()` and `.to_event()`, which hide most of its methods."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def is_location_scale(distribution: Any) -> bool:
    return type(unwrapped(distribution)) in _LOCATION_SCALE


def is_kinked(distribution: Any) -> bool:
    return isinstance(unwrapped(distribution), dist.Laplace | dist.AsymmetricLaplace | dist.AsymmetricLaplaceQuantile)


def log_density(distribution: Any, value: Array, check_support: bool = True) -> Array:
    """`log_prob`, and -inf outside the support, which NumPyro stops checking once under `jit`."""
    support = distribution.support
    if type(inner := unwrapped(distribution)) in _REWRITTEN:
        distribution = jax.tree.map(_Rewritten, distribution, is_leaf=lambda node: node is inner)
    discrete = support is not None and support.is_discrete
    log_prob = distribution.log_prob(jnp.asarray(value).astype(int) if discrete else value)
    if support is None or support is dist.constraints.real or not check_support:
        return log_prob
    return jnp.where(support(value), log_prob, -jnp.inf)


def row_log_densities(distribution: Any, y: Array) -> Array:
    """One log density per row; a single one if the rows are one joint event."""
    log_prob = log_density(distribution, y)
    return log_prob.sum(axis=tuple(range(1, log_prob.ndim)))


def weighted_sum(values: Array, weights: Array | None) -> Array:
    if weights is None or values.ndim == 0:
        return values.sum()
    return jnp.sum(weights * jnp.where(weights > 0, values, 0.0))


def check_likelihood(distribution: Any, y_shape: tuple[int, ...], weighted: bool) -> None:
    if not is_distribution(distribution):
        raise InputError(
            "The likelihood must return a NumPyro distribution, such as dist.Normal(outputs, 1.0), not its "
            f"log density or a {type(distribution).__name__}."
        )
    check_target_shape(distribution.shape(), y_shape)
    if weighted and distribution.event_dim == len(y_shape):
        raise InputError("weights count rows, but this likelihood treats all rows as one joint event.")


def sample_like(distribution: Any, key: Array, shape: tuple[int, ...]) -> Array:
    """One draw of `shape`, independent along every axis that the distribution broadcasts over."""
    return distribution.expand(shape[: len(shape) - distribution.event_dim]).sample(key)


def typical_value(distribution: Any) -> Array:
    """A central value; NaN if the distribution knows of none."""
    inner = unwrapped(distribution)
    if isinstance(inner, dist.TransformedDistribution):
        # The mean of a vague log-normal is astronomical; its median is not.
        value = typical_value(inner.base_dist)
        for transform in inner.transforms:
            value = transform(value)
    elif is_location_scale(inner):
        value = inner.loc
    elif isinstance(inner, dist.HalfCauchy):
        value = inner.scale
    else:
        try:
            value = inner.mean
        except NotImplementedError:
            value = np.nan
    return value + np.zeros(distribution.shape(), working_dtype())


class _Rewritten(dist.Distribution):
    def __init__(self, original: Any) -> None:
        self.original = original
        super().__init__(original.batch_shape, validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return _REWRITTEN[type(self.original)](self.original, value)


def _bernoulli(coin: Any, value: Array) -> Array:
    """NumPyro's gradient is off by a half at a logit of zero, where most fits start, and cancels in one tail."""
    return -softplus(jnp.where(value > 0, -coin.logits, coin.logits))


def _categorical(choice: Any, value: Array) -> Array:
    """A shift of all the logits leaves their derivatives too, where a large one would round the curvature away."""
    logits = choice.logits - choice.logits.max(axis=-1, keepdims=True)
    return dist.CategoricalLogits(logits, validate_args=False).log_prob(value)


def _student_t(t: Any, value: Array) -> Array:
    """NumPyro's rounding makes false modes on the way to the Normal."""
    constant = _log_rising(t.df / 2, 0.5) - jnp.log(t.scale * (2 * np.pi) ** 0.5)
    return constant - (t.df + 1) / 2 * jnp.log1p(((value - t.loc) / t.scale) ** 2 / t.df)


def _negative_binomial(counts: Any, value: Array) -> Array:
    """Likewise on the way to the Poisson."""
    shape, rate, count = counts.concentration, counts.rate, 1.0 * value
    constant = _log_rising(shape, count) - gammaln(count + 1)
    return constant + xlogy(count, shape / rate) - (shape + count) * jnp.log1p(1 / rate)


def _log_rising(base: Array, count: Array) -> Array:
    """The log of `Gamma(base + count) / (Gamma(base) * base ** count)`, which vanishes as `base` grows."""

    def beyond_stirling(z: Array) -> Array:
        return (1 / 12 - (1 / z) ** 2 / 360) / z

    is_large = base > (500 if working_dtype() == np.float64 else 10)
    small, large = jnp.where(is_large, 1.0, base), jnp.where(is_large, base, 1.0)
    series = (large + count - 0.5) * jnp.log1p(count / large) - count
    series += beyond_stirling(large + count) - beyond_stirling(large)
    return jnp.where(is_large, series, gammaln(small + count) - gammaln(small) - count * jnp.log(small))


_REWRITTEN: dict[type, Callable[[Any, Array], Array]] = {
    dist.BernoulliLogits: _bernoulli,
    dist.CategoricalLogits: _categorical,
    dist.StudentT: _student_t,
    dist.GammaPoisson: _negative_binomial,
    dist.NegativeBinomial2: _negative_binomial,
    dist.NegativeBinomialProbs: _negative_binomial,
}
