import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from support import COUNTS, LINE, LOGISTIC, X, Y

from mapml import FitWarning, Model, functions, likelihoods, predict, sample_posterior
from mapml.objective.problem import Problem
from mapml.posterior import chains

KNOWN_NOISE = LINE.replace(likelihood=likelihoods.gaussian(1))


def assert_follows(draws, distribution):
    """Every decile and both tails, to about four Monte Carlo errors."""
    levels = np.array([0.025, *np.arange(1, 10) / 10, 0.975])
    found = (draws.ravel()[:, None] < distribution.ppf(levels)).mean(axis=0)
    assert (abs(found - levels) < 4 * np.sqrt(levels * (1 - levels) / (draws.size / 3))).all()


def test_gamma_poisson():
    posterior = sample_posterior(COUNTS, None, [0, 1, 1], draws=25_000)
    assert posterior.draws["rate"].shape == (4, 25_000)
    assert_follows(posterior.draws["rate"], stats.gamma(4, scale=0.25))
    assert_allclose([end["rate"] for end in posterior.interval(0.95)], [0.272, 2.192], rtol=0.05)


def test_regression_with_unknown_noise_has_student_t_marginals():
    x = np.arange(12.0)
    y = x + np.sin(7 * x)
    posterior, line = sample_posterior(LINE, x, y, draws=4000), stats.linregress(x, y)
    squares = np.sum((y - line.intercept - line.slope * x) ** 2)
    assert_follows(posterior.draws["coef"], stats.t(9, line.slope, line.stderr * np.sqrt(10 / 9)))
    assert_follows(posterior.draws["sigma"] ** 2, stats.invgamma(4.5, scale=squares / 2))


@pytest.mark.slow
def test_dirichlet_and_weights():
    model = Model(lambda p, x: p["share"], lambda p, f, x: dist.Categorical(f), {"share": dist.Dirichlet(np.ones(3))})
    posterior = sample_posterior(model, None, [0, 1, 2], weights=[1, 0, 6])
    assert_follows(posterior.draws["share"][..., 1], stats.beta(1, 9))


@pytest.mark.slow
def test_a_kinked_prior():
    prior = {"a": dist.Laplace(np.zeros(3), 1e-3)}
    posterior = sample_posterior(Model(lambda p, x: p["a"].sum(), likelihoods.gaussian(10), prior), None, [0.5])
    assert posterior.converged
    assert_follows(posterior.draws["a"], stats.laplace(0, 1e-3))


def test_years_cost_three_gradients_a_draw():
    x = np.arange(2000, 2021)
    posterior = sample_posterior(KNOWN_NOISE, x, 0.5 * (x - 2010) + (-1.0) ** x)
    assert_allclose([posterior.mean["coef"][0], posterior.std["coef"][0]], [0.5, 0.036037], atol=2e-3)
    assert posterior.gradients_per_draw <= 3
    assert posterior.ess["coef"] > 3000


@pytest.mark.parametrize("unit", [1, 1e-6])
@pytest.mark.slow
def test_a_hierarchy_with_no_mode(unit):
    """The group means are well measured, so the centred form mixes although its density has no maximum."""
    y = unit * np.random.default_rng(0).normal(0, 5, 20)
    prior = {"mean": lambda p: dist.Normal(np.zeros(20), p["tau"]), "tau": dist.HalfCauchy(10 * unit)}
    posterior = sample_posterior(Model(lambda p, x: p["mean"], likelihoods.gaussian(unit), prior), None, y)
    tau = unit * np.linspace(1, 20, 2000)
    density = np.exp(stats.norm(0, np.hypot(tau, unit)).logpdf(y[:, None]).sum(0)) * stats.cauchy(0, 10 * unit).pdf(tau)
    assert posterior.converged
    assert_allclose(posterior.mean["tau"], tau @ density / density.sum(), rtol=0.015)


@pytest.mark.slow
def test_over_a_thousand_parameters():
    scale = np.geomspace(1e-3, 1e3, 1100)
    model = Model(lambda p, x: p["a"], lambda p, f, x: dist.Normal(f, x), {"a": dist.Normal(0, scale)})
    posterior = sample_posterior(model, scale, 2 * scale, draws=300)
    assert_follows(posterior.draws["a"][..., ::10] / scale[::10], stats.norm(1, 0.5**0.5))


def calibration_p_value(runs):
    """Simulation-based calibration: the rank of the truth among the draws is uniform if they are right."""
    model = LINE.replace(
        prior={"coef": dist.Normal(0, 1), "intercept": dist.Normal(0, 1), "sigma": dist.LogNormal(0, 0.8)}
    )
    random, ranks = np.random.default_rng(0), []
    for key in range(runs):
        truth = {"coef": random.normal(), "intercept": random.normal(), "sigma": random.lognormal(0, 0.8)}
        y = truth["intercept"] + truth["coef"] * X[:3] + truth["sigma"] * random.normal(size=3)
        draws = sample_posterior(model, X[:3], y, key=key, draws=250, chains=2).draws
        ranks.append([np.mean(draws[name] < value) for name, value in truth.items()])
    return min(stats.kstest(column, "uniform").pvalue for column in np.transpose(ranks))


@pytest.mark.filterwarnings("ignore::mapml.FitWarning")  # short chains on three rows are sometimes flagged
@pytest.mark.slow
def test_calibration_passes_and_fails_without_the_jacobian(monkeypatch):
    assert calibration_p_value(500) > 0.01
    monkeypatch.setattr(Problem, "over_coordinates", lambda problem: problem)
    assert calibration_p_value(150) < 1e-4


SUM = Model(lambda p, x: p["a"] + p["b"], likelihoods.gaussian(1), init={"a": 0, "b": 0})
FUNNEL = Model(
    lambda p, x: p["mean"],
    likelihoods.gaussian(15),
    {"mean": lambda p: dist.Normal(np.zeros(5), p["tau"]), "tau": dist.HalfCauchy(5)},
)

SWAPPABLE = Model(
    lambda p, x: p["mean"],
    lambda p, f, x: dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), dist.Normal(f, 2)),
    {"mean": dist.Normal(np.full(2, 15), 20)},
)


@pytest.mark.parametrize(
    ("model", "x", "y", "message"),
    [
        (SUM, None, Y, "improper.*along a, b"),
        (LOGISTIC, X, X > 2, r"improper.*coef\[0\]"),
        (LINE, X, 2 * X, "improper.*fit exactly"),
        (LINE, X[:3], Y[:3], "diverged|did not mix"),  # flat in sigma, with one degree of freedom: improper
        (SUM.replace(function=lambda p, x: 9 * p["a"] ** 2, init={"a": 1}), None, Y, "did not mix in a.*several modes"),
        (SWAPPABLE, None, np.r_[Y, Y + 30], "did not mix in mean"),
        (FUNNEL, None, Y, "diverged|did not mix"),
    ],
)
def test_what_is_not_converged(model, x, y, message):
    with pytest.warns(FitWarning, match=message) as caught:
        posterior = sample_posterior(model, x, y)
    assert len(caught) == 1
    assert not posterior.converged
    assert "NOT converged" in str(posterior)
    assert predict(posterior, x).mean.size


def test_a_ring_has_no_curvature_but_is_proper():
    model = Model(lambda p, x: jnp.linalg.norm(p["a"]), likelihoods.gaussian(0.2), init={"a": [1, 1]})
    posterior = sample_posterior(model, None, [1.0], draws=3000)
    assert posterior.converged
    assert_allclose(posterior.mean["a"], 0, atol=0.1)


def test_a_key_fixes_the_draws_however_the_run_is_cut_up(monkeypatch):
    draws = sample_posterior(COUNTS, None, [0, 1, 1], key=3).draws["rate"]
    monkeypatch.setattr(chains, "_SECONDS_PER_LEG", 1e-3)
    assert_array_equal(sample_posterior(COUNTS, None, [0, 1, 1], key=jax.random.key(3)).draws["rate"], draws)
    assert not np.isin(sample_posterior(COUNTS, None, [0, 1, 1], key=4).draws["rate"], draws).any()


def test_it_compiles_once_and_regression_ignores_the_row_count(compilations):
    def run(rows, scale, key):
        x = np.random.default_rng(key).normal(size=(rows, 3))
        model = LINE.replace(function=functions.linear(columns=[0, 1]), prior={"coef": dist.Normal(0, scale)})
        return sample_posterior(model, x, x.sum(axis=1), key=key, warmup=100 + key)

    run(50, 1, 0)
    compilations.clear()
    assert run(200_000, 2.5, 1).converged
    assert not compilations


@pytest.mark.parametrize("options", [{"warmup": 0}, {"chains": 1}, {"dtype": np.float32}, {"progress": True}])
def test_options(options):
    posterior = sample_posterior(KNOWN_NOISE.replace(fixed={"intercept": 1}), X, Y, **options)
    assert posterior.converged
    assert_follows(posterior.draws["coef"], stats.norm(X @ (Y - 1) / 30, 30**-0.5))
    assert np.isnan(posterior.r_hat["intercept"])
