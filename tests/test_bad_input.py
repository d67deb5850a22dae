"""Each kind of bad input gets an InputError that names its cause."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from numpyro.distributions import constraints
from support import LINE, LOGISTIC, X, Y

from mapml import InputError, Model, fit_map, fit_ml, functions, likelihoods, predict

SLOPE = Model(lambda p, x: p["slope"] * x, likelihoods.gaussian(), init={"slope": 1})
COUNTS = LINE.replace(likelihood=likelihoods.poisson())
SOFTMAX = LINE.replace(likelihood=likelihoods.categorical())
WITH_NAN = np.array([0, 1, 2, np.nan, 4])


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (LINE, WITH_NAN, Y, "x has NaN at row 3"),
        (LINE, np.stack([X, np.where(X == 2, np.inf, X)], axis=1), Y, "infinite value at row 2, column 1"),
        (LINE, {"a": X, "b": WITH_NAN}, Y, r"x\['b'\] has NaN at row 3"),
        (LINE, X, WITH_NAN, "y has NaN at row 3"),
        (LINE, [0, 1, None, 3, 4], Y, "None at row 2"),
        (LINE, pd.DataFrame({"a": pd.array([0, 1, None, 3, 4], "Int64")}), Y, "row 2"),
        (LINE, np.ma.masked_equal(X, 1), Y, "masked at row 1"),
        (LINE, X, ["1", "2", "3,5", "4", "5"], "y has '3,5' at row 2, which is not a number"),
        (LINE, Y.astype(str), Y, "numbers as text"),
        (LINE, X.astype("datetime64[D]"), Y, "datetime64"),
        (LINE, 1e170 * X, Y, "too large"),
        (LINE, X + 1j, Y, "complex"),
        (LINE, scipy.sparse.eye(5), Y, "toarray"),
        (LINE, [[1, 2], [3]], [1, 2], "differ in length"),
        (LINE, [], [], "empty"),
        (LINE, X, None, "y must have rows"),
        (LINE, None, Y, "needs x"),
        (LINE, X[:4], Y, "x has 4 rows but y has 5"),
        (LINE, {"a": X, "b": X[:4]}, Y, "'b' has 4"),
        (LINE, pd.Series(X), pd.Series(Y).sort_values(), "indexes"),
        (LINE.replace(function=functions.linear(columns=["tmep"])), {"temp": X}, Y, "Did you mean 'temp'"),
        (LINE.replace(function=functions.polynomial(9)), np.ones((5, 30)), Y, "limit"),
        (LINE.replace(function=functions.basis(lambda x: np.stack([x, x]))), X, Y, "axis=1"),
        (LINE.replace(function=functions.basis(np.log)), X, Y, r"features\(x\) has an infinite value at row 0"),
        (LINE.replace(likelihood=likelihoods.gaussian(np.ones(5))), X, Y, "error per row"),
        (COUNTS, X, [1, 2, -1, 0, 3], "-1 at row 2"),
        (COUNTS, X, [1, 2.5, 1, 0, 3], "2.5 at row 1"),
        (LOGISTIC, X, [0, 1, 0, 2, 1], "y has 3 .* row 3"),
        (LOGISTIC, X, ["a"] * 5, "one class"),
        (LOGISTIC, X, [0, 1, np.nan, 0, 1], "missing label at row 2"),
        (SOFTMAX, X, pd.Series(["a", None, "b", "a", "b"]), "missing label at row 1"),
        (SOFTMAX, np.arange(99), np.arange(99) / 7, "measurements"),
        (LINE.replace(likelihood=likelihoods.categorical([1, 2, 3, 4])), X, Y, "5.0 at row 3"),
        (SLOPE.replace(likelihood=likelihoods.categorical()), X, [0, 1, 2, 0, 1], r"needs \(5, 3\)"),
        (SLOPE, X[:, None], Y, r"\(5, 1\), but y has shape \(5,\)"),
        (SLOPE.replace(likelihood=lambda p, f, x: dist.Gamma(2, jnp.exp(f))), X, Y - 2, "-1.0 at row 0.*support"),
        (SLOPE.replace(likelihood=lambda p, f, x: dist.Poisson(jnp.exp(f))), X, Y + 0.5, "1.5 at row 0.*support"),
    ],
)
def test_bad_data(model, x, y, message):
    with pytest.raises(InputError, match=message):
        fit_ml(model, x, y)


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        (LINE, {"prior": {"coefs": dist.Normal(0, 1)}}, "prior names 'coefs'.*Did you mean 'coef'"),
        (LINE, {"init": {"sigam": 1}}, "init names 'sigam'.*'sigma'"),
        (LINE, {"fixed": {"intercpt": 1}}, "fixed names 'intercpt'"),
        (LINE, {"constraints": {"ceof": constraints.positive}}, "constraints names 'ceof'"),
        (LINE, {"likelihood": likelihoods.gaussian(1), "prior": {"sigma": dist.HalfNormal(1)}}, "nothing .* reads it"),
        (SLOPE, {"init": {"slop": 1}}, "reads 'slope'.*Did you mean 'slop'"),
        (SLOPE, {"init": None}, "Give it a start in init"),
        (LINE, {"prior": {"coef": lambda p: dist.Normal(0, p["tau"])}}, "prior on 'coef' reads 'tau'"),
        (LINE, {"prior": {"coef": dist.Normal(np.zeros(3), 1)}}, r"shape \(3,\), but the parameter has shape \(1,\)"),
        (LINE, {"prior": {"coef": dist.Normal}}, "call it"),
        (LINE, {"prior": {"coef": 1.0}}, "NumPyro distribution"),
        (LINE, {"prior": {"other": scipy.stats.norm()}}, "NumPyro distribution"),
        (LINE, {"prior": {"coef": dist.Poisson(1)}}, "continuous"),
        (LINE, {"prior": dist.Normal(0, 1)}, "dict keyed by parameter name"),
        (LINE, {"constraints": {"coef": (0, 1)}}, "NumPyro constraint"),
        (LINE, {"init": {"coef": [1, 2]}}, r"shape \(2,\)"),
        (LINE, {"init": {"sigma": -1}}, "'sigma' the start -1.0, which is outside"),
        (LINE, {"init": {"coef": np.nan}}, "'coef' the start nan"),
        (LINE, {"prior": {"sigma": dist.Uniform(-2, -1)}}, "no value of 'sigma'"),
        (LINE, {"fixed": {"sigma": -1}}, "outside"),
        (LINE, {"fixed": {"coef": 1, "intercept": 1, "sigma": 1}}, "no free parameters"),
        (SLOPE, {"prior": {"slope": dist.Uniform(2, 3)}}, "'slope' the start 1.0, which is outside"),
        (SLOPE, {"function": lambda p, x: jnp.log(x - p["slope"])}, "function is NaN .*slope=1.0.* row 0"),
        (SLOPE, {"function": lambda p, x: np.exp(p["slope"] * x)}, "jax.numpy"),
        (SLOPE, {"function": lambda p, x: x if p["slope"] > 0 else -x}, "jnp.where"),
        (SLOPE, {"function": lambda p, x: jnp.arccos(p["slope"]) * x}, "derivatives"),
        (SLOPE, {"likelihood": lambda p, f, x: dist.Normal(f, -p["slope"])}, "scale is outside"),
        (SLOPE, {"likelihood": lambda p, f, x: -(f**2)}, "must return a NumPyro distribution"),
        (LINE, {"likelihood": likelihoods.gaussian}, "must be called"),
        (LINE, {"function": likelihoods.gaussian()}, "function comes first"),
    ],
)
def test_bad_model(model, changes, message):
    with pytest.raises(InputError, match=message):
        fit_map(model.replace(**changes), X, Y)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": [1, 1, -1, 1, 1]},
        {"weights": [1, 1]},
        {"weights": np.zeros(5)},
        {"weights": WITH_NAN},
        {"restarts": -1},
        {"max_steps": 0},
        {"tolerance": 0},
        {"dtype": int},
        {"optimizer": "adam"},
        {"key": "seed", "restarts": 1},
    ],
)
def test_bad_option(options):
    with pytest.raises(InputError, match=next(iter(options))):
        fit_ml(LINE, X, Y, **options)


def test_bad_prediction_input():
    fit = fit_ml(LINE, {"a": X, "b": X**2}, Y)
    for call, message in [
        (lambda: predict(fit, {"a": X}), "no column 'b'"),
        (lambda: predict(fit, {"a": X, "b": WITH_NAN}), "NaN at row 3"),
        (lambda: predict(fit_ml(LINE, np.stack([X, X**2], 1), Y), [1, 2]), "1 features a row"),
        (lambda: predict(fit, {"a": X, "b": X}).log_prob(Y[:, None]), r"\(5, 1\)"),
        (lambda: predict(LINE, X), "takes a Fit"),
        (lambda: fit.interval(95), "mass"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
