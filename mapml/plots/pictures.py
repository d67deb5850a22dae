"""Grids of small pictures, each on a single axes."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mapml.data import array, numbers
from mapml.errors import InputError
from mapml.functions import Linear
from mapml.likelihoods import Classifier
from mapml.plots.classes import class_names
from mapml.plots.common import axes_or_new
from mapml.results.fit import Fit
from mapml.results.form import Result

MAX_TILES = 400
_GAP_BESIDE, _GAP_FOR_CAPTION = 0.1, 0.35  # of a tile


def templates(result: Any, shape: Any, *, names: Any = None, ax: Axes | None = None) -> Axes:
    """A linear classifier's coefficients as one picture of `shape` for each class; a posterior's mean ones.

    Red, or a bright colour channel, speaks for the class. Two classes share one picture, for the second.
    """
    model = result.model if isinstance(result, Result) else None
    if not (model and isinstance(model.function, Linear) and isinstance(model.likelihood, Classifier)):
        raise InputError("templates needs a fit or posterior of functions.linear() with bernoulli or categorical.")
    coef = np.asarray((result.params if isinstance(result, Fit) else result.mean)["coef"])
    if np.ndim(shape) != 1 or math.prod(shape) != len(coef):
        raise InputError(f"shape must be that of one picture, with {len(coef)} entries in all, not {shape!r}.")
    captions = class_names(model.likelihood.classes, names)
    if coef.ndim == 1:
        captions = [f"{captions[1]} against {captions[0]}"]
    else:
        coef = coef - coef.mean(axis=1, keepdims=True)  # what all classes share decides nothing
    tiles = _pictures("shape", coef.T.reshape(-1, *shape))
    # A few extreme pixels would wash the rest out.
    reach = np.quantile(abs(tiles), 0.995) or abs(tiles).max() or 1.0
    columns = min(len(tiles), max(5, math.ceil(len(tiles) ** 0.5)))
    return _mosaic(ax, 0.5 + tiles / reach / 2, columns, captions, ["0.1"] * len(tiles), "RdBu_r")


def neighbors(
    train: Any,
    queries: Any,
    indices: Any,
    *,
    labels: Any = None,
    truth: Any = None,
    names: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """A line for each picture in `queries`: itself, then the pictures of `train` in its row of `indices`.

    `labels` (of `train`) and `truth` (of `queries`) become captions, red where a neighbour's differs.
    """
    train, queries, indices = array("train", train), array("queries", queries), array("indices", indices)
    if indices.ndim != 2 or len(indices) != len(queries) or indices.dtype.kind not in "iu":
        raise InputError(f"indices must have a row of integers for each of the {len(queries)} queries, as from search.")
    if indices.min() < 0 or indices.max() >= len(train) or train.shape[1:] != queries.shape[1:]:
        raise InputError("indices must point into train, and its pictures must have the shape of the queries.")
    for name, given, count in (("labels", labels, len(train)), ("truth", truth, len(queries))):
        if given is not None and np.shape(given) != (count,):
            raise InputError(f"{name} must be {count} labels, one for each picture, not of shape {np.shape(given)}.")
    _check_count(indices.size + len(queries))
    lines = np.concatenate([queries[:, None], train[indices]], axis=1)
    tiles = _pictures("train and queries", lines.reshape(-1, *train.shape[1:]))
    captions, colours = [], []
    for line, found in enumerate(indices):
        own = None if truth is None else np.asarray(truth)[line]
        theirs = [] if labels is None else np.asarray(labels)[found].tolist()
        captions += ["query"] if own is None else class_names(np.ravel(own).tolist(), names)
        captions += class_names(theirs, names) or [f"row {row}" for row in found]
        colours += ["C0", *(["0.1" if own in (None, label) else "C3" for label in theirs] or ["0.1"] * len(found))]
    return _mosaic(ax, (tiles - tiles.min()) / (np.ptp(tiles) or 1), lines.shape[1], captions, colours, "gray")


def _check_count(count: int) -> None:
    if count > MAX_TILES:
        raise InputError(f"This plot would have {count:,} pictures; the limit is {MAX_TILES}.")


def _pictures(name: str, tiles: np.ndarray) -> np.ndarray:
    _check_count(len(tiles))
    tiles = tiles[..., 0] if tiles.shape[3:] == (1,) else tiles
    if tiles.ndim < 3 or tiles.shape[3:] not in ((), (3,)):
        raise InputError(f"{name} must give pictures of (height, width) or (height, width, 3), not {tiles.shape[1:]}.")
    return numbers(name, tiles).astype(float)


def _mosaic(
    ax: Axes | None, tiles: np.ndarray, columns: int, captions: list[str], colours: list[str], shades: str
) -> Axes:
    """`tiles` run from 0 to 1."""
    (height, width), lines, is_new = tiles.shape[1:3], -(-len(tiles) // columns), ax is None
    across, down = width * (1 + _GAP_BESIDE), height * (1 + _GAP_FOR_CAPTION)
    ax = axes_or_new(ax)
    for i, (tile, caption, colour) in enumerate(zip(tiles.clip(0, 1), captions, colours, strict=True)):
        left, bottom = i % columns * across, (i // columns + 1) * down
        extent = left, left + width, bottom, bottom - height
        ax.imshow(tile, cmap=shades, vmin=0, vmax=1, extent=extent, interpolation="nearest")
        ax.text(left + width / 2, bottom - height, caption, ha="center", va="bottom", color=colour, fontsize=8)
    ax.set(xlim=(0, (columns - 1) * across + width), ylim=(lines * down, 0))
    ax.set_axis_off()
    if is_new:
        inches = max(0.8, 4 / columns)
        ax.figure.set_size_inches(inches * columns, inches * lines * np.clip(down / across, 0.3, 3))  # type: ignore[union-attr]
    return ax
