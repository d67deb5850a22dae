"""Cheap lower bounds on distances, which allow for their own rounding and so never rule out a true neighbour.

A sketch is a few linear features of a row that can only shrink distances: principal components for L2, sums over
groups of correlated columns for L1. A screen without one reads every column.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mapml.neighbors.rows import sample, width_of

_LANES = 16
_MOST_UNROLLED = 48
_SAMPLED_ROWS = {"l1": 512, "l2": 1024}
_SAMPLED_CELLS = 1 << 22
_WORTH_SKETCHING = 5e7  # products; BLAS takes under a millisecond over so many
_WORTH_COMPILING = 3e7  # differences; SciPy takes 10 ms over so many


@dataclasses.dataclass(frozen=True)
class Screen:
    centre: np.ndarray
    unit: float  # a power of two near the spread of the rows
    sketch: np.ndarray | None  # (columns, features)
    dtype: Any

    @property
    def width(self) -> int:
        return len(self.centre) if self.sketch is None else self.sketch.shape[1]

    def features(self, rows: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def stored(self, features: np.ndarray) -> Any:
        """The training rows' features, in the form that `bounds` takes."""
        return features

    def bounds(self, queries: np.ndarray, stored: Any) -> np.ndarray:
        """For each training row and query, a score that is within `allowed` if the row is within that distance."""
        raise NotImplementedError

    def allowed(self, queries: np.ndarray, distances: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def centred(self, rows: np.ndarray) -> np.ndarray:
        values = rows.astype(np.result_type(rows, self.centre, self.dtype) if self.unit == 1 else float)
        if self.centre.any():
            values -= self.centre
        if self.unit != 1:
            values /= self.unit
        if rows.itemsize > 1 or self.unit != 1:
            np.clip(values, -1e14, 1e14, out=values)  # which only shrinks distances, and keeps their squares finite
        return values.astype(self.dtype, copy=False)

    @property
    def _rounding(self) -> float:
        """The worst relative error of a sum over the columns, with room for the steps before and after it."""
        return float(np.finfo(self.dtype).eps) * (len(self.centre) + 16)


class Euclidean(Screen):
    """|a - b|^2 = |a|^2 + |b|^2 - 2 a.b, where the parts outside the sketch are at worst parallel."""

    def features(self, rows: np.ndarray) -> np.ndarray:
        values = self.centred(rows)
        squares = np.vecdot(values, values)
        if self.sketch is None:
            return np.column_stack([values, squares * (1 - 2 * self._rounding)])
        inside, slack = values @ self.sketch, self._rounding * (2 + self.width**0.5)
        outside = np.sqrt(np.maximum(squares * (1 + slack) - np.vecdot(inside, inside), 0))
        return np.column_stack([inside, outside, squares * (1 - slack)])

    def bounds(self, queries: np.ndarray, stored: np.ndarray) -> np.ndarray:
        factors = -2 * self.features(queries)
        factors[:, -1] = 1
        return stored @ factors.T

    def allowed(self, queries: np.ndarray, distances: np.ndarray) -> np.ndarray:
        return (distances / self.unit) ** 2 * (1 + self._rounding) + 1e-30 - self.features(queries)[:, -1]


class Manhattan(Screen):
    def features(self, rows: np.ndarray) -> np.ndarray:
        values = self.centred(rows)
        return values if self.sketch is None else values @ self.sketch

    def stored(self, features: np.ndarray) -> Any:
        if self.dtype != np.float32:
            return features
        # Rounding the number of rows up to four binary digits lets like sizes share a compiled program.
        step = 1 << max(len(features).bit_length() - 4, 0)
        return jax.device_put(_in_pieces(features, step)), len(features)

    def bounds(self, queries: np.ndarray, stored: Any) -> np.ndarray:
        if self.dtype != np.float32:
            from scipy.spatial.distance import cdist  # slow to import

            return cdist(stored, self.features(queries), "cityblock")
        sums = _absolute_differences(stored[0], _in_pieces(self.features(queries), _LANES).swapaxes(1, 2))
        return np.asarray(sums)[: stored[1], : len(queries)]

    def allowed(self, queries: np.ndarray, distances: np.ndarray) -> np.ndarray:
        # A row within the distance is no longer than the query plus that distance, which bounds its rounding.
        reach = distances / self.unit
        return reach + 2 * self._rounding * (reach + abs(self.centred(queries)).sum(axis=1)) + 1e-30


def _in_pieces(features: np.ndarray, step: int) -> np.ndarray:
    """(pieces, rows, features): zeros make up a multiple of `step` rows, and pieces of equal width."""
    pieces = -(-features.shape[1] // _MOST_UNROLLED)
    padded = np.pad(features, [(0, -len(features) % step), (0, -features.shape[1] % (4 * pieces))])
    return padded.reshape(len(padded), pieces, -1).swapaxes(0, 1)


@jax.jit
def _absolute_differences(rows: jax.Array, queries: jax.Array) -> jax.Array:
    """Unrolled, the features of a piece fuse into one loop that is vectorised over the queries."""

    def of_piece(left: jax.Array, right: jax.Array) -> Any:
        return sum(abs(left[:, j, None] - right[None, j]) for j in range(len(right)))

    if len(rows) == 1:
        return of_piece(rows[0], queries[0])
    zeros = jnp.zeros((rows.shape[1], queries.shape[2]), rows.dtype)
    return jax.lax.scan(lambda total, piece: (total + of_piece(*piece), None), zeros, (rows, queries))[0]


def principal_axes(centred: np.ndarray, count: int) -> np.ndarray:
    """Orthonormal columns near the leading principal axes, by subspace iteration."""
    centred = centred / (abs(centred).max() + 1e-30)
    axes = centred[:: len(centred) // count][:count].T
    axes = centred.T @ (centred @ axes)
    axes = centred.T @ np.linalg.qr(centred @ axes)[0]
    return np.linalg.qr(axes.astype(float))[0].astype(np.float32)


def column_groups(centred: np.ndarray, count: int) -> np.ndarray:
    """Each column's sign in one of `count` groups that move together, by k-means on their directions."""
    width, spread = centred.shape[1], np.cumsum(abs(centred).sum(axis=0))
    groups = np.zeros((width, count), np.float32)
    groups[np.searchsorted(spread, spread[-1] * (np.arange(count) + 0.5) / count), np.arange(count)] = 1
    for _ in range(4):
        sums = centred @ groups
        likeness = centred.T @ (sums / (np.linalg.norm(sums, axis=0) + 1e-30))
        chosen = np.arange(width), abs(likeness).argmax(axis=1)
        groups[:] = 0
        groups[chosen] = np.sign(likeness[chosen])
    return groups


def ladder(train: np.ndarray, query_count: int, metric: str) -> Iterator[tuple[Screen, float]]:
    """Screens from the cheapest to the tightest, each with the share of rows it may let through and still pay."""
    width, kind = width_of(train), Euclidean if metric == "l2" else Manhattan
    few = sample(train, max(min(_SAMPLED_ROWS[metric], _SAMPLED_CELLS // width), 8))
    # Outliers must not drag the centre: rounding grows with the distance from it.
    centre = np.median(few[:: max(len(few) // 64, 1)], axis=0).astype(np.result_type(train, np.float32))
    spread = float(np.median(abs(few[:64] - centre.astype(float)).max(axis=1)))
    unit = 1.0 if 1e-6 < spread < 1e6 or not 0 < spread < np.inf else 2.0 ** (math.frexp(spread)[1] - 1)
    whole = kind(centre, unit, None, np.float32)
    if metric == "l2":
        size = min(width // 8, 96, len(few) // 4)
        has_many_pairs = query_count > 2 * size and len(train) * query_count * width > _WORTH_SKETCHING
        if size >= 4 and (len(train) > 8 * len(few) or has_many_pairs):
            centred = whole.centred(few)
            axes = principal_axes(centred, size)
            if np.linalg.norm(centred @ axes) > 0.75 * np.linalg.norm(centred):
                yield dataclasses.replace(whole, sketch=axes), 0.03
        yield whole, 0.03
    elif len(train) * query_count * width > _WORTH_COMPILING:
        if size := min(_LANES * (width // 64), _MOST_UNROLLED):
            origin = centre * (train.itemsize > 1)  # sums of bytes are accurate without centring, which takes a pass
            groups = column_groups(centred := whole.centred(few), size)
            if abs(centred @ groups).sum() > 0.6 * abs(centred).sum():
                yield Manhattan(origin, unit, groups, np.float32), 0.15
        yield whole, 0.3
    yield dataclasses.replace(whole, dtype=np.float64), 1.0
