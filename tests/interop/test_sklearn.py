import pickle

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from support import LINE

import mapml
from mapml import InputError, Model, functions, likelihoods
from mapml.interop import Classifier, Regressor

pytestmark = pytest.mark.usefixtures("quick_compilation")

PRIOR = {"coef": dist.Normal(0, 1)}
RIDGE = Model(functions.linear(), likelihoods.gaussian(1), PRIOR)
LOGISTIC, SOFTMAX = (RIDGE.replace(likelihood=each()) for each in (likelihoods.bernoulli, likelihoods.categorical))
_random = np.random.default_rng(0)
X = _random.normal(size=(30, 3))
Y = X @ [0.5, 0, 0.2] + _random.normal(size=30)
LABELS, WEIGHTS = np.where(Y > 0, "up", "down"), _random.integers(0, 4, 30)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mapml.FitWarning")  # Some checks fit one row, or give a class no weight.
@pytest.mark.parametrize("estimator", [Regressor(RIDGE), Classifier(SOFTMAX)], ids=["ridge", "softmax"])
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator, on_skip=None)
    # That one skips itself unless SciPy's array API is switched on for the whole process.
    assert {r["check_name"] for r in results if r["status"] != "passed"} <= {"check_array_api_input"}


def test_a_search_over_the_prior_in_a_pipeline_is_that_over_ridge():
    def search(estimator, name, values):
        pipeline = make_pipeline(StandardScaler(), estimator)
        grid = {f"{pipeline.steps[1][0]}__{name}": values}
        return GridSearchCV(pipeline, grid, cv=3, error_score="raise").fit(X, Y)

    scales = [0.03, 0.3, 3]
    peer, priors = search(Ridge(), "alpha", [s**-2 for s in scales]), [{"coef": dist.Normal(0, s)} for s in scales]
    for name, values in [
        ("prior_scale", scales),
        ("prior", priors),
        ("model", [RIDGE.replace(prior=p) for p in priors]),
    ]:
        found = search(Regressor(RIDGE), name, values)
        assert_allclose(found.cv_results_["mean_test_score"], peer.cv_results_["mean_test_score"])
        assert_allclose(found.predict(X), peer.predict(X))


@pytest.mark.parametrize(
    "likelihood",
    [likelihoods.bernoulli(), likelihoods.bernoulli(["up", "down"]), lambda p, f, x: dist.Bernoulli(logits=f)],
    ids=["ready", "reversed", "custom"],
)
def test_a_classifier_is_logistic_regression(likelihood):
    found = Classifier(LOGISTIC.replace(likelihood=likelihood)).fit(X, LABELS, sample_weight=WEIGHTS)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, LABELS, sample_weight=WEIGHTS)
    assert_array_equal(found.classes_, peer.classes_)
    assert_array_equal(found.predict(X), peer.predict(X))
    assert_allclose(found.predict_proba(X), peer.predict_proba(X), rtol=1e-6)
    assert_allclose([*found.coef_[0], *found.intercept_], [*peer.coef_[0], *peer.intercept_], rtol=1e-6)
    assert_allclose(found.log_density(X, LABELS), peer.predict_log_proba(X)[range(30), 1 * (Y > 0)].mean(), rtol=1e-6)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_frames_keep_their_names_through_clone_and_pickle(frame):
    x = frame({"a": X[:, 0], "b": X[:, 1], "way": LABELS})
    found = pickle.loads(pickle.dumps(clone(Regressor(RIDGE)).fit(x, Y)))
    peer = Ridge().fit(coded := np.column_stack([X[:, :2], Y > 0]), Y)
    assert (found.result_.names[2], found.feature_names_in_.tolist()) == ("coef[way[up]]", ["a", "b", "way"])
    assert_allclose(found.predict(x[["way", "b", "a"]]), peer.predict(coded))
    with pytest.warns(UserWarning, match="feature names"):
        assert_allclose(found.predict(x.to_numpy()), peer.predict(coded))
    search = GridSearchCV(found, {"prior_scale": [0.01, 1]}, cv=2, scoring=Regressor.log_density).fit(x, Y)
    assert search.best_params_ == {"prior_scale": 1}


def test_coefficients_are_in_the_units_of_x_and_a_posterior_gives_spread():
    model = RIDGE.replace(function=functions.linear(standardize=True))
    found = Regressor(model, "laplace", options={"draws": 200}).fit(5 * X + 3, Y)
    mean, std = found.predict(5 * X + 3, return_std=True)
    assert_allclose(mean, (5 * X + 3) @ found.coef_ + found.intercept_)
    assert (std > 1).all()


def test_misuse_is_named():
    for estimator, y, message in [
        (Regressor(LOGISTIC), Y > 0, "interop.Classifier"),
        (Classifier(LINE), LABELS, "interop.Regressor"),
        (Classifier(LOGISTIC), np.arange(30) % 3, "binary.*categorical"),
        (Regressor(LINE, "mle"), Y, "ml, map, laplace, nuts"),
        (Regressor(LINE, prior_scale=2), Y, "coef"),
        (Regressor(LINE), pd.Series(Y)[::-1], "indexes"),
        (Regressor(mapml.fit_ml), Y, "mapml.Model"),
    ]:
        with pytest.raises(InputError, match=message):
            estimator.fit(pd.DataFrame(X), y)
