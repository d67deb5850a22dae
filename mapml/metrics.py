"""Predictions scored against targets. Weights are counts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mapml.errors import InputError

MAX_CLASSES = 10_000
MAX_BINS = 10_000


def squared_error(y: ArrayLike, predicted: ArrayLike, weights: ArrayLike | None = None) -> float:
    """The mean squared error. Its root is the RMSE.

    >>> squared_error([1, 2, 3], [1, 2, 6])
    3.0
    """
    y, predicted = _paired(np.asarray(y, float), np.asarray(predicted, float))
    return _mean((y - predicted) ** 2, weights)


def zero_one_loss(y: ArrayLike, labels: ArrayLike, weights: ArrayLike | None = None) -> float:
    """The share of wrong labels: one minus the accuracy.

    >>> zero_one_loss(["cat", "dog"], ["cat", "cat"])
    0.5
    """
    y, labels = _paired_labels(y, labels)
    return _mean(y != labels, weights)


def cross_entropy(
    y: ArrayLike, probs: ArrayLike, classes: ArrayLike | None = None, weights: ArrayLike | None = None
) -> float:
    """The mean of -log(probability of the true class), in nats.

    `probs` has one column for each of `classes` (0, 1, ... by default). For two classes it may be just the
    probability of the second. `y` holds labels or one-hot rows.

    >>> round(cross_entropy(["a", "b"], [[0.5, 0.5], [0.5, 0.5]], classes=["a", "b"]), 4)
    0.6931
    """
    truth, probs = _paired_probs(y, probs, classes)
    with np.errstate(divide="ignore"):
        return _mean(-np.log((truth * probs).sum(axis=1)), weights)


def confusion_matrix(
    y: ArrayLike, labels: ArrayLike, classes: ArrayLike | None = None, weights: ArrayLike | None = None
) -> np.ndarray:
    """Entry (i, j) counts the rows of class i that were given label j.

    `classes` gives the order; by default it is every label that occurs, sorted.

    >>> confusion_matrix(["cat", "dog", "dog"], ["cat", "cat", "dog"]).tolist()
    [[1, 0], [1, 1]]
    """
    y, labels = _paired_labels(y, labels)
    if y.ndim != 1:
        raise InputError(f"y and labels must be one label per row, not of shape {y.shape}.")
    try:
        found, positions = np.unique(np.stack([y, labels]), return_inverse=True)
    except TypeError as error:
        raise InputError("y and labels hold values that cannot be sorted together, such as text and None.") from error
    order = np.ravel(found if classes is None else classes).tolist()
    if len(places := {label: i for i, label in enumerate(order)}) != len(order):
        raise InputError("classes must list each label once.")
    if len(order) > MAX_CLASSES:
        raise InputError(f"There are {len(order):,} different labels; the limit is {MAX_CLASSES:,}.")
    if unknown := [label for label in found.tolist() if label not in places]:
        raise InputError(f"The label {unknown[0]!r} is not one of the classes.")
    true, given = np.array([places[label] for label in found.tolist()])[positions.reshape(2, -1)]
    counts = None if weights is None else _counts(weights, len(y))
    return np.bincount(true * len(order) + given, counts, len(order) ** 2).reshape(len(order), -1)


class Reliability(NamedTuple):
    """One entry for each bin of confidence that holds any rows."""

    confidence: np.ndarray  # the mean probability given to the most probable class
    accuracy: np.ndarray  # how often that class was right
    rows: np.ndarray


def reliability_curve(
    y: ArrayLike, probs: ArrayLike, classes: ArrayLike | None = None, weights: ArrayLike | None = None, bins: int = 10
) -> Reliability:
    """Accuracy against confidence, in `bins` equal steps of confidence. The arguments are those of `cross_entropy`."""
    if isinstance(bins, bool) or not isinstance(bins, int | np.integer) or not 1 <= bins <= MAX_BINS:
        raise InputError(f"bins must be a whole number from 1 to {MAX_BINS:,}, not {bins!r}.")
    truth, probs = _paired_probs(y, probs, classes)
    confidence, right = probs.max(axis=1), truth[np.arange(len(truth)), probs.argmax(axis=1)]
    places, counts = np.searchsorted(np.arange(1, bins) / bins, confidence), _counts(weights, len(truth))
    sums = np.array([np.bincount(places, counts * values, bins) for values in (confidence, right, 1)])
    confidences, rights, totals = sums[:, sums[2] > 0]
    return Reliability(confidences / totals, rights / totals, totals)


def calibration_error(
    y: ArrayLike, probs: ArrayLike, classes: ArrayLike | None = None, weights: ArrayLike | None = None, bins: int = 10
) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy along `reliability_curve`.

    >>> round(calibration_error([1, 1, 1, 0], [0.95, 0.95, 0.95, 0.95]), 4)
    0.2
    """
    confidence, accuracy, counts = reliability_curve(y, probs, classes, weights, bins)
    return float(np.average(abs(confidence - accuracy), weights=counts))


def _paired_labels(y: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    y, labels = _paired(np.asarray(y), np.asarray(labels))
    kinds = {y.dtype.kind, labels.dtype.kind}
    if "U" in kinds and not kinds.isdisjoint("biuf"):
        raise InputError("One of y and labels is text and the other is numbers, so none could match.")
    return y, labels


def _paired_probs(y: ArrayLike, probs: ArrayLike, classes: ArrayLike | None) -> tuple[np.ndarray, np.ndarray]:
    """One-hot rows, and a probability for each class."""
    y, probs = np.asarray(y), np.asarray(probs, float)
    if probs.ndim == 1:
        probs = np.stack([1 - probs, probs], axis=1)
    if not (probs.ndim == 2 and np.all(probs >= 0) and np.allclose(probs.sum(axis=-1), 1, atol=1e-4)):
        raise InputError("probs must be probabilities, each row summing to 1.")
    if y.ndim == 1:
        y = y[:, None] == (np.arange(probs.shape[-1]) if classes is None else np.asarray(classes))
    y, probs = _paired(y, probs)
    if (unknown := np.flatnonzero(y.sum(axis=1) != 1)).size:
        raise InputError(f"Row {unknown[0]} of y is not one of the classes; pass classes=prediction.classes.")
    return y, probs


def _paired(y: np.ndarray, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if y.shape != predicted.shape:
        raise InputError(f"y has shape {y.shape} but the predictions have shape {predicted.shape}.")
    if y.size == 0 or y.ndim == 0:
        raise InputError("y has no rows.")
    for name, values in (("y", y), ("the predictions", predicted)):
        if (missing := np.argwhere(values != values)).size:
            raise InputError(f"Row {missing[0, 0]} of {name} is NaN.")
    return y, predicted


def _mean(losses: np.ndarray, weights: Any) -> float:
    per_row = losses.reshape(len(losses), -1).mean(axis=1)
    counts = _counts(weights, len(per_row))
    return float(np.average(per_row[counts > 0], weights=counts[counts > 0]))


def _counts(weights: Any, rows: int) -> np.ndarray:
    counts = np.ones(rows) if weights is None else np.asarray(weights, float)
    if counts.shape != (rows,) or not np.all((counts >= 0) & (counts < np.inf)) or not counts.any():
        raise InputError(f"weights must be {rows} counts, none negative and not all zero.")
    return counts
