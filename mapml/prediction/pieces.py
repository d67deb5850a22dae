"""Runs a summary of a predictive mixture over all the rows: at once, on their devices, or a piece at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mapml import memory
from mapml.arrays import Array, Tree, cast, is_distant, lengthened, to_host, under_trace
from mapml.data import row_count
from mapml.devices import Split, arrays_of, split_of
from mapml.errors import IF_ROWWISE
from mapml.objective.design import Affine
from mapml.objective.features import splits_rows
from mapml.objective.layout import widest_row
from mapml.objective.parts import Parts
from mapml.objective.tracing import convert
from mapml.passes import at_hand, take
from mapml.prediction.mixture import Mixture
from mapml.results.form import Form

_CELLS_PER_PIECE = 1 << 22
_WORK_PER_PIECE = 1 << 24  # rows times draws, so that Ctrl-C gets a turn


@dataclasses.dataclass(frozen=True, eq=False)
class Pieces:
    """All the rows, where a `Mixture` holds `size`: the first of them, or all and some padding."""

    x: Tree
    size: int
    form: Form
    slopes: Array | None

    def at(self, first: int, like: Mixture) -> Mixture:
        x = take(self.x, slice(first, first + self.size))
        features = None if self.slopes is None else cast(self.form.affine.inputs(x, self.slopes)[0])
        x = None if like.x is None else convert(x, like.x)
        return dataclasses.replace(like, x=x, features=features, first_row=np.uint32(first % 2**32))


def parts_for_a_piece(form: Form, parts: Parts, x: Tree, slopes: Array | None, draws: int) -> Parts:
    """Of independent rows, many are split, and a few are padded so that nearby sizes share a compiled program."""
    rows = row_count(x)
    if rows is None or split_of(x) or under_trace():
        return parts
    width = widest_row(form.model, parts.function, parts.x)
    if slopes is not None:  # A linearised function has its features for each output.
        outputs = sum(leaf.size for leaf in jax.tree.leaves(parts.outputs)) // rows
        width = max(outputs, slopes.shape[1] * (1 if isinstance(form.affine, Affine) else outputs), 1)
    cells = _CELLS_PER_PIECE // (8 if is_distant(x) else 1)
    size = max(min(cells // max(width, 4), _WORK_PER_PIECE // draws), 64)
    if rows <= size:
        return parts if (size := parts.padded_count(rows)) == rows else parts.resized(size) or parts
    if isinstance(form.affine, Affine) and draws == 1 and not is_distant(x):
        return parts  # It keeps only the outputs.
    is_split = not isinstance(form.affine, Affine) or splits_rows(form.affine.terms, x, form.model.rowwise)
    if is_split and (piece := parts.resized(size)):
        return piece
    memory.require(16 * rows * width, f"Predicting {rows:,} rows at once", IF_ROWWISE)
    return parts


def snapshot(x: Tree) -> Tree:
    """Later pieces are read only when a summary is asked for, by when the caller may have refilled the arrays."""
    return jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) and memory.is_roomy(a.nbytes) else a, x)


def over_rows(
    summary: Callable[..., Tree], mixture: Mixture, rest: Pieces | Split | None, *per_row: Array, axis: int = 0
) -> Tree:
    """`summary(mixture, *per_row)` on the host. Its results have their rows on `axis`."""
    if rest is None:
        return to_host(summary(mixture, *cast(per_row)))
    if isinstance(rest, Split):
        shared_out = [arrays_of(a) if split_of(a) else rest.from_own_rows(np.asarray(a)) for a in cast(per_row)]
        return jax.tree.map(lambda a: rest.own_rows(a, axis), summary(mixture, *shared_out))
    rows, results = row_count(rest.x) or 0, None
    if rows < rest.size:
        found = to_host(summary(mixture, *lengthened(cast(at_hand(per_row)), rest.size)))
        return jax.tree.map(lambda a: a[(*[slice(None)] * axis, slice(rows))], found)

    def allocated(piece: np.ndarray) -> np.ndarray:
        memory.require(piece.nbytes * rows / rest.size, f"These predictions for {rows:,} rows", "Predict fewer rows.")
        return np.empty((*piece.shape[:axis], rows, *piece.shape[axis + 1 :]), piece.dtype)

    for first in np.minimum(range(0, rows, rest.size), rows - rest.size).tolist():  # The last is moved back to fit.
        run: Any = slice(first, first + rest.size)
        found = to_host(summary(rest.at(first, mixture) if first else mixture, *cast(take(per_row, run))))
        results = results if first else jax.tree.map(allocated, found)
        for whole, piece in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole.swapaxes(0, axis)[run] = piece.swapaxes(0, axis)
    return results
