"""The checked way in: whatever the user passed becomes finite numeric arrays with rows first."""

from mapml.data.checks import (
    array,
    check_count,
    check_lengths,
    check_target_shape,
    fits_within,
    numbers,
    place,
    row_count,
)
from mapml.data.entry import Data, inputs, prepare, scored_rows, targets
from mapml.data.frames import Frame, TableReader, as_columns, matched_tables
from mapml.data.sources import check_indexes

__all__ = [
    "Data",
    "Frame",
    "TableReader",
    "array",
    "as_columns",
    "check_count",
    "check_indexes",
    "check_lengths",
    "check_target_shape",
    "fits_within",
    "inputs",
    "matched_tables",
    "numbers",
    "place",
    "prepare",
    "row_count",
    "scored_rows",
    "targets",
]
