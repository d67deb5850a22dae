"""A model as a NumPyro model function."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from mapml.arrays import Array, Params, Tree, cast, precision
from mapml.data import Data, inputs, prepare, row_count
from mapml.interop.supports import support_of
from mapml.model import Model
from mapml.objective.distributions import log_density
from mapml.objective.matching import is_hierarchical, priors_per_leaf
from mapml.objective.parameters import Leaf, gather
from mapml.objective.parts import examine, trace_parts
from mapml.objective.regions import Region, region
from mapml.objective.tracing import convert, trace

_TRAINING: Any = object()


def to_numpyro(model: Model, x: Any, y: Any, *, weights: Any = None) -> Callable[..., None]:
    """A NumPyro model function whose log density is `log_likelihood + log_prior`.

    The data fix the parameters' shapes, the classes and the levels. Call the function with no arguments for these
    data, with `(x, y, weights=None)` for others, or with `x` alone to predict. Each array among the parameters is a
    site, named as in a table: `coef`, `heat.coef`, `kernels.0`. The targets are the site `y`.

    >>> from mapml import Model, functions, likelihoods
    >>> from numpyro.infer.util import log_density
    >>> line = to_numpyro(Model(functions.linear(), likelihoods.gaussian(1)), [0, 1], [1, 3])
    >>> print(f"{log_density(line, (), {}, {'coef': np.array([2.0]), 'intercept': 1.0})[0]:.4f}")
    -1.8379
    """
    with precision():
        model, training = prepare(model, x, y, weights)
        start, leaves = gather(model, training)
        flat = [i for i, leaf in enumerate(leaves) if leaf.is_unbounded and leaf.prior is None]
        shifts = examine(model, start, training, len(training.y)).softmax_shifts(start, training.x, flat)
        centred = {leaves[i].path for i in shifts}
        parameters = [
            _Parameter(model, name, start, [leaf for leaf in leaves if leaf.path[0] == name], centred) for name in start
        ]

    @np.errstate(all="ignore")
    def numpyro_model(x: Any = _TRAINING, y: Any = None, weights: Any = None) -> None:
        if x is _TRAINING:
            data = training
        else:
            data = Data(inputs(model, x), None, None) if y is None else prepare(model, x, y, weights)[1]
        params: Params = {}
        for parameter in parameters:  # `gather` put each after those that its prior reads.
            params[parameter.name] = parameter.sample(params)
        rows = len(data.y) if data.y is not None else row_count(data.x) or len(training.y)
        _observe("y_observed" if "y" in start else "y", model, params, data, (rows, *training.y.shape[1:]))

    return numpyro_model


class _Parameter:
    """The sites of one name."""

    def __init__(self, model: Model, name: str, start: Params, leaves: list[Leaf], centred: set[Any]) -> None:
        self.name, self._start, self._leaves, self._centred = name, start[name], leaves, centred
        self._prior = model.prior.get(name)
        # A prior that reads its own parameter, such as a random walk, can only be scored once that has a value.
        self._reads_itself = is_hierarchical(self._prior) and name in trace("prior", self._priors, start).reads()

    def sample(self, params: Params) -> Tree:
        priors = self._priors(params | {self.name: cast(self._start)})
        is_plain = [self._is_plain(leaf) for leaf in self._leaves]
        values = [
            jnp.asarray(_from_prior(leaf, prior) if plain else self._from_region(leaf, prior), float)
            for leaf, prior, plain in zip(self._leaves, priors, is_plain, strict=True)
        ]
        tree = jax.tree.structure(self._start).unflatten(values)
        priors = self._priors(params | {self.name: tree}) if self._reads_itself else priors
        for leaf, prior, value, plain in zip(self._leaves, priors, values, is_plain, strict=True):
            if prior is not None and not plain:
                numpyro.factor(f"{_label(leaf)}_prior", log_density(prior, value).sum())
        return tree

    def _priors(self, params: Params) -> list[Any]:
        return cast(priors_per_leaf(self._prior, self.name, params))

    def _is_plain(self, leaf: Leaf) -> bool:
        """Whether its prior says all that there is to say of it."""
        if leaf.prior is None or leaf.fixed is not None or self._reads_itself:
            return False
        if leaf.constraint.everywhere:
            return True
        stays = leaf.support.positive or not is_hierarchical(self._prior)
        same = map(np.array_equal, leaf.region.limits(), leaf.support.limits(), strict=True)
        return stays and leaf.constraint.joint is None and all(same)

    def _from_region(self, leaf: Leaf, prior: Any) -> Array:
        label, shape = _label(leaf), leaf.start.shape
        place = leaf.region if prior is None or self._reads_itself else leaf.constraint & region(prior.support)
        if leaf.path in self._centred:  # Softmax ignores this shift, so a sampler would drift along it for ever.
            return numpyro.sample(
                label, dist.ImproperUniform(dist.constraints.zero_sum(1), (), shape, validate_args=False)
            )
        if leaf.fixed is None:
            return _flat(label, place, shape)
        value, free = jnp.asarray(cast(leaf.fixed)).ravel(), np.flatnonzero(np.isnan(leaf.fixed))
        if len(free):
            bounds = jax.tree.map(lambda bound: jnp.broadcast_to(bound, shape).ravel()[free], cast(place.bounds))
            value = value.at[free].set(_flat(f"{label}_free", dataclasses.replace(place, bounds=bounds), free.shape))
        return numpyro.deterministic(label, value.reshape(shape))


def _label(leaf: Leaf) -> str:
    return ".".join(map(str, leaf.path))


def _from_prior(leaf: Leaf, prior: Any) -> Array:
    return numpyro.sample(_label(leaf), _spread(prior, leaf.start.shape).to_event())


def _flat(label: str, place: Region, shape: tuple[int, ...]) -> Array:
    return numpyro.sample(label, dist.ImproperUniform(support_of(place, shape), (), shape))


def _spread(distribution: Any, shape: tuple[int, ...]) -> Any:
    return distribution.expand(shape[: len(shape) - distribution.event_dim])


def _observe(site: str, model: Model, params: Params, data: Data, shape: tuple[int, ...]) -> None:
    parts = trace_parts(model, params, data.x, shape[0])
    parts.check(shape if data.y is None else data.y.shape, data.weights is not None)
    x = data.x if parts.x is None else convert(data.x, parts.x)
    distribution = _spread(parts.likelihood(params, (parts.function or model.function)(params, x), x), shape)
    is_discrete = distribution.support is not None and distribution.support.is_discrete
    y = None if data.y is None else jnp.asarray(cast(data.y)).astype(int if is_discrete else float)
    with ExitStack() as handlers:
        if distribution.batch_shape:  # Otherwise the rows are one joint event.
            handlers.enter_context(numpyro.plate("_rows", shape[0]))
            distribution = distribution.to_event(len(distribution.batch_shape) - 1)
        if (weights := cast(data.weights)) is not None:
            handlers.enter_context(numpyro.handlers.mask(mask=weights > 0))
            handlers.enter_context(numpyro.handlers.scale(scale=weights + (weights == 0)))
        numpyro.sample(site, distribution, obs=y)
