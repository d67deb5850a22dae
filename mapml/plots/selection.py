"""Plots for choosing among models."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mapml.errors import InputError
from mapml.plots.common import axes_or_new, chosen_entries, legend, plain
from mapml.results.fit import Fit
from mapml.results.form import flatten
from mapml.selection.scales import checked_scales
from mapml.selection.validation import Validation

_MOST_NAMED = 10  # as many as there are colours


def coefficient_paths(path: Fit, scales: Any, names: Sequence[str] | str = "coef", *, ax: Axes | None = None) -> Axes:
    """Estimates against the scale of the prior, from `fit_path` and its `scales`. The ten largest are named.

    A scale at which the fit did not converge is left as a gap.
    """
    scales = checked_scales(scales)
    if not isinstance(path, Fit) or np.shape(path.status) != scales.shape:
        raise InputError("coefficient_paths needs the result of fit_path, and the same scales, one number each.")
    shown, order = chosen_entries(names, path.names, len(path.names)), np.argsort(scales)
    position = {name: index for index, name in enumerate(path.names)}
    values = np.where(path.converged[:, None], flatten(path.params, 1), np.nan)[order][:, [position[n] for n in shown]]
    ranked = np.argsort(-np.nan_to_num(abs(values)).sum(axis=0), kind="stable")
    ax, rest = axes_or_new(ax), ranked[_MOST_NAMED:]
    ax.axhline(0, color="0.3", linewidth=0.8)
    ax.plot(scales[order], values[:, rest[np.nan_to_num(values[:, rest]).any(axis=0)]], color="0.75", linewidth=0.7)
    legend(ax, {shown[i]: ax.plot(scales[order], values[:, i])[0] for i in np.sort(ranked[:_MOST_NAMED])})
    ax.set(xscale="log", xlabel="scale of the prior", ylabel="estimate", xmargin=0)
    return ax


def validation_curve(validation: Validation, *, ax: Axes | None = None) -> Axes:
    """Each model's held-out log density, with one standard error. Keys that are numbers make the x axis."""
    if not isinstance(validation, Validation):
        raise InputError("validation_curve needs the result of cross_validate.")
    is_numeric = all(isinstance(key, Real) for key in validation.mean)
    keys, ax = sorted(validation.mean) if is_numeric else list(validation.mean), axes_or_new(ax)
    across = np.array(keys, float) if is_numeric else np.arange(len(keys))
    means, errors = (np.array([values[key] for key in keys]) for values in (validation.mean, validation.error))
    handles: dict[str, Any] = {}
    handles["± 1 standard error"] = ax.errorbar(across, means, errors, fmt="o-" if is_numeric else "o", capsize=3)
    best = keys.index(validation.best)
    label = f"best: {validation.best:.3g}" if is_numeric else f"best: {validation.best}"
    (handles[label],) = ax.plot(across[best], means[best], "*", color="C1", markersize=16, zorder=3)
    # An overfitted model can score minus millions, and would flatten everything else.
    reach = 20 * errors[best] + 1
    if (is_off := ~(means > means[best] - reach)).any() and np.isfinite(reach + means[best]):
        low = (means - errors)[~is_off].min().clip(means[best] - 1.5 * reach) - errors[best] - reach / 20
        ax.set_ylim(low, means[best] + 2 * errors[best] + reach / 20)
        (handles["far below"],) = ax.plot(across[is_off], np.full(is_off.sum(), low), "v", color="C3", clip_on=False)
    if not is_numeric:
        ax.set_xticks(across, [plain(key) for key in keys])
    elif across[0] > 0 and across[-1] > 30 * across[0]:
        ax.set_xscale("log")
    elif (across % 1 == 0).all():
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel("held-out log density per row")
    legend(ax, handles)
    return ax
