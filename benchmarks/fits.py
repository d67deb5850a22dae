"""Workloads for fit_ml, fit_map and predict. All data are simulated."""

import functools

import numpy as np
import numpyro.distributions as dist
import scipy.optimize
from glum import GeneralizedLinearRegressor
from harness import Workload
from jax import numpy as jnp
from sklearn.linear_model import LogisticRegression, Ridge

import mapml
from mapml import functions, likelihoods

UNIT_PRIOR = {"coef": dist.Normal(0, 1)}
LOGISTIC = mapml.Model(functions.linear(), likelihoods.bernoulli(), UNIT_PRIOR)


def correlated_columns(rows, columns, random):
    """Neighbouring columns correlate at 0.8, and their units span four orders of magnitude."""
    correlation = 0.8 ** abs(np.arange(columns)[:, None] - np.arange(columns))
    units = 10 ** random.uniform(-2, 2, columns)
    x = random.normal(size=(rows, columns)) @ (np.linalg.cholesky(correlation).T * units)
    signal = x @ (random.normal(size=columns) / units / np.sqrt(columns))
    x += random.normal(size=columns) * units
    return x, signal


def by_mapml(model, estimator=mapml.fit_map):
    def run(x, y):
        fit = estimator(model, x, y)
        assert fit.converged
        return fit.params["coef"], fit.params["intercept"], fit.std_errors

    return run


def by_peer(make):
    def run(x, y):
        fitted = make(len(y)).fit(x, y)
        return fitted.coef_.ravel(), fitted.intercept_

    return run


def logistic(rows, columns):
    def data(random):
        x, signal = correlated_columns(rows, columns, random)
        return x, (signal + random.logistic(size=rows) > 0).astype(float)

    def objective(answer, x, y):
        logits = x @ answer[0] + answer[1]
        return np.sum(np.logaddexp(0, logits) - y * logits) + answer[0] @ answer[0] / 2

    contestants = {
        "mapml": by_mapml(LOGISTIC),
        "scikit-learn newton-cholesky": by_peer(lambda n: LogisticRegression(solver="newton-cholesky")),
        "glum": by_peer(lambda n: GeneralizedLinearRegressor(family="binomial", alpha=1 / n, l1_ratio=0)),
    }
    return Workload(f"logistic MAP, {rows:,} x {columns:,}", data, contestants, objective, 5e-5 * (columns + 1))


def ridge(rows, columns):
    def data(random):
        x, signal = correlated_columns(rows, columns, random)
        return x, signal + random.normal(size=rows)

    def objective(answer, x, y):
        return np.sum((y - x @ answer[0] - answer[1]) ** 2) / 2 + answer[0] @ answer[0] / 2

    contestants = {
        "mapml": by_mapml(mapml.Model(functions.linear(), likelihoods.gaussian(1), UNIT_PRIOR)),
        "scikit-learn Ridge (no errors)": by_peer(lambda n: Ridge()),
    }
    return Workload(f"ridge, {rows:,} x {columns:,}", data, contestants, objective, 5e-5 * (columns + 1))


def peak(x, height, centre, width, floor, exp=np.exp):
    return height * exp(-0.5 * ((x - centre) / width) ** 2) + floor


def peak_jacobian(x, height, centre, width, floor):
    z = (x - centre) / width
    bell = np.exp(-0.5 * z * z)
    slope = height / width * bell * z
    return np.array([bell, slope, slope * z, np.ones_like(x)]).T


def curve(rows):
    start = [2.0, 4.5, 1.5, 0.0]
    model = mapml.Model(lambda p, x: peak(x, *p["b"], exp=jnp.exp), likelihoods.gaussian(), init={"b": start})

    def data(random):
        x = np.linspace(0, 10, rows)
        return x, peak(x, 3, 5, 1, 0.5) + random.normal(0, 0.1, rows)

    def ours(x, y):
        fit = mapml.fit_ml(model, x, y)
        assert fit.converged
        return fit.params["b"], fit.std_errors

    def objective(answer, x, y):
        return rows / 2 * np.log(np.sum((y - peak(x, *answer[0])) ** 2))

    contestants = {
        "mapml": ours,
        "curve_fit": lambda x, y: scipy.optimize.curve_fit(peak, x, y, start),
        "curve_fit, Jacobian given": lambda x, y: scipy.optimize.curve_fit(peak, x, y, start, jac=peak_jacobian),
    }
    return Workload(f"4-parameter curve, {rows:,} points", data, contestants, objective, 5e-5 * 5)


def class_probabilities(rows, columns):
    x, y = logistic(2000, columns).data(np.random.default_rng(0))
    # Fitted on first use, which is outside the warm timings but inside the first call.
    ours = functools.cache(lambda: mapml.fit_map(LOGISTIC, x, y))
    theirs = functools.cache(lambda: LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(x, y))
    contestants = {
        "mapml": lambda new: mapml.predict(ours(), new).probs,
        "scikit-learn": lambda new: theirs().predict_proba(new),
    }

    def distance(answer, new):
        return abs(answer - theirs().predict_proba(new)).max()

    name = f"predict, logistic, {rows:,} x {columns:,}"
    return Workload(name, lambda random: (x[random.integers(len(x), size=rows)],), contestants, distance, 1e-8)


WORKLOADS = [
    logistic(500_000, 100),
    ridge(500_000, 100),
    curve(1_000_000),
    logistic(20_000, 30),
    ridge(20_000, 30),
    curve(20_000),
    logistic(100, 3),
    ridge(100, 3),
    curve(100),
    ridge(5_000, 800),
    logistic(5_000, 2_000),
    class_probabilities(500_000, 100),
    class_probabilities(100, 3),
]
