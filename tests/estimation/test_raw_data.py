"""Small inputs, in awkward units or with no answer, on which other tools go wrong in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import LINE, LOGISTIC, X, Y, custom_line, failing, flat

import mapml
from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, predict

pytestmark = pytest.mark.usefixtures("quick_compilation")
READY_AND_CUSTOM = pytest.mark.parametrize(
    "parts",
    [{"function": functions.linear()}, {"function": custom_line, "init": {"coef": [0.0], "intercept": 0.0}}],
    ids=["ready", "custom"],
)


def alternating(count):
    return (-1.0) ** np.arange(count)


@READY_AND_CUSTOM
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 0), (1, 1e6), (3600, 1.7e9)])
@pytest.mark.parametrize("likelihood", [likelihoods.bernoulli(), lambda p, f, x: dist.Bernoulli(logits=f)])
def test_logistic_slope_in_any_units(parts, likelihood, scale, offset):
    x = scale * np.repeat([0, 1], 4) + offset
    fit = fit_ml(Model(likelihood=likelihood, **parts), x, [1, 0, 0, 0, 1, 1, 1, 0])
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"] * scale, 2 * np.log(3), rtol=1e-8)
    assert_allclose(fit.std_errors["coef"] * scale, 1.632993, rtol=1e-6)


def test_columns_of_very_different_size():
    a, b = alternating(8), 1e7 * (np.arange(8) - 3.5)
    fit = fit_ml(LINE, np.stack([a, b], axis=1), 1 + 2 * a + 3e-7 * b)
    assert fit.status == Status.EXACT_FIT
    assert_allclose(flat(fit.params), [1, 2, 3e-7], rtol=1e-12)


@pytest.mark.parametrize("degree", [3, 8])
def test_polynomial_in_years(degree):
    x = np.arange(2000, 2021)
    y = np.polyval([3, -2, 1, 1], (x - 2010) / 10)
    fit = fit_ml(LINE.replace(function=functions.polynomial(degree)), x, y)
    assert fit.status == Status.EXACT_FIT
    assert_allclose(predict(fit, x).mean, y, rtol=0, atol=1e-12)


def test_exact_fit_whose_terms_cancel():
    x = np.arange(2000.0, 2021)
    model = Model(lambda p, x: jnp.polyval(p["b"], x), likelihoods.gaussian(), init={"b": np.zeros(4)})
    fit = fit_ml(model, x, y := np.polyval([3, -2, 1, 1], (x - 2010) / 10))
    assert fit.status == Status.EXACT_FIT
    assert_allclose(predict(fit, x).mean, y, atol=1e-6)


@READY_AND_CUSTOM
@pytest.mark.parametrize("offset", [0, 1e6])
def test_student_t_ignores_an_outlier(parts, offset):
    x = np.arange(10.0)
    y = np.where(x == 7, 100, 1 + 2 * x + 0.1 * alternating(10))
    params = fit_ml(Model(likelihood=likelihoods.student_t(4), **parts), x + offset, y).params
    found = [params["intercept"] + offset * params["coef"][0], params["coef"][0], params["sigma"]]
    assert_allclose(found, [1.029808, 1.996343, 0.139144], atol=1e-6)


@READY_AND_CUSTOM
def test_map_far_from_the_start(parts):
    prior = {"coef": dist.Normal(0, 1000), "intercept": dist.Normal(0, 1000)}
    fit = fit_map(Model(likelihood=likelihoods.gaussian(1), prior=prior, **parts), X, Y + 500)
    design = np.stack([np.ones(5), X], axis=1)
    assert_allclose(flat(fit.params), np.linalg.solve(design.T @ design + 1e-6 * np.eye(2), design.T @ (Y + 500)))


@pytest.mark.parametrize("sigma", [None, 0.01])
def test_a_start_that_predicts_nothing_is_not_an_optimum(sigma):
    x = np.arange(480.0, 521)
    y = 5 * np.exp(-((x - 503) ** 2) / 8) + 0.01 * alternating(41)
    model = Model(
        lambda p, x: p["height"] * jnp.exp(-0.5 * ((x - p["centre"]) / p["width"]) ** 2),
        likelihoods.gaussian(sigma),
        init={"height": 1, "centre": 1, "width": 1},
    )
    failing(fit_ml, Status.NOT_IDENTIFIED, "do not depend on centre, height, width", model, x, y)
    fit = fit_ml(model.replace(init={"height": 1, "centre": 500, "width": 1}), x, y)
    assert_allclose([abs(fit.params[name]) for name in ("height", "centre", "width")], [5, 503, 2], atol=1e-3)


@pytest.mark.parametrize("key", range(3))
def test_restarts_find_the_frequency_and_say_that_starts_disagreed(key):
    x = np.arange(41) / 4
    model = Model(lambda p, x: jnp.sin(p["w"] * x), likelihoods.gaussian(), {"w": dist.Uniform(0, 6)}, init={"w": 1})
    fit = fit_map(model, x, np.sin(3 * x) + 0.05 * alternating(41), restarts=20, key=key)
    assert fit.converged
    assert_allclose(fit.params["w"], 3.000202, atol=1e-6)
    assert "disagreed" in fit.message


SEPARATED = np.array([-3, -2, -1, 1, 2, 3]), np.array([0, 0, 0, 1, 1, 1])
PARTLY_SEPARATED = np.array([0, 0, 0, 0, 1, 1, 1]), np.array([0, 1, 0, 1, 1, 1, 1])


@READY_AND_CUSTOM
@pytest.mark.parametrize("tolerance", [None, 1e-3])
@pytest.mark.parametrize("data", [SEPARATED, PARTLY_SEPARATED])
def test_separation_has_no_optimum(parts, data, tolerance):
    model = Model(likelihood=likelihoods.bernoulli(), **parts)
    fit = failing(fit_ml, Status.NO_OPTIMUM, r"coef\[0\].*prior", model, *data, tolerance=tolerance)
    assert np.isinf(fit.std_errors["coef"]).all()
    assert predict(fit, [3]).labels == [1]


def test_a_prior_cures_separation():
    fit = fit_map(LOGISTIC.replace(prior={"coef": dist.Normal(0, 1)}), *SEPARATED)
    assert_allclose(fit.params["coef"], 1.104404, atol=1e-6)


def test_a_group_with_no_events_has_no_optimum():
    x = {"treated": [0, 0, 0, 1, 1, 1], "age": [30, 50, 40, 35, 60, 45]}
    model = LINE.replace(likelihood=likelihoods.poisson())
    fit = failing(fit_ml, Status.NO_OPTIMUM, r"as coef\[treated\] run", model, x, [2, 3, 1, 0, 0, 0])
    assert np.isfinite(fit.std_errors["coef"][1])


@pytest.mark.parametrize("combine", [jnp.add, jnp.multiply])
@pytest.mark.parametrize("inside_likelihood", [False, True])
@pytest.mark.parametrize("start", [0.0, 1.0])
def test_two_parameters_that_act_as_one(combine, inside_likelihood, start):
    parts = lambda p, x: combine(p["a"], p["b"]), likelihoods.gaussian(1)
    if inside_likelihood:
        parts = lambda p, x: p["a"], lambda p, f, x: dist.Normal(combine(f, p["b"]), 1)
    model = Model(*parts, init={"a": start, "b": start})
    fit = failing(fit_ml, Status.NOT_IDENTIFIED, "determine a, b", model, None, [1, 3, 2, 5])
    assert fit.std_errors == {"a": np.inf, "b": np.inf}
    assert_allclose(predict(fit, None).mean, 2.75)


@pytest.mark.parametrize("second", [2 * X, 1.8 * X + 32, 0.1 + 0 * X, 0 * X])
def test_a_redundant_column(second):
    x = np.stack([X, second], axis=1)
    fit = failing(fit_ml, Status.NOT_IDENTIFIED, r"coef\[1\]", LINE, x, Y)
    assert np.isinf(fit.std_errors["coef"][1])
    assert np.isinf(fit.std_errors["coef"][0]) == (np.ptp(second) > 0)
    assert np.isinf(fit.std_errors["intercept"]) == (second[0] != 0)
    assert_allclose(predict(fit, x).mean, 1.4 + 0.8 * X)


def test_what_a_redundant_column_leaves_determined_keeps_its_error():
    fit = failing(fit_ml, Status.NOT_IDENTIFIED, "coef", LINE, np.stack([X, 2 * X], axis=1), Y)
    assert_allclose(fit.std_errors["intercept"], fit_ml(LINE, X, Y).std_errors["intercept"])


def test_map_has_no_jacobian():
    model = Model(lambda p, x: p["rate"], lambda p, f, x: dist.Poisson(f), {"rate": dist.Gamma(2, 1)})
    fit = fit_map(model, None, [0, 1, 1])
    assert_allclose([fit.params["rate"], fit.std_errors["rate"]], [0.75, 0.75 / np.sqrt(3)])


def test_weights_are_counts():
    fit = fit_ml(LINE, X, Y, weights=[1, 2, 0, 3, 1])
    assert_allclose([*flat(fit.params), *fit.std_errors["coef"]], [1.833333, 0.877778, 0.234073], atol=1e-6)
    assert_allclose(fit.params["sigma"], 0.70935, atol=1e-5)
    assert_allclose(fit_ml(LINE, X, Y).std_errors["coef"], 0.346410, atol=1e-6)
    known = LINE.replace(likelihood=likelihoods.gaussian(0.1))
    assert_allclose(fit_ml(known, X, Y).std_errors["coef"], 0.031623, atol=1e-6)


def test_a_column_of_targets_never_broadcasts():
    assert_allclose(flat(fit_ml(LINE, X, Y[:, None]).params), [1.4, 0.8])
    for likelihood in (likelihoods.gaussian(), lambda p, f, x: dist.Normal(f, 1.0)):
        with pytest.raises(mapml.InputError, match=r"\(5,\).*\(5, 1\)"):
            fit_ml(Model(lambda p, x: p["a"] * x, likelihood, init={"a": 0}), X, Y[:, None])


@READY_AND_CUSTOM
def test_integer_timestamps_keep_their_digits(parts):
    k = np.arange(60)
    y = 0.5 * k + alternating(60)
    fit = fit_ml(Model(likelihood=likelihoods.gaussian(), **parts), 1_700_000_000 + k, y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], np.polyfit(k, y, 1)[0], rtol=1e-7)
