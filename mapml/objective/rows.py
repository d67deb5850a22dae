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
_WIDE = 128  # features


class Block(NamedTuple):
    """Some rows. `features` are a linear function's, less their centre; `x` is None if nothing else reads it."""

    x: Tree
    features: Array | None
    y: Array
    weights: Array | None

    def times(self, slopes: Array) -> Array:
        """`features @ slopes`."""
        assert self.features is not None
        if slopes.ndim != 2 or len(slopes) < _WIDE:
            return self.features @ slopes
        # With the outputs first XLA is much quicker, here and in the gradient. The barriers keep that order.
        return jax.lax.optimization_barrier(jax.lax.optimization_barrier(slopes.T) @ self.features.T).T


@record
class Window:
    """A large NumPy array as XLA can read it in place, which is from a 64-byte boundary."""

    cells: Array  # flat, from the first such boundary
    skipped: Array
    row_shape: tuple[int, ...] = static()

    def read(self, first: Array, count: int) -> Array:
        row = math.prod(self.row_shape)
        cells = jax.lax.dynamic_slice_in_dim(self.cells, first * row - self.skipped, count * row)
        return cells.reshape(count, *self.row_shape)


@record
class Rows:
    columns: Block
    margins: Block | None  # copies of the first and last few rows, which a window may cut into
    centre: Array | None  # still to be taken from the features
    count: int = static()
    block: int = static()

    def total(self, function: Callable[[Block], T]) -> T:
        """The sum of `function` over blocks that hold each row once. Every block has weights."""
        return self.total_and_each(lambda block: (function(block), None))[0]

    def total_and_each(self, function: Callable[[Block], tuple[T, Tree]]) -> tuple[T, Tree]:
        """As `total` for the first result of `function`. Its second has an entry per row, and is kept for all."""
        if self.count == self.block:
            return function(self._finish(self._centred(self.columns), np.ones(self.count, bool)))
        spare = 0 if self.margins is None else len(self.margins.y)
        stride = self.block - spare
        blocks = -(-(self.count - spare) // stride)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def of_block(index: Array) -> tuple[T, Tree]:
            # The last block is moved back to fit, and gives no weight to the rows it shares.
            begin = spare // 2 + index * stride
            first = jnp.minimum(begin, self.count - spare // 2 - stride)
            block = self._centred(jax.tree.map(lambda a: _read(a, first, stride), self.columns, is_leaf=_is_window))
            counted = first + jnp.arange(stride) >= begin
            if self.margins is not None:
                block = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), block, self._centred(self.margins))
                counted = jnp.concatenate([counted, jnp.full(spare, index == 0)])
            return function(self._finish(block, counted))

        def add(sums: T, index: Array) -> tuple[T, Tree]:
            more, each = of_block(index)
            return jax.tree.map(jnp.add, sums, more), each

        def in_order(stack: Array) -> Array:
            shared, margins = blocks * stride + spare - self.count, stack[0, stride:]
            whole = stack[:-1, :stride].reshape(-1, *stack.shape[2:])
            return jnp.concatenate([margins[spare // 2 :], whole, stack[-1, shared:stride], margins[: spare // 2]])

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, jnp.zeros((), int))[0])
        sums, stacks = jax.lax.scan(add, zeros, jnp.arange(blocks))
        return sums, jax.tree.map(in_order, stacks)

    def at(self, positions: Array) -> Block:
        """The rows at `positions`."""
        margin = 0 if self.margins is None else len(self.margins.y) // 2
        inner = jnp.clip(positions, margin, self.count - margin - 1).astype(int)
        block = jax.tree.map(lambda a: jax.vmap(lambda i: _read(a, i, 1)[0])(inner), self.columns, is_leaf=_is_window)
        if self.margins is not None:
            edge = take(jax.tree.map(jnp.asarray, self.margins), (positions + margin) % self.count % (2 * margin))
            block = jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: inner == positions, block), block, edge)
        return self._finish(self._centred(block), np.ones(len(positions), bool))

    def _centred(self, block: Block) -> Block:
        return block if self.centre is None else block._replace(features=block.features - self.centre)

    def _finish(self, block: Block, counted: Array) -> Block:
        return block._replace(weights=counted.astype(working_dtype()) * (1 if block.weights is None else block.weights))


def lay_out(columns: Block, block: int, centre: Array | None = None) -> Rows:
    """Rows in blocks of `block`, ready to be passed to a compiled program many times."""
    count = len(columns.y)
    large = [] if is_traced(columns) else [a for a in jax.tree.leaves(columns) if a.nbytes >= _COPY_BELOW_BYTES]
    margin = max((-(-_ALIGNMENT * count // a.nbytes) for a in large), default=0)
    if not large:
        return Rows(columns, None, centre, count, block)
    if count < 2 * block or block < 4 * margin or jax.default_backend() != "cpu":
        return Rows(jax.device_put(columns), None, centre, count, block)

    def window(column: Array) -> Any:
        if column.nbytes < _COPY_BELOW_BYTES:
            return column
        cells = np.ascontiguousarray(column).reshape(-1)
        skipped = -cells.ctypes.data % _ALIGNMENT // cells.itemsize
        # Its length must not depend on the address, or each new array would compile again.
        return Window(cells[skipped:][: cells.size - _ALIGNMENT // cells.itemsize], np.int32(skipped), column.shape[1:])

    margins = take(columns, np.arange(-margin, margin))
    return Rows(jax.device_put(jax.tree.map(window, columns)), margins, centre, count, block)


def padded(columns: Block, count: int) -> Block:
    """The same rows, repeated at no weight up to `count`, so that nearby sizes share a compiled program."""
    rows = len(columns.y)
    positions = np.arange(count)
    longer = take(columns, positions % rows)
    weights = (positions < rows) * (1.0 if longer.weights is None else longer.weights)
    return longer._replace(weights=as_array(weights, columns.y.dtype))


def padded_count(rows: int) -> int:
    """The next of 32, 48, 64, 96, 128, ..., in finer steps once the extra rows would cost time."""
    step = max(16, (1 << (rows - 1).bit_length()) // (4 if rows <= 1024 else 16))
    return max(32, -(-rows // step) * step)


def take(columns: T, positions: Array) -> T:
    return jax.tree.map(lambda column: column[positions], columns)


def concatenated(pieces: list[T]) -> T:
    """Like trees, one after another on their first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)


def spread_sample(rows: int, size: int) -> np.ndarray:
    """One random row from each of `size` equal stretches, which stays fair when rows are sorted or periodic."""
    if size >= rows:
        return np.arange(rows)
    return ((np.arange(size) + np.random.default_rng(0).random(size)) * (rows / size)).astype(int)


def _is_window(node: Any) -> bool:
    return isinstance(node, Window)


def _read(column: Any, first: Array, count: int) -> Array:
    return column.read(first, count) if _is_window(column) else jax.lax.dynamic_slice_in_dim(column, first, count)
