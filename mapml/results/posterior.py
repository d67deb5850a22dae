"""A posterior, as draws."""

import dataclasses

import numpy as np

from mapml.arrays import Array, Params
from mapml.results.form import Form, Result, flatten, unflatten, upper_tail
from mapml.results.tables import Table, number

POOR_ABOVE = 0.7


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior(Result):
    """Draws from a posterior or from its Laplace approximation. `print` shows its table.

    Attributes:
        draws: shaped like the parameters, after two leading axes: chain and draw.
        ess, tail_ess, r_hat: NUTS only, shaped like the parameters. Rank-normalised; NaN where fixed.
        divergences, gradients_per_draw: NUTS only, after warm-up.
        pareto_k: Laplace only. Above 0.7 the approximation is poor.
        log_evidence: Laplace only. None if any prior is flat.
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

    @property
    def is_poor(self) -> bool:
        """Whether Pareto k shows a Laplace approximation to be far from the posterior."""
        return self.pareto_k is not None and self.pareto_k > POOR_ABOVE

    @property
    def mean(self) -> Params:
        return self._like_params(self._pooled().mean(axis=0))

    @property
    def std(self) -> Params:
        pooled = self._pooled()
        return self._like_params(np.where(self.undetermined, np.inf, (pooled - pooled[0]).std(axis=0)))

    def interval(self, mass: float = 0.95) -> tuple[Params, Params]:
        """`(low, high)`, each shaped like the parameters, with equal probability beyond each."""
        upper = upper_tail(mass)
        low, high = np.quantile(self._pooled(), [1 - upper, upper], axis=0, method="hazen")
        low, high = np.where(self.undetermined, -np.inf, low), np.where(self.undetermined, np.inf, high)
        return self._like_params(low), self._like_params(high)

    def table(self) -> Table:
        mean, std, low, high = map(flatten, (self.mean, self.std, *self.interval()))
        columns = {
            "mean": list(map(number, mean, std)),
            "std": [number(value, digits=3) for value in std],
            "2.5%": list(map(number, low, std)),
            "97.5%": list(map(number, high, std)),
        }
        chains, draws = flatten(self.draws, 2).shape[:2]
        if self.ess is not None and self.r_hat is not None:
            columns["ESS"] = [f"{value:.0f}" for value in flatten(self.ess)]
            columns["R-hat"] = [f"{value:.3f}" for value in flatten(self.r_hat)]
            summary = f"{chains} chains of {draws} draws, {self.divergences} divergences"
        else:
            summary = f"{draws} draws, Pareto k {self.pareto_k:.2f}"
            summary += "" if self.log_evidence is None else f", log evidence {self.log_evidence:.6g}"
        title = f"{self.method} posterior: {'converged' if self.converged else 'NOT converged'}, {summary}"
        rows = list(zip(self.names, *columns.values(), strict=True))
        return Table(title, ["parameter", *columns], rows, [] if self.message == "Converged." else [self.message])

    def _pooled(self) -> Array:
        return self._by_draw(flatten(self.draws, 2))

    def _like_params(self, flat: Array) -> Params:
        return unflatten(flat, self.draws, 2)

    def _values(self) -> Params:
        return self.draws

    def _by_draw(self, values: Array) -> Array:
        return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])
