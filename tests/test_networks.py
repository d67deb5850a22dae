"""Ready networks, against the same arithmetic in NumPy."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.optimize
import scipy.stats
from numpy.testing import assert_allclose

import mapml
from mapml import InputError, Model, Status, fit_laplace, fit_map, init_params, likelihoods, predict
from mapml.functions import add, convnet, linear, mlp
from mapml.posterior.frame import posterior_problem
from mapml.posterior.networks import impropriety

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, 40)
Y = np.tanh(2 * X) + 0.2 * RANDOM.normal(size=40)
NEW = np.array([-5.0, 0.3, 4])
UNIT = dist.Normal(0, 1)
SMALL = Model(mlp(2), likelihoods.gaussian(0.2), {"kernels": UNIT, "biases": UNIT})


def by_hand(vector, x):
    """SMALL's outputs and their Jacobian, in the order of `names`."""
    bias, last_bias, kernel, last_kernel = np.split(vector, [2, 3, 5])
    hidden = np.tanh(x[:, None] * kernel + bias)
    slope = (1 - hidden**2) * last_kernel
    return hidden @ last_kernel + last_bias, np.column_stack([slope, np.ones(len(x)), slope * x[:, None], hidden])


def cost(vector):
    return -scipy.stats.norm.logpdf(Y, by_hand(vector, X)[0], 0.2).sum() - scipy.stats.norm.logpdf(vector).sum()


def as_vector(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(float)


@pytest.fixture(scope="module")
def fit():
    return fit_map(SMALL, X, Y)


def test_a_small_network_reaches_a_mode_in_the_users_units(fit):
    vector = as_vector(fit.params)
    assert fit.status == Status.CONVERGED
    assert fit.std_errors is None
    assert fit.params["kernels"][0].dtype == np.float32
    assert_allclose(-fit.log_likelihood - fit.log_prior, cost(vector), atol=1e-3)
    assert cost(vector) - scipy.optimize.minimize(cost, vector).fun < 1e-3
    assert_allclose(predict(pickle.loads(pickle.dumps(fit)), NEW).mean, by_hand(vector, NEW)[0], atol=1e-6)


@pytest.mark.parametrize(("curvature", "varying"), [("dense", list(range(7))), ("last_layer", [2, 5, 6])])
def test_laplace_is_the_posterior_of_the_linearised_network(fit, curvature, varying):
    posterior, vector = fit_laplace(SMALL, X, Y, fit=fit, curvature=curvature), as_vector(fit.params)
    jacobian, (outputs, new) = by_hand(vector, X)[1], by_hand(vector, NEW)
    precision = jacobian.T @ jacobian / 0.2**2 + np.eye(7)
    covariance, new = np.linalg.inv(precision[np.ix_(varying, varying)]), new[:, varying]
    prediction = predict(posterior, NEW, noise=False)
    assert curvature.replace("_", " ") in repr(posterior)
    assert_allclose(as_vector(posterior.std)[varying], np.diag(covariance) ** 0.5, rtol=1e-3)
    assert_allclose(prediction.mean, outputs, atol=1e-5)
    assert_allclose(prediction.std, np.diag(new @ covariance @ new.T) ** 0.5, rtol=1e-3)
    assert_allclose(posterior.log_evidence, -cost(vector) - np.linalg.slogdet(precision / 2 / np.pi)[1] / 2, atol=1e-2)


@pytest.mark.slow
def test_nuts_is_judged_by_its_predictions_and_agrees_with_importance_sampling():
    few = slice(8)
    posterior = mapml.sample_posterior(SMALL, X[few], Y[few], draws=400)
    assert posterior.converged
    assert "agree on the predictions" in posterior.message
    bias, last_bias, kernel, last_kernel = np.split(RANDOM.normal(size=(400_000, 1, 7)), [2, 3, 5], axis=2)
    outputs = (np.tanh(np.r_[X[few], NEW][:, None] * kernel + bias) * last_kernel).sum(axis=2) + last_bias[..., 0]
    weights = np.exp(-(((outputs[:, :8] - Y[few]) / 0.2) ** 2).sum(axis=1) / 2)
    assert_allclose(predict(posterior, NEW).mean, np.average(outputs[:, 8:], axis=0, weights=weights), atol=0.06)


def test_flat_hidden_biases_make_the_posterior_improper():
    with posterior_problem(SMALL.replace(prior={"kernels": UNIT}), X, Y, None, None) as problem:
        assert "no prior on biases.0," in impropriety(problem)


def test_units_and_offsets_change_no_prediction():
    flat = Model(add(net=mlp(2, columns="a"), line=linear(columns="b")), likelihoods.heteroscedastic())

    def predicted(x, y, dtype):
        columns = {"a": x, "b": np.roll(x, 1)}
        fit = fit_map(flat, columns, y, epochs=300, dtype=dtype)
        assert fit.params["intercept"].dtype == np.float64
        return predict(fit, columns).mean

    plain = predicted(X, Y, np.float64)
    assert np.std(plain - np.tanh(2 * X)) < 0.1
    assert_allclose((predicted(3600 * X + 1.7e9, 1e3 * Y + 1e7, None) - 1e7) / 1e3, plain, atol=0.02)


def test_the_start_follows_the_key_and_keeps_what_init_gives():
    first, same, other = (as_vector(init_params(SMALL, X, Y, key)) for key in (1, 1, 2))
    assert (first == same).all()
    assert (first != other)[3:].all()
    given = init_params(SMALL.replace(init={"kernels": [np.ones((1, 2)), None]}), X, Y)["kernels"]
    assert (given[0] == 1).all()
    assert given[1].all()


def test_a_convnet_is_convolutions_and_pooling():
    pictures, network = RANDOM.integers(256, size=(3, 7, 6, 3), dtype=np.uint8), convnet([4, 2], hidden=())
    params = init_params(Model(network, likelihoods.categorical()), pictures, [0, 1, 2])

    def with_lax(params, maps):
        for kernel, bias, edge in zip(params["kernels"], params["biases"], ["edge", "constant"], strict=False):
            maps = jax.numpy.pad(maps, [(0, 0), (1, 1), (1, 1), (0, 0)], edge)
            maps = jax.lax.conv_general_dilated(maps, kernel, (1, 1), "VALID", None, None, ("NHWC", "HWIO", "NHWC"))
            maps = jax.nn.relu(jax.lax.reduce_window(maps, -np.inf, jax.lax.max, *[(1, 2, 2, 1)] * 2, "SAME") + bias)
        return maps.reshape(3, -1) @ params["kernels"][-1] + params["biases"][-1]

    outputs = jax.jit(network.__call__)(params, pictures)
    assert_allclose(outputs, jax.jit(with_lax)(params, pictures.astype(np.float32)), atol=1e-5)
    assert 0.01 < np.std(np.asarray(outputs)) < 2  # Raw pixels do not saturate the start.


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: mlp([]), "at least one layer"),
        (lambda: mlp([8, 0]), "Each of hidden"),
        (lambda: mlp(8, "rlu"), "activation must be a JAX function"),
        (lambda: fit_map(SMALL.replace(function=mlp([20_000, 20_000])), X, Y), "the limit is"),
        (lambda: fit_map(SMALL.replace(function=mlp(2, outputs=3)), X, Y), "Leave outputs out"),
        (lambda: fit_map(SMALL.replace(function=convnet(4)), np.ones((40, 784)), Y), "must be reshaped"),
        (lambda: SMALL.function(init_params(SMALL, X, Y), np.ones((3, 2))), r"rows of shape \(2,\)"),
        (lambda: fit_laplace(SMALL, X, Y, curvature="full"), "curvature must be one of"),
        (lambda: fit_laplace(SMALL, X, Y, fit={}), "fit must be a Fit"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def test_an_activation_of_the_users_own_is_read_afresh():
    gain, params = [1.0], {"kernels": [np.ones((1, 1)), np.ones(1)], "biases": [np.zeros(1), 0.0]}
    model = Model(mlp(1, lambda h: gain[0] * h), likelihoods.gaussian(1))
    for gain[0] in (1.0, 3.0):
        assert_allclose(mapml.log_likelihood(model, params, [2.0], [0.0]), scipy.stats.norm.logpdf(2 * gain[0]))
