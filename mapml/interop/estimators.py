"""A model as a scikit-learn estimator."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from mapml import likelihoods
from mapml.arrays import Array
from mapml.data import array, check_indexes
from mapml.data.sources import Source, explained, is_frame
from mapml.errors import InputError, listing
from mapml.functions import Linear
from mapml.labels import distinct, indices
from mapml.model import Model, ReadyLikelihood
from mapml.prediction import Prediction, predict
from mapml.results.fit import Fit
from mapml.selection.comparison import ESTIMATORS
from mapml.selection.scales import with_scale

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError("Regressor and Classifier need scikit-learn 1.6 or later: pip install scikit-learn") from error


class _Estimator(BaseEstimator):
    def __init__(
        self,
        model: Model,
        method: str = "map",
        *,
        prior: Any = None,
        prior_scale: float | None = None,
        scale_of: str = "coef",
        options: Any = None,
    ) -> None:
        self.model, self.method, self.options = model, method, options
        self.prior, self.prior_scale, self.scale_of = prior, prior_scale, scale_of

    def predict_distribution(self, X: Any, noise: bool = True) -> Prediction:
        """As `mapml.predict`, with intervals, log densities and samples."""
        check_is_fitted(self)
        if not self._by_name:
            return predict(self.result_, self._table(X, reset=False), noise)
        return predict(self.result_, X if is_frame(X) else self._named(self._table(X, reset=False, dtype=None)), noise)

    def log_density(self, X: Any, y: Any) -> float:
        """The mean over rows, in nats. To search by it outside a pipeline, pass `scoring=Regressor.log_density`."""
        check_indexes(X, y)
        return float(self.predict_distribution(X).log_prob(self._encoded(y)).mean())

    @property
    def coef_(self) -> Array:
        """Of `functions.linear`, in the units of X, with outputs first."""
        return self._line()[0]

    @property
    def intercept_(self) -> Array:
        return self._line()[1]

    def _line(self) -> tuple[Array, Array]:
        if not isinstance(function := self.result_.model.function, Linear):
            raise AttributeError("Only functions.linear has coef_ and intercept_; see result_.")
        params = self.result_.params if isinstance(self.result_, Fit) else self.result_.mean
        coef, intercept = params["coef"].T, params.get("intercept", np.zeros(params["coef"].shape[1:]))
        if function.mean is not None:
            coef = coef / function.scale
            intercept = intercept - coef @ function.mean
        return coef, intercept

    def _encoded(self, y: Any) -> Any:
        return y

    def _chosen_model(self, X: Any, y: Any, weights: Any) -> Model:
        if not isinstance(self.model, Model):
            raise InputError(f"model must be a mapml.Model, not {type(self.model).__name__}.")
        if not isinstance(self.method, str) or self.method not in ESTIMATORS:
            raise InputError(f"method must be one of {listing(ESTIMATORS)}, not {self.method!r}.")
        if not isinstance(self.prior, Mapping | None):
            raise InputError(f"prior must be a dict keyed by parameter name, not {self.prior!r}.")
        if y is None:
            raise InputError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        check_indexes(X, y, weights)
        model = self.model if self.prior is None else self.model.replace(prior={**self.model.prior, **self.prior})
        return model if self.prior_scale is None else with_scale(model, self.scale_of, self.prior_scale)

    def _fit(self, model: Model, X: Any, y: Any, weights: Any) -> Self:
        names = Source("X", X).names if is_frame(X) else None
        # A frame whose columns are merely numbered is an array to scikit-learn.
        self._by_name = names is not None and any(isinstance(name, str) for name in names)
        if self._by_name:
            self.feature_names_in_ = np.fromiter(names or (), object)
            self.n_features_in_ = len(self.feature_names_in_)
        else:
            X = self._table(X, reset=True)
        if weights is not None:
            weights = np.full(len(y), weights) if np.isscalar(weights) else np.asarray(weights)
        self.result_ = ESTIMATORS[self.method](model, X, y, weights=weights, **self.options or {})
        return self

    def _table(self, X: Any, reset: bool, dtype: Any = "numeric") -> np.ndarray:
        return validate_data(self, X, reset=reset, dtype=dtype, allow_nd=True, ensure_all_finite=False)

    def _named(self, table: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self.feature_names_in_, table.T, strict=True))

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "result_")


class Regressor(RegressorMixin, _Estimator):
    """A `Model` of numbers, for `Pipeline`, `GridSearchCV` and the like. After `fit`, `result_` is mapml's own.

    Args:
        method: "ml", "map", "laplace" or "nuts".
        prior: by name, priors that replace or join the model's.
        prior_scale: replaces the scale of the prior on the parameter `scale_of`.
        options: for the method's function, such as `{"restarts": 5, "key": 1}`.

    >>> from mapml import Model, functions, likelihoods
    >>> line = Regressor(Model(functions.linear(), likelihoods.gaussian()))
    >>> line.fit([[0], [1], [2], [3], [4]], [1, 3, 2, 5, 4]).predict([[5]]).round(3)
    array([5.4])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` counts rows: 2 repeats one and 0 drops it."""
        model = self._chosen_model(X, y, sample_weight)
        if isinstance(model.likelihood, likelihoods.Classifier):
            raise InputError("This model's likelihood is over classes; wrap it in interop.Classifier.")
        return self._fit(model, X, y if hasattr(y, "shape") else array("y", y), sample_weight)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of y, and perhaps its standard deviation."""
        prediction = self.predict_distribution(X)
        return (np.array(prediction.mean), np.array(prediction.std)) if return_std else np.array(prediction.mean)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class Classifier(ClassifierMixin, _Estimator):
    """A `Model` of classes. The arguments are those of `Regressor`.

    A likelihood of your own is over the positions of the labels in `classes_`, which are sorted.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """`sample_weight` counts rows: 2 repeats one and 0 drops it."""
        model = self._chosen_model(X, y, sample_weight)
        with explained("y", y):
            found = distinct(y := column_or_1d(array("y", y), warn=True))
        if any(isinstance(label, float) and label % 1 for label in found):
            raise InputError("Unknown label type: y is continuous. For measurements use interop.Regressor.")
        likelihood = model.likelihood
        if isinstance(likelihood, likelihoods.Classifier):
            found = likelihood.classes or found
            if len(found) > 2 and isinstance(likelihood, likelihoods.Bernoulli):
                raise InputError("Only binary classification is supported by bernoulli; use likelihoods.categorical().")
            if len(found) > 1:
                model = model.replace(likelihood=dataclasses.replace(likelihood, classes=found))
        elif isinstance(likelihood, ReadyLikelihood):
            raise InputError("This model's likelihood is not over classes; wrap it in interop.Regressor.")
        if len(found) == 1:
            raise InputError(f"y has the one class {found[0]!r}; name them all in the likelihood's classes=[...].")
        self.classes_ = np.array(sorted(found), object if y.dtype.kind == "O" and isinstance(found[0], str) else None)
        return self._fit(model, X, self._encoded(y), sample_weight)

    def predict_proba(self, X: Any) -> np.ndarray:
        """One column for each of `classes_`."""
        prediction = self.predict_distribution(X)
        if prediction.probs.shape[1:] != self.classes_.shape:
            raise InputError(f"The model gives {prediction.probs.shape[-1]} classes, but y had {len(self.classes_)}.")
        return prediction.probs[:, np.argsort(prediction.classes)]

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        positions = self.predict_proba(X).argmax(axis=1)
        return self.classes_[positions]

    def _encoded(self, y: Any) -> Any:
        is_ready = isinstance(self.model.likelihood, ReadyLikelihood)
        return y if is_ready else indices(array("y", y), tuple(self.classes_.tolist()))

    def _line(self) -> tuple[Array, Array]:
        coef, intercept = super()._line()
        order = np.argsort(getattr(self.result_.model.likelihood, "classes", range(len(self.classes_))))
        if coef.ndim == 1:
            return (sign := order[1] - order[0]) * coef[None], sign * intercept[None]
        return coef[order], intercept[order]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = not isinstance(
            getattr(self.model, "likelihood", None), likelihoods.Bernoulli
        )
        return tags
