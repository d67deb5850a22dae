"""Minibatch training, against closed forms and steps taken by hand."""

import jax
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from numpy.testing import assert_allclose
from support import failing, flat

from mapml import InputError, Model, Status, fit_map, functions, likelihoods
from mapml.objective.independence import is_rowwise

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(50, 2)) * [1, 30] + [0, 2000]
Y = X @ [1, 0.1] + RANDOM.normal(size=50)
WEIGHTS = RANDOM.integers(1, 4, 50)
TABLE, PRECISION = np.column_stack([np.ones(50), X]), np.diag([0, 100, 100])
RIDGE = Model(functions.linear(), likelihoods.gaussian(1), {"coef": dist.Normal(0, 0.1)})


def test_the_prior_counts_once_an_epoch_with_weights_and_a_short_last_batch(capsys):
    fit = fit_map(RIDGE, X, Y, weights=WEIGHTS, batch_size=16, epochs=400, progress=True)
    hessian = TABLE.T @ (WEIGHTS[:, None] * TABLE) + PRECISION
    miss = flat(fit.params) - np.linalg.solve(hessian, TABLE.T @ (WEIGHTS * Y))
    assert miss @ hessian @ miss < 0.01  # The prior moves the mode by seven standard errors.
    assert (fit.status, fit.converged, fit.steps, fit.history.shape) == (Status.EPOCHS_DONE, False, 1600, (400,))
    assert_allclose(fit.history[-1], -fit.log_likelihood - fit.log_prior, rtol=1e-3)
    assert "1600/1600" in capsys.readouterr().err
    failing(fit_map, Status.MAX_STEPS, "max_steps", RIDGE, X, Y, weights=WEIGHTS, batch_size=16, max_steps=5)


def test_a_given_optimizer_sees_plain_parameters_and_the_objective_per_row():
    optimizer, params = optax.sgd(1e-7), np.array([Y.mean(), 0, 0])
    for _ in range(3):
        params -= 1e-7 * (TABLE.T @ (TABLE @ params - Y) + PRECISION @ params) / 50
    assert_allclose(flat(fit_map(RIDGE, X, Y, optimizer=optimizer, batch_size=50, epochs=3).params), params)
    fit = failing(fit_map, Status.STALLED, "NaN or infinite", RIDGE, 100 * X, Y, optimizer=optimizer, epochs=500)
    assert np.isfinite(flat(fit.params)).all()


def test_only_independent_rows_are_split():
    coupled = Model(lambda p, x: p["w"] * (x - x.mean()), likelihoods.gaussian(1), init={"w": 0.0})
    with pytest.raises(InputError, match="rowwise=True"):
        fit_map(coupled, X[:, 0], Y, batch_size=10)
    with pytest.raises(InputError, match="batch_size must be"):
        fit_map(RIDGE, X, Y, batch_size=0)

    def pooled(window):
        return lambda params, x: jax.lax.reduce_window(x, 0.0, jax.lax.add, window, (1, 1), "SAME")

    assert is_rowwise(pooled((1, 2)), 50, {}, X)
    assert not is_rowwise(pooled((3, 1)), 50, {}, X)


def test_an_equinox_module_with_a_convolution():
    eqx = pytest.importorskip("equinox")
    layer = eqx.filter_eval_shape(eqx.nn.Conv1d, 1, 1, 3, key=jax.random.key(0))
    arrays, rest = eqx.partition(layer, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    start = jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), arrays)
    model = Model(lambda p, x: jax.vmap(eqx.combine(p["net"], rest))(x), likelihoods.gaussian(), init={"net": start})
    x = RANDOM.normal(size=(64, 1, 8))
    y = x[..., 2:] - x[..., :-2] + 0.1 * RANDOM.normal(size=(64, 1, 6))
    fit = fit_map(model, x, y, batch_size=32, epochs=200)
    assert_allclose(fit.params["net"].weight.ravel(), [-1, 0, 1], atol=0.02)
    assert fit.params["net"].weight.dtype == np.float32
