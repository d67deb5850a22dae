"""The lasso, boxes and least absolute deviations, against peers, linear programming and closed forms."""

import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, Lasso, LogisticRegression
from support import X, custom_line, failing, flat, reference

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, log_posterior

SEEDS = range(int(os.environ.get("MAPML_RANDOM_PROBLEMS", 6)))
MEDIAN = Model(functions.linear(), likelihoods.laplace())
NON_NEGATIVE = {"coef": dist.constraints.nonnegative}


def lasso(scale, likelihood=None):
    return Model(functions.linear(), likelihood or likelihoods.gaussian(1), {"coef": dist.Laplace(0, scale)})


def sparse(seed, rows=30, columns=8):
    """Correlated columns with offsets, of which three matter."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1)) * random.uniform(0, 2)
    y = x[:, :3] @ random.normal(0, 2, 3) + random.normal(5, 1, rows)
    return x + random.normal(0, 10, columns), y, random


def assert_same_answer(coef, expected, atol=1e-8):
    assert_array_equal(coef == 0, expected == 0)
    assert_allclose(coef, expected, atol=atol)


def least_deviations(x, y, penalty=0.0, lower=None):
    """The least sum of absolute residuals, plus `penalty` times that of the slopes, by linear programming."""
    rows, columns = x.shape
    table = np.hstack([x - x.mean(0), x.mean(0) - x, np.ones((rows, 1)), np.eye(rows), -np.eye(rows)])
    costs = np.concatenate([np.full(2 * columns, penalty), [0], np.ones(2 * rows)])
    bounds = [(0, None)] * columns + [(0, lower)] * columns + [(None, None)] + [(0, None)] * 2 * rows
    return scipy.optimize.linprog(costs, A_eq=table, b_eq=y, bounds=bounds).fun


@pytest.mark.parametrize("function", [functions.linear(intercept=False), lambda p, x: x @ p["coef"]])
def test_soft_thresholding_is_exact_and_a_zero_has_no_error(function):
    model = Model(function, likelihoods.gaussian(1), {"coef": dist.Laplace(np.zeros(2), 1)})
    fit = fit_map(model, np.eye(2), [3, 0.4])
    assert fit.status == Status.CONVERGED
    assert_same_answer(fit.params["coef"], np.array([2, 0]), 1e-12)
    assert_allclose(fit.std_errors["coef"], [1, np.nan])
    assert_allclose(fit.log_likelihood + fit.log_prior, log_posterior(model, fit.params, np.eye(2), [3, 0.4]))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("columns", [8, 1200])
def test_the_lasso_matches_scikit_learn(seed, columns):
    x, y, random = sparse(seed, columns=columns)
    scale, weights = 10 ** random.uniform(-1.5, 0), random.integers(1, 4, 30)
    fit = fit_map(lasso(scale), x, y, weights=weights)
    peer = Lasso(1 / (weights.sum() * scale), tol=1e-14, max_iter=10**6).fit(x, y, weights)
    assert fit.converged
    assert_same_answer(fit.params["coef"], peer.coef_)


@pytest.mark.parametrize("seed", SEEDS)
def test_units_change_nothing(seed):
    x, y, random = sparse(seed)
    units, offset = 10 ** random.uniform(-6, 6, 8), 10 ** random.uniform(0, 6)
    plain, raw = fit_map(lasso(np.full(8, 0.2)), x, y), fit_map(lasso(0.2 / units), (x + offset) * units, y + offset)
    assert_same_answer(raw.params["coef"] * units, plain.params["coef"], 1e-7)


@pytest.mark.parametrize("seed", SEEDS)
def test_sparse_logistic_regression_matches_scikit_learn(seed):
    x, y, _ = sparse(seed)
    x, labels = x - x.mean(axis=0), y > np.median(y)
    fit = fit_map(lasso(0.7, likelihoods.bernoulli()), x, labels)
    peer = LogisticRegression(alpha=1 / 0.7, l1_ratio=1, solver="saga", tol=1e-13, max_iter=10**6).fit(x, labels)
    assert_same_answer(fit.params["coef"], peer.coef_[0], 1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_free_noise_scale_is_the_root_mean_square_of_the_lasso_at_that_scale(seed):
    x, y, _ = sparse(seed)
    fit = fit_map(lasso(0.3, likelihoods.gaussian()), x, y)
    peer = Lasso(fit.params["sigma"] ** 2 / (30 * 0.3), tol=1e-14, max_iter=10**6).fit(x, y)
    assert_same_answer(fit.params["coef"], peer.coef_)
    assert_allclose(fit.params["sigma"], np.sqrt(np.mean((y - peer.predict(x)) ** 2)))
    for sigma in np.geomspace(0.3, 10, 12):  # No other mode is higher.
        other = fit_map(lasso(0.3, likelihoods.gaussian(sigma)), x, y)
        assert other.log_likelihood + other.log_prior < fit.log_likelihood + fit.log_prior + 1e-3


@pytest.mark.parametrize("seed", SEEDS)
def test_boxes_match_scipy(seed):
    x, y, _ = sparse(seed)
    fit = fit_ml(Model(functions.linear(), likelihoods.gaussian(1), constraints=NON_NEGATIVE), x, y)
    assert_same_answer(fit.params["coef"], scipy.optimize.nnls(x - x.mean(axis=0), y - y.mean())[0])
    fit = fit_map(Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Uniform(-0.3, 0.7)}), x, y)
    peer = scipy.optimize.lsq_linear(x - x.mean(axis=0), y - y.mean(), (-0.3, 0.7), method="bvls", tol=1e-14)
    assert_allclose(fit.params["coef"], peer.x, atol=1e-9)
    assert_array_equal(np.isin(fit.params["coef"], [-0.3, 0.7]), peer.active_mask != 0)
    assert_array_equal(np.isnan(fit.std_errors["coef"]), peer.active_mask != 0)
    fit = fit_map(lasso(0.3).replace(constraints=NON_NEGATIVE), x, y)
    assert_same_answer(fit.params["coef"], Lasso(1 / 9, positive=True, tol=1e-14, max_iter=10**6).fit(x, y).coef_)


@pytest.mark.slow
def test_a_thousand_bounds_in_any_function():
    y = np.random.default_rng(0).normal(1, 1, (2, 1100))
    model = Model(
        lambda p, x: p["coef"], likelihoods.gaussian(1), init={"coef": np.ones(1100)}, constraints=NON_NEGATIVE
    )
    fit = fit_ml(model, None, y)
    assert fit.converged
    assert_same_answer(fit.params["coef"], np.maximum(y.mean(axis=0), 0))


def test_a_lasso_beside_a_normal_prior_is_an_elastic_net():
    x, y, _ = sparse(0)
    x, y = x - x.mean(axis=0), y - y.mean()
    # Rows of the identity, with targets of zero, are the Normal prior on the same coefficients.
    fit = fit_map(lasso(0.1).replace(fixed={"intercept": 0}), np.vstack([x, 2 * np.eye(8)]), np.append(y, np.zeros(8)))
    peer = ElasticNet(14 / 30, l1_ratio=10 / 14, fit_intercept=False, tol=1e-14).fit(x, y)
    assert_same_answer(fit.params["coef"], peer.coef_)

    parts = functions.add(few=functions.linear(columns=range(5)), all=functions.linear(columns=range(5, 8)))
    fit = fit_map(Model(parts, likelihoods.gaussian(1), {"few": dist.Laplace(0, 0.1), "all": dist.Normal(0, 1)}), x, y)
    few, rest = fit.params["few"]["coef"], fit.params["all"]["coef"]
    slopes = x.T @ (y - x @ np.append(few, rest))
    assert_allclose(slopes[5:], rest, atol=1e-9)
    assert_allclose(slopes[:5][few != 0], 10 * np.sign(few[few != 0]))
    assert (few == 0).any() and (abs(slopes[:5][few == 0]) < 10).all()


def test_sparse_softmax_is_no_fault_even_where_signs_balance():
    random = np.random.default_rng(0)
    x, labels = random.normal(size=(60, 2)), np.arange(60) % 4
    x[:, 0] += labels
    fit = fit_map(lasso(1, likelihoods.categorical()), x, labels)
    peer = LogisticRegression(l1_ratio=1, solver="saga", tol=1e-12, max_iter=10**6).fit(x, labels)
    expected = peer.predict_log_proba(x)[np.arange(60), labels].sum() - abs(peer.coef_).sum()
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.log_likelihood - abs(fit.params["coef"]).sum(), expected)


@pytest.mark.slow
def test_any_function_and_under_jit():
    x, y, _ = sparse(1, columns=60)
    expected = Lasso(1 / 3, tol=1e-14, max_iter=10**6).fit(x, y).coef_
    custom = lasso(0.1).replace(function=custom_line, init={"coef": np.ones(60), "intercept": 0.0})
    assert_same_answer(fit_map(custom, x, y).params["coef"], expected)
    traced = jax.jit(lambda y: fit_map(lasso(0.1), x[:, :8], y))(y)
    assert traced.converged
    assert_same_answer(np.asarray(traced.params["coef"]), fit_map(lasso(0.1), x[:, :8], y).params["coef"], 1e-3)


def test_a_lasso_prunes_a_network_to_its_optimality_conditions():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 3))
    y = np.tanh(2 * x[:, 0]) + random.normal(0, 0.1, 200)
    model = Model(functions.mlp(4), likelihoods.gaussian(0.1), {"kernels": dist.Laplace(0, 0.3)})
    fit = fit_map(model, x, y)
    (inner, outer), (shift, level) = fit.params["kernels"], fit.params["biases"]
    slopes = (y - (hidden := np.tanh(x @ inner + shift)) @ outer - level) @ hidden / 0.1**2 * 0.3
    assert fit.converged and 0 < np.count_nonzero(outer) < 4 and not inner[:, outer == 0].any()
    assert_allclose(slopes[outer != 0], np.sign(outer[outer != 0]), atol=1e-5)


def test_a_prior_that_ties_neighbours_fuses_them():
    prior = {"level": lambda p: dist.Laplace(jnp.roll(p["level"], 1), 1.0)}
    model = Model(lambda p, x: p["level"], likelihoods.gaussian(1), prior, init={"level": np.zeros(4)})
    # Around the ring there are two jumps, which pull each pair by 2 / 2.
    assert_allclose(fit_map(model, None, [0.1, -0.1, 9.8, 10.2]).params["level"], [1, 1, 9, 9], atol=1e-10)


def test_a_lasso_with_no_unique_answer_says_so():
    x, y, _ = sparse(0)
    failing(fit_map, Status.NOT_IDENTIFIED, r"coef\[0\], coef\[7\]", lasso(1), x[:, [0, 1, 2, 3, 4, 5, 6, 0]], y)
    x, y, _ = sparse(0, columns=1200)
    failing(fit_map, Status.NO_OPTIMUM, "sigma", lasso(10, likelihoods.gaussian()), x, y)


def test_published_median_and_quantile_fits():
    expected = json.loads(reference("classic/expected.json").read_text())
    table = pd.read_csv(reference("classic/stackloss.csv"))
    fit = fit_ml(MEDIAN, table.drop(columns="stack.loss"), table["stack.loss"])
    assert_allclose(flat(fit.params), expected["stackloss"]["least_absolute_deviation"], rtol=1e-10)
    table = pd.read_csv(reference("classic/engel.csv"))
    for quantile, line in expected["engel"]["quantile"].items():
        level = np.full(1, float(quantile))
        model = MEDIAN.replace(likelihood=lambda p, f, x, level=level: dist.AsymmetricLaplaceQuantile(f, 1.0, level))
        fit = fit_ml(MEDIAN if quantile == "0.5" else model, table["income"], table["foodexp"])
        assert fit.converged
        assert_allclose(flat(fit.params), line, rtol=1e-9)


@pytest.mark.parametrize("seed", SEEDS)
def test_least_deviations_match_linear_programming(seed):
    x, y, random = sparse(seed, columns=3)
    y[0] += 10 ** random.uniform(0, 6)
    if seed % 2:  # Whole numbers make ties, and rows that lie exactly on the fit.
        x, y = x.round(), y.round()
    fit = fit_ml(MEDIAN, x, y)
    assert fit.converged
    assert_allclose(30 * fit.params["sigma"], least_deviations(x, y), rtol=1e-9)
    assert_allclose(abs(y - custom_line(fit.params, x)).sum(), least_deviations(x, y), rtol=1e-13, atol=1e-8)
    table = np.column_stack([x, np.ones(30)])
    expected = fit.params["sigma"] * np.sqrt(np.append(np.diag(np.linalg.inv(table.T @ table)), 1 / 30))
    assert_allclose(np.sqrt(np.diag(fit.covariance)), expected, rtol=1e-6)


@pytest.mark.parametrize("seed", SEEDS)
def test_kinks_in_both_noise_and_prior_beside_bounds(seed):
    x, y, _ = sparse(seed, columns=4)
    fit = fit_map(
        lasso(0.2, likelihoods.laplace(1)).replace(constraints={"coef": dist.constraints.greater_than(-50)}), x, y
    )
    coef = fit.params["coef"]
    assert_allclose(abs(y - custom_line(fit.params, x)).sum() + 5 * abs(coef).sum(), least_deviations(x, y, 5))
    assert fit.converged and ((coef == 0) | (abs(coef) > 1e-6)).all()
    fit = fit_map(
        lasso(0.2, likelihoods.laplace(1)).replace(constraints={"coef": dist.constraints.greater_than(0)}), x, y
    )
    coef = fit.params["coef"]
    assert_allclose(abs(y - custom_line(fit.params, x)).sum() + 5 * coef.sum(), least_deviations(x, y, 5, lower=0))
    assert fit.converged and ((coef == 0) | (coef > 1e-6)).all()


def test_the_verdicts_under_laplace_noise():
    assert fit_ml(MEDIAN, X, 1 + 2 * X).status == Status.EXACT_FIT
    fit = fit_ml(MEDIAN, [0, 0, 0, 0, 1], [1, 2, 5, 9, 4])
    assert fit.converged and 2 < fit.params["intercept"] < 5 and "even count" in fit.message
    assert_allclose(flat(fit.params).sum(), 4)
    assert fit_ml(MEDIAN, X, [1, 2.5, 2, 4.6, 5]).message == "Converged."
    x, y, _ = sparse(0, columns=3)
    fit = failing(fit_ml, Status.NOT_IDENTIFIED, r"coef\[0\], coef\[2\]", MEDIAN, x[:, [0, 1, 0]], y)
    assert_allclose(30 * fit.params["sigma"], least_deviations(x[:, :2], y))
