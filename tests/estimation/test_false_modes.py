"""Small cases of faults that random problems found."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from support import LINE, failing

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods
from mapml.objective.distributions import log_density

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
A, B, NOISE = RANDOM.random((3, 20))


@pytest.mark.parametrize("column", [A + 1e6, (A + 0.1) + (B + 0.2) - A - B], ids=["shifted copy", "constant"])
def test_a_column_that_only_rounding_sets_apart_is_redundant(column):
    assert np.ptp(column) > 0
    failing(fit_ml, Status.NOT_IDENTIFIED, r"coef\[1\]", LINE, np.column_stack([A, column]), A + NOISE)
    assert fit_ml(LINE, np.column_stack([A, A + 1e6 + 1e-5 * B]), A + NOISE).converged


def test_a_positive_slope_on_raw_years_starts_without_overflow():
    model = Model(functions.linear(), likelihoods.poisson(), {"coef": dist.HalfNormal(1e3)})
    fit = fit_map(model, [2000, 2000, 2001, 2001], [1, 3, 5, 7])
    assert fit.converged
    assert_allclose(fit.params["coef"], np.log(3), rtol=1e-5)


def test_densities_keep_their_digits_on_the_way_to_their_limits():
    counts, normal, poisson = np.arange(6), scipy.stats.norm.logpdf, scipy.stats.poisson.logpmf

    @jax.jit
    def both(size):
        return log_density(dist.StudentT(size, 0.0, 2.0), counts), log_density(
            dist.NegativeBinomial2(3.0, size), counts
        )

    with jax.enable_x64():
        for size in (0.5, 990.0, 1010.0):
            expected = (
                scipy.stats.t.logpdf(counts, size, 0, 2),
                scipy.stats.nbinom.logpmf(counts, size, size / (size + 3)),
            )
            assert_allclose(both(size), expected, atol=1e-11, rtol=0)
        assert_allclose(both(1e15), [normal(counts, 0, 2), poisson(counts, 3)], atol=1e-12, rtol=0)


@pytest.mark.slow
def test_a_network_stops_once_a_spare_component_has_collapsed():
    random = np.random.default_rng(0)
    x = random.uniform(-1, 1, 200)
    y = np.where(random.random(200) < 0.5, x, -x - 1) + 0.1 * random.normal(size=200)
    model = Model(functions.mlp(8), likelihoods.gaussian_mixture(3))
    assert failing(fit_ml, Status.NO_OPTIMUM, "collapsed", model, x, y).steps < 3000
