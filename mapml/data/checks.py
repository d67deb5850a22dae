"""Checks of arrays: their shapes, and that every cell is a finite number."""

import datetime
import re
from typing import Any

import jax
import numpy as np
import scipy.sparse

from mapml.arrays import Array, Tree, as_array, is_traced, namespace
from mapml.data.sources import as_numpy
from mapml.errors import InputError
from mapml.passes import first_where, total

EMPTY = "drop such rows or fill the missing cells"
DATES = "Convert dates and times to numbers, such as days since a start, or leave the column out."
TEXT_NUMBERS = "Convert them to numbers; for decimal commas, read the file with decimal=',' or decimal_comma=True."
_NUMBER = re.compile(r"[\s(+\u2212$€£¥-]*[.,]?\d[\d\s.,'\u2019]*([eE][+-]?\d+)?[\s)%$€£¥-]*")


def row_count(x: Tree) -> int | None:
    return None if x is None else jax.tree.leaves(x)[0].shape[0]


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


def array(name: str, value: Any) -> Array:
    """An array of any type with at least one row. Nothing is copied that need not be."""
    if scipy.sparse.issparse(value):
        raise InputError(f"{name} is a sparse matrix; pass {name}.toarray().")
    if np.ma.is_masked(value):
        raise InputError(f"{name} is masked at {place(np.argwhere(value.mask)[0])}; drop or fill such rows.")
    try:
        values = as_array(as_numpy(name, value) if hasattr(type(value), "columns") else value)
    except InputError:
        raise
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
    if values.dtype.kind in "mM":
        raise InputError(f"{name} holds {values.dtype} values, such as {values.flat[0]} at row 0. {DATES}")
    if values.dtype == jax.numpy.bfloat16:
        values = values.astype(np.float32)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{name} holds {values.dtype} values; convert them to real numbers.")
    if not values.dtype.isnative:
        values = values.astype(values.dtype.newbyteorder("="))
    if not is_finite(values) and (found := first_where(_is_not_finite, values)):
        value = "NaN" if np.isnan(found[1]) else "an infinite value"
        raise InputError(f"{name} has {value} at {place(found[0])}; {EMPTY}.")
    return values


def place(index: Any) -> str:
    row, *rest = (int(i) for i in index)
    return f"row {row}" + (f", column {rest[0] if len(rest) == 1 else tuple(rest)}" if rest else "")


def is_finite(values: Array) -> bool:
    if isinstance(values, np.ndarray) and values.flags.f_contiguous:
        values = values.T  # in the order of its memory
    return values.dtype.kind != "f" or not total(_has_no_number, values)


def is_missing(cell: Any) -> bool:
    """None, blank text, or anything that is not equal to itself: NaN, NaT and pandas' NA."""
    if isinstance(cell, str | bytes):
        return not cell.strip()
    return cell is None or (np.ndim(cell) == 0 and str(cell == cell) != "True")


def looks_like_number(cell: Any) -> bool:
    """In any country's spelling, as money or as a percentage."""
    return bool(_NUMBER.fullmatch(str(cell)))


def _is_not_finite(values: Array) -> Array:
    return ~namespace(values).isfinite(values)


def _has_no_number(values: Array) -> Array:
    return 1 - namespace(values).isfinite(values).all()


def _from_objects(name: str, values: np.ndarray) -> np.ndarray:
    for index, cell in np.ndenumerate(values):
        try:
            float(cell)
        except TypeError, ValueError:
            shown = cell.item() if isinstance(cell, np.generic) else cell
            if is_missing(shown):
                raise InputError(f"{name} has {shown!r} at {place(index)}; {EMPTY}.") from None
            is_date = isinstance(shown, datetime.date | datetime.time | datetime.timedelta)
            remedy = DATES if is_date else TEXT_NUMBERS if looks_like_number(shown) else "Correct it, or leave it out."
            raise InputError(f"{name} has {shown!r} at {place(index)}, which is not a number. {remedy}") from None
    for index, cell in np.ndenumerate(values):
        if isinstance(cell, str | bytes):
            raise InputError(f"{name} holds numbers as text, such as {str(cell)!r} at {place(index)}. {TEXT_NUMBERS}")
    return values.astype(float)
