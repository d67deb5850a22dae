"""Named columns: one table for the ready functions, and single columns for the user's own code."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mapml.arrays import Array, Tree, as_array, is_distant, is_traced, namespace, record, static
from mapml.data.checks import array, is_finite, looks_like_number, numbers
from mapml.data.levels import FLAG, Levels, indicators
from mapml.data.sources import Source, check_columns, explained, is_frame, is_series, kind_of, name_of
from mapml.errors import InputError, listing
from mapml.passes import derived
from mapml.threads import each_run

type Coding = int | Levels  # how a column enters a table: as so many numbers a row, or as indicators of these levels

_CELLS_AT_ONCE = 1 << 16
_OWN_CODE = (
    " Only linear, polynomial and mlp turn text into indicators. For your own code, number the levels from 0, "
    "as pandas.factorize does."
)


@record
class Frame(Mapping[Any, Array]):
    """Checked columns, as a pytree. One that is unusable raises its error if it is read, and not before."""

    table: Array | None  # the columns of `coding`, side by side
    apart: tuple[Array, ...]  # the columns of `apart_names`
    names: tuple[Any, ...] = static()
    coding: tuple[tuple[Any, Coding], ...] = static()
    apart_names: tuple[Any, ...] = static()
    refusals: tuple[tuple[Any, str], ...] = static()

    def __getitem__(self, name: Any) -> Array:
        if name in self.apart_names:
            return self.apart[self.apart_names.index(name)]
        if (refusal := dict(self.refusals).get(name)) is not None:
            raise InputError(refusal)
        first, last, coding = self._spans[name]
        return as_array(self.table)[:, first if coding in (1, FLAG) else slice(first, last)]

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[Any]:
        """Sorted, as JAX orders a dict."""
        return iter(sorted(self.names, key=lambda name: (type(name).__name__, name)))

    def __len__(self) -> int:
        return len(self.names)

    def table_of(self, columns: Sequence[Any]) -> Array:
        """A view, if they are neighbours."""
        table, runs = as_array(self.table), list[tuple[int, int]]()
        if columns == tuple(name for name, _ in self.coding):
            return table
        for first, last, _ in map(self._spans.__getitem__, columns):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == first else first, last))
        pieces = [table[:, first:last] for first, last in runs]
        return pieces[0] if len(pieces) == 1 else namespace(table).concatenate(pieces, axis=1)

    def row_shapes(self) -> tuple[tuple[Any, tuple[int, ...]], ...]:
        """The shape of one row of each column of numbers."""
        packed = {name: (width_of(c),) * (width_of(c) > 1) for name, c in self.coding if not has_levels(c)}
        return tuple((packed | {n: a.shape[1:] for n, a in zip(self.apart_names, self.apart, strict=True)}).items())

    @functools.cached_property
    def _spans(self) -> dict[Any, tuple[int, int, Coding]]:
        edges = itertools.accumulate((width_of(coding) for _, coding in self.coding), initial=0)
        return {name: (*span, c) for (name, c), span in zip(self.coding, itertools.pairwise(edges), strict=True)}


class TableReader:
    """A ready function that reads `x` as one table of numbers."""

    columns: tuple[Any, ...] | None
    coding: tuple[Coding, ...] | None  # for each of `columns`; empty if it was bound to an array, and None before

    def readers(self) -> list[TableReader | None]:
        return [self]

    def with_coding(self, x: Tree) -> Self:
        """The same function, knowing the columns and levels of `x` unless it already knows others."""
        if self.coding is not None:
            return self
        found: dict[str, Any] = {"coding": ()}
        if is_frame(x):
            frame = self._frame(x)
            columns, coding = self.columns or frame.names, dict(frame.coding)
            found = {"columns": columns, "coding": tuple(coding[name] for name in columns)}
        return dataclasses.replace(self, **found)  # type: ignore[type-var]

    def table(self, x: Tree) -> Array:
        """The chosen columns side by side; a view of `x` where possible."""
        if x is None:
            raise InputError("A ready function needs x, but it is None.")
        if is_distant(x) and self.columns not in (None, tuple(name for name, _ in getattr(x, "coding", ()))):
            return derived(_table_of, x, self)
        if is_frame(x):
            frame = self._frame(x)
            if not (table := frame.table_of(self.columns or frame.names)).shape[1]:
                raise InputError(f"x has one level in all rows of {listing(self.columns or frame)}. Use other columns.")
            return table
        table = as_array(x)
        table = table.reshape(table.shape[0], -1)
        if self.columns is None:
            return table
        if not all(isinstance(column, int) for column in self.columns) or any(map(has_levels, self.coding or ())):
            raise InputError(f"The columns {listing(self.columns)} are read by name, so x must be a dict or frame.")
        check_columns(self.columns, range(-table.shape[1], table.shape[1]))
        return table[:, np.array(self.columns)]

    def table_names(self, prefix: str = "") -> list[str] | None:
        """Of the table's columns, if they have any. `prefix` goes before a name that is a number."""
        names = []
        for column, coding in zip(self.columns or (), self.coding or (), strict=False):
            name = f"{prefix * isinstance(column, int)}{column}"
            entries = range(coding) if isinstance(coding, int) else coding[1:]
            names += [name] if coding in (1, FLAG) else [f"{name}[{entry}]" for entry in entries]
        return names or None

    def _frame(self, x: Any) -> Frame:
        is_packed = isinstance(x, Frame) and dict(x.coding).keys() >= set(self.columns or x.names)
        return x if is_packed else read(x, [self])


def readers_in(function: Any) -> list[TableReader | None]:
    """The parts of a function that read `x`. None stands for one that is handed `x` itself."""
    return function.readers() if hasattr(function, "readers") else [None]


def width_of(coding: Coding) -> int:
    return coding if isinstance(coding, int) else len(coding) - 1


def has_levels(coding: Coding | None) -> bool:
    return isinstance(coding, tuple) and coding != FLAG


def as_columns(columns: Any) -> tuple[Any, ...] | None:
    if columns is None:
        return None
    chosen = (columns,) if isinstance(columns, str | int) else tuple(columns)
    if not chosen or any(isinstance(column, bool | np.bool_) for column in chosen):
        raise InputError(f"columns must list names or positions, not {columns!r}.")
    return tuple(column.item() if isinstance(column, np.generic) else column for column in chosen)


def name_for_column(x: Any, readers: list[TableReader | None]) -> Any:
    """The name under which a lone column is read as a frame, or None if it is to stay an array."""
    parts = [reader for reader in readers if reader is not None]
    if not parts or not (is_series(x) or any(part.coding for part in parts)):
        return None
    is_text = is_series(x) and kind_of(x) in "OC"
    if len(parts) < len(readers) and not (is_text or all(part.coding for part in parts)):
        return None
    named = {name for part in parts for name in part.columns or ()}
    if any(part.coding for part in parts):
        is_lone = len(named) == 1 and array("x", x).shape[1:] in ((), (1,))
        return name_of(x) or named.pop() if is_lone else None
    if any(part.coding == () for part in parts) or any(isinstance(name, int) for name in named):
        return None
    return name_of(x) or ("x" if is_text else None)


def read(x: Any, readers: list[TableReader | None]) -> Any:
    """A `Frame` for these readers, or a plain dict where that can do its work."""
    parts = [reader for reader in readers if reader is not None]
    is_open = len(parts) < len(readers)
    chosen = list(dict.fromkeys(name for part in parts for name in part.columns or ()))
    reads_all = is_open or any(part.columns is None for part in parts)
    source = Source("x", x, chosen, only_those=not reads_all)
    known: dict[Any, Coding | None] = {}
    for part in parts:
        names = part.columns or source.names
        default = None if part.coding is None else 1  # Once bound to an array, it takes numbers only.
        for name, own in zip(names, part.coding or [default] * len(names), strict=True):
            known[name] = known.get(name) or own
    table, coding = _packed(source, known) if known else (None, {})
    apart, refusals = _apart(source, coding) if is_open else ({}, {})
    lengths = {name: len(column) for name, column in apart.items()}
    _check_lengths("x", lengths if table is None else {next(iter(known)): len(table)} | lengths)
    if table is None and not apart:
        raise InputError(next(iter(refusals.values())))
    if table is None and not refusals and len(set(map(type, apart))) == 1:
        return apart
    names = tuple(source.names if reads_all else known)
    return Frame(table, tuple(apart.values()), names, tuple(coding.items()), tuple(apart), tuple(refusals.items()))


def matched_tables(**frames: Any) -> list[Any]:
    """Each frame as a table of numbers, with the columns of the first frame. Anything else is left as it is."""
    names, tables = None, []
    for role, x in frames.items():
        if is_frame(x):
            with explained(role, x):
                source = Source(role, x, names or (), only_those=names is not None)
                names = names or source.names
                x = _packed(source, dict.fromkeys(names, 1))[0]
        tables.append(x)
    return tables


def _packed(source: Source, known: dict[Any, Coding | None]) -> tuple[Array, dict[Any, Coding]]:
    """The table, and how each column entered it. A coding of None is learnt from the column."""
    if not any(map(has_levels, known.values())):
        table = source.at_once(list(known), by_rows=None in known.values())
        if table is not None and is_finite(table):
            return table, {name: coding or 1 for name, coding in known.items()}
    pieces = {name: _piece(source.label(name), source.column(name), coding) for name, coding in known.items()}
    _check_lengths(source.role, {name: len(values) for name, (values, _) in pieces.items()})
    return _side_by_side(list(pieces.values())), {name: coding for name, (_, coding) in pieces.items()}


def _piece(label: str, column: Any, coding: Coding | None) -> tuple[Array, Coding]:
    """A column's numbers, or the position of each row's level."""
    if isinstance(column, list | tuple | range) or not getattr(column, "shape", ()) or not len(column):
        values = array(label, column)
        column = column if values.dtype.kind in "OUS" and values.ndim == 1 else values
    kind = kind_of(column)
    if has_levels(coding) or (coding is None and kind in "OC"):
        if is_traced(column):
            raise InputError(f"{label} has levels, which cannot be traced. Pass x from outside jit or vmap.")
        column = column[:, 0] if isinstance(column, np.ndarray) and column.shape[1:] == (1,) else column
        if (found := indicators(label, column, coding if isinstance(coding, tuple) else None)) is not None:
            return found
    values = numbers(label, array(label, column))
    values = values.reshape(values.shape[0], -1)
    is_flag = values.shape[1] == 1 and (coding == FLAG or (coding is None and values.dtype == bool))
    return values, FLAG if is_flag else values.shape[1]


def _side_by_side(pieces: list[tuple[Array, Coding]]) -> Array:
    """One copy, by rows. It is filled a few rows at a time, since a whole column would touch every line of it."""
    if len(pieces) == 1 and pieces[0][0].ndim == 2:
        return pieces[0][0]

    columns = [values for values, _ in pieces]
    levels = [np.arange(1, width_of(coding) + 1) if values.ndim == 1 else None for values, coding in pieces]
    if is_traced(columns) or is_distant(columns):
        return derived(_joined, columns, levels)
    rows, width = len(pieces[0][0]), sum(width_of(coding) for _, coding in pieces)
    dtype = np.result_type(*{values.dtype if values.ndim == 2 else np.uint8 for values, _ in pieces})
    table, step = np.empty((rows, width), dtype), max(_CELLS_AT_ONCE // max(width, 1), 1024)

    def fill(run: slice) -> None:
        table[run] = np.concatenate([_cells(a[run], own).T for a, own in zip(columns, levels, strict=True)]).T

    each_run([slice(first, first + step) for first in range(0, rows, step)], fill)
    return table


def _table_of(x: Tree, reader: TableReader) -> Array:
    return reader.table(x)


def _cells(values: Array, levels: Array | None) -> Array:
    return values if levels is None else values[:, None] == levels


def _joined(columns: list[Array], levels: list[Array | None]) -> Array:
    return namespace(columns).concatenate(list(map(_cells, columns, levels, strict=True)), axis=1)


def _apart(source: Source, packed: dict[Any, Coding]) -> tuple[dict[Any, Array], dict[Any, str]]:
    """For the user's own code: the columns that the table cannot stand in for, and why others are unusable."""
    columns, refusals = {}, {}
    for name in source.names:
        label, is_text = source.label(name), False
        try:
            column = source.column(name)
            if is_series(column) and kind_of(column) in "OC":  # Its first cell spares reading the rest of its text.
                is_text = True
                if not looks_like_number((first := array(label, column.head(1)))[0]):
                    numbers(label, first)
            values = array(label, column)
            is_text = values.dtype.kind in "OUST"
            values = numbers(label, values)
        except InputError as error:
            refusals[name] = str(error) + _OWN_CODE * is_text
            continue
        if not (packed.get(name) == 1 and values.ndim == 1 and values.dtype.kind == "f"):
            columns[name] = values
    return columns, refusals


def _check_lengths(role: str, lengths: dict[Any, int]) -> None:
    if len(distinct := set(lengths.values())) > 1:
        counts = listing(f"{name!r} has {length}" for name, length in lengths.items())
        raise InputError(f"The columns of {role} have {len(distinct)} different numbers of rows: {counts}.")
