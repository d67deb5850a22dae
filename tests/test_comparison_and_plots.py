import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from support import LINE, LOGISTIC, X, Y

import mapml
from mapml import InputError, likelihoods, plots

NAME = r"_cost in $ per $\oops"  # a formula that does not parse, and a label that legends drop
MODEL = LINE.replace(likelihood=likelihoods.gaussian(1), prior={"coef": dist.Normal(0, 0.3)})


@pytest.fixture(scope="module")
def comparison():
    return mapml.compare(MODEL, {NAME: X}, Y, test=({NAME: X + 0.5}, Y))


@pytest.fixture(autouse=True)
def draw_and_close():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_scores_match_closed_forms(comparison):
    errors = Y - 1.4 - 0.8 * (X + 0.5)
    expected = [np.sqrt(np.mean(errors**2)), stats.norm.logpdf(errors).mean(), 1]
    assert_allclose(comparison.scores["ml"], expected)
    assert_allclose(comparison.scores["nuts"], comparison.scores["laplace"], atol=0.02)
    assert list(comparison.results) == ["ml", "map", "laplace", "nuts"]
    assert "0.8 ± 0.316" in str(comparison)
    assert "test log density" in comparison._repr_html_()


@pytest.mark.slow
def test_one_that_fails_is_shown_as_failed():
    labels = np.where(X > 2, "yes", "no")
    comparison = mapml.compare(LOGISTIC.replace(prior={"coef": dist.Laplace(0, 3)}), X, labels, test=(X, labels))
    verdicts = next(line for line in str(comparison).splitlines() if line.startswith("verdict"))
    assert verdicts.split() == ["verdict", "failed:", "NO_OPTIMUM", "converged", "failed", "converged"]
    assert comparison.results["laplace"] is None
    assert comparison.scores["nuts"].error == 0
    assert len(plots.predictions(comparison, X, labels).lines) == 3
    assert "not converged" in plots.intervals(comparison).get_legend().get_texts()[0].get_text()


def test_bad_input_is_raised_not_tabulated():
    with pytest.raises(InputError, match="In test: x has 4 rows"):
        mapml.compare(MODEL, X, Y, test=(X[:4], Y))
    with pytest.raises(InputError, match="nothing in the model reads it"):
        mapml.compare(MODEL.replace(init={"typo": 1}), X, Y)


def test_predictions_draw_each_estimator_on_the_given_axes(comparison):
    ax = plt.subplots()[1]
    assert plots.predictions(comparison, {NAME: X}, Y, ax=ax) is ax
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["ML", "MAP", "Laplace", "NUTS"]
    assert_allclose(ax.lines[0].get_ydata(), 1.4 + 0.8 * ax.lines[0].get_xdata())
    heights = ax.collections[1].get_paths()[0].vertices[:, 1]
    assert_allclose([heights.min(), heights.max()], [1.4 - 1.644854, 4.6 + 1.644854], rtol=1e-5)


def test_residuals(comparison):
    ax = plots.residuals({NAME: comparison.results["ml"]}, {NAME: X}, Y)
    assert_allclose(ax.collections[0].get_offsets()[:, 1], Y - 1.4 - 0.8 * X)
    assert ax.get_legend().get_texts()[0].get_text().startswith("_cost")


def test_intervals(comparison):
    ax = plots.intervals(comparison, ["coef"])
    assert_allclose(ax.collections[0].get_segments()[0][:, 0], stats.norm(0.8, 0.1**0.5).interval(0.95))
    with pytest.raises(InputError, match="no parameter 'slope'"):
        plots.intervals(comparison, ["slope"])


def test_contours_circle_the_marked_estimates(comparison):
    ax = plots.contours(MODEL, {NAME: X}, Y)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [
        "prior",
        "likelihood",
        "posterior",
        "ML",
        "MAP",
    ]
    for contours, mark, name in zip(ax.collections[1:], ax.lines, ("ml", "map"), strict=True):
        fit, inner = comparison.results[name], contours.get_paths()[-1].vertices
        assert_allclose(mark.get_xydata()[0], [fit.params["coef"][0], fit.params["intercept"]])
        assert_allclose(np.ptp(inner, axis=0) / 2, np.sqrt(np.diag(fit.covariance)), rtol=0.02)


def test_traces_and_progress(comparison):
    panels = plots.traces(comparison.results["nuts"])
    assert_allclose(panels[1].lines[2].get_ydata(), comparison.results["nuts"].draws["intercept"][2])
    fit = mapml.fit_map(LINE.replace(prior={"coef": dist.Normal(0, 1), "sigma": dist.HalfNormal(1)}), X, Y)
    assert_allclose(fit.history[-1], -fit.log_likelihood - fit.log_prior)
    assert len(plots.progress(fit).lines[0].get_ydata()) == fit.steps
