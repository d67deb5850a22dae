"""Compilation, staleness, precision, and use under the caller's jit and vmap."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from support import LINE, LOGISTIC, X, Y, flat

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods, predict


@pytest.mark.parametrize("custom", [False, True])
@pytest.mark.parametrize("rows", [50, 120_000])
def test_new_values_and_prior_scales_compile_nothing(compilations, custom, rows):
    def fit_and_predict(seed, scale):
        random = np.random.default_rng(seed)
        x = random.normal(size=3 * rows + seed)[seed:].reshape(rows, 3)  # at a new alignment in memory
        captured = random.normal(size=3)
        function = (lambda p, x: jnp.tanh(x + captured) @ p["coef"]) if custom else functions.linear()
        model = Model(function, likelihoods.student_t(3 + seed), {"coef": dist.Normal(np.zeros(3), scale)})
        return predict(fit_map(model, x, x[:, 0] + random.normal(size=rows)), x[:4]).mean

    fit_and_predict(0, 1)
    assert compilations
    compilations.clear()
    fit_and_predict(1, 2.5)
    fit_and_predict(2, np.float32(0.3))
    assert not compilations


def test_ready_parts_share_a_program_between_nearby_lengths(compilations):
    x = np.random.default_rng(0).normal(size=96)
    fit_ml(LOGISTIC, x[:70], np.arange(70) % 2)
    compilations.clear()
    assert fit_ml(LOGISTIC, x, np.arange(96) % 2).converged
    assert not compilations


def test_edited_globals_are_never_stale():
    settings = {"gain": 1.0, "table": np.ones(5), "bend": jnp.positive}
    function = lambda p, x: p["a"] * settings["gain"] * settings["table"] * settings["bend"](x)  # noqa: E731
    model = Model(function, likelihoods.gaussian(), init={"a": 1})
    for change in ({}, {"gain": 1.0000001}, {"table": X + 1}, {"bend": jnp.square}, {"bend": jnp.sqrt}):
        settings.update(change)
        feature = settings["gain"] * settings["table"] * np.asarray(getattr(np, settings["bend"].__name__)(X))
        assert_allclose(fit_ml(model, X, Y).params["a"], feature @ Y / (feature @ feature), rtol=1e-12)
    settings["table"][:] *= 2
    assert_allclose(fit_ml(model, X, Y).params["a"], feature @ Y / (feature @ feature) / 2, rtol=1e-12)


@pytest.mark.slow
def test_under_jit_with_the_model_as_an_argument():
    model = LINE.replace(prior={"coef": dist.Normal(0, 0.5)})

    @jax.jit
    def run(model, x, y):
        fit = fit_map(model, x, y)
        return fit, fit.interval(0.9), predict(fit, x).interval(0.9)

    (fit, interval, band), expected = run(model, X, Y), fit_map(model, X, Y)
    assert fit.status.dtype == jnp.int32
    assert fit.params["coef"].dtype == jnp.float32
    assert fit.converged
    assert_allclose(flat(fit.params), flat(expected.params), rtol=1e-4)
    assert_allclose(flat(interval[0]), flat(expected.interval(0.9)[0]), rtol=1e-3)
    assert_allclose(band, predict(expected, X).interval(0.9), rtol=1e-4)
    assert "CONVERGED" in str(fit)


def test_under_vmap_each_member_has_its_own_status():
    x = np.array([-3.0, -2, -1, 1, 2, 3])
    ys = np.array([[0, 1, 0, 1, 0, 1], [0, 0, 0, 1, 1, 1], [0, 0, 1, 0, 1, 1], [0, 0, 2, 0, 1, 1]])
    fits = jax.jit(jax.vmap(lambda y: fit_ml(LOGISTIC, x, y)))(ys)
    assert list(fits.status) == [Status.CONVERGED, Status.NO_OPTIMUM, Status.CONVERGED, Status.STALLED]
    assert_allclose(fits.params["coef"][2], fit_ml(LOGISTIC, x, ys[2]).params["coef"], rtol=1e-4)
    assert_allclose(fits.std_errors["coef"][2], fit_ml(LOGISTIC, x, ys[2]).std_errors["coef"], rtol=1e-3)
    assert "2 CONVERGED" in str(fits)


@pytest.mark.slow
def test_a_custom_function_with_restarts_under_vmap():
    x, rates = np.arange(41) / 4, jnp.array([1.0, 3.0])

    def fit_to(rate):
        model = Model(lambda p, x: jnp.sin(p["w"] * x), likelihoods.gaussian(0.1), {"w": dist.Uniform(0, 4)})
        return fit_map(model, x, jnp.sin(rate * x), restarts=12).params["w"]

    assert_allclose(jax.vmap(fit_to)(rates), rates, rtol=1e-5)


def test_results_are_numpy_in_the_precision_asked_for():
    assert type(fit_ml(LINE, jnp.asarray(X), jnp.asarray(Y)).params["coef"]) is np.ndarray
    assert fit_ml(LINE, X.astype(np.float32), Y).params["coef"].dtype == np.float64
    fit = fit_ml(LINE, X + 1.7e9, Y, dtype=np.float32)
    assert fit.params["coef"].dtype == np.float32
    assert_allclose([*fit.params["coef"], *fit.std_errors["coef"]], [0.8, 0.346410], rtol=1e-4)
    assert_allclose(predict(fit, X + 1.7e9).mean, 1.4 + 0.8 * X, rtol=1e-5)


def test_no_global_setting_changes():
    script = """
import sys, warnings, jax, numpy, numpyro, optax, scipy.linalg, scipy.sparse, scipy.special
def settings():
    validation = numpyro.distributions.Distribution._validate_args
    return dict(jax.config.values), list(warnings.filters), numpy.geterr(), validation
before = settings()
import mapml
model = mapml.Model(mapml.functions.linear(), mapml.likelihoods.gaussian())
mapml.predict(mapml.fit_ml(model, [0, 1, 2], [0, 2, 1]), [3]).mean
assert settings() == before and "matplotlib" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_arrays_that_the_caller_also_uses_in_float32():
    times, x = 1.7e9 + X, X + 1e-9
    theirs = jax.jit(lambda a: a * times + x)
    theirs(1.0)
    model = Model(
        lambda p, x: p["a"] * (times - 1.7e9 + 0 * x) + p["b"] * times, likelihoods.gaussian(), init={"a": 0, "b": 0}
    )
    prediction = predict(fit_ml(model, x, y := 2 * X + times), x)
    assert_allclose(prediction.mean, y, rtol=1e-14)
    assert_allclose(theirs(1.0), times, rtol=1e-6)


@pytest.mark.parametrize("first", [130, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("is_ready", [True, False])
def test_rows_that_arrive_one_at_a_time_compile_nothing_new(first, is_ready, compilations):
    x = np.random.default_rng(0).normal(size=(first + 10, 1))
    y = x[:, 0] + np.cos(np.arange(len(x)))
    init = {"coef": np.zeros(1), "intercept": 0.0}
    model = (
        LINE
        if is_ready
        else Model(lambda p, x: x @ p["coef"] + p["intercept"], lambda p, f, x: dist.Normal(f, 1.0), init=init)
    )
    for rows in range(first, len(x)):
        fit = fit_ml(model, x[:rows], y[:rows])
        line = np.polyfit(x[:rows, 0], y[:rows], 1)
        np.testing.assert_allclose(predict(fit, x[:rows]).mean, np.polyval(line, x[:rows, 0]), atol=1e-9)
        if rows == first:
            compilations.clear()
    assert not compilations


def test_rows_are_not_added_to_a_function_that_counts_them():
    def fitted(function):
        return fit_ml(Model(function, likelihoods.gaussian(1), init={"a": 0.0}), X, Y).params["a"]

    assert fitted(lambda p, x: p["a"] * x / 5) == pytest.approx(5 * X @ Y / (X @ X))
    assert fitted(lambda p, x: p["a"] * x / x.shape[0]) == pytest.approx(5 * X @ Y / (X @ X))
    assert fitted(lambda p, x: p["a"] * (x - x.mean())) == pytest.approx(0.8)
