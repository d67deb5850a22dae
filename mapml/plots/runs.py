"""Plots of how a run went."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mapml.errors import InputError
from mapml.plots.common import axes_or_new, chosen_entries, legend, plain, row_of_axes, titled
from mapml.results.form import flatten
from mapml.results.posterior import Posterior


def traces(posterior: Posterior, names: Sequence[str] | None = None, *, ax: Any = None) -> np.ndarray:
    """Each chain's draws in order, on one axes for each parameter. Chains that mixed look like the same noise.

    `ax` holds as many axes as there are entries. Without `names`, the first eight are shown.
    """
    if not isinstance(posterior, Posterior):
        raise InputError("traces needs a Posterior, such as comparison.results['nuts'].")
    shown = chosen_entries(names or posterior.names[:8], posterior.names, 30)
    panels, draws = row_of_axes(ax, len(shown), 1.1), flatten(posterior.draws, 2)
    for panel, name in zip(panels, shown, strict=True):
        entry = posterior.names.index(name)
        panel.plot(draws[..., entry].T, linewidth=0.4, alpha=0.8)
        panel.set(ylabel=plain(name), xmargin=0)
        if posterior.r_hat is not None:
            panel.set_title(f"R-hat {flatten(posterior.r_hat)[entry]:.3f}", loc="right", fontsize="small", pad=2)
    panels[-1].set_xlabel("draw")
    return panels


def progress(results: Any, *, ax: Axes | None = None) -> Axes:
    """How far each fit's objective was above its final value, step by step."""
    fits = [(title, fit, colour) for title, fit, colour in titled(results) if getattr(fit, "history", None) is not None]
    if not fits:
        raise InputError("progress needs a Fit that was made outside jit and vmap.")
    ax, handles = axes_or_new(ax), {}
    for title, fit, colour in fits:
        excess = fit.history - fit.history.min()
        (handles[title],) = ax.plot(
            np.arange(1, len(excess) + 1), excess, color=colour, marker="." * (len(excess) < 60)
        )
    ax.set_yscale("symlog", linthresh=1e-6)
    ax.set(xlabel="step", ylabel="nats above the final objective", ylim=(-2e-7, None))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    legend(ax, handles)
    return ax
