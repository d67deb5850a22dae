"""Seeded random problems in awkward units, each judged independently by rank and linear programming."""

import os
import warnings

import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.special
from support import custom_line

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods

COUNT = int(os.environ.get("MAPML_RANDOM_PROBLEMS", "60"))
ROWS, COLUMNS = 30, 4
MEANS = {"gaussian": lambda f: f, "bernoulli": scipy.special.expit, "poisson": np.exp}
VARIANCES = {"gaussian": np.ones_like, "bernoulli": lambda m: m * (1 - m), "poisson": lambda m: m}


def random_problem(kind, random):
    """Clean columns, targets and weights. Some columns are rare indicators, near copies or exact copies."""
    z = random.normal(size=(ROWS, COLUMNS))
    if random.random() < 0.4:
        z[:, 0] = random.random(ROWS) < random.uniform(0.05, 0.5)
    if random.random() < 0.4:
        z[:, 1] = z[:, 2] + random.choice([0, 1e-1, 1e-3, 1e-5]) * z[:, 1]
    signal = (
        z @ random.normal(0, 10 ** random.uniform(-1, 0.5 if kind == "bernoulli" else 0), COLUMNS) + random.normal()
    )
    y = {
        "gaussian": lambda: signal + random.normal(0, 10 ** random.uniform(-6, 1), ROWS),
        "bernoulli": lambda: signal + random.logistic(size=ROWS) > 0,
        "poisson": lambda: random.poisson(np.exp(signal)),
    }[kind]()
    return z, y * 1.0, random.integers(1, 10 ** random.integers(1, 4), ROWS) * 1.0


def has_no_optimum(kind, design, y):
    """Whether some direction improves a row's fit for ever and worsens none."""
    if kind == "gaussian":
        return False
    left, values, _ = np.linalg.svd(design, full_matrices=False)
    design = left[:, values > 1e-9]
    gains = design * (2 * y - 1)[:, None] if kind == "bernoulli" else -design[y == 0]
    still = {} if kind == "bernoulli" else {"A_eq": design[y > 0], "b_eq": np.zeros((y > 0).sum())}
    return scipy.optimize.linprog(-gains.sum(0), -gains, np.zeros(len(gains)), bounds=(-1, 1), **still).fun < -1e-7


@pytest.mark.parametrize("with_prior", [False, True])
@pytest.mark.parametrize("ready", [True, False])
@pytest.mark.parametrize("kind", MEANS)
def test_the_verdict_and_the_optimum_are_right(kind, ready, with_prior):
    wrong = []
    for seed in range(COUNT):
        random = np.random.default_rng(seed)
        z, y, weights = random_problem(kind, random)
        units = 10 ** random.uniform(-6, 6, COLUMNS)
        x = (z + random.choice([0, 1, 300], COLUMNS)) * units
        parts = (
            {"function": functions.linear()}
            if ready
            else {"function": custom_line, "init": {"coef": 0 * units, "intercept": 0}}
        )
        model = Model(likelihood=getattr(likelihoods, kind)(), prior={"coef": dist.Normal(0, 3 / units)}, **parts)
        with warnings.catch_warnings(action="ignore"):
            fit = (fit_map if with_prior else fit_ml)(model, x, y, weights=weights)

        design = np.column_stack([np.ones(ROWS), z])
        allowed = {Status.NO_OPTIMUM} if has_no_optimum(kind, design[:, : 1 if with_prior else None], y) else set()
        if not with_prior and np.linalg.matrix_rank(design, 1e-9) <= COLUMNS:
            allowed.add(Status.NOT_IDENTIFIED)
        if fit.status not in (allowed or {Status.CONVERGED}):
            wrong.append((seed, fit.status, allowed))
        elif fit.converged:
            mean, noise = MEANS[kind](x @ fit.params["coef"] + fit.params["intercept"]), fit.params.get("sigma", 1) ** 2
            penalty = np.r_[0, np.full(COLUMNS, with_prior / 9)]
            slope = design.T @ (weights * (mean - y)) / noise + penalty * np.r_[0, fit.params["coef"] * units]
            rows = design * np.sqrt(weights * VARIANCES[kind](mean) / noise)[:, None]
            root = np.linalg.qr(np.vstack([rows, np.diag(np.sqrt(penalty))]), mode="r")
            if not np.linalg.norm(np.linalg.solve(root.T, slope)) < 1e-3:  # standard errors from the optimum
                wrong.append((seed, "off the optimum"))
    assert not wrong
