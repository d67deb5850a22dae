"""Workloads for kinks, paths, batches and cross-validation. All data are simulated.

adelie is timed too if ADELIE_PYTHON names a Python that has it.
"""

import functools
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import scipy.interpolate
import scipy.optimize
from fits import LOGISTIC, peak, peak_jacobian
from harness import Workload
from jax import numpy as jnp
from sklearn import linear_model
from sklearn.model_selection import PredefinedSplit

import mapml
from mapml import functions, likelihoods

LASSO = mapml.Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Laplace(0, 1)})


def curves(count, points):
    start = [2.0, 4.5, 1.5, 0.0]
    model = mapml.Model(lambda p, x: peak(x, *p["b"], exp=jnp.exp), likelihoods.gaussian(), init={"b": start})

    def data(random):
        x, truth = np.linspace(0, 10, points), random.uniform([2, 4, 0.7, 0], [4, 6, 1.3, 1], (count, 4))
        return x, peak(x, *truth.T[..., None]) + random.normal(0, 0.1, (count, points))

    def ours(x, ys):
        fits = mapml.fit_batch(model, x, ys)
        assert fits.converged.all() and np.isfinite(fits.std_errors["b"]).all()
        return fits.params["b"]

    def loop(x, ys, **options):
        return np.array([scipy.optimize.curve_fit(peak, x, y, start, **options)[0] for y in ys])

    def objective(answer, x, ys):
        return points / 2 * np.log(np.sum((ys - peak(x, *answer.T[..., None])) ** 2, axis=1)).mean()

    contestants = {
        "mapml": ours,
        "curve_fit loop": loop,
        "curve_fit loop, Jacobian given": functools.partial(loop, jac=peak_jacobian),
    }
    return Workload(f"batch of {count:,} curves, {points:,} points", data, contestants, objective, 5e-5 * 5)


def sparse_data(rows, columns, random):
    """Neighbouring columns correlate at 0.5, and 20 of them matter."""
    x = random.normal(size=(rows, columns))
    for column in range(1, columns):
        x[:, column] = 0.5 * x[:, column - 1] + 0.75**0.5 * x[:, column]
    y = x[:, random.choice(columns, 20, replace=False)] @ random.normal(size=20) + random.normal(size=rows)
    return x - x.mean(axis=0), y - y.mean()  # which lasso_path needs, as it fits no intercept


def lasso_objective(answer, x, y, penalties):
    residuals = y - answer[:, :-1] @ x.T - answer[:, -1:]
    return np.mean((residuals**2).sum(axis=1) / 2 + len(y) * penalties * abs(answer[:, :-1]).sum(axis=1))


def lasso_path(rows, columns, span=1000):
    """The last penalty is the first over `span`. scikit-learn's default is 1000; glmnet's, for wide data, 100."""

    def data(random):
        x, y = sparse_data(rows, columns, random)
        return x, y, abs(y @ x).max() / rows * np.geomspace(1, 1 / span, 100)

    def ours(x, y, penalties):
        path = mapml.fit_path(LASSO, x, y, "coef", 1 / (rows * penalties))
        assert path.converged.all()
        return np.column_stack([path.params["coef"], path.params["intercept"]])

    def descent(x, y, penalties, **options):
        return np.pad(linear_model.lasso_path(x, y, alphas=penalties, **options)[1].T, [(0, 0), (0, 1)])

    def lars(x, y, penalties):
        options = {"method": "lasso", "alpha_min": penalties[-1], "max_iter": 5000, "Gram": "auto"}
        knots, _, coefs = linear_model.lars_path(x, y, **options)
        return np.pad(scipy.interpolate.interp1d(knots, coefs, fill_value="extrapolate")(penalties).T, [(0, 0), (0, 1)])

    contestants = {
        "mapml": ours,
        "scikit-learn lasso_path": descent,
        "lasso_path, tol=1e-6": functools.partial(descent, tol=1e-6, max_iter=10**5),
        "scikit-learn lars_path": lars,
    }
    if python := os.environ.get("ADELIE_PYTHON"):
        contestants["adelie"] = by_adelie(python)
    return Workload(
        f"lasso path, 100 scales over {span}x, {rows:,} x {columns:,}", data, contestants, lasso_objective, 5e-5 * 20
    )


def by_adelie(python):
    """The data go over once, in adelie's favourite order, before any warm timing."""
    workers, folder = [], tempfile.TemporaryDirectory()

    def run(x, y, penalties):
        if not workers:
            np.savez(path := Path(folder.name) / "problem.npz", x=x, y=y, penalties=penalties)
            command = [python, Path(__file__).with_name("adelie_worker.py"), path]
            workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        workers[0].stdin.write(b"1\n")
        workers[0].stdin.flush()
        shape = len(penalties), x.shape[1] + 1
        return np.frombuffer(workers[0].stdout.read(8 * np.prod(shape))).reshape(shape)

    return run


def lasso(rows, columns):
    def data(random):
        x, y = sparse_data(rows, columns, random)
        return x, y, abs(y @ x).max(keepdims=True) / rows / 30

    def ours(x, y, penalty):
        fit = mapml.fit_map(LASSO.replace(prior={"coef": dist.Laplace(0, 1 / (rows * penalty[0]))}), x, y)
        return np.append(fit.params["coef"], fit.params["intercept"])[None]

    def theirs(x, y, penalty):
        fitted = linear_model.Lasso(penalty[0]).fit(x, y)
        return np.append(fitted.coef_, fitted.intercept_)[None]

    contestants = {"mapml": ours, "scikit-learn Lasso": theirs}
    return Workload(f"one lasso, {rows:,} x {columns:,}", data, contestants, lasso_objective, 5e-5 * 20)


def median_regression(rows, columns):
    model = mapml.Model(functions.linear(), likelihoods.laplace(1))

    def data(random):
        x = random.normal(size=(rows, columns))
        return x, x.sum(axis=1) + random.standard_t(2, rows)

    def ours(x, y):
        fit = mapml.fit_ml(model, x, y)
        return np.append(fit.params["coef"], fit.params["intercept"])

    def reweighted(x, y):
        from statsmodels.regression.quantile_regression import QuantReg

        return QuantReg(y, np.column_stack([x, np.ones(rows)])).fit().params

    def objective(answer, x, y):
        return abs(y - x @ answer[:-1] - answer[-1]).sum()

    contestants = {"mapml": ours, "statsmodels QuantReg": reweighted}
    return Workload(f"median regression, {rows:,} x {columns:,}", data, contestants, objective, 5e-5 * columns)


def logistic_folds(rows, columns):
    """The answer is the held-out log density at each scale, and the objective its distance from a tight solution's."""
    scales, folds = np.geomspace(0.01, 100, 10), np.arange(rows) % 5  # scikit-learn's ten values of C

    def data(random):
        x, signal = sparse_data(rows, columns, random)
        return x, (signal / 2 + random.logistic(size=rows) > 0).astype(float)

    def ours(x, y):
        models = {scale: LOGISTIC.replace(prior={"coef": dist.Normal(0, scale)}) for scale in scales}
        return np.array(list(mapml.cross_validate(models, x, y, folds).mean.values()))

    def theirs(x, y, **options):
        search = linear_model.LogisticRegressionCV(
            alphas=scales**-2, cv=PredefinedSplit(folds), solver="newton-cholesky", scoring="neg_log_loss", **options
        )
        return np.reshape(search.set_params(refit=False).fit(x, y).scores_, (5, 10)).mean(axis=0)

    def distance(answer, x, y):
        return rows * abs(answer - theirs(x, y, tol=1e-12)).max()

    contestants = {"mapml": ours, "LogisticRegressionCV": theirs}
    return Workload(f"logistic, 10 scales x 5 folds, {rows:,} x {columns:,}", data, contestants, distance, 0.01)


WORKLOADS = [
    curves(5_000, 100),
    lasso_path(500, 5_000),
    lasso_path(500, 5_000, span=100),
    lasso_path(20_000, 500),
    logistic_folds(20_000, 50),
    curves(50, 30),
    lasso_path(200, 40),
    logistic_folds(500, 20),
    lasso(500, 5_000),
    lasso(20_000, 500),
    median_regression(20_000, 20),
]
