"""A memory-mapped file gives the answers of an array in memory, and is never copied."""

import re
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from support import LINE, LOGISTIC, ROOT, flat

import mapml
from mapml import Model, functions, likelihoods, memory
from mapml.lazy import Lazy
from mapml.results.form import flatten

ROWS = 300_000
pytestmark = pytest.mark.usefixtures("quick_compilation")


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Three inputs, a measurement and a label."""
    random, path = np.random.default_rng(0), tmp_path_factory.mktemp("rows") / "table.npy"
    x = random.normal(size=(ROWS, 3))
    y = x @ [1, -1, 0.5] + random.logistic(size=ROWS)
    np.save(path, np.column_stack([x, y, y > 0]))
    return np.load(path, mmap_mode="r")


@pytest.fixture
def never_copied(monkeypatch):
    whole = Lazy.whole

    def only_from_memory(self):
        assert not mapml.arrays.is_distant(self.source) and self.function, "a file was read whole"
        return whole(self)

    monkeypatch.setattr(Lazy, "whole", only_from_memory)


def test_least_squares_and_its_predictions_match_statsmodels(table, never_copied):
    fit, peer = mapml.fit_ml(LINE, table[:, :3], table[:, 3]), sm.OLS(table[:, 3], sm.add_constant(table[:, :3])).fit()
    np.testing.assert_allclose([flat(fit.params), flat(fit.std_errors)], [peer.params, peer.bse], rtol=1e-9)
    prediction = mapml.predict(fit, table[:, :3])
    np.testing.assert_allclose(prediction.mean, peer.predict(), atol=1e-10)
    assert prediction.log_prob(table[:, 3]).sum() == pytest.approx(peer.llf)


def test_logistic_regression_matches_statsmodels(table, never_copied):
    fit = mapml.fit_ml(LOGISTIC, table[:, :3], table[:, 4])
    peer = sm.Logit(table[:, 4], sm.add_constant(table[:, :3])).fit()
    assert fit.converged and abs((flat(fit.params) - peer.params) / peer.bse).max() < 0.01
    np.testing.assert_allclose(flat(fit.std_errors), peer.bse, rtol=1e-3)


def wave(params, x):
    return params["a"] * jnp.sin(params["b"] * x["u"]) - x["v"]


CASES = {
    "polynomial": Model(functions.polynomial(2, columns=["u"]), likelihoods.student_t()),
    "standardised": Model(functions.linear(standardize=True), likelihoods.gaussian(), {"coef": dist.Laplace(0, 1)}),
    "JAX basis": Model(functions.basis(lambda x: jnp.stack([x["u"], jnp.sin(x["v"])], 1)), likelihoods.student_t()),
    "NumPy basis": Model(functions.basis(lambda x: np.sin(x["u"])), likelihoods.gaussian(), rowwise=True),
    "custom": Model(wave, likelihoods.gaussian(), init={"a": 3.0, "b": 0.3}, fixed={"b": 0.3}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_fit_is_that_of_rows_in_memory(case, table, never_copied):
    rows = {"u": table[:, 0], "v": table[:, 1]}, table[:, 3], table[:, 4]
    fit = mapml.fit_map(CASES[case], *rows[:2], weights=rows[2])
    x, y, weights = {name: np.array(column) for name, column in rows[0].items()}, *map(np.array, rows[1:])
    expected = mapml.fit_map(CASES[case], x, y, weights=weights)
    assert fit.converged
    assert (abs(flatten(fit.params) - flatten(expected.params)) <= 0.02 * expected.variances**0.5).all()
    np.testing.assert_allclose(fit.variances, expected.variances, rtol=2e-3)
    np.testing.assert_allclose(mapml.predict(fit, rows[0]).mean, mapml.predict(fit, x).mean, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(("order", "dtype"), [("C", None), ("F", None), ("C", np.float32)])
def test_the_heap_stays_far_below_the_file(order, dtype, tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (600_000, 40), fortran_order=order == "F")
    x[:] = np.random.default_rng(0).random(x.shape)
    y = x[:, 0] + np.random.default_rng(1).logistic(size=len(x)) > 0
    mapml.fit_laplace(LOGISTIC, np.array(x[:999, :1]), y[:999], draws=20)  # imports what it needs
    tracemalloc.start()
    posterior = mapml.fit_laplace(LOGISTIC, x, y, dtype=dtype, draws=20)
    assert mapml.predict(posterior, x).mean.mean() == pytest.approx(y.mean(), abs=1e-3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert posterior.converged and peak < x.nbytes / 3


def test_pieces_of_a_prediction_agree_with_single_rows_and_have_their_own_noise(table):
    posterior = mapml.fit_laplace(LINE, np.array(table[:50, :3]), np.array(table[:50, 3]), draws=100)
    prediction, some = mapml.predict(posterior, table[:, :3]), [0, 170_000, ROWS - 1]
    assert prediction.mixture.shape[0] < ROWS
    np.testing.assert_allclose(prediction.std[some], mapml.predict(posterior, table[some, :3]).std)
    noise, size = prediction.sample(0)[0] - prediction.mean, prediction.mixture.shape[0]
    assert abs(np.corrcoef(noise[:5000], noise[ROWS - size :][:5000])[0, 1]) < 0.1


def test_a_bad_row_far_into_a_file_is_named(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", float, (ROWS, 2))
    x[250_000, 1] = np.inf
    with pytest.raises(mapml.InputError, match="infinite value at row 250000, column 1"):
        mapml.fit_ml(LINE, x, np.zeros(ROWS))
    x[250_000, 1] = 7
    with pytest.raises(mapml.InputError, match=r"7\.0 at row 250000"):
        mapml.fit_ml(LINE.replace(likelihood=likelihoods.bernoulli([0, 1])), x[:, 0], x[:, 1])


def test_features_that_would_fill_memory_are_streamed_or_refused(table, monkeypatch):
    x, y = np.array(table[:, :3]), np.array(table[:, 3])
    expected = mapml.fit_ml(model := LINE.replace(function=functions.polynomial(3)), x, y)
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    whole = Lazy.whole
    monkeypatch.setattr(Lazy, "whole", lambda self: whole(self) if self.ndim == 1 else pytest.fail("held whole"))
    np.testing.assert_allclose(flat(mapml.fit_ml(model, x, y).params), flat(expected.params), atol=1e-10)
    coupled = functions.basis(lambda x: (x[:, :1] - x.mean()) ** np.arange(1, 20))
    with pytest.raises(mapml.InputError, match="rowwise=True"):
        mapml.fit_ml(LINE.replace(function=coupled), table[:, :3], y)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the heap apart from mapped files")
def test_a_file_four_times_the_cap_on_the_heap():
    command = [sys.executable, ROOT / "examples" / "larger_than_memory.py"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "4.00 GB, with a heap capped at 1.00 GB" in output
    slope, error = map(float, re.search(r"logistic: CONVERGED, first slope (\S+) \+- (\S+),", output).groups())
    assert abs(slope + 0.3) < 3 * error < 0.01
