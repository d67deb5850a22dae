"""Mean losses of predictions against targets. Lower is better; weights are counts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mapml.errors import InputError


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
    y, labels = _paired(np.asarray(y), np.asarray(labels))
    kinds = {y.dtype.kind, labels.dtype.kind}
    if "U" in kinds and not kinds.isdisjoint("biuf"):
        raise InputError("One of y and labels is text and the other is numbers, so none could match.")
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
    y, probs = np.asarray(y), np.asarray(probs, float)
    if probs.ndim == 1:
        probs = np.stack([1 - probs, probs], axis=1)
    if not (np.all(probs >= 0) and np.allclose(probs.sum(axis=-1), 1, atol=1e-4)):
        raise InputError("probs must be probabilities, each row summing to 1.")
    if y.ndim == 1:
        y = y[:, None] == (np.arange(probs.shape[-1]) if classes is None else np.asarray(classes))
    y, probs = _paired(y, probs)
    if (unknown := np.flatnonzero(y.sum(axis=1) != 1)).size:
        raise InputError(f"Row {unknown[0]} of y is not one of the classes; pass classes=prediction.classes.")
    with np.errstate(divide="ignore"):
        return _mean(-np.log((y * probs).sum(axis=1)), weights)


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
    weights = np.ones(len(per_row)) if weights is None else np.asarray(weights, float)
    if weights.shape != per_row.shape or not np.all(weights >= 0) or not weights.any():
        raise InputError(f"weights must be {len(per_row)} counts, none negative and not all zero.")
    return float(np.average(per_row[weights > 0], weights=weights[weights > 0]))
