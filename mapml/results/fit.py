"""A point estimate."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.special

from mapml.arrays import Array, Params, as_array, is_traced, namespace
from mapml.errors import InputError
from mapml.results.form import Form, Result, flatten, unflatten, upper_tail
from mapml.results.tables import Table, number
from mapml.status import Status


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Result):
    """A maximum-likelihood or MAP estimate, and the verdict on it. A pytree; `print` shows its table.

    Attributes:
        params: the estimates, fixed parameters included.
        covariance: of the flattened parameters, ordered by `names`. None above 1,000 parameters.
        variances: its diagonal, which a grouped model has at any size.
        log_likelihood, log_prior: at `params`. The second is zero under maximum likelihood.
        status: a `Status`; an integer array under `jit` or `vmap`.
        rank, rows: the free parameters that the data determine, and the rows counted by their weights.
        history: the lowest objective so far, after each step. None under `jit` or `vmap`.
    """

    params: Params
    covariance: Array | None
    variances: Array | None
    log_likelihood: Array
    log_prior: Array
    steps: Array
    status: Array
    dof: Array
    rank: Array
    rows: Array
    bounds: tuple[Array, Array]
    form: Form
    method: str
    note: str | None = None
    history: np.ndarray | None = None

    @property
    def converged(self) -> Any:
        return self.status <= Status.EXACT_FIT

    @property
    def aic(self) -> Array | None:
        """`2 rank - 2 log_likelihood`; lower is better. A noise scale counts as a parameter. None for a MAP fit."""
        return 2 * self.rank - 2 * self.log_likelihood if self.method == "ML" else None

    @property
    def bic(self) -> Array | None:
        """`log(rows) rank - 2 log_likelihood`. None for a MAP fit."""
        return (
            namespace(self.rows).log(self.rows) * self.rank - 2 * self.log_likelihood if self.method == "ML" else None
        )

    def __getitem__(self, index: Any) -> Fit:
        """A member of a batch, or some of them."""
        if not np.ndim(self.status):
            raise TypeError("This Fit is a single fit, not a batch. Its estimates are in params.")
        chosen = jax.tree.map(lambda leaf: leaf[index], self)
        is_one = not (is_traced(chosen.status) or np.ndim(chosen.status))
        return dataclasses.replace(chosen, status=Status(int(chosen.status))) if is_one else chosen

    @property
    def message(self) -> str:
        if self.note is not None:
            return self.note
        if is_traced(self.status):
            return "Traced: see status."
        statuses, counts = np.unique(self.status, return_counts=True)
        return ", ".join(f"{count} {Status(status).name}" for status, count in zip(statuses, counts, strict=True)) + "."

    @property
    def std_errors(self) -> Params | None:
        """Shaped like `params`. Infinite where the data say nothing, NaN on a bound, zero where fixed."""
        return None if self.variances is None else self._like_params(self._flat_errors())

    def interval(self, mass: float = 0.95) -> tuple[Params, Params]:
        """`(low, high)`, each shaped like `params`: the estimate give or take its error, cut at any bound."""
        low, high = self._flat_interval(mass)
        return self._like_params(low), self._like_params(high)

    def table(self) -> Table:
        if is_traced(self.status) or np.ndim(self.status):
            return self._batch_table()
        values = self._flat_params()
        columns = {"estimate": list(map(number, values))}
        if self.variances is not None:
            errors, (low, high) = self._flat_errors(), self._flat_interval(0.95)
            columns = {
                "estimate": list(map(number, values, errors, strict=True)),
                "std error": [number(error, digits=3) for error in errors],
                "2.5%": list(map(number, low, errors, strict=True)),
                "97.5%": list(map(number, high, errors, strict=True)),
            }
        summary = f"log likelihood {self.log_likelihood:.6g}, "
        summary += f"log prior {self.log_prior:.6g}" if self.aic is None else f"AIC {self.aic:.6g}, BIC {self.bic:.6g}"
        title = f"{self.method} fit: {Status(int(self.status)).name} in {self.steps} steps, {summary}"
        notes = [self.note] if self.note not in (None, "Converged.") else []
        return Table(title, ["parameter", *columns], list(zip(self.names, *columns.values(), strict=True)), notes)  # type: ignore[arg-type]

    def _batch_table(self) -> Table:
        title = f"{self.method} fits, batch shape {np.shape(self.status)}"
        if is_traced(self.status):
            return Table(title, ["parameter"], [[name] for name in self.names], [self.message])
        values = np.asarray(self._flat_params()).reshape(np.size(self.status), -1)
        spread = np.quantile(values[~np.isnan(values).any(axis=1)], [0, 0.5, 1], axis=0)
        rows = list(zip(self.names, *spread, strict=True))
        return Table(title, ["parameter", "least", "median", "greatest"], rows, [self.message])

    def _values(self) -> Params:
        if np.ndim(self.status):
            raise InputError("This Fit holds a batch. Pick a member with fits[i], or predict under jax.vmap.")
        return self.params

    def _by_draw(self, values: Array) -> Array:
        return as_array(values)[None]

    def _flat_params(self) -> Array:
        return flatten(self.params, np.ndim(self.status))

    def _flat_errors(self) -> Array:
        if self.variances is None:
            raise InputError(
                "This fit has no standard errors: they were switched off, or it is a network, was trained in "
                "minibatches, or has over 1,000 parameters."
            )
        return namespace(self.variances).sqrt(self.variances)

    def _flat_interval(self, mass: float) -> tuple[Array, Array]:
        xp, values = namespace(self.variances, self.params), self._flat_params()
        reach = _t_quantile(self.dof, upper_tail(mass))[..., None] * self._flat_errors()
        return xp.maximum(values - reach, self.bounds[0]), xp.minimum(values + reach, self.bounds[1])

    def _like_params(self, flat: Array) -> Params:
        return unflatten(flat, self.params, np.ndim(self.status))


def register[F: Fit](cls: type[F], *host_only: str) -> type[F]:
    """Make a kind of fit a pytree, which leaves out its text and its `host_only` fields."""
    dropped = ["note", "history", *host_only]
    kept = [field.name for field in dataclasses.fields(cls) if field.name not in ("method", *dropped)]
    return jax.tree_util.register_dataclass(cls, kept, ["method"], dropped)


register(Fit)


def _t_quantile(dof: Array, probability: float) -> Array:
    def on_host(dof: Array) -> np.ndarray:
        dof = np.asarray(dof)
        return np.asarray(scipy.special.stdtrit(np.where(dof > 0, dof, np.inf), probability), dof.dtype)

    if is_traced(dof):  # JAX has no inverse of the t distribution.
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(dof.shape, dof.dtype), dof, vmap_method="expand_dims")
    return on_host(dof)
