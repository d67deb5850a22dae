"""Passes over the rows, a block at a time, without copying the user's arrays."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Tree, as_array, is_traced, record, static, working_dtype

T = TypeVar("T")

_ALIGNMENT = 64
_COPY_BELOW_BYTES = 1 << 21


class Block(NamedTuple):
    """Some rows. `features` are a linear function's, less their centre; `x` is None if nothing else reads it."""

    x: Tree
    features: Array | None
    y: Array
    weights: Array | None


@record
class Window:
    """A large NumPy array as XLA can read it in place: from its first cell on a 64-byte boundary."""

    ends: Array  # copies of the first block and the last two, which `middle` may not cover
    middle: Array
    skipped: Array

    def read(self, first: Array, count: int) -> Array:
        shape = self.ends.shape[1:]
        size = math.prod(shape)
        start = first * (size // shape[0]) - self.skipped
        return jax.lax.cond(
            (start < 0) | (start + size > self.middle.size),
            lambda: self.ends[(first > 0).astype(int) + (first == count - shape[0])],
            lambda: jax.lax.dynamic_slice_in_dim(self.middle, start, size).reshape(shape),
        )


@record
class Rows:
    columns: Block
    centre: Array | None  # still to be taken from the features
    count: int = static()
    block: int = static()

    def total(self, function: Callable[[Block], T]) -> T:
        """The sum of `function` over blocks that hold each row once. Every block has weights."""
        if self.count == self.block:
            return function(self._finish(self.columns, np.ones(self.count, bool)))

        def of_block(index: Array) -> T:
            # The last block is moved back to fit, and gives no weight to the rows it shares.
            first = jnp.minimum(index * self.block, self.count - self.block)
            block = jax.tree.map(lambda a: self._read(a, first), self.columns, is_leaf=_is_window)
            return function(self._finish(block, first + jnp.arange(self.block) >= index * self.block))

        of_block = jax.jit(of_block)  # traced once for its shapes and the loop
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, 0))
        blocks = -(-self.count // self.block)
        return jax.lax.fori_loop(0, blocks, lambda i, sums: jax.tree.map(jnp.add, sums, of_block(i)), zeros)

    def _read(self, column: Any, first: Array) -> Array:
        if _is_window(column):
            return column.read(first, self.count)
        return jax.lax.dynamic_slice_in_dim(column, first, self.block)

    def _finish(self, block: Block, counted: Array) -> Block:
        weights = counted.astype(working_dtype()) * (1 if block.weights is None else block.weights)
        features = block.features if self.centre is None else block.features - self.centre
        return block._replace(features=features, weights=weights)


def lay_out(columns: Block, block: int, centre: Array | None = None) -> Rows:
    """Rows in blocks of `block`, ready to be passed to a compiled program many times."""
    count = len(columns.y)

    def place(column: Array) -> Any:
        if is_traced(column) or column.nbytes < _COPY_BELOW_BYTES:
            return column
        spare = _ALIGNMENT // column.itemsize
        if count < 3 * block or block < spare or jax.default_backend() != "cpu":
            return jax.device_put(column)
        cells = np.ascontiguousarray(column).reshape(-1)
        skipped = -cells.ctypes.data % _ALIGNMENT // cells.itemsize
        # Its length must not depend on the address, or each new array would compile again.
        middle = cells[skipped : skipped + cells.size - spare]
        before_last = (count - 1) // block * block - block
        ends = np.stack([column[first : first + block] for first in (0, before_last, count - block)])
        return jax.device_put(Window(ends, middle, np.int32(skipped)))

    return Rows(jax.tree.map(place, columns), centre, count, block)


def padded(columns: Block, count: int) -> Block:
    """The same rows, repeated at no weight up to `count`, so that nearby sizes share a compiled program."""
    rows = len(columns.y)
    positions = np.arange(count)
    longer = take(columns, positions % rows)
    weights = (positions < rows) * (1.0 if longer.weights is None else longer.weights)
    return longer._replace(weights=as_array(weights, columns.y.dtype))


def padded_count(rows: int) -> int:
    """The next of 32, 48, 64, 96, 128, ..."""
    power = max(32, 1 << (rows - 1).bit_length())
    return power * 3 // 4 if 32 < rows <= power * 3 // 4 else power


def take(columns: T, positions: Array) -> T:
    return jax.tree.map(lambda column: column[positions], columns)


def spread_sample(rows: int, size: int) -> np.ndarray:
    """One random row from each of `size` equal stretches, which stays fair when rows are sorted or periodic."""
    if size >= rows:
        return np.arange(rows)
    return ((np.arange(size) + np.random.default_rng(0).random(size)) * (rows / size)).astype(int)


def _is_window(node: Any) -> bool:
    return isinstance(node, Window)
