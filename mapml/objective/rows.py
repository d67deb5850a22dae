"""Passes over the rows, a block at a time, without copying the user's arrays."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array, Tree, is_traced, record, static, working_dtype
from mapml.devices import Split, arrays_of, split_of
from mapml.lazy import Lazy
from mapml.objective.streams import ALIGNMENT, Stream, Window, aligned
from mapml.passes import take, together

_PLAIN_SUM_UP_TO = 8  # blocks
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
class Rows:
    columns: Block
    margins: Block | None  # copies of the first and last few rows, which a window may cut into
    centre: Array | None  # still to be taken from the features
    count: int = static()
    block: int = static()
    split: Split | None = static(default=None)  # with no axes if XLA is left to split the work

    @property
    def shares(self) -> int:
        return 1 if self.split is None else self.split.shares

    @property
    def spans_processes(self) -> bool:
        return self.split is not None and self.split.spans_processes

    def beside[T](self, tree: T) -> T:
        """Host arrays placed as a program over these rows returns them, so that both share its compilation."""
        return tree if self.split is None else self.split.on_each(tree)

    def total[T](self, function: Callable[[Block], T]) -> T:
        """The sum of `function` over blocks that hold each row once. Every block has weights."""
        return self.total_and_each(lambda block: (function(block), None))[0]

    def total_and_each[T](self, function: Callable[[Block], tuple[T, Tree]]) -> tuple[T, Tree]:
        """As `total` for the first result of `function`. Its second has an entry per row, and is kept for all."""
        return self.by_share(lambda own: own._in_blocks(function))

    def by_share[T](self, function: Callable[..., tuple[T, Tree]], *per_row: Tree) -> tuple[T, Tree]:
        """As `total_and_each`, for a function of each device's own `Rows` and entries of `per_row`."""
        if self.split is None:
            return function(self, *per_row)
        return self.split.by_share(lambda own, *rest: function(self._share(own), *rest), self.columns, *per_row)

    def at(self, positions: Array) -> Block:
        """The rows at `positions`."""
        if self.split is not None:
            count = self.count // self.shares
            return self.split.collect(lambda own, at: self._share(own).at(at), self.columns, positions, count)
        margin = 0 if self.margins is None else len(self.margins.y) // 2
        inner = jnp.clip(positions, margin, self.count - margin - 1).astype(int)
        block = self._read(lambda column: column.at(inner), lambda column: jnp.asarray(column)[inner])
        if self.margins is not None:
            edge = take(jax.tree.map(jnp.asarray, self.margins), (positions + margin) % self.count % (2 * margin))
            block = jax.tree.map(jax.vmap(jnp.where), jax.tree.map(lambda _: inner == positions, block), block, edge)
        return self._finish(self._centred(block), jnp.ones(len(positions), bool))

    def _share(self, columns: Block) -> Rows:
        return Rows(columns, None, self.centre, self.count // self.shares, self.block)

    def _in_blocks[T](self, function: Callable[[Block], tuple[T, Tree]]) -> tuple[T, Tree]:
        if self.count == self.block:
            whole = self._read(lambda column: column.read(0, self.count), lambda column: column)
            return function(self._finish(self._centred(whole), jnp.ones(self.count, bool)))
        spare = 0 if self.margins is None else len(self.margins.y)
        stride = self.block - spare
        blocks = -(-(self.count - spare) // stride)

        @jax.jit  # so that it is traced once, for its shapes and for the loop
        def of_block(index: Array) -> tuple[T, Tree]:
            # The last block is moved back to fit, and gives no weight to the rows it shares.
            begin = spare // 2 + index * stride
            first = jnp.minimum(begin, self.count - spare // 2 - stride)
            block = self._read(
                lambda a: a.read(first, stride), lambda a: jax.lax.dynamic_slice_in_dim(a, first, stride)
            )
            block, counted = self._centred(block), first + jnp.arange(stride) >= begin
            if self.margins is not None:
                block = jax.tree.map(lambda a, b: jnp.concatenate([a, b]), block, self._centred(self.margins))
                counted = jnp.concatenate([counted, jnp.full(spare, index == 0)])
            return function(self._finish(block, counted))

        def in_order(stack: Array) -> Array:
            shared, margins = blocks * stride + spare - self.count, stack[0, stride:]
            whole = stack[:-1, :stride].reshape(-1, *stack.shape[2:])
            return jnp.concatenate([margins[spare // 2 :], whole, stack[-1, shared:stride], margins[: spare // 2]])

        sums, stacks = _summed(of_block, blocks)
        return sums, jax.tree.map(in_order, stacks)

    def _read(self, of_stream: Callable[[Any], Array], of_array: Callable[[Array], Array]) -> Block:
        return jax.tree.map(lambda a: (of_stream if _is_stream(a) else of_array)(a), self.columns, is_leaf=_is_stream)

    def _centred(self, block: Block) -> Block:
        return block if self.centre is None else block._replace(features=block.features - self.centre)

    def _finish(self, block: Block, counted: Array) -> Block:
        return block._replace(weights=counted.astype(working_dtype()) * (1 if block.weights is None else block.weights))


def lay_out(columns: Block, block: int, centre: Array | None = None) -> Rows:
    """Rows in blocks of `block`, ready to be passed to a compiled program many times."""
    count = len(columns.y)
    if split := split_of(columns):
        split = split._replace(axes=()) if block == count else split
        return Rows(arrays_of(together(columns)), None, centre, count, block, split)
    large = [] if is_traced(columns) else [a for a in jax.tree.leaves(columns) if _is_large(a)]
    if not large:
        return Rows(columns, None, centre, count, block)
    margin = max(-(-ALIGNMENT * count // a.nbytes) for a in large)
    in_place = count >= 2 * block and block >= 4 * margin and jax.default_backend() == "cpu"

    def stored(column: Any) -> Any:
        if isinstance(column, Lazy):
            # In single precision JAX counts cells in 32 bits.
            is_countable = column.size < np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
            is_plain = is_countable and column.function is None and column.source.flags.c_contiguous
            if not (is_plain and (in_place or (count == block and jax.default_backend() == "cpu"))):
                return Stream.of(column)
            column = column.source
        return Window.onto(column) if in_place and _is_large(column) else column

    margins = take(columns, np.arange(-margin, margin)) if in_place else None
    return Rows(jax.device_put(jax.tree.map(stored, columns)), margins, centre, count, block)


def padded(columns: Block, count: int, block: int, centre: Array | None) -> Rows:
    """A centred copy of the rows, repeated at no weight up to `count`."""
    rows = len(columns.y)

    def copied(column: np.ndarray, centre: Array | None = None) -> Array:
        longer = aligned((count, *column.shape[1:]), column.dtype if centre is None else working_dtype())
        if centre is None:
            longer[:rows] = column
        else:
            np.subtract(column, centre, out=longer[:rows])
        longer[rows:] = longer[np.arange(count - rows) % rows]
        return jax.device_put(longer) if _is_large(longer) else longer

    weights = np.zeros(count, columns.y.dtype)
    weights[:rows] = 1 if columns.weights is None else columns.weights
    features = None if columns.features is None else copied(columns.features, centre)
    return Rows(Block(jax.tree.map(copied, columns.x), features, copied(columns.y), weights), None, None, count, block)


def padded_count(rows: int) -> int:
    """The next of 32, 48, 64, 96, 128, ..., in finer steps once the extra rows would cost time."""
    step = max(16, (1 << (rows - 1).bit_length()) // (4 if rows <= 1024 else 16))
    return max(32, -(-rows // step) * step)


def concatenated[T](pieces: list[T]) -> T:
    """Like trees, one after another on their first axis."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *pieces)


def _summed[T](of_block: Callable[[Array], tuple[T, Tree]], blocks: int) -> tuple[T, Tree]:
    """In single precision, what each addition rounds away is carried into the next (Kahan's sum)."""

    def add(carried: tuple[T, T | None], index: Array) -> tuple[tuple[T, T | None], Tree]:
        (sums, lost), (more, each) = carried, of_block(index)
        if lost is None:
            return (jax.tree.map(jnp.add, sums, more), None), each
        more = jax.tree.map(jnp.add, more, lost)
        new = jax.tree.map(jnp.add, sums, more)
        return (new, jax.tree.map(lambda a, b, c: jnp.where(jnp.isfinite(c), b - (c - a), 0), sums, more, new)), each

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_block, jnp.zeros((), int))[0])
    is_long = working_dtype() == np.float32 and blocks > _PLAIN_SUM_UP_TO
    (sums, _), stacks = jax.lax.scan(add, (zeros, zeros if is_long else None), jnp.arange(blocks))
    return sums, stacks


def _is_large(column: Any) -> bool:
    return isinstance(column, Lazy) or column.nbytes >= _COPY_BELOW_BYTES


def _is_stream(node: Any) -> bool:
    return isinstance(node, Window | Stream)
