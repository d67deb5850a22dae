"""Reading rows of any shape a few at a time, and their exact distances."""

import math

import numpy as np

from mapml.passes import rows_of, spread_sample

CELLS_IN_CACHE = 1 << 17


def width_of(table: np.ndarray) -> int:
    return math.prod(table.shape[1:])


def flat(table: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Some rows, flattened. Flattening the whole table could copy it."""
    return rows_of(table, rows).reshape(-1, width_of(table))


def runs(count: int, most: int) -> list[slice]:
    """Runs of nearly equal length, `most` or less but at least 1, that cover `count` rows."""
    pieces = -(-count // max(most, 1))
    return [slice(count * i // pieces, count * (i + 1) // pieces) for i in range(pieces)]


def sample(table: np.ndarray, count: int) -> np.ndarray:
    return flat(table, spread_sample(len(table), count))


def distances(a: np.ndarray, b: np.ndarray, metric: str) -> np.ndarray:
    """Between matching rows. Every reported distance comes from here, so equal rows always tie."""
    if a.dtype == b.dtype and a.itemsize == 1:
        gaps = np.maximum(a, b).view(np.uint8)
        gaps -= np.minimum(a, b).view(np.uint8)
        if metric == "l1":
            return gaps.sum(axis=1, dtype=np.uint32 if gaps.shape[1] < 2**24 else np.uint64)
        single = gaps.astype(np.float32)
        squares = np.vecdot(single, single).astype(float)
        if (rounded := squares >= 2**24).any():  # below it float32 holds every whole number
            double = gaps[rounded].astype(float)
            squares[rounded] = np.vecdot(double, double)
        return np.sqrt(squares)
    gaps = a.astype(float)
    gaps -= b
    if metric == "l1":
        return np.einsum("ij->i", np.abs(gaps, out=gaps))
    lengths = np.sqrt(np.einsum("ij,ij->i", gaps, gaps))
    if (extreme := (lengths < 1e-140) | np.isinf(lengths)).any():  # their squares left the range of float64
        exponents = np.frexp(abs(gaps[extreme]).max(axis=1))[1]
        scaled = np.ldexp(gaps[extreme], -exponents[:, None])
        lengths[extreme] = np.ldexp(np.sqrt(np.einsum("ij,ij->i", scaled, scaled)), exponents)
    return lengths


def eligible(train: np.ndarray, k: int) -> np.ndarray:
    """Indices of the rows that could be neighbours: where copies abound, only the first `k` of each."""
    width, everything = width_of(train), np.arange(len(train))
    mix = np.random.default_rng(0).normal(size=width)

    def keys(rows: np.ndarray) -> np.ndarray:
        return np.einsum("ij,j->i", rows, mix)

    few = sample(train, min(512, 8 * CELLS_IN_CACHE // width + 8))
    if np.unique(keys(few), return_counts=True)[1].max() < 4:
        return everything
    pieces = runs(len(train), CELLS_IN_CACHE // width)
    order = np.argsort(np.concatenate([keys(flat(train, run)) for run in pieces]), kind="stable")
    repeats = np.concatenate(
        [(flat(train, order[run]) == flat(train, order[everything[run] - 1])).all(axis=1) for run in pieces]
    )
    # Rows with equal keys stay in index order, so a run of equal rows begins with the earliest.
    copies_before = everything - np.maximum.accumulate(np.where(repeats, 0, everything))
    return np.sort(order[copies_before < k])
