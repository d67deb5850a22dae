import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import LINE, LOGISTIC, X, Y

from mapml import InputError, fit_map, fit_ml, likelihoods, predict

pytestmark = pytest.mark.usefixtures("quick_compilation")
NEW = np.array([-4.0, 2.5, 9.0])


@pytest.mark.parametrize(
    ("likelihood", "peer"),
    [
        (likelihoods.gaussian(), lambda f, p: stats.norm(f, p["sigma"])),
        (likelihoods.student_t(5), lambda f, p: stats.t(5, f, p["sigma"])),
        (likelihoods.poisson(), lambda f, p: stats.poisson(np.exp(f))),
        (lambda p, f, x: dist.Gamma(3, jnp.exp(-f)), lambda f, p: stats.gamma(3, scale=np.exp(f))),
        (lambda p, f, x: dist.LogNormal(f, 2.0), lambda f, p: stats.lognorm(2, scale=np.exp(f))),
    ],
    ids=["gaussian", "student_t", "poisson", "gamma", "lognormal"],
)
def test_summaries_match_scipy(likelihood, peer):
    fit = fit_ml(LINE.replace(likelihood=likelihood), X, Y)
    prediction, expected = predict(fit, NEW), peer(fit.params["intercept"] + fit.params["coef"] * NEW, fit.params)
    assert_allclose(prediction.mean, expected.mean())
    assert_allclose(prediction.std, expected.std())
    for mass in (0.5, 0.99):
        assert_allclose(prediction.interval(mass), expected.interval(mass), rtol=1e-6)
    log_prob = expected.logpmf if hasattr(expected.dist, "pmf") else expected.logpdf
    assert_allclose(prediction.log_prob([1, 2, 7]), log_prob([1, 2, 7]))
    below = (prediction.sample(0, 4000) <= expected.median()).mean(axis=0)
    assert_allclose(below, expected.cdf(expected.median()), atol=0.03)


def test_a_likelihood_with_no_cdf_is_simulated():
    fit = fit_ml(LINE.replace(likelihood=lambda p, f, x: dist.Binomial(9, logits=f)), X, Y)
    prediction = predict(fit, NEW)
    assert_allclose(prediction.interval(0.8), stats.binom(9, prediction.mean / 9).interval(0.8), atol=1)


def test_without_noise_a_fit_is_certain():
    prediction = predict(fit_ml(LINE, X, Y), NEW, noise=False)
    assert_allclose([prediction.mean, *prediction.interval(0.9), *prediction.sample(0, 1)], [1.4 + 0.8 * NEW] * 4)
    assert_allclose(prediction.std, 0, atol=1e-12)
    with pytest.raises(InputError, match="noise=True"):
        prediction.log_prob(NEW)


def test_several_outputs_give_one_log_density_a_row():
    y = np.stack([Y, Y**2], axis=1)
    fit = fit_ml(LINE, X, y)
    assert predict(fit, X).interval(0.9)[0].shape == (5, 2)
    assert_allclose(predict(fit, X).log_prob(y).sum(), fit.log_likelihood)


@pytest.mark.parametrize("classes", [[0, 1], [-1, 1], [False, True], ["no", "yes"], [1.5, 2.5]])
def test_two_labels_of_any_type(classes):
    y = np.array(classes)[[0, 1, 0, 1, 1]]
    prediction = predict(fit_ml(LOGISTIC, X, y), NEW)
    assert_array_equal(prediction.classes, classes)
    assert_array_equal(prediction.labels, y[[0, 1, 1]])
    assert_allclose(prediction.probs, predict(fit_ml(LOGISTIC, X, np.eye(2)[[0, 1, 0, 1, 1]]), NEW).probs)
    assert_allclose(prediction.log_prob(y[:3]), np.log(prediction.probs[[0, 1, 2], [0, 1, 0]]))
    assert set(prediction.sample(0, 50).ravel()) == set(classes)


def test_given_classes_keep_their_order_and_may_be_absent():
    prior = {"coef": dist.Normal(0, 3), "intercept": dist.Normal(0, 3)}
    model = LINE.replace(likelihood=likelihoods.categorical(["low", "high", "never"]), prior=prior)
    prediction = predict(fit_map(model, X, ["low", "low", "high", "high", "high"]), [0, 4])
    assert_array_equal(prediction.labels, ["low", "high"])
    assert prediction.probs.shape == (2, 3)
    assert "P(never)" in str(prediction)


def test_columns_are_matched_by_name():
    fit = fit_ml(LINE, {"b": X**2, "a": X}, Y)
    assert_allclose(
        predict(fit, {"note": list("abc"), "a": NEW, "b": NEW**2}).mean, np.polyval(np.polyfit(X, Y, 2), NEW)
    )
