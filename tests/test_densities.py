import copy

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
from numpy.testing import assert_allclose
from scipy import stats
from support import LINE, LOGISTIC, X, Y, flat

import mapml

MODEL = LINE.replace(prior={"coef": dist.Normal(0, 2), "sigma": dist.HalfNormal(1)})
PARAMS = {"coef": [0.5], "intercept": 1, "sigma": 2.0}


def test_densities_match_scipy():
    rows, prior = stats.norm(1 + 0.5 * X, 2).logpdf(Y), stats.norm(0, 2).logpdf(0.5) + stats.halfnorm.logpdf(2)
    assert_allclose(mapml.log_likelihood(MODEL, PARAMS, X, Y), rows.sum(), rtol=1e-14)
    assert_allclose(mapml.log_likelihood(MODEL, PARAMS, X, Y, weights=X), rows @ X, rtol=1e-14)
    assert_allclose(mapml.log_prior(MODEL, PARAMS), prior, rtol=1e-14)
    assert_allclose(mapml.log_posterior(MODEL, PARAMS, X, Y), rows.sum() + prior, rtol=1e-14)


def test_outside_the_support_even_under_jit():
    assert jax.jit(mapml.log_prior)(MODEL, PARAMS | {"sigma": -1.0}) == -np.inf


def test_fixed_values_are_filled_in():
    model = MODEL.replace(fixed={"intercept": 1, "sigma": 2})
    assert mapml.log_posterior(model, {"coef": [0.5]}, X, Y) == mapml.log_posterior(MODEL, PARAMS, X, Y)


def test_the_logistic_gradient_is_right_at_zero():
    y, zero = np.array([0, 1, 1, 0, 1]), {"coef": jnp.zeros(1), "intercept": 0.0}
    gradient = jax.grad(mapml.log_likelihood, argnums=1)(LOGISTIC, zero, X, y)
    assert_allclose(flat(gradient), [(y - 0.5).sum(), (y - 0.5) @ X])


def test_a_users_own_optax_loop_reaches_the_map():
    optimizer, params = optax.adam(0.02), mapml.init_params(MODEL, X, Y)

    def step(carry, _):
        gradient = jax.grad(lambda p: -mapml.log_posterior(MODEL, p, X, Y))(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), length=1000)
    assert_allclose(flat(params), flat(mapml.fit_map(MODEL, X, Y).params), atol=1e-2)


def test_simulated_targets_follow_the_model():
    x = np.linspace(0, 9, 4000)
    y = mapml.simulate(MODEL, PARAMS, x, 0)
    assert stats.kstest((y - 1 - 0.5 * x) / 2, "norm").pvalue > 0.01
    assert_allclose(mapml.simulate(MODEL, PARAMS, x, jax.random.key(0)), y)
    fit = mapml.fit_ml(LOGISTIC, X, list("ababb"))
    assert set(mapml.simulate(fit.model, fit.params, x, 1)) == {"a", "b"}


def test_a_model_is_an_immutable_pytree():
    model = MODEL.replace(function=lambda p, x: p["coef"] * x, prior={"coef": lambda p: dist.Normal(0, p["sigma"])})
    for twin in (jax.tree.map(lambda leaf: leaf, model), copy.deepcopy(model)):
        assert mapml.log_posterior(twin, PARAMS, X, Y) == mapml.log_posterior(model, PARAMS, X, Y)
    assert not hasattr(model.prior, "__setitem__")
