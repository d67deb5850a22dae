"""Functions as scientists write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from numpy.testing import assert_allclose
from support import LINE, X, Y

from mapml import InputError, Model, Status, fit_ml, likelihoods, predict
from mapml.objective.independence import is_rowwise


@pytest.mark.parametrize(
    ("function", "truth"),
    [
        (lambda b, x: 1 / (1 + (x / b[0]) ** b[1]), [3.0, 0.7]),
        (lambda b, x: b[0] + jnp.sqrt(b[1] * x), [2.0, 5.0]),
        (jax.jit(lambda b, x: (b[0] * x) ** b[1]), [2.0, 1.5]),
    ],
)
def test_a_root_or_power_of_a_zero_row(function, truth):
    x = np.arange(8.0)
    with jax.enable_x64():
        y = np.asarray(function(jnp.array(truth), x)) + 1e-7 * (-1) ** x
    fit = fit_ml(Model(lambda p, x: function(p["b"], x), likelihoods.gaussian(), init={"b": [1, 1]}), x, y)
    assert fit.status == Status.CONVERGED
    assert_allclose(fit.params["b"], truth, rtol=1e-5)


def test_a_where_that_hides_a_nan():
    function = lambda p, x: jnp.where(x > 0, jnp.log(p["a"] * x), 0)  # noqa: E731
    fit = fit_ml(Model(function, likelihoods.gaussian(), init={"a": 1}), X, Y)
    assert_allclose(np.log(fit.params["a"]), np.mean(Y[1:] - np.log(X[1:])), rtol=1e-6)


@pytest.mark.slow
def test_an_ode_solver_as_the_function():
    y = 4 * np.exp(-0.6 * X) + 0.01 * (-1) ** X
    model = Model(lambda p, t: p["a"] * jnp.exp(-p["k"] * t), likelihoods.gaussian(), init={"a": 3, "k": 1})
    solved = model.replace(function=lambda p, t: odeint(lambda y, t, k: -k * y, p["a"], t, p["k"]))
    fit, expected = fit_ml(solved, X, y), fit_ml(model, X, y)
    assert fit.status == Status.CONVERGED
    assert_allclose([fit.params["k"], fit.std_errors["k"]], [expected.params["k"], expected.std_errors["k"]], rtol=1e-4)


def test_a_jitted_function_is_seen_through():
    model = Model(jax.jit(lambda p, x: p["a"] * x + p["b"]), likelihoods.gaussian(), init={"a": 0, "b": 0})
    assert_allclose(fit_ml(model, X, Y).std_errors["a"], fit_ml(LINE, X, Y).std_errors["coef"][0])


def test_an_edited_derivative_rule_is_never_stale():
    def model(slope):
        double = jax.custom_jvp(lambda a: 2 * a)
        double.defjvps(lambda tangent, value, a: slope * tangent)
        return Model(lambda p, x: double(p["a"]), likelihoods.gaussian(1), init={"a": 1.5})

    errors = [fit_ml(model(slope), None, Y).std_errors["a"] for slope in (2.0, 4.0)]
    assert_allclose(errors, np.array([1 / 2, 1 / 4]) / np.sqrt(5))


def test_integers_index_groups_and_are_otherwise_floats():
    x = {"group": np.array([0, 0, 1, 1, 1], np.uint8), "shade": np.array([10, 200, 20, 100, 250], np.uint8)}
    function = lambda p, x: p["level"][x["group"]] + p["slope"] * (x["shade"] - 128) ** 2  # noqa: E731
    model = Model(function, likelihoods.gaussian(), init={"level": [0, 0], "slope": 0})
    y = np.array([1, 5])[x["group"]] + 0.5 * (x["shade"] - 128.0) ** 2
    assert_allclose(predict(fit := fit_ml(model, x, y), x).mean, y)
    assert_allclose(fit.params["level"], [1, 5])
    from_one = x | {"group": x["group"] + 1}
    for call in (lambda: fit_ml(model, from_one, y), lambda: predict(fit, from_one)):
        with pytest.raises(InputError, match="index 2 is out of bounds"):
            call()


def test_outputs_may_be_a_tree():
    model = Model(
        lambda p, x: {"mean": p["mean"][x], "spread": jnp.exp(p["log_spread"][x])},
        lambda p, f, x: dist.Normal(f["mean"], f["spread"]),
        init={"mean": [0, 0], "log_spread": [0, 0]},
    )
    prediction = predict(fit_ml(model, [0, 0, 1, 1, 1], Y), [0, 1])
    assert_allclose([prediction.mean, prediction.std], [[2, 11 / 3], [1, Y[2:].std()]])


def test_rows_as_one_joint_event():
    covariance = 0.5 ** abs(X[:, None] - X)
    model = Model(lambda p, x: p["a"] * x, lambda p, f, x: dist.MultivariateNormal(f, covariance), init={"a": 0})
    whitened = np.linalg.solve(covariance, X)
    assert_allclose(fit_ml(model, X, Y).params["a"], whitened @ Y / (whitened @ X))
    with pytest.raises(InputError, match="joint"):
        fit_ml(model, X, Y, weights=np.ones(5))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda w, x: jnp.tanh(x @ w), True),
        (lambda w, x: jnp.where(x[:, 0] > 0, jax.nn.softplus(x[:, -1]), jnp.linalg.norm(x * w, axis=1)), True),
        (lambda w, x: jnp.stack([x[:, 1], jnp.ones_like(x[:, 0])], axis=1).reshape(-1, 2) @ w, True),
        (lambda w, x: w[(x[:, 0] > 0).astype(int)], True),
        (lambda w, x: jax.vmap(lambda row: jnp.dot(row, w))(x), True),
        (lambda w, x: (x - x.mean(axis=0)) @ w, False),
        (lambda w, x: jnp.cumsum(x @ w), False),
        (lambda w, x: (x - x[0]) @ w, False),
        (lambda w, x: jnp.roll(x @ w, 1), False),
        (lambda w, x: x @ w / len(x), False),
        (lambda w, x: x @ w / x.shape[0], False),
        (lambda w, x: x @ w + jnp.arange(x.shape[0]), False),
        (lambda w, x: x @ w + np.arange(50), False),
        (lambda w, x: w @ x.reshape(2, -1), False),
        (lambda w, x: (x @ w)[x[:, 0].astype(int)], False),
        (lambda w, x: jnp.sort(x @ w), False),
        (lambda w, x: (x @ x.T).sum(axis=1) * w[0], False),
    ],
)
def test_rows_are_split_only_on_proof(function, expected):
    assert is_rowwise(lambda p, x: function(p["w"], x), 50, {"w": np.ones(2)}, np.ones((50, 2))) == expected
