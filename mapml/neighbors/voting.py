"""`classify`: the vote of the nearest rows."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from mapml.arrays import is_traced, namespace
from mapml.data import array, check_indexes, matched_tables
from mapml.errors import InputError
from mapml.labels import distinct, is_one_hot, label_of
from mapml.neighbors.searching import search
from mapml.results.tables import Table, Tabular


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Votes(Tabular):
    """The winning label of each query, each class's share of its votes, and the neighbours that cast them."""

    labels: np.ndarray
    probs: np.ndarray  # one column for each of `classes`
    classes: np.ndarray
    distances: np.ndarray
    indices: np.ndarray

    def table(self) -> Table:
        lines = zip(self.labels.tolist(), self.probs.max(axis=1).tolist(), self.distances[:, 0].tolist(), strict=True)
        rows = [(str(i), str(label), *rest) for i, (label, *rest) in enumerate(lines)]
        return Table(f"Vote of the {self.indices.shape[1]} nearest", ["row", "label", "share", "nearest at"], rows)


def classify(train: Any, labels: Any, queries: Any, k: int = 1, metric: str = "l2") -> Votes:
    """The commonest label among the `k` rows of `train` nearest to each query. Equal votes go to the nearer one.

    `labels` are any sortable values or one-hot rows. The other arguments are those of `search`.

    >>> votes = classify([1, 5], ["near", "far"], [0], k=2)
    >>> print(votes.labels, votes.classes, votes.probs)
    ['near'] ['far' 'near'] [[0.5 0.5]]
    """
    check_indexes(train, labels, called="train and labels")
    train, queries = matched_tables(train=train, queries=queries)
    classes, positions = _encoded(array("labels", labels))
    if len(positions) != (count := len(train if isinstance(train, jax.Array) else array("train", train))):
        raise InputError(f"train has {count} rows but labels has {len(positions)}.")
    distances, indices = search(train, queries, k, metric)
    xp, queries = namespace(indices), np.arange(len(indices))[:, None]
    cast = xp.asarray(positions)[indices]
    tally = np.bincount if xp is np else functools.partial(xp.bincount, length=len(cast) * len(classes))
    counts = tally((queries * len(classes) + cast).ravel(), minlength=len(cast) * len(classes))
    counts = counts.reshape(len(cast), len(classes))
    nearest_winner = counts[queries, cast].argmax(axis=1)
    return Votes(label_of(cast[queries[:, 0], nearest_winner], tuple(classes)), counts / k, classes, distances, indices)


def _encoded(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if is_one_hot(labels):
        return np.arange(labels.shape[1]), labels.argmax(axis=1)
    if is_traced(labels):
        raise InputError("Under jit or vmap the labels cannot be counted; pass one-hot rows, or close over them.")
    if labels.shape[1:] not in ((), (1,)):
        raise InputError(f"labels has shape {labels.shape}, but must be one label per row, or one-hot rows.")
    classes = np.asarray(distinct(labels, "labels"))
    return classes, np.searchsorted(classes, labels.ravel().astype(classes.dtype))
