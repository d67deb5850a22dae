"""What must not change when the data are rearranged, and fast paths against the general one. Data are simulated."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import flat

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, predict

pytestmark = pytest.mark.usefixtures("quick_compilation")
LIKELIHOODS = {
    "gaussian": likelihoods.gaussian(),
    "student_t": likelihoods.student_t(),
    "bernoulli": likelihoods.bernoulli(),
    "categorical": likelihoods.categorical(),
    "poisson": likelihoods.poisson(),
}
EACH = pytest.mark.parametrize(("kind", "seed"), [(kind, seed) for kind in LIKELIHOODS for seed in range(4)])


def simulated(kind, seed, rows=120):
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, 3)) @ (np.eye(3) + 0.3 * random.normal(size=(3, 3)))
    signal = x @ random.normal(0, 0.5, (3, 3))
    y = {
        "gaussian": signal[:, 0] + random.normal(size=rows),
        "student_t": signal[:, 0] + random.standard_t(3, size=rows),
        "bernoulli": signal[:, 0] + random.logistic(size=rows) > 0,
        "categorical": (signal + random.gumbel(size=(rows, 3))).argmax(axis=1),
        "poisson": random.poisson(np.exp(signal[:, 0])),
    }[kind]
    return Model(functions.linear(), LIKELIHOODS[kind]), x, y, random


def assert_same(fit, expected, rtol=1e-7):
    assert fit.status == expected.status == Status.CONVERGED
    assert_allclose(flat(fit.params), flat(expected.params), rtol=rtol, atol=1e-10)
    assert_allclose(flat(fit.std_errors), flat(expected.std_errors), rtol=10 * rtol)
    assert_allclose(fit.log_likelihood, expected.log_likelihood, rtol=rtol)


@EACH
def test_shifting_and_rescaling_columns(kind, seed):
    model, x, y, random = simulated(kind, seed)
    scale = 10 ** random.uniform(-9, 9, 3)
    moved = scale * (x + 10 ** random.uniform(0, 6, 3))
    fit, expected = fit_ml(model, moved, y), fit_ml(model, x, y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["coef"].T * scale, expected.params["coef"].T, rtol=1e-6)
    assert_allclose(fit.std_errors["coef"].T * scale, expected.std_errors["coef"].T, rtol=1e-6)
    assert_allclose(predict(fit, moved).mean, predict(expected, x).mean, atol=1e-7)


@pytest.mark.parametrize("kind", ["gaussian", "student_t"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_shifting_and_rescaling_targets(kind, scale, offset):
    model, x, y, _ = simulated(kind, 0)
    fit, expected = fit_ml(model, x, scale * y + offset), fit_ml(model, x, y)
    assert fit.status == Status.CONVERGED
    for name in ("coef", "sigma"):
        assert_allclose(fit.params[name] / scale, expected.params[name], rtol=1e-5)


@EACH
def test_reordering_rows(kind, seed):
    model, x, y, random = simulated(kind, seed)
    order = random.permutation(len(y))
    assert_same(fit_ml(model, x[order], y[order]), fit_ml(model, x, y))


@EACH
@pytest.mark.parametrize("estimator", [fit_ml, fit_map])
def test_weights_are_repeats(kind, seed, estimator):
    model, x, y, random = simulated(kind, seed)
    model = model.replace(function=functions.linear(standardize=True), prior={"coef": dist.Normal(0, 0.3)})
    counts = random.multinomial(len(y), np.ones(len(y)) / len(y))
    assert_same(estimator(model, x, y, weights=counts), estimator(model, x.repeat(counts, 0), y.repeat(counts)))


@EACH
@pytest.mark.parametrize("estimator", [fit_ml, fit_map])
@pytest.mark.slow
def test_linear_shortcuts_agree_with_the_general_path(kind, seed, estimator):
    model, x, y, _ = simulated(kind, seed)
    model = model.replace(prior={"coef": dist.StudentT(5, 0, 0.5)})
    shape = (3,) if kind == "categorical" else ()
    init = {"coef": np.zeros((3, *shape)), "intercept": np.zeros(shape)}
    hidden = model.replace(function=lambda p, x: x @ p["coef"] + p["intercept"], init=init)
    assert_same(estimator(model, x + 5, y), estimator(hidden, x + 5, y))


@pytest.mark.parametrize("domain", [None, (-3, 4)])
def test_polynomial_coordinates_agree_with_plain_monomials(domain):
    _, x, y, _ = simulated("gaussian", 0)
    a, b = x[:, :2].T if domain is None else (x[:, :2].T - 0.5) / 3.5
    model = Model(functions.polynomial(2, domain=domain), likelihoods.gaussian(), {"coef": dist.Normal(0.1, 0.2)})
    plain = fit_map(model.replace(function=functions.linear()), np.stack([a, b, a * a, a * b, b * b], axis=1), y)
    assert_same(fit_map(model, x[:, :2], y), plain)


@pytest.mark.parametrize("kind", LIKELIHOODS)
@pytest.mark.slow
def test_sampled_and_blocked_rows_agree_with_whole_rows(kind):
    model, x, y, random = simulated(kind, 1, rows=110_003)
    order, weights = np.argsort(y), random.integers(1, 4, len(y))
    x, y = x[order], y[order]
    shape = (3,) if kind == "categorical" else ()
    init = {"coef": np.zeros((3, *shape)), "intercept": np.zeros(shape)}
    # Reversing the rows twice changes nothing, but leaves no proof that they may be split.
    whole = model.replace(function=lambda p, x: (x[::-1] @ p["coef"])[::-1] + p["intercept"], init=init)
    expected = fit_ml(whole, x, y, weights=weights, tolerance=1e-12)
    for split in (model, whole.replace(function=lambda p, x: x @ p["coef"] + p["intercept"])):
        fit = fit_ml(split, x, y, weights=weights)
        assert fit.status == Status.CONVERGED
        assert (abs(flat(fit.params) - flat(expected.params)) < 0.01 * flat(expected.std_errors)).all()
        assert_allclose(flat(fit.std_errors), flat(expected.std_errors), rtol=1e-3)
        assert_allclose(fit.log_likelihood, expected.log_likelihood, rtol=0, atol=1e-3)


def test_a_rare_separated_group_is_found_among_many_rows():
    model, x, y, _ = simulated("bernoulli", 0, rows=110_003)
    x[:, 2], y[[5, 70_000, 90_000]] = 0, True
    x[[5, 70_000, 90_000], 2] = 1
    with pytest.warns(UserWarning, match=r"as coef\[2\] run"):
        assert fit_ml(model, x, y).status == Status.NO_OPTIMUM


def test_a_narrow_peak_that_a_sample_would_miss():
    x = np.arange(200_000.0)
    y = 5 * np.exp(-0.5 * ((x - 70_001) / 2) ** 2) + np.random.default_rng(0).normal(0, 0.01, len(x))
    peak = lambda p, x: p["b"][0] * jnp.exp(-0.5 * ((x - p["b"][1]) / p["b"][2]) ** 2)  # noqa: E731
    fit = fit_ml(Model(peak, likelihoods.gaussian(), init={"b": [3, 70_000, 3]}), x, y)
    assert fit.converged
    assert_allclose(abs(fit.params["b"]), [5, 70_001, 2], atol=0.03)


@pytest.mark.parametrize("columns", [3, 90])
@pytest.mark.parametrize("closeness", [1, 1e-7])
def test_ridge_by_its_closed_form_or_refined(columns, closeness):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(300, columns)), random.normal(size=300)
    x[:, 1] = x[:, 0] + closeness * x[:, 1]
    fit = fit_map(Model(functions.linear(False), likelihoods.gaussian(1), {"coef": dist.Normal(0, 1e7)}), x, y)
    inverse = np.linalg.pinv(np.vstack([x, 1e-7 * np.eye(columns)]))
    assert (fit.steps == 1) == (closeness == 1)
    assert_allclose(fit.params["coef"], inverse[:, :300] @ y, rtol=1e-13 / closeness, atol=1e-13 / closeness)
    assert_allclose(fit.std_errors["coef"], np.linalg.norm(inverse, axis=1), rtol=1e-13 / closeness)
    assert_allclose(fit.log_likelihood, -np.sum((y - x @ fit.params["coef"]) ** 2) / 2 - 150 * np.log(2 * np.pi))
