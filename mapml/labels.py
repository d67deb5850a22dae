"""Class labels of any sortable type, and their indices."""

from typing import Any

import numpy as np

from mapml.arrays import Array, Distant, is_traced, namespace
from mapml.data import numbers, place
from mapml.data.checks import EMPTY, is_missing
from mapml.errors import InputError, listing
from mapml.passes import derived, first_where, least, total

type Classes = tuple[Any, ...]

_MOST_TO_FIND = 2000  # among distant rows, where each takes a pass


def as_classes(classes: Any) -> Classes | None:
    if classes is None:
        return None
    if np.ndim(classes) != 1 or len(set(values := tuple(np.asarray(classes).tolist()))) != len(values):
        raise InputError(f"classes must list each label once, as in [0, 1, 2], not {classes!r}.")
    return values


def distinct(y: Array, name: str = "y") -> Classes:
    """The sorted labels that occur in `y`."""
    if isinstance(y, Distant):
        return _in_order(numbers(name, y).reshape(len(y), -1), name)
    if y.dtype.kind in "OU":
        is_text = set(map(type, cells := y.ravel().tolist())) == {str}
        if is_text and not any(map(is_missing, found := set(cells))):
            return tuple(sorted(found))  # NumPy sorts text slowly.
        missing = np.array(
            [not isinstance(cell, str | int | float | np.generic) or is_missing(cell) for cell in y.flat]
        )
    else:
        missing = ~np.isfinite(y) if y.dtype.kind == "f" else np.zeros(1, bool)
    if missing.any():
        raise InputError(f"{name} has a missing label at {place(np.argwhere(missing.reshape(y.shape))[0])}; {EMPTY}.")
    try:
        return tuple(np.unique(y).tolist())
    except TypeError as error:
        raise InputError(f"{name} mixes labels that cannot be sorted together, such as text and numbers.") from error


def is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.shape[1] < 2:
        return False
    return is_traced(y) or (y.dtype.kind in "biuf" and not total(_count_not_hot, y))


def indices(y: Array, classes: Classes) -> Array:
    """The position of each label in `classes`. Under a trace an unknown label becomes -1: impossible."""
    if isinstance(y, Distant) and not all(isinstance(label, int | float) for label in classes):
        raise InputError(f"y holds numbers, but the classes are {listing(classes)}.")
    index = derived(_positions, y, classes) if isinstance(y, Distant) else _positions(y, classes)
    if unknown := first_where(_is_unknown, index):
        label = np.asarray(y[unknown[0][0]]).item()
        raise InputError(f"y has {label!r} at {place(unknown[0])}, which is not one of the classes {listing(classes)}.")
    return index


def label_of(index: Array, classes: Classes) -> Array:
    table = np.asarray(classes)
    if is_traced(index) and table.dtype.kind not in "biuf":
        raise InputError("Under jit or vmap labels must be numbers; take the argmax of probs and look it up outside.")
    return namespace(index).asarray(table)[index.astype(int)]


def _positions(y: Array, classes: Classes) -> Array:
    index = namespace(y).full(y.shape, -1.0)
    for position, label in enumerate(classes):
        index = index + (position + 1) * (y == label)
    return index


def _is_unknown(index: Array) -> Array:
    return index < 0


def _count_not_hot(y: Array) -> Array:
    return (((y != 0) & (y != 1)).any(axis=1) | (y.sum(axis=1) != 1)).sum()


def _in_order(y: Distant, name: str) -> Classes:
    """Each label is the least one above the last, which needs neither a sort nor the rows in one place."""
    found = [np.float64(-np.inf)]
    while (label := least(_least_above, y, found[-1])) < np.inf:
        found.append(label)
        if len(found) > _MOST_TO_FIND:
            raise InputError(f"{name} has over {_MOST_TO_FIND:,} different values. If they are classes, list them.")
    return tuple(np.array(found[1:]).astype(y.dtype).tolist())


def _least_above(y: Array, last: Array) -> Array:
    return namespace(y).where(y > last, y, np.inf).min()
