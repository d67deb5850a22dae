import json
import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal, norm
from support import failing, reference

import mapml
from mapml import Prediction, Status, functions
from mapml.likelihoods import gaussian_mixture
from mapml.prediction.mixture import Mixture

LINES = mapml.Model(functions.linear(), gaussian_mixture(2))
CONSTANT = mapml.Model(lambda p, x: p["outputs"], gaussian_mixture(2), init={"outputs": np.zeros(5)})


def test_old_faithful_and_the_summaries_of_its_prediction():
    expected = json.loads(reference("classic/expected.json").read_text())["faithful"]
    y = np.genfromtxt(reference("classic/faithful.csv"), delimiter=",", skip_header=1)[:, -2:]
    fit = mapml.fit_ml(LINES.replace(function=functions.polynomial(0)), np.zeros(len(y)), y)
    assert fit.converged
    assert_allclose(fit.log_likelihood, expected["log_likelihood"], atol=1e-6)
    prediction = mapml.predict(fit, [0])
    weights, means, scales, covariances = (values[0] for values in prediction.modes)
    order = weights.argsort()
    for ours, name in [(weights, "weights"), (means, "means"), (covariances, "covariances")]:
        assert_allclose(ours[order], expected[name], rtol=1e-5)
    assert_allclose(prediction.mode, expected["means"][1:], rtol=1e-6)
    assert_allclose([prediction.mean[0], prediction.std[0]], [y.mean(axis=0), y.std(axis=0)])  # true of any ML mixture
    assert_allclose(
        [weights @ norm.cdf(end, means, scales) for end in prediction.interval(0.9)], [[0.05] * 2, [0.95] * 2]
    )


@pytest.mark.parametrize("correlated", [True, False])
def test_the_density_and_its_samples_are_those_of_the_components(correlated):
    likelihood, random = gaussian_mixture(2, correlated), np.random.default_rng(0)
    outputs, y = random.normal(0, 0.5, likelihood.width(3)), random.normal(size=(4, 3))

    @jax.jit
    def summaries():
        mixture = likelihood({}, outputs, None)
        samples = mixture.sample(jax.random.key(0), (40_000,))
        return mixture.log_prob(y), samples, mixture.weights, mixture.means, mixture.covariances

    log_prob, samples, weights, means, covariances = map(np.asarray, summaries())
    parts = [multivariate_normal(*pair) for pair in zip(means, covariances, strict=True)]
    assert_allclose(log_prob, np.log(weights @ [part.pdf(y) for part in parts]), rtol=1e-4)
    second = sum(w * (part.cov + np.outer(part.mean, part.mean)) for w, part in zip(weights, parts, strict=True))
    assert_allclose(samples.T @ samples / len(samples), second, atol=0.03 * second.max())


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1e3, -50), (1e8, 0)])
def test_a_collapse_is_no_optimum_in_any_units(unit, offset):
    y = np.array([-1, -0.5, 0, 0.5, 1, 6]) * unit + offset
    place = re.escape(f"{y[-1]:g}")
    cause = f"collapsed onto 1 row around y = {place},.* floor of {0.75 * unit * np.finfo(float).eps ** 0.6:.2g}"
    fit = failing(mapml.fit_ml, Status.NO_OPTIMUM, cause, CONSTANT, None, y)
    assert np.isfinite(fit.log_likelihood) and np.isfinite(fit.params["outputs"]).all()


def test_components_that_start_alike_end_apart():
    y = np.array([10.0, 11, 12, 30, 32, 34])
    fit = mapml.fit_ml(CONSTANT, None, y)
    assert fit.converged
    assert_allclose(np.sort(fit.params["outputs"][1:3]), [11, 32])


def crossing_lines(seed):
    random = np.random.default_rng(seed)
    years = random.uniform(1990, 2010, 300)
    return years, 1e6 + 100 * (random.choice([-1, 1], 300) * (years - 2000) + random.normal(size=300))


@pytest.mark.parametrize("seed", range(4))
def test_crossing_lines_are_told_apart_on_raw_units(seed):
    fit = mapml.fit_ml(LINES, *crossing_lines(seed))
    assert fit.converged
    assert_allclose(np.sort(fit.params["coef"][0, 1:3]), [-100, 100], atol=6)


def test_a_posteriors_modes_do_not_depend_on_how_each_draw_numbers_them():
    random = np.random.default_rng(0)
    draws = np.array([1.0, -5, 5, 0, -1]) + 0.1 * random.normal(size=(40, 5))
    swapped = np.where(random.random((40, 1)) < 0.5, draws, draws[:, [0, 2, 1, 4, 3]] * [-1, 1, 1, 1, 1])
    mixture = Mixture(
        None, LINES.likelihood, {"b": swapped}, (np.zeros((40, 1, 5)), swapped), None, np.ones((1, 1)), (1,)
    )
    modes = Prediction(mixture, LINES.likelihood, True).modes
    shares = 1 / (1 + np.exp(draws[:, :1] * [1, -1]))
    means = np.average(draws[:, 1:3], 0, shares)
    variances = np.average(np.exp(2 * draws[:, 3:]) + (draws[:, 1:3] - means) ** 2, 0, shares)
    order = modes.means[0].argsort()
    assert_allclose([values[0, order] for values in modes[:3]], [shares.mean(axis=0), means, variances**0.5])


def test_bad_input_is_named():
    with pytest.raises(mapml.InputError, match="components"):
        gaussian_mixture(0)
    with pytest.raises(mapml.InputError, match=r"needs one array of shape \(3, 5\)"):
        mapml.fit_ml(CONSTANT.replace(init={"outputs": np.zeros(6)}), None, [1.0, 2, 3])
    with pytest.raises(mapml.InputError, match="correlated=False"):
        mapml.fit_ml(LINES, np.arange(3), np.ones((3, 40)))
    with pytest.raises(mapml.InputError, match="NaN at row 1"):
        mapml.fit_ml(LINES, np.arange(3), [1, np.nan, 2])


def test_a_network_finds_modes_in_raw_units_and_reports_a_point_mass():
    random = np.random.default_rng(0)
    x, signs = random.uniform(500, 600, 600), random.choice([-1, 1], 600)
    y = 3e4 + signs * (x - 400) * 50 + random.normal(0, 500, 600)
    model, options = LINES.replace(function=functions.mlp([8])), {"epochs": 300, "batch_size": 100}
    fit = mapml.fit_ml(model, x, y, **options)
    truth = norm.logpdf(y, 3e4 + signs * (x - 400) * 50, 500).sum() - 600 * np.log(2)
    assert fit.status == Status.EPOCHS_DONE and fit.log_likelihood > truth - 10
    with pytest.warns(mapml.FitWarning, match=f"onto {np.sum(signs > 0)} rows around y = 40000"):
        assert mapml.fit_ml(model, x, np.where(signs > 0, 4e4, y), **options).status == Status.NO_OPTIMUM
