"""Whether draws can be trusted.

R-hat and ESS follow Vehtari, Gelman, Simpson, Carpenter and Buerkner (2021), and Pareto k follows Zhang and
Stephens (2009) as used in Pareto-smoothed importance sampling.
"""

from typing import NamedTuple

import numpy as np
import scipy.special
from numpyro.diagnostics import effective_sample_size, gelman_rubin

from mapml.arrays import epsilon

_CELLS_AT_ONCE = 1 << 20


class Mixing(NamedTuple):
    r_hat: np.ndarray
    ess: np.ndarray
    tail_ess: np.ndarray


def mixing(draws: np.ndarray) -> Mixing:
    """For draws shaped (chain, draw, entry). NaN for an entry that never varies."""
    half = draws.shape[1] // 2
    split = np.concatenate([draws[:, :half], draws[:, -half:]])
    pieces = np.array_split(split, -(-split.size // _CELLS_AT_ONCE), axis=2)
    varies = (split != split[0, 0]).any(axis=(0, 1))
    measured = zip(*(_mixing(piece) for piece in pieces if piece.size), strict=True)
    return Mixing(*(np.where(varies, np.concatenate(values), np.nan) for values in measured))


def _mixing(split: np.ndarray) -> Mixing:
    bulk, ordered = _normal_scores(split)
    median = (ordered[len(ordered) // 2 - 1] + ordered[len(ordered) // 2]) / 2
    folded, _ = _normal_scores(np.abs(split - median))
    tails = [split <= ordered[int(share * (len(ordered) - 1))] for share in (0.05, 0.95)]
    return Mixing(np.fmax(gelman_rubin(bulk), gelman_rubin(folded)), _ess(bulk), np.fmin(*map(_ess, tails)))


def _normal_scores(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each draw as the Normal quantile of its rank, and the draws in order. Ties share their middle rank."""
    values = np.ascontiguousarray(draws.reshape(-1, draws.shape[2]).T)
    order, count = values.argsort(axis=1), values.shape[1]
    ordered = np.take_along_axis(values, order, axis=1)
    steps = np.pad(ordered[:, 1:] != ordered[:, :-1], ((0, 0), (1, 1)), constant_values=True)
    first = np.maximum.accumulate(np.where(steps[:, :-1], np.arange(count), 0), axis=1)
    last = np.minimum.accumulate(np.where(steps[:, 1:], np.arange(count), count)[:, ::-1], axis=1)[:, ::-1]
    by_double_rank = scipy.special.ndtri((np.arange(2 * count - 1) / 2 + 5 / 8) / (count + 1 / 4))
    scores = np.empty(values.shape)
    np.put_along_axis(scores, order, by_double_rank[first + last], axis=1)
    return scores.T.reshape(draws.shape), ordered.T


def _ess(draws: np.ndarray) -> np.ndarray:
    """Antithetic draws can beat independent ones, but an estimate far beyond their number is noise."""
    count = draws.shape[0] * draws.shape[1]
    return count / np.maximum(count / effective_sample_size(draws.astype(float)), 1 / np.log10(count))


def pareto_k(log_ratios: np.ndarray) -> float:
    """The shape of the upper tail of importance ratios: 0 if they are all equal, NaN if there are too few."""
    log_ratios = np.sort(np.nan_to_num(log_ratios.astype(float), nan=-np.inf, neginf=-np.inf))
    count = int(np.ceil(min(0.2 * len(log_ratios), 3 * np.sqrt(len(log_ratios)))))
    if count < 5:
        return np.nan
    if log_ratios[-1] - log_ratios[0] < max(1e-2, 100 * epsilon() * abs(log_ratios[-1])):
        return 0.0
    ratios = np.exp(log_ratios[-count - 1 :] - log_ratios[-1])
    excess = ratios[1:] - ratios[0]
    grid = np.arange(30 + int(np.sqrt(count))) + 0.5
    rates = 1 / excess[-1] + (1 - np.sqrt(len(grid) / grid)) / (3 * excess[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excess).mean(axis=1)
    rate = rates @ scipy.special.softmax(count * (np.log(-rates / shapes) - shapes - 1))
    shape = (np.log1p(-rate * excess).sum() + 5) / (count + 10)  # with a weak prior at 0.5
    return float(shape) if np.isfinite(shape) else np.inf
