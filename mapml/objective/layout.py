"""Chooses how the rows are stored: compressed, padded, in blocks, or whole, and whether to sample them."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mapml import likelihoods, memory
from mapml.arrays import Array, Tree, cast, is_distant, namespace, under_trace, working_dtype
from mapml.data import Data
from mapml.devices import split_of
from mapml.errors import IF_ROWWISE, InputError
from mapml.groups import Grouped
from mapml.lazy import Lazy
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective import design as linear
from mapml.objective.parts import Parts
from mapml.objective.programs import equations
from mapml.objective.rows import Block, Rows, lay_out, padded, padded_count
from mapml.objective.space import Space
from mapml.objective.tracing import Traced, convert
from mapml.passes import derived, sampled

DENSE_UP_TO = 1000  # parameters; above it no Hessian is formed
_CELLS_PER_BLOCK = 1 << 19
_MOST_ROWS_PER_BLOCK = 1 << 13  # so that narrow rows stay in one core's cache
_CELLS_ON_AN_ACCELERATOR, _ROWS_ON_AN_ACCELERATOR = 1 << 26, 1 << 20
_COPY_UP_TO_BYTES = 1 << 24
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
    may_need_whitening = True
    if compressed:
        table, y, weights, may_need_whitening = linear.compress(table, centre, data.y, data.weights)
        centre = 0 * centre
    if space.size <= DENSE_UP_TO:
        mixed, unmix = linear.whitened(table, centre) if may_need_whitening else (None, np.eye(table.shape[1]))
        space = dataclasses.replace(space, design=dataclasses.replace(space.design, unmix=unmix))
        table, centre = (table, centre) if mixed is None else (mixed, 0 * centre)
    if compressed:
        return Layout(parts, cast(space), lay_out(cast(Block(None, table, y, weights)), len(y)), None)
    if table.itemsize > working_dtype().itemsize:
        return _in_blocks(parts, space, data, linear.centred(table, centre), None)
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
    cells, split = _cells_per_row(parts, space, table), split_of(columns)
    block, shares = _rows_per_block(cells, columns), 1 if split is None else split.shares
    is_small = count <= max(block, min(_CELLS_PER_BLOCK / cells, linear.POLISH_UP_TO_ROWS)) and shares == 1
    if under_trace():
        return Layout(parts, space, lay_out(columns, count, centre), None)
    # Rows that are few enough to copy are padded, so that nearby sizes share a compiled program.
    is_copied = not is_distant(columns) and sum(a.nbytes for a in jax.tree.leaves(columns)) <= _COPY_UP_TO_BYTES
    size = count if not is_copied or isinstance(parts.model.function, Grouped) else parts.padded_count(count)
    size = min(size, linear.POLISH_UP_TO_ROWS) if count <= linear.POLISH_UP_TO_ROWS else size
    block = size if is_small else min(block, size // shares)
    if size <= linear.POLISH_UP_TO_ROWS:  # Among so few blocks, a last one that is mostly repeats would show.
        block = math.ceil(size / shares / math.ceil(size / shares / block))
    if (in_blocks := parts if block == count else parts.resized(block)) is None:
        _check_room(parts, space, columns, cells / shares)
        return Layout(parts, space, lay_out(columns, count, centre), None)

    sample, step = None, (min(block, _MOST_ROWS_PER_BLOCK) if parts.is_ready else block) * shares
    wanted = step * -(-max(8192, _SAMPLE_ROWS_PER_PARAMETER * space.size) // step)
    if (
        count > max(linear.POLISH_UP_TO_ROWS, 3 * wanted)
        and _is_dense(parts, space)
        and memory.is_roomy(8 * wanted * cells)
    ):
        few = sampled(columns, wanted)
        weights = cast(derived(_reweighted, (few.y, few.weights), count / wanted))
        sample = lay_out(few._replace(weights=weights), min(block, wanted // shares), centre)
    rows = padded(columns, size, block, centre) if is_copied else lay_out(columns, block, centre)
    return Layout(in_blocks, space, rows, sample)


def _rows_per_block(cells: float, columns: Block) -> int:
    """A CPU wants a block in its cache. An accelerator, or a call back to the host, wants few blocks."""
    is_streamed = any(getattr(column, "function", None) for column in jax.tree.leaves(columns))
    most_cells, most_rows = _CELLS_PER_BLOCK, _MOST_ROWS_PER_BLOCK * (8 if is_streamed else 1)
    if jax.default_backend() != "cpu":
        most_cells, most_rows = _CELLS_ON_AN_ACCELERATOR, _ROWS_ON_AN_ACCELERATOR
    return max(64, min(most_rows, 1 << int(math.log2(max(most_cells / cells, 1)))))


def _check_room(parts: Parts, space: Space, columns: Block, cells: float) -> None:
    """For all the rows in one block."""
    count, on_disk = len(columns.y), [a for a in jax.tree.leaves(columns) if isinstance(a, Lazy)]
    remedy = f"{IF_ROWWISE} Keep everything that has one entry per row in x."
    if _is_dense(parts, space) and count * cells > _MOST_JACOBIAN_CELLS:
        raise InputError(
            f"The derivatives of {count:,} rows by {space.size:,} parameters need {count * cells * 8e-9:.1f} GB "
            f"at once. {remedy}"
        )
    if split_of(columns) is None:
        memory.require(
            16 * count * cells + 2 * sum(a.nbytes for a in on_disk), f"Taking {count:,} rows at once", remedy
        )


def _reweighted(rows: tuple[Array, Array | None], factor: Array) -> Array:
    y, weights = rows
    return factor * (namespace(y).ones(len(y)) if weights is None else weights)


def _cells_per_row(parts: Parts, space: Space, table: Array | None) -> float:
    """The working memory that measuring the curvature takes for each row."""
    outputs = max(sum(leaf.size for leaf in jax.tree.leaves(parts.outputs)) / parts.y_shape[0], 1)
    if _is_dense(parts, space):
        return space.size * outputs
    return max(outputs, (widest_row(parts.model, parts.function, parts.x) if table is None else table.shape[1]) / 4)


def _is_dense(parts: Parts, space: Space) -> bool:
    return space.size <= DENSE_UP_TO and not networks_in(parts.model)
