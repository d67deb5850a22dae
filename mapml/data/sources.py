"""All that is known of data-frame libraries. Narwhals is imported only once a frame or a series arrives."""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from mapml.errors import InputError, listing, suggestion

_CELLS_TO_COPY_FREELY = 1 << 19


def is_frame(x: Any) -> bool:
    """Whether it has columns by name. The type is asked, since a lazy frame would work out its schema."""
    is_dict = isinstance(x, Mapping) and not hasattr(type(x), "toarray")  # One kind of sparse matrix is a dict.
    return is_dict or hasattr(type(x), "columns")


def is_series(x: Any) -> bool:
    return hasattr(type(x), "to_frame")


def name_of(series: Any) -> Any:
    """None if it has no name, or is not a series."""
    return series.name if is_series(series) and isinstance(series.name, str) and series.name else None


class Source:
    """The columns of a dict, or of a frame of any library. It must have those that are `wanted`."""

    def __init__(self, role: str, x: Any, wanted: Sequence[Any] = (), only_those: bool = False) -> None:
        self._numeric: set[Any] = set()
        self.role, self._native, self._frame, self._repeated = role, x, None, set[Any]()
        if isinstance(x, Mapping):
            self.names = list(x)
        elif hasattr(type(x), "iloc"):
            self.names = x.columns.tolist()
            if not x.columns.is_unique:  # which Narwhals would refuse, whether they are read or not
                self._repeated = {name for name, count in Counter(self.names).items() if count > 1}
                self.names, self._native = list(dict.fromkeys(self.names)), x.loc[:, ~x.columns.duplicated()]
            self._frame = _narwhals().from_native(self._native)
        else:
            self._frame = _narwhals().from_native(x)
            self.names = self._frame.columns if not hasattr(x, "collect") else self._frame.collect_schema().names()
        if not self.names:
            raise InputError(f"{role} has no columns.")
        check_columns(wanted, dict.fromkeys(self.names), role)
        if self._frame is not None:
            if hasattr(self._frame, "collect"):
                self._frame = (self._frame.select(*wanted) if only_those else self._frame).collect()
            self._schema, nw = self._frame.schema, _narwhals()
            if wide := [name for name, dtype in self._schema.items() if type(dtype) in (nw.Int128, nw.UInt128)]:
                self._frame = self._frame.with_columns(nw.col(*wide).cast(nw.Float64))  # NumPy has no such integers.
            self._native = self._frame.to_native()
            self._numeric = {name for name, dtype in self._schema.items() if dtype.is_float() or dtype.is_integer()}

    def label(self, name: Any) -> str:
        return f"{self.role}[{name!r}]"

    def column(self, name: Any) -> Any:
        if name in self._repeated:
            raise InputError(f"{self.role} has several columns named {name!r}. Rename or drop all but one.")
        return np.asarray(self._native[name]) if name in self._numeric else self._native[name]

    def at_once(self, names: Sequence[Any], by_rows: bool = True) -> np.ndarray | None:
        """Columns of plain numbers as one array, if that is quicker than reading them one by one.

        `by_rows` says that a copy is wanted row after row, as fitting reads it.
        """
        if (frame := self._frame) is None or not self._numeric.issuperset(names) or self._repeated.intersection(names):
            return None
        is_all = list(names) == list(self._schema)
        chosen = self._native if is_all else frame[:, _positions(names, self._schema)].to_native()
        if by_rows and len(frame) * len(names) > _CELLS_TO_COPY_FREELY:
            # A large copy would come out by columns, and be copied again by rows.
            first = chosen[:1]
            if not np.may_share_memory(np.asarray(first), np.asarray(first)):
                return None
        table = np.asarray(chosen)
        return table if table.dtype.kind in "iuf" and table.size else None


def as_numpy(role: str, value: Any) -> np.ndarray:
    """All the cells of a frame."""
    source = Source(role, value)
    if (table := source.at_once(source.names)) is not None:
        return table
    columns = [np.asarray(source.column(name)) for name in source.names]
    if (dated := next((column for column in columns if column.dtype.kind in "mM"), None)) is not None:
        return dated  # It joins no other type, and will be refused.
    return np.column_stack([column.astype(object) if column.dtype.kind in "UST" else column for column in columns])


def kind_of(column: Any) -> str:
    """As in `numpy.dtype.kind`, with "O" for text and anything else, and "C" for categories."""
    dtype = getattr(column, "dtype", None)
    if isinstance(dtype, np.dtype):
        return "O" if dtype.kind in "UST" else dtype.kind
    if hasattr(dtype, "ordered"):
        return "C"
    if (series := _series(column)) is None:
        return kind_of(np.asarray(column))
    nw, dtype = _narwhals(), series.dtype
    if dtype.is_numeric() or dtype.is_temporal():
        return "f" if dtype.is_numeric() else "m" if dtype == nw.Duration else "M"
    return "C" if dtype in (nw.Categorical, nw.Enum) else "b" if dtype == nw.Boolean else "O"


def own_order(column: Any) -> list[Any] | None:
    """The categories of a pandas categorical or a Polars enum. A Polars categorical has no order of its own."""
    if hasattr(column, "factorize"):
        return column.dtype.categories.tolist() if hasattr(column.dtype, "categories") else None
    dtype = getattr(_series(column), "dtype", None)
    return list(dtype.categories) if dtype is not None and dtype == _narwhals().Enum else None


def factorized(column: Any) -> tuple[np.ndarray, list[Any]]:
    """The distinct cells, and the position of each row's among them. Missing cells count too."""
    if hasattr(column, "factorize"):  # Narwhals would take a join for it in pandas.
        positions, distinct = column.factorize()
        return (
            (positions, distinct.tolist())
            if positions.min() >= 0
            else (positions % (len(distinct) + 1), [*distinct, None])
        )
    if hasattr(column, "to_physical") and not column.null_count():  # Nor does it reach the codes of a Polars enum.
        series, nw = _series(column), _narwhals()
        if series.dtype in (nw.String, nw.Categorical):
            series = series.cast(nw.Enum(series.unique().to_list()))
        if series.dtype == nw.Enum:
            codes, categories = series.to_native().to_physical().to_numpy(), series.dtype.categories
            occurs = np.bincount(codes, minlength=len(categories)) > 0
            return (occurs.cumsum() - 1)[codes], list(itertools.compress(categories, occurs))
    seen: dict[Any, int] = {}
    rows = column if isinstance(column, list | tuple) else np.asarray(column).tolist()
    return np.array([seen.setdefault(cell, len(seen)) for cell in rows]), list(seen)


def check_columns(wanted: Any, present: Any, role: str = "x") -> None:
    for name in wanted:
        if name not in present:
            raise InputError(f"{role} has no column {name!r}; it has {listing(present)}.{suggestion(name, present)}")


def check_indexes(*arguments: Any, called: str = "x, y and weights") -> None:
    """Rows are paired by position, which pandas users do not expect of series that are ordered differently."""
    parts = [part for a in arguments for part in (a.values() if type(a) is dict else [a])]
    indexes = [part.index for part in parts if hasattr(type(part), "iloc")]
    for index in indexes[1:]:
        if len(index) == len(indexes[0]) and not index.equals(indexes[0]):
            pairs = enumerate(zip(indexes[0].tolist(), index.tolist(), strict=True))
            where = next(
                (f": row {row} is {a!r} in one and {b!r} in another" for row, (a, b) in pairs if str(a) != str(b)), ""
            )
            raise InputError(
                f"The pandas indexes of {called} disagree{where}, so their rows may not belong together. "
                "Align them, or pass .to_numpy() to pair rows by position."
            )


@contextmanager
def explained(role: str, value: Any) -> Iterator[None]:
    """Add to a complaint about a cell what it takes to find it in a frame or a series."""
    try:
        yield
    except InputError as error:
        text = str(error)
        if " row " not in text or not (is_series(value) or is_frame(value)):
            raise
        if f"{role}[" not in text and (
            names := [name_of(value)] if is_series(value) else Source(role, value).names
        ) != [None]:
            text += f" The column{'s' * (len(names) > 1)} of {role}: {listing(map(repr, names))}."
        if hasattr(type(value), "iloc") and value.index.tolist() != list(range(len(value))):
            text += " Rows count by position from 0, as in .iloc."
        raise InputError(text) from None


def _positions(names: Sequence[Any], present: Any) -> list[int]:
    position = {name: index for index, name in enumerate(present)}
    return [position[name] for name in names]


def _series(column: Any) -> Any:
    if isinstance(column, np.ndarray | list | tuple):
        return None
    found = _narwhals().from_native(column, series_only=True, pass_through=True)
    return found if isinstance(found, _narwhals().Series) else None


def _narwhals() -> Any:
    import narwhals.stable.v2

    return narwhals.stable.v2
