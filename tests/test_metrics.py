import numpy as np
import pytest
import sklearn.calibration
import sklearn.metrics
from numpy.testing import assert_allclose

from mapml import InputError, metrics


def test_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    y, guess, weights = random.integers(0, 3, (3, 50))
    probs, names = random.dirichlet(np.ones(3), 50), np.array(["a", "b", "c"])
    for ours, theirs in [
        (metrics.squared_error, sklearn.metrics.mean_squared_error),
        (metrics.zero_one_loss, sklearn.metrics.zero_one_loss),
    ]:
        assert_allclose(ours(y, guess, weights), theirs(y, guess, sample_weight=weights))
    expected = sklearn.metrics.log_loss(y, probs)
    assert_allclose(metrics.cross_entropy(names[y], probs, names), expected)
    assert_allclose(metrics.cross_entropy(np.eye(3)[y], probs), expected)
    assert_allclose(metrics.cross_entropy(y > 0, probs[:, 0]), sklearn.metrics.log_loss(y > 0, probs[:, 0]))


@pytest.mark.parametrize(
    ("metric", "y", "predicted", "message"),
    [
        (metrics.squared_error, [[1], [2]], [1, 2], r"\(2, 1\)"),
        (metrics.squared_error, [1, np.nan], [1, 2], "Row 1"),
        (metrics.squared_error, [], [], "no rows"),
        (metrics.zero_one_loss, ["1"], [1], "text"),
        (metrics.cross_entropy, [-1, 1], [0.2, 0.3], "classes"),
        (metrics.cross_entropy, [0], [[2.0, 1.0]], "probabilities"),
    ],
)
def test_bad_input(metric, y, predicted, message):
    with pytest.raises(InputError, match=message):
        metric(y, predicted)


def test_the_confusion_matrix_matches_scikit_learn():
    y, guess, weights = np.random.default_rng(0).integers(0, 3, (3, 50))
    names, order = np.array(["a", "b", "c"]), ["c", "unused", "a", "b"]
    assert_allclose(metrics.confusion_matrix(y, guess), sklearn.metrics.confusion_matrix(y, guess))
    expected = sklearn.metrics.confusion_matrix(names[y], names[guess], labels=order, sample_weight=weights)
    assert_allclose(metrics.confusion_matrix(names[y], names[guess], order, weights), expected)
    with pytest.raises(InputError, match="label 2 is not one of"):
        metrics.confusion_matrix(y, guess, [0, 1])


def test_calibration_matches_scikit_learn():
    random = np.random.default_rng(0)
    probs, (y, weights) = random.dirichlet(np.ones(3), 500), random.integers(0, 3, (2, 500))
    right, confidence = (np.repeat(values, weights) for values in (probs.argmax(axis=1) == y, probs.max(axis=1)))
    accuracy, mean_confidence = sklearn.calibration.calibration_curve(right, confidence, n_bins=10, strategy="uniform")
    rows = np.histogram(confidence, np.linspace(0.3, 1, 8))[0]
    assert_allclose(metrics.reliability_curve(y, probs, weights=weights), [mean_confidence, accuracy, rows])
    expected = rows @ abs(accuracy - mean_confidence) / rows.sum()
    assert_allclose(metrics.calibration_error(y, probs, weights=weights), expected)
    assert metrics.calibration_error([0, 1], [0.0, 1.0]) == 0
    with pytest.raises(InputError, match="bins"):
        metrics.calibration_error(y, probs, bins=0)
