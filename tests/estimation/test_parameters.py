"""Constraints, fixed values, trees of parameters and hierarchical priors."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.optimize
from numpy.testing import assert_allclose
from numpyro.distributions import constraints
from support import LINE, X, Y, failing, flat

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, log_posterior, predict

RANDOM = np.random.default_rng(0)
WIDE_X = RANDOM.normal(size=(40, 6))
WIDE_Y = WIDE_X @ [2, -1, 0.5, -0.2, 0, 1] + RANDOM.normal(size=40)


@pytest.mark.parametrize(
    "limit", [{"constraints": {"coef": constraints.nonnegative}}, {"prior": {"coef": dist.HalfNormal(0.01)}}]
)
def test_ml_keeps_a_support_and_lands_exactly_on_its_bound(limit):
    fit = fit_ml(LINE.replace(function=functions.linear(intercept=False), **limit), WIDE_X, WIDE_Y)
    expected = scipy.optimize.nnls(WIDE_X, WIDE_Y)[0]
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], expected, rtol=1e-7)
    assert (np.isnan(fit.std_errors["coef"]) == (expected == 0)).all()
    assert (expected == 0).any()


def test_bounds_for_each_entry_may_be_infinite():
    lower, upper = np.array([-np.inf, -0.5, 0, -1e9, -np.inf, 2]), np.array([1.5, np.inf, 1, 1e9, np.inf, 3])
    model = LINE.replace(function=functions.linear(intercept=False))
    fit = fit_ml(model.replace(constraints={"coef": constraints.interval(lower, upper)}), WIDE_X, WIDE_Y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"], scipy.optimize.lsq_linear(WIDE_X, WIDE_Y, (lower, upper), "bvls").x, rtol=1e-7)


def test_a_start_on_a_bound_can_leave_it():
    model = LINE.replace(constraints={"coef": constraints.nonnegative}, init={"coef": 0})
    fit = fit_ml(model, X, Y)
    assert_allclose([*flat(fit.params), *fit.std_errors["coef"]], [1.4, 0.8, 0.346410], atol=1e-6)


def test_simplex_with_a_dirichlet_prior():
    model = Model(
        lambda p, x: p["share"], lambda p, f, x: dist.Categorical(f), {"share": dist.Dirichlet(np.full(3, 2))}
    )
    y = np.repeat([0, 1, 2], [1, 3, 6])
    assert_allclose(fit_map(model, None, y).params["share"], np.array([2, 4, 7]) / 13)
    fit, share = fit_ml(model, None, y), np.array([0.1, 0.3, 0.6])
    assert_allclose(fit.params["share"], share)
    assert_allclose(fit.std_errors["share"], np.sqrt(share * (1 - share) / 10), rtol=1e-6)


def test_an_order_combines_with_bounds():
    model = Model(
        lambda p, x: p["cuts"],
        likelihoods.gaussian(1),
        {"cuts": dist.Uniform(0, 10).expand([2])},
        constraints={"cuts": constraints.ordered_vector},
    )
    assert_allclose(fit_map(model, None, [[1, 4], [3, 8]]).params["cuts"], [2, 6])


def test_fixed_values_whole_and_in_part():
    fit = fit_ml(LINE.replace(fixed={"intercept": 1, "coef": [np.nan, -1, *[np.nan] * 4]}), WIDE_X, WIDE_Y)
    rest = fit_ml(LINE.replace(function=functions.linear(False)), np.delete(WIDE_X, 1, 1), WIDE_Y - 1 + WIDE_X[:, 1])
    assert_allclose(flat(fit.params), [1, *np.insert(rest.params["coef"], 1, -1)])
    assert_allclose(flat(fit.std_errors), [0, *np.insert(rest.std_errors["coef"], 1, 0)])


def test_a_fixed_sigma_is_a_given_sigma():
    assert_allclose(fit_ml(LINE.replace(fixed={"sigma": 0.1}), X, Y).std_errors["coef"], 0.031623, atol=1e-6)


def test_a_sum_of_ready_and_custom_parts():
    x = np.linspace(0, 6, 40)
    function = functions.add(trend=functions.polynomial(2), wave=lambda p, x: p["size"] * jnp.sin(p["rate"] * x))
    model = Model(function, likelihoods.gaussian(), init={"wave": {"size": 1, "rate": 2.8}})
    fit = fit_ml(model, x, 3 + x - 0.2 * x**2 + 2 * np.sin(3 * x))
    assert fit.status == Status.EXACT_FIT
    assert fit.names == ["intercept", "sigma", "trend.coef[x]", "trend.coef[x^2]", "wave.rate", "wave.size"]
    assert_allclose(
        [fit.params["intercept"], *fit.params["trend"]["coef"], *fit.params["wave"].values()], [3, 1, -0.2, 3, 2]
    )


def test_a_prior_for_each_part_of_a_sum():
    waves = lambda x: np.stack([np.sin(x), np.cos(x)], axis=1)  # noqa: E731
    function = functions.add(trend=functions.linear(), waves=functions.basis(waves))
    prior = {"trend": dist.Normal(0, 2), "waves": {"coef": dist.Normal(0, 0.5)}}
    fit = fit_map(Model(function, likelihoods.gaussian(1), prior), X, Y)
    design = np.column_stack([np.ones(5), X, waves(X)])
    expected = np.linalg.solve(design.T @ design + np.diag([0, 0.25, 4, 4]), design.T @ Y)
    assert_allclose(predict(fit, X).mean, design @ expected)


HIERARCHY = {"coef": lambda p: dist.Normal(0, p["tau"]), "tau": dist.InverseGamma(3, 2)}


def test_a_hierarchical_prior_matches_a_direct_search():
    model = Model(functions.linear(intercept=False), likelihoods.gaussian(1), HIERARCHY)

    def objective(v):
        coef, tau = v[:6], abs(v[6])
        return np.sum((WIDE_Y - WIDE_X @ coef) ** 2) / 2 + coef @ coef / (2 * tau**2) + 10 * np.log(tau) + 2 / tau

    expected = scipy.optimize.minimize(objective, np.ones(7), tol=1e-9).x
    fit = fit_map(model, WIDE_X, WIDE_Y)
    assert_allclose([*fit.params["coef"], fit.params["tau"]], expected, atol=1e-6)
    assert_allclose(fit.log_likelihood + fit.log_prior, log_posterior(model, fit.params, WIDE_X, WIDE_Y))


def test_ml_omits_names_that_only_priors_read():
    assert set(fit_ml(LINE.replace(prior=HIERARCHY), X, Y).params) == {"coef", "intercept", "sigma"}


def test_a_support_that_depends_on_another_parameter():
    prior = {
        "low": dist.Normal(0, 10),
        "high": lambda p: dist.ImproperUniform(constraints.greater_than(p["low"]), (), ()),
    }
    model = Model(lambda p, x: jnp.stack([p["low"], p["high"]]), likelihoods.gaussian(1), prior)
    assert_allclose(list(fit_ml(model, None, [[1, 4], [3, 8]]).params.values()), [6, 2])
    assert_allclose(list(fit_ml(model, None, [[4, 1], [8, 3]]).params.values()), [4, 4])


def test_a_funnel_has_no_mode():
    model = Model(functions.linear(), likelihoods.gaussian(30), HIERARCHY | {"tau": dist.HalfNormal(1)})
    failing(fit_map, Status.NO_OPTIMUM, "tau collapses", model, WIDE_X, WIDE_Y)


def test_a_funnel_away_from_zero_has_no_mode():
    prior = {"coef": lambda p: dist.Normal(p["mean"], p["tau"]), "mean": dist.Normal(50, 20), "tau": dist.HalfNormal(1)}
    model = Model(functions.linear(), likelihoods.gaussian(30), prior)
    failing(fit_map, Status.NO_OPTIMUM, "tau collapses", model, WIDE_X, WIDE_Y + 50 * WIDE_X.sum(axis=1))
