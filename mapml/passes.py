"""What the edge does with all the rows, wherever they are: in memory, on disk, on devices, or under a trace.

Each `function` takes some rows of a tree of columns, then `args`, and is written against `arrays.namespace`. For rows
on devices it must be a module's own function, since its identity selects a compiled program.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml import devices, memory
from mapml.arrays import (
    Array,
    Distant,
    Tree,
    as_array,
    is_distant,
    is_traced,
    namespace,
    to_host,
    under_trace,
)
from mapml.devices import Shards, Split
from mapml.lazy import Lazy, is_on_disk
from mapml.threads import over_runs, stretches

_STREAM_FROM_BYTES = 1 << 21
_ROWS_AT_ONCE, _CELLS_AT_ONCE = 2048, 1 << 17
_CELLS_ON_A_DEVICE = 1 << 24  # at once


def left_in_place(*arguments: Any) -> tuple[Any, ...]:
    """The arguments, with the arrays that are on devices or on disk marked as `Distant`. A dict may hold them too."""
    groups = [list(given.values()) if isinstance(given, dict) else [given] for given in arguments]
    values = [value for group in groups for value in group]
    split = devices.find_split(values)
    if split is None and not any(map(is_on_disk, values)):
        return arguments

    def marked(value: Any) -> Any:
        if split is not None and isinstance(value, jax.Array) and value.ndim:
            return split.place(value)
        is_large_file = is_on_disk(value) and value.nbytes >= _STREAM_FROM_BYTES and value.dtype.kind in "biuf"
        return Lazy(as_array(value)) if is_large_file and not (split or under_trace()) else value

    return tuple({k: marked(v) for k, v in a.items()} if isinstance(a, dict) else marked(a) for a in arguments)


def together[T](columns: T) -> T:
    """If any of the columns is on devices, all of them, split alike."""
    split = devices.split_of(columns)
    return columns if split is None else jax.tree.map(lambda a: a if is_distant(a) else split.place(a), columns)


def at_hand[T](columns: T) -> T:
    """On the host, for a method that needs every row there. A file is not copied."""
    return jax.tree.map(lambda column: column.whole() if isinstance(column, Distant) else column, columns)


def take[T](columns: T, positions: Array) -> T:
    """The rows at `positions`, on the host unless they are traced."""
    return jax.tree.map(lambda column: rows_of(column, positions), columns)


def rows_of(column: Array, positions: Any) -> Array:
    """NumPy's `take` is quicker than indexing, but copies the whole of a table that is not contiguous."""
    is_listed = type(positions) is np.ndarray and positions.dtype.kind == "i"
    is_quick = is_listed and type(column) is np.ndarray and column.flags.c_contiguous
    return column.take(positions, axis=0) if is_quick else column[positions]


def spread_sample(rows: int, size: int) -> np.ndarray:
    """One random row from each of `size` equal stretches, which stays fair when rows are sorted or periodic."""
    if size >= rows:
        return np.arange(rows)
    return _spread_sample(rows, size)


def sampled[T](columns: T, size: int) -> T:
    """About `size` rows spread over all. Those of devices stay there."""
    count, split = len(jax.tree.leaves(columns)[0]), devices.split_of(columns)
    if size >= count and (split or not is_distant(columns)):
        return columns
    if split is None:
        return take(columns, spread_sample(count, size))
    return _on_devices(take, columns, (spread_sample(count // split.shares, -(-size // split.shares)),))


def total(function: Callable[..., Any], columns: Tree, *args: Tree) -> Array:
    """The sum of `function` over blocks that hold each row once."""
    return _reduced(function, "add", columns, args)


def least(function: Callable[..., Any], columns: Tree, *args: Tree) -> Array:
    """The elementwise minimum of `function` over such blocks."""
    return _reduced(function, "minimum", columns, args)


def derived(function: Callable[..., Any], columns: Tree, *args: Tree) -> Array:
    """The rows that `function` makes of those of `columns`, kept where those are; lazy if they would fill memory."""
    if devices.split_of(columns):
        return _on_devices(function, columns, args)
    is_at_hand = not is_distant(columns)
    if is_traced(columns, args) or (is_at_hand and len(jax.tree.leaves(columns)[0]) <= _ROWS_AT_ONCE):
        return function(columns, *args)
    rows = Lazy(columns, lambda some: function(some, *args))
    return rows.whole() if is_at_hand and memory.is_roomy(rows.nbytes) else rows


def mean(values: Array, weights: Array | None = None) -> Array:
    """Of each column. Taken from the first row, it is exactly the value of a constant one."""
    first = as_array(values[0], float)
    sums = total(_weighted_offsets, (values, weights), first)
    return first + sums[:-1].reshape(first.shape) / sums[-1]


def deviation(values: Array, centre: Array, weights: Array | None = None) -> Array:
    """The root mean square of each column about `centre`."""
    sums = total(_weighted_squares, (values, weights), centre)
    return (sums[:-1].reshape(np.shape(centre)) / sums[-1]) ** 0.5


def extremes(values: Array) -> tuple[Array, Array]:
    """The least and the greatest value of each column."""
    ends = least(_ends, values)
    return ends[0], -ends[1]


def first_where(test: Callable[..., Array], values: Array, *args: Tree) -> tuple[np.ndarray, Any] | None:
    """The index and the value of the first cell for which `test` holds, if any does. None under a trace."""
    if is_traced(values) or not total(_any(test), values, *args):
        return None
    runs = stretches(values)
    if isinstance(values, Shards):
        row = int(devices.run(lambda _, array: test(array, *args).reshape(len(array), -1).any(axis=1).argmax(), values))
        runs = [slice(row, row + 1)]
    rows = next(rows for rows in runs if test(values[rows], *args).any())
    index = np.argwhere(test(block := values[rows], *args))[0]
    return np.array([rows.start + index[0], *index[1:]]), block[tuple(index)]


def _on_devices(function: Callable[..., Any], columns: Tree, args: tuple[Tree, ...]) -> Tree:
    made = devices.run(_by_share, together(columns), function, _fresh(args))
    split: Any = devices.split_of(columns)
    return jax.tree.map(lambda rows: Shards(rows, split), made)


def _reduced(function: Callable[..., Any], how: str, columns: Tree, args: tuple[Tree, ...]) -> Array:
    leaves = jax.tree.leaves(columns)
    if all(type(leaf) is np.ndarray and leaf.size <= _CELLS_AT_ONCE for leaf in leaves):
        return function(columns, *args)
    if devices.split_of(columns):
        return to_host(devices.run(_reduced_by_share, together(columns), function, how, _fresh(args)))
    runs, combine = stretches(max(leaves, key=lambda column: column.size)), getattr(namespace(columns, args), how)
    return over_runs(runs, lambda rows: function(take(columns, rows), *args), combine)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _reduced_by_share(split: Split, columns: Tree, function: Callable[..., Any], how: str, args: Any) -> Array:
    def of_share(own: Tree) -> tuple[Array, None]:
        leaves = jax.tree.leaves(own)
        count = len(leaves[0])
        size = min(max(_CELLS_ON_A_DEVICE // max(math.prod(leaf.shape[1:]) for leaf in leaves), 1), count)

        def add(index: Array, so_far: Array) -> Array:
            block = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, index * size, size), own)
            return getattr(jnp, how)(so_far, function(block, *args))

        blocks = (count - 1) // size
        last = function(take(own, slice(blocks * size, None)), *args)
        return jax.lax.fori_loop(0, blocks, add, last) if blocks else last, None

    return split.by_share(of_share, columns, pool=jax.lax.psum if how == "add" else jax.lax.pmin)[0]


@functools.partial(jax.jit, static_argnums=(0, 2))
def _by_share(split: Split, columns: Tree, function: Callable[..., Any], args: Any) -> Tree:
    return split.by_share(lambda own: (None, function(own, *args)), columns)[1]


def _fresh[T](args: T) -> T:
    return jax.tree.map(as_array, args)


@functools.lru_cache(maxsize=16)
def _spread_sample(rows: int, size: int) -> np.ndarray:
    return ((np.arange(size) + np.random.default_rng(0).random(size)) * (rows / size)).astype(int)


@functools.cache
def _any(test: Callable[..., Array]) -> Callable[..., Array]:
    return lambda values, *args: test(values, *args).any() * 1


def _weighted_offsets(rows: tuple[Array, Array | None], centre: Array) -> Array:
    return _weighted(rows[0] - centre, rows[1])


def _weighted_squares(rows: tuple[Array, Array | None], centre: Array) -> Array:
    return _weighted((rows[0] - centre) ** 2, rows[1])


def _weighted(values: Array, weights: Array | None) -> Array:
    """The sum of each column, then that of the weights."""
    xp = namespace(values, weights)
    weights = xp.ones(len(values), values.dtype) if weights is None else weights
    return xp.concatenate([weights @ values.reshape(len(values), -1), weights.sum(keepdims=True)])


def _ends(values: Array) -> Array:
    values = as_array(values, float)
    return namespace(values).stack([values.min(axis=0), -values.max(axis=0)])
