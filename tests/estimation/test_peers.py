"""Agreement with statsmodels, scikit-learn, SciPy and published figures, on real data."""

import json

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from numpy.testing import assert_allclose
from sklearn import datasets, linear_model, preprocessing
from statsmodels.tools.numdiff import approx_hess3
from support import LINE, LOGISTIC, flat, reference

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, metrics, predict


@pytest.mark.parametrize(
    ("data", "likelihood", "peer"),
    [
        (sm.datasets.stackloss, likelihoods.gaussian(), lambda y, x: sm.OLS(y, x).fit()),
        (sm.datasets.longley, lambda p, f, x: dist.Normal(f, jnp.exp(p["s"])), lambda y, x: sm.OLS(y, x).fit()),
        (sm.datasets.spector, likelihoods.bernoulli(), lambda y, x: sm.Logit(y, x).fit(disp=0)),
        (sm.datasets.randhie, likelihoods.poisson(), lambda y, x: sm.Poisson(y, x).fit(disp=0)),
        (
            sm.datasets.spector,
            lambda p, f, x: dist.Bernoulli(dist.Normal().cdf(f)),
            lambda y, x: sm.Probit(y, x).fit(disp=0),
        ),
    ],
    ids=["ols", "custom ols", "logit", "poisson", "probit"],
)
def test_estimates_errors_and_intervals_match_statsmodels(data, likelihood, peer):
    x, y = data.load_pandas().exog, data.load_pandas().endog
    init = {"s": 0.0} if data is sm.datasets.longley else None
    fit, expected = fit_ml(Model(functions.linear(), likelihood, init=init), x, y), peer(y, sm.add_constant(x))
    assert fit.status == Status.CONVERGED
    assert_allclose(flat(fit.params), expected.params, rtol=1e-6)
    assert_allclose(flat(fit.std_errors), expected.bse, rtol=1e-6)
    assert_allclose(np.transpose([flat(end) for end in fit.interval(0.9)]), expected.conf_int(0.1), rtol=1e-5)
    assert_allclose(fit.log_likelihood, expected.llf, rtol=1e-9)
    order = [fit.names.index(name) for name in ["intercept", *(f"coef[{column}]" for column in x)]]
    assert_allclose(fit.covariance[np.ix_(order, order)], expected.cov_params(), rtol=1e-5)


def test_softmax_is_centred_and_matches_statsmodels():
    data = sm.datasets.anes96.load_pandas()
    fit = fit_ml(LINE.replace(likelihood=likelihoods.categorical()), data.exog, data.endog)
    expected = sm.MNLogit(data.endog, sm.add_constant(data.exog)).fit(disp=0)
    table = np.vstack([fit.params["intercept"], fit.params["coef"]])
    assert fit.status == Status.CONVERGED
    assert_allclose(table.sum(axis=1), 0, atol=1e-10)
    assert_allclose(table[:, 1:] - table[:, :1], expected.params, rtol=1e-6)
    base, last = (fit.names.index(f"coef[age, {label}]") for label in (0.0, 6.0))
    variance = fit.covariance[base, base] + fit.covariance[last, last] - 2 * fit.covariance[base, last]
    assert_allclose(np.sqrt(variance), expected.bse.loc["age"].iloc[-1], rtol=1e-6)


def test_several_outputs_are_several_regressions():
    x, y = datasets.load_linnerud(return_X_y=True)
    fit = fit_ml(LINE, x, y)
    for k in range(3):
        expected = sm.OLS(y[:, k], sm.add_constant(x)).fit()
        assert_allclose(fit.params["coef"][:, k], expected.params[1:], rtol=1e-8)
        assert_allclose(fit.std_errors["coef"][:, k], expected.bse[1:], rtol=1e-6)
        assert_allclose(fit.interval()[0]["coef"][:, k], expected.conf_int()[1:, 0], rtol=1e-6)
        assert_allclose(fit.params["sigma"][k], np.sqrt(expected.ssr / len(y)))


def test_ridge_matches_scikit_learn():
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    fit = fit_map(Model(functions.linear(), likelihoods.gaussian(50), {"coef": dist.Normal(0, 2)}), x, y)
    expected = linear_model.Ridge(alpha=(50 / 2) ** 2).fit(x, y)
    assert_allclose(flat(fit.params), [expected.intercept_, *expected.coef_], rtol=1e-9)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize(
    ("load", "likelihood"),
    [(datasets.load_breast_cancer, likelihoods.bernoulli()), (datasets.load_wine, likelihoods.categorical())],
)
def test_logistic_and_softmax_map_match_scikit_learn(load, likelihood, standardize):
    x, y = load(return_X_y=True)
    fit = fit_map(Model(functions.linear(standardize=standardize), likelihood, {"coef": dist.Normal(0, 2)}), x, y)
    seen = preprocessing.scale(x) if standardize else x
    expected = linear_model.LogisticRegression(alpha=0.25, solver="newton-cholesky", tol=1e-12).fit(seen, y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], expected.coef_.T.squeeze(), atol=1e-6)
    assert_allclose(predict(fit, x[:9]).probs, expected.predict_proba(seen[:9]), atol=1e-7)


def test_real_separable_data_have_no_ml_optimum():
    with pytest.warns(UserWarning, match="No optimum"):
        assert fit_ml(LOGISTIC, *datasets.load_breast_cancer(return_X_y=True)).status == Status.NO_OPTIMUM


@pytest.mark.parametrize("absolute", [False, True])
def test_errors_per_row_match_curve_fit(absolute):
    data = sm.datasets.engel.load_pandas().data
    x, y = {"income": data.income, "error": 0.1 * data.income}, data.foodexp
    model = Model(
        lambda p, x: p["b"][0] * x["income"] ** p["b"][1],
        lambda p, f, x: dist.Normal(f, p["scale"] * x["error"]),
        init={"b": [1.0, 1.0], "scale": 1.0},
        fixed={"scale": 1.0} if absolute else None,
    )
    fit = fit_ml(model, x, y)
    expected, covariance = scipy.optimize.curve_fit(
        lambda income, a, b: a * income**b, data.income, y, sigma=x["error"], absolute_sigma=absolute, ftol=1e-14
    )
    assert_allclose(fit.params["b"], expected, rtol=1e-5)
    if absolute:  # With a known scale the errors are from the Hessian, where curve_fit's are from J'J.
        half_squares = lambda b: np.sum(((y - b[0] * data.income ** b[1]) / x["error"]) ** 2) / 2  # noqa: E731
        covariance = np.linalg.inv(approx_hess3(expected, half_squares, epsilon=1e-5))
    assert_allclose(fit.std_errors["b"], np.sqrt(np.diag(covariance)), rtol=1e-4)


def test_free_degrees_of_freedom_match_scipy():
    y = np.diff(np.log(sm.datasets.macrodata.load_pandas().data.realinv))
    fit = fit_ml(Model(lambda p, x: p["mean"], likelihoods.student_t(None), init={"mean": 0}), None, y)
    assert_allclose([fit.params[name] for name in ("df", "mean", "sigma")], scipy.stats.t.fit(y), rtol=1e-3)


def test_summer_demand_matches_the_published_coefficients():
    data = pd.read_csv(reference("electricity/pittsburgh_summer.csv"))
    published = json.loads(reference("electricity/expected.json").read_text())
    for case in ("temperature_only", "with_weekday"):
        intercept, slopes = published[case].pop("intercept"), published[case]
        fit = fit_ml(LINE.replace(function=functions.linear(columns=slopes)), data, data.peak_demand_gw)
        assert_allclose(flat(fit.params), [intercept, *slopes.values()], atol=1e-8)


@pytest.mark.parametrize(
    ("degree", "alone", "with_weekday"),
    [(1, 0.32965, 0.32080), (2, 0.21270, 0.20242), (3, 0.17872, 0.16411), (7, 0.17749, 0.16147)],
)
@pytest.mark.slow
def test_held_out_error_of_demand_all_year(degree, alone, with_weekday):
    data = pd.read_csv(reference("electricity/pittsburgh_all_year.csv"))
    train, test = data[data.date < "2015"], data[data.date >= "2015"]
    heat = functions.polynomial(degree, columns=["high_temp_f"])
    both = functions.add(heat=heat, work=functions.linear(columns=["is_weekday"]))
    for function, expected in ((heat, alone), (both, with_weekday)):
        fit = fit_ml(LINE.replace(function=function), train, train.peak_demand_gw)
        error = metrics.squared_error(test.peak_demand_gw, predict(fit, test).mean)
        assert_allclose(np.sqrt(error), expected, atol=6e-6)
