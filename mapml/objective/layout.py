"""Chooses how the rows are stored: compressed, padded, in blocks, or whole, and whether to sample them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mapml import likelihoods
from mapml.arrays import Array, Tree, cast, under_trace, working_dtype
from mapml.data import Data
from mapml.errors import InputError
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective import design as linear
from mapml.objective.parts import Parts, examine
from mapml.objective.programs import equations
from mapml.objective.rows import Block, Rows, lay_out, padded, padded_count, spread_sample, take
from mapml.objective.space import Space
from mapml.objective.tracing import Traced, convert

DENSE_UP_TO = 1000  # parameters; above it no Hessian is formed
_CELLS_PER_BLOCK = 1 << 19
_MOST_ROWS_PER_BLOCK = 1 << 13  # so that narrow rows stay in one core's cache
_MOST_JACOBIAN_CELLS = 1 << 28
_SAMPLE_ROWS_PER_PARAMETER = 160


class Layout(NamedTuple):
    parts: Parts  # traced at the size of a block
    space: Space
    rows: Rows
    sample: Rows | None


def arrange(parts: Parts, space: Space, data: Data, table: Array | None) -> Layout:
    """`table` holds a linear function's features."""
    if table is None or space.design is None:
        return _in_blocks(parts, space, data, None, None)
    centre, width = space.design.centre, table.shape[1] + data.y[0].size
    # A handful of rows is no dearer than its summary, and Newton steps on the rows themselves keep more digits.
    is_worthwhile = len(table) > max(width, padded_count(1)) and width < 2 * DENSE_UP_TO
    compressed = is_worthwhile and type(parts.likelihood) is likelihoods.Gaussian
    if compressed:
        (table, y, weights), centre = linear.compress(table, centre, data.y, data.weights), 0 * centre
    if space.size <= DENSE_UP_TO:
        mixed, unmix = linear.whitened(table, centre)
        space = dataclasses.replace(space, design=dataclasses.replace(space.design, unmix=unmix))
        table, centre = (table, centre) if mixed is None else (mixed, 0 * centre)
    if compressed:
        return Layout(parts, cast(space), lay_out(cast(Block(None, table, y, weights)), len(y)), None)
    if table.size <= _CELLS_PER_BLOCK or table.itemsize > working_dtype().itemsize:
        return _in_blocks(parts, space, data, cast(table - centre), None)
    return _in_blocks(parts, space, data, table, cast(centre))


def _as_stored(x: Tree, specs: Tree) -> Tree:
    """`x` for a callable traced at `specs`. Large arrays of narrow numbers, such as pixels, are widened as it reads."""

    def stored(column: Array, wanted: Any) -> Array:
        is_narrow = column.dtype.itemsize < wanted.dtype.itemsize and column.size > _CELLS_PER_BLOCK
        return column if is_narrow else convert(column, wanted)

    return jax.tree.map(stored, x, specs)


def widest_row(model: Model, function: Traced | None, x: Tree) -> int:
    """The most numbers that the function holds in one array for each row of `x`, of which shapes suffice."""
    if function is None or x is None:
        return 1
    rows, one = jax.tree.leaves(x)[0].shape[:1], jax.tree.map(lambda a: np.zeros((1, *a.shape[1:])), x)
    shapes = (v.aval.shape for eqn in equations(function.program.traced) for v in eqn.outvars)
    widths = [math.prod(shape[1:]) for shape in shapes if shape[:1] == rows]
    return max([1, *widths, *(net.widest(net.inputs(one).shape[1:]) for net in networks_in(model).values())])


def _in_blocks(parts: Parts, space: Space, data: Data, table: Array | None, centre: Array | None) -> Layout:
    count, space = len(data.y), cast(space)
    columns = Block(None if parts.x is None else _as_stored(data.x, parts.x), table, *cast((data.y, data.weights)))
    cells = _cells_per_row(parts, space, table)
    block = max(64, min(_MOST_ROWS_PER_BLOCK, 1 << int(math.log2(max(_CELLS_PER_BLOCK / cells, 1)))))
    is_small = count <= max(block, min(_CELLS_PER_BLOCK / cells, linear.POLISH_UP_TO_ROWS))
    if under_trace():
        return Layout(parts, space, lay_out(columns, count, centre), None)
    if is_small and parts.is_ready:
        size = padded_count(count)
        return Layout(parts, space, lay_out(padded(columns, size), size, centre), None)
    if is_small or not parts.is_rowwise():
        if _is_dense(parts, space) and count * cells > _MOST_JACOBIAN_CELLS:
            raise InputError(
                f"The derivatives of {count:,} rows by {space.size:,} parameters need {count * cells * 8e-9:.1f} GB "
                "at once. If row i of the outputs depends on row i of x alone, pass Model(..., rowwise=True), "
                "and keep everything that has one entry per row in x."
            )
        return Layout(parts, space, lay_out(columns, count, centre), None)

    sample, size = None, block * -(-max(8192, _SAMPLE_ROWS_PER_PARAMETER * space.size) // block)
    if count > max(linear.POLISH_UP_TO_ROWS, 3 * size) and _is_dense(parts, space):
        few = take(columns, spread_sample(count, size))
        weights = cast(count / size * (np.ones(size) if few.weights is None else few.weights))
        sample = lay_out(few._replace(weights=weights), block, centre)
    return Layout(examine(parts.model, parts.params, data, block), space, lay_out(columns, block, centre), sample)


def _cells_per_row(parts: Parts, space: Space, table: Array | None) -> float:
    """The working memory that measuring the curvature takes for each row."""
    outputs = max(sum(leaf.size for leaf in jax.tree.leaves(parts.outputs)) / parts.y_shape[0], 1)
    if _is_dense(parts, space):
        return space.size * outputs
    return max(outputs, (widest_row(parts.model, parts.function, parts.x) if table is None else table.shape[1]) / 4)


def _is_dense(parts: Parts, space: Space) -> bool:
    return space.size <= DENSE_UP_TO and not networks_in(parts.model)
