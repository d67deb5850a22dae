"""What the estimators return."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import scipy.special

from mapml.arrays import Array, Params, as_array, is_traced, namespace, record, static
from mapml.errors import InputError
from mapml.model import Model
from mapml.status import Status
from mapml.tables import Table, Tabular, number


@record
class Form:
    """What a result needs, beside its parameters, to name them and to predict."""

    model: Model  # bound to the training columns, classes and scaling
    affine: Any  # a linear function in well-conditioned coordinates, or None
    names: tuple[str, ...] = static()
    target_shape: tuple[int, ...] = static()


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Tabular):
    """A maximum-likelihood or MAP estimate, and the verdict on it. A pytree; `print` shows its table.

    Attributes:
        params: the estimates, fixed parameters included.
        covariance: of the flattened parameters, ordered by `names`. None above 1,000 parameters.
        log_likelihood, log_prior: at `params`. The second is zero under maximum likelihood.
        status: a `Status`; an integer array under `jit` or `vmap`.
        history: the objective after each step. None under `jit` or `vmap`.
    """

    params: Params
    covariance: Array | None
    log_likelihood: Array
    log_prior: Array
    steps: Array
    status: Array
    dof: Array
    bounds: tuple[Array, Array]
    form: Form
    method: str
    note: str | None = None
    history: np.ndarray | None = None

    @property
    def model(self) -> Model:
        return self.form.model

    @property
    def names(self) -> list[str]:
        return list(self.form.names)

    @property
    def converged(self) -> Any:
        return self.status <= Status.EXACT_FIT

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
        return None if self.covariance is None else self._like_params(self._flat_errors())

    def interval(self, mass: float = 0.95) -> tuple[Params, Params]:
        """`(low, high)`, each shaped like `params`: the estimate give or take its error, cut at any bound."""
        low, high = self._flat_interval(mass)
        return self._like_params(low), self._like_params(high)

    def parameter_sets(self) -> tuple[Params, Any]:
        """The parameters, and a linear function's slopes and level, with a leading axis of one draw."""
        if np.ndim(self.status):
            raise InputError("This Fit holds a batch. Predict under jax.vmap, or pick one with jax.tree.map.")
        affine = None if self.form.affine is None else (self.form.affine.slopes, self.form.affine.level)
        return jax.tree.map(lambda value: as_array(value)[None], (self.params, affine))

    def table(self) -> Table:
        if is_traced(self.status) or np.ndim(self.status):
            return Table(
                f"{self.method} fits, batch shape {np.shape(self.status)}",
                ["parameter"],
                [[n] for n in self.names],
                [self.message],
            )
        values = self._flat_params()
        columns = {"estimate": list(map(number, values))}
        if self.covariance is not None:
            errors, (low, high) = self._flat_errors(), self._flat_interval(0.95)
            columns = {
                "estimate": list(map(number, values, errors)),
                "std error": [number(error, digits=3) for error in errors],
                "2.5%": list(map(number, low, errors)),
                "97.5%": list(map(number, high, errors)),
            }
        summary = f"log likelihood {self.log_likelihood:.6g}" + f", log prior {self.log_prior:.6g}" * (
            self.method == "MAP"
        )
        title = f"{self.method} fit: {Status(int(self.status)).name} in {self.steps} steps, {summary}"
        notes = [self.note] if self.note not in (None, "Converged.") else []
        return Table(title, ["parameter", *columns], list(zip(self.names, *columns.values(), strict=True)), notes)  # type: ignore[arg-type]

    def _flat_params(self) -> Array:
        batch, leaves = np.shape(self.status), jax.tree.leaves(self.params)
        xp = namespace(leaves)
        return xp.concatenate(
            [xp.asarray(leaf).reshape(*batch, math.prod(leaf.shape[len(batch) :])) for leaf in leaves], axis=-1
        )

    def _flat_errors(self) -> Array:
        if self.covariance is None:
            raise InputError(
                "This fit has no standard errors: they were switched off, or it has over 1,000 parameters."
            )
        xp = namespace(self.covariance)
        return xp.sqrt(xp.diagonal(xp.asarray(self.covariance), axis1=-2, axis2=-1))

    def _flat_interval(self, mass: float) -> tuple[Array, Array]:
        xp, values = namespace(self.covariance, self.params), self._flat_params()
        reach = _t_quantile(self.dof, upper_tail(mass))[..., None] * self._flat_errors()
        return xp.maximum(values - reach, self.bounds[0]), xp.minimum(values + reach, self.bounds[1])

    def _like_params(self, flat: Array) -> Params:
        leaves, structure = jax.tree.flatten(self.params)
        ends = np.cumsum([math.prod(leaf.shape[flat.ndim - 1 :]) for leaf in leaves])
        pieces = namespace(flat).split(flat, ends[:-1], axis=-1)
        return structure.unflatten([piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)])


_HOST_ONLY = ["note", "history"]
jax.tree_util.register_dataclass(
    Fit,
    [field.name for field in dataclasses.fields(Fit) if field.name not in ("method", *_HOST_ONLY)],
    ["method"],
    _HOST_ONLY,
)


def upper_tail(mass: float) -> float:
    """The probability below the upper end of an equal-tailed interval."""
    if not isinstance(mass, float | np.floating) or not 0 < mass < 1:
        raise InputError(f"mass must be a probability between 0 and 1, such as 0.95, not {mass!r}.")
    return (1 + float(mass)) / 2


def _t_quantile(dof: Array, probability: float) -> Array:
    def on_host(dof: Array) -> np.ndarray:
        dof = np.asarray(dof)
        return np.asarray(scipy.special.stdtrit(np.where(dof > 0, dof, np.inf), probability), dof.dtype)

    if is_traced(dof):  # JAX has no inverse of the t distribution.
        return jax.pure_callback(on_host, jax.ShapeDtypeStruct(dof.shape, dof.dtype), dof, vmap_method="expand_dims")
    return on_host(dof)
