"""Rows on several virtual devices give the answers of rows on the host, and stay where they are."""

import json
import os
import re
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from scale import in_two_processes
from scipy.spatial.distance import cdist
from support import LINE, LOGISTIC, ROOT, flat

import mapml
from mapml import Model, devices, functions, likelihoods
from mapml.estimation import search
from mapml.results.form import flatten

pytestmark = pytest.mark.usefixtures("quick_compilation", "never_gathered")

ROWS, RANDOM = 6000, np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 3)).astype(np.float32)
Y = (X @ [1, -1, 0.5] + RANDOM.normal(size=ROWS)).astype(np.float32)
SIGNS, THIRDS = np.where(Y > 0, 1, -1).astype(np.int32), np.digitize(Y, [-1, 1]).astype(np.int32)
PRIOR = {"coef": dist.Normal(0, 1)}
LAYERS = {"kernels": dist.Normal(0, 1), "biases": dist.Normal(0, 1)}


def sharded(tree, mesh=None, spec=("rows",)):
    mesh = mesh or jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu")[:4])
    return jax.tree.map(lambda a: jax.device_put(a, NamedSharding(mesh, PartitionSpec(*spec[: a.ndim]))), tree)


@pytest.fixture
def never_gathered(monkeypatch):
    fetch = devices.Shards.rows

    def only_a_sample(self, positions):
        rows = fetch(self, positions)
        assert len(rows) <= 2048
        return rows

    monkeypatch.setattr(devices.Shards, "whole", lambda self: pytest.fail("the rows were gathered"))
    monkeypatch.setattr(devices.Shards, "rows", only_a_sample)


def test_logistic_regression_matches_statsmodels_with_rows_that_do_not_divide():
    x, y, weights = mapml.shard_rows(X[:5998].astype(float) + 1e9, SIGNS[:5998])
    assert len(x) == ROWS and len(x.sharding.device_set) == jax.device_count()
    fit, peer = mapml.fit_ml(LOGISTIC, x, y, weights=weights), sm.Logit(Y[:5998] > 0, sm.add_constant(X[:5998])).fit()
    assert fit.converged and fit.rows == 5998 and fit.model.likelihood.classes == (-1, 1)
    np.testing.assert_allclose(fit.params["coef"], peer.params[1:], rtol=1e-6)
    np.testing.assert_allclose(fit.std_errors["coef"], peer.bse[1:], rtol=1e-6)
    np.testing.assert_allclose(mapml.predict(fit, x).probs[:5998, 1], peer.predict(), atol=1e-6)


def test_a_step_exchanges_only_sums(monkeypatch):
    leg, programs = search._newton_leg, []
    monkeypatch.setattr(search, "_newton_leg", lambda *a: programs.append(a) or leg(*a))
    mapml.fit_map(LOGISTIC.replace(prior=PRIOR), *sharded((X, SIGNS)))
    with mapml.arrays.precision():
        text = leg.plain.lower(*programs[0]).compile().as_text()
    assert set(re.findall(r" (all-\w+|collective-\w+|all-to-all)(?:-start)?\(", text)) == {"all-reduce"}


def test_the_posteriors_of_a_line_match_their_closed_form():
    model, design = Model(functions.linear(), likelihoods.gaussian(1.0)), sm.add_constant(X.astype(float))
    mean, sds = np.linalg.lstsq(design, Y)[0], np.diag(np.linalg.inv(design.T @ design)) ** 0.5
    posterior = mapml.fit_laplace(model, *sharded((X, Y)))
    np.testing.assert_allclose([flat(posterior.mean), flat(posterior.std)], [mean, sds], rtol=1e-3)
    found, expected = mapml.predict(posterior, sharded(X)), mapml.predict(posterior, X)
    np.testing.assert_allclose(found.interval(0.9), expected.interval(0.9), atol=1e-6)
    np.testing.assert_allclose(found.log_prob(sharded(Y)), expected.log_prob(Y))
    np.testing.assert_allclose(found.std, expected.std)


def curve(params, x):
    return params["a"] * jnp.tanh(x["u"]) + params["b"][x["group"]]


CASES = {
    "softmax": (Model(functions.polynomial(2), likelihoods.categorical(), PRIOR), X, THIRDS),
    "basis": (Model(functions.basis(jnp.sin), likelihoods.poisson(), PRIOR), X, THIRDS),
    "lasso": (
        Model(functions.linear(standardize=True), likelihoods.bernoulli(), {"coef": dist.Laplace(0, 0.003)}),
        X,
        SIGNS,
    ),
    "median": (Model(functions.linear(columns=["u"]), likelihoods.laplace()), {"u": X[:, 0], "v": X[:, 1]}, Y),
    "custom": (
        Model(curve, likelihoods.student_t(), init={"a": 1.0, "b": np.zeros(2)}),
        {"u": X[:, 0], "group": (X[:, 1] > 0).astype(np.int32)},
        Y,
    ),
    "coupled rows": (Model(lambda p, x: p["a"] * (x - x.mean()), likelihoods.gaussian(), init={"a": 1.0}), X[:, 0], Y),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_fit_is_that_of_the_host(case):
    model, x, y = CASES[case]
    fit, expected = mapml.fit_map(model, *sharded((x, y))), mapml.fit_map(model, x, y)
    assert fit.converged
    np.testing.assert_allclose(flatten(fit.params), flatten(expected.params), atol=1e-6)
    np.testing.assert_allclose(fit.variances, expected.variances, rtol=1e-4)
    np.testing.assert_allclose(mapml.predict(fit, sharded(x)).mean, mapml.predict(fit, x).mean, atol=1e-12)


@pytest.mark.slow
def test_many_rows_and_many_parameters():
    x = RANDOM.normal(size=(120_000, 2)).astype(np.float32)
    y = x[:, 0] + RANDOM.logistic(size=len(x)) > 0
    fit, peer = mapml.fit_ml(LOGISTIC, *sharded((x, y))), sm.Logit(y, sm.add_constant(x)).fit()
    assert abs((flat(fit.params) - peer.params) / peer.bse).max() < 0.02
    wide = Model(functions.linear(), likelihoods.categorical(), PRIOR), RANDOM.random((ROWS, 400), np.float32), THIRDS
    fit, expected = mapml.fit_map(wide[0], *sharded(wide[1:])), mapml.fit_map(*wide)
    assert fit.converged
    assert fit.log_likelihood + fit.log_prior == pytest.approx(expected.log_likelihood + expected.log_prior, abs=0.06)


@pytest.mark.slow
def test_a_network_trains_and_predicts():
    model = Model(functions.mlp([4]), likelihoods.gaussian(), LAYERS)
    fit, expected = mapml.fit_map(model, *sharded((X, Y)), epochs=3), mapml.fit_map(model, X, Y, epochs=3)
    np.testing.assert_allclose(flatten(fit.params), flatten(expected.params), atol=1e-4)
    posterior = mapml.fit_laplace(model, *sharded((X, Y)), fit=fit, draws=100)
    np.testing.assert_allclose(mapml.predict(posterior, sharded(X)).std, mapml.predict(posterior, X).std, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", ["a device that is not the default", "rows and columns", "replicated", "y on the host"]
)
def test_other_layouts(layout):
    grid, x = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("rows", "columns")), X[:, :2]
    rows = {
        "a device that is not the default": lambda: jax.device_put((x, SIGNS), jax.devices("cpu")[2]),
        "rows and columns": lambda: sharded((x, SIGNS), grid, ("rows", "columns")),
        "replicated": lambda: sharded((x, SIGNS), grid, ()),
        "y on the host": lambda: (sharded(x), np.where(SIGNS > 0, "yes", "no")),
    }[layout]()
    fit, peer = mapml.fit_ml(LOGISTIC, *rows), sm.Logit(Y > 0, sm.add_constant(x.astype(float))).fit()
    np.testing.assert_allclose(flat(fit.params), peer.params, rtol=1e-7)
    np.testing.assert_allclose(mapml.predict(fit, rows[0]).mean, peer.predict(), atol=1e-8)


@pytest.mark.slow
def test_inside_the_users_own_mesh_and_jit():
    mesh, expected = jax.make_mesh((4,), ("rows",)), flat(mapml.fit_ml(LOGISTIC, X, Y > 0).params)
    with jax.set_mesh(mesh):
        fit = mapml.fit_ml(LOGISTIC, *sharded((X, Y > 0), mesh))
        assert mapml.predict(fit, sharded(X, mesh)).labels.shape == (ROWS,)
    np.testing.assert_allclose(flat(fit.params), expected, rtol=1e-7)

    @jax.jit
    def fitted(x, y):
        return (fit := mapml.fit_ml(LOGISTIC, x, y)).params, mapml.predict(fit, x).mean

    for own in (mesh, Mesh(mesh.devices, mesh.axis_names)):
        params, mean = fitted(*sharded((X, Y > 0), own))
        np.testing.assert_allclose(flat(params), expected, atol=1e-4)
        assert not mean.sharding.is_fully_replicated


@pytest.mark.slow
def test_single_precision_centres_wide_rows_on_their_devices_and_takes_bfloat16():
    x, y, _ = mapml.shard_rows(X.astype(float) + 1e9, SIGNS)
    fit, peer = mapml.fit_ml(LOGISTIC, x, y, dtype=np.float32), sm.Logit(Y > 0, sm.add_constant(X)).fit()
    assert abs((fit.params["coef"] - peer.params[1:]) / peer.bse[1:]).max() < 0.05
    coarse = jnp.asarray(X, jnp.bfloat16)
    expected = np.linalg.lstsq(sm.add_constant(np.asarray(coarse, float)), Y)[0]
    np.testing.assert_allclose(flat(mapml.fit_ml(LINE, *sharded((coarse, Y))).params), expected, atol=1e-9)


def test_bad_rows_are_named():
    x, counts = X.copy(), THIRDS.copy()
    x[4321, 2], counts[5000] = np.nan, -1
    with pytest.raises(mapml.InputError, match="NaN at row 4321, column 2"):
        mapml.fit_ml(LINE, *sharded((x, Y)))
    with pytest.raises(mapml.InputError, match="-1 at row 5000"):
        mapml.fit_ml(LINE.replace(likelihood=likelihoods.poisson()), *sharded((X, counts)))
    with pytest.raises(mapml.InputError, match="6000 rows but y has 5999"):
        mapml.fit_ml(LINE, sharded(X), Y[1:])
    with pytest.raises(mapml.InputError, match="equally many rows"):
        mapml.shard_rows(X, Y[1:])


@pytest.mark.parametrize("metric", ["l1", "l2"])
def test_neighbours_are_exact_with_ties_and_an_offset(metric):
    train, queries = 1e9 + RANDOM.integers(0, 9, (1200, 5)), 1e9 + 8 * RANDOM.random((30, 5))
    train[600:900] = train[0]  # more copies than there are candidates
    queries[0] = train[0]
    expected = cdist(queries - 1e9, train - 1e9, "cityblock" if metric == "l1" else "euclidean")
    for some in (slice(None), slice(1, None)):
        distances, indices = mapml.neighbors.search(mapml.shard_rows(train)[0], queries[some], 3, metric)
        np.testing.assert_allclose(distances, np.sort(expected[some])[:, :3], rtol=1e-12)
        np.testing.assert_array_equal(indices, np.argsort(expected[some], kind="stable")[:, :3])


@pytest.mark.slow
def test_two_processes_that_load_only_their_own_rows(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.syspath_prepend(ROOT / "examples")
    from sharded_rows import load

    command = [sys.executable, ROOT / "examples" / "sharded_rows.py", "--quick"]
    output = subprocess.run(command, capture_output=True, text=True, timeout=400, check=True).stdout
    assert "4 devices in 2 process" in output
    found = {name: np.array(rest.split(), float) for name, rest in re.findall(r"^(\w+) +([-\d. ]+)$", output, re.M)}
    x, y = map(np.concatenate, zip(load(0, 1000), load(1, 1000), strict=True))
    peer = sm.Logit(y, sm.add_constant(x)).fit()
    np.testing.assert_allclose(found["ML"], peer.params[1:], atol=1e-6)
    for name in ("MAP", "Laplace", "NUTS"):
        assert abs((found[name] - peer.params[1:]) / peer.bse[1:]).max() < 0.25
    assert float(output.split()[-1]) == pytest.approx(np.mean(((peer.predict() > 0.5) == y)[:1001]), abs=0.005)


@pytest.mark.slow
def test_processes_with_different_hash_seeds_agree_with_one():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, in_two_processes.__file__, f"127.0.0.1:{probe.getsockname()[1]}"]
    settings = [os.environ | {"PYTHONHASHSEED": seed, "JAX_PLATFORMS": "cpu"} for seed in "12"]
    workers = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, env=env) for i, env in enumerate(settings)]
    try:
        outputs = [json.loads(worker.communicate(timeout=200)[0].splitlines()[-1]) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    x, y = in_two_processes.X, in_two_processes.Y
    for found, own in zip(outputs, np.split(x, 2), strict=True):
        for name, expected in in_two_processes.results(x, y, own).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4, err_msg=name)
