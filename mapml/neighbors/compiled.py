"""The exact search as one compiled program, for rows that are on an accelerator, sharded, or traced.

Float32 lower bounds pick a few candidates, which are measured in the working precision. Where the next bound does
not rule out every other row, all of them are measured.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.arrays import Array
from mapml.devices import Split

_SPARE_CANDIDATES = 14
_GROUP = 64  # rows; the least bound in each is found first, since selection is slow
_BOUNDS_AT_ONCE = 1 << 26
_CELLS_AT_ONCE = 1 << 24


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def nearest(split: Split | None, train: Array, queries: Array, k: int, metric: str) -> tuple[Array, Array]:
    """Each device searches its own rows of `train`, and the best of their answers is kept."""
    train, queries = train.reshape(len(train), -1), queries.reshape(len(queries), -1)
    if split is None or split.shares == 1:
        return _nearest(train, queries, k, metric)
    count = len(train) // split.shares

    def of_share(own: Array) -> tuple[None, tuple[Array, Array]]:
        distances, indices = _nearest(own, queries, min(k, count), metric)
        return None, (distances.T, indices.T + count * jax.lax.axis_index(split.axes).astype(int))

    distances, indices = jax.lax.with_sharding_constraint(split.by_share(of_share, train)[1], split.everywhere)
    return _best(distances.T, indices.T, k)


def _nearest(train: Array, queries: Array, k: int, metric: str) -> tuple[Array, Array]:
    (count, width), queries = train.shape, queries.astype(float)
    few = train[:: max(count // 64, 1)].astype(float)
    centre = jnp.median(few, axis=0)
    unit = jnp.ldexp(1.0, jnp.frexp(jnp.median(abs(few - centre).max(axis=1)))[1])  # a power of two rounds nothing

    def measured(rows: Array, query: Array) -> Array:
        gaps = (rows.astype(float) - query) / unit
        return abs(gaps).sum(axis=-1) if metric == "l1" else jnp.sqrt((gaps**2).sum(axis=-1))

    def by_every_row(block: Array) -> tuple[Array, Array]:
        found, indices = _in_batches(lambda query: jax.lax.top_k(-measured(train, query), k), block, train.size)
        return -found, indices.astype(int)

    def single(rows: Array) -> Array:
        return jnp.clip((rows.astype(float) - centre) / unit, -1e14, 1e14).astype(np.float32)

    def by_screen(block: Array) -> tuple[Array, Array]:
        bounds, candidates = _lowest(_bounds(single(block), stored, metric), wanted)
        found = _in_batches(lambda pair: measured(train[pair[0]], pair[1]), (candidates, block), wanted * width)
        found, indices = _best(found, candidates.astype(int), k)
        is_certain = bounds[:, -1] > found[:, -1] ** (1 if metric == "l1" else 2)
        return jax.lax.cond(is_certain.all(), lambda: (found, indices), lambda: by_every_row(block))

    wanted = 2 * k + _SPARE_CANDIDATES
    if count < 4 * wanted:
        found, indices = by_every_row(queries)
    else:
        stored, blocks = single(train), -(-len(queries) // max(_BOUNDS_AT_ONCE // count, 1))
        padded = jnp.pad(queries, [(0, -len(queries) % blocks), (0, 0)], mode="edge").reshape(blocks, -1, width)
        found, indices = (a.reshape(-1, k)[: len(queries)] for a in jax.lax.map(by_screen, padded))
    return found * unit, indices


def _bounds(queries: Array, rows: Array, metric: str) -> Array:
    """Below each distance, or for L2 its square, whatever the rounding."""
    rounding = 2 * np.finfo(np.float32).eps * (rows.shape[1] + 16)
    if metric == "l1":
        sums = _in_batches(lambda query: abs(rows - query).sum(axis=1), queries, rows.size, fuses=True)
        return sums * (1 - rounding) - 2 * rounding * abs(queries).sum(axis=1, keepdims=True) - 1e-30
    lengths = (queries**2).sum(axis=1, keepdims=True) + (rows**2).sum(axis=1)
    return lengths * (1 - rounding) - 2 * jnp.matmul(queries, rows.T, precision="highest") - 1e-30


def _lowest(bounds: Array, wanted: int) -> tuple[Array, Array]:
    """The `wanted` least of each line in order, and their places. They all lie in the groups with the least minima."""
    size = int(np.clip(bounds.shape[1] // (4 * wanted), 1, _GROUP))
    groups = jnp.pad(bounds, [(0, 0), (0, -bounds.shape[1] % size)], constant_values=np.inf)
    groups = groups.reshape(len(bounds), -1, size)
    chosen = jax.lax.top_k(-groups.min(axis=2), wanted)[1]
    values, places = jax.lax.top_k(-jnp.take_along_axis(groups, chosen[..., None], 1).reshape(len(bounds), -1), wanted)
    return -values, jnp.take_along_axis(chosen, places // size, 1) * size + places % size


def _best(distances: Array, indices: Array, k: int) -> tuple[Array, Array]:
    distances, indices = jax.lax.sort((distances, indices), num_keys=2)
    return distances[:, :k], indices[:, :k]


def _in_batches(function: Any, items: Any, cells: int, fuses: bool = False) -> Any:
    """`function` of each item, as many at once as fit. An accelerator `fuses` some, and then holds no cells."""
    size = len(jax.tree.leaves(items)[0]) if fuses and jax.default_backend() != "cpu" else _CELLS_AT_ONCE // cells
    return jax.lax.map(function, items, batch_size=max(size, 1))
