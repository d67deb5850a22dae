"""Linear functions with over a thousand parameters."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.linalg
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from support import LOGISTIC, failing

from mapml import Model, Status, fit_map, fit_ml, functions, likelihoods
from mapml.arrays import precision
from mapml.data import prepare
from mapml.estimation.separation import unopposed
from mapml.objective.posing import pose
from mapml.objective.rows import Block, lay_out
from mapml.solvers.factors import inverse_root, kronecker_root

CLASSES, PIXELS = 12, 100


def softmax(sd):
    return Model(functions.linear(), likelihoods.categorical(range(CLASSES)), {"coef": dist.Normal(0, sd)})


def pictures(seed):
    """Simulated 10x10 bytes: smooth, with a blank pixel, a rare one, and classes that come in look-alike pairs."""
    random = np.random.default_rng(seed)
    y = np.sort(random.integers(CLASSES, size=1500))
    looks = random.normal(size=(CLASSES // 2, PIXELS))[y // 2] + 0.1 * random.normal(size=(CLASSES, PIXELS))[y]
    x = np.clip(128 + 5 * np.cumsum(looks + random.normal(size=looks.shape), axis=1), 0, 255).astype(np.uint8)
    x[:, :2], x[700, 1] = 0, 200
    return x.reshape(-1, 10, 10), y


def nats_from_the_mode(params, x, y, sd):
    """Newton's decrement, from the full Hessian."""
    centre = x.mean(axis=0).ravel()
    table = np.column_stack([x.reshape(len(x), -1) - centre, np.ones(len(x))])
    weights = np.vstack([params["coef"], params["intercept"] + centre @ params["coef"]])
    precisions = np.append(np.full(PIXELS, sd**-2), 0)
    probs = scipy.special.softmax(table @ weights, axis=1)
    gradient = (table.T @ (probs - np.eye(CLASSES)[y]) + precisions[:, None] * weights).T.ravel()
    spread = (probs[:, :, None] * table[:, None]).reshape(len(x), -1)
    hessian = scipy.linalg.block_diag(*np.split(spread.T @ table, CLASSES))
    hessian += np.diag(np.tile(precisions + 1e-9, CLASSES)) - spread.T @ spread
    return gradient @ np.linalg.solve(hessian, gradient) / 2


@pytest.mark.parametrize(("seed", "sd"), [(0, 0.001), (1, 0.03), (2, 1.0)])
def test_softmax_on_raw_bytes_reaches_the_mode_in_few_steps(seed, sd):
    x, y = pictures(seed)
    fit = fit_map(softmax(sd), x, y)
    assert fit.status == Status.CONVERGED
    assert nats_from_the_mode(fit.params, x, y, sd) < 5e-5 * CLASSES * PIXELS
    assert fit.steps < 150


@pytest.mark.slow
def test_softmax_under_jit():
    x, y = pictures(1)
    fit = jax.jit(lambda x, y: fit_map(softmax(0.03), x, y))(x, y)
    assert fit.status == Status.CONVERGED
    assert nats_from_the_mode(jax.tree.map(np.float64, fit.params), x, y, 0.03) < 5e-5 * CLASSES * PIXELS


@pytest.mark.slow
def test_softmax_without_a_prior_tells_a_mode_from_a_flat_or_a_separated_direction():
    random = np.random.default_rng(0)
    x, y = 1000 + random.normal(size=(5000, PIXELS)), random.integers(CLASSES, size=5000)
    fit = fit_ml(softmax(1), x, y)
    assert fit.status == Status.CONVERGED
    assert nats_from_the_mode(fit.params, x, y, np.inf) < 1e-6
    for redundant in (7, x[:, 1] + x[:, 2]):
        x[:, 0] = redundant
        assert failing(fit_ml, Status.NOT_IDENTIFIED, "determine coef", softmax(1), x, y).steps < 100
    for marked, share, blend in [(y == 3, 0.01, 0), (y != 3, 0.02, 1), (y == 3, 1, 1)]:
        x[:, 0] = blend * x[:, 1] + marked * (random.random(5000) < share)
        assert failing(fit_ml, Status.NO_OPTIMUM, "prior", softmax(1), x, y).steps < 100


def test_a_pixel_that_a_class_never_uses_proves_that_no_optimum_exists():
    x, y = np.array([[0, 5, 1], [0, 5, 3], [2, 5, 2], [0, 5, 0]], np.uint8), np.array([0, 0, 1, 1])
    with precision():
        found = [unopposed(pose(*prepare(LOGISTIC, x, labels), with_prior=False)) for labels in (y, [0, 1, 0, 1])]
        assert not unopposed(pose(*prepare(LOGISTIC, x, y), with_prior=True)).any()
    assert_array_equal(found, [[True, False, False, False]] * 2)


def test_one_kronecker_root_whitens_every_output():
    random = np.random.default_rng(0)
    rows, prior, multiples = random.normal(size=(20, 6)) / 20**0.5, np.diag([0.1, 1, 0, 0.5, 0, 2]), [0.01, 1, 30]
    with precision():
        root, stretch, is_blunt = map(np.asarray, jax.jit(kronecker_root)(rows.T @ rows, prior, np.array(multiples)))
    for multiple, by_axis in zip(multiples, stretch, strict=True):
        whiten = by_axis[:, None] * root
        assert_allclose(whiten @ (multiple * rows.T @ rows + prior) @ whiten.T, np.eye(6), atol=1e-7)
    assert not is_blunt


@pytest.mark.parametrize("overlap", [1.0, 1.5])
def test_a_singular_or_indefinite_matrix_gets_a_ridge_and_says_so(overlap):
    root, is_blunt = jax.jit(inverse_root)(np.array([[1, overlap], [overlap, 1]], np.float32))
    assert np.isfinite(root).all()
    assert is_blunt


@pytest.mark.parametrize("count", [600_000, 600_001])
def test_rows_are_picked_and_kept_in_order_at_any_alignment(count):
    cells = np.random.default_rng(0).integers(0, 200, 4 * count + 64).astype(np.uint8)
    positions = np.r_[:40, count // 2, count - 40 : count]
    read = jax.jit(lambda rows: (rows.at(positions).x, rows.total_and_each(lambda block: (None, block.x))[1]))
    for offset in (0, 1, 6, 48):
        x = cells[offset : offset + 4 * count].reshape(count, 4)
        picked, every = read(lay_out(Block(x, None, x[:, 0].copy(), None), 4096))
        assert_array_equal(picked, x[positions])
        assert_array_equal(every, x)
