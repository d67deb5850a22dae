"""Two columns that hold one temperature, under priors that do or do not choose between them."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import failing

from mapml import Model, Status, fit_map, functions, likelihoods

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
CELSIUS, WIND = RANDOM.normal(20, 0.01, 30), RANDOM.normal(size=30)
Y = 3 * CELSIUS + WIND + RANDOM.normal(0, 1e-6, 30)
LINE = Model(functions.linear(), likelihoods.gaussian(1e-6))


@pytest.mark.parametrize("prior", [dist.Laplace(0, 10), dist.Uniform(-10, 10)], ids=["lasso", "box"])
def test_kelvins_beside_celsius_are_not_identified(prior):
    x, model = np.column_stack([CELSIUS, CELSIUS + 273.15, WIND]), LINE.replace(prior={"coef": prior})
    fit = failing(fit_map, Status.NOT_IDENTIFIED, r"coef\[0\], coef\[1\]", model, x, Y)
    assert np.isinf(fit.std_errors["coef"][:2]).all()
    assert_allclose([fit.params["coef"][:2].sum(), fit.params["coef"][2]], [3, 1], rtol=1e-4)


def test_a_lasso_prefers_the_column_in_smaller_units():
    x = np.column_stack([CELSIUS, 1.8 * CELSIUS + 32, WIND])
    fit = fit_map(LINE.replace(prior={"coef": dist.Laplace(0, 10)}), x, Y)
    assert fit.converged
    assert_allclose(fit.params["coef"], [0, 3 / 1.8, 1], rtol=1e-4)


def test_a_box_that_stops_both_copies_settles_them():
    x = np.column_stack([CELSIUS, CELSIUS + 273.15, WIND])
    fit = fit_map(Model(functions.linear(), likelihoods.gaussian(0.01), {"coef": dist.Uniform(-1.2, 1.2)}), x, Y)
    assert fit.converged and (fit.params["coef"][:2] == np.float64(1.2)).all()


@pytest.mark.parametrize("scale", [0.1, 1, 10, 100])
def test_copies_under_a_non_negative_lasso_leave_the_rest_as_one_column_would(scale):
    x, y = np.column_stack([WIND, WIND, CELSIUS]) + 5, 2 * WIND - 300 * CELSIUS
    model = Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Laplace(0, scale)})
    model = model.replace(constraints={"coef": dist.constraints.nonnegative})
    twice = failing(fit_map, Status.NOT_IDENTIFIED, r"coef\[0\], coef\[1\]:", model, x, y)
    once = fit_map(model, x[:, 1:], y)
    assert_allclose(twice.params["coef"][:2].sum(), once.params["coef"][0], rtol=1e-8)
    assert_allclose(twice.std_errors["intercept"], once.std_errors["intercept"], rtol=1e-4)
