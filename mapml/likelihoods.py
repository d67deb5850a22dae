"""Ready likelihoods. Each turns a function's outputs into the NumPyro distribution of the targets."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import gammaln

from mapml import labels
from mapml.arrays import Array, Params, Tree, as_float, is_traced, namespace, record, static
from mapml.data import check_target_shape, fits_within, numbers, place
from mapml.errors import InputError, listing
from mapml.mixtures import gaussian_mixture
from mapml.model import ReadyLikelihood
from mapml.passes import derived, deviation, first_where, mean, total

__all__ = [
    "bernoulli",
    "categorical",
    "gaussian",
    "gaussian_mixture",
    "heteroscedastic",
    "laplace",
    "poisson",
    "student_t",
]


def gaussian(sigma: Any = None) -> Gaussian:
    """Normal noise around the outputs: least squares. `sigma`, one per output, is estimated unless given."""
    return Gaussian(_positive("sigma", sigma))


def student_t(df: Any = 4, sigma: Any = None) -> StudentT:
    """Heavy-tailed noise, which outliers barely move. `sigma` and `df` are estimated where they are None."""
    return StudentT(_positive("sigma", sigma), _positive("df", df))


def laplace(sigma: Any = None) -> Laplace:
    """Double-exponential noise: least absolute deviations. `sigma` is the mean absolute error, estimated if None."""
    return Laplace(_positive("sigma", sigma))


def heteroscedastic() -> Heteroscedastic:
    """Normal noise that varies with the input. A row of outputs is the means, then the logs of the deviations."""
    return Heteroscedastic()


def bernoulli(classes: Any = None) -> Bernoulli:
    """Two classes. The output is the log odds of the second, in sorted order unless `classes` is given."""
    if (classes := labels.as_classes(classes)) is not None and len(classes) != 2:
        raise InputError(f"bernoulli takes two classes, not {len(classes)}; use likelihoods.categorical().")
    return Bernoulli(classes)


def categorical(classes: Any = None) -> Categorical:
    """Softmax over one output per class, in sorted order unless `classes` is given."""
    return Categorical(labels.as_classes(classes))


def poisson() -> Poisson:
    """Counts. The output is the log of the rate."""
    return Poisson()


class OneOutputPerTarget(ReadyLikelihood):
    def check_outputs(self, outputs: Tree, y_shape: tuple[int, ...]) -> None:
        check_target_shape(_shape_of(outputs), y_shape)


@record
class LocationScale(OneOutputPerTarget):
    """Noise of one scale per output, centred on the outputs."""

    sigma: Array | None
    pooled: bool = static(default=False, kw_only=True)  # all outputs share one scale instead

    def scale(self, params: Params) -> Array:
        return params["sigma"] if self.sigma is None else self.sigma

    def bind(self, y: Array) -> Self:
        if self.sigma is not None and self.sigma.shape not in ((), y.shape[1:]):
            raise InputError(
                f"sigma has shape {self.sigma.shape}, but it is one number per output and y has shape "
                f"{y.shape}. For an error per row use: lambda params, f, x: dist.Normal(f, x['error'])."
            )
        return self

    def baseline(self, y: Array, weights: Array | None) -> Array:
        return mean(y, weights)

    def parameter_names(self) -> tuple[str, ...]:
        return ("sigma",) if self.sigma is None else ()

    def init(self, y: Array, weights: Array | None) -> Params:
        spread = _spread(y, weights)
        return {"sigma": spread.mean() if self.pooled else spread} if self.sigma is None else {}


@record
class Gaussian(LocationScale):
    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        return dist.Normal(outputs, self.scale(params), validate_args=False)


@record
class Laplace(LocationScale):
    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        return dist.Laplace(outputs, self.scale(params), validate_args=False)


@record
class StudentT(LocationScale):
    df: Array | None

    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        df = params["df"] if self.df is None else self.df
        return dist.StudentT(df, outputs, self.scale(params), validate_args=False)

    def parameter_names(self) -> tuple[str, ...]:
        return super().parameter_names() + (("df",) if self.df is None else ())

    def init(self, y: Array, weights: Array | None) -> Params:
        return super().init(y, weights) | (
            {"df": np.full(() if self.pooled else y.shape[1:], 4.0)} if self.df is None else {}
        )


@record
class Heteroscedastic(ReadyLikelihood):
    target_shape: tuple[int, ...] = static(default=())

    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        mean, log_sd = jnp.split(outputs, 2, axis=-1) if self.target_shape else (outputs[..., 0], outputs[..., 1])
        return dist.Normal(mean, jnp.exp(log_sd), validate_args=False)

    def bind(self, y: Array) -> Self:
        return replace(self, target_shape=y.shape[1:])

    def baseline(self, y: Array, weights: Array | None) -> Array:
        xp = namespace(y, weights)
        return xp.hstack([mean(y, weights), xp.log(_spread(y, weights))])

    def check_outputs(self, outputs: Tree, y_shape: tuple[int, ...]) -> None:
        shape, wanted = _shape_of(outputs), ((*y_shape[:-1], 2 * y_shape[-1]) if y_shape[1:] else (*y_shape, 2))
        if shape[-1:] != wanted[-1:] or not fits_within(shape, wanted):
            raise InputError(
                f"The function's outputs have shape {shape}, but heteroscedastic needs {wanted}: the means, then "
                "the logs of the standard deviations. Join them with jnp.column_stack."
            )


class LogRatePoisson(dist.Poisson):
    """Keeps the log of its rate. Taking it again has NaN derivatives once a rate underflows, far out in a tail."""

    pytree_data_fields = ("log_rate",)

    def __init__(self, log_rate: Array) -> None:
        self.log_rate = log_rate
        super().__init__(jnp.exp(log_rate), validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return value * self.log_rate - self.rate - gammaln(value + 1.0)


@record
class Poisson(OneOutputPerTarget):
    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        return LogRatePoisson(outputs)

    def encode(self, y: Array) -> Array:
        if wrong := first_where(_is_no_count, y := as_float(numbers("y", y))):
            raise InputError(f"y has {wrong[1]:g} at {place(wrong[0])}, but Poisson counts are 0, 1, 2, ...")
        return y

    def baseline(self, y: Array, weights: Array | None) -> Array:
        return namespace(y, weights).log(mean(y, weights) + 0.5 / len(y))


@record
class Classifier(ReadyLikelihood):
    """A likelihood over labels. Its distribution is over their positions in `classes`."""

    classes: labels.Classes | None = static()

    def encode(self, y: Array) -> Array:
        assert self.classes is not None
        if labels.is_one_hot(y):
            if y.shape[1] != len(self.classes):
                raise InputError(f"y has {y.shape[1]} one-hot columns for {len(self.classes)} classes.")
            return derived(_hot_column, y)
        if y.shape[1:] not in ((), (1,)):
            raise InputError(f"y has shape {y.shape}, but must be one label per row, or one-hot rows.")
        return labels.indices(y.reshape(len(y)), self.classes)

    def log_shares(self, y: Array, weights: Array | None) -> Array:
        assert self.classes is not None
        counts = total(_class_counts, (y, weights), np.arange(len(self.classes)))
        return namespace(counts).log(counts / counts.sum() + 0.5 / len(y))


@record
class Bernoulli(Classifier, OneOutputPerTarget):
    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        return dist.BernoulliLogits(outputs, validate_args=False)

    def bind(self, y: Array) -> Self:
        if self.classes is not None:
            return self
        if is_traced(y) or labels.is_one_hot(y):
            return replace(self, classes=(0, 1))
        found = labels.distinct(y)
        if set(found) <= {0, 1}:
            return replace(self, classes=(False, True) if y.dtype == bool else (0, 1))
        if len(found) == 1:
            raise InputError(f"y has the one class {found[0]!r}; name both with bernoulli(classes=[...]).")
        if len(found) > 2:
            where = ""
            if isinstance(y, np.ndarray):
                where = f"; a third appears at row {np.sort(np.unique(y, return_index=True)[1])[2] // np.size(y[0])}"
            raise InputError(
                f"bernoulli takes two classes, but y has {len(found)} ({listing(found)}){where}. "
                "Use likelihoods.categorical()."
            )
        return replace(self, classes=found)

    def baseline(self, y: Array, weights: Array | None) -> Array:
        log_shares = self.log_shares(y, weights)
        return log_shares[1] - log_shares[0]


@record
class Categorical(Classifier):
    def __call__(self, params: Params, outputs: Array, x: Tree) -> dist.Distribution:
        return dist.CategoricalLogits(outputs, validate_args=False)

    def check_outputs(self, outputs: Tree, y_shape: tuple[int, ...]) -> None:
        shape, count = _shape_of(outputs), len(self.classes or ())
        if shape[-1:] != (count,) or not fits_within(shape[:-1], y_shape):
            raise InputError(
                f"The function's outputs have shape {shape}, but categorical needs {(*y_shape, count)}: one "
                "column for each class."
            )

    def bind(self, y: Array) -> Self:
        if self.classes is not None:
            return self
        if labels.is_one_hot(y):
            return replace(self, classes=tuple(range(y.shape[1])))
        if is_traced(y):
            raise InputError("Under jit or vmap the labels cannot be counted; pass categorical(classes=[...]).")
        found = labels.distinct(y)
        if len(found) == 1:
            raise InputError(f"y has the one class {found[0]!r}; name them all with categorical(classes=[...]).")
        if len(found) > max(20, len(y) / 2):
            raise InputError(
                f"y has {len(found)} different values in {len(y)} rows, which looks like measurements. If they "
                "are classes, say so with categorical(classes=[...])."
            )
        return replace(self, classes=found)

    def baseline(self, y: Array, weights: Array | None) -> Array:
        log_shares = self.log_shares(y, weights)
        return log_shares - log_shares.mean()


def _shape_of(outputs: Tree) -> tuple[int, ...]:
    if not hasattr(outputs, "shape"):
        raise InputError(f"A ready likelihood needs the function to return one array, not {outputs!r}.")
    return outputs.shape


def _is_no_count(y: Array) -> Array:
    return (y < 0) | (y != namespace(y).floor(y))


def _hot_column(y: Array) -> Array:
    return y.argmax(axis=1)


def _class_counts(rows: tuple[Array, Array | None], positions: Array) -> Array:
    y, weights = rows
    members = positions[:, None] == y
    return members.sum(axis=1) * 1.0 if weights is None else members @ weights


def _spread(y: Array, weights: Array | None) -> Array:
    """The standard deviation, or else some positive number of the size of y."""
    xp, centre = namespace(y, weights), mean(y, weights)
    spread = deviation(y, centre, weights)
    return xp.where(spread > 0, spread, xp.where(centre != 0, xp.abs(centre), 1.0))


def _positive(name: str, value: Any) -> Array | None:
    if value is None:
        return None
    value = as_float(numbers(name, namespace(value).atleast_1d(value))).reshape(np.shape(value))
    if not is_traced(value) and not np.all(value > 0):
        raise InputError(f"{name} must be positive, not {value}.")
    return value
