"""Plots in the space of parameters."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from mapml.arrays import Params, precision
from mapml.data import inputs
from mapml.densities import log_likelihood, log_prior
from mapml.errors import FitWarning, InputError
from mapml.estimation.fitting import fit_map, fit_ml
from mapml.model import Model
from mapml.plots.common import axes_or_new, chosen_entries, legend, plain, titled
from mapml.results.fit import Fit
from mapml.results.form import flatten, unflatten

_GRID = 121
_DROPS = [-4.5, -2, -0.5]  # of the log density: 3, 2 and 1 standard deviations of a Gaussian


def intervals(results: Any, names: Sequence[str] | None = None, *, mass: float = 0.95, ax: Axes | None = None) -> Axes:
    """Each parameter's estimate, or posterior mean, and interval. One with no finite interval is a bare cross."""
    results, handles = titled(results), {}
    shown = chosen_entries(names, list(dict.fromkeys(n for _, result, _ in results[::-1] for n in result.names)), 60)
    ax = axes_or_new(ax)
    for i, (title, result, colour) in enumerate(results):
        rows = [row for row, name in enumerate(shown) if name in result.names]
        entries = [result.names.index(shown[row]) for row in rows]
        centre = flatten(result.params if isinstance(result, Fit) else result.mean)[entries]
        low, high = (flatten(end)[entries] for end in result.interval(mass))
        height, finite = np.array(rows) + 0.7 * ((i + 0.5) / len(results) - 0.5), np.isfinite(high - low)
        ax.hlines(height[finite], low[finite], high[finite], color=colour)
        ax.plot(centre[~finite], height[~finite], "x", color=colour)
        (handles[title],) = ax.plot(centre[finite], height[finite], "o", color=colour, markersize=4)
    ax.set_yticks(range(len(shown)), list(map(plain, shown)))
    ax.set(ylim=(len(shown) - 0.5, -0.5), xlabel=f"estimate and {100 * mass:g}% interval")
    legend(ax, handles)
    return ax


def contours(
    model: Model,
    x: Any,
    y: Any,
    names: Sequence[str] | None = None,
    *,
    limits: Any = None,
    weights: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """The prior, likelihood and posterior over two parameters, with the ML and MAP estimates marked.

    Any other parameters are held at the MAP estimate. Lines are 0.5, 2 and 4.5 nats below each density's peak
    in view, which for a Gaussian is 1, 2 and 3 standard deviations. `limits` is `((left, right), (low, high))`.
    """
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # the legend says so instead
        fits = {"ML": fit_ml(model, x, y, weights=weights), "MAP": fit_map(model, x, y, weights=weights)}
    best = fits["MAP"]
    pair = chosen_entries(names or [name for name in best.names if name != "sigma"], best.names, len(best.names))
    if len(pair) != 2:
        raise InputError(f"contours needs two entries, not {len(pair)}; pick them with names=[...].")
    marks = {title: (fit, colour) for title, fit, colour in titled(fits) if set(pair) <= set(fit.names)}
    limits = _view([fit for fit, _ in marks.values()], pair) if limits is None else limits
    across, up = np.meshgrid(*(np.linspace(low, high, _GRID) for low, high in limits))
    likelihood, prior = _on_grid(best, x, y, weights, pair, across, up)

    ax, handles = axes_or_new(ax), {}
    layers: dict[str, tuple[Any, str, Any]] = {
        "prior": (prior, "C2", ":"),
        "likelihood": (likelihood, "C3", "--"),
        "posterior": (prior + likelihood, "C0", "-"),
    }
    for title, (values, colour, style) in layers.items():
        values = np.ma.masked_invalid(values)
        if values.count() and values.max() - values.min() > -_DROPS[-1]:
            ax.contour(across, up, values - values.max(), _DROPS, colors=colour, linestyles=style, linewidths=1.2)
            handles[title] = Line2D([], [], color=colour, linestyle=style)
    for title, (fit, _) in marks.items():
        marker = "XC3" if fit.method == "ML" else "oC0"
        (handles[title],) = ax.plot(*_entries(fit, fit.params, pair), marker, markersize=8)
    ax.set(xlabel=plain(pair[0]), ylabel=plain(pair[1]), xlim=limits[0], ylim=limits[1])
    legend(ax, handles)
    return ax


def _entries(fit: Fit, tree: Params | None, pair: list[str]) -> np.ndarray:
    return np.full(2, np.nan) if tree is None else flatten(tree)[[fit.names.index(name) for name in pair]]


def _view(fits: list[Fit], pair: list[str]) -> np.ndarray:
    """Both estimates, with their three-sigma contours where they have any."""
    ends = []
    for fit in [fit for fit in fits if fit.converged] or fits:
        centre, error = _entries(fit, fit.params, pair), _entries(fit, fit.std_errors, pair)
        reach = np.where(np.isfinite(error) & (error > 0), 3.5 * error, np.maximum(abs(centre), 1))
        ends += [centre - reach, centre + reach]
    return np.stack([np.min(ends, axis=0), np.max(ends, axis=0)], axis=1)


def _on_grid(fit: Fit, x: Any, y: Any, weights: Any, pair: list[str], across: np.ndarray, up: np.ndarray) -> Any:
    entries = np.array([fit.names.index(name) for name in pair])
    model, x = fit.model, inputs(fit.model, x)

    def densities(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = unflatten(jax.numpy.asarray(flatten(fit.params)).at[entries].set(point), fit.params)
        return log_likelihood(model, params, x, y, weights), log_prior(model, params)

    with precision():
        batch = int(np.clip((1 << 21) // len(y), 1, _GRID))
        values = jax.lax.map(densities, np.stack([across.ravel(), up.ravel()], axis=1), batch_size=batch)
        return (np.asarray(layer).reshape(across.shape) for layer in values)
