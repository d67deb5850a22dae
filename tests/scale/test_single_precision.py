"""What a TPU would run: float32 alone gives the float64 answer to 0.05 standard errors, or says that it cannot."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from estimation.test_nist import EXACT, LINEAR, NONLINEAR, load
from support import LINE, LOGISTIC, X, Y

import mapml
from mapml import Model, likelihoods
from mapml.objective.tracing import trace
from mapml.posterior import kernel
from mapml.results.form import flatten

pytestmark = pytest.mark.usefixtures("quick_compilation")

RANDOM = np.random.default_rng(0)
INPUTS, NOISE = RANDOM.normal(size=(2000, 2)), RANDOM.normal(size=2000)
TARGETS = INPUTS @ [1, -1] + NOISE
BEYOND_FLOAT32 = EXACT | {"Bennett5", "Lanczos2", "Lanczos3", "MGH10"}


def check(model, x, y, must_resolve=True):
    expected = mapml.fit_ml(model, x, y)
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = mapml.fit_ml(model, x, y, dtype=np.float32)
    if caught and not must_resolve:
        assert "float32" in str(caught[0].message)
        return
    assert fit.converged and not caught
    assert (abs(flatten(fit.params) - flatten(expected.params)) < 0.05 * expected.variances**0.5).all()
    np.testing.assert_allclose(flatten(fit.std_errors), flatten(expected.std_errors), rtol=0.01)
    assert abs(mapml.predict(fit, x).log_prob(y).sum() - expected.log_likelihood) < 0.05


@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0), (1e12, 0), (1, 1.7e9)])
def test_units_and_offsets(unit, offset):
    check(LINE, INPUTS * [unit, 1] + offset, TARGETS)
    check(LINE, INPUTS, TARGETS * unit + offset)
    check(LOGISTIC, INPUTS * [unit, 1] + offset, TARGETS > 0)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*LINEAR, *NONLINEAR])
def test_nist(name):
    x, y, certified = load("lls" if name in LINEAR else "nls", name)
    model = Model(LINEAR[name], likelihoods.gaussian()) if name in LINEAR else None
    init = {"b": certified[:, 1]}
    model = model or Model(lambda p, x: NONLINEAR[name](p["b"], x), likelihoods.gaussian(), init=init)
    check(model, x, y, must_resolve=name not in BEYOND_FLOAT32)


@pytest.mark.slow
def test_sums_over_millions_of_rows():
    x = 5 + RANDOM.normal(size=(3_000_000, 2))
    check(LINE.replace(likelihood=likelihoods.student_t()), x, x @ [1, -1] + RANDOM.normal(size=len(x)))


@pytest.mark.parametrize(
    "estimator", [mapml.fit_map, mapml.fit_laplace, pytest.param(mapml.sample_posterior, marks=pytest.mark.slow)]
)
def test_timestamps_that_a_custom_function_centres_too_late_are_reported(estimator):
    model = Model(lambda p, t: p["a"] * (t - 1.7e9) + p["b"], likelihoods.gaussian(), init={"a": 0.0, "b": 0.0})
    seconds = np.linspace(0, 1e4, len(NOISE))
    with pytest.warns(mapml.FitWarning, match="float32 cannot resolve"):
        assert not estimator(model, 1.7e9 + seconds, seconds / 100 + NOISE, dtype=np.float32).converged


def test_a_flat_direction_is_still_found():
    with pytest.warns(mapml.FitWarning, match="do not determine"):
        assert (
            mapml.fit_ml(LINE, INPUTS[:, :1] * [1, 3], TARGETS, dtype=np.float32).status == mapml.Status.NOT_IDENTIFIED
        )


def lowered_for_tpu(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=["tpu"])(*arguments).mlir_module()
    assert "f64" not in text and "lapack" not in text and "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "stablehlo.dot_general" in line)
    return text


@pytest.mark.parametrize("model", [LOGISTIC.replace(prior={"coef": dist.Normal(0, 1)}), LINE], ids=["logistic", "line"])
def test_fitting_and_predicting_lower_for_a_tpu(model):
    def fitted(x, y):
        fit = mapml.fit_map(model, x, y)
        return fit.std_errors, fit.status, mapml.predict(fit, x).mean

    assert "while" in lowered_for_tpu(fitted, np.float32(INPUTS), np.float32(TARGETS > 0))


def test_a_trace_made_for_the_cpu_is_not_reused_for_a_tpu():
    model = LINE.replace(function=mapml.functions.mlp(2))
    x, params = np.float32(INPUTS), mapml.init_params(model, INPUTS, TARGETS)
    with mapml.arrays.precision(np.float32):
        trace("function", model.function, params, x)

    def outputs(params, x):
        with mapml.arrays.precision():
            return trace("function", model.function, params, x)(params, x)

    assert "dot_general" in lowered_for_tpu(outputs, params, x)


def test_sampling_lowers_for_a_tpu(monkeypatch):
    def lowered(*arguments):
        with mapml.arrays.precision(np.float32):
            assert "while" in lowered_for_tpu(leg, *arguments)
        raise StopIteration

    leg = kernel.leg
    monkeypatch.setattr(kernel, "leg", lowered)
    monkeypatch.setattr(mapml.arrays, "backends", lambda: {"cpu", "tpu"})
    with pytest.raises(StopIteration):
        mapml.sample_posterior(LOGISTIC, INPUTS, TARGETS > 0, dtype=np.float32)


@pytest.mark.parametrize("metric", ["l1", "l2"])
def test_neighbours_lower_for_a_tpu_and_run_under_jit(metric):
    def voted(train, queries):
        votes = mapml.neighbors.classify(train, TARGETS > 0, queries, 3, metric)
        return votes.indices, votes.labels

    train, queries = np.float32(INPUTS), jnp.column_stack([X, Y]) / 3
    assert "top_k" in lowered_for_tpu(voted, train, queries).replace("topk", "top_k")
    np.testing.assert_equal(jax.device_get(jax.jit(voted)(train, queries)), voted(train, queries))
