"""How well a classifier's predictions match the true labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mapml import metrics
from mapml.errors import InputError, listing
from mapml.labels import is_one_hot
from mapml.plots.common import axes_or_new, legend, plain

_MOST_WRITTEN = 20  # classes whose counts can still be read
_MOST_TICKS = 40


def confusion(prediction: Any, y: Any, *, names: Any = None, ax: Axes | None = None) -> Axes:
    """Counts of true against predicted labels, shaded by their share of the true class.

    `prediction` comes from `predict` or `neighbors.classify`. `names[label]` is shown for each label.
    """
    _check_classifies(prediction)
    y = np.asarray(y)
    if is_one_hot(y) and y.shape[1] == len(prediction.classes):
        y = prediction.classes[y.argmax(axis=1)]
    known = prediction.classes.tolist()
    classes = list(dict.fromkeys([*known, *y.ravel().tolist()]))  # test rows may bring new ones
    counts = metrics.confusion_matrix(y, prediction.labels, np.array(classes, object))
    shown, shares = class_names(classes, names), counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)

    ax, ticks = axes_or_new(ax), range(0, len(classes), -(-len(classes) // _MOST_TICKS))
    ax.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    slant: Any = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, shown)) > 2 else {}
    ax.set_xticks(ticks, shown[:: ticks.step], **slant)
    ax.set_yticks(ticks, shown[:: ticks.step])
    ax.set(xlabel="predicted", ylabel="true", title=f"accuracy {counts.trace() / counts.sum():.1%}")
    for i, j in np.argwhere(counts).tolist() if len(classes) <= _MOST_WRITTEN else ():
        colour, size = "white" if shares[i, j] > 0.55 else "0.1", min(10, 80 / len(classes))
        ax.text(j, i, str(counts[i, j]), ha="center", va="center", color=colour, fontsize=size)
    return ax


def reliability(predictions: Any, y: Any, *, bins: int = 10, ax: Axes | None = None) -> Axes:
    """Accuracy against confidence, for a prediction or a dict of them by title. Below the diagonal is overconfident.

    The area of each dot shows how many rows it stands for.
    """
    titled = predictions if isinstance(predictions, Mapping) and predictions else {"": predictions}
    scores = {}
    for title, prediction in titled.items():
        _check_classifies(prediction)
        arguments = y, prediction.probs, prediction.classes, None, bins
        error = f"calibration error {metrics.calibration_error(*arguments):.3f}"
        scores[error if title == "" else f"{title}: {error}"] = metrics.reliability_curve(*arguments)
    ax, handles = axes_or_new(ax), {}
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=0.8)
    for i, (title, (confidence, accuracy, rows)) in enumerate(scores.items()):
        (handles[title],) = ax.plot(confidence, accuracy, color=f"C{i}")
        ax.scatter(confidence, accuracy, s=6 + 200 * rows / rows.sum(), color=f"C{i}", alpha=0.7, zorder=3)
    ax.set(xlabel="confidence", ylabel="accuracy", xlim=(-0.04, 1.04), ylim=(-0.04, 1.04), aspect="equal")
    legend(ax, handles)
    return ax


def class_names(labels: Any, names: Any) -> list[str]:
    """Each label as text that is safe to draw: `names[label]`, or the label itself."""
    try:
        return [plain(label if names is None else names[label]) for label in labels]
    except LookupError, TypeError:
        raise InputError(f"names must be a list or dict with an entry for each label: {listing(labels)}.") from None


def _check_classifies(prediction: Any) -> None:
    if not hasattr(prediction, "probs"):
        raise InputError("Expected a prediction of classes, from mapml.predict or neighbors.classify.")
