"""`cross_validate`: how well each model predicts rows that it was not fitted to."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mapml.data import Data, array, check_indexes, prepare, targets
from mapml.errors import FitWarning, InputError, listing
from mapml.estimation.fitting import fit_map, fit_ml, fit_problem
from mapml.estimation.modes import Options
from mapml.likelihoods import Classifier
from mapml.model import Model
from mapml.networks import networks_in
from mapml.objective.posing import pose
from mapml.passes import take
from mapml.prediction import predict
from mapml.prediction.pointwise import log_prob_by_draw
from mapml.results.posterior import Posterior
from mapml.results.tables import Table, Tabular, number
from mapml.selection.folds import Fold, folds_of
from mapml.selection.members import Gathering, as_chain, crew
from mapml.selection.paths import can_share_rows, sweep
from mapml.selection.scales import differ_only_in_scales
from mapml.status import Status


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Validation(Tabular):
    """Each dict has the keys of the models. `print` shows the table.

    Attributes:
        log_density: of each row while it was held out, in nats; NaN if it never was.
        mean, error: the mean over the rows, and its standard error.
        converged: whether the fit did in every fold, or used its epochs.
    """

    log_density: dict[Any, np.ndarray]
    mean: dict[Any, float]
    error: dict[Any, float]
    converged: dict[Any, bool]
    behind: dict[Any, tuple[float, float]]  # the gap to the best, and the standard error of that paired gap
    best: Any
    message: str

    def table(self) -> Table:
        rows = [
            [
                (f"{key:.4g}" if isinstance(key, float) else f"{key}")
                + " (best)" * bool(key == self.best)
                + " (not converged)" * (not self.converged[key]),
                number(self.mean[key], self.error[key], 4),
                *(number(value, digits=3) for value in (self.error[key], *self.behind[key])),
            ]
            for key in self.mean
        ]
        header = ["model", "log density", "std error", "behind the best", "std error"]
        return Table("Held-out log density per row", header, rows, [self.message] * (self.message != "Converged."))


class _Family(NamedTuple):
    """Models that differ only in the scales of their priors, with the data as they read it."""

    keys: list[Any]
    models: list[Model]
    data: Data  # y as it was given


def cross_validate(
    models: Mapping[Any, Model] | Model,
    x: Any,
    y: Any,
    folds: Any = 5,
    estimator: Callable[..., Any] = fit_map,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> Validation:
    """Fit each of a dict of models to all but one fold, and score it on that one.

    Args:
        folds: a count, for shuffled folds with classes spread evenly; a label for each row; or pairs
            (training rows, held-out rows). Give rows that are in time order labels or pairs, as shuffling leaks.
        estimator: `fit_ml`, `fit_map`, `fit_laplace`, `sample_posterior`, or any callable like them.

    Each fit sees its training rows alone, and only the lists of classes and levels come from all of them.
    """
    if not callable(estimator):
        raise InputError(f"estimator must be a function such as mapml.fit_map, not {estimator!r}.")
    models = {"model": models} if isinstance(models, Model) else models
    found = validate(models, (x, y, weights), folds, estimator, key, dtype, progress)
    if not all(found.converged.values()):
        warnings.warn(found.message, FitWarning, stacklevel=2)
    return found


def validate(
    models: Any, data: tuple[Any, ...], folds: Any, estimator: Any, key: Any, dtype: Any, progress: bool | None
) -> Validation:
    if not (isinstance(models, Mapping) and models and all(isinstance(m, Model) for m in models.values())):
        raise InputError('models must be a dict of mapml.Model, such as {"line": line, "cubic": cubic}.')
    check_indexes(*data, folds, called="x, y, weights and folds")
    with crew("cross_validate", None, dtype, progress) as workers:
        families = _families(models, data, shared=estimator is fit_map)
        likelihood, (_, y, weights) = families[0].models[0].likelihood, families[0].data
        splits = folds_of(folds, len(y), likelihood.encode(y) if isinstance(likelihood, Classifier) else None, key)
        totals, visits = {name: np.zeros(len(y)) for name in models}, np.zeros(len(y))
        options, failures = {"key": key, "dtype": dtype, "progress": False}, dict[Any, str]()

        def run(family: _Family, fold: Fold) -> list[tuple[Any, np.ndarray, str | None]]:
            scores = _scores(family, fold, estimator, options)
            workers.advance(len(scores))
            return scores

        for family in families:
            for index, scores in enumerate(workers.map(functools.partial(run, family), splits)):
                for name, log_density, reason in scores:
                    np.add.at(totals[name], splits[index].test, log_density)
                    if reason is not None:
                        failures.setdefault(name, f"in fold {index}: {reason}")
        for fold in splits:
            np.add.at(visits, fold.test, 1)
        return _summary({name: total / visits for name, total in totals.items()}, visits > 0, weights, failures)


def _families(models: Mapping[Any, Model], given: tuple[Any, ...], shared: bool) -> list[_Family]:
    """Of all that a model learns from the data, only its classes and levels are taken from every row."""
    families: list[_Family] = []
    firsts: list[Model] = []
    for name, model in models.items():
        kin = (f for f, first in zip(families, firsts, strict=True) if differ_only_in_scales(first, model))
        if not (shared and can_share_rows(model)) or (family := next(kin, None)) is None:
            bound, data = prepare(model, *given)
            likelihood = bound.likelihood if isinstance(bound.likelihood, Classifier) else model.likelihood
            family = _Family([], [model.replace(likelihood=likelihood)], data._replace(y=array("y", given[1])))
            families.append(family)
            firsts.append(model)
        else:
            family.models.append(model.replace(likelihood=family.models[0].likelihood))
        family.keys.append(name)
    return families


def _scores(
    family: _Family, fold: Fold, estimator: Any, options: dict[str, Any]
) -> list[tuple[Any, np.ndarray, str | None]]:
    """For each model: its key, the log density of the held-out rows, and why the fit failed if it did."""
    result, (x, y, _) = _fit(family, fold.train, estimator, options), take(family.data, fold.test)
    if isinstance(result, Gathering):
        fits = result.stacked()
        prediction = predict(Posterior(*as_chain(fits), "MAP", True, "", np.False_), x)
        log_densities = log_prob_by_draw(prediction, targets(prediction.likelihood, y))
        reasons = [None if is_fine else result.reasons.get(i, fits.message) for i, is_fine in enumerate(fits.converged)]
    else:
        is_fine = result.converged or getattr(result, "status", None) == Status.EPOCHS_DONE
        log_densities, reasons = predict(result, x).log_prob(y)[None], [None if is_fine else result.message]
    if log_densities.shape[1:] != (len(y),):
        raise InputError("Cross-validation scores single rows, but this likelihood treats them as one joint event.")
    return list(zip(family.keys, log_densities, reasons, strict=True))


def _fit(family: _Family, rows: np.ndarray, estimator: Any, options: dict[str, Any]) -> Any:
    """A lone model's result, or a `Gathering` of several."""
    model, (x, y, weights) = family.models[0], take(family.data, rows)
    if estimator not in (fit_map, fit_ml) or networks_in(model):
        extra = {} if weights is None else {"weights": weights}
        is_ours = getattr(estimator, "__module__", "").startswith("mapml.")
        return estimator(model, x, y, **extra, **(options if is_ours else {}))
    problem = pose(*prepare(model, x, y, weights), with_prior=estimator is fit_map, boxed=True)
    if len(family.models) == 1:
        return fit_problem(problem, Options(False, options["key"]), std_errors=False)[0]
    found = Gathering(len(family.models))
    for where, fit in sweep(problem, family.models, std_errors=False):
        found.put(where, fit)
    return found


def _summary(
    log_density: dict[Any, np.ndarray], scored: np.ndarray, weights: Any, failures: dict[Any, str]
) -> Validation:
    counts = scored * (1.0 if weights is None else weights)
    if not counts.any():
        raise InputError("Every held-out row has a weight of zero.")

    def mean_and_error(values: np.ndarray) -> tuple[float, float]:
        values, shares = values[counts > 0], counts[counts > 0] / counts.sum()
        mean = shares @ values
        return float(mean), float(np.sqrt(shares @ (values - mean) ** 2 / (counts.sum() - 1)))

    summaries = {name: mean_and_error(values) for name, values in log_density.items()}
    mean, error = ({name: pair[i] for name, pair in summaries.items()} for i in (0, 1))
    best = max(mean, key=lambda name: np.nan_to_num(mean[name], nan=-np.inf))
    behind = {name: mean_and_error(log_density[best] - values) for name, values in log_density.items()}
    message = "Converged."
    if failures:
        name, reason = next(iter(failures.items()))
        message = f"Some fits of {listing(map(repr, failures))} did not converge. {name!r} {reason}"
    return Validation(log_density, mean, error, {name: name not in failures for name in mean}, behind, best, message)
