"""`predict`, and the distribution that it returns."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from mapml import memory
from mapml.arrays import Array, as_key, cast, is_distant, lengthened, namespace, precision, static
from mapml.data import check_count, inputs, row_count, targets
from mapml.devices import Split, arrays_of, split_of
from mapml.errors import InputError
from mapml.labels import label_of
from mapml.likelihoods import Classifier
from mapml.mixtures import NormalMixture
from mapml.model import ReadyLikelihood
from mapml.objective.distributions import unwrapped
from mapml.objective.parts import check_all_indices, trace_parts
from mapml.objective.tracing import convert
from mapml.passes import at_hand, left_in_place, take, together
from mapml.prediction import mixture as mixtures
from mapml.prediction.mixture import Mixture
from mapml.prediction.modes import Modes, modes
from mapml.prediction.pieces import Pieces, over_rows, parts_for_a_piece, snapshot
from mapml.prediction.quantiles import quantiles
from mapml.results.form import Result, upper_tail
from mapml.results.tables import Table, Tabular


def predict(result: Result, x: Any, noise: bool = True) -> Prediction:
    """The distribution of y at the rows of `x`; with `noise=False`, that of E[y | x].

    A `Fit` plugs in its estimate. A `Posterior` averages over its draws.

    >>> from mapml import Model, fit_ml, functions, likelihoods
    >>> fit = fit_ml(Model(functions.linear(), likelihoods.gaussian()), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4])
    >>> predict(fit, [5, 6]).mean.round(3)
    array([5.4, 6.2])
    """
    if not isinstance(result, Result):
        raise InputError(f"predict takes a Fit or a Posterior first, not {type(result).__name__}.")
    form = result.form
    with precision():
        x, (params, affine) = together(inputs(form.model, *left_in_place(x))), cast(result.parameter_sets())
        one, rows = jax.tree.map(lambda values: values[0], params), row_count(x)
        parts = trace_parts(form.model, one, x, rows)
        if rows is not None:
            parts = dataclasses.replace(parts, y_shape=(rows, *form.target_shape))
            parts.check(parts.y_shape, weighted=False)
            check_all_indices(parts, x)
        slopes = None if affine is None else affine[0]
        parts = parts_for_a_piece(form, parts, x, slopes, len(jax.tree.leaves((affine, params))[0]))
        size = rows and parts.y_shape[0]
        rest: Pieces | Split | None = split_of(x)
        if is_split := bool(rows and size and size < rows):
            rest, x = Pieces(snapshot(x), size or 0, form, slopes), take(x, slice(size))
        elif size and size != rows:
            rest = Pieces(x, size, form, slopes)
        features = None
        if form.affine is not None:
            features, slopes = cast(form.affine.inputs(x if isinstance(rest, Split) else at_hand(x), slopes))
            affine = slopes, affine[1]
        x, features = at_hand(arrays_of((None if parts.x is None else convert(x, parts.x), features)))
        if isinstance(rest, Pieces):
            x, features = lengthened((x, features), rest.size)
        first_row = np.uint32(0) if is_split else None
        mixture = Mixture(parts.function, parts.likelihood, params, affine, x, features, form.target_shape, first_row)
        if size is None:  # The model alone says whether it describes one row or all of them.
            own = jax.eval_shape(_first_component, mixture).shape()
            shape = own if len(own) > len(form.target_shape) else form.target_shape
        else:
            shape = (size, *form.target_shape)
        ready = parts.likelihood if isinstance(parts.likelihood, ReadyLikelihood) else None
        return Prediction(dataclasses.replace(mixture, shape=shape), ready, bool(noise), rest)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Prediction(Tabular):
    """A distribution for each row. Each summary is computed when it is first asked for."""

    mixture: Mixture
    likelihood: Any  # a ready one, which knows how labels are encoded
    noise: bool = static()
    rest: Pieces | Split | None = static(default=None)  # where the other rows are  # noqa: RUF009

    @functools.cached_property
    def mean(self) -> Array:
        """For two classes, the probability of the second; for more, `probs`."""
        return self._over_rows(mixtures.mean)

    @functools.cached_property
    def std(self) -> Array:
        return self._over_rows(lambda mixture, mean: mixtures.std(mixture, mean, self.noise), self.mean)

    def interval(self, mass: float = 0.95) -> tuple[Array, Array]:
        """`(low, high)`, with equal probability beyond each. For counts it holds at least `mass`."""
        upper = upper_tail(mass)
        if self.noise and mixtures.is_categorical(self._kind):
            raise InputError("Classes have no order, so no interval. Use probs, or noise=False for intervals on them.")
        low, high = self._over_rows(lambda m: quantiles(m, cast(np.array([1 - upper, upper])), self.noise), axis=1)
        return low, high

    def log_prob(self, y: Any) -> Array:
        """The log density of each row of `y`."""
        if not self.noise:
            raise InputError("log_prob scores observed targets, so it needs predict(..., noise=True).")
        with precision():
            y, shape = targets(self.likelihood, *left_in_place(y)), self._shape
            if isinstance(self.rest, Split) and not is_distant(y):
                shape = (self.rest.own_count(shape[0]), *shape[1:])
            has_rows = self.mixture.x is not None or self.mixture.features is not None
            if y.shape != shape and (has_rows or y.shape[1:] != shape):
                raise InputError(f"y has shape {y.shape}, but the predictions have shape {shape}.")
            return self._over_rows(mixtures.log_prob, y if self.rest else at_hand(y))

    def sample(self, key: Any = 0, n: int = 1) -> Array:
        """`n` simulated sets of targets, on a new first axis."""
        check_count("n", n, 1)
        classes = self.likelihood.classes if isinstance(self.likelihood, Classifier) else None
        cells = n * (math.prod(self._shape) + 2 * math.prod(self.mixture.shape) * len(classes or [0]))
        memory.require(8 * cells, f"{n:,} samples of {math.prod(self._shape):,} targets", "Take fewer at a time.")
        values = self._over_rows(lambda mixture: mixtures.sample(mixture, as_key(key), n, self.noise), axis=1)
        return label_of(values, classes) if classes and self.noise else values

    @functools.cached_property
    def modes(self) -> Modes:
        """A Gaussian mixture's `weights`, `means`, `scales` and `covariances` for each row, noise included."""
        if not isinstance(self._kind, NormalMixture):
            raise AttributeError("Only likelihoods.gaussian_mixture has modes; use mean and interval.")
        return self._over_rows(modes)

    @property
    def mode(self) -> Array:
        """The mean of each row's most probable component, shaped like y. The overall mean may lie between modes."""
        weights, means = self.modes.weights, self.modes.means
        axis, heaviest = weights.ndim - 1, weights.argmax(axis=-1)
        heaviest = heaviest.reshape(*heaviest.shape, *[1] * (means.ndim - axis))
        return namespace(means).take_along_axis(means, heaviest, axis).squeeze(axis)

    @property
    def probs(self) -> Array:
        """One column for each of `classes`."""
        if mixtures.is_categorical(self._kind):
            return self.mean
        if isinstance(self._kind, dist.BernoulliLogits | dist.BernoulliProbs):
            return namespace(self.mean).stack([1 - self.mean, self.mean], axis=-1)
        raise AttributeError("Only a Bernoulli or categorical likelihood has classes; use mean and interval.")

    @property
    def classes(self) -> np.ndarray:
        return np.asarray(getattr(self.likelihood, "classes", None) or range(self.probs.shape[-1]))

    @property
    def labels(self) -> Array:
        """The most probable class of each row."""
        return label_of(self.probs.argmax(axis=-1), tuple(self.classes))

    def table(self) -> Table:
        if isinstance(self.likelihood, Classifier):
            header, columns = ([f"P({label})" for label in self.classes], self.probs.reshape(-1, len(self.classes)))
        else:
            header, columns = ["mean", "std"], np.stack([np.ravel(self.mean), np.ravel(self.std)], axis=1)
        rows = [(str(i), *row) for i, row in enumerate(columns.tolist())]
        return Table("Prediction of y" if self.noise else "Prediction of E[y | x]", ["row", *header], rows)

    def _over_rows(self, summary: Callable[..., Any], *per_row: Array, axis: int = 0) -> Any:
        with precision():
            return over_rows(summary, self.mixture, self.rest, *per_row, axis=axis)

    @property
    def _shape(self) -> tuple[int, ...]:
        shape = self.mixture.shape
        return (row_count(self.rest.x) or 0, *shape[1:]) if isinstance(self.rest, Pieces) else shape

    @functools.cached_property
    def _kind(self) -> Any:
        with precision():
            return unwrapped(jax.eval_shape(_first_component, self.mixture))


def _first_component(mixture: Mixture) -> Any:
    """A function of its own, so that JAX remembers its trace."""
    return mixture.component(0)
