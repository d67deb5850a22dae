"""Laplace above the dense limit, against a closed form."""

import dataclasses

import numpy as np
import numpyro.distributions as dist
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

from mapml import Model, fit_laplace, fit_map, functions, likelihoods, predict
from mapml.selection.evidence import best_prior_scale


def test_a_wide_ridge_with_several_outputs_has_its_exact_evidence_errors_and_best_scale():
    random, rows, columns, outputs = np.random.default_rng(0), 60, 101, 10
    x = random.normal(size=(rows, columns)) + 1
    y = x @ random.normal(0, 0.2, (columns, outputs)) + random.normal(size=(rows, outputs))
    prior = {"coef": dist.Normal(0, 0.5), "intercept": dist.Normal(0, 3)}
    model, table = Model(functions.linear(), likelihoods.gaussian(1), prior), np.column_stack([x, np.ones(rows)])
    covariance = np.linalg.inv(table.T @ table + np.diag([4] * columns + [1 / 9]))
    mode = covariance @ table.T @ y
    fit = dataclasses.replace(fit_map(model, x, y, epochs=1), params={"coef": mode[:-1], "intercept": mode[-1]})

    def evidence(scale):
        return scipy.stats.multivariate_normal(cov=scale**2 * x @ x.T + 9 + np.eye(rows)).logpdf(y.T).sum()

    posterior = fit_laplace(model, x, y, fit=fit)
    assert posterior.method == "Laplace (Kronecker)"
    assert_allclose(posterior.log_evidence, evidence(0.5), atol=1)
    assert_allclose(posterior.std["coef"].mean(axis=1), np.diag(covariance)[:-1] ** 0.5, rtol=0.03)
    assert_allclose(posterior.std["intercept"].mean(), covariance[-1, -1] ** 0.5, rtol=0.03)
    spread = np.diag(table @ covariance @ table.T) ** 0.5
    assert_allclose(predict(posterior, x, noise=False).std.mean(axis=1), spread, rtol=0.03)
    best = scipy.optimize.minimize_scalar(lambda scale: -evidence(scale), bounds=(0.01, 1)).x
    assert_allclose(best_prior_scale(model, x, y, "coef", fit=fit).prior["coef"].scale, best, rtol=0.01)
