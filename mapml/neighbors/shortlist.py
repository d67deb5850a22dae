"""The nearest rows found so far for each query."""

import numpy as np

from mapml.neighbors.rows import CELLS_IN_CACHE, distances, flat, runs, width_of


class Shortlist:
    """Threads may share one, as long as they offer rows for different queries."""

    def __init__(self, train: np.ndarray, queries: np.ndarray, k: int, metric: str) -> None:
        self.train, self.queries, self.k, self.metric = train, queries, k, metric
        self.distances = np.full((len(queries), k), np.inf)
        self.indices = np.zeros((len(queries), k), np.int64)

    def measure(self, askers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The distance from each query in `askers` to the matching training row."""
        found = np.empty(len(rows))
        cells = CELLS_IN_CACHE * (4 if self.train.itemsize == self.queries.itemsize == 1 else 1)
        for run in runs(len(rows), cells // width_of(self.train)):
            found[run] = distances(flat(self.train, rows[run]), flat(self.queries, askers[run]), self.metric)
        return found

    def offer(self, block: np.ndarray, rows: np.ndarray, found: np.ndarray | None = None) -> None:
        """Merge in a line of training rows for each query of `block`, and their distances if known.

        Each line must ascend from beyond the rows offered before: a stable sort then favours the lower index.
        """
        if found is None:
            found = self.measure(block.repeat(rows.shape[1]), rows.ravel()).reshape(rows.shape)
        found, rows = np.hstack([self.distances[block], found]), np.hstack([self.indices[block], rows])
        order = np.argsort(found, axis=1, kind="stable")[:, : self.k]
        self.distances[block] = np.take_along_axis(found, order, axis=1)
        self.indices[block] = np.take_along_axis(rows, order, axis=1)

    def offer_pairs(self, block: np.ndarray, lines: np.ndarray, rows: np.ndarray, limits: np.ndarray) -> None:
        """The same for pairs of a position in `block` and an ascending row, dropping those past `limits`."""
        found = self.measure(block[lines], rows)
        near = np.flatnonzero(found <= limits[lines])
        near = near[np.argsort(lines[near].astype(np.min_scalar_type(len(block))), kind="stable")]
        lines, counts = lines[near], np.bincount(lines[near], minlength=len(block))
        places = lines, np.arange(len(lines)) - (counts.cumsum() - counts)[lines]
        shape = len(block), counts.max()
        padded_rows, padded = np.zeros(shape, np.int64), np.full(shape, np.inf)
        padded_rows[places], padded[places] = rows[near], found[near]
        self.offer(block, padded_rows, padded)
