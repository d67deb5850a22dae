"""`compare`: the four estimators on one model, side by side."""

import dataclasses
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mapml import metrics
from mapml.arrays import precision
from mapml.data import prepare, scored_rows, targets
from mapml.errors import FitWarning, InputError
from mapml.estimation.fitting import fit_map, fit_ml
from mapml.model import Model
from mapml.posterior.laplace import fit_laplace
from mapml.posterior.sampling import sample_posterior
from mapml.prediction import predict
from mapml.results.fit import Fit
from mapml.results.form import flatten
from mapml.results.tables import Table, Tabular, number

TITLES = {"ml": "ML", "map": "MAP", "laplace": "Laplace", "nuts": "NUTS"}
ESTIMATORS: dict[str, Callable[..., Any]] = {
    "ml": fit_ml,
    "map": fit_map,
    "laplace": fit_laplace,
    "nuts": sample_posterior,
}
_MASS = 0.9


class Score(NamedTuple):
    """On held-out rows. Classes have an error rate and no coverage; anything else, an RMSE."""

    error: float
    log_density: float  # the mean over rows, in nats
    coverage: float | None  # of the central 90% interval


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Comparison(Tabular):
    """Each dict is keyed by "ml", "map", "laplace" and "nuts". `print` shows the table.

    Attributes:
        results: a `Fit` or a `Posterior`; None for an estimator that refused the model.
        messages: each one's verdict, or its reason for refusing.
        scores: empty without test data.
        seconds: of each fit, compilation included.
    """

    results: dict[str, Any]
    messages: dict[str, str]
    scores: dict[str, Score]
    seconds: dict[str, float]

    def table(self) -> Table:
        cells = [_cells(result) for result in self.results.values()]
        names = dict.fromkeys(name for column in reversed(cells) for name in column)
        rows = [[name, *(column.get(name, "") for column in cells)] for name in names]
        footer = [["verdict", *map(_verdict, self.results.values())]]
        if self.scores:
            classes = next(iter(self.scores.values())).coverage is None
            labels = ["test error rate" if classes else "test RMSE", "test log density", "test 90% coverage"]
            for field, label in enumerate(labels[: 2 if classes else 3]):
                values = (self.scores[key][field] if key in self.scores else None for key in self.results)
                footer.append([label, *(number(value, digits=4) for value in values)])
        footer.append(["seconds", *(f"{seconds:.2f}" for seconds in self.seconds.values())])
        notes = [f"{TITLES[key]}: {text}" for key, text in self.messages.items() if text != "Converged."]
        title = "Estimate ± standard error (ML, MAP); mean ± standard deviation (Laplace, NUTS)"
        return Table(title, ["", *TITLES.values()], rows, notes, footer)


def compare(
    model: Model,
    x: Any,
    y: Any,
    test: tuple[Any, Any] | None = None,
    *,
    weights: Any = None,
    key: Any = 0,
    dtype: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """Fit `model` by ML, MAP, Laplace and NUTS, and score each on `test=(x, y)` if that is given.

    An estimator that fails is shown as failed, with its reason, in place of a warning or an error. Bad input
    that none of them can use raises `InputError`.
    """
    if test is not None:
        _check_test(model, x, y, test)
    results, messages, seconds, refusals = {}, {}, {}, []
    for name, estimator in ESTIMATORS.items():
        started = time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore", category=FitWarning):
                results[name] = estimator(model, x, y, weights=weights, key=key, dtype=dtype, progress=progress)
            messages[name] = results[name].message
        except InputError as error:
            results[name], messages[name] = None, str(error)
            refusals.append(error)
        seconds[name] = time.perf_counter() - started
    if len(refusals) == len(ESTIMATORS):
        raise refusals[0]
    scores = {name: score(result, *test) for name, result in results.items() if test and result is not None}
    return Comparison(results, messages, scores, seconds)


def score(result: Any, x: Any, y: Any) -> Score:
    prediction = predict(result, x)
    log_density, y = float(prediction.log_prob(y).mean()), targets(prediction.likelihood, y)
    if hasattr(prediction, "probs"):
        return Score(metrics.zero_one_loss(y, prediction.probs.argmax(axis=-1) + 0 * y), log_density, None)
    low, high = prediction.interval(_MASS)
    return Score(
        float(np.sqrt(np.mean((y - prediction.mean) ** 2))), log_density, float(np.mean((low <= y) & (y <= high)))
    )


def _check_test(model: Model, x: Any, y: Any, test: Any) -> None:
    """Before any time is spent on fitting."""
    if not (isinstance(test, tuple | list) and len(test) == 2):
        raise InputError("test must be a pair (x_test, y_test).")
    with precision():
        model, _ = prepare(model, x, y)
        try:
            scored_rows(model, *test)
        except InputError as error:
            raise InputError(f"In test: {error}") from None


def _cells(result: Any) -> dict[str, str]:
    if result is None:
        return {}
    centre, spread = (result.params, result.std_errors) if isinstance(result, Fit) else (result.mean, result.std)
    if spread is None:
        return dict(zip(result.names, map(number, flatten(centre)), strict=True))
    entries = zip(result.names, flatten(centre), flatten(spread), strict=True)
    return {name: f"{number(value, error, 3)} ± {number(error, digits=3)}" for name, value, error in entries}


def _verdict(result: Any) -> str:
    if result is None:
        return "failed"
    if not result.converged:
        return f"failed: {result.status.name}" if isinstance(result, Fit) else "failed"
    return "poor" if getattr(result, "is_poor", False) else "converged"
