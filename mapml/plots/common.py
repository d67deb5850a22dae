"""What the plots share."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from mapml.errors import InputError, listing, suggestion
from mapml.results.form import Result
from mapml.selection.comparison import TITLES, Comparison

_COLOURS = {"ML": "C3", "MAP": "C1", "Laplace": "C2", "NUTS": "C0"}


def titled(results: Any) -> list[tuple[str, Any, str]]:
    """Each result with its title and colour. An estimator has the same colour in every plot."""
    if isinstance(results, Comparison):
        results = {TITLES[key]: result for key, result in results.results.items() if result is not None}
    elif isinstance(results, Result):
        results = {results.method.split()[0]: results}
    if not (isinstance(results, Mapping) and results and all(isinstance(r, Result) for r in results.values())):
        raise InputError("Expected a Fit, a Posterior, a Comparison, or a dict of fits and posteriors.")
    standard = set(results) <= set(_COLOURS)
    return [
        (f"{title}" + " (not converged)" * (not result.converged), result, _COLOURS[title] if standard else f"C{i}")
        for i, (title, result) in enumerate(results.items())
    ]


def axes_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def row_of_axes(axes: Any, count: int, height: float) -> np.ndarray:
    """One for each of `count` panels, stacked if they are new."""
    if axes is None:
        axes = plt.subplots(count, figsize=(7, 0.8 + height * count), layout="constrained")[1]
    if np.size(axes) != count:
        raise InputError(f"This plot needs {count} axes, one for each parameter, not {np.size(axes)}.")
    return np.ravel(axes)


def chosen_entries(wanted: Sequence[str] | str | None, names: Sequence[str], most: int) -> list[str]:
    """Entries by their own names or their parameter's: "coef" stands for "coef[0]", "coef[1]", ..."""
    chosen = list(names) if wanted is None else []
    for name in [wanted] if isinstance(wanted, str) else wanted or ():
        found = [entry for entry in names if entry == name or entry.startswith((f"{name}[", f"{name}."))]
        if not found:
            raise InputError(f"There is no parameter {name!r}, only {listing(names)}.{suggestion(name, names)}")
        chosen += found
    if len(chosen) > most:
        raise InputError(f"{len(chosen)} entries are too many for this plot; pick up to {most} with names=[...].")
    return chosen


def plain(text: Any) -> str:
    """Matplotlib would read the text between two dollar signs as a formula."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, handles: dict[str, Any]) -> None:
    """With explicit handles, since a label that starts with an underscore would be dropped."""
    box = ax.legend(list(handles.values()), ["."] * len(handles))
    for text, label in zip(box.get_texts(), handles, strict=True):
        text.set_text(plain(label))
