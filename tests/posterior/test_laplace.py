import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats
from support import COUNTS, LINE, LOGISTIC, X, Y, flat

from mapml import FitWarning, InputError, Model, fit_laplace, functions, likelihoods, predict

pytestmark = pytest.mark.usefixtures("quick_compilation")
KNOWN_NOISE = LINE.replace(likelihood=likelihoods.gaussian(1))


@pytest.mark.parametrize("outputs", [(), (2,)])
@pytest.mark.parametrize("degree", [1, 3, 6])
def test_a_conjugate_regression_is_exact_evidence_included(degree, outputs):
    prior = {"coef": dist.Normal(0, 0.5), "intercept": dist.Normal(0, 3)}
    y = np.stack([Y, -Y], axis=1) if outputs else Y
    posterior = fit_laplace(Model(functions.polynomial(degree, domain=(-1, 9)), likelihoods.gaussian(0.7), prior), X, y)
    design, variances = np.vander((X - 4) / 5, degree + 1, increasing=True), np.array([9] + [0.25] * degree)
    covariance = np.linalg.inv(design.T @ design / 0.49 + np.diag(1 / variances))
    first = jax.tree.map(lambda values: values[..., 0] if outputs else values, (posterior.mean, posterior.std))
    assert_allclose(flat(first[0]), covariance @ design.T @ Y / 0.49, rtol=1e-8)
    assert_allclose(flat(first[1]), np.sqrt(np.diag(covariance)), rtol=1e-8)
    marginal = stats.multivariate_normal(cov=design * variances @ design.T + 0.49 * np.eye(5))
    assert_allclose(posterior.log_evidence, marginal.logpdf(y.T).sum(), rtol=1e-10)
    assert posterior.pareto_k == 0


def test_intervals_are_the_gaussians():
    posterior = fit_laplace(KNOWN_NOISE, X, Y)
    assert posterior.draws["coef"].shape == (1, 1000, 1)
    assert_allclose(
        [end["coef"][0] for end in posterior.interval(0.9)], stats.norm(0.8, 0.1**0.5).interval(0.9), atol=0.01
    )
    assert posterior.log_evidence is None


def test_a_fixed_value_leaves_the_evidence_of_the_smaller_model():
    model = KNOWN_NOISE.replace(prior={"coef": dist.Uniform(-5, 5), "intercept": dist.Normal(0, 3)})
    held = fit_laplace(model.replace(fixed={"coef": [np.nan, 0]}), np.stack([X, X**2], axis=1), Y)
    assert_allclose(held.log_evidence, fit_laplace(model, X, Y).log_evidence)
    assert held.std["coef"][1] == 0


def test_the_jacobian_is_included():
    posterior = fit_laplace(COUNTS, None, [0, 1, 1])
    log_rate = np.log(posterior.draws["rate"])
    assert_allclose([log_rate.mean(), log_rate.std(), np.median(log_rate)], [0, 0.5, 0], atol=2e-3)
    # Laplace's method on a Gamma integral is Stirling's formula, which is short by 1 / (12 x 4).
    assert_allclose(posterior.log_evidence, special.gammaln(4) - 4 * np.log(4) - 1 / 48, atol=1e-4)


def test_predictions_carry_the_error_of_the_intercept():
    posterior = fit_laplace(KNOWN_NOISE, X + 1000, Y)
    assert_allclose(predict(posterior, [1002, 1012]).std, [1.095445, 3.346640], atol=1e-6)
    assert_allclose(predict(posterior, [1002], noise=False).std, 0.447214, atol=1e-6)


def test_it_says_when_it_is_poor():
    model = Model(lambda p, x: p["mean"], likelihoods.gaussian(30), {"mean": dist.Cauchy(np.zeros(4), 0.1)})
    with pytest.warns(FitWarning, match="far from Gaussian.*sample_posterior"):
        posterior = fit_laplace(model, None, np.zeros((1, 4)))
    assert posterior.pareto_k > 0.7
    assert "far from Gaussian" in str(posterior)


def test_with_no_mode_it_still_predicts():
    x = np.stack([X, 2 * X], axis=1)
    with pytest.warns(FitWarning, match="do not determine coef"):
        posterior = fit_laplace(KNOWN_NOISE, x, Y)
    assert not posterior.converged
    assert np.isinf(posterior.std["coef"]).all()
    assert_allclose(predict(posterior, x).std, predict(fit_laplace(KNOWN_NOISE, X, Y), X).std)
    with pytest.warns(FitWarning, match="No optimum"):
        assert not fit_laplace(LOGISTIC, X, X > 2).converged


def test_what_it_refuses():
    with pytest.raises(InputError, match=r"kink.*NUTS"):
        fit_laplace(LINE.replace(prior={"coef": dist.Laplace(0, 1)}), X, Y)
    with pytest.raises(InputError, match="5,000 parameters"):
        fit_laplace(LINE, np.ones((5, 5000)), Y, curvature="dense")
    with pytest.raises(InputError, match="under jit"):
        jax.jit(lambda y: fit_laplace(LINE, X, y))(Y)


def test_a_key_gives_the_same_draws_whatever_the_order_of_the_rows():
    random = np.random.default_rng(0)
    x, y = random.normal(size=(30, 6)), random.normal(size=30)
    orders = [random.permutation(30) for _ in range(6)]
    first, *others = (fit_laplace(KNOWN_NOISE, x[order], y[order]).draws["coef"] for order in orders)
    for draws in others:
        assert_allclose(draws, first, atol=1e-9)
