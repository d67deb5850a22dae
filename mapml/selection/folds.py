"""Splits of the rows into those that train and those that are held out."""

from typing import Any, NamedTuple

import numpy as np

from mapml import labels
from mapml.arrays import host_random
from mapml.data import array, check_count
from mapml.errors import InputError


class Fold(NamedTuple):
    train: np.ndarray
    test: np.ndarray


def folds_of(folds: Any, rows: int, classes: np.ndarray | None, key: Any) -> list[Fold]:
    """From a count, a label for each row, or pairs of indices. `classes` are spread evenly over counted folds."""
    if not np.iterable(folds):
        if hasattr(folds, "split"):
            raise InputError("folds takes a splitter's pairs, not the splitter: pass folds=list(splitter.split(x, y)).")
        check_count("folds", folds, 2)
        if folds > rows:
            raise InputError(f"There are {rows} rows, which is too few for {folds} folds.")
        order = host_random(key).permutation(rows)
        order = order if classes is None else order[np.argsort(classes[order], kind="stable")]
        return _by_label(np.argsort(order) % folds)
    entries: Any = folds if hasattr(folds, "__array__") else list(folds)
    if len(entries) and isinstance(next(iter(entries)), tuple | list | np.ndarray):
        return [_pair(index, pair, rows) for index, pair in enumerate(entries)]
    if (names := array("folds", entries)).shape != (rows,):
        raise InputError(f"folds has {len(names)} labels, but there are {rows} rows.")
    if len(labels.distinct(names, "folds")) < 2:
        raise InputError("folds gives every row the same label, which leaves none to train on.")
    return _by_label(names)


def _by_label(names: np.ndarray) -> list[Fold]:
    return [Fold(np.flatnonzero(names != name), np.flatnonzero(names == name)) for name in np.unique(names)]


def _pair(index: int, pair: Any, rows: int) -> Fold:
    if len(pair) != 2:
        raise InputError(f"folds[{index}] must be a pair (training rows, held-out rows).")
    sides = [array(f"folds[{index}]", side) for side in pair]
    sides = [np.flatnonzero(side) if side.dtype == bool and side.shape == (rows,) else side for side in sides]
    if not all(s.ndim == 1 and len(s) and s.dtype.kind in "iu" and 0 <= s.min() <= s.max() < rows for s in sides):
        raise InputError(
            f"folds[{index}] must hold row numbers from 0 to {rows - 1}, or masks, with some on each side."
        )
    if len(both := np.intersect1d(*sides)):
        raise InputError(f"folds[{index}] both trains on row {both[0]} and holds it out.")
    return Fold(*sides)
