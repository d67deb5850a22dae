"""Data and helpers shared by the tests."""

from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest

import mapml
from mapml import functions, likelihoods

ROOT = Path(__file__).resolve().parent.parent

# Their least-squares line is 1.4 + 0.8 x, with a residual sum of squares of 3.6.
X, Y = np.arange(5.0), np.array([1.0, 3, 2, 5, 4])
LINE = mapml.Model(functions.linear(), likelihoods.gaussian())
LOGISTIC = mapml.Model(functions.linear(), likelihoods.bernoulli())
# On the counts 0, 1, 1 its posterior is Gamma(4, 4).
COUNTS = mapml.Model(lambda p, x: p["rate"], lambda p, rate, x: dist.Poisson(rate), {"rate": dist.Gamma(2, 1)})


def reference(name):
    """A path among the reference data, which are kept beside the repository."""
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"reference data not found: {name}")
    return path


def flat(params):
    """A linear function's intercept, then its coefficients."""
    return np.concatenate([np.ravel(params.get("intercept", [])), np.ravel(params["coef"])])


def custom_line(params, x):
    """`functions.linear()` in a form in which the library cannot see the structure."""
    return x.reshape(len(x), -1) @ params["coef"] + params["intercept"]


def failing(estimator, status, match, *arguments, **options):
    """A fit that must end with `status` and exactly one warning."""
    with pytest.warns(mapml.FitWarning, match=match) as caught:
        fit = estimator(*arguments, **options)
    assert len(caught) == 1
    assert fit.status == status
    assert not fit.converged
    return fit
