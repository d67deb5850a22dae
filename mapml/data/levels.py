"""Text and categorical columns as indicators, and the text that must not be taken for categories."""

import datetime
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mapml.data.checks import DATES, EMPTY, TEXT_NUMBERS, is_missing, looks_like_number
from mapml.data.sources import factorized, kind_of, own_order
from mapml.errors import InputError, listing, suggestion

type Levels = tuple[Any, ...]

FLAG: Levels = (False, True)
_ZERO_ONE: Levels = ("0", "1")  # As numbers, these categories would equal FLAG, which lets any number through.
MAX_INDICATOR_CELLS = 250_000_000
_FEW_LEVELS, _NEARLY_EVERY_ROW = 4, 0.75
_LEVELS_TO_READ = 1000
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DATE = re.compile(
    rf"\s*(\d{{1,4}}([-/.])\d\d?\2\d{{1,4}}|(19|20)\d\d[-/][01]\d|\d\d?\.?[- ]{_MONTH}[- ,]+\d{{2,4}}"
    rf"|{_MONTH}[- ](\d\d?,? )?\d{{4}}|\d\d?:\d\d(:\d\d)?)([T ,]+\d.*)?\s*",
    re.IGNORECASE,
)


class Indicators(NamedTuple):
    """One column for each level but the first."""

    positions: np.ndarray  # of each row's level
    levels: Levels


def indicators(label: str, column: Any, levels: Levels | None) -> Indicators | None:
    """For known `levels`, or else those that occur. None if the column turns out to hold numbers."""
    try:
        positions, cells = factorized(column)
    except TypeError:  # Its cells are lists or arrays.
        if levels is None:
            return None
        raise InputError(f"{label} must have one of its levels in each row: {listing(levels)}.") from None

    def first(is_at_fault: Callable[[Any], Any]) -> tuple[Any, int] | None:
        if not (faults := np.array([bool(is_at_fault(cell)) for cell in cells])).any():
            return None
        row = int(faults[positions].argmax())
        return cells[positions[row]], row

    is_declared = kind_of(column) == "C"
    if levels is None and not is_declared and not any(isinstance(cell, str | bytes) for cell in cells):
        return None
    if found := first(is_missing):
        raise InputError(f"{label} is empty at row {found[1]}; {EMPTY}, perhaps with a level such as 'unknown'.")
    if levels is None and not is_declared:
        _check_text(label, cells, first)
    cells = [_plain(cell) for cell in cells]
    if levels is None:
        _check_repeats(label, cells, positions)
        order, present = own_order(column), set(cells)
        levels = tuple(sorted(present, key=str) if order is None else filter(present.__contains__, map(_plain, order)))
        levels = _ZERO_ONE if levels == FLAG and not isinstance(levels[0], bool) else levels
    place = {level: position for position, level in enumerate(levels)} | ({0: 0, 1: 1} if levels == _ZERO_ONE else {})
    if found := first(lambda cell: cell not in place):
        raise InputError(
            f"{label} has {found[0]!r} at row {found[1]}, a level that was not seen in fitting. The levels are "
            f"{listing(map(repr, levels))}.{suggestion(found[0], levels)} Replace it, drop such rows, or refit with it."
        )
    if len(positions) * (len(levels) - 1) > MAX_INDICATOR_CELLS:
        raise InputError(
            f"{label} has {len(levels):,} levels in {len(positions):,} rows; the limit is {MAX_INDICATOR_CELLS:,} "
            "indicator cells. Merge rare levels, or number them and use functions.grouped."
        )
    return Indicators(np.array([place[cell] for cell in cells])[positions], levels)


def _check_text(label: str, cells: list[Any], first: Callable[[Callable[[Any], Any]], Any]) -> None:
    some = cells[:_LEVELS_TO_READ]
    if 2 * sum(map(_is_date, some)) >= len(some):
        cell, row = first(_is_date)
        raise InputError(f"{label} holds dates or times as text, such as {cell!r} at row {row}. {DATES}")
    if 2 * sum(map(looks_like_number, some)) >= len(some):
        # The cell that kept the column from being read as numbers, if there is one.
        cell, row = first(lambda cell: not _is_float(cell)) or first(lambda cell: isinstance(cell, str | bytes))
        raise InputError(
            f"{label} holds numbers as text, and has {cell!r} at row {row}. {TEXT_NUMBERS} If they are labels, "
            "make the column categorical."
        )


def _check_repeats(label: str, cells: list[Any], positions: np.ndarray) -> None:
    if len(cells) > max(_FEW_LEVELS, _NEARLY_EVERY_ROW * len(positions)):
        row = int((np.bincount(positions) == 1)[positions].argmax())
        raise InputError(
            f"{label} looks like an identifier: it has {len(cells):,} levels in {len(positions):,} rows, and "
            f"{cells[positions[row]]!r} is only at row {row}. Drop the column, or name the others in columns=[...]."
        )


def _is_date(cell: Any) -> bool:
    return isinstance(cell, datetime.date | datetime.time) or (isinstance(cell, str) and bool(_DATE.fullmatch(cell)))


def _is_float(cell: Any) -> bool:
    try:
        return bool(np.isfinite(float(cell)))
    except TypeError, ValueError:
        return False


def _plain(cell: Any) -> Any:
    """A level as something that can be saved, such as the text of an interval from `pandas.cut`."""
    cell = cell.item() if isinstance(cell, np.generic) else cell
    if isinstance(cell, bytes):
        return cell.decode(errors="backslashreplace")
    return cell if type(cell) in (str, int, float, bool) else str(cell)
