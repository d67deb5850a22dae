"""Batches, paths, cross-validation, tuning and the bootstrap, against single fits, peers and closed forms."""

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.optimize
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.linear_model import LogisticRegression, lasso_path
from support import LINE, LOGISTIC, X, Y, flat, reference

import mapml
from mapml import FitWarning, InputError, Model, Status, fit_map, fit_ml, functions, likelihoods, plots
from mapml.results.form import flatten

pytestmark = pytest.mark.usefixtures("quick_compilation")
RANDOM = np.random.default_rng(0)
TABLE = RANDOM.normal(size=(30, 8)) + RANDOM.normal(0, 5, 8)
SIGNAL = TABLE[:, :3] @ [2, -1, 0.5] + RANDOM.normal(size=30)
LABELS = np.where(SIGNAL + RANDOM.logistic(size=30) > np.median(SIGNAL), "yes", "no")
TIMES = np.linspace(0, 10, 40)
PEAK = Model(
    lambda p, x: p["b"][0] * jnp.exp(-0.5 * ((x - p["b"][1]) / p["b"][2]) ** 2),
    likelihoods.gaussian(),
    init={"b": [2, 4.5, 1.5]},
)
PEAKS = 3 * np.exp(-0.5 * (TIMES - RANDOM.uniform(3.5, 6.5, (300, 1))) ** 2) + RANDOM.normal(0, 0.1, (300, 40))


def penalised(kind, scale=1.0, likelihood=None, **options):
    return Model(functions.linear(**options), likelihood or likelihoods.gaussian(1), {"coef": kind(0, scale)})


def assert_same_fit(member, single):
    assert member.status == single.status
    assert_array_equal(flatten(member.params) == 0, flatten(single.params) == 0)
    assert_allclose(flatten(member.params), flatten(single.params), rtol=1e-7, atol=1e-8)
    assert_allclose([member.log_likelihood, member.log_prior], [single.log_likelihood, single.log_prior], atol=1e-7)
    if member.covariance is not None:
        assert_allclose(flatten(member.std_errors), flatten(single.std_errors), rtol=1e-5)


def test_a_batch_equals_single_fits_and_compiles_once(compilations):
    fits = mapml.fit_batch(PEAK, TIMES, PEAKS)
    for i in range(0, 300, 10):
        assert_same_fit(fits[i], single := fit_ml(PEAK, TIMES, PEAKS[i]))
    assert_allclose([fits.aic[i], *fits.interval()[0]["b"][i]], [single.aic, *single.interval()[0]["b"]], rtol=1e-6)
    assert_allclose(mapml.predict(fits[i], TIMES).mean, mapml.predict(single, TIMES).mean, atol=1e-7)
    assert "300 CONVERGED" in repr(fits)
    compilations.clear()
    assert_allclose(mapml.fit_batch(PEAK, TIMES, PEAKS[:7]).params["b"], fits.params["b"][:7])
    assert not compilations


def test_a_failed_member_has_its_own_status():
    x, labels = np.arange(6.0), np.array([list("abaabb"), list("aaabbb"), list("babbab"), list("aaaaaa")])
    with pytest.warns(FitWarning, match=r"2 of 4 data sets.*\(1, 3\).*separates") as caught:
        fits = mapml.fit_batch(LOGISTIC, x, labels, weights=[1, 2, 1, 1, 0, 1])
    assert len(caught) == 1
    assert_array_equal(fits.status, [Status.CONVERGED, Status.NO_OPTIMUM, Status.CONVERGED, Status.NO_OPTIMUM])
    assert_same_fit(fits[2], fit_ml(LOGISTIC, x, labels[2], weights=[1, 2, 1, 1, 0, 1]))
    assert_array_equal(mapml.predict(fits[1], x).labels, labels[1])


@pytest.mark.parametrize("noise", [likelihoods.gaussian(), likelihoods.student_t()], ids=["gaussian", "student_t"])
@pytest.mark.slow
def test_a_batch_under_a_prior_finds_the_same_modes(noise):
    model, ys = penalised(dist.Normal, 0.4, noise), np.outer([1, 3, 30], X) + [[0], [100], [-5]] + 0.1 * Y
    for member, y in zip(mapml.fit_batch(model, X, ys), ys, strict=True):
        assert_same_fit(member, fit_map(model, X, y))


@pytest.mark.parametrize(
    ("kind", "likelihood", "y", "std_errors"),
    [
        (dist.Laplace, likelihoods.gaussian(1), SIGNAL, None),
        (dist.Laplace, likelihoods.gaussian(), SIGNAL, None),
        (dist.Laplace, likelihoods.bernoulli(), LABELS, None),
        (dist.Normal, likelihoods.bernoulli(), LABELS, None),
        (dist.Normal, likelihoods.bernoulli(), LABELS, False),
    ],
)
def test_a_path_equals_single_fits(kind, likelihood, y, std_errors):
    scales = [0.3, 0.01, 5, 0.1, 1]
    path = mapml.fit_path(penalised(kind, 1, likelihood), TABLE, y, "coef", scales, std_errors=std_errors)
    for member, scale in zip(path, scales, strict=True):
        assert_same_fit(member, single := fit_map(penalised(kind, scale, likelihood), TABLE, y))
        assert member.model.prior["coef"].scale == scale
    assert_allclose(mapml.predict(member, TABLE).mean, mapml.predict(single, TABLE).mean, atol=1e-7)


def test_members_that_need_the_careful_solver_keep_their_own_prior_and_rows():
    twice, model = (
        TABLE[:, [0, 0, 1]],
        penalised(dist.Laplace).replace(constraints={"coef": dist.constraints.nonnegative}),
    )
    with pytest.warns(FitWarning, match="do not determine"):
        path = mapml.fit_path(model, twice, SIGNAL, "coef", [0.1, 10])
        refits = mapml.bootstrap(model, twice, SIGNAL, draws=2)
    once = mapml.fit_path(model, twice[:, 1:], SIGNAL, "coef", [0.1, 10])
    assert_allclose(path.params["coef"][:, :2].sum(axis=1), once.params["coef"][:, 0], rtol=1e-6)
    once = mapml.bootstrap(model, twice[:, 1:], SIGNAL, draws=2)
    assert_allclose(refits.draws["intercept"], once.draws["intercept"], rtol=1e-6)


@pytest.mark.parametrize("count", [3, 40])
def test_a_wide_lasso_path_matches_scikit_learn(count):
    random = np.random.default_rng(count)
    x = random.normal(size=(30, 1200)) + random.normal(size=(30, 1))
    x, y = x - x.mean(axis=0), x[:, :5].sum(axis=1) + random.normal(size=30)
    penalties = abs(y @ x).max() / 30 * np.geomspace(1.001, 0.01, count)
    path = mapml.fit_path(penalised(dist.Laplace), x + 100, y, "coef", 1 / (30 * penalties))
    expected = lasso_path(x, y - y.mean(), alphas=penalties, tol=1e-13, max_iter=10**6)[1].T
    assert path.converged.all() and path.std_errors is None
    assert_array_equal(path.params["coef"] == 0, expected == 0)
    assert_allclose(path.params["coef"], expected, atol=1e-7)


def test_cross_validation_standardises_on_the_training_rows_alone():
    folds, scales = np.arange(30) % 3, [0.1, 1, 10]
    models = {s: penalised(dist.Normal, s, likelihoods.bernoulli(), standardize=True) for s in scales}
    found = mapml.cross_validate(models, TABLE, LABELS, folds)
    for scale in scales:
        for fold in range(3):
            x = (TABLE - TABLE[folds != fold].mean(axis=0)) / TABLE[folds != fold].std(axis=0)
            peer = LogisticRegression(alpha=scale**-2, solver="newton-cholesky", tol=1e-13)
            peer.fit(x[folds != fold], LABELS[folds != fold])
            expected = peer.predict_log_proba(x)[np.arange(30), (LABELS == "yes") * 1]
            assert_allclose(found.log_density[scale][folds == fold], expected[folds == fold], atol=1e-5)
        assert_allclose(found.error[scale], stats.sem(found.log_density[scale]))
    assert found.best == max(scales, key=lambda scale: found.log_density[scale].mean())
    pairs = [(folds != fold, np.flatnonzero(folds == fold)) for fold in range(3)]
    assert_allclose(mapml.cross_validate(models, TABLE, LABELS, iter(pairs)).mean[1], found.mean[1])
    counted = mapml.cross_validate(models, TABLE, LABELS, 3)
    assert np.isfinite(counted.log_density[1]).all() and "(best)" in repr(counted)


def test_leave_one_out_has_its_closed_form():
    known = Model(functions.linear(), likelihoods.gaussian(1))
    influence = sm.OLS(Y, sm.add_constant(X)).fit().get_influence()
    found = mapml.cross_validate({"line": known}, X, Y, 5, fit_ml)
    assert_allclose(found.log_density["line"], stats.norm.logpdf(influence.resid_press))
    found = mapml.cross_validate(known, X, Y, 5, mapml.fit_laplace)
    expected = stats.norm.logpdf(influence.resid_press, 0, (1 - influence.hat_matrix_diag) ** -0.5)
    assert_allclose(found.log_density["model"], expected, atol=0.02)


def test_unequal_folds_share_one_program(compilations):
    mapml.cross_validate(PEAK, TIMES, PEAKS[0], [(np.arange(10, 40), np.arange(10))])
    compilations.clear()
    pairs = [(np.arange(first, 40), np.arange(first - 10, first - extra)) for extra, first in enumerate([10, 11, 12])]
    found = mapml.cross_validate(PEAK, TIMES, PEAKS[0], pairs)
    assert not compilations
    assert np.isnan(found.log_density["model"][10:]).all()
    last = [mapml.predict(fit_ml(PEAK, TIMES[a], PEAKS[0, a]), TIMES[:10]).log_prob(PEAKS[0, :10])[9] for a, _ in pairs]
    assert_allclose(found.log_density["model"][9], np.mean(last))


def test_noise_that_varies_predicts_the_crash_test_better():
    table = pd.read_csv(reference("classic/mcycle.csv"))
    centres, spacing = np.linspace(0, 60, 12, retstep=True)
    bumps = functions.basis(lambda x: np.exp(-0.5 * ((x[:, None] - centres) / spacing) ** 2))
    models = {
        "constant": Model(bumps, likelihoods.gaussian(), {"coef": dist.Normal(0, 100)}),
        "varying": Model(bumps, likelihoods.heteroscedastic(), {"coef": dist.Normal(0, np.array([[100, 1]]))}),
    }
    found = mapml.cross_validate(models, table["times"], table["accel"], np.arange(len(table)) % 5)
    assert_allclose([found.mean["constant"], found.mean["varying"]], [-4.5982, -4.3041], atol=5e-5)
    assert found.best == "varying"


def test_noise_that_varies_by_group_has_each_groups_deviation_or_no_optimum():
    model = Model(functions.linear(), likelihoods.heteroscedastic())
    group, y = np.arange(30) % 2, 1e6 + 1e3 * SIGNAL
    prediction = mapml.predict(fit_ml(model, group, y), [0, 1])
    assert_allclose([prediction.mean, prediction.std], [[y[::2].mean(), y[1::2].mean()], [y[::2].std(), y[1::2].std()]])
    with pytest.warns(FitWarning, match="No optimum"):
        assert fit_ml(model, np.arange(30) == 3, y).status == Status.NO_OPTIMUM


@pytest.mark.parametrize("unit", [1e-7, 1, 1e5])
def test_the_evidence_is_maximised_in_any_units(unit):
    def minus_log_evidence(log_scale):
        # A flat intercept is integrated out by keeping only contrasts of the rows.
        contrasts = scipy.linalg.helmert(30)
        covariance = np.eye(29) + np.exp(2 * log_scale) * contrasts @ TABLE @ TABLE.T @ contrasts.T
        return -stats.multivariate_normal.logpdf(contrasts @ SIGNAL, cov=covariance)

    expected = np.exp(scipy.optimize.minimize_scalar(minus_log_evidence).x)
    tuned = mapml.tune_prior(penalised(dist.Normal), TABLE * unit, SIGNAL, "coef")
    assert_allclose(tuned.prior["coef"].scale * unit, expected, rtol=1e-3)


def test_tuning_by_cross_validation_finds_the_top_of_the_curve():
    folds, lasso = np.arange(30) % 3, penalised(dist.Laplace)
    tuned = mapml.tune_prior(lasso, TABLE * 1e4, SIGNAL, "coef", "cv", folds=folds)
    models = {scale: penalised(dist.Laplace, scale) for scale in np.geomspace(1e-7, 1e-2, 51)}
    found = mapml.cross_validate(models | {"tuned": tuned}, TABLE * 1e4, SIGNAL, folds)
    assert found.behind["tuned"][0] < 0.005
    with pytest.warns(FitWarning, match="no sign of 'coef'"):
        mapml.tune_prior(penalised(dist.Normal), X, [1, -1, 0, -1, 1], "coef")


@pytest.mark.slow
def test_the_bootstrap_gives_the_sandwich_errors():
    random = np.random.default_rng(1)
    x = random.normal(size=300) + 2000
    y = 2 * x + random.normal(size=300) * (0.2 + abs(x - 2000))
    refits, peer = mapml.bootstrap(LINE, x, y, draws=2000), sm.OLS(y, sm.add_constant(x)).fit(cov_type="HC1")
    assert refits.converged and refits.draws["coef"].shape == (1, 2000, 1) and "2000 refits" in repr(refits)
    assert_allclose(flat(refits.std), peer.bse, rtol=0.06)
    assert_allclose(mapml.predict(refits, [2003], noise=False).std, peer.get_prediction([1, 2003]).se_mean, rtol=0.06)
    assert_array_equal(mapml.bootstrap(LINE, x, y, draws=5).draws["coef"][0], refits.draws["coef"][0, :5])


def test_the_bootstrap_of_a_lasso_and_of_a_fit_that_can_fail():
    refits = mapml.bootstrap(penalised(dist.Laplace, 0.1), TABLE, SIGNAL, draws=40)
    assert (refits.draws["coef"][..., 0] > 0).all() and (refits.draws["coef"][..., 3:] == 0).mean() > 0.7
    with pytest.warns(FitWarning, match="of 20 refits did not converge"):
        refits = mapml.bootstrap(LOGISTIC, np.arange(6.0), [0, 1, 0, 0, 1, 1], draws=20)
    assert not refits.converged and Status.NO_OPTIMUM in refits.status and Status.CONVERGED in refits.status


def test_information_criteria():
    fit, peer = fit_ml(LINE, X, Y), sm.OLS(Y, sm.add_constant(X)).fit()
    assert_allclose([fit.aic, fit.bic], [peer.aic + 2, peer.bic + np.log(5)])  # statsmodels does not count sigma
    assert_allclose(fit_ml(LINE, X, Y, weights=[2] * 5).bic, fit_ml(LINE, np.tile(X, 2), np.tile(Y, 2)).bic)
    assert fit_map(LINE, X, Y).aic is None


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: mapml.fit_batch(LINE, X, Y), r"shape \(data sets, 5\)"),
        (lambda: mapml.fit_batch(LINE, X, np.ones((5, 3))), r"has shape \(5, 3\)"),
        (lambda: mapml.fit_batch(LINE, X, [Y, [1, 2, np.nan, 4, 5]]), r"ys\[1\].*NaN at row 2"),
        (lambda: mapml.fit_path(LINE, X, Y, "coef", [1]), "no prior on 'coef'"),
        (lambda: mapml.fit_path(penalised(dist.Normal), X, Y, "coeff", [1]), "Did you mean 'coef'"),
        (lambda: mapml.fit_path(penalised(dist.Normal), X, Y, "coef", [1, 0]), "positive"),
        (lambda: mapml.fit_path(penalised(dist.Uniform), X, Y, "coef", [1]), "Uniform, which has no scale"),
        (lambda: mapml.cross_validate([LINE], X, Y), "dict of mapml.Model"),
        (lambda: mapml.cross_validate(LINE, X, Y, 6), "too few for 6 folds"),
        (lambda: mapml.cross_validate(LINE, X, Y, [0, 1]), "2 labels"),
        (lambda: mapml.cross_validate(LINE, X, Y, [0, 1, np.nan, 1, 0]), "folds has a missing label at row 2"),
        (lambda: mapml.cross_validate(LINE, X, Y, [([0, 1, 2], [2, 3])]), "trains on row 2 and holds it out"),
        (lambda: mapml.cross_validate(LINE, X, Y, [([0, 1, 2], [5])]), "from 0 to 4"),
        (lambda: mapml.tune_prior(penalised(dist.Laplace), X, Y, "coef"), 'by="cv"'),
        (lambda: mapml.tune_prior(penalised(dist.Normal), X, Y, "coef", "aic"), "by must be"),
        (lambda: mapml.bootstrap(LINE, X, Y, draws=0), "draws"),
    ],
)
def test_bad_input_is_named(call, match):
    with pytest.raises(InputError, match=match):
        call()


def test_the_plots_show_the_numbers_and_keep_text_plain():
    scales, x = [1, 0.01, 0.1], {"$a$": TABLE[:, 0], "_b": TABLE[:, 1]}
    path = mapml.fit_path(penalised(dist.Laplace), x, SIGNAL, "coef", scales)
    axes = plots.coefficient_paths(path, scales)
    assert_allclose(axes.lines[1].get_ydata(), path.params["coef"][[1, 2, 0], 0])
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [r"coef[\$a\$]", "coef[_b]"]
    found = mapml.cross_validate({r"$\bad$": penalised(dist.Laplace), "ridge": penalised(dist.Laplace, 0.1)}, x, SIGNAL)
    axes = plots.validation_curve(found)
    assert_allclose(np.array(axes.lines[0].get_ydata(), float), list(found.mean.values()))
    axes.figure.canvas.draw()
    plt.close("all")
