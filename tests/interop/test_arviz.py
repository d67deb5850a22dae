import arviz
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from support import COUNTS, LINE, X, Y

import mapml
from mapml import InputError, Model, functions, likelihoods
from mapml.interop import to_arviz

pytestmark = pytest.mark.usefixtures("quick_compilation")

_random = np.random.default_rng(0)
FRAME = pd.DataFrame({"size": _random.normal(size=30), "colour": np.resize(["red", "blue"], 30)})
DESIGN = np.column_stack([FRAME["size"], FRAME["colour"] == "red", np.ones(30)])
PRICE = DESIGN @ [1, 2, 3] + _random.normal(size=30)
KNOWN_NOISE = LINE.replace(likelihood=likelihoods.gaussian(1))


def exact_loo():
    leverage = np.diag(DESIGN @ np.linalg.pinv(DESIGN))
    residuals = PRICE - DESIGN @ np.linalg.lstsq(DESIGN, PRICE)[0]
    return scipy.stats.norm.logpdf(residuals / (1 - leverage), scale=(1 - leverage) ** -0.5).sum()


@pytest.mark.parametrize("estimator", [mapml.fit_laplace, pytest.param(mapml.sample_posterior, marks=pytest.mark.slow)])
def test_loo_is_that_of_leaving_each_row_out(estimator):
    posterior = estimator(KNOWN_NOISE, FRAME, PRICE)
    converted = to_arviz(posterior, FRAME, PRICE)
    loo = arviz.loo(converted)
    assert_allclose(loo.elpd, exact_loo(), atol=0.15)
    means = posterior.draws["coef"] @ DESIGN[:, :2].T + posterior.draws["intercept"][..., None]
    assert_allclose(converted.log_likelihood["y"], scipy.stats.norm.logpdf(PRICE, means))
    assert_allclose(converted.observed_data["y"], PRICE)
    assert_allclose(converted.posterior["coef"].sel(coef_dim_0="colour[red]"), posterior.draws["coef"][..., 1])
    assert set(arviz.summary(converted, kind="stats").index) == set(posterior.names)
    if posterior.method == "NUTS":
        assert converted.sample_stats["diverging"].sum() == posterior.divergences
        assert_allclose(converted.sample_stats["n_steps"].mean(), posterior.gradients_per_draw)


def test_weights_repeat_rows_and_a_model_may_have_no_x():
    posterior = mapml.fit_laplace(COUNTS, None, [0, 1, 5], weights=[1, 2, 0])
    found = to_arviz(posterior, None, [0, 1, 5], weights=[1, 2, 0]).log_likelihood["y"]
    assert_allclose(found, scipy.stats.poisson.logpmf([0, 1, 1], posterior.draws["rate"][..., None]))
    with pytest.raises(InputError, match="whole numbers"):
        to_arviz(posterior, None, [0, 1], weights=[1, 0.5])
    with pytest.raises(InputError, match="limit"):
        to_arviz(posterior, None, [0, 1], weights=[1, 1e9])
    with pytest.raises(InputError, match="needs y"):
        to_arviz(posterior, X)
    with pytest.raises(InputError, match="takes a Posterior"):
        to_arviz(Y)


@pytest.mark.slow
def test_rows_that_are_predicted_in_pieces():
    posterior = mapml.fit_laplace(KNOWN_NOISE, X, Y)
    x, y = np.random.default_rng(0).normal(size=(2, 35_000))
    found = to_arviz(posterior, x, y).log_likelihood["y"][0, -1]
    coef, intercept = posterior.draws["coef"][0, -1], posterior.draws["intercept"][0, -1]
    assert_allclose(found, scipy.stats.norm.logpdf(y, coef * x + intercept))


@pytest.mark.slow
def test_trees_classes_and_several_outputs():
    parts = functions.add(a=functions.linear(columns="size"), b=functions.linear(columns="colour"))
    prior = dict.fromkeys(["a", "b"], dist.Normal(0, 1))
    labels = np.array(["low", "mid", "high"])[np.digitize(PRICE, [3, 5])]
    posterior = mapml.fit_laplace(Model(parts, likelihoods.categorical(), prior, fixed={"intercept": 0}), FRAME, labels)
    converted = to_arviz(posterior, FRAME, labels)
    assert set(converted.posterior.data_vars) == {"a.coef", "b.coef"}
    assert converted.posterior["b.coef_dim_1"].values.tolist() == ["high", "low", "mid"]
    averaged = np.log(np.exp(converted.log_likelihood["y"]).mean(["chain", "draw"]))
    assert_allclose(averaged, mapml.predict(posterior, FRAME).log_prob(labels))

    both = np.column_stack([PRICE, -PRICE])
    converted = to_arviz(mapml.fit_laplace(KNOWN_NOISE, FRAME, both), FRAME, both)
    assert converted.log_likelihood["y"].shape == (1, 1000, 30)
    assert converted.observed_data["y"].shape == (30, 2)
