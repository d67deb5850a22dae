"""Every status, on the dense path, the path for many parameters, and with the user's own optimiser."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpy.testing import assert_allclose
from sklearn import linear_model
from support import LINE, LOGISTIC, X, Y, failing, flat

import mapml
from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, predict

pytestmark = pytest.mark.usefixtures("quick_compilation")
QUARTIC = LINE.replace(function=functions.polynomial(4, domain=(0, 4)))
DECAY = Model(lambda p, x: p["a"] * jnp.exp(-p["k"] * x), likelihoods.gaussian(), init={"a": 100, "k": 3})


def test_interpolation_is_an_exact_fit_with_a_warning():
    with pytest.warns(mapml.FitWarning, match="interpolates"):
        fit = fit_ml(QUARTIC, X, Y)
    assert fit.status == Status.EXACT_FIT
    assert np.isinf(fit.std_errors["coef"]).all()
    assert_allclose(predict(fit, X).mean, Y)


def test_more_parameters_than_rows():
    model = LINE.replace(function=functions.polynomial(7))
    fit = failing(fit_ml, Status.NOT_IDENTIFIED, "more parameters than targets", model, X, Y)
    assert_allclose(predict(fit, X).mean, Y)


def test_more_parameters_than_rows_in_any_order():
    model, orders = (
        LINE.replace(function=functions.polynomial(7)),
        np.random.default_rng(0).permuted([range(5)] * 25, axis=1),
    )
    for order in orders:
        failing(
            fit_ml, Status.NOT_IDENTIFIED, "more parameters than targets", model, np.take(X, order), np.take(Y, order)
        )


def test_a_scale_that_can_only_collapse():
    failing(fit_map, Status.NO_OPTIMUM, "sigma collapses", QUARTIC.replace(prior={"coef": dist.Normal(0, 1e3)}), X, Y)


def test_an_interior_mode_is_preferred_to_a_collapse():
    fit = fit_map(QUARTIC.replace(prior={"coef": dist.Normal(0, 1)}), X, Y)
    assert fit.status == Status.CONVERGED
    assert fit.params["sigma"] > 0.5


def test_a_prior_that_vanishes_at_zero_keeps_sigma_off_it():
    fit = fit_map(LINE.replace(prior={"sigma": dist.InverseGamma(3, 0.5)}), X, 1 + 2 * X)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["sigma"], 0.5 / (3 + 1 + 5))


@pytest.mark.parametrize("likelihood", [likelihoods.gaussian(), likelihoods.student_t()])
@pytest.mark.parametrize("y", [1 + 2 * X, 0 * X, 7 + 0 * X])
def test_exact_data_with_rows_to_spare(likelihood, y):
    for estimator in (fit_ml, fit_map):
        fit = estimator(Model(functions.linear(), likelihood, {"coef": dist.Normal(0, 10)}), X, y)
        assert fit.status == Status.EXACT_FIT
        assert_allclose(predict(fit, X).mean, y, atol=1e-12)


def test_robust_noise_collapses_onto_a_majority_of_exact_rows():
    x = np.arange(20.0)
    failing(fit_ml, Status.NO_OPTIMUM, "sigma", LINE.replace(likelihood=likelihoods.student_t()), x, x + (x == 3))


@pytest.mark.parametrize("likelihood", [likelihoods.gaussian(), likelihoods.student_t(30)])
def test_a_tight_prior_does_not_hide_a_strong_signal(likelihood):
    """Calling everything noise is a local mode here, some 13,000 nats worse than the true one."""
    random = np.random.default_rng(0)
    x = random.normal(size=2000)
    model = Model(functions.linear(), likelihood, {"coef": dist.Normal(0, 1)})
    assert_allclose(fit_map(model, x, 100 * x + random.normal(0, 0.01, 2000)).params["coef"], 100, atol=0.01)


def test_two_components_started_alike_are_parted():
    x = np.linspace(0, 5, 50)
    function = lambda p, x: jnp.exp(-x[:, None] * p["rate"]) @ p["size"]  # noqa: E731
    model = Model(function, likelihoods.gaussian(), init={"rate": [1, 1], "size": [1, 1]})
    fit = fit_ml(model, x, 2 * np.exp(-0.5 * x) + np.exp(-4 * x))
    assert_allclose(np.sort(fit.params["rate"]), [0.5, 4])


def test_out_of_steps():
    fit = failing(fit_ml, Status.MAX_STEPS, "max_steps", DECAY, X, Y, max_steps=3)
    assert fit.steps == 3
    assert np.isfinite(predict(fit, X).mean).all()


def test_a_jump_in_the_density_stalls():
    model = Model(lambda p, x: p["top"], lambda p, top, x: dist.Uniform(0, top), init={"top": 20})
    fit = failing(fit_ml, Status.STALLED, "kink or a jump", model, None, Y)
    assert_allclose(fit.params["top"], 5)


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.sgd(0.05, momentum=0.9), optax.lbfgs()])
def test_any_optax_optimiser(optimizer):
    model = LINE.replace(prior={"coef": dist.Normal(0, 1)})
    fit, expected = fit_map(model, X, Y, optimizer=optimizer), fit_map(model, X, Y)
    assert fit.status == Status.CONVERGED
    assert_allclose(flat(fit.params), flat(expected.params), atol=1e-5)
    assert_allclose(flat(fit.std_errors), flat(expected.std_errors), rtol=1e-5)


def test_an_optimiser_sees_plain_parameters_and_the_mean_objective():
    model = Model(functions.linear(), likelihoods.gaussian(1), init={"coef": 0, "intercept": 0})
    optimizer = optax.partition({"on": optax.sgd(0.01), "off": optax.set_to_zero()}, {"coef": "on", "intercept": "off"})
    fit = failing(fit_ml, Status.MAX_STEPS, "learning rate", model, X, Y, optimizer=optimizer, max_steps=2)
    assert_allclose(flat(fit.params), [0, 0.01 * np.mean(X * Y)])


def test_a_diverging_optimiser_is_reported():
    failing(fit_ml, Status.STALLED, "Lower or decay", LINE, 1000 * X, Y, optimizer=optax.sgd(1.0))


def many_columns(rows, columns=1100):
    """Simulated, correlated, and in unlike units."""
    random = np.random.default_rng(0)
    x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 5)) @ random.normal(size=(5, columns))
    signal = x[:, :20] @ random.normal(0, 0.3, 20)
    return x * 10 ** random.uniform(-2, 2, columns) + 50, signal + random.logistic(size=rows)


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.slow
def test_many_parameters_match_scikit_learn(rows):
    x, y = many_columns(rows)
    model = LOGISTIC.replace(prior={"coef": dist.Normal(0, 0.1)})
    fit = fit_map(model, x, y > 0)
    peer = linear_model.LogisticRegression(alpha=100, solver="newton-cholesky", tol=1e-10).fit(x - 50, y > 0)
    best = {"coef": peer.coef_[0], "intercept": peer.intercept_[0] - 50 * peer.coef_.sum()}
    assert fit.status == Status.CONVERGED
    assert fit.std_errors is None
    assert -1e-6 < mapml.log_posterior(model, best, x, y > 0) - (fit.log_likelihood + fit.log_prior) < 5e-5 * 1101


@pytest.mark.slow
def test_many_parameters_by_least_squares():
    x, y = many_columns(3000)
    fit = fit_ml(LINE, x, y)
    assert fit.status == Status.CONVERGED
    assert_allclose(predict(fit, x).mean, linear_model.LinearRegression(tol=1e-14).fit(x, y).predict(x), atol=0.01)


@pytest.mark.slow
def test_many_parameters_with_no_answer():
    x, y = many_columns(3000)
    failing(fit_ml, Status.NO_OPTIMUM, "prior", LOGISTIC, x[:300], y[:300] > 0)
    x[:, 7] = 2 * x[:, 3]
    failing(fit_ml, Status.NOT_IDENTIFIED, r"determine coef\[3\], coef\[7\]:", LINE, x, y)


def test_a_dead_and_a_redundant_column_together_stay_put():
    x = np.repeat([1.0, 2.0], 5)
    fit = failing(
        fit_ml, Status.NOT_IDENTIFIED, "coef", LINE.replace(function=functions.polynomial(3)), x, np.r_[Y, Y + 1]
    )
    assert_allclose(np.polyval(flat(fit.params)[::-1], [1, 2]), [3, 4])


def test_weights_that_sum_to_one_are_explained():
    with pytest.warns(mapml.FitWarning, match="weights are counts"):
        fit = fit_ml(LINE, X, Y, weights=np.full(5, 0.2))
    assert_allclose(flat(fit.params), [1.4, 0.8])


def test_light_tails_leave_no_best_degrees_of_freedom():
    x = np.arange(50.0)
    failing(fit_ml, Status.NO_OPTIMUM, "df grows", LINE.replace(likelihood=likelihoods.student_t(None)), x, np.sin(x))
