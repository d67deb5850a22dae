"""Plots against the data."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from mapml.data import Frame, scored_rows
from mapml.data.frames import has_levels
from mapml.data.sources import Source, is_frame, name_of
from mapml.errors import InputError
from mapml.plots.common import axes_or_new, legend, plain, titled
from mapml.prediction import predict


def predictions(
    results: Any, x: Any, y: Any, *, mass: float = 0.9, noise: bool = True, grid: Any = None, ax: Axes | None = None
) -> Axes:
    """The data, and each result's mean and predictive band, for one input column and one output.

    `grid` gives the inputs to predict at, by default the range of `x`, or its levels. For two classes the curve is the
    probability of the second, and the band is on that probability.
    """
    results = titled(results)
    model = results[0][1].model
    table, observed = scored_rows(model, x, y)
    observed, (name, column) = _one_column("y", observed), _only_input(results[0][1], table)
    levels = dict(table.coding).get(name) if isinstance(table, Frame) else None
    if isinstance(levels, tuple) and has_levels(levels):
        # Each level is a step, over its own rows spread side by side.
        across = column @ np.arange(1, len(levels)) + np.random.default_rng(0).uniform(-0.2, 0.2, len(column))
        grid = (np.arange(len(levels))[:, None] + [-0.35, 0.35, np.nan]).ravel()
        new: Any = [level for level in levels for _ in range(3)]
    else:
        across, levels = _one_column("x", column), ()
        grid = np.linspace(across.min(), across.max(), 200) if grid is None else np.asarray(grid, float)
        new = grid.reshape(-1, *column.shape[1:])
    new = new if name is None else {name: new}

    ax, handles, ends = axes_or_new(ax), {}, [observed]
    ax.scatter(
        across, observed, s=np.clip(800 / len(across), 2, 22), color="0.15", zorder=3, rasterized=len(across) > 5000
    )
    for title, result, colour in results:
        prediction = predict(result, new, noise)
        if hasattr(prediction, "probs"):
            prediction = predict(result, new, noise=False)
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
    y_name = Source("y", y).names[0] if is_frame(y) else name_of(y)
    ax.set(xlabel=plain(name or name_of(x) or "x"), ylabel=plain(y_name or "y"))
    if levels:
        slant: Any = {"rotation": 45, "ha": "right"} if sum(len(str(level)) for level in levels) > 40 else {}
        ax.set_xticks(range(len(levels)), list(map(plain, levels)), **slant)
    if classes := getattr(model.likelihood, "classes", None):
        ax.set_ylabel(plain(f"probability of {classes[-1]}"))
    legend(ax, handles)
    return ax


def residuals(results: Any, x: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Residuals, in predictive standard deviations, against the predicted mean. A sound model leaves no pattern."""
    results, ax, handles = titled(results), axes_or_new(ax), {}
    for title, result, colour in results:
        table, observed = scored_rows(result.model, x, y)
        prediction = predict(result, table)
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


def _only_input(result: Any, table: Any) -> tuple[Any, Any]:
    """The name and values of the one column that the model reads, if there is just one."""
    if not isinstance(table, Mapping):
        return None, table
    if len(table) == 1:
        return next(iter(table.items()))
    for name in table:
        with contextlib.suppress(InputError):  # Only trying tells which of them the user's own code reads.
            predict(result, {name: table[name]})
            return name, table[name]
    return None, table


def _one_column(name: str, values: Any) -> np.ndarray:
    if not isinstance(values, np.ndarray) or values.size != len(values):
        raise InputError(f"This plot needs {name} to be a single column. For more, see plots.residuals.")
    return values.reshape(-1).astype(float)
