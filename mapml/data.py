"""The checked way in: whatever the user passed becomes finite numeric arrays with rows first."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse

from mapml.arrays import Array, Tree, as_array, as_float, is_traced, namespace
from mapml.errors import InputError, listing, suggestion
from mapml.model import Model, ReadyFunction, ReadyLikelihood
from mapml.threads import stretches, sum_over


class Data(NamedTuple):
    x: Tree
    y: Array
    weights: Array | None


def prepare(model: Model, x: Any, y: Any, weights: Any = None) -> tuple[Model, Data]:
    """Check the data, and return them with the model bound to their columns and classes."""
    if not isinstance(model, Model):
        raise InputError(f"The first argument must be a mapml.Model, not {type(model).__name__}.")
    _check_indexes(x, y, weights)
    x, y = inputs(model, x), array("y", y)
    check_lengths(x, y)
    weights = None if weights is None else _weights(weights, len(y))
    function, likelihood = model.function, model.likelihood
    if isinstance(function, ReadyFunction):
        function = function.bind(x, weights)
    if isinstance(likelihood, ReadyLikelihood):
        likelihood = likelihood.bind(y)
    model = model.replace(function=function, likelihood=likelihood)
    return model, Data(x, targets(likelihood, y), weights)


def inputs(model: Model, x: Any) -> Tree:
    """`x` as None, an array or a dict of arrays. Columns that are known to be unread are left out."""
    if x is None:
        return None
    if not (isinstance(x, Mapping) or hasattr(x, "columns")):
        return numbers("x", array("x", x))
    names = list(x if isinstance(x, Mapping) else x.columns)
    if isinstance(model.function, ReadyFunction) and isinstance(model.likelihood, ReadyLikelihood):
        read = model.function.columns_read()
        check_columns(read or (), names)
        names = list(read or names)
    if not names:
        raise InputError("x has no columns.")
    columns = {name: numbers(f"x[{name!r}]", array(f"x[{name!r}]", x[name])) for name in names}
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        counts = listing(f"{name!r} has {len(column)}" for name, column in columns.items())
        raise InputError(f"The columns of x have {len(lengths)} different numbers of rows: {counts}.")
    return columns


def targets(likelihood: Any, y: Any) -> Array:
    """`y` as the numbers that a bound likelihood is over."""
    y = array("y", y)
    if isinstance(likelihood, ReadyLikelihood):
        y = likelihood.encode(y)
    return as_float(numbers("y", y))


def row_count(x: Tree) -> int | None:
    return None if x is None else len(jax.tree.leaves(x)[0])


def check_lengths(x: Tree, y: Array) -> None:
    if row_count(x) not in (None, len(y)):
        raise InputError(f"x has {row_count(x)} rows but y has {len(y)}. Rows go on the first axis of both.")


def check_target_shape(shape: tuple[int, ...], y_shape: tuple[int, ...]) -> None:
    """Outputs (5,) against targets (5, 1) would broadcast to 25 pairs, and fit the wrong thing in silence."""
    if not fits_within(shape, y_shape):
        raise InputError(
            f"The model describes targets of shape {shape}, but y has shape {y_shape}. "
            "Reshape y or the function's outputs so that they agree."
        )


def fits_within(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether `shape` broadcasts to `target` without enlarging it."""
    aligned = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in aligned)


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def check_columns(wanted: Any, present: Any) -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"x has no column {name!r}; it has {listing(present)}.{suggestion(name, present)}")


def as_columns(columns: Any) -> tuple[Any, ...] | None:
    if columns is None:
        return None
    chosen = (columns,) if isinstance(columns, str | int) else tuple(columns)
    if not chosen or any(isinstance(column, bool | np.bool_) for column in chosen):
        raise InputError(f"columns must list names or positions, not {columns!r}.")
    return tuple(column.item() if isinstance(column, np.generic) else column for column in chosen)


def table_of(x: Tree, columns: tuple[Any, ...] | None) -> Array:
    """The chosen columns side by side; a view of `x` where possible."""
    if x is None:
        raise InputError("A ready function needs x, but it is None.")
    if isinstance(x, Mapping):
        check_columns(columns or (), x)
        chosen = [as_array(x[name]) for name in columns or x]
        return namespace(chosen).concatenate([column.reshape(column.shape[0], -1) for column in chosen], axis=1)
    table = as_array(x)
    table = table.reshape(table.shape[0], -1)
    if columns is None:
        return table
    if not all(isinstance(column, int) for column in columns):
        raise InputError(f"The columns {list(columns)} are read by name, so x must be a dict or frame.")
    check_columns(columns, range(-table.shape[1], table.shape[1]))
    return table[:, np.array(columns)]


def array(name: str, value: Any) -> Array:
    """An array of any type with at least one row. Nothing is copied that need not be."""
    if scipy.sparse.issparse(value):
        raise InputError(f"{name} is a sparse matrix; pass {name}.toarray().")
    if np.ma.is_masked(value):
        raise InputError(f"{name} is masked at {place(np.argwhere(value.mask)[0])}; drop or fill such rows.")
    try:
        values = as_array(value)
    except ValueError as error:
        raise InputError(f"The rows of {name} differ in length.") from error
    if values.ndim == 0:
        raise InputError(f"{name} must have rows on its first axis, but it is {value!r}.")
    if values.size == 0:
        raise InputError(f"{name} is empty: its shape is {values.shape}.")
    return values


def numbers(name: str, values: Array) -> Array:
    """The same array, once it is known to hold only finite real numbers."""
    if is_traced(values):
        return values
    if values.dtype.kind in "OUST":
        values = _from_objects(name, values)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {values.dtype} values; convert them to real numbers.")
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if values.dtype.kind == "f" and sum_over(stretches(values), lambda rows: not np.isfinite(values[rows]).all()):
        rows = next(rows for rows in stretches(values) if not np.isfinite(values[rows]).all())
        index = np.argwhere(~np.isfinite(values[rows]))[0]
        index[0] += rows.start
        value = "NaN" if np.isnan(values[tuple(index)]) else "an infinite value"
        raise InputError(f"{name} has {value} at {place(index)}; drop or fill such rows.")
    return values


def place(index: Any) -> str:
    row, *rest = (int(i) for i in index)
    return f"row {row}" + (f", column {rest[0] if len(rest) == 1 else tuple(rest)}" if rest else "")


def _from_objects(name: str, values: np.ndarray) -> np.ndarray:
    for index, cell in np.ndenumerate(values):
        try:
            float(cell)
        except (TypeError, ValueError):
            shown = cell.item() if isinstance(cell, np.generic) else cell
            raise InputError(f"{name} has {shown!r} at {place(index)}, which is not a number.") from None
    if any(isinstance(cell, str | bytes) for cell in values.flat):
        raise InputError(f"{name} holds numbers as text; convert them with .astype(float).")
    return values.astype(float)


def _weights(weights: Any, rows: int) -> Array:
    weights = as_float(numbers("weights", array("weights", weights)))
    if weights.shape != (rows,):
        raise InputError(f"weights must have shape ({rows},), one for each row, not {weights.shape}.")
    if not is_traced(weights):
        if (negative := np.flatnonzero(weights < 0)).size:
            raise InputError(f"weights is negative at row {negative[0]}; weights are counts of rows.")
        if not weights.any():
            raise InputError("weights are all zero, which leaves no rows.")
    return weights


def _check_indexes(*arguments: Any) -> None:
    indexes = [a.index for a in arguments if hasattr(getattr(a, "index", None), "equals")]
    if any(len(index) == len(indexes[0]) and not index.equals(indexes[0]) for index in indexes[1:]):
        raise InputError(
            "The pandas indexes of x, y and weights disagree, so their rows may not belong together. "
            "Align them, or pass .to_numpy() to pair rows by position."
        )
