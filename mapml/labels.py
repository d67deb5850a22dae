"""Class labels of any sortable type, and their indices."""

from typing import Any

import numpy as np

from mapml.arrays import Array, is_traced, namespace
from mapml.data import place
from mapml.errors import InputError, listing

Classes = tuple[Any, ...]


def as_classes(classes: Any) -> Classes | None:
    if classes is None:
        return None
    if np.ndim(classes) != 1 or len(set(values := tuple(np.asarray(classes).tolist()))) != len(values):
        raise InputError(f"classes must list each label once, as in [0, 1, 2], not {classes!r}.")
    return values


def distinct(y: np.ndarray, name: str = "y") -> Classes:
    """The sorted labels that occur in `y`."""
    if y.dtype.kind == "O":
        missing = np.array([not isinstance(cell, str | int | float | np.generic) or cell != cell for cell in y.flat])
    else:
        missing = ~np.isfinite(y) if y.dtype.kind == "f" else np.zeros(1, bool)
    if missing.any():
        raise InputError(f"{name} has a missing label at {place(np.argwhere(missing.reshape(y.shape))[0])}.")
    try:
        return tuple(np.unique(y).tolist())
    except TypeError as error:
        raise InputError(f"{name} mixes labels that cannot be sorted together, such as text and numbers.") from error


def is_one_hot(y: Array) -> bool:
    if y.ndim != 2 or y.shape[1] < 2:
        return False
    return is_traced(y) or bool(y.dtype.kind in "biuf" and ((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def indices(y: Array, classes: Classes) -> Array:
    """The position of each label in `classes`. Under a trace an unknown label becomes -1: impossible."""
    index = namespace(y).full(y.shape, -1.0)
    for position, label in enumerate(classes):
        index = index + (position + 1) * (y == label)
    if not is_traced(y) and (index < 0).any():
        where = np.argwhere(index < 0)[0]
        label = np.asarray(y[tuple(where)]).item()
        raise InputError(f"y has {label!r} at {place(where)}, which is not one of the classes {listing(classes)}.")
    return index


def label_of(index: Array, classes: Classes) -> Array:
    table = np.asarray(classes)
    if is_traced(index) and table.dtype.kind not in "biuf":
        raise InputError("Under jit or vmap labels must be numbers; take the argmax of probs and look it up outside.")
    return namespace(index).asarray(table)[index.astype(int)]
