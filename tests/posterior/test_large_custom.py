"""Laplace for a custom function above the dense limit, whose parameters make up for each other."""

import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose

from mapml import FitWarning, Model, fit_laplace, likelihoods, predict
from mapml.posterior import structured

pytestmark = pytest.mark.slow
GROUPS = 1010
X = np.repeat(np.arange(GROUPS), 3)
Y = np.random.default_rng(0).normal(size=GROUPS)[X] + np.random.default_rng(1).normal(0, 0.1, len(X))


def effects(level_scale):
    """A shared level and an effect for each group."""
    prior = {"effect": dist.Normal(np.zeros(GROUPS), 1), "level": dist.Normal(0, level_scale)}
    return Model(lambda p, x: p["level"] + p["effect"][x], likelihoods.gaussian(0.1), prior)


def test_errors_and_evidence_are_those_of_the_whole_hessian():
    table = np.column_stack([np.eye(GROUPS)[X], np.ones(len(X))])
    penalty = np.r_[np.ones(GROUPS), 0.01]
    precision = table.T @ table / 0.01 + np.diag(penalty)
    mode = np.linalg.solve(precision, table.T @ Y / 0.01)
    cost = ((table @ mode - Y) ** 2).sum() / 0.01 + penalty @ mode**2 + len(Y) * np.log(2 * np.pi * 0.01)
    errors = np.diag(np.linalg.inv(precision)) ** 0.5

    posterior = fit_laplace(effects(10), X, Y)
    assert posterior.converged and posterior.method == "Laplace (dense)"
    assert_allclose(posterior.std["level"], errors[-1], rtol=0.07)
    assert_allclose(posterior.std["effect"].mean(), errors[:-1].mean(), rtol=0.02)
    evidence = -(cost + np.linalg.slogdet(precision)[1] - np.log(penalty).sum()) / 2
    assert_allclose(posterior.log_evidence, evidence, atol=0.05)
    assert_allclose(predict(posterior, X[:50], noise=False).std.mean(), 0.1 / 3**0.5, rtol=0.05)


def test_factors_that_disagree_with_the_hessian_are_reported(monkeypatch):
    monkeypatch.setattr(structured, "MOST_SIDE", 1000)
    with pytest.warns(FitWarning, match="times too narrow"):
        assert not fit_laplace(effects(10), X, Y).converged
    posterior = fit_laplace(effects(1e-4), X, Y)  # With the level all but known, the blocks are right.
    assert posterior.converged and posterior.method == "Laplace (Kronecker)"
