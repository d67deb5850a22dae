"""The model's densities as pure, differentiable functions, for your own Optax or BlackJAX loop.

They take parameters in the user's own units. Outside a JAX trace they compute in float64 and return NumPy.
"""

from typing import Any

import jax
import jax.numpy as jnp

from mapml.arrays import Array, Params, Tree, as_key, cast, precision, to_host
from mapml.data import inputs, prepare, row_count
from mapml.labels import label_of
from mapml.likelihoods import Classifier
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.distributions import log_density, row_log_densities, sample_like, weighted_sum
from mapml.objective.matching import complete, priors_per_leaf
from mapml.objective.parameters import gather
from mapml.objective.parts import examine
from mapml.objective.scaling import Scales, prepared
from mapml.objective.tracing import call, convert, dtypes_for


def init_params(model: Model, x: Any, y: Any, key: Any = 0) -> Params:
    """The parameters that a fit starts from: `init` where given, else from the ready parts and the priors.

    `key` draws the layers of a ready network, which come in the precision that a fit would use.
    """
    with prepared(model, (x, y), None) as (model, data):
        return to_host(
            Scales(model, data, with_prior=True).start(key) if networks_in(model) else gather(model, data)[0]
        )


def log_likelihood(model: Model, params: Params, x: Any, y: Any, weights: Any = None) -> Array:
    """The sum over rows of `weights * log p(y | x, params)`; -inf for a target outside the support.

    Classes and standardisation are taken from these rows unless the model has them, as `fit.model` does.
    """
    with precision():
        model, data = prepare(model, x, y, weights)
        params = complete(model, params)
        parts = examine(model, params, data, len(data.y))
        x = data.x if parts.x is None else convert(data.x, parts.x)
        outputs = call("function", parts.function or model.function, params, x)
        distribution = call("likelihood", parts.likelihood, params, jax.tree.map(jnp.asarray, outputs), x)
        return to_host(weighted_sum(row_log_densities(distribution, cast(data.y)), cast(data.weights)))


def log_prior(model: Model, params: Params) -> Array:
    """The log density of the prior; -inf outside its support. Names without a prior add nothing."""
    with precision():
        params, total = complete(model, params), jnp.zeros(())
        for name, prior in model.prior.items():
            values = jax.tree.leaves(call("prior", lambda p, name=name: p[name], params))
            for distribution, value in zip(priors_per_leaf(prior, name, params), values, strict=True):
                if distribution is not None:
                    total += log_density(cast(distribution), value).sum()
        return to_host(total)


def log_posterior(model: Model, params: Params, x: Any, y: Any) -> Array:
    """`log_likelihood + log_prior`: the log posterior up to its normalising constant."""
    return log_likelihood(model, params, x, y) + log_prior(model, params)


def simulate(model: Model, params: Params, x: Any, key: Any) -> Array:
    """Targets drawn from the model, one for each row of `x`."""
    with precision():
        x, params = inputs(model, x), complete(model, params)

        def distribution(x: Tree) -> Any:
            return call("likelihood", model.likelihood, params, call("function", model.function, params, x), x)

        specs, _ = dtypes_for(x, lambda specs: jax.eval_shape(distribution, specs))
        found = distribution(jax.tree.map(jnp.asarray, convert(x, specs)))
        rows = row_count(x)
        shape = found.shape() if rows is None or found.shape()[:1] == (rows,) else (rows, *found.shape())
        y = to_host(sample_like(found, as_key(key), shape))
        classes = model.likelihood.classes if isinstance(model.likelihood, Classifier) else None
        return y if classes is None else label_of(y, classes)
