import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import log_density, potential_energy
from support import COUNTS, LINE, X, Y

import mapml
from mapml import Model, functions, likelihoods
from mapml.interop import to_numpyro

pytestmark = pytest.mark.usefixtures("quick_compilation")

FRAME = {"size": X, "colour": ["red", "blue", "red", "blue", "red"]}
GROUP = np.array([0, 1, 2, 1, 0])
HALF_OPEN = dist.constraints.interval(np.array([0, -np.inf]), np.array([0.5, np.inf]))
BOUNDED = Model(
    functions.linear(), likelihoods.gaussian(1), {"coef": dist.Normal(0, 1)}, constraints={"coef": HALF_OPEN}
)
CASES = {
    "flat": (LINE, FRAME, Y),
    "no x": (COUNTS, None, [0, 1, 1]),
    "bounds": (BOUNDED, FRAME, Y),
    "fixed": (
        LINE.replace(
            prior={"coef": dist.Normal(1, 2), "sigma": dist.Gamma(2)}, fixed={"coef": [np.nan, 3], "sigma": 2}
        ),
        FRAME,
        Y,
    ),
    "classes": (Model(functions.linear(), likelihoods.categorical(), {"coef": dist.Laplace(0, 1)}), X, list("abcab")),
    "two outputs": (LINE.replace(prior={"sigma": dist.Normal(1, 2)}), X, np.stack([Y, X], axis=1)),
    "trees": (
        Model(
            functions.add(net=functions.mlp(2), line=functions.linear(columns="size")),
            likelihoods.poisson(),
            {"net": {"kernels": dist.Normal(0, 1)}},
        ),
        FRAME,
        Y,
    ),
    "hierarchy": (
        Model(
            lambda p, x: p["level"][x] + p["walk"],
            lambda p, f, x: dist.StudentT(3, f, p["noise"]),
            {
                "level": lambda p: dist.Normal(0, p["spread"]).expand([3]),
                "walk": lambda p: dist.Normal(jnp.append(0, p["walk"][:-1]), p["spread"]),
                "noise": lambda p: dist.Uniform(0, 10 * p["spread"]),
                "spread": dist.HalfNormal(1),
            },
            init={"walk": np.zeros(5)},
            constraints={"level": dist.constraints.ordered_vector},
        ),
        GROUP,
        Y,
    ),
}


@pytest.mark.parametrize(
    "name", [n if n in ("flat", "bounds") else pytest.param(n, marks=pytest.mark.slow) for n in CASES]
)
def test_the_density_is_the_same(name):
    (model, x, y), random = CASES[name], np.random.default_rng(0)
    weights = np.array([1, 2, 0, 0.5, 1])[: len(y)]
    params = jax.tree.map(lambda a: a + random.uniform(0, 0.1, a.shape), mapml.init_params(model, x, y))
    sites = {
        jax.tree_util.keystr(path, simple=True, separator="."): a for path, a in jax.tree.flatten_with_path(params)[0]
    }
    if name == "fixed":
        sites = {"coef_free": sites["coef"][:1], "intercept": sites["intercept"]}
    converted = to_numpyro(model, x, y, weights=weights)
    expected = mapml.log_likelihood(model, params, x, y, weights) + mapml.log_prior(model, params)
    assert_allclose(jax.jit(lambda sites: log_density(converted, (), {}, sites)[0])(sites), expected, rtol=1e-5)
    with jax.enable_x64():
        found = jax.jit(lambda sites: log_density(converted, (x, y), {}, sites)[0])(sites)
    assert_allclose(found, mapml.log_posterior(model, params, x, y), rtol=1e-12)


@pytest.mark.slow
def test_a_joint_likelihood_against_scipy():
    covariance = np.exp(-abs(X[:, None] - X))
    model = Model(
        lambda p, x: p["mean"] + 0 * x,
        lambda p, f, x: dist.MultivariateNormal(f, covariance),
        {"mean": dist.Normal(0, 1)},
    )
    found = jax.jit(lambda mean: -potential_energy(to_numpyro(model, X, Y), (), {}, {"mean": mean}))(2.0)
    expected = scipy.stats.multivariate_normal.logpdf(Y - 2, cov=covariance) + scipy.stats.norm.logpdf(2)
    assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.slow
def test_numpyros_sampler_keeps_to_the_bounds_and_predicts():
    converted = to_numpyro(BOUNDED, FRAME, Y)
    sampler = MCMC(NUTS(converted), num_warmup=300, num_samples=4000, progress_bar=False)
    sampler.run(jax.random.key(0))
    draws = sampler.get_samples()
    # The columns are uncorrelated, so the slope's posterior is N(8 / 11, 1 / 11), cut to its bounds.
    exact = scipy.stats.truncnorm(*(np.array([0, 0.5]) - 8 / 11) * 11**0.5, 8 / 11, 11**-0.5)
    assert_allclose([draws["coef"][:, 0].mean(), draws["coef"][:, 0].std()], [exact.mean(), exact.std()], atol=0.012)
    new = Predictive(converted, draws)(jax.random.key(1), {"colour": ["red"], "size": [0]})["y"]
    assert_allclose(new.mean(), (draws["intercept"] + draws["coef"][:, 1]).mean(), atol=0.06)


@pytest.mark.slow
def test_flat_softmax_intercepts_are_sampled_centred():
    sampler = MCMC(NUTS(to_numpyro(*CASES["classes"])), num_warmup=50, num_samples=20, progress_bar=False)
    sampler.run(jax.random.key(0))
    assert_allclose(sampler.get_samples()["intercept"].sum(axis=1), 0, atol=1e-4)
