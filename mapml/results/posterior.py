"""A posterior, as draws."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from mapml.arrays import Array, Params
from mapml.results.form import Form, Result, flatten, unflatten, upper_tail
from mapml.results.tables import Table, number

POOR_ABOVE = 0.7
_ROWS_AT_EACH_END = 50  # of a table: more than it shows


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior(Result):
    """Draws from a posterior or from its Laplace approximation. `print` shows its table.

    Attributes:
        draws: shaped like the parameters, after two leading axes: chain and draw.
        ess, tail_ess, r_hat: NUTS only, shaped like the parameters. Rank-normalised; NaN where fixed.
        divergences, gradients_per_draw: NUTS only, after warm-up.
        pareto_k: Laplace only. Above 0.7 the approximation is poor. NaN for networks and large models.
        log_evidence: Laplace only. None if any prior is flat.
        sample_stats: NUTS only. `diverging` and `n_steps` by chain and draw, under ArviZ's names.
    """

    draws: Params
    form: Form
    method: str
    converged: bool
    message: str
    undetermined: Array  # flat; entries along which the posterior does not fall away, whatever the draws show
    ess: Params | None = None
    tail_ess: Params | None = None
    r_hat: Params | None = None
    divergences: int | None = None
    gradients_per_draw: float | None = None
    pareto_k: float | None = None
    log_evidence: float | None = None
    sample_stats: dict[str, Array] | None = None

    @property
    def is_poor(self) -> bool:
        """Whether Pareto k shows a Laplace approximation to be far from the posterior."""
        return self.pareto_k is not None and self.pareto_k > POOR_ABOVE

    @property
    def mean(self) -> Params:
        return self._like_params(self._summary(_mean))

    @property
    def std(self) -> Params:
        return self._like_params(np.where(self.undetermined, np.inf, self._summary(_std)))

    def interval(self, mass: float = 0.95) -> tuple[Params, Params]:
        """`(low, high)`, each shaped like the parameters, with equal probability beyond each."""
        low, high = self._summary(functools.partial(_ends, upper_tail(mass)))
        low, high = np.where(self.undetermined, -np.inf, low), np.where(self.undetermined, np.inf, high)
        return self._like_params(low), self._like_params(high)

    def table(self) -> Table:
        count = len(self.form.names)
        shown = np.r_[: min(count, _ROWS_AT_EACH_END), max(count - _ROWS_AT_EACH_END, _ROWS_AT_EACH_END) : count]
        pooled, unknown = self._entries(shown), np.broadcast_to(self.undetermined, count)[shown]
        mean, std = _mean(pooled), np.where(unknown, np.inf, _std(pooled))
        low, high = np.where(unknown, [[-np.inf], [np.inf]], _ends(0.975, pooled))
        columns = {
            "mean": list(map(number, mean, std, strict=True)),
            "std": [number(value, digits=3) for value in std],
            "2.5%": list(map(number, low, std, strict=True)),
            "97.5%": list(map(number, high, std, strict=True)),
        }
        chains, draws = jax.tree.leaves(self.draws)[0].shape[:2]
        if self.ess is not None and self.r_hat is not None:
            columns["ESS"] = [f"{value:.0f}" for value in flatten(self.ess)[shown]]
            columns["R-hat"] = [f"{value:.3f}" for value in flatten(self.r_hat)[shown]]
            summary = f"{chains} chains of {draws} draws, {self.divergences} divergences"
        else:
            summary = f"{draws} draws"
            summary += "" if self.pareto_k is None or np.isnan(self.pareto_k) else f", Pareto k {self.pareto_k:.2f}"
            summary += "" if self.log_evidence is None else f", log evidence {self.log_evidence:.6g}"
        title = f"{self.method} posterior: {'converged' if self.converged else 'NOT converged'}, {summary}"
        rows = list(zip((self.form.names[i] for i in shown), *columns.values(), strict=True))
        rows[_ROWS_AT_EACH_END:_ROWS_AT_EACH_END] = [()] * (count - len(shown))  # which the table leaves out
        return Table(title, ["parameter", *columns], rows, [] if self.message == "Converged." else [self.message])

    def _summary(self, statistic: Callable[[Array], Array]) -> Array:
        """Of every entry, a few at a time: a network's draws are too many to copy."""
        leaves, found = [self._by_draw(leaf) for leaf in jax.tree.leaves(self.draws)], []
        for table in (leaf.reshape(len(leaf), -1) for leaf in leaves):
            found += [statistic(table[:, first : first + 1024]) for first in range(0, table.shape[1], 1024)]
        return np.concatenate(found, axis=-1)

    def _entries(self, positions: np.ndarray) -> Array:
        """The pooled draws of some entries, in order."""
        tables = [leaf.reshape(len(leaf), -1) for leaf in map(self._by_draw, jax.tree.leaves(self.draws))]
        firsts = np.cumsum([0, *(table.shape[1] for table in tables)])
        shares = np.split(positions, np.searchsorted(positions, firsts[1:-1]))
        return np.hstack([table[:, own - first] for table, own, first in zip(tables, shares, firsts, strict=False)])

    def _like_params(self, flat: Array) -> Params:
        return unflatten(flat, self.draws, 2)

    def _values(self) -> Params:
        return self.draws

    def _by_draw(self, values: Array) -> Array:
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _mean(pooled: Array) -> Array:
    return pooled.mean(axis=0, dtype=float).astype(pooled.dtype)


def _std(pooled: Array) -> Array:
    return (pooled - pooled[0]).std(axis=0)


def _ends(upper: float, pooled: Array) -> Array:
    return np.quantile(pooled, [1 - upper, upper], axis=0, method="hazen")
