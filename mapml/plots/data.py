"""Plots against the data."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from mapml.data import check_lengths, inputs, targets
from mapml.errors import InputError
from mapml.plots.common import axes_or_new, legend, plain, titled
from mapml.prediction import predict


def predictions(
    results: Any, x: Any, y: Any, *, mass: float = 0.9, noise: bool = True, grid: Any = None, ax: Axes | None = None
) -> Axes:
    """The data, and each result's mean and predictive band, for one input column and one output.

    `grid` gives the inputs to predict at, by default the range of `x`. For two classes the curve is the
    probability of the second, and the band is on that probability.
    """
    results = titled(results)
    model = results[0][1].model
    table, observed = inputs(model, x), _one_column("y", targets(model.likelihood, y))
    check_lengths(table, observed)
    name, column = next(iter(table.items())) if isinstance(table, dict) and len(table) == 1 else (None, table)
    across = _one_column("x", column)
    grid = np.linspace(across.min(), across.max(), 200) if grid is None else np.asarray(grid, float)
    new = grid.reshape(-1, *column.shape[1:])

    ax, handles, ends = axes_or_new(ax), {}, [observed]
    ax.scatter(
        across, observed, s=np.clip(800 / len(across), 2, 22), color="0.15", zorder=3, rasterized=len(across) > 5000
    )
    for title, result, colour in results:
        prediction = predict(result, new if name is None else {name: new}, noise)
        if hasattr(prediction, "probs"):
            prediction = predict(result, new if name is None else {name: new}, noise=False)
        mean, low, high = (
            _one_column("the prediction", values) for values in (prediction.mean, *prediction.interval(mass))
        )
        # Overlapping bands are told apart by their edges.
        fill, edge = to_rgba(colour, 0.2 / len(results)), to_rgba(colour, 0.6)
        band = ax.fill_between(grid, low, high, facecolor=fill, edgecolor=edge, linewidth=0.6)
        handles[title] = (band, *ax.plot(grid, mean, color=colour))
        ends += [low, high]
    # An overfitted curve can swing by thousands, and would flatten everything else.
    reach, everything = np.ptp(observed), np.concatenate(ends)
    if reach > 0 and np.ptp(everything) > 3 * reach:
        ax.set_ylim(max(everything.min(), observed.min() - reach), min(everything.max(), observed.max() + reach))
    ax.set(xlabel=plain(name or getattr(x, "name", None) or "x"), ylabel=plain(getattr(y, "name", None) or "y"))
    if classes := getattr(model.likelihood, "classes", None):
        ax.set_ylabel(plain(f"probability of {classes[-1]}"))
    legend(ax, handles)
    return ax


def residuals(results: Any, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Residuals, in predictive standard deviations, against the predicted mean. A sound model leaves no pattern."""
    results, ax, handles = titled(results), axes_or_new(ax), {}
    for title, result, colour in results:
        prediction = predict(result, x)
        observed = targets(prediction.likelihood, y)
        if observed.shape != prediction.mean.shape:
            raise InputError(f"y has shape {observed.shape}, but the predicted means have {prediction.mean.shape}.")
        scaled = np.isfinite(prediction.std).all() and (prediction.std > 0).all()  # heavy tails have no variance
        errors = (observed - prediction.mean) / (prediction.std if scaled else 1)
        handles[title + " (unscaled)" * (not scaled)] = ax.scatter(
            prediction.mean, errors, s=12, color=colour, alpha=0.7
        )
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.set(xlabel="predicted mean", ylabel="residual / predictive sd")
    legend(ax, handles)
    return ax


def _one_column(name: str, values: Any) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.size != len(values):
        raise InputError(f"This plot needs {name} to be a single column. For more, see plots.residuals.")
    return values.reshape(-1).astype(float)
