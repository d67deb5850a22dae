"""`search`: find candidates cheaply, then measure them exactly."""

import functools
import threading
from typing import Any

import jax
import numpy as np

from mapml import memory
from mapml.arrays import is_traced, precision, to_host
from mapml.data import array, check_count, matched_tables, numbers
from mapml.devices import arrays_of, split_of
from mapml.errors import InputError
from mapml.neighbors import compiled
from mapml.neighbors.rows import CELLS_IN_CACHE, eligible, flat, runs, width_of
from mapml.neighbors.screens import Screen, ladder
from mapml.neighbors.shortlist import Shortlist
from mapml.passes import left_in_place
from mapml.threads import each_run, for_each, one_blas_thread

_SLAB_CELLS = 1 << 23  # training features held at once
_SLAB_ROWS = 1 << 16
_BOUNDS_PER_BLOCK = {"l1": 1 << 21, "l2": 1 << 23}
_PAIRS_PER_BLOCK = 1 << 19
_WORTH_THREADS = 1 << 22
_TREE_UP_TO_COLUMNS = 8


def search(train: Any, queries: Any, k: int = 1, metric: str = "l2") -> tuple[np.ndarray, np.ndarray]:
    """The `k` rows of `train` nearest to each row of `queries`, exactly.

    Rows may have any shape and any real type. `metric` is "l2" (Euclidean) or "l1" (summed absolute differences).
    Returns `(distances, indices)`, each (queries, k) and nearest first. Equal distances go to the lower index.
    Rows on an accelerator or sharded over devices are searched there, and so are those under `jit`.

    >>> search([0, 1, 3], [2.25], k=2)
    (array([[0.75, 1.25]]), array([[2, 1]]))
    """
    with precision():
        train, queries = _checked(train, queries, k, metric)
    memory.require(32 * len(queries) * k, f"{k:,} neighbours of {len(queries):,} queries", "Pass fewer queries.")
    if is_traced(train, queries) or split_of((train, queries)):
        with precision():
            distances, indices = to_host(
                compiled.nearest(split_of(train), *arrays_of((train, queries)), int(k), metric)
            )
    else:
        with np.errstate(all="ignore"), jax.core.eval_context(), one_blas_thread():
            found = _nearest(train, queries, int(k), metric)
        distances, indices = found.distances, found.indices
    if not is_traced(distances) and not np.isfinite(distances).all():
        raise InputError("The distances between train and queries overflow; rescale both.")
    return distances, indices


def _nearest(train: np.ndarray, queries: np.ndarray, k: int, metric: str) -> Shortlist:
    width, fresh = width_of(train), functools.partial(Shortlist, train, queries, k, metric)
    is_one_pass = len(queries) == 1 and train.itemsize == queries.itemsize == 1 and width > 64
    if is_one_pass or 3 * k > len(train) or len(train) * len(queries) * (width + 100) < 1e6:
        return _by_every_pair(fresh())
    rows = eligible(train, k)
    if width <= _TREE_UP_TO_COLUMNS and len(queries) > 64 * width:
        return _by_tree(fresh(), rows)
    attempts = (_by_screen(fresh(), rows, *rung) for rung in ladder(train, len(queries), metric))
    return next(found for found in attempts if found is not None)


def _by_every_pair(found: Shortlist) -> Shortlist:
    rows, askers = np.arange(len(found.train)), np.arange(len(found.queries))
    blocks = runs(len(askers), _PAIRS_PER_BLOCK // len(rows))
    for_each(blocks, lambda run: found.offer(askers[run], np.tile(rows, (len(askers[run]), 1))))
    return found


def _by_tree(found: Shortlist, rows: np.ndarray) -> Shortlist:
    """A k-d tree's nearest, and more of them until one is clearly beyond the kth, so that no tie is missed."""
    from scipy.spatial import KDTree  # slow to import

    k, power = found.k, 2 if found.metric == "l2" else 1
    for run in runs(len(rows), _SLAB_CELLS // 2 // width_of(found.train)):
        slab, count, waiting = rows[run], k + 1, np.arange(len(found.queries))
        tree = KDTree(flat(found.train, slab), leafsize=32, balanced_tree=False, compact_nodes=False)
        while len(waiting):
            unsettled = []
            for block in (waiting[part] for part in runs(len(waiting), _PAIRS_PER_BLOCK // count)):
                if count >= len(slab):
                    found.offer(block, np.tile(slab, (len(block), 1)))
                    continue
                rough, near = tree.query(flat(found.queries, block), count, p=power, workers=-1)
                settled = (rough[:, -1] > rough[:, k - 1] * (1 + 1e-12) + 1e-140) & (near[:, -1] < len(slab))
                found.offer(block[settled], slab[np.sort(near[settled], axis=1)])
                unsettled += block[~settled].tolist()
            waiting, count = np.array(unsettled), 3 * count
    return found


def _by_screen(found: Shortlist, rows: np.ndarray, screen: Screen, most_share: float) -> Shortlist | None:
    """None as soon as the screen lets through more than `most_share` of the rows."""
    k, askers, too_loose = found.k, np.arange(len(found.queries)), threading.Event()

    def sift(slab: np.ndarray, stored: Any, run: slice) -> None:
        if too_loose.is_set():
            return
        block, queries = askers[run], flat(found.queries, run)
        bounds, limits = screen.bounds(queries, stored), found.distances[block, -1]
        if len(slab) >= k and np.isinf(limits).any():
            seeds = slab[_promising(bounds, min(k if screen.sketch is None else 2 * k + 6, len(slab)))]
            seen = found.measure(block.repeat(seeds.shape[1]), seeds.ravel()).reshape(seeds.shape)
            limits = np.partition(seen, k - 1, axis=1)[:, k - 1]
        passed = bounds <= np.nextafter(screen.allowed(queries, limits).astype(bounds.dtype), np.inf)
        if (count := np.count_nonzero(passed)) > most_share * passed.size + 4 * (k + 8) * len(block):
            too_loose.set()
            return
        for part in runs(len(slab), len(slab) if count < _PAIRS_PER_BLOCK else _PAIRS_PER_BLOCK // len(block)):
            at, lines = np.divmod(np.flatnonzero(passed[part]), len(block))
            found.offer_pairs(block, lines, slab[part][at], limits)

    most_queries = max(min(_PAIRS_PER_BLOCK // 4 // k, _SLAB_CELLS // 4 // len(screen.centre), len(askers)), 16)
    for run in runs(len(rows), max(min(_SLAB_ROWS, _SLAB_CELLS // screen.width), 16)):
        slab = rows[run]
        stored = screen.stored(_features(screen, found.train, slab))
        size = 1 << min(_BOUNDS_PER_BLOCK[found.metric] // len(slab), most_queries).bit_length() - 1
        if len(slab) * len(askers) * screen.width < _WORTH_THREADS:
            size = most_queries
        for_each([slice(i, i + size) for i in askers[::size]], functools.partial(sift, slab, stored))
        if too_loose.is_set():
            return None
    return found


def _features(screen: Screen, train: np.ndarray, slab: np.ndarray) -> np.ndarray:
    features = np.empty((len(slab), screen.features(flat(train, slab[:1])).shape[1]), screen.dtype)

    def fill(run: slice) -> None:
        features[run] = screen.features(flat(train, slab[run]))

    each_run(runs(len(slab), max(2 * CELLS_IN_CACHE // width_of(train), 64)), fill)
    return features


def _promising(bounds: np.ndarray, count: int) -> np.ndarray:
    """For each query, `count` different rows with low bounds: the best of each of the best groups of rows."""
    size = int(np.clip(len(bounds) // (8 * count), 1, 64))
    groups, queries = len(bounds) // size, np.arange(bounds.shape[1])[:, None]
    grouped = bounds[: size * groups].reshape(size, groups, -1)
    best = np.argpartition(grouped.min(axis=0).T, count - 1, axis=1)[:, :count]
    return grouped[:, best, queries].argmin(axis=0) * groups + best


def _checked(train: Any, queries: Any, k: Any, metric: Any) -> tuple[np.ndarray, np.ndarray]:
    if not isinstance(metric, str) or metric not in ("l1", "l2"):
        raise InputError(f"metric must be 'l2' or 'l1', not {metric!r}.")
    check_count("k", k, 1)
    train, queries = matched_tables(train=train, queries=queries)
    train, queries = _table("train", train), _table("queries", queries)
    shapes = [tuple(size for size in table.shape[1:] if size > 1) for table in (train, queries)]
    # Pictures may meet flattened pictures, but not pictures with their axes in another order.
    if width_of(train) != width_of(queries) or (min(map(len, shapes)) > 1 and shapes[0] != shapes[1]):
        raise InputError(
            f"Rows of train have shape {train.shape[1:]}, but rows of queries have shape {queries.shape[1:]}. "
            "Rows go on the first axis, so a single query is query[None]."
        )
    if k > len(train):
        raise InputError(f"k is {k}, but train has only {len(train)} rows.")
    return train, queries


def _table(name: str, value: Any) -> np.ndarray:
    table = numbers(name, array(name, *left_in_place(value)) if isinstance(value, jax.Array) else array(name, value))
    is_long = isinstance(table, np.ndarray) and table.dtype.kind in "iu" and table.itemsize == 8
    if is_long and max(int(table.max()), -int(table.min())) > 2**53:
        raise InputError(f"{name} has integers beyond 2**53, which float64 rounds; subtract a common offset first.")
    return table
